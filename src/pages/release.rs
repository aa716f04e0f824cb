//! Choosing the idle memory that goes back to the storage.
//!
//! A page's *age* is the number of frees into the map since one beside it.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    bitmap::Age,
    map::Pages,
    segment::{Claim, Segment},
    summary::Want,
};
use crate::{
    base::{
        containers::least_age,
        settings::{HOLE_BYTES, decommit_step_bytes},
        sync::catch_panic,
    },
    storage::Storage,
};

impl<S: Storage> Pages<S> {
    /// Releases every idle page that it can, and returns their bytes.
    pub(crate) fn trim(&self) -> u64 {
        self.release_aged(0)
    }

    /// Releases the pages that have been idle since the last call, and returns their bytes.
    pub(crate) fn release_unused(&self) -> u64 {
        let now = self.summary.frees();
        self.release_aged(now.wrapping_sub(self.last_decay.swap(now, Relaxed)))
    }

    /// Releases `bytes` of idle memory if it can, the oldest first, and returns how much went.
    pub(crate) fn release_oldest(&self, bytes: u64) -> u64 {
        let now = self.summary.frees();
        let aged_bytes = |least| {
            let idle = self.shared_segments().flat_map(|segment| {
                segment.bitmap.idle_runs(0..segment.pages(), Age { now, least })
            });
            idle.map(|pages| self.geometry.bytes(pages.len() as u32)).sum()
        };
        let least = least_age(bytes, aged_bytes);
        [least.saturating_add(1), least, 0].into_iter().fold(0, |released, least| {
            released + self.release_up_to(bytes.saturating_sub(released), Age { now, least })
        })
    }

    /// Releases `bytes` of idle memory if it can, and returns how much went.
    pub(crate) fn release(&self, bytes: u64) -> u64 {
        self.release_up_to(bytes, Age::ANY)
    }

    /// Releases the idle pages of at least this age, and the address space that can go with them.
    fn release_aged(&self, least: u32) -> u64 {
        let age = Age { now: self.summary.frees(), least };
        let is_aged = |segment: &&Segment<_>| segment.bitmap.is_all(age);
        let emptied: u64 = self
            .shared_segments()
            .filter(is_aged)
            .map(|segment| self.close_if_empty(segment))
            .sum();
        let released = emptied + self.release_up_to(u64::MAX, age);
        if self.idle_bytes() == 0 && self.address_limit().is_some() {
            self.unmap_free(HOLE_BYTES);
        }
        released
    }

    fn release_up_to(&self, bytes: u64, age: Age) -> u64 {
        let mut released = 0;
        for segment in self.shared_segments() {
            if self.geometry.commits_on_demand && released < bytes {
                released += self.decommit_up_to(segment, bytes - released, age);
            }
            if released >= bytes {
                break;
            }
            if segment.bitmap.is_all(age) {
                released += self.close_if_empty(segment);
            }
        }
        released
    }

    fn decommit_up_to(&self, segment: &Segment<S::Segment>, bytes: u64, age: Age) -> u64 {
        let max_step = decommit_step_bytes(self.budget.max_bytes());
        let mut released = 0;
        // Each page is visited once, so pages that the storage will not let go cannot stall this.
        let mut rest = 0..segment.pages();
        while released < bytes {
            let step =
                self.geometry.pages(self.geometry.whole_pages((bytes - released).min(max_step)));
            let Some(pages) = segment.bitmap.next_idle(rest.clone(), step, age) else { break };
            if let Some(claim) = segment.claim(pages) {
                rest.start = claim.pages.end;
                released += self.decommit(claim);
                self.summary.outdate();
            }
        }
        released
    }

    #[allow(unsafe_code)]
    pub(super) fn close_if_empty(&self, segment: &Segment<S::Segment>) -> u64 {
        if let retired @ 1.. = segment.retired_pages() {
            let free = segment.bitmap.free_runs(0..segment.pages(), Want::Free);
            let is_empty =
                free.map(|pages| pages.len() as u32).sum::<u32>() + retired == segment.pages();
            return is_empty.then(|| self.unmap_free_in(segment, 0)).flatten().unwrap_or(0);
        }
        let Some(pages) = segment.claim_all(1..u32::MAX) else { return 0 };
        self.end_probe(&std::mem::ManuallyDrop::new(Claim { segment, pages: 0..pages }));
        // SAFETY: every page was just claimed.
        unsafe { self.close(segment) }
    }

    /// # Safety
    ///
    /// The caller holds every page of `segment`, and gives them up.
    #[allow(unsafe_code)]
    pub(super) unsafe fn close(&self, segment: &Segment<S::Segment>) -> u64 {
        // SAFETY: the caller's promise.
        let Some((resource, committed)) = (unsafe { segment.close() }) else { return 0 };
        self.shared.remove(segment.id);
        self.vacant.insert(segment.id);
        self.segment_count.add(u64::MAX);
        let bytes = self.geometry.bytes(committed);
        let _refund = self.budget.reopen(bytes);
        self.storage.release(resource);
        bytes
    }
}

impl<S: Storage> Drop for Pages<S> {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        let mut outcome = Ok(());
        for (_, segment) in self.segments.iter() {
            if segment.retired_pages() > 0 {
                self.unmap_free_in(segment, 0);
            }
            // SAFETY: nobody else can reach the pages any more.
            outcome = outcome.and(catch_panic(|| _ = unsafe { self.close(segment) }));
        }
        // A second panic would abort.
        if let (Err(panic), false) = (outcome, std::thread::panicking()) {
            std::panic::resume_unwind(panic);
        }
    }
}
