//! A pool of equal blocks in one wgpu buffer.

use std::{fmt, sync::Arc};

use bytemuck::Pod;

use super::{
    AnyTensor, Encoder, GpuError, GpuPool, GpuPoolBuilder, GpuTensor,
    context::Context,
    memory::{Block, BlockStore, Owner},
    recording::Recording,
    region::Region,
    share::Share,
    storage::{Buffers, Settings},
    tensor::sealed::Sealed as _,
    wgpu,
};
use crate::block_pool::{BlockLayout, Claimed, FreeBlocks};

/// A fixed number of equal blocks in one wgpu buffer, which any thread can claim and free without
/// entering wgpu.
///
/// A claim fails only when no block is free. Blocks start out zero and keep their contents from one
/// owner to the next. Clones share the blocks. A shader can have them one by one, or
/// [all in one binding](Self::arena).
///
/// ```
/// # let (device, queue) = testkit::gpu::noop(32);
/// let pool = tensorpool::wgpu_31::GpuBlockPool::new(&device, &queue, 16, 100)?;
/// let block = pool.claim().unwrap();
/// block.write(&[1.0, 2.0, 3.0, 4.0])?;
/// assert_eq!(pool.available(), 99);
/// # Ok::<(), tensorpool::wgpu_31::GpuError>(())
/// ```
#[derive(Clone)]
pub struct GpuBlockPool(pub(super) Arc<BlockStore>);

impl GpuBlockPool {
    /// A pool of `blocks` blocks of `block_bytes` bytes in a storage buffer.
    ///
    /// # Errors
    ///
    /// As [`GpuBlockPoolBuilder::build`].
    pub fn new(
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        block_bytes: u64,
        blocks: usize,
    ) -> Result<Self, GpuError> {
        Self::builder(device, queue, block_bytes).build(blocks)
    }

    /// Starts a pool with another alignment, other usages or a label, or one sized in bytes.
    pub fn builder(
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        block_bytes: u64,
    ) -> GpuBlockPoolBuilder {
        GpuBlockPoolBuilder::new(Settings::new(Context::new(device, queue)), block_bytes)
    }

    /// See [`GpuPool::sibling`](super::GpuPool::sibling).
    pub fn sibling(&self) -> GpuPoolBuilder {
        GpuPoolBuilder::new(self.0.storage.sibling_settings())
    }

    /// See [`GpuPool::sibling_blocks`](super::GpuPool::sibling_blocks).
    pub fn sibling_blocks(&self, block_bytes: u64) -> GpuBlockPoolBuilder {
        GpuBlockPoolBuilder::new(self.0.storage.sibling_settings(), block_bytes)
    }

    /// Takes a block, as the floats that fit in it, or returns `None` at once if none is free.
    #[must_use = "the block is freed when it is dropped"]
    pub fn claim(&self) -> Option<GpuTensor> {
        self.claim_of()
    }

    /// Like [`claim`](Self::claim), for any plain element type.
    #[must_use = "the block is freed when it is dropped"]
    pub fn claim_of<T: Pod>(&self) -> Option<GpuTensor<T>> {
        self.0.free.claim().map(|claimed| self.tensor(claimed))
    }

    /// Takes up to `max` blocks, adds them to `blocks` and returns how many there were.
    pub fn claim_batch<T: Pod>(&self, max: usize, blocks: &mut Vec<GpuTensor<T>>) -> usize {
        self.0.free.claim_batch(max, |claimed| blocks.push(self.tensor(claimed)))
    }

    /// The number of the block that `tensor` lies in, if that is one of this pool's.
    pub fn index_of(&self, tensor: &dyn AnyTensor) -> Option<usize> {
        match tensor.region().share.owner()? {
            Owner::Block(block) if Arc::ptr_eq(&block.store, &self.0) => {
                Some(block.claimed.index() as usize)
            }
            _ => None,
        }
    }

    /// One tensor over all the blocks, as for paged attention. Block `i` starts at byte
    /// `i * stride_bytes()`.
    ///
    /// It retains `in_use`, which are the blocks that the commands will touch through it. The other
    /// blocks are not retained, and may belong to anyone.
    ///
    /// ```
    /// # let (device, queue) = testkit::gpu::noop(32);
    /// let pool = tensorpool::wgpu_31::GpuBlockPool::new(&device, &queue, 32, 100)?;
    /// let pages = [pool.claim().unwrap(), pool.claim().unwrap()];
    /// let table: Vec<u32> = pages.iter().map(|page| pool.index_of(page).unwrap() as u32).collect();
    /// let all = pool.arena(&pages)?; // bind this, and an upload of `table`
    /// assert_eq!((all.len(), table.len()), (800, 2));
    /// # Ok::<(), tensorpool::wgpu_31::GpuError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`GpuError::ForeignHandle`] for a tensor that is not one of this pool's blocks.
    pub fn arena<'a, T: Pod>(
        &self,
        in_use: impl IntoIterator<Item = &'a GpuTensor<T>>,
    ) -> Result<GpuTensor<T>, GpuError> {
        let mut blocks = Vec::new();
        for block in in_use {
            if self.index_of(block).is_none() {
                return Err(GpuError::ForeignHandle);
            }
            blocks.extend(block.region().memory().cloned());
        }
        let whole = Owner::AllBlocks { store: Arc::clone(&self.0), in_use: blocks.into() };
        Ok(GpuTensor::filling(Region::new(Share::sole(whole), self.0.buffer.raw.size())))
    }

    /// See [`GpuPool::check`].
    pub fn check(&self) -> impl Future<Output = Result<(), GpuError>> + Send + use<> {
        self.0.storage.context.take_late()
    }

    /// Starts an encoder that retains the blocks it names. Only a [`GpuPool`]'s has intermediates.
    pub fn encoder(&self) -> Encoder {
        Encoder::new(Recording::of_blocks(&self.0))
    }

    /// The length of each block.
    pub fn block_bytes(&self) -> u64 {
        self.0.layout.block_bytes
    }

    /// The distance from the start of one block to the start of the next.
    pub fn stride_bytes(&self) -> u64 {
        self.0.layout.stride_bytes
    }

    /// What each block's offset is a multiple of.
    pub fn alignment(&self) -> u64 {
        self.0.layout.alignment
    }

    /// The number of blocks, free or not.
    pub fn capacity(&self) -> usize {
        self.0.free.capacity() as usize
    }

    /// The number of free blocks, exact when no other thread is claiming or freeing.
    pub fn available(&self) -> usize {
        self.0.free.available()
    }

    fn tensor<T: Pod>(&self, claimed: Claimed) -> GpuTensor<T> {
        let owner = Owner::Block(Block { store: Arc::clone(&self.0), claimed });
        GpuTensor::filling(Region::new(Share::sole(owner), self.block_bytes()))
    }
}

impl fmt::Debug for GpuBlockPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuBlockPool")
            .field("block_bytes", &self.block_bytes())
            .field("capacity", &self.capacity())
            .field("available", &self.available())
            .finish()
    }
}

/// Settings for a [`GpuBlockPool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GpuBlockPoolBuilder {
    settings: Settings,
    block_bytes: u64,
}

impl GpuBlockPoolBuilder {
    pub(super) fn new(settings: Settings, block_bytes: u64) -> Self {
        Self { settings, block_bytes }
    }

    /// See [`GpuPoolBuilder::usages`](super::GpuPoolBuilder::usages).
    pub fn usages(mut self, usages: wgpu::BufferUsages) -> Self {
        self.settings.usages = usages;
        self
    }

    /// See [`GpuPoolBuilder::label`](super::GpuPoolBuilder::label).
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.settings.label = label.into();
        self
    }

    /// See [`GpuPoolBuilder::alignment`](super::GpuPoolBuilder::alignment).
    pub fn alignment(mut self, bytes: u64) -> Self {
        self.settings.alignment = bytes;
        self
    }

    /// Builds a pool of `blocks` blocks, and creates its buffer.
    ///
    /// # Errors
    ///
    /// [`GpuError::Alloc`] for the causes in [`BlockPoolBuilder::build`](crate::BlockPoolBuilder::build),
    /// for a usage that is for mapping, and for a block or a buffer past the device's limits; or
    /// [`GpuError::DeviceLost`].
    pub fn build(self, blocks: usize) -> Result<GpuBlockPool, GpuError> {
        self.build_counting(|_| blocks as u64)
    }

    /// Builds a pool of as many aligned blocks as fit in `capacity_bytes`.
    ///
    /// # Errors
    ///
    /// As [`build`](Self::build).
    pub fn build_within(self, capacity_bytes: u64) -> Result<GpuBlockPool, GpuError> {
        self.build_counting(|layout| capacity_bytes / layout.stride_bytes)
    }

    /// Builds the pool. The number of blocks may depend on their stride, which is known only here.
    fn build_counting(
        self,
        count_blocks: impl FnOnce(&BlockLayout) -> u64,
    ) -> Result<GpuBlockPool, GpuError> {
        let mut storage = Buffers::new(self.settings)?;
        let layout = BlockLayout::new(storage.check_binding(self.block_bytes)?, storage.alignment)?;
        let (capacity, bytes) = layout.arena(count_blocks(&layout))?;
        storage.prepay(Some(bytes))?;
        let buffer = storage.create(bytes)?;
        let free = FreeBlocks::new(capacity)?;
        Ok(GpuBlockPool(Arc::new(BlockStore { storage, buffer, layout, free })))
    }
}

impl GpuPool {
    /// Like [`sibling`](Self::sibling), for a pool of fixed blocks.
    pub fn sibling_blocks(&self, block_bytes: u64) -> GpuBlockPoolBuilder {
        GpuBlockPoolBuilder::new(self.sibling_settings(), block_bytes)
    }
}
