//! Giving the memory behind claimed pages back, so that the system really has it.

use std::ops::Range;

use super::{map::Pages, run::Run, segment::Claim};
use crate::storage::{Released, Storage};

impl<S: Storage> Pages<S> {
    /// Decommits what it can of a claim, and returns those bytes.
    pub(super) fn decommit(&self, claim: Claim<'_, S::Segment>) -> u64 {
        self.decommit_and(claim, true)
    }

    /// Decommits a run whose contents, and their charge, have been copied to a new segment.
    pub(super) fn copied_out(&self, run: Run) {
        let claim = self.redeem(run);
        let segment = claim.segment;
        self.decommit_and(claim, false);
        self.summary.outdate();
        self.close_if_empty(segment);
    }

    #[allow(unsafe_code)]
    fn decommit_and(&self, mut claim: Claim<'_, S::Segment>, refunds: bool) -> u64 {
        self.end_probe(&claim);
        let chunks = self.huge_paging(&claim).map(|(_, chunks)| chunks);
        if let Some(chunks) = chunks {
            // With the rest of a chunk that has nothing else in it, a huge page goes whole.
            let Range { start, end } = claim.pages;
            for rest in [chunks.floor(start)..start, end..chunks.ceil(end)] {
                claim.segment.claim_uncommitted(rest).into_iter().for_each(|rest| claim.join(rest));
            }
            self.split_edges(&claim);
        }
        let (released, mut outcome) = self.decommit_stretches(&claim, refunds);
        if let Some((paging, chunks)) = self.huge_paging(&claim) {
            let full = chunks.within(&claim.pages);
            if outcome == Released::Yes && !full.is_empty() {
                // SAFETY: the claim holds these pages.
                outcome = unsafe { paging.reset(self.byte_range(&full)) };
            }
        }
        match (outcome, refunds) {
            (Released::Lost, true) => return released + self.retire(claim),
            (Released::Lost, false) => return self.retire_without_refund(claim),
            // Nothing pays for these pages any more, so they cannot stay.
            (Released::No, false) => {
                // SAFETY: the claim holds these pages, and they are retired next.
                self.paging(&claim)
                    .map(|paging| unsafe { paging.unmap(self.byte_range(&claim.pages)) });
                return self.retire_without_refund(claim);
            }
            _ => {}
        }
        // The chunk that ran ahead may have left resident pages that are not committed.
        let (segment, pages) = (claim.segment, claim.pages.clone());
        if let (Some(chunks), Some(ahead)) = (chunks, segment.ahead())
            && (chunks.floor(pages.start)..pages.end).contains(&ahead)
            && segment.replace_ahead(None).is_some()
        {
            let chunk = chunks.around(ahead);
            let held = chunk.start.max(pages.start)..chunk.end.min(pages.end);
            _ = self.storage.decommit(claim.resource(), self.byte_range(&held));
            self.take_back_ahead(&claim, ahead);
        }
        released
    }

    /// Decommits the uncommitted pages of the chunk that ran ahead from `chunk_start`.
    pub(super) fn take_back_ahead(&self, claim: &Claim<'_, S::Segment>, chunk_start: u32) {
        let Some((_, chunks)) = self.huge_paging(claim) else { return };
        for pages in claim.segment.bitmap.stretches(chunks.around(chunk_start), false) {
            if let Some(uncommitted) = claim.segment.claim_uncommitted(pages) {
                self.split_edges(&uncommitted);
                _ = self
                    .storage
                    .decommit(uncommitted.resource(), self.byte_range(&uncommitted.pages));
            }
        }
    }

    /// Splits the huge pages that a claim has only a part of.
    fn split_edges(&self, claim: &Claim<'_, S::Segment>) {
        let Some((paging, chunks)) = self.huge_paging(claim) else { return };
        let Range { start, end } = claim.pages;
        let edges = if chunks.floor(start) == chunks.floor(end - 1) { 1 } else { 2 };
        for page in [start, end - 1].into_iter().take(edges) {
            let chunk = chunks.around(page);
            if chunk.start < start || end < chunk.end {
                paging.split(self.byte_range(&chunk), self.geometry.bytes(page));
            }
        }
    }

    /// The bytes that went, and what became of the rest.
    fn decommit_stretches(&self, claim: &Claim<'_, S::Segment>, refunds: bool) -> (u64, Released) {
        let (bitmap, mut released, mut outcome) = (&claim.segment.bitmap, 0, Released::Yes);
        for pages in bitmap.stretches(claim.pages.clone(), true) {
            let bytes = self.geometry.bytes(pages.len() as u32);
            if self.storage.decommit(claim.resource(), self.byte_range(&pages)).is_ok() {
                bitmap.set_committed(pages, false);
                refunds.then(|| self.budget.refund(bytes));
                released += bytes;
            } else {
                self.failed_decommits.add(1);
                outcome =
                    self.paging(claim).map_or(Released::No, |paging| paging.failed_decommit());
            }
        }
        (released, outcome)
    }
}
