//! The size-class front end on host memory.

use std::fmt;

use bytemuck::Pod;

use super::{
    buffer::{Buffer, bytes_of, touch},
    builder::PoolBuilder,
    snapshot::Snapshot,
    stats::Stats,
};
use crate::{
    engine::Handle,
    error::AllocError,
    meta::OnceBox,
    pages::Pages,
    storage::{AnyHost, HostStorage, SystemStorage},
};

/// A pool of tensor buffers in host memory, for any number of threads to share.
///
/// Clones are handles to the same pool. Its memory is released when the last handle and the last
/// buffer are gone.
///
/// Every request can fail with [`AllocError::Overflow`], [`AllocError::BudgetExhausted`],
/// [`AllocError::TooLarge`] or [`AllocError::Storage`], and one for another element type than `f32`
/// also with [`AllocError::Alignment`]. A request for zero bytes always succeeds.
///
/// # Examples
///
/// ```
/// let pool = tensorpool::Pool::new();
/// std::thread::scope(|scope| {
///     for _ in 0..4 {
///         scope.spawn(|| {
///             let mut x = pool.zeroed(1024).unwrap();
///             x[0] = 1.0;
///         });
///     }
/// });
/// assert_eq!(pool.stats().returns, 4);
/// ```
#[derive(Clone)]
pub struct Pool(Handle<AnyHost>);

impl Pool {
    /// A pool with no budget. It reserves nothing until it is used.
    ///
    /// # Panics
    ///
    /// If the heap cannot spare a few kilobytes; [`PoolBuilder::build`] returns an error instead.
    pub fn new() -> Self {
        Self::builder().build().expect("the default settings are valid")
    }

    /// Starts a pool with a budget, a cap on idle bytes or another storage.
    pub fn builder() -> PoolBuilder {
        PoolBuilder::default()
    }

    /// The one pool with no budget that the whole process shares.
    ///
    /// # Panics
    ///
    /// As [`new`](Self::new).
    #[cfg(not(loom))]
    pub fn shared() -> &'static Self {
        static SHARED: OnceBox<Pool> = OnceBox::new();
        SHARED.get_or_fill(|| Self::builder().build()).expect("the default settings are valid")
    }

    /// `len` floats, all zero. Pages of a large buffer become resident only when they are written.
    ///
    /// # Errors
    ///
    /// See [`Pool`].
    #[inline]
    pub fn zeroed(&self, len: usize) -> Result<Buffer, AllocError> {
        self.zeroed_of(len)
    }

    /// `len` floats of unspecified value, for an output that will be overwritten. They may be
    /// what an earlier buffer of this pool held.
    ///
    /// # Errors
    ///
    /// See [`Pool`].
    #[inline]
    pub fn scratch(&self, len: usize) -> Result<Buffer, AllocError> {
        self.scratch_of(len)
    }

    /// Like [`zeroed`](Self::zeroed), for any plain element type.
    ///
    /// # Errors
    ///
    /// See [`Pool`].
    #[inline]
    pub fn zeroed_of<T: Pod>(&self, len: usize) -> Result<Buffer<T>, AllocError> {
        Buffer::zeroed(&self.0, len)
    }

    /// Like [`scratch`](Self::scratch), for any plain element type.
    ///
    /// Only types for which every bit pattern is valid will do:
    ///
    /// ```compile_fail,E0277
    /// tensorpool::Pool::new().scratch_of::<bool>(1);
    /// ```
    ///
    /// # Errors
    ///
    /// See [`Pool`].
    #[inline]
    pub fn scratch_of<T: Pod>(&self, len: usize) -> Result<Buffer<T>, AllocError> {
        Buffer::scratch(&self.0, len)
    }

    /// A copy of `values`.
    ///
    /// ```
    /// let ids = tensorpool::Pool::shared().copied(&[101_u32, 7592, 102])?;
    /// assert_eq!(ids, [101, 7592, 102]);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// See [`Pool`].
    #[inline]
    pub fn copied<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>, AllocError> {
        Buffer::copied(&self.0, values)
    }

    /// Reserves and touches memory, so that requests for these numbers of floats, all live at once,
    /// are hits and take no page fault. Repeats count; a later call does not add to this one.
    ///
    /// ```
    /// let pool = tensorpool::Pool::new();
    /// pool.preallocate(&[1024, 1024, 1 << 20])?;
    /// let held = [pool.scratch(1024)?, pool.scratch(1024)?, pool.scratch(1 << 20)?];
    /// assert_eq!(pool.stats().hits, 3);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// See [`Pool`]. What was reserved by then stays idle.
    pub fn preallocate(&self, lens: &[usize]) -> Result<(), AllocError> {
        let bytes: Vec<u64> =
            lens.iter().map(|&len| bytes_of::<f32>(len)).collect::<Result<_, _>>()?;
        self.0.preallocate(&bytes, touch)
    }

    /// Gives idle memory back to the system, from every thread's heap, and returns how many bytes
    /// went. With nothing live and no other thread at work in the pool, nothing stays reserved.
    ///
    /// ```
    /// let pool = tensorpool::Pool::new();
    /// drop(pool.zeroed(1 << 20)?);
    /// assert_eq!(pool.trim(), 4 << 20);
    /// assert_eq!(pool.stats().reserved_bytes, 0);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    pub fn trim(&self) -> u64 {
        self.0.trim()
    }

    /// Gives back idle memory until `idle_bytes` are left, and returns how many bytes went. What has
    /// been unused for longest goes first. It is for programs with a timer of their own; for others
    /// there is [`PoolBuilder::release_after`].
    ///
    /// ```
    /// let pool = tensorpool::Pool::new();
    /// drop(pool.zeroed(1 << 20)?);
    /// assert_eq!(pool.trim_to(1 << 20), 3 << 20);
    /// assert_eq!(pool.stats().idle_bytes, 1 << 20);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    pub fn trim_to(&self, idle_bytes: u64) -> u64 {
        self.0.trim_to(idle_bytes)
    }

    /// The pool's counters.
    pub fn stats(&self) -> Stats {
        Stats::new(self.0.readings())
    }

    /// Where the pool's memory is. This empties the threads' heaps into the pool.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.0.views())
    }
}

impl PoolBuilder {
    /// Builds a pool in the process's own memory.
    ///
    /// # Errors
    ///
    /// [`AllocError::InvalidConfig`] if the budget is less than one page of the operating system.
    pub fn build(self) -> Result<Pool, AllocError> {
        self.build_on(SystemStorage)
    }

    /// Builds a pool in the memory of `storage`.
    ///
    /// # Errors
    ///
    /// [`AllocError::InvalidConfig`] if the storage's limits are impossible or the budget holds no page.
    pub fn build_on(self, storage: impl HostStorage) -> Result<Pool, AllocError> {
        self.start(Pages::on_host(AnyHost::new(storage), self.limits)?).map(Pool)
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.stats()).finish()
    }
}
