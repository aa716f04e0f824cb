//! Getting at heaps: the thread's own, and by revocation those of others.

use super::state::Engine;
use crate::{
    front_end::Heap,
    storage::Storage,
    threads::{Notice, Reach, Shard},
};

impl<S: Storage> Engine<S> {
    /// Runs `work` on the thread's heap, unless it has none or a revoker has it. The work must not
    /// call the storage, which may take long and may use the pool.
    #[inline]
    pub(super) fn with_heap<R>(&self, work: impl FnOnce(&Shard, &mut Heap) -> R) -> Option<R> {
        let mut visit = self.is_open().then(|| self.shards.visit())??;
        let shard = visit.shard();
        Some(visit.with(|heap| {
            if !std::mem::replace(&mut heap.active, true) {
                self.shards.activate(shard);
                heap.add_credit(self.first_credit());
            }
            work(shard, heap)
        }))
    }

    /// Takes back the runs that other threads have freed.
    pub(super) fn collect(&self, shard: &Shard, heap: &mut Heap) {
        let bytes = heap.collect(shard.inbox.take(Notice::None));
        self.settle_credit(heap, bytes);
    }

    /// Empties other heaps into the slabs and the page map, and says whether there was any.
    pub(super) fn revoke(&self, reach: Reach) -> bool {
        self.for_other_heaps(reach, Self::deactivate)
    }

    /// Runs `work` on the heaps within `reach`, but for the thread's own in this engine.
    pub(super) fn for_other_heaps(
        &self,
        reach: Reach,
        mut work: impl FnMut(&Self, &Shard, &mut Heap),
    ) -> bool {
        self.engines().filter(|_| self.is_open()).fold(false, |any, engine| {
            let is_sibling = engine.serves != self.serves;
            // A thread that uses both engines in turn would pass one heap to and fro.
            let reach = if is_sibling && reach == Reach::Idle { Reach::Paused } else { reach };
            any | engine.shards.revoke(reach, is_sibling, |shard, heap| work(engine, shard, heap))
        })
    }

    pub(super) fn empty_own_heap(&self) {
        if let Some(mut visit) = self.is_open().then(|| self.shards.visit()).flatten() {
            let shard = visit.shard();
            visit.with(|heap| self.deactivate(shard, heap));
        }
    }

    /// Empties every heap that is not in use at this moment.
    pub(super) fn empty_all_heaps(&self) {
        self.empty_own_heap();
        self.revoke(Reach::All);
    }

    /// Runs `work` on every active heap that is not in use at this moment.
    pub(super) fn for_each_heap(&self, mut work: impl FnMut(&Self, &Shard, &mut Heap)) {
        self.with_heap(|shard, heap| work(self, shard, heap));
        self.for_other_heaps(Reach::All, work);
    }

    /// Passes on all that a heap holds.
    pub(super) fn drain(&self, heap: &mut Heap) {
        heap.drain_blocks(|blocks| self.free_blocks(blocks));
        heap.evict(u64::MAX, |run| self.give_back(run));
        self.return_credit(heap.take_credit(u64::MAX));
        heap.tabs.drain(|_| true).for_each(|tab| self.accounts.close_tab(tab));
    }

    pub(super) fn deactivate(&self, shard: &Shard, heap: &mut Heap) {
        // Before the notice, so that whoever finds the notice makes the shard active again.
        self.shards.deactivate(shard);
        let bytes = heap.collect(shard.inbox.take(Notice::Inactive));
        self.settle_credit(heap, bytes);
        self.drain(heap);
        // Only a want of memory for the heap's own records leaves a run in it.
        heap.active = heap.free_run_bytes() > 0;
        if heap.active {
            self.shards.activate(shard);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use testkit::threads::beside_sleepers;

    use super::Reach;
    use crate::Pool;

    #[test]
    fn a_revoker_that_stalls_keeps_only_one_heap_from_others() {
        let pool = Pool::new();
        let (shards, mut reached) = (&pool.0.shards, Vec::new());
        let revoke_twice = || {
            shards.revoke(Reach::All, false, |_, _| {
                let mut count = 0;
                shards.revoke(Reach::All, false, |_, _| count += 1);
                reached.push(count);
            });
        };
        beside_sleepers(4, || drop(pool.scratch(1)), revoke_twice);
        assert_eq!(reached, [3; 4]);
    }

    #[test]
    fn slabs_take_the_idle_pages_of_runs_before_they_revoke_a_heap() {
        let pool = Pool::new();
        let blocks = |count: usize| Vec::from_iter((0..count).map(|_| pool.scratch(8192).unwrap()));
        let _many_slabs = blocks(16);
        pool.preallocate(&[1 << 18]).unwrap();
        let take_more = || {
            blocks(16);
            assert_eq!(pool.0.shards.others().count(), 1);
        };
        beside_sleepers(1, || drop(pool.scratch(1)), take_more);
    }
}
