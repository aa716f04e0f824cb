//! When it is worth emptying the threads' caches, so that a waiter can have the budget that their unused records take.
//!
//! The queue asks after every free. In a full server most of those only undo an allocation, and to flush for each
//! would take every thread's cache away all the time. So this compares the pool with how the last flush found it.

use crate::{
    base::{settings::frees_between_flushes, sync::Gauge},
    threads::RunCounts,
};

/// What decides how many records a flush could free.
#[derive(Clone, Copy)]
pub(super) struct RecordUse {
    pub(super) runs: RunCounts,
    /// The bookkeeping of all threads' caches.
    pub(super) cache_bytes: u64,
}

/// It only steers, so threads that race here need not agree.
#[derive(Default)]
pub(super) struct LastFlush {
    live_runs: Gauge,
    freed_runs: Gauge,
    cache_bytes: Gauge,
}

impl LastFlush {
    /// `before` must be read before the flush. A free that came too late for it then still counts as a change.
    pub(super) fn note(&self, before: RecordUse) {
        self.live_runs.set(before.runs.live());
        self.freed_runs.set(before.runs.freed);
        self.cache_bytes.set(before.cache_bytes);
    }

    /// Makes sure that the next flush is not left out.
    pub(super) fn forget(&self) {
        self.live_runs.set(u64::MAX);
    }

    /// Whether another flush may find more to free.
    pub(super) fn is_outdated(&self, now: RecordUse) -> bool {
        let live_runs = self.live_runs.get();
        let has_fewer_runs = now.runs.live() < live_runs;
        let has_other_records = now.cache_bytes != self.cache_bytes.get();
        // New runs may have left a chunk of records empty, by taking the place of those that kept it in use.
        let has_replaced_many =
            now.runs.freed >= self.freed_runs.get() + frees_between_flushes(live_runs);
        has_fewer_runs || has_other_records || has_replaced_many
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_frees_that_undo_a_few_allocations_need_no_flush() {
        let usage = |allocated, freed, cache_bytes| RecordUse {
            runs: RunCounts { allocated, freed },
            cache_bytes,
        };
        let last = LastFlush::default();
        last.note(usage(900, 100, 5000));
        assert!(!last.is_outdated(usage(1000, 200, 5000)));
        assert!(last.is_outdated(usage(900, 101, 5000)));
        assert!(last.is_outdated(usage(901, 101, 6000)));
        assert!(last.is_outdated(usage(1001, 201, 5000)));
        last.forget();
        assert!(last.is_outdated(usage(900, 100, 5000)));
    }
}
