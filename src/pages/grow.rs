//! Getting more memory from the storage.

use super::{
    Claim, Pages, Place, Run, Scope, budget::Charge, release::Need, segment::Segment, summary::Want,
};
use crate::{
    error::{AllocError, StorageError, StorageErrorKind},
    storage::Storage,
};

/// A run, and what it took to get it.
pub(crate) struct Grant {
    pub(crate) run: Run,
    /// The run is zero from this offset on.
    pub(crate) dirty_bytes: u64,
    /// Whether the reserved bytes had to grow.
    pub(crate) missed: bool,
}

impl Grant {
    pub(crate) fn reused(run: Run) -> Self {
        Self { dirty_bytes: run.bytes, run, missed: false }
    }
}

/// Why there is no run.
#[derive(Debug)]
pub(crate) enum Refusal {
    Budget,
    Failed(AllocError),
}

impl<E: Into<AllocError>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl<S: Storage> Pages<S> {
    /// Takes a run of `bytes`, in none of the segments in `avoid`, with new memory as needed.
    /// `cached_bytes` of the taken pages are spare, and so are no reason to let the pool stay large.
    pub(crate) fn grow(
        &self,
        bytes: u64,
        avoid: &[u32],
        cached_bytes: u64,
    ) -> Result<Grant, Refusal> {
        self.check_budget(bytes)?;
        let need = Some(self.taken_bytes().saturating_sub(cached_bytes) + bytes);
        let pages = self.geometry.pages(bytes);
        if let Some(claim) = self.claim(Want::Free, pages, pages, Scope { nursery: false, avoid }) {
            return self.back(claim, need);
        }
        self.release_empty_segments();
        let size = self.geometry.segment_bytes(self.budget.reserved(), self.budget.max_bytes());
        self.add_segment(bytes, size.max(bytes), false, need)
    }

    /// Takes a run for a slab from the nursery, unless that is full or the pool too small for one.
    ///
    /// The nursery is a small segment for the first slabs. Among the large runs, each long-lived or
    /// cached block would split the free space in two, and the pool would grow by half.
    pub(crate) fn nurse(&self, bytes: u64, avoid: &[u32]) -> Option<Grant> {
        let size = self.geometry.nursery_bytes;
        let (pages, scope) = (self.geometry.pages(bytes), Scope { nursery: true, avoid });
        if bytes > size {
            return None;
        }
        let claim = self
            .claim_idle(pages, pages, scope)
            .or_else(|| self.claim(Want::Free, pages, pages, scope));
        let exists =
            || self.segments.iter().any(|(_, segment)| segment.nursery && segment.pages() > 0);
        match claim {
            Some(claim) => self.back(claim, None).ok(),
            None if exists() => None,
            None => self.add_segment(bytes, size, true, None).ok(),
        }
    }

    /// Takes a whole segment of `bytes` or up to a quarter more.
    pub(crate) fn dedicate(&self, bytes: u64) -> Option<Result<Grant, Refusal>> {
        let pages = self.geometry.pages(bytes);
        let claim = self.segments.iter().filter(|(_, segment)| !segment.nursery).find_map(
            |(id, segment)| {
                Some(Claim {
                    id,
                    segment,
                    pages: 0..segment.claim_all(pages..pages + pages / 4 + 1)?,
                })
            },
        );
        claim.map(|claim| self.back(claim, None))
    }

    /// Makes a new segment of exactly `bytes`, and takes it whole.
    pub(crate) fn grow_dedicated(&self, bytes: u64) -> Result<Grant, Refusal> {
        self.check_budget(bytes)?;
        self.release_empty_segments();
        self.add_segment(bytes, bytes, false, None)
    }

    /// Takes the `bytes` that start at `place`, the end of a run that the caller holds.
    pub(crate) fn extend(&self, place: Place, bytes: u64) -> Option<Grant> {
        let (id, segment) = (place.segment(), &self.segments[place.segment()]);
        let first = self.geometry.pages(place.offset());
        let pages = first..first + self.geometry.pages(bytes);
        if pages.end > segment.pages() || !segment.bitmap.claim(pages.clone()) {
            return None;
        }
        self.back(Claim { id, segment, pages }, Some(self.taken_bytes() + bytes)).ok()
    }

    /// Refuses what no release could make room for, before anything is released for it.
    fn check_budget(&self, bytes: u64) -> Result<(), Refusal> {
        match self.taken_bytes() + bytes <= self.budget.max_bytes() {
            true => Ok(()),
            false => Err(Refusal::Budget),
        }
    }

    /// Commits the pages of a claim that have no memory behind them.
    fn back(&self, claim: Claim<'_, S::Segment>, need: Need) -> Result<Grant, Refusal> {
        let bitmap = &claim.segment.bitmap;
        let gaps = || bitmap.stretches(claim.pages.clone(), false);
        let fresh = self.geometry.bytes(gaps().map(|gap| gap.len() as u32).sum());
        let bytes = self.geometry.bytes(claim.pages.len() as u32);
        let mut dirty_bytes = bytes;
        if fresh > 0 {
            let mut charge = self.charge(fresh, need)?;
            for gap in gaps() {
                let gap_bytes = self.geometry.bytes(gap.len() as u32);
                self.storage.commit(claim.resource(), self.byte_range(&gap))?;
                if self.commits_zeroed && gap.end == claim.pages.end {
                    dirty_bytes -= gap_bytes;
                }
                charge.keep(gap_bytes);
                bitmap.set_backed(gap, true);
            }
            self.note_need(need);
        }
        Ok(Grant { run: self.issue(claim), dirty_bytes, missed: fresh > 0 })
    }

    /// Charges `bytes`, releasing idle memory to make room.
    fn charge(&self, bytes: u64, need: Need) -> Result<Charge<'_>, Refusal> {
        self.release_instead_of_growing(need, bytes);
        loop {
            if let Some(charge) = self.budget.charge(bytes) {
                return Ok(charge);
            }
            if self.release(bytes.saturating_sub(self.budget.headroom()).max(1)) == 0 {
                // Other threads may have been the ones to release it.
                return self.budget.charge(bytes).ok_or(Refusal::Budget);
            }
        }
    }

    /// Adds a segment of `size` bytes or, failing that, fewer, and takes its first `bytes`.
    fn add_segment(
        &self,
        bytes: u64,
        mut size: u64,
        nursery: bool,
        need: Need,
    ) -> Result<Grant, Refusal> {
        let mut loan = loop {
            match self.borrow_segment(size) {
                Err(refusal) if size > bytes && !nursery && refusal.wants_less() => {
                    size = self.geometry.whole_pages(size / 2).max(bytes);
                }
                result => break result?,
            }
        };
        // Before the segment has a record, so that a refused request leaves nothing behind.
        if self.geometry.lazy {
            loan.charge = self.charge(bytes, need)?;
            self.storage.commit(loan.segment.as_ref().expect(LENT), 0..bytes)?;
            self.note_need(need);
        }
        let mut rest = self.record_segment(&mut loan, size, nursery)?;
        let backed_bytes = if self.geometry.lazy { bytes } else { size };
        rest.segment.bitmap.set_backed(0..self.geometry.pages(backed_bytes), true);
        loan.charge.keep(backed_bytes);
        rest.pages.start = self.geometry.pages(bytes);
        let claim = Claim { pages: 0..rest.pages.start, ..rest };
        drop(rest);
        let dirty_bytes = if self.commits_zeroed { 0 } else { bytes };
        Ok(Grant { run: self.issue(claim), dirty_bytes, missed: true })
    }

    fn borrow_segment(&self, bytes: u64) -> Result<Loan<'_, S>, Refusal> {
        let eager_bytes = if self.geometry.lazy { 0 } else { bytes };
        let charge = self.budget.charge(eager_bytes).ok_or(Refusal::Budget)?;
        Ok(Loan { segment: Some(self.storage.allocate(bytes)?), storage: &self.storage, charge })
    }

    /// Moves a segment of `bytes` into a record, and claims all of it.
    #[allow(unsafe_code)]
    fn record_segment(
        &self,
        loan: &mut Loan<'_, S>,
        bytes: u64,
        nursery: bool,
    ) -> Result<Claim<'_, S::Segment>, Refusal> {
        let base = (self.base_of)(&self.storage, loan.segment.as_ref().expect(LENT));
        let pages = self.geometry.pages(bytes);
        let (id, segment) = match self
            .segments
            .iter()
            .find(|(_, segment)| segment.nursery == nursery && segment.occupy(pages))
        {
            Some(record) => record,
            None => self.segments.push(Segment::new(pages, nursery)?)?,
        };
        if id >= Place::MAX_SEGMENTS {
            return Err(StorageError::fixed(StorageErrorKind::Other, "too many segments").into());
        }
        // SAFETY: the record was just made or occupied.
        unsafe { segment.open(loan.segment.take().expect(LENT), base, pages) };
        Ok(Claim { id, segment, pages: 0..pages })
    }
}

impl Refusal {
    /// Whether a smaller request, or the same after a release, could fare better.
    pub(crate) fn wants_less(&self) -> bool {
        match self {
            Self::Budget => true,
            Self::Failed(AllocError::Storage(error)) => {
                error.kind() == StorageErrorKind::OutOfMemory
            }
            Self::Failed(_) => false,
        }
    }
}

/// A new segment that goes back to the storage unless it finds a record.
struct Loan<'a, S: Storage> {
    storage: &'a S,
    segment: Option<S::Segment>,
    charge: Charge<'a>,
}

const LENT: &str = "a loan has its segment until that is recorded";

impl<S: Storage> Drop for Loan<'_, S> {
    fn drop(&mut self) {
        if let Some(segment) = self.segment.take() {
            self.storage.release(segment);
        }
    }
}
