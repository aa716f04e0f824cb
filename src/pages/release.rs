//! Giving idle memory back to the storage.

use super::{
    map::{Claim, Pages},
    segment::Segment,
};
use crate::{policy::decommit_step_bytes, storage::Storage, sync::catch_panic};

impl<S: Storage> Pages<S> {
    /// Releases every idle page that it can, and returns their bytes.
    pub(crate) fn trim(&self) -> u64 {
        let emptied: u64 = self.shared_segments().map(|segment| self.close_if_empty(segment)).sum();
        emptied + self.release(u64::MAX)
    }

    /// Releases `bytes` of idle memory if it can, and returns how much went.
    pub(crate) fn release(&self, bytes: u64) -> u64 {
        let mut released = 0;
        for segment in self.shared_segments() {
            if self.geometry.lazy {
                released += self.decommit(segment, bytes - released);
            }
            if released < bytes {
                released += self.close_if_empty(segment);
            }
            if released >= bytes {
                break;
            }
        }
        released
    }

    fn decommit(&self, segment: &Segment<S::Segment>, bytes: u64) -> u64 {
        let max_step = decommit_step_bytes(self.budget.max_bytes());
        let mut released = 0;
        // Each page is visited once, so pages that the storage will not let go cannot stall this.
        let mut rest = 0..segment.pages();
        while released < bytes {
            let step =
                self.geometry.pages(self.geometry.whole_pages((bytes - released).min(max_step)));
            let Some(pages) = segment.bitmap.next_idle(rest.clone(), step) else { break };
            if segment.bitmap.claim(pages.clone()) {
                rest.start = pages.end;
                released += self.decommit_claim(&Claim { segment, pages });
                self.summary.outdate();
            }
        }
        released
    }

    fn decommit_claim(&self, claim: &Claim<'_, S::Segment>) -> u64 {
        let bitmap = &claim.segment.bitmap;
        let mut released = 0;
        for pages in bitmap.stretches(claim.pages.clone(), true) {
            let range = self.byte_range(&pages);
            let bytes = range.end - range.start;
            if self.storage.decommit(claim.resource(), range).is_ok() {
                bitmap.set_backed(pages, false);
                self.budget.refund(bytes);
                released += bytes;
            }
        }
        released
    }

    #[allow(unsafe_code)]
    fn close_if_empty(&self, segment: &Segment<S::Segment>) -> u64 {
        // SAFETY: every page was just claimed.
        segment.claim_all(1..u32::MAX).map_or(0, |_| unsafe { self.close(segment) })
    }

    /// # Safety
    ///
    /// The caller holds every page of `segment`, and gives them up.
    #[allow(unsafe_code)]
    unsafe fn close(&self, segment: &Segment<S::Segment>) -> u64 {
        // SAFETY: the caller's promise.
        let Some((resource, backed)) = (unsafe { segment.close() }) else { return 0 };
        self.shared.remove(segment.id);
        self.vacant.insert(segment.id);
        let bytes = self.geometry.bytes(backed);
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
            // SAFETY: nobody else can reach the pages any more.
            outcome = outcome.and(catch_panic(|| _ = unsafe { self.close(segment) }));
        }
        // A second panic would abort.
        if let (Err(panic), false) = (outcome, std::thread::panicking()) {
            std::panic::resume_unwind(panic);
        }
    }
}
