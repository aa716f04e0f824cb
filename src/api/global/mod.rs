//! The pool as a global allocator.

#![allow(unsafe_code)]

mod decay;
mod directory;
mod pooled;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    fmt, ptr,
};

use self::{
    directory::MIN_BYTES,
    pooled::{Found, Pooled},
};
use super::stats::Stats;
use crate::{meta::OnceBox, sync::membarrier};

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
/// There is no background thread. Memory that has not been needed for a second or two is released
/// in the course of later calls.
pub struct PoolAlloc<A = System> {
    inner: A,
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
        Self { inner, pooled: OnceBox::new() }
    }

    /// The counters of the pooled requests. A failure is a request that fell back to the inner allocator.
    pub fn stats(&self) -> Stats {
        self.pooled.get().map(|pooled| Stats::new(pooled.engine.readings())).unwrap_or_default()
    }

    /// Gives idle pages back to the system, and returns how many bytes went.
    pub fn trim(&self) -> u64 {
        self.pooled.get().map_or(0, |pooled| pooled.engine.trim())
    }

    /// A pooled allocation, and the offset from which it is known to be zero.
    #[inline]
    fn pooled(&self, layout: Layout) -> Option<(*mut u8, usize)> {
        if !cfg!(any(unix, windows)) {
            return None;
        }
        if decay::should_look() {
            self.look_at_the_clock();
        }
        if layout.size() < MIN_BYTES {
            return None;
        }
        never_unwind(|| self.pooled.get_or_fill(Pooled::new).ok()?.allocate(layout))
    }

    #[cold]
    fn look_at_the_clock(&self) {
        // A program's first call comes before its second thread, while this is instant.
        membarrier::prepare();
        never_unwind(|| self.pooled.get().map(Pooled::decay_if_due));
    }

    /// Runs `work` on a pooled allocation. A large request may have fallen back to the inner allocator.
    ///
    /// # Safety
    ///
    /// `start` is a live allocation of `layout`.
    #[inline]
    unsafe fn if_pooled<R>(
        &self,
        start: *mut u8,
        layout: Layout,
        work: impl FnOnce(&Pooled, Found<'_>) -> R,
    ) -> Option<R> {
        let pooled = (layout.size() >= MIN_BYTES).then(|| self.pooled.get())??;
        // SAFETY: the caller's promise.
        never_unwind(|| Some(work(pooled, unsafe { pooled.find(start, layout) }?)))
    }
}

/// Unwinding out of a global allocator is undefined behaviour, so a broken invariant aborts.
#[inline(never)]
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
// size, and none has fewer than `MIN_BYTES`. Nothing unwinds.
unsafe impl<A: GlobalAlloc> GlobalAlloc for PoolAlloc<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises hold for the inner allocator too.
        self.pooled(layout).map_or_else(|| unsafe { self.inner.alloc(layout) }, |(start, _)| start)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let Some((start, dirty_bytes)) = self.pooled(layout) else {
            // SAFETY: as in `alloc`.
            return unsafe { self.inner.alloc_zeroed(layout) };
        };
        // SAFETY: the dirty bytes are within the new allocation.
        unsafe { start.write_bytes(0, dirty_bytes) };
        start
    }

    #[inline]
    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise, and what is not pooled is the inner allocator's.
        unsafe {
            if self.if_pooled(start, layout, |_, found| Pooled::free(found)).is_none() {
                self.inner.dealloc(start, layout);
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, start: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller promises that the new size makes a valid layout.
        let new_layout = unsafe { Layout::from_size_align_unchecked(new_size, layout.align()) };
        let resize = |pooled: &Pooled, found: Found<'_>| {
            new_size >= MIN_BYTES && pooled.resize(found, new_size)
        };
        // SAFETY: the caller's promise.
        let moved = match unsafe { self.if_pooled(start, layout, resize) } {
            Some(true) => return start,
            // SAFETY: the caller promises that the new size is not zero.
            Some(false) => unsafe { self.alloc(new_layout) },
            None => match self.pooled(new_layout) {
                Some((moved, _)) => moved,
                // SAFETY: the inner allocator made it.
                None => return unsafe { self.inner.realloc(start, layout, new_size) },
            },
        };
        if !moved.is_null() {
            // SAFETY: two live allocations, each at least this long. The old one is the caller's.
            unsafe {
                ptr::copy_nonoverlapping(start, moved, layout.size().min(new_size));
                self.dealloc(start, layout);
            }
        }
        moved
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
