//! What stays reserved as a pool grows: [`most_to_reserve`] of its peak need, and where runs
//! cross threads [`most_for_all_heaps`] of its peak of live bytes. A trim and a decay lower both peaks.

use super::{
    state::{Engine, Shared},
    take::{Kind, Request},
};
use crate::{
    base::settings::{
        GROWTH_TO_A_POST, are_slabs_many, most_for_all_heaps, most_to_reserve, next_look_bytes,
    },
    front_end::Heap,
    storage::Storage,
    threads::{Reach, Shard},
};

/// What it would mean to serve a request with new memory.
pub(super) struct Growth {
    /// What the pool would then need.
    pub(super) needed_bytes: u64,
    /// The idle bytes for which the rules would have no room.
    pub(super) excess_bytes: u64,
}

impl<S: Storage> Engine<S> {
    pub(crate) fn peak_need_bytes(&self) -> u64 {
        self.shared.peak_need.get()
    }

    pub(super) fn lower_peaks(&self, bytes: u64) {
        let Shared { peak_need, peak_seen_live, next_look, .. } = &*self.shared;
        [peak_need, peak_seen_live, next_look].iter().for_each(|peak| peak.lower_to(bytes));
    }

    /// Raises the peak need to what it was when the thread's heap was emptiest. That is known only
    /// until the thread takes more pages.
    pub(super) fn note_past_need(&self) {
        let least_free_bytes = self.with_heap(|_, heap| heap.take_least_free_bytes()).unwrap_or(0);
        // What other threads keep counts as needed, or the pool would have taken it.
        self.shared.peak_need.raise_to(self.pages.taken_bytes().saturating_sub(least_free_bytes));
    }

    /// The most that the pool may reserve for `request`, whatever its busy threads keep.
    ///
    /// A thread that frees its own runs has a peak of its own and settles there, so it is exempt but for
    /// growth in many slabs, which all threads share. So is an eager storage,
    /// which takes back only whole segments.
    pub(super) fn ceiling_bytes(&self, request: Request<'_>) -> u64 {
        let (Shared { peak_seen_live, next_look, .. }, bytes) = (&*self.shared, request.bytes);
        let frees_its_own =
            |_: &Shard, heap: &mut Heap| !heap.offset_posts(bytes / GROWTH_TO_A_POST);
        let is_for_many_slabs = request.block_class().is_some() && self.has_many_slabs();
        let is_exempt = !self.pages.geometry().commits_on_demand
            || (!is_for_many_slabs && self.with_heap(frees_its_own) == Some(true));
        let ceiling_bytes =
            || if is_exempt { u64::MAX } else { most_for_all_heaps(peak_seen_live.get()) };
        // A look reads every thread's counter, so it is taken now and then, or where it decides something.
        let grown_bytes = self.pages.budget().reserved() + bytes;
        if grown_bytes > next_look.get().min(ceiling_bytes()) {
            peak_seen_live.raise_to(self.live_bytes() + bytes);
            next_look.set(next_look_bytes(grown_bytes));
        }
        ceiling_bytes()
    }

    pub(super) fn has_many_slabs(&self) -> bool {
        are_slabs_many(self.slabs.peak_count(), self.pages.budget().reserved())
    }

    /// Empties the heaps of threads that are not busy, or all if the pool may not grow by `bytes`: their
    /// free memory then coalesces. Says whether there was any.
    pub(super) fn recover_before_growth(&self, bytes: u64, ceiling_bytes: u64) -> bool {
        let is_too_large = self.pages.budget().reserved() + bytes > ceiling_bytes;
        if is_too_large {
            self.empty_all_heaps();
        }
        is_too_large || self.revoke(Reach::Idle)
    }

    pub(super) fn plan_growth(&self, request: Request<'_>, ceiling_bytes: u64) -> Growth {
        let (geometry, budget) = (self.pages.geometry(), self.pages.budget());
        let heap = self.with_heap(|_, heap| {
            (heap.free_run_bytes(), heap.barred_bytes(request.bytes, request.avoid), heap.top())
        });
        let (free_bytes, barred_bytes, top) = heap.unwrap_or_default();
        let extends_the_top = |&(end, top_bytes): &(_, u64)| {
            let rest_bytes = geometry.whole_pages(request.bytes.saturating_sub(top_bytes));
            request.kind == Kind::Run && self.pages.is_free(end, rest_bytes)
        };
        let top_bytes = top.filter(extends_the_top).map_or(0, |(_, bytes)| bytes);
        let grown_bytes = budget.reserved() + request.bytes.saturating_sub(top_bytes);

        let needed_bytes = self.pages.taken_bytes().saturating_sub(free_bytes) + request.bytes;
        let most_bytes =
            most_to_reserve(needed_bytes.max(self.shared.peak_need.get())).min(ceiling_bytes);
        Growth {
            // From now on, runs that would have done but for their segments count as needed. Otherwise
            // a model whose outputs stay apart from their inputs would replace segments on every pass.
            needed_bytes: needed_bytes + barred_bytes,
            excess_bytes: grown_bytes.saturating_sub(most_bytes),
        }
    }

    /// Releases `bytes` of idle memory: from the map, and then from the thread's heap.
    pub(super) fn release_excess(&self, bytes: u64) {
        let rest_bytes @ 1.. = bytes.saturating_sub(self.pages.release(bytes)) else { return };
        let give_back = |run| self.give_back(run);
        self.with_heap(|_, heap| match self.pages.geometry().commits_on_demand {
            true => heap.evict(self.pages.geometry().whole_pages(rest_bytes), give_back),
            // An eager storage takes back only whole segments.
            false => heap.evict_spans(give_back),
        });
        self.pages.release(rest_bytes);
    }
}
