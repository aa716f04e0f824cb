//! The fixed-block core on one range of host memory.

#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::{
    fmt,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    ptr, slice,
};

use crate::{
    base::{error::AllocError, sanitizer, sync::Arc},
    block_pool::{BlockLayout, Claimed, FreeBlocks},
    storage::ZeroedBytes,
};

/// A fixed number of equal blocks that any thread can claim and free without a lock.
///
/// A claim fails only when no block is free, and a free cannot fail. Blocks start out zero and
/// keep their contents from one owner to the next. A block is first handed out only when none that was
/// used before is free, so the pool touches no more memory than it has needed. Clones share the blocks.
///
/// # Examples
///
/// ```
/// let pool = tensorpool::BlockPool::new(256, 2)?;
/// let mut first = pool.claim().unwrap();
/// first.fill(7);
/// let second = pool.claim().unwrap();
/// assert!(pool.claim().is_none());
///
/// drop(first);
/// assert_eq!(pool.available(), 1);
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
#[derive(Clone)]
pub struct BlockPool(Arc<Shared>);

struct Shared {
    memory: ZeroedBytes,
    layout: BlockLayout,
    free: FreeBlocks,
}

impl BlockPool {
    /// A pool of `blocks` blocks of `block_bytes` bytes, each aligned to 64.
    ///
    /// # Errors
    ///
    /// As [`BlockPoolBuilder::build`].
    pub fn new(block_bytes: usize, blocks: usize) -> Result<Self, AllocError> {
        Self::builder(block_bytes).build(blocks)
    }

    /// Starts a pool with another alignment, or one sized in bytes.
    pub fn builder(block_bytes: usize) -> BlockPoolBuilder {
        BlockPoolBuilder { block_bytes, alignment: 64 }
    }

    /// Takes a block, or returns `None` at once if none is free.
    #[inline]
    #[must_use = "the block is freed when it is dropped"]
    pub fn claim(&self) -> Option<Block<'_>> {
        self.0.free.claim().map(|claimed| self.block(claimed))
    }

    /// Takes up to `max` blocks, as many as 64 to one atomic operation, adds them to `blocks` and
    /// returns how many there were.
    ///
    /// ```
    /// let pool = tensorpool::BlockPool::new(64, 5)?;
    /// let mut blocks = Vec::new();
    /// assert_eq!(pool.claim_batch(3, &mut blocks), 3);
    /// assert_eq!(pool.claim_batch(3, &mut blocks), 2);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    pub fn claim_batch<'a>(&'a self, max: usize, blocks: &mut Vec<Block<'a>>) -> usize {
        self.0.free.claim_batch(max, |claimed| blocks.push(self.block(claimed)))
    }

    /// The length of each block.
    pub fn block_bytes(&self) -> usize {
        self.0.layout.block_bytes as usize
    }

    /// What each block's address and offset are a multiple of.
    pub fn alignment(&self) -> usize {
        self.0.layout.alignment as usize
    }

    /// The number of blocks, free or not.
    pub fn capacity(&self) -> usize {
        self.0.free.capacity() as usize
    }

    /// The number of free blocks, exact when no other thread is claiming or freeing.
    pub fn available(&self) -> usize {
        self.0.free.available()
    }

    #[inline]
    fn block(&self, claimed: Claimed) -> Block<'_> {
        let block = Block { pool_ref: PoolRef::Borrowed(&self.0), claimed };
        sanitizer::unpoison(block.start(), self.block_bytes());
        block
    }
}

impl fmt::Debug for BlockPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockPool")
            .field("block_bytes", &self.block_bytes())
            .field("capacity", &self.capacity())
            .field("available", &self.available())
            .finish()
    }
}

/// Settings for a [`BlockPool`].
///
/// ```
/// let pool = tensorpool::BlockPool::builder(100).alignment(32).build_within(1280)?;
/// assert_eq!(pool.capacity(), 10);
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct BlockPoolBuilder {
    block_bytes: usize,
    alignment: usize,
}

impl BlockPoolBuilder {
    /// Aligns blocks to a power of two. Less than 32 means 32.
    pub fn alignment(mut self, bytes: usize) -> Self {
        self.alignment = bytes;
        self
    }

    /// Builds a pool of `blocks` blocks.
    ///
    /// # Errors
    ///
    /// [`AllocError::InvalidConfig`] for empty blocks, no blocks, more than 2³¹ blocks, or an
    /// alignment that is no power of two; [`AllocError::Overflow`] if the blocks would not fit the
    /// address space; [`AllocError::Storage`] if there is no memory for them.
    pub fn build(self, blocks: usize) -> Result<BlockPool, AllocError> {
        let layout = self.layout()?;
        let (capacity, bytes) = layout.arena(blocks as u64)?;
        let memory = ZeroedBytes::new(bytes, layout.alignment)?;
        Ok(BlockPool(Arc::new(Shared { memory, layout, free: FreeBlocks::new(capacity)? })))
    }

    /// Builds a pool of as many aligned blocks as fit in `capacity_bytes`.
    ///
    /// # Errors
    ///
    /// As [`build`](Self::build).
    pub fn build_within(self, capacity_bytes: usize) -> Result<BlockPool, AllocError> {
        let blocks = capacity_bytes as u64 / self.layout()?.stride_bytes;
        self.build(blocks as usize)
    }

    fn layout(&self) -> Result<BlockLayout, AllocError> {
        BlockLayout::new(self.block_bytes as u64, self.alignment as u64)
    }
}

/// One block of a [`BlockPool`], as bytes. It returns to the pool when dropped.
///
/// It borrows the pool, unless [`into_owned`](Self::into_owned) is called:
///
/// ```compile_fail,E0505
/// let pool = tensorpool::BlockPool::new(64, 1).unwrap();
/// let block = pool.claim().unwrap();
/// drop(pool);
/// drop(block);
/// ```
///
/// It cannot be copied, so it cannot be freed twice:
///
/// ```compile_fail,E0382
/// let pool = tensorpool::BlockPool::new(64, 1).unwrap();
/// let block = pool.claim().unwrap();
/// drop(block);
/// drop(block);
/// ```
pub struct Block<'a> {
    pool_ref: PoolRef<'a>,
    claimed: Claimed,
}

enum PoolRef<'a> {
    Borrowed(&'a Arc<Shared>),
    Owned(Arc<Shared>),
}

impl Block<'_> {
    /// The block's number, below the pool's capacity.
    pub fn index(&self) -> usize {
        self.claimed.index() as usize
    }

    /// The block's distance in bytes from the start of the first block.
    #[inline]
    pub fn offset(&self) -> usize {
        self.pool().layout.offset(self.claimed.index()) as usize
    }

    /// Lets the block outlive the pool's handles, at the cost of a reference count.
    ///
    /// ```
    /// let pool = tensorpool::BlockPool::new(64, 1)?;
    /// let mut block = pool.claim().unwrap().into_owned();
    /// drop(pool);
    /// std::thread::spawn(move || block.fill(1)).join().unwrap();
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    pub fn into_owned(self) -> Block<'static> {
        let block = ManuallyDrop::new(self);
        // SAFETY: `block` is never dropped, so each field moves out once.
        let (pool_ref, claimed) =
            unsafe { (ptr::read(&block.pool_ref), ptr::read(&block.claimed)) };
        let pool = match pool_ref {
            PoolRef::Borrowed(pool) => Arc::clone(pool),
            PoolRef::Owned(pool) => pool,
        };
        Block { pool_ref: PoolRef::Owned(pool), claimed }
    }

    #[inline]
    fn pool(&self) -> &Arc<Shared> {
        match &self.pool_ref {
            PoolRef::Borrowed(pool) => pool,
            PoolRef::Owned(pool) => pool,
        }
    }

    #[inline]
    fn start(&self) -> *mut u8 {
        self.pool().memory.start().as_ptr().wrapping_add(self.offset())
    }

    #[inline]
    fn bytes(&self) -> usize {
        self.pool().layout.block_bytes as usize
    }
}

impl Deref for Block<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block lies in `memory`, which `pool_ref` keeps alive and which was zeroed and
        // since written only as bytes. The ring gave its index to this value alone.
        unsafe { slice::from_raw_parts(self.start(), self.bytes()) }
    }
}

impl DerefMut for Block<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.start(), self.bytes()) }
    }
}

impl AsRef<[u8]> for Block<'_> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Block<'_> {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Block<'_> {
    #[inline]
    fn drop(&mut self) {
        sanitizer::poison(self.start(), self.bytes());
        // SAFETY: the block ends here, and its index with it.
        self.pool().free.put(unsafe { Claimed::from_held(self.claimed.index()) });
    }
}

impl fmt::Debug for Block<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("index", &self.index()).field("len", &self.len()).finish()
    }
}
