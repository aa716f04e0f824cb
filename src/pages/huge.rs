//! Choosing which new pages are huge.
//!
//! A chunk is advised only while all of it is committed, so the resident memory stays within the
//! reserved. The exception is one chunk in each segment, which *runs ahead* of the last request, so that
//! a pool which grows in small steps gets huge pages too.

use std::ops::Range;

use super::{chunks::Chunks, map::Pages, run::Place, segment::Claim, trust::Trust};
use crate::{
    base::settings::{DENSE_STEP_PAGES, LOW_TRUST_BYTES},
    storage::{HugePaging, Storage, sparse},
};

/// When a pool asks the system for huge pages. They fault in several times as fast as small ones, but one
/// byte written makes all 2 MiB resident. Only Linux has them, unless it has turned them off.
///
/// ```
/// use tensorpool::{HugePages, Pool, PoolAlloc};
///
/// static ALLOC: PoolAlloc = PoolAlloc::new().huge_pages(HugePages::Never);
/// let pool = Pool::builder().huge_pages(HugePages::Always).build()?;
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HugePages {
    /// For as long as the program writes the memory that it asks for.
    #[default]
    Earned,
    /// Wherever one fits. For programs that allocate all their buffers before they write any.
    Always,
    /// Not even where the system would use them unasked.
    Never,
}

impl<S: Storage> Pages<S> {
    /// Asks for huge pages behind `bytes` at `place`, which are about to be written.
    ///
    /// # Safety
    ///
    /// The caller holds the pages that they lie in.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn expect_writes(&self, place: Place, bytes: u64) {
        // SAFETY: the caller's promise.
        let paging = (self.paging_of)(unsafe { self.segment(place) });
        if let Some(paging) = paging.and_then(|paging| paging.huge_pages())
            && self.limits.huge_pages != HugePages::Never
            && bytes >= paging.chunk_bytes()
        {
            let start = place.offset() & !(self.geometry.page_bytes - 1);
            paging.advise(start..self.geometry.whole_pages(place.offset() + bytes));
        }
    }

    /// Called when the claim's `fresh` pages have been committed.
    pub(super) fn place_huge_pages(&self, claim: &Claim<'_, S::Segment>, mut fresh: Range<u32>) {
        let Some((paging, chunks)) = self.huge_paging(claim) else { return };
        if claim.segment.ahead() == Some(chunks.floor(fresh.start)) {
            fresh.start = chunks.ceil(fresh.start + 1);
        }
        if fresh.is_empty() || self.limits.huge_pages == HugePages::Never {
            return;
        }
        self.judge_probe(claim);
        let trust = self.trust(claim);
        let is_forced = self.limits.huge_pages == HugePages::Always;
        let credit = if is_forced { u32::MAX } else { self.geometry.pages(trust.credit()) };
        let mut huge = chunks.within(&fresh);
        huge.end = huge.end.min(huge.start.saturating_add(credit / chunks.len * chunks.len));

        let last = chunks.around(fresh.end - 1);
        let low = self.geometry.pages(LOW_TRUST_BYTES);
        let runs_ahead = huge.start <= last.start
            && last.len() as u32 == chunks.len
            && last.end - huge.start + low <= credit;
        // Held until it is advised, or another thread could unmap it first.
        let rest =
            runs_ahead.then(|| self.run_ahead(claim, fresh.end..last.end, last.start)).flatten();
        huge.end = rest.as_ref().map_or(huge.end, |rest| rest.pages.end);

        if !huge.is_empty() {
            paging.advise(self.byte_range(&huge));
            trust.spend(self.geometry.bytes(huge.len() as u32));
            fresh.start = huge.end;
        }
        if !fresh.is_empty() && !is_forced {
            self.offer_probe(claim, self.byte_range(&fresh), paging.chunk_bytes());
        }
    }

    /// Makes the `rest` of the chunk at `chunk_start` writable, though it stays free and uncommitted.
    fn run_ahead<'a>(
        &self,
        claim: &Claim<'a, S::Segment>,
        rest: Range<u32>,
        chunk_start: u32,
    ) -> Option<Claim<'a, S::Segment>> {
        let rest = claim.segment.claim_uncommitted(rest)?;
        self.storage.commit(rest.resource(), self.byte_range(&rest.pages)).ok()?;
        if let Some(older) = claim.segment.replace_ahead(Some(chunk_start)) {
            self.take_back_ahead(claim, older);
        }
        Some(rest)
    }

    /// Makes new small pages the arena's probe, unless it has one that can still get a verdict.
    fn offer_probe(&self, claim: &Claim<'_, S::Segment>, small: Range<u64>, chunk_bytes: u64) {
        let (trust, id) = (self.trust(claim), claim.segment.id);
        let probe = trust.probe(id);
        let pending_bytes = probe.end - probe.start;
        let is_evidence = pending_bytes >= self.least_probe_bytes();
        if probe.end == small.start && pending_bytes < chunk_bytes {
            trust.set_probe(id, probe.start..small.end);
        } else if !is_evidence || trust.credit() < chunk_bytes {
            if is_evidence {
                trust.found_sparse();
            }
            trust.set_probe(id, small);
        }
    }

    /// Takes the dense start of the arena's probe as evidence, if it is in the claim's segment.
    pub(super) fn judge_probe(&self, claim: &Claim<'_, S::Segment>) {
        let (trust, segment) = (self.trust(claim), claim.segment);
        let probe = trust.probe(segment.id);
        let dense_bytes = |range: &Range<u64>| {
            let start = segment.base().plus(range.start).0;
            sparse::dense_bytes(start, (range.end - range.start) as usize).unwrap_or(0) as u64
        };
        if probe.end - probe.start >= self.least_probe_bytes()
            && probe.end <= self.geometry.bytes(segment.pages())
            && let Some((paging, chunks)) = self.huge_paging(claim)
            && let bytes = dense_bytes(&probe)
            && bytes >= self.least_probe_bytes()
            && paging.is_written(probe.start + bytes)
        {
            trust.found_dense(bytes, self.budget.reserved());
            trust.set_probe(segment.id, probe.start + bytes..probe.end);
            // The kernel turns these into huge pages in its own time.
            let [start, end] = [probe.start, probe.start + bytes].map(|at| self.geometry.pages(at));
            let full = chunks.within(&(chunks.floor(start)..end));
            let offsets = self.byte_range(&full);
            if !full.is_empty()
                && segment.bitmap.stretches(full, false).next().is_none()
                && dense_bytes(&offsets) == offsets.end - offsets.start
            {
                paging.advise(offsets);
            }
        }
    }

    /// Gives the probe its last chance, if it is among pages that are about to go.
    pub(super) fn end_probe(&self, claim: &Claim<'_, S::Segment>) {
        if self.has_probe(claim) {
            self.judge_probe(claim);
            self.trust(claim).set_probe(claim.segment.id, 0..0);
        }
    }

    /// Forgets the probe, if it is among pages that have gone.
    pub(super) fn drop_probe(&self, claim: &Claim<'_, S::Segment>) {
        if self.has_probe(claim) {
            self.trust(claim).set_probe(claim.segment.id, 0..0);
        }
    }

    fn has_probe(&self, claim: &Claim<'_, S::Segment>) -> bool {
        self.huge_paging(claim).is_some() && {
            let (probe, held) =
                (self.trust(claim).probe(claim.segment.id), self.byte_range(&claim.pages));
            probe.start < held.end && held.start < probe.end
        }
    }

    pub(super) fn huge_paging<'a>(
        &self,
        claim: &'a Claim<'_, S::Segment>,
    ) -> Option<(&'a dyn HugePaging, Chunks)> {
        let paging = self.paging(claim)?.huge_pages()?;
        let chunk_bytes = paging.chunk_bytes();
        let chunks = Chunks {
            len: self.geometry.pages(chunk_bytes),
            cut: self.geometry.pages(claim.segment.base().0.addr() as u64 % chunk_bytes),
            segment_pages: claim.segment.pages(),
        };
        Some((paging, chunks))
    }

    fn trust<'a>(&'a self, claim: &Claim<'a, S::Segment>) -> &'a Trust {
        self.trust.get(claim.segment.arena().index()).unwrap_or(&claim.segment.trust)
    }

    fn least_probe_bytes(&self) -> u64 {
        self.geometry.bytes(DENSE_STEP_PAGES as u32)
    }
}
