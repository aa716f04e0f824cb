//! What stays reserved: [`most_to_reserve`] of the peak need, which a trim and a decay lower.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    state::Engine,
    take::{Kind, Request},
};
use crate::{heap::Heap, policy::most_to_reserve, shard::Reach, storage::Storage};

impl<S: Storage> Engine<S> {
    /// Gives every idle page back to the storage, and returns their bytes.
    pub(crate) fn trim(&self) -> u64 {
        let _in_flight = self.in_flight();
        self.pages.storage.flush();
        self.empty_all_heaps();
        self.shared.peak_need.store(0, Relaxed);
        let released = self.pages.trim();
        self.pages.storage.flush();
        released
    }

    /// Releases the memory that no request has used since the last call.
    pub(crate) fn decay(&self) {
        let _in_flight = self.in_flight();
        let mut unused_bytes = self.shared.least_idle.load(Relaxed).min(self.pages.idle_bytes());
        let mut evict = |heap: &mut Heap| {
            heap.evict_unused(|run| {
                unused_bytes += run.bytes();
                self.pages.give_back(run);
            });
        };
        self.with_heap(|shard, heap| (self.collect(shard, heap), evict(heap)));
        self.shards.revoke(Reach::All, |shard, heap| (self.collect(shard, heap), evict(heap)).1);
        if unused_bytes > 0 {
            self.pages.release(unused_bytes);
            self.shared.peak_need.fetch_min(self.pages.budget.reserved(), Relaxed);
        }
        self.shared.least_idle.store(self.pages.idle_bytes(), Relaxed);
    }

    /// Called after pages were taken from the map.
    pub(super) fn note_idle_bytes(&self) {
        if let least @ 1.. = self.shared.least_idle.load(Relaxed) {
            self.shared.least_idle.store(least.min(self.pages.idle_bytes()), Relaxed);
        }
    }

    /// Releases the idle memory for which the retention rule has no room once the pool has grown for
    /// `request`, and returns the bytes that the pool will then need.
    pub(super) fn release_before_growth(&self, request: Request<'_>) -> u64 {
        let lazy = self.pages.geometry.lazy;
        let heap = self
            .with_heap(|_, heap| (heap.free_run_bytes(), heap.take_least_free_bytes(), heap.top()));
        let (free_bytes, least_free_bytes, top) = heap.unwrap_or_default();
        let extends = |&(end, free): &(_, u64)| {
            request.kind == Kind::Run
                && self.pages.is_free(
                    end,
                    self.pages.geometry.whole_pages(request.bytes.saturating_sub(free)),
                )
        };
        let top_bytes = top.filter(extends).map_or(0, |(_, bytes)| bytes);
        // What other threads keep counts as needed, or the pool would have taken it.
        let taken = self.pages.taken_bytes();
        self.shared.peak_need.fetch_max(taken.saturating_sub(least_free_bytes), Relaxed);
        let needed = taken.saturating_sub(free_bytes) + request.bytes;
        let most = most_to_reserve(needed.max(self.shared.peak_need.load(Relaxed)));
        let grown = self.pages.budget.reserved() + request.bytes.saturating_sub(top_bytes);
        if let excess @ 1.. = grown.saturating_sub(most)
            && let rest @ 1.. = excess.saturating_sub(self.pages.release(excess))
        {
            let give_back = |run| self.pages.give_back(run);
            self.with_heap(|_, heap| match lazy {
                true => heap.evict(self.pages.geometry.whole_pages(rest), give_back),
                // An eager storage takes back only whole segments.
                false => heap.evict_spans(give_back),
            });
            self.pages.release(rest);
        }
        needed
    }
}
