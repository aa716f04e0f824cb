//! What stays reserved: [`most_to_reserve`] of the peak need, which a trim and a decay lower.

use super::{
    state::{Engine, Shared},
    take::{Kind, Request},
};
use crate::{
    heap::Heap,
    policy::{most_for_all_heaps, most_to_reserve},
    shard::{Reach, Shard},
    storage::Storage,
};

impl<S: Storage> Engine<S> {
    /// Gives every idle page back to the storage, and returns their bytes.
    pub(crate) fn trim(&self) -> u64 {
        let _in_flight = self.in_flight();
        self.pages.storage.flush();
        self.empty_all_heaps();
        self.lower_peaks(0);
        let released = self.pages.trim();
        self.pages.storage.flush();
        released
    }

    /// Gives back all idle memory and free address space, if that could let the system serve another's
    /// request for `bytes`, and says whether any went.
    pub(crate) fn make_way_for(&self, bytes: u64) -> bool {
        bytes <= self.shape.max_bytes
            && self.pages.could_serve_after_a_trim(bytes, self.lent_bytes())
            && (self.trim() > 0) | self.pages.unmap_free(0)
    }

    /// Releases idle memory until `idle_bytes` are left, the longest unused first, and returns how much.
    pub(crate) fn trim_to(&self, idle_bytes: u64) -> u64 {
        if idle_bytes == 0 {
            return self.trim();
        }
        let _in_flight = self.in_flight();
        self.pages.storage.flush();
        let excess = || {
            let idle = self.pages.budget.reserved().saturating_sub(self.lent_bytes());
            self.pages.geometry.whole_pages(idle.saturating_sub(idle_bytes))
        };
        let evict = |engine: &Self, shard: &Shard, heap: &mut Heap, bytes: u64| {
            engine.collect(shard, heap);
            heap.evict_oldest(bytes, |run| engine.give_back(run));
        };
        let mut released = 0;
        // What each step leaves in the map goes before the next takes more.
        let mut release_after = |step: &dyn Fn(u64)| {
            if let bytes @ 1.. = excess() {
                step(bytes);
                released += self.pages.release_oldest(bytes);
            }
        };

        // 1. Pages that no heap has asked for.
        release_after(&|_| ());
        // 2. The runs of threads that have paused or exited.
        release_after(&|bytes| {
            let left = || bytes.saturating_sub(self.pages.idle_bytes());
            self.for_other_heaps(Reach::Paused, |engine, shard, heap| {
                evict(engine, shard, heap, left())
            });
        });
        // 3. The same share of each other heap's, so that none loses what it uses while another keeps more.
        release_after(&|bytes| {
            let share = bytes as f64 / (bytes + idle_bytes) as f64;
            self.for_each_heap(|engine, shard, heap| {
                engine.collect(shard, heap);
                let own_bytes = (heap.free_run_bytes() as f64 * share) as u64;
                evict(engine, shard, heap, self.pages.geometry.whole_pages(own_bytes));
            });
        });
        // 4. Blocks too.
        release_after(&|_| self.empty_all_heaps());

        self.pages.storage.flush();
        self.forget_released_peak(released)
    }

    /// Releases the memory that no request has used since the last call.
    pub(crate) fn decay(&self) {
        let _in_flight = self.in_flight();
        self.pages.storage.flush();
        self.for_each_heap(|engine, shard, heap| {
            engine.collect(shard, heap);
            // Their slabs then age in the map, unless the thread takes them again.
            heap.drain_blocks(|blocks| engine.free_blocks(blocks));
            heap.evict_unused(|run| engine.give_back_unused(run));
            if heap.is_empty() {
                engine.deactivate(shard, heap);
            }
        });
        self.forget_released_peak(self.pages.release_unused());
        self.pages.storage.flush();
    }

    pub(crate) fn peak_need_bytes(&self) -> u64 {
        self.shared.peak_need.get()
    }

    fn forget_released_peak(&self, released_bytes: u64) -> u64 {
        if released_bytes > 0 {
            self.lower_peaks(self.pages.budget.reserved());
        }
        released_bytes
    }

    fn lower_peaks(&self, bytes: u64) {
        let Shared { peak_need, peak_seen_live, next_look, .. } = &*self.shared;
        [peak_need, peak_seen_live, next_look].iter().for_each(|peak| peak.lower_to(bytes));
    }

    /// Whose heaps to empty before the pool grows by `bytes`: the busy ones too, if they keep too much.
    pub(super) fn reach_before_growth(&self, bytes: u64) -> Reach {
        let Shared { peak_seen_live, next_look, .. } = &*self.shared;
        let most = || most_for_all_heaps(peak_seen_live.get());
        let grown = self.pages.budget.reserved() + bytes;
        // A look reads every thread's counter.
        if grown > next_look.get().min(most()) {
            peak_seen_live.raise_to(self.live_bytes() + bytes);
            next_look.set(grown + grown / 16);
        }
        if self.pages.geometry.lazy && self.pages.taken_bytes() + bytes > most() {
            Reach::All
        } else {
            Reach::Idle
        }
    }

    /// Raises the peak need to what it was when the thread's heap was emptiest. That is known only
    /// until the thread takes more pages.
    pub(super) fn note_past_need(&self) {
        let least_free_bytes = self.with_heap(|_, heap| heap.take_least_free_bytes()).unwrap_or(0);
        // What other threads keep counts as needed, or the pool would have taken it.
        self.shared.peak_need.raise_to(self.pages.taken_bytes().saturating_sub(least_free_bytes));
    }

    /// Releases the idle memory for which the retention rule has no room once the pool has grown for
    /// `request`, and returns the bytes that the pool will then need.
    pub(super) fn release_before_growth(&self, request: Request<'_>) -> u64 {
        let lazy = self.pages.geometry.lazy;
        let heap = self.with_heap(|_, heap| (heap.free_run_bytes(), heap.top()));
        let (free_bytes, top) = heap.unwrap_or_default();
        let extends = |&(end, free): &(_, u64)| {
            request.kind == Kind::Run
                && self.pages.is_free(
                    end,
                    self.pages.geometry.whole_pages(request.bytes.saturating_sub(free)),
                )
        };
        let top_bytes = top.filter(extends).map_or(0, |(_, bytes)| bytes);
        let needed = self.pages.taken_bytes().saturating_sub(free_bytes) + request.bytes;
        let most = most_to_reserve(needed.max(self.shared.peak_need.get()));
        let most = if lazy {
            most.min(most_for_all_heaps(self.shared.peak_seen_live.get()))
        } else {
            most
        };
        let grown = self.pages.budget.reserved() + request.bytes.saturating_sub(top_bytes);
        if let excess @ 1.. = grown.saturating_sub(most)
            && let rest @ 1.. = excess.saturating_sub(self.pages.release(excess))
        {
            let give_back = |run| self.give_back(run);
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
