//! Counts of allocations and returns.

use std::sync::atomic::Ordering::Relaxed;

use crate::sync::AtomicU64;

/// The counters wrap: a thread that frees what others allocate runs its bytes below zero.
pub(crate) struct Tally {
    allocations: AtomicU64,
    returns: AtomicU64,
    live_bytes: AtomicU64,
    lent_bytes: AtomicU64,
}

/// The size of an allocation, or of some together.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bytes {
    /// As requested.
    pub(crate) live: u64,
    /// With the padding.
    pub(crate) lent: u64,
}

/// The sum of some tallies.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) allocations: u64,
    pub(crate) returns: u64,
    pub(crate) bytes: Bytes,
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
        let [allocations, returns, live_bytes, lent_bytes] = [0; 4].map(AtomicU64::new);
        Self { allocations, returns, live_bytes, lent_bytes }
    }

    #[inline(always)]
    pub(crate) fn allocated(&self, bytes: Bytes, writers: Writers) {
        writers.add(&self.allocations, 1);
        self.resized(Bytes::default(), bytes, writers);
    }

    #[inline(always)]
    pub(crate) fn returned(&self, bytes: Bytes, writers: Writers) {
        writers.add(&self.returns, 1);
        self.resized(bytes, Bytes::default(), writers);
    }

    #[inline(always)]
    pub(crate) fn resized(&self, old: Bytes, new: Bytes, writers: Writers) {
        writers.add(&self.live_bytes, new.live.wrapping_sub(old.live));
        writers.add(&self.lent_bytes, new.lent.wrapping_sub(old.lent));
    }

    pub(crate) fn add_to(&self, totals: Totals) -> Totals {
        let add = |sum: u64, counter: &AtomicU64| sum.wrapping_add(counter.load(Relaxed));
        Totals {
            returns: add(totals.returns, &self.returns),
            allocations: add(totals.allocations, &self.allocations),
            bytes: Bytes {
                live: add(totals.bytes.live, &self.live_bytes),
                lent: add(totals.bytes.lent, &self.lent_bytes),
            },
        }
    }
}
