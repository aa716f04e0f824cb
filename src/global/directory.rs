//! The pooled allocations by address, which with its size is all that `GlobalAlloc` is told of one.
//!
//! No two start in the same window of [`MIN_BYTES`], so an address has one entry to look at. Only an
//! allocation's owner writes that entry, and whatever hands over the allocation publishes it.

use std::{ptr::NonNull, sync::atomic::Ordering::Relaxed};

use crate::base::{
    containers::{Array, OnceBox},
    sync::AtomicPtr,
};

/// The smallest pooled allocation.
pub(super) const MIN_BYTES: usize = 64 << 10;
/// Three levels of this many cover the 48 bits of address that systems give unasked.
const FAN_OUT: usize = 1 << 11;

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
pub(super) struct Directory(Level<Level<Level<Entry>>>);

/// The index at each level.
#[inline]
fn path(start: *mut u8) -> [usize; 3] {
    let window = start.addr() / MIN_BYTES;
    [window / FAN_OUT / FAN_OUT, window / FAN_OUT % FAN_OUT, window % FAN_OUT]
}

impl Directory {
    #[inline]
    pub(super) fn get(&self, start: *mut u8) -> Option<&Entry> {
        let [high, middle, low] = path(start);
        self.0.get()?.get(high)?.get()?.get(middle)?.get()?.get(low)
    }

    #[cold]
    pub(super) fn make(&self, start: *mut u8) -> Option<&Entry> {
        self.make_with(start, Spare::new()?)
    }

    /// Allocates nothing, and so fails only for an address of more bits than systems give unasked.
    pub(super) fn make_with(&self, start: *mut u8, spare: Spare) -> Option<&Entry> {
        let [high, middle, low] = path(start);
        let level = self.0.get_or_take(spare.0)?.get(high)?;
        level.get_or_take(spare.1)?.get(middle)?.get_or_take(spare.2)?.get(low)
    }
}

/// All that one more entry can need.
pub(super) struct Spare(Level<Level<Level<Entry>>>, Level<Level<Entry>>, Level<Entry>);

impl Spare {
    pub(super) fn new() -> Option<Self> {
        fn level<T: Default>() -> Option<Level<T>> {
            let level = Level::new();
            level.get_or_fill(|| Array::new(FAN_OUT, |_| T::default())).ok()?;
            Some(level)
        }
        Some(Self(level()?, level()?, level()?))
    }
}
