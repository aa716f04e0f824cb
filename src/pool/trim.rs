//! Giving idle memory back when the user or a timer asks for it.

use super::state::Engine;
use crate::{
    front_end::Heap,
    storage::Storage,
    threads::{Reach, Shard},
};

impl<S: Storage> Engine<S> {
    /// Gives every idle page back to the storage, and returns their bytes.
    pub(crate) fn trim(&self) -> u64 {
        let _in_flight = self.in_flight();
        self.pages.storage().flush();
        self.empty_all_heaps();
        self.lower_peaks(0);
        let released = self.pages.trim();
        self.pages.storage().flush();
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
        self.pages.storage().flush();
        let excess = || {
            let idle = self.pages.budget().reserved().saturating_sub(self.lent_bytes());
            self.pages.geometry().whole_pages(idle.saturating_sub(idle_bytes))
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
                evict(engine, shard, heap, self.pages.geometry().whole_pages(own_bytes));
            });
        });
        // 4. Blocks too.
        release_after(&|_| self.empty_all_heaps());

        self.pages.storage().flush();
        self.forget_released_peak(released)
    }

    /// Releases the memory that no request has used since the last call.
    pub(crate) fn decay(&self) {
        let _in_flight = self.in_flight();
        self.pages.storage().flush();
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
        self.pages.storage().flush();
    }

    fn forget_released_peak(&self, released_bytes: u64) -> u64 {
        if released_bytes > 0 {
            self.lower_peaks(self.pages.budget().reserved());
        }
        released_bytes
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use crate::Pool;

    /// Without the timer, whose hold on the heap can turn a request at that moment into a miss.
    #[test]
    fn what_is_needed_between_all_decays_stays() {
        let pool = Pool::new();
        drop(pool.scratch(100 << 18));
        for _ in 0..5 {
            drop([1, 2, 3].map(|mib| pool.scratch(mib << 18).unwrap()));
            pool.0.decay();
        }
        assert_eq!((pool.stats().reserved_bytes, pool.stats().misses), (6 << 20, 1));
    }
}
