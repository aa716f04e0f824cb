//! Counts of allocations and returns.

use std::sync::atomic::Ordering::Relaxed;

use crate::sync::AtomicU64;

/// The counters wrap: a thread that frees what others allocate runs `live_bytes` below zero.
pub(crate) struct Tally {
    allocations: AtomicU64,
    returns: AtomicU64,
    live_bytes: AtomicU64,
}

/// The sum of some tallies.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) allocations: u64,
    pub(crate) returns: u64,
    pub(crate) live_bytes: u64,
}

/// Who may write a tally.
#[derive(Clone, Copy)]
pub(crate) enum Writers {
    /// Its thread alone, which needs no read-modify-write.
    One,
    Many,
}

impl Writers {
    #[inline(always)]
    fn add(self, counter: &AtomicU64, amount: u64) {
        match self {
            Self::One => counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed),
            Self::Many => _ = counter.fetch_add(amount, Relaxed),
        }
    }
}

impl Tally {
    pub(crate) fn new() -> Self {
        let zero = || AtomicU64::new(0);
        Self { allocations: zero(), returns: zero(), live_bytes: zero() }
    }

    #[inline(always)]
    pub(crate) fn allocated(&self, bytes: u64, writers: Writers) {
        writers.add(&self.allocations, 1);
        writers.add(&self.live_bytes, bytes);
    }

    #[inline(always)]
    pub(crate) fn returned(&self, bytes: u64, writers: Writers) {
        writers.add(&self.returns, 1);
        writers.add(&self.live_bytes, bytes.wrapping_neg());
    }

    pub(crate) fn resized(&self, old_bytes: u64, new_bytes: u64) {
        Writers::Many.add(&self.live_bytes, new_bytes.wrapping_sub(old_bytes));
    }

    pub(crate) fn add_to(&self, totals: Totals) -> Totals {
        Totals {
            returns: totals.returns.wrapping_add(self.returns.load(Relaxed)),
            allocations: totals.allocations.wrapping_add(self.allocations.load(Relaxed)),
            live_bytes: totals.live_bytes.wrapping_add(self.live_bytes.load(Relaxed)),
        }
    }
}
