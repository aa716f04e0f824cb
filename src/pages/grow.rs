//! Taking pages, with more memory from the storage where the caller allows it.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use super::{
    budget::Charge,
    isolation::Scope,
    map::Pages,
    run::{Address, Place, Run},
    segment::{Arena, Claim, Segment},
    summary::Want,
    tenants::Tenant,
};
use crate::{
    base::{
        error::{AllocError, StorageError, StorageErrorKind},
        settings::{self, SEGMENTS_IN_A_LIMIT, SEGMENTS_IN_THE_ADDRESS_SPACE, slab_lead_bytes},
    },
    storage::Storage,
};

/// How far a request may go for pages. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// Idle pages. This never calls the storage.
    Idle,
    /// New memory in the request's own arena.
    New,
    /// Any pages in any arena, for when memory is short.
    Any,
}

/// Some memory, and what it took to get it.
pub(crate) struct Grant<T = Run> {
    pub(crate) memory: T,
    /// It is zero from this offset on.
    pub(crate) dirty_bytes: u64,
    /// Whether the reserved bytes had to grow.
    pub(crate) missed: bool,
}

impl<T> Grant<T> {
    pub(crate) fn reused(memory: T) -> Self {
        Self { memory, dirty_bytes: u64::MAX, missed: false }
    }
}

/// Why there is no memory.
#[derive(Debug)]
pub(crate) enum Refusal {
    /// The source has none that suits.
    NotFound,
    Budget,
    /// The cap of the child or the quota with this number.
    Cap(u32),
    Failed(AllocError),
}

impl<E: Into<AllocError>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Refusal {
    /// Whether another source, a smaller request or the same after a release could fare better.
    pub(crate) fn is_shortage(&self) -> bool {
        match self {
            Self::NotFound | Self::Budget | Self::Cap(_) => true,
            Self::Failed(AllocError::Storage(error)) => {
                error.kind() == StorageErrorKind::OutOfMemory
            }
            Self::Failed(_) => false,
        }
    }
}

impl<S: Storage> Pages<S> {
    /// Takes `bytes` of whole pages for `arena`, within `scope`.
    pub(crate) fn take(
        &self,
        bytes: u64,
        arena: Arena,
        scope: Scope<'_>,
        source: Source,
    ) -> Result<Grant, Refusal> {
        let pages = self.geometry.pages(bytes);
        let claim = |want, arenas: &dyn Fn(Arena) -> bool| self.claim(want, pages, arenas, scope);
        let own = |other| other == arena;
        // A fully committed segment goes back only when it is empty, which a slab among its runs would prevent.
        let can_mix = self.geometry.commits_on_demand;
        let lends = |other| can_mix || (arena != Arena::SLABS && other != Arena::SLABS);
        let borrowed = |other| other != arena && (lends(other) || source == Source::Any);
        let known = self.summary.read(Want::Idle);
        if known.longest >= pages || source == Source::Any {
            if let Some(claim) = claim(Want::Idle, &own).or_else(|| claim(Want::Idle, &borrowed)) {
                return Ok(Grant::reused(self.issue(claim)));
            }
            let has_seen_all = scope.avoid.is_empty() && (self.is_on_host() || !self.has_tenants());
            if has_seen_all && (can_mix || arena != Arena::SLABS) {
                self.summary.record(Want::Idle, known, pages - 1);
            }
        }
        self.check_growth(bytes, source)?;
        match claim(Want::Free, &|other| own(other) || source == Source::Any) {
            Some(claim) if arena == Arena::SLABS && source == Source::New => {
                self.back_with_lead(claim)
            }
            Some(claim) => self.back(claim, pages),
            None => {
                // In an eager one, a rest that is too short for the same request would mostly be waste.
                let unit = if self.geometry.commits_on_demand || arena == Arena::SLABS {
                    1
                } else {
                    bytes
                };
                let segment_bytes = (self.segment_bytes(arena) / unit * unit).max(bytes);
                self.add_segment(bytes, segment_bytes, arena, scope.tenant)
            }
        }
    }

    /// Takes the `bytes` that start at `place`. The caller need not hold the page before it.
    pub(crate) fn take_at(
        &self,
        place: Place,
        bytes: u64,
        scope: Scope<'_>,
        source: Source,
    ) -> Result<Grant, Refusal> {
        let segment = &self.segments[place.segment()];
        let want = if source == Source::Idle { Want::Idle } else { Want::Free };
        let claim = self.find_at(place, bytes, want).and_then(|pages| segment.claim(pages));
        let claim = claim.filter(|_| self.suits(segment.id, scope)).ok_or(Refusal::NotFound)?;
        if !claim.is_committed() {
            self.check_growth(bytes, source)?;
        }
        self.back(claim, self.geometry.pages(bytes))
    }

    /// Whether the `bytes` that start at `place` seem to be free.
    pub(crate) fn is_free(&self, place: Place, bytes: u64) -> bool {
        self.find_at(place, bytes, Want::Free).is_some()
    }

    fn find_at(&self, place: Place, bytes: u64, want: Want) -> Option<Range<u32>> {
        let (segment, first) =
            (&self.segments[place.segment()], self.geometry.pages(place.offset()));
        let pages = Some(first..first + self.geometry.pages(bytes))
            .filter(|pages| pages.end <= segment.pages())?;
        segment.bitmap.free_runs(pages.clone(), want).next().filter(|free| *free == pages)
    }

    /// Takes a whole segment of `bytes`, or an empty one of up to `most_bytes`.
    pub(crate) fn take_segment(
        &self,
        bytes: u64,
        most_bytes: u64,
        tenant: Tenant,
        source: Source,
    ) -> Result<Grant, Refusal> {
        let sizes = self.geometry.pages(bytes)..self.geometry.pages(most_bytes) + 1;
        let suits = |segment: &Segment<_>| self.suits(segment.id, Scope::of(tenant));
        let empty = self.shared_segments().filter(|segment| suits(segment)).find_map(|segment| {
            let claim = Claim { segment, pages: 0..segment.claim_all(sizes.clone())? };
            suits(segment).then_some(claim)
        });
        let grant = match empty {
            Some(claim) if source != Source::Idle || claim.is_committed() => {
                self.back(claim, u32::MAX)
            }
            _ => Err(Refusal::NotFound),
        };
        let grant = match grant {
            Err(refusal) if refusal.is_shortage() => {
                self.check_growth(bytes, source)?;
                self.add_segment(bytes, bytes, Arena::DEDICATED, tenant)?
            }
            grant => grant?,
        };
        self.shared.remove(grant.memory.place().segment());
        Ok(grant)
    }

    /// Whether the storage could serve `bytes` if the pool gave back all that it does not use. It asks
    /// the storage for the difference, and returns that at once.
    pub(crate) fn could_serve_after_a_trim(&self, bytes: u64, live_bytes: u64) -> bool {
        let spare = self.bytes_of(|_| true).saturating_sub(live_bytes);
        let rest = self.geometry.whole_pages(bytes.saturating_sub(spare));
        spare > 0 && (rest == 0 || self.borrow_segment(rest, rest).is_ok())
    }

    /// The size of the segment that `arena` would get next, unless a request needs more.
    pub(crate) fn segment_bytes(&self, arena: Arena) -> u64 {
        let (lazy, max_bytes) = (self.geometry.commits_on_demand, self.budget.max_bytes());
        let arena_bytes = self.bytes_of(|segment| segment.arena() == arena);
        let limit = match lazy {
            true => (max_bytes.saturating_mul(SEGMENTS_IN_A_LIMIT))
                .min(self.address_limit().unwrap_or(u64::MAX) / SEGMENTS_IN_THE_ADDRESS_SPACE),
            false => {
                let tightest = max_bytes.min(self.limits.max_idle_bytes.unwrap_or(u64::MAX));
                (tightest / SEGMENTS_IN_A_LIMIT).min(self.budget.headroom())
            }
        };
        let bytes = settings::segment_bytes(arena_bytes, lazy, arena == Arena::SLABS).min(limit);
        self.geometry.bytes(self.geometry.pages(bytes))
    }

    fn bytes_of(&self, counts: impl Fn(&&Segment<S::Segment>) -> bool) -> u64 {
        let segments = self.shared_segments().filter(counts);
        segments
            .map(|segment| {
                self.geometry.bytes(segment.pages().saturating_sub(segment.retired_pages()))
            })
            .sum()
    }

    /// Refuses what no release could make room for, before anything is released for it.
    fn check_growth(&self, bytes: u64, source: Source) -> Result<(), Refusal> {
        if source == Source::Idle {
            Err(Refusal::NotFound)
        } else if self.taken_bytes() + bytes > self.budget.max_bytes() {
            Err(Refusal::Budget)
        } else {
            Ok(())
        }
    }

    /// Like [`back`](Self::back), and in the same call commits some pages after the claim, as idle ones.
    fn back_with_lead(&self, mut claim: Claim<'_, S::Segment>) -> Result<Grant, Refusal> {
        let Range { start, end } = claim.pages;
        let spare_bytes = match self.limits.max_idle_bytes {
            Some(cap_bytes) => cap_bytes.min(self.budget.headroom()),
            None => self.budget.headroom(),
        };
        let lead = self.geometry.pages(slab_lead_bytes(self.budget.reserved().min(spare_bytes)));
        if let Some(lead) =
            claim.segment.claim_uncommitted(end..claim.segment.pages().min(end + lead))
        {
            claim.join(lead);
        }
        self.back(claim, end - start)
    }

    /// Commits the pages of a claim that have no memory behind them, and takes the first `pages`.
    fn back(&self, mut claim: Claim<'_, S::Segment>, pages: u32) -> Result<Grant, Refusal> {
        let bitmap = &claim.segment.bitmap;
        let gaps = || bitmap.stretches(claim.pages.clone(), false);
        let fresh_bytes = self.geometry.bytes(gaps().map(|gap| gap.len() as u32).sum());
        if fresh_bytes == 0 {
            return Ok(Grant::reused(self.issue(claim)));
        }
        let mut dirty_bytes = self.geometry.bytes(claim.pages.len() as u32);
        let mut charge = self.charge(fresh_bytes)?;
        if self.is_on_host() {
            claim.segment.last_tenants.reserve(claim.pages.clone())?;
        }
        for gap in gaps() {
            let gap_bytes = self.geometry.bytes(gap.len() as u32);
            self.storage.commit(claim.resource(), self.byte_range(&gap))?;
            if self.commits_zeroed && gap.end == claim.pages.end {
                dirty_bytes -= gap_bytes;
            }
            charge.keep(gap_bytes);
            bitmap.set_committed(gap.clone(), true);
            self.forget_tenants(&claim, gap.clone());
            self.place_huge_pages(&claim, gap);
        }
        if claim.pages.len() > pages as usize {
            claim.keep_first(pages);
            self.summary.outdate();
        }
        Ok(Grant { memory: self.issue(claim), dirty_bytes, missed: true })
    }

    /// Charges `bytes`, releasing idle memory to make room.
    pub(super) fn charge(&self, bytes: u64) -> Result<Charge<'_>, Refusal> {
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

    /// Adds a segment of `segment_bytes` or, failing that, fewer, and takes its first `bytes`.
    #[allow(unsafe_code)]
    fn add_segment(
        &self,
        bytes: u64,
        mut segment_bytes: u64,
        arena: Arena,
        tenant: Tenant,
    ) -> Result<Grant, Refusal> {
        let mut loan = loop {
            match self.borrow_segment(segment_bytes, bytes) {
                Err(refusal) if segment_bytes > bytes && refusal.is_shortage() => {
                    // The refusal may have shown a limit on address space.
                    let smaller = (segment_bytes / 2).min(self.segment_bytes(arena));
                    segment_bytes = self.geometry.whole_pages(smaller).max(bytes);
                }
                result => break result?,
            }
        };
        let base = self.base(loan.segment.as_ref().expect(LENT));
        let record = self.vacant_record(segment_bytes, loan.committed_bytes)?;
        let resource = (loan.segment.take().expect(LENT), base);
        // SAFETY: the record is vacant, and this thread's.
        let mut claim = unsafe { self.open(record, resource, segment_bytes, arena, tenant) };
        claim.segment.bitmap.set_committed(0..self.geometry.pages(loan.committed_bytes), true);
        self.forget_tenants(&claim, 0..self.geometry.pages(loan.committed_bytes));
        loan.charge.keep(loan.committed_bytes);
        claim.keep_first(self.geometry.pages(bytes));
        self.summary.outdate();
        self.place_huge_pages(&claim, claim.pages.clone());
        let dirty_bytes = if self.commits_zeroed { 0 } else { bytes };
        Ok(Grant { memory: self.issue(claim), dirty_bytes, missed: true })
    }

    /// A segment with memory behind its first `bytes`. It has no record yet, so that a refused
    /// request leaves nothing behind.
    fn borrow_segment(&self, segment_bytes: u64, bytes: u64) -> Result<Loan<'_, S>, Refusal> {
        let committed_bytes = if self.geometry.commits_on_demand { bytes } else { segment_bytes };
        let charge = self.charge(committed_bytes)?;
        let segment = Some(self.storage.allocate(segment_bytes)?);
        let loan = Loan { storage: &self.storage, segment, committed_bytes, charge };
        if self.geometry.commits_on_demand {
            self.storage.commit(loan.segment.as_ref().expect(LENT), 0..bytes)?;
        }
        Ok(loan)
    }

    pub(super) fn base(&self, resource: &S::Segment) -> Address {
        self.base_of.map_or(Address::NONE, |base_of| base_of(&self.storage, resource))
    }

    /// A record for a segment of `bytes`, of which the first `committed_bytes` will be committed. The caller
    /// opens it, or marks it vacant again.
    pub(super) fn vacant_record(
        &self,
        bytes: u64,
        committed_bytes: u64,
    ) -> Result<&Segment<S::Segment>, AllocError> {
        let record = self.any_vacant_record(bytes)?;
        if self.is_on_host()
            && let Err(error) = record.last_tenants.reserve(0..self.geometry.pages(committed_bytes))
        {
            self.vacant.insert(record.id);
            return Err(error);
        }
        Ok(record)
    }

    fn any_vacant_record(&self, bytes: u64) -> Result<&Segment<S::Segment>, AllocError> {
        let pages = self.geometry.pages(bytes);
        if let Some(id) = self.vacant.take(|id| pages <= self.segments[id].bitmap.capacity()) {
            return Ok(&self.segments[id]);
        }
        self.segments.push(|id| {
            if id >= Place::MAX_SEGMENTS {
                Err(StorageError::fixed(StorageErrorKind::Other, "too many segments"))?;
            }
            self.shared.reserve(id)?;
            self.vacant.reserve(id)?;
            Segment::new(id, pages)
        })
    }

    /// Moves a segment of `bytes` into a record, and claims all of it.
    ///
    /// # Safety
    ///
    /// The caller has the record from [`vacant_record`](Self::vacant_record), and opens it once.
    #[allow(unsafe_code)]
    pub(super) unsafe fn open<'a>(
        &self,
        segment: &'a Segment<S::Segment>,
        (resource, base): (S::Segment, Address),
        bytes: u64,
        arena: Arena,
        tenant: Tenant,
    ) -> Claim<'a, S::Segment> {
        let pages = self.geometry.pages(bytes);
        // SAFETY: the caller's promise.
        unsafe { segment.open(resource, base, pages, arena, tenant) };
        // What an earlier segment left there would look like the age of this one's pages.
        segment.bitmap.set_used(0..pages, self.last_decay.load(Relaxed));
        self.segment_count.add(1);
        self.shared.insert(segment.id);
        Claim { segment, pages: 0..pages }
    }
}

/// A new segment that goes back to the storage unless it finds a record.
struct Loan<'a, S: Storage> {
    storage: &'a S,
    segment: Option<S::Segment>,
    committed_bytes: u64,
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
