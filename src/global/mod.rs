//! The page layer as a global allocator.

#![allow(unsafe_code)]

mod decay;
mod heap;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    fmt, ptr,
};

use self::heap::Heap;
use crate::{Stats, meta::OnceBox, pages::Place};

/// Smaller requests go to the inner allocator.
const MIN_BYTES: usize = 64 << 10;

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
/// There is no background thread. Memory that has not been needed for a second or two, or for some
/// two thousand large frees, is released in the course of later calls.
pub struct PoolAlloc<A = System> {
    inner: A,
    heap: OnceBox<Heap>,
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
        Self { inner, heap: OnceBox::new() }
    }

    /// The counters of the pooled requests. A failure is a request that fell back to the inner allocator.
    pub fn stats(&self) -> Stats {
        self.heap.get().map(Heap::stats).unwrap_or_default()
    }

    /// Gives idle pages back to the system, and returns how many bytes went.
    pub fn trim(&self) -> u64 {
        self.heap.get().map_or(0, Heap::trim)
    }

    /// A pooled allocation, and the offset from which it is known to be zero.
    #[inline]
    fn pooled(&self, layout: Layout) -> Option<(*mut u8, usize)> {
        if !cfg!(any(unix, windows)) {
            return None;
        }
        if layout.size() < MIN_BYTES {
            if decay::small_call_is_due() {
                never_unwind(|| self.heap.get().map(Heap::tick));
            }
            return None;
        }
        never_unwind(|| self.heap.get_or_fill(Heap::new).ok()?.allocate(layout))
    }

    /// Routes by address, since a large request may have fallen back.
    #[inline]
    fn home(&self, start: *mut u8, layout: Layout) -> Option<(&Heap, Place)> {
        let heap = (layout.size() >= MIN_BYTES).then(|| self.heap.get())??;
        Some((heap, heap.locate(start)?))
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
// goes to the side that made the allocation, since no address of the inner allocator's can lie in a
// segment, and a pooled allocation never has fewer than `MIN_BYTES`. Nothing unwinds.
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
        match self.home(start, layout) {
            Some((heap, place)) => never_unwind(|| heap.free(place, layout.size())),
            // SAFETY: the inner allocator made it.
            None => unsafe { self.inner.dealloc(start, layout) },
        }
    }

    #[inline]
    unsafe fn realloc(&self, start: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller promises that the new size makes a valid layout.
        let new_layout = unsafe { Layout::from_size_align_unchecked(new_size, layout.align()) };
        let moved = match self.home(start, layout) {
            Some((heap, place)) => {
                if new_size >= MIN_BYTES
                    && never_unwind(|| heap.resize(place, layout.size(), new_size))
                {
                    return start;
                }
                // SAFETY: the caller promises that the new size is not zero.
                unsafe { self.alloc(new_layout) }
            }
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
