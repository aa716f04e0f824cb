//! The size-class front end on host memory.

use std::{fmt, io};

use bytemuck::Pod;

use super::{
    buffer::{Buffer, size_of_slice, touch},
    builder::PoolBuilder,
    snapshot::Snapshot,
    stats::Stats,
};
use crate::{
    base::{containers::OnceBox, error::AllocError},
    pages::Pages,
    pool::Handle,
    storage::{AnyHost, HostStorage, SystemStorage},
};

/// A pool of tensor buffers in host memory, for any number of threads to share.
///
/// Clones are handles to the same pool. Its memory is released when the last handle and the last
/// buffer are gone. A [child](Self::child) or a [`Quota`](crate::Quota) is a `Pool` too, with a limit and statistics of
/// its own. Its trims and traces are the whole pool's.
///
/// Every request can fail with [`AllocError::Overflow`], [`AllocError::BudgetExhausted`],
/// [`AllocError::TooLarge`] or [`AllocError::Storage`]. A request for zero bytes always succeeds.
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
pub struct Pool(pub(crate) Handle<AnyHost>);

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
    /// what an earlier buffer of the same [tenant](Self::child) held.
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

    /// Like [`scratch_of`](Self::scratch_of), at an address that is a multiple of `alignment`, also after
    /// it has grown. Above 64 bytes it takes whole pages, and above a page it counts for `alignment` more.
    ///
    /// ```
    /// let sector = tensorpool::Pool::new().scratch_aligned::<u8>(512, 4096)?;
    /// assert_eq!(sector.as_ptr().addr() % 4096, 0);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// See [`Pool`]; [`AllocError::InvalidConfig`] unless `alignment` is a power of two; and
    /// [`AllocError::Alignment`] if it is above 1 GiB.
    pub fn scratch_aligned<T: Pod>(
        &self,
        len: usize,
        alignment: usize,
    ) -> Result<Buffer<T>, AllocError> {
        Ok(Buffer::aligned(&self.0, len, alignment)?.0)
    }

    /// Like [`scratch_aligned`](Self::scratch_aligned), all zero.
    ///
    /// ```
    /// let table = tensorpool::Pool::new().zeroed_aligned::<u64>(1000, 4096)?;
    /// assert!(table.as_ptr().addr() % 4096 == 0 && table.iter().all(|&entry| entry == 0));
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As there.
    pub fn zeroed_aligned<T: Pod>(
        &self,
        len: usize,
        alignment: usize,
    ) -> Result<Buffer<T>, AllocError> {
        let (buffer, dirty_bytes) = Buffer::aligned(&self.0, len, alignment)?;
        buffer.into_zeroed(&self.0, dirty_bytes)
    }

    /// An empty buffer with room for `capacity` elements, which [`Buffer::try_reserve`] can grow.
    ///
    /// # Errors
    ///
    /// See [`Pool`].
    pub fn with_capacity<T: Pod>(&self, capacity: usize) -> Result<Buffer<T>, AllocError> {
        let mut buffer = Buffer::scratch(&self.0, capacity)?;
        buffer.clear();
        Ok(buffer)
    }

    /// Reserves and touches memory, so that requests for these numbers of floats, all live at once,
    /// are hits and take no page fault. Repeats count; a later call does not add to this one.
    /// Of two requests that race for the same pages, one may still miss. The buffers must fit the
    /// limits of this pool, child or quota, though they count for nothing until they are allocated.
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
            lens.iter().map(|&len| size_of_slice::<f32>(len)).collect::<Result<_, _>>()?;
        self.0.preallocate(&bytes, touch)
    }

    /// Gives idle memory back to the system, from every thread's cache, and returns how many bytes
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

    /// The counters of this pool, child or quota, and all below it.
    pub fn stats(&self) -> Stats {
        Stats::new(self.0.stats())
    }

    /// Lowers the peaks in [`stats`](Self::stats) to what is in use now. Its children keep theirs.
    pub fn reset_peaks(&self) {
        self.0.reset_peaks();
    }

    /// Where the memory of this pool, child or quota is, with all below it. On the pool itself, this flushes
    /// the threads' caches.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.0.views())
    }

    /// Writes what [`PoolBuilder::record`] has recorded so far, as a trace for the `workers` example.
    ///
    /// ```
    /// let pool = tensorpool::Pool::builder().record(1_000_000).build()?;
    /// drop(pool.zeroed(256)?);
    /// let mut trace = Vec::new();
    /// pool.write_trace(&mut trace)?;
    /// assert!(trace.ends_with(b"a 0 1024\nf 0\n"));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of `output`, and [`InvalidInput`](io::ErrorKind::InvalidInput) if the pool does not record.
    pub fn write_trace(&self, output: impl io::Write) -> io::Result<()> {
        self.0.write_trace(output)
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
