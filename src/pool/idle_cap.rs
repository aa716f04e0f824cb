//! The cap on idle bytes.
//!
//! A heap keeps no more than its credit, and a run in an inbox carries credit of its own. All credit
//! and the idle pages in the map together stay within the cap, so a hit need not look at it. With no
//! cap, an active heap has more credit than it can use.

use std::sync::atomic::Ordering::Relaxed;

use super::state::Engine;
use crate::{
    base::settings::{bins_bytes, is_credit_wasted},
    front_end::Heap,
    storage::Storage,
    threads::Reach,
};

const UNLIMITED: u64 = 1 << 62;

impl<S: Storage> Engine<S> {
    /// What a heap gets when it becomes active.
    pub(super) fn first_credit(&self) -> u64 {
        if self.cap().is_some() { 0 } else { UNLIMITED }
    }

    /// Gets the thread's heap room for the `wanted` bytes: with more credit, or else in place of its
    /// least useful runs.
    pub(super) fn make_room(&self, wanted: impl Fn(&Heap) -> u64) {
        let Some(cap) = self.cap() else { return };
        let shortfall =
            |heap: &Heap| if wanted(heap) > cap { 0 } else { heap.shortfall(wanted(heap)) };
        let Some(bytes @ 1..) = self.with_heap(|_, heap| shortfall(heap)) else { return };
        let credit = self.obtain_credit(bytes);
        let kept = self.with_heap(|_, heap| {
            heap.add_credit(credit);
            let bytes = self.pages.geometry().whole_pages(shortfall(heap));
            heap.evict(bytes, |run| self.give_back(run));
        });
        if kept.is_none() {
            self.return_credit(credit);
        }
    }

    /// Gets credit for a run that goes to an inbox, or says that there is too little.
    pub(super) fn obtain_all_credit(&self, bytes: u64) -> bool {
        let Some(cap) = self.cap() else { return true };
        let credit = if bytes <= cap { self.obtain_credit(bytes) } else { 0 };
        if credit < bytes {
            self.return_credit(credit);
        }
        credit == bytes
    }

    /// Takes over the credit of `bytes` from the heap's inbox, as far as the heap needs it.
    pub(super) fn settle_credit(&self, heap: &mut Heap, bytes: u64) {
        if self.cap().is_some() && bytes > 0 {
            heap.add_credit(bytes);
            self.return_credit(heap.take_credit(bytes));
        }
    }

    pub(super) fn return_credit(&self, bytes: u64) {
        if self.cap().is_some() && bytes > 0 {
            self.shared.credit.fetch_sub(bytes, Relaxed);
        }
    }

    /// Releases the idle pages for which the cap has no room.
    pub(crate) fn release_above_cap(&self) {
        if !self.release_for_credit(0) {
            // An eager storage takes back only whole segments, and the heap may have a part of one.
            self.empty_own_heap();
            self.release_for_credit(0);
        }
    }

    pub(super) fn cap(&self) -> Option<u64> {
        self.pages.limits().max_idle_bytes
    }

    /// Up to `bytes` of credit, in place of idle pages or of what other heaps keep.
    fn obtain_credit(&self, bytes: u64) -> u64 {
        let cap = self.cap().unwrap_or(0);
        if self.shared.credit.load(Relaxed) + bytes > cap {
            self.revoke(Reach::Idle);
        }
        // Slabs come and go through the map, so a thread that uses blocks leaves room for some there.
        let for_slabs = self.with_heap(|_, heap| heap.bins.bytes_at_limits()).unwrap_or(0);
        let for_heaps = cap - for_slabs.min(bins_bytes(0, cap));
        let bytes = bytes.min(for_heaps.saturating_sub(self.shared.credit.load(Relaxed)));
        self.release_for_credit(bytes);
        self.unused_credit(bytes)
    }

    /// Releases idle pages until the cap has room for `bytes` more credit, and says whether it could.
    pub(super) fn release_for_credit(&self, bytes: u64) -> bool {
        let Some(cap) = self.cap() else { return true };
        let excess = || {
            let allowed = cap.saturating_sub(self.shared.credit.load(Relaxed) + bytes);
            self.pages.idle_bytes().saturating_sub(allowed)
        };
        // A heap's credit stays at the most that it has kept, also while it has lent all that.
        let return_unused = |heap: &mut Heap| self.return_credit(heap.take_credit(u64::MAX));
        if excess() > 0 {
            self.with_heap(|_, heap| return_unused(heap));
        }
        let kept_bytes = || self.pages.taken_bytes().saturating_sub(self.lent_bytes());
        let unused_bytes = || self.shared.credit.load(Relaxed).saturating_sub(kept_bytes());
        if excess() > 0 && is_credit_wasted(unused_bytes(), cap) {
            self.for_each_heap(|_, _, heap| return_unused(heap));
        }
        match excess() {
            0 => true,
            excess => {
                let _in_flight = self.in_flight();
                self.pages.release(excess) >= excess
            }
        }
    }

    /// Up to `bytes` of the credit that the cap has room for now.
    pub(super) fn unused_credit(&self, bytes: u64) -> u64 {
        let available =
            self.cap().unwrap_or(0).min(UNLIMITED).saturating_sub(self.pages.idle_bytes());
        let share = |credit: u64| bytes.min(available.saturating_sub(credit));
        let add = |credit| (share(credit) > 0).then(|| credit + share(credit));
        self.shared.credit.fetch_update(Relaxed, Relaxed, add).map_or(0, share)
    }
}
