//! Giving back the addresses of a part of a segment.
//!
//! A *retired* page stays taken for good, since its address may soon be anybody's. A segment with any
//! is unmapped piece by piece, and whoever retires its last page closes it.

#![allow(unsafe_code)]

use std::{mem::ManuallyDrop, ops::Range};

use super::{
    grow::Refusal,
    map::Pages,
    run::{Place, Run},
    segment::{Arena, Claim, Segment},
    summary::Want,
    tenants::Tenant,
};
use crate::storage::Storage;

impl<S: Storage> Pages<S> {
    /// Unmaps the free stretches of at least `least_bytes`, and says whether there was any.
    pub(crate) fn unmap_free(&self, least_bytes: u64) -> bool {
        let least_pages = self.geometry.pages(least_bytes);
        let segments = self.shared_segments();
        segments.filter_map(|segment| self.unmap_free_in(segment, least_pages)).count() > 0
    }

    /// Returns the committed bytes among what went, if anything did.
    pub(super) fn unmap_free_in(
        &self,
        segment: &Segment<S::Segment>,
        least_pages: u32,
    ) -> Option<u64> {
        let stretches = segment.bitmap.free_runs(0..segment.pages(), Want::Free);
        let unmap = |pages: Range<u32>| {
            let claim = segment.claim(pages)?;
            let paging = self.paging(&claim)?;
            self.end_probe(&claim);
            // SAFETY: the claim holds these pages, and they are retired next.
            unsafe { paging.unmap(self.byte_range(&claim.pages)) }.then(|| self.retire(claim))
        };
        stretches
            .filter(|pages| pages.len() as u32 >= least_pages)
            .filter_map(unmap)
            .reduce(|a, b| a + b)
    }

    /// Retires a claim whose addresses are gone, and returns the bytes of it that were committed.
    pub(super) fn retire(&self, claim: Claim<'_, S::Segment>) -> u64 {
        let bytes = self.retire_without_refund(claim);
        self.budget.refund(bytes);
        bytes
    }

    pub(super) fn retire_without_refund(&self, claim: Claim<'_, S::Segment>) -> u64 {
        self.paging(&claim).into_iter().for_each(|paging| paging.disown());
        self.drop_probe(&claim);
        let claim = ManuallyDrop::new(claim);
        let (segment, pages) = (claim.segment, claim.pages.clone());
        let committed = segment.bitmap.committed_pages(pages.clone());
        segment.bitmap.set_committed(pages.clone(), false);
        if segment.retire(pages.len() as u32) {
            // SAFETY: every page is retired, and only one thread is told so.
            unsafe { self.close(segment) };
        }
        self.geometry.bytes(committed)
    }

    /// Has `mover` move the `old_bytes` at `place` to a new segment of `segment_bytes`, of which the
    /// first `bytes` are committed, and takes those.
    ///
    /// # Safety
    ///
    /// The caller holds a run of these pages. On success it passes that to [`moved_out`](Self::moved_out)
    /// or [`copied_out`](Self::copied_out).
    pub(crate) unsafe fn move_to_new_segment(
        &self,
        (place, old_bytes): (Place, u64),
        (bytes, segment_bytes): (u64, u64),
        mover: impl FnOnce(&S::Segment, Range<u64>) -> Option<S::Segment>,
    ) -> Result<Run, Refusal> {
        let mut charge = self.charge(bytes - old_bytes)?;
        let record = self.vacant_record(segment_bytes, bytes)?;
        // SAFETY: the caller's promise.
        let old = unsafe { self.segment(place) };
        let Some(resource) = mover(old, place.offset()..place.offset() + old_bytes) else {
            self.vacant.insert(record.id);
            return Err(Refusal::NotFound);
        };
        charge.keep(bytes - old_bytes);
        let base = self.base(&resource);
        // SAFETY: the record is vacant, and this thread's.
        let mut claim = unsafe {
            self.open(record, (resource, base), segment_bytes, Arena::DEDICATED, Tenant::ROOT)
        };
        claim.keep_first(self.geometry.pages(bytes));
        claim.segment.bitmap.set_committed(claim.pages.clone(), true);
        Ok(self.issue(claim))
    }

    /// Retires a run whose pages, and their charge, have moved to a new segment.
    pub(crate) fn moved_out(&self, run: Run) {
        let claim = self.redeem(run);
        let segment = claim.segment;
        self.retire_without_refund(claim);
        self.close_if_empty(segment);
    }
}
