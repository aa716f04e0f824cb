//! Counts of allocations and returns.

use std::sync::atomic::Ordering::Relaxed;

use crate::{base::sync::AtomicU64, front_end::CLASSES};

/// The byte counts wrap: a thread that frees what others allocate runs them below zero. A miss does not
/// count as lent, so that every total is a plain sum, and only rises however it is read.
#[repr(C)]
pub(crate) struct Counters {
    /// As requested.
    live_bytes: AtomicU64,
    runs_lent: AtomicU64,
    runs_returned: AtomicU64,
    /// Of the live runs, with their padding, and of the blocks that were misses.
    run_bytes: AtomicU64,
    runs_missed: AtomicU64,
    blocks_missed: AtomicU64,
    slow_paths: AtomicU64,
    /// By size class, which also tells their padding.
    blocks_lent: [AtomicU64; CLASSES],
    blocks_returned: [AtomicU64; CLASSES],
}

/// The sum of some counters.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) returns: u64,
    pub(crate) live_bytes: i64,
    /// With the padding.
    pub(crate) lent_bytes: i64,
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
        let [
            live_bytes,
            runs_lent,
            runs_returned,
            run_bytes,
            runs_missed,
            blocks_missed,
            slow_paths,
        ] = [0; 7].map(AtomicU64::new);
        let [blocks_lent, blocks_returned] = [(); 2].map(|()| [0; CLASSES].map(AtomicU64::new));
        Self {
            live_bytes,
            runs_lent,
            runs_returned,
            run_bytes,
            runs_missed,
            blocks_missed,
            slow_paths,
            blocks_lent,
            blocks_returned,
        }
    }

    #[inline(always)]
    pub(super) fn tally(&self, shared: bool) -> Tally<'_> {
        Tally { counters: self, shared }
    }

    /// The operations that would cost much more if the heap were taken.
    pub(super) fn heap_operations(&self) -> u64 {
        self.runs() + self.slow_paths.load(Relaxed)
    }

    /// Whether the thread has freed as many runs as it has had.
    pub(super) fn is_between_jobs(&self) -> bool {
        self.runs() == self.runs_returned.load(Relaxed)
    }

    pub(super) fn live_bytes(&self) -> u64 {
        self.live_bytes.load(Relaxed)
    }

    pub(super) fn has_had_runs(&self) -> bool {
        self.runs() > 0
    }

    fn runs(&self) -> u64 {
        self.runs_lent.load(Relaxed) + self.runs_missed.load(Relaxed)
    }

    /// `block_bytes` has the size of each class in use.
    pub(super) fn add_to(&self, totals: &mut Totals, block_bytes: impl Iterator<Item = u64>) {
        let mut lent_bytes = self.run_bytes.load(Relaxed);
        let (lent, returned) = read_together(&self.runs_lent, &self.runs_returned);
        totals.misses += self.runs_missed.load(Relaxed) + self.blocks_missed.load(Relaxed);
        totals.returns += returned;
        totals.hits += lent;
        for (class, block_bytes) in block_bytes.enumerate() {
            let (lent, returned) =
                read_together(&self.blocks_lent[class], &self.blocks_returned[class]);
            totals.returns += returned;
            totals.hits += lent;
            lent_bytes =
                lent_bytes.wrapping_add(lent.wrapping_sub(returned).wrapping_mul(block_bytes));
        }
        totals.live_bytes = totals.live_bytes.wrapping_add(self.live_bytes.load(Relaxed) as i64);
        totals.lent_bytes = totals.lent_bytes.wrapping_add(lent_bytes as i64);
    }
}

/// Two counts as they stood at one moment, unless a few tries find none.
fn read_together(lent: &AtomicU64, returned: &AtomicU64) -> (u64, u64) {
    let mut counts = (lent.load(Relaxed), returned.load(Relaxed));
    for _ in 0..if cfg!(loom) { 1 } else { 8 } {
        match lent.load(Relaxed) {
            again if again == counts.0 => break,
            again => counts = (again, returned.load(Relaxed)),
        }
    }
    counts
}

impl Tally<'_> {
    #[inline(always)]
    pub(crate) fn lent_block(self, class: usize, requested_bytes: u64) {
        self.add(&self.counters.blocks_lent[class], 1);
        self.add(&self.counters.live_bytes, requested_bytes);
    }

    #[inline(always)]
    pub(crate) fn returned_block(self, class: usize, requested_bytes: u64) {
        self.add(&self.counters.blocks_returned[class], 1);
        self.add(&self.counters.live_bytes, requested_bytes.wrapping_neg());
    }

    #[inline(always)]
    pub(crate) fn lent_run(self, run_bytes: u64, requested_bytes: u64) {
        self.add(&self.counters.runs_lent, 1);
        self.resized_run(run_bytes, requested_bytes);
    }

    #[inline(always)]
    pub(crate) fn returned_run(self, run_bytes: u64, requested_bytes: u64) {
        self.add(&self.counters.runs_returned, 1);
        self.resized_run(run_bytes.wrapping_neg(), requested_bytes.wrapping_neg());
    }

    /// Both changes wrap.
    #[inline(always)]
    pub(crate) fn resized_run(self, more_run_bytes: u64, more_requested_bytes: u64) {
        self.add(&self.counters.run_bytes, more_run_bytes);
        self.add(&self.counters.live_bytes, more_requested_bytes);
    }

    pub(super) fn took_a_slow_path(self) {
        self.add(&self.counters.slow_paths, 1);
    }

    /// Counts an allocation of `bytes`, with the padding, that needed memory from the storage.
    pub(crate) fn missed(self, is_run: bool, bytes: u64, requested_bytes: u64) {
        self.add(if is_run { &self.counters.runs_missed } else { &self.counters.blocks_missed }, 1);
        self.resized_run(bytes, requested_bytes);
    }

    #[inline(always)]
    fn add(self, counter: &AtomicU64, amount: u64) {
        match self.shared {
            false => counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed),
            true => _ = counter.fetch_add(amount, Relaxed),
        }
    }
}
