//! The pool as a global allocator.

#![allow(unsafe_code)]

mod account;
mod current;
mod decay;
mod directory;
mod inner_bytes;
mod pooled;
mod realloc;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    fmt, io, ptr,
    time::Duration,
};

pub use self::account::AllocAccount;
use self::pooled::Pooled;
use crate::{
    api::{snapshot::Snapshot, stats::Stats},
    base::{
        containers::OnceBox,
        error::AllocError,
        settings::{CHARGED_BYTES, POOLED_BYTES},
        sync::membarrier,
    },
    pages::HugePages,
    storage::os::keeping_last_error,
};

/// A global allocator that serves requests of 64 KiB and more from pooled pages, and passes the
/// rest to an inner allocator.
///
/// It reaches libraries that keep their tensors in `Vec`s, such as candle and burn:
///
/// ```
/// #[global_allocator]
/// static ALLOC: tensorpool::PoolAlloc = tensorpool::PoolAlloc::new();
///
/// let activations = vec![0.0_f32; 1 << 20];
/// assert!(ALLOC.stats().live_bytes >= 4 << 20);
/// ```
///
/// The inner allocator also gets what the pages cannot serve: alignments above a page, any request
/// once the system refuses memory, and everything on a target without virtual memory.
///
/// Memory that has not been needed for a second or two is released in the course of later allocations,
/// however small. There is no thread unless [`release_after`](Self::release_after) asks for one, or a request
/// for a quota has to wait.
///
/// It can have a [budget](Self::set_max_bytes), tenants and quotas, as a [`Pool`](crate::Pool) can. See [`AllocAccount`].
pub struct PoolAlloc<A = System> {
    inner: A,
    huge_pages: HugePages,
    max_events: Option<u64>,
    pooled: OnceBox<Pooled>,
}

impl PoolAlloc {
    /// An allocator with the system's for its inner one.
    pub const fn new() -> Self {
        Self::with_inner(System)
    }
}

impl<A> PoolAlloc<A> {
    /// An allocator that passes small requests to `inner`.
    pub const fn with_inner(inner: A) -> Self {
        Self { inner, huge_pages: HugePages::Earned, max_events: None, pooled: OnceBox::new() }
    }

    /// Says when to ask for huge pages: by default, [`HugePages::Earned`]. It has no effect once the
    /// allocator has been used.
    #[must_use]
    pub const fn huge_pages(mut self, when: HugePages) -> Self {
        self.huge_pages = when;
        self
    }

    /// Records the first `max_events` pooled allocations and frees, for [`write_trace`](Self::write_trace).
    /// It has no effect once the allocator has been used.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOC: tensorpool::PoolAlloc = tensorpool::PoolAlloc::new().record(1_000_000);
    ///
    /// let activations = std::hint::black_box(vec![0.0_f32; 1 << 20]);
    /// ALLOC.write_trace(std::io::stdout())?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[must_use]
    pub const fn record(mut self, max_events: u64) -> Self {
        self.max_events = Some(max_events);
        self
    }

    /// Gives back memory that has not been needed for `period`, and no sooner, even while the program
    /// makes no call. It goes before twice that time has passed.
    ///
    /// The first call starts one sleeping thread, and later ones change its period. The child of a `fork`
    /// must call this again, or else memory goes back there as it does by default.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOC: tensorpool::PoolAlloc = tensorpool::PoolAlloc::new();
    ///
    /// ALLOC.release_after(std::time::Duration::from_secs(10))?;
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`AllocError::Storage`] if the system has no thread to give. Memory then goes back as before.
    pub fn release_after(&'static self, period: Duration) -> Result<(), AllocError> {
        self.pooled()?.handle.decay_every(period)
    }

    /// The counters of the pooled requests. A failure is a request that fell back to the inner allocator.
    pub fn stats(&self) -> Stats {
        self.pooled.get().map(|pooled| Stats::new(pooled.handle.stats())).unwrap_or_default()
    }

    /// Like [`Pool::reset_peaks`](crate::Pool::reset_peaks).
    pub fn reset_peaks(&self) {
        if let Some(pooled) = self.pooled.get() {
            pooled.handle.reset_peaks();
        }
    }

    /// Where the pooled memory is. This flushes the threads' caches.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.pooled.get().map(|pooled| pooled.handle.views()).unwrap_or_default())
    }

    /// Like [`Pool::write_trace`](crate::Pool::write_trace), for the pooled requests.
    ///
    /// # Errors
    ///
    /// As there.
    pub fn write_trace(&self, output: impl io::Write) -> io::Result<()> {
        self.pooled()?.handle.write_trace(output)
    }

    /// Gives idle pages back to the system, and returns how many bytes went.
    pub fn trim(&self) -> u64 {
        self.pooled.get().map_or(0, |pooled| pooled.handle.trim())
    }

    /// Like [`Pool::trim_to`](crate::Pool::trim_to).
    pub fn trim_to(&self, idle_bytes: u64) -> u64 {
        self.pooled.get().map_or(0, |pooled| pooled.handle.trim_to(idle_bytes))
    }

    #[inline]
    fn pooled(&self) -> Result<&Pooled, AllocError> {
        self.pooled.get_or_fill(|| Pooled::new(self.huge_pages, self.max_events))
    }

    /// Serves a request of `bytes` with `pooled`, or else with `inner`, which has `inner_bytes` of it already.
    #[inline(always)]
    fn serve(
        &self,
        bytes: usize,
        inner_bytes: usize,
        pooled: impl FnOnce() -> Option<*mut u8>,
        inner: impl Fn() -> *mut u8,
    ) -> *mut u8 {
        if !cfg!(any(unix, windows)) {
            return inner();
        }
        keeping_last_error(|| {
            if decay::should_poll() {
                self.poll_the_clock();
            }
            if let Some(start) = pooled() {
                return start;
            }
            let mut start = inner();
            if start.is_null() && self.make_room(bytes) {
                start = inner();
            }
            if !start.is_null() {
                self.count_inner(bytes.wrapping_sub(inner_bytes));
            }
            start
        })
    }

    #[cold]
    #[inline(never)]
    fn poll_the_clock(&self) {
        decay::poll_later();
        match self.pooled.get() {
            Some(pooled) => never_unwind(|| pooled.decay_if_due()),
            // A program's first call comes before its second thread, while this is instant.
            None => membarrier::prepare(),
        }
    }

    /// Counts a change in what the inner allocator has live, which wraps.
    #[inline(always)]
    fn count_inner(&self, more_bytes: usize) {
        if cfg!(any(unix, windows)) && inner_bytes::count(more_bytes) {
            self.report_inner();
        }
    }

    #[cold]
    #[inline(never)]
    fn report_inner(&self) {
        let more_bytes = inner_bytes::take_change();
        let report = |pooled: &Pooled| pooled.inner_bytes.report(more_bytes, &pooled.handle);
        never_unwind(|| self.pooled().map(report).ok());
    }

    /// Gives back what may have kept the inner allocator from serving `bytes`, and says whether there was any.
    #[cold]
    #[inline(never)]
    fn make_room(&self, bytes: usize) -> bool {
        never_unwind(|| {
            self.pooled.get().is_some_and(|pooled| pooled.handle.make_way_for(bytes as u64))
        })
    }

    /// A pooled allocation. This and the next are calls, so that little is inlined for small requests.
    #[inline(never)]
    fn allocate(&self, layout: Layout) -> Option<*mut u8> {
        never_unwind(|| Some(self.pooled().ok()?.allocate(layout)?.0))
    }

    #[inline(never)]
    fn allocate_zeroed(&self, layout: Layout) -> Option<*mut u8> {
        never_unwind(|| self.pooled().ok()?.allocate_zeroed(layout))
    }

    /// The pool, if it could have an allocation of `layout`.
    #[inline(always)]
    fn pool_for(&self, layout: Layout) -> Option<&Pooled> {
        if layout.size() < CHARGED_BYTES {
            return None;
        }
        self.pooled.get().filter(|pooled| layout.size() >= POOLED_BYTES || pooled.has_had_small())
    }
}

/// Frees an allocation if it is pooled, and says whether it was. A large request may have fallen back to the inner
/// allocator.
///
/// # Safety
///
/// `start` is a live allocation of `layout`, which the caller gives up.
#[inline(never)]
unsafe fn free_if_pooled(pooled: &Pooled, start: *mut u8, layout: Layout) -> bool {
    // SAFETY: the caller's promise.
    never_unwind(|| unsafe { pooled.find(start, layout) }.map(Pooled::free).is_some())
}

/// Whether a new allocation of `bytes` on this thread is one for the pool.
#[inline(always)]
fn is_for_the_pool(bytes: usize) -> bool {
    bytes >= CHARGED_BYTES && (bytes >= POOLED_BYTES || current::is_entered())
}

/// Unwinding out of a global allocator is undefined behaviour, so a broken invariant aborts.
#[inline(always)]
fn never_unwind<R>(work: impl FnOnce() -> R) -> R {
    struct Abort;
    impl Drop for Abort {
        fn drop(&mut self) {
            std::process::abort();
        }
    }
    let abort = Abort;
    let result = work();
    std::mem::forget(abort);
    result
}

// SAFETY: a pooled allocation lies, aligned, in pages that are its own until it is freed. Each call
// goes to the side that made the allocation, since the directory has every pooled one by address and
// size, and none has fewer than `CHARGED_BYTES`. Nothing unwinds.
unsafe impl<A: GlobalAlloc> GlobalAlloc for PoolAlloc<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises hold for the inner allocator too.
        let inner = || unsafe { self.inner.alloc(layout) };
        let pooled = || if is_for_the_pool(layout.size()) { self.allocate(layout) } else { None };
        self.serve(layout.size(), 0, pooled, inner)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        let inner = || unsafe { self.inner.alloc_zeroed(layout) };
        let pooled =
            || if is_for_the_pool(layout.size()) { self.allocate_zeroed(layout) } else { None };
        self.serve(layout.size(), 0, pooled, inner)
    }

    #[inline]
    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise, and what is not pooled is the inner allocator's.
        keeping_last_error(|| unsafe {
            if !self.pool_for(layout).is_some_and(|pooled| free_if_pooled(pooled, start, layout)) {
                self.count_inner(layout.size().wrapping_neg());
                self.inner.dealloc(start, layout);
            }
        });
    }

    #[inline]
    unsafe fn realloc(&self, start: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller promises that the new size makes a valid layout.
        let new_layout = unsafe { Layout::from_size_align_unchecked(new_size, layout.align()) };
        let copy_to = |moved: *mut u8| {
            if !moved.is_null() {
                // SAFETY: two live allocations, each at least this long. The old one is the caller's.
                unsafe {
                    ptr::copy_nonoverlapping(start, moved, layout.size().min(new_size));
                    self.dealloc(start, layout);
                }
            }
            moved
        };
        if let Some(pool) = self.pool_for(layout)
            // SAFETY: the caller's promise.
            && let Some(found) = never_unwind(|| unsafe { pool.find(start, layout) })
        {
            let pooled = || never_unwind(|| pool.reallocate(found, new_layout));
            // SAFETY: the caller promises that the new size is not zero.
            let inner = || copy_to(unsafe { self.inner.alloc(new_layout) });
            return self.serve(new_size, 0, pooled, inner);
        }
        // A large one is the inner allocator's because the pages could not serve it, and stays there.
        let may_move = layout.size() < POOLED_BYTES && is_for_the_pool(new_size);
        let pooled = || if may_move { self.allocate(new_layout).map(copy_to) } else { None };
        // SAFETY: the inner allocator made it.
        self.serve(new_size, layout.size(), pooled, || unsafe {
            self.inner.realloc(start, layout, new_size)
        })
    }
}

impl<A: Default> Default for PoolAlloc<A> {
    fn default() -> Self {
        Self::with_inner(A::default())
    }
}

impl<A> fmt::Debug for PoolAlloc<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PoolAlloc").field(&self.stats()).finish()
    }
}
