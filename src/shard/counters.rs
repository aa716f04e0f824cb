//! Counts of allocations and returns.

use std::sync::atomic::Ordering::Relaxed;

use crate::sync::AtomicU64;

/// The byte counts wrap: a thread that frees what others allocate runs them below zero.
#[repr(C)]
pub(crate) struct Counters {
    hits: AtomicU64,
    live_bytes: AtomicU64,
    returns: AtomicU64,
    lent_bytes: AtomicU64,
    misses: AtomicU64,
}

/// The size of an allocation, or of some together.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bytes {
    /// As requested.
    pub(crate) live: u64,
    /// With the padding.
    pub(crate) lent: u64,
}

impl Bytes {
    /// For a sum over all threads, which racing readings can leave below zero.
    pub(crate) fn settled(self) -> Self {
        let [live, lent] = [self.live, self.lent].map(|sum| (sum as i64).max(0) as u64);
        Self { live, lent }
    }
}

/// The sum of some counters.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) returns: u64,
    pub(crate) bytes: Bytes,
}

/// Counters, and the right way for the calling thread to write them.
#[derive(Clone, Copy)]
pub(crate) struct Tally<'a> {
    counters: &'a Counters,
    /// Counters that only this thread writes need no read-modify-write.
    shared: bool,
}

impl Counters {
    pub(super) fn new() -> Self {
        let [hits, live_bytes, returns, lent_bytes, misses] = [0; 5].map(AtomicU64::new);
        Self { hits, live_bytes, returns, lent_bytes, misses }
    }

    #[inline(always)]
    pub(super) fn tally(&self, shared: bool) -> Tally<'_> {
        Tally { counters: self, shared }
    }

    pub(super) fn add_to(&self, totals: Totals) -> Totals {
        let add = |sum: u64, counter: &AtomicU64| sum.wrapping_add(counter.load(Relaxed));
        Totals {
            returns: add(totals.returns, &self.returns),
            hits: add(totals.hits, &self.hits),
            misses: add(totals.misses, &self.misses),
            bytes: Bytes {
                live: add(totals.bytes.live, &self.live_bytes),
                lent: add(totals.bytes.lent, &self.lent_bytes),
            },
        }
    }
}

impl Tally<'_> {
    #[inline(always)]
    pub(crate) fn allocated(self, bytes: Bytes, missed: bool) {
        self.add(if missed { &self.counters.misses } else { &self.counters.hits }, 1);
        self.resized(Bytes::default(), bytes);
    }

    #[inline(always)]
    pub(crate) fn returned(self, bytes: Bytes) {
        self.add(&self.counters.returns, 1);
        self.resized(bytes, Bytes::default());
    }

    #[inline(always)]
    pub(crate) fn resized(self, old: Bytes, new: Bytes) {
        self.add(&self.counters.live_bytes, new.live.wrapping_sub(old.live));
        self.add(&self.counters.lent_bytes, new.lent.wrapping_sub(old.lent));
    }

    #[inline(always)]
    fn add(self, counter: &AtomicU64, amount: u64) {
        match self.shared {
            false => counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed),
            true => _ = counter.fetch_add(amount, Relaxed),
        }
    }
}
