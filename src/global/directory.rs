//! The pooled allocations by address, which with its size is all that `GlobalAlloc` is told of one.
//!
//! A directory is for allocations of at least its `WINDOW_BYTES`. No two of those start in the same window of that
//! size, so an address has one entry to look at. Only an allocation's owner writes that entry, and whatever hands
//! over the allocation publishes it.

use std::{ptr::NonNull, sync::atomic::Ordering::Relaxed};

use crate::base::{
    containers::{Array, OnceBox},
    sync::AtomicPtr,
};

/// Three levels of this many cover the 48 bits of address that systems give unasked.
const fn fan_out(window_bytes: usize) -> usize {
    1 << (48 - window_bytes.ilog2()).div_ceil(3)
}

#[derive(Default)]
pub(super) struct Entry {
    start: AtomicPtr<u8>,
    record: AtomicPtr<()>,
}

impl Entry {
    #[inline]
    pub(super) fn set(&self, start: *mut u8, record: NonNull<()>) {
        self.record.store(record.as_ptr(), Relaxed);
        self.start.store(start, Relaxed);
    }

    #[inline]
    pub(super) fn clear(&self) {
        self.start.store(std::ptr::null_mut(), Relaxed);
    }

    /// The record of the allocation that starts at `start`, if there is one.
    #[inline]
    pub(super) fn record(&self, start: *mut u8) -> Option<NonNull<()>> {
        if self.start.load(Relaxed) == start {
            NonNull::new(self.record.load(Relaxed))
        } else {
            None
        }
    }
}

type Level<T> = OnceBox<Array<T>>;

#[derive(Default)]
pub(super) struct Directory<const WINDOW_BYTES: usize>(Level<Level<Level<Entry>>>);

impl<const WINDOW_BYTES: usize> Directory<WINDOW_BYTES> {
    /// The index at each level.
    #[inline]
    fn path(start: *mut u8) -> [usize; 3] {
        let (window, fan_out) = (start.addr() / WINDOW_BYTES, const { fan_out(WINDOW_BYTES) });
        [window / fan_out / fan_out, window / fan_out % fan_out, window % fan_out]
    }

    #[inline]
    pub(super) fn get(&self, start: *mut u8) -> Option<&Entry> {
        let [high, middle, low] = Self::path(start);
        self.0.get()?.get(high)?.get()?.get(middle)?.get()?.get(low)
    }

    #[inline(always)]
    pub(super) fn has_been_used(&self) -> bool {
        self.0.get().is_some()
    }

    #[cold]
    pub(super) fn make(&self, start: *mut u8) -> Option<&Entry> {
        self.make_with(start, Spare::new()?)
    }

    /// Allocates nothing, and so fails only for an address of more bits than systems give unasked.
    pub(super) fn make_with(&self, start: *mut u8, spare: Spare<WINDOW_BYTES>) -> Option<&Entry> {
        let [high, middle, low] = Self::path(start);
        let level = self.0.get_or_take(spare.0)?.get(high)?;
        level.get_or_take(spare.1)?.get(middle)?.get_or_take(spare.2)?.get(low)
    }
}

/// All that one more entry can need.
pub(super) struct Spare<const WINDOW_BYTES: usize>(
    Level<Level<Level<Entry>>>,
    Level<Level<Entry>>,
    Level<Entry>,
);

impl<const WINDOW_BYTES: usize> Spare<WINDOW_BYTES> {
    pub(super) fn new() -> Option<Self> {
        Some(Self(Self::level()?, Self::level()?, Self::level()?))
    }

    fn level<T: Default>() -> Option<Level<T>> {
        let level = Level::new();
        level.get_or_fill(|| Array::new(fan_out(WINDOW_BYTES), |_| T::default())).ok()?;
        Some(level)
    }
}
