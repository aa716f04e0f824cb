//! One thread's counts of allocations and frees. A pool's statistics are their sum over all threads.

use std::{array, sync::atomic::Ordering::Relaxed};

use crate::{
    base::sync::{AtomicU64, Gauge},
    front_end::CLASSES,
};

/// The byte counts wrap, since a thread that frees what others allocate runs them below zero. A miss is not
/// also counted as a hit, so that each total is a plain sum and never seems to fall.
#[repr(C)]
pub(super) struct Counters {
    /// What the live buffers asked for.
    live_bytes: AtomicU64,
    run_hits: AtomicU64,
    run_frees: AtomicU64,
    /// The whole size of the live runs, and of the blocks that were misses.
    padded_bytes: AtomicU64,
    run_misses: AtomicU64,
    block_misses: AtomicU64,
    slow_paths: AtomicU64,
    /// By size class, which also tells their padding.
    block_hits: [AtomicU64; CLASSES],
    block_frees: [AtomicU64; CLASSES],
}

/// The sum of some counters.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) frees: u64,
    pub(crate) live_bytes: i64,
    /// The live bytes with their padding.
    pub(crate) padded_bytes: i64,
}

/// Counters, and the right way for the calling thread to write them.
#[derive(Clone, Copy)]
pub(crate) struct Tally<'a> {
    counters: &'a Counters,
    /// Counters that only this thread writes need no read-modify-write.
    is_shared: bool,
}

impl Counters {
    pub(super) fn new() -> Self {
        Self {
            live_bytes: AtomicU64::new(0),
            run_hits: AtomicU64::new(0),
            run_frees: AtomicU64::new(0),
            padded_bytes: AtomicU64::new(0),
            run_misses: AtomicU64::new(0),
            block_misses: AtomicU64::new(0),
            slow_paths: AtomicU64::new(0),
            block_hits: array::from_fn(|_| AtomicU64::new(0)),
            block_frees: array::from_fn(|_| AtomicU64::new(0)),
        }
    }

    /// For the one thread that writes these counters.
    #[inline(always)]
    pub(super) fn own_tally(&self) -> Tally<'_> {
        Tally { counters: self, is_shared: false }
    }

    #[inline(always)]
    pub(super) fn shared_tally(&self) -> Tally<'_> {
        Tally { counters: self, is_shared: true }
    }

    /// The operations that would have cost much more if the thread's cache had been flushed.
    pub(super) fn cache_operations(&self) -> u64 {
        self.runs() + self.slow_paths.load(Relaxed)
    }

    /// Whether the thread has freed as many runs as it has allocated.
    pub(super) fn is_between_jobs(&self) -> bool {
        self.runs() == self.run_frees.load(Relaxed)
    }

    pub(super) fn has_had_runs(&self) -> bool {
        self.runs() > 0
    }

    fn all(&self) -> impl Iterator<Item = &AtomicU64> {
        let sums = [&self.live_bytes, &self.padded_bytes, &self.run_frees];
        let requests = [&self.run_hits, &self.run_misses, &self.block_misses];
        sums.into_iter().chain(requests).chain(&self.block_hits).chain(&self.block_frees)
    }

    fn runs(&self) -> u64 {
        self.run_hits.load(Relaxed) + self.run_misses.load(Relaxed)
    }

    /// `block_bytes` has the size of each class in use.
    pub(super) fn add_to(&self, totals: &mut Totals, block_bytes: impl Iterator<Item = u64>) {
        let mut padded_bytes = self.padded_bytes.load(Relaxed);
        let (hits, frees) = read_together(&self.run_hits, &self.run_frees);
        totals.misses += self.run_misses.load(Relaxed) + self.block_misses.load(Relaxed);
        totals.hits += hits;
        totals.frees += frees;
        for (class, block_bytes) in block_bytes.enumerate() {
            let (hits, frees) = read_together(&self.block_hits[class], &self.block_frees[class]);
            totals.hits += hits;
            totals.frees += frees;
            padded_bytes =
                padded_bytes.wrapping_add(hits.wrapping_sub(frees).wrapping_mul(block_bytes));
        }
        totals.live_bytes = totals.live_bytes.wrapping_add(self.live_bytes.load(Relaxed) as i64);
        totals.padded_bytes = totals.padded_bytes.wrapping_add(padded_bytes as i64);
    }
}

/// The counters of the threads that have no state, and of the states that have been freed.
pub(super) struct SharedCounters {
    counters: Counters,
    /// The highest hits, misses and frees that a sum has had. A sum can overlook a state that is being absorbed,
    /// and these must never seem to fall.
    highest: [Gauge; 3],
}

impl SharedCounters {
    pub(super) fn new() -> Self {
        Self { counters: Counters::new(), highest: Default::default() }
    }

    #[inline(always)]
    pub(super) fn tally(&self) -> Tally<'_> {
        self.counters.shared_tally()
    }

    /// Takes over the counts of a state that no sum can find any more.
    pub(super) fn absorb(&self, other: &Counters) {
        for (sum, part) in self.counters.all().zip(other.all()) {
            sum.fetch_add(part.load(Relaxed), Relaxed);
        }
    }

    /// `block_bytes` has the size of each class in use. None of the `others` is absorbed meanwhile.
    pub(super) fn sum_with<'a>(
        &self,
        others: impl Iterator<Item = &'a Counters>,
        block_bytes: impl Iterator<Item = u64> + Clone,
    ) -> Totals {
        let mut totals = Totals::default();
        self.counters.add_to(&mut totals, block_bytes.clone());
        for counters in others {
            counters.add_to(&mut totals, block_bytes.clone());
        }
        let counts = [&mut totals.hits, &mut totals.misses, &mut totals.frees];
        for (count, highest) in counts.into_iter().zip(&self.highest) {
            highest.raise_to(*count);
            *count = highest.get();
        }
        totals
    }
}

/// Two counts as they stood at one moment, unless a few tries find none.
fn read_together(hits: &AtomicU64, frees: &AtomicU64) -> (u64, u64) {
    const TRIES: u32 = if cfg!(loom) { 1 } else { 8 };
    let mut counts = (hits.load(Relaxed), frees.load(Relaxed));
    for _ in 0..TRIES {
        let hits_again = hits.load(Relaxed);
        if hits_again == counts.0 {
            break;
        }
        counts = (hits_again, frees.load(Relaxed));
    }
    counts
}

impl Tally<'_> {
    #[inline(always)]
    pub(crate) fn block_hit(self, class: usize, requested_bytes: u64) {
        self.add(&self.counters.block_hits[class], 1);
        self.add(&self.counters.live_bytes, requested_bytes);
    }

    pub(crate) fn block_miss(self, block_bytes: u64, requested_bytes: u64) {
        self.add(&self.counters.block_misses, 1);
        self.resized(block_bytes, requested_bytes);
    }

    #[inline(always)]
    pub(crate) fn block_freed(self, class: usize, requested_bytes: u64) {
        self.add(&self.counters.block_frees[class], 1);
        self.add(&self.counters.live_bytes, requested_bytes.wrapping_neg());
    }

    #[inline(always)]
    pub(crate) fn run_hit(self, run_bytes: u64, requested_bytes: u64) {
        self.add(&self.counters.run_hits, 1);
        self.resized(run_bytes, requested_bytes);
    }

    pub(crate) fn run_miss(self, run_bytes: u64, requested_bytes: u64) {
        self.add(&self.counters.run_misses, 1);
        self.resized(run_bytes, requested_bytes);
    }

    #[inline(always)]
    pub(crate) fn run_freed(self, run_bytes: u64, requested_bytes: u64) {
        self.add(&self.counters.run_frees, 1);
        self.resized(run_bytes.wrapping_neg(), requested_bytes.wrapping_neg());
    }

    /// Both changes wrap.
    #[inline(always)]
    pub(crate) fn resized(self, more_run_bytes: u64, more_requested_bytes: u64) {
        self.add(&self.counters.padded_bytes, more_run_bytes);
        self.add(&self.counters.live_bytes, more_requested_bytes);
    }

    pub(super) fn took_a_slow_path(self) {
        self.add(&self.counters.slow_paths, 1);
    }

    #[inline(always)]
    fn add(self, counter: &AtomicU64, amount: u64) {
        if self.is_shared {
            counter.fetch_add(amount, Relaxed);
        } else {
            counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn totals_are_right_when_one_thread_frees_what_another_allocated() {
        let (producer, consumer) = (Counters::new(), Counters::new());
        producer.own_tally().block_miss(128, 100);
        producer.own_tally().block_hit(1, 90);
        producer.own_tally().run_hit(8192, 5000);
        consumer.shared_tally().block_freed(1, 100);
        consumer.shared_tally().run_freed(8192, 5000);
        let mut totals = Totals::default();
        for counters in [&consumer, &producer] {
            counters.add_to(&mut totals, [64, 128].into_iter());
        }
        let Totals { hits, misses, frees, live_bytes, padded_bytes } = totals;
        assert_eq!((hits, misses, frees, live_bytes, padded_bytes), (2, 1, 2, 90, 128));
    }
}
