//! The page map's interface. It owns the components, and turns their claims into runs.

#![allow(unsafe_code)]

mod on_host;
mod releasing;
mod tenants;

use std::{num::NonZeroU64, ops::Range};

use crossbeam_utils::CachePadded;

use super::{
    arena::Arena,
    backend::{Backend, Limits},
    budget::Budget,
    geometry::Geometry,
    grow::Grower,
    holders::Holders,
    inspect::SegmentView,
    isolation::{Isolation, Scope},
    request::{Grant, Refusal, Source},
    run::{Place, Run},
    search::Search,
    segment::Claim,
    segment_table::SegmentTable,
    summary::Want,
    tenants::Tenant,
};
use crate::{
    base::{
        error::AllocError,
        sync::{AtomicU64, Gauge},
    },
    storage::Storage,
};

pub(crate) struct Pages<S: Storage> {
    backend: Backend<S>,
    segments: SegmentTable<S::Segment>,
    /// Hits read it, so it shares no cache line with what misses write.
    isolation: CachePadded<Isolation>,
    holders: Holders,
    /// How often the system has lost pages that were being cleared for another tenant.
    losses: Gauge,
}

/// Making a map, and reading it.
impl<S: Storage> Pages<S> {
    /// A map with no segment and one pin.
    pub(crate) fn new(storage: S, limits: Limits) -> Result<Self, AllocError> {
        Backend::new(storage, limits).map(Self::on_backend)
    }

    fn on_backend(backend: Backend<S>) -> Self {
        let isolation = Isolation::new(backend.is_on_host(), backend.commits_zeroed());
        Self {
            backend,
            segments: SegmentTable::new(),
            isolation: CachePadded::new(isolation),
            holders: Holders::new(),
            losses: Gauge::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn geometry(&self) -> &Geometry {
        self.backend.geometry()
    }

    #[inline(always)]
    pub(crate) fn limits(&self) -> &Limits {
        self.backend.limits()
    }

    #[inline(always)]
    pub(crate) fn storage(&self) -> &S {
        self.backend.storage()
    }

    #[inline(always)]
    pub(crate) fn budget(&self) -> &Budget {
        self.backend.budget()
    }

    #[inline(always)]
    pub(crate) fn is_on_host(&self) -> bool {
        self.backend.is_on_host()
    }

    /// The process's limit on address space, if it has one and this storage's segments are address space.
    pub(crate) fn address_limit(&self) -> Option<u64> {
        self.backend.address_limit()
    }

    /// How often the storage has refused to decommit.
    pub(crate) fn failed_decommits(&self) -> u64 {
        self.backend.failed_decommits()
    }

    pub(crate) fn taken_bytes(&self) -> u64 {
        self.holders.pages() * self.geometry().page_bytes
    }

    pub(crate) fn idle_bytes(&self) -> u64 {
        self.budget().reserved().saturating_sub(self.taken_bytes())
    }

    pub(crate) fn segment_count(&self) -> u64 {
        self.segments.open_count()
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        self.segments.metadata_bytes() + self.isolation.metadata_bytes()
    }

    pub(crate) fn views(&self) -> impl Iterator<Item = SegmentView> {
        self.segments.records().filter_map(|segment| SegmentView::of(segment, self.geometry()))
    }

    /// The storage's segment that `place` lies in.
    ///
    /// # Safety
    ///
    /// The page at `place` stays taken for as long as the reference is used.
    pub(crate) unsafe fn segment(&self, place: Place) -> &S::Segment {
        // SAFETY: a page of the segment stays taken.
        unsafe { self.segments[place.segment()].resource() }
    }

    /// Whether the memory at `place` is the operating system's.
    ///
    /// # Safety
    ///
    /// The caller holds the page there.
    pub(crate) unsafe fn is_paged(&self, place: Place) -> bool {
        // SAFETY: the caller holds the page throughout this call.
        self.backend.paging(unsafe { self.segment(place) }).is_some()
    }
}

/// Taking pages and giving them back. All sizes are whole pages.
impl<S: Storage> Pages<S> {
    /// Takes `bytes` for `arena`, within `scope`: idle pages, or else uncommitted ones, or else the start
    /// of a new segment.
    pub(crate) fn take(
        &self,
        bytes: u64,
        arena: Arena,
        scope: Scope<'_>,
        source: Source,
    ) -> Result<Grant, Refusal> {
        let pages = self.geometry().pages(bytes);
        let search = self.search(scope, source);
        if let Some(claim) = search.idle(pages, arena, self.geometry().commits_on_demand) {
            return Ok(self.issue(self.grower().commit(claim)?));
        }
        self.check_growth(bytes, source)?;
        let grant = match search.free(pages, arena) {
            Some(claim) if arena == Arena::SLABS && source == Source::New => {
                self.grower().commit_ahead(claim)?
            }
            Some(claim) => self.grower().commit(claim)?,
            None => self.grower().add_segment(bytes, arena, scope)?,
        };
        Ok(self.issue(grant))
    }

    /// Takes the `bytes` that start at `place`. The caller need not hold the page before it.
    pub(crate) fn take_at(
        &self,
        place: Place,
        bytes: u64,
        scope: Scope<'_>,
        source: Source,
    ) -> Result<Grant, Refusal> {
        let pages = self.page_range(place, bytes);
        let claim =
            self.search(scope, source).at(place.segment(), pages).ok_or(Refusal::NotFound)?;
        if !claim.is_committed() {
            self.check_growth(bytes, source)?;
        }
        Ok(self.issue(self.grower().commit(claim)?))
    }

    /// Takes a whole segment: an empty one of `bytes` to `most_bytes`, or else a new one of `bytes`.
    pub(crate) fn take_segment(
        &self,
        bytes: u64,
        most_bytes: u64,
        scope: Scope<'_>,
        source: Source,
    ) -> Result<Grant, Refusal> {
        let page_counts = self.geometry().pages(bytes)..self.geometry().pages(most_bytes) + 1;
        let reused = match self.search(Scope::of(scope.tenant), source).empty_segment(page_counts) {
            Some(whole) if source != Source::Idle || whole.is_committed() => {
                self.grower().commit(whole)
            }
            _ => Err(Refusal::NotFound),
        };
        let grant = match reused {
            Err(refusal) if refusal.is_shortage() => {
                self.check_growth(bytes, source)?;
                self.grower().add_segment(bytes, Arena::DEDICATED, scope)?
            }
            result => result?,
        };
        self.segments.unshare(&grant.memory);
        Ok(self.issue(grant))
    }

    /// Makes a run idle.
    pub(crate) fn give_back(&self, run: Run) {
        let claim = self.claim_of(run);
        self.segments.mark_used(&claim);
        self.segments.free(claim);
    }

    /// Like [`give_back`](Self::give_back), for a run that has been out of use since the last decay.
    pub(crate) fn give_back_unused(&self, run: Run) {
        self.segments.free(self.claim_of(run));
    }

    /// Whether a run lies in a segment that was made for one buffer to grow in.
    pub(crate) fn is_in_a_growth_segment(&self, run: &Run) -> bool {
        self.geometry().commits_on_demand
            && self.segments[run.place().segment()].arena() == Arena::DEDICATED
    }

    /// Whether the `bytes` that start at `place` seem to be free.
    pub(crate) fn is_free(&self, place: Place, bytes: u64) -> bool {
        self.segments[place.segment()].seems(Want::Free, self.page_range(place, bytes))
    }

    /// The size of the segment that `arena` would get next for `tenant`, unless a request needs more.
    #[cfg_attr(not(any(feature = "wgpu-30", feature = "wgpu-31", loom)), allow(dead_code))]
    pub(crate) fn segment_bytes(&self, arena: Arena, tenant: Tenant) -> u64 {
        self.grower().usual_segment_bytes(arena, tenant)
    }

    /// Whether the storage could serve `bytes` if the pool gave back all but its `live_bytes`.
    pub(crate) fn could_serve_after_a_trim(&self, bytes: u64, live_bytes: u64) -> bool {
        self.grower().could_serve_after_a_trim(bytes, live_bytes)
    }

    /// Asks for huge pages behind any number of `bytes` at `place`, which are about to be written.
    ///
    /// # Safety
    ///
    /// The caller holds the pages that they lie in.
    pub(crate) unsafe fn expect_writes(&self, place: Place, bytes: u64) {
        // SAFETY: the caller holds the page throughout this call.
        self.backend.expect_writes(unsafe { self.segment(place) }, place.offset(), bytes);
    }

    /// Says how much the pool may reserve, for the sake of pages that no request has asked for yet.
    pub(crate) fn commit_ahead_up_to(&self, reserved_bytes: u64) {
        self.backend.ahead_ceiling_bytes().set(reserved_bytes);
    }

    /// Refuses what no release could make room for, before anything is released for it.
    fn check_growth(&self, bytes: u64, source: Source) -> Result<(), Refusal> {
        if source == Source::Idle {
            return Err(Refusal::NotFound);
        }
        if self.taken_bytes() + bytes > self.budget().max_page_bytes() {
            return Err(Refusal::Budget);
        }
        Ok(())
    }

    fn issue(&self, grant: Grant<Claim<'_, S::Segment>>) -> Grant {
        let Grant { memory, dirty_bytes, missed } = grant;
        Grant { memory: self.run_of(memory), dirty_bytes, missed }
    }

    /// Turns a claim on committed pages into a run, which counts as taken.
    fn run_of(&self, claim: Claim<'_, S::Segment>) -> Run {
        let segment = claim.segment();
        debug_assert!(
            !segment.ahead().has_any_of(&claim.pages()),
            "they would pass for zeros later"
        );
        self.holders.add_pages(claim.page_count());
        let Range { start, end } = self.geometry().byte_range(claim.leave_taken());
        // SAFETY: the claim held these pages, and has ended.
        unsafe {
            Run::from_held(Place::new(segment.id(), start), segment.base().plus(start), end - start)
        }
    }

    /// Undoes [`run_of`](Self::run_of).
    fn claim_of(&self, run: Run) -> Claim<'_, S::Segment> {
        let pages = self.page_range(run.place(), run.bytes());
        // Before the pages are free, so that the taken bytes stay within the reserved bytes.
        self.holders.remove_pages(pages.end - pages.start);
        // SAFETY: the run held these pages, and ends here.
        unsafe { Claim::from_held(&self.segments[run.place().segment()], pages) }
    }

    fn page_range(&self, place: Place, bytes: u64) -> Range<u32> {
        let first = self.geometry().pages(place.offset());
        first..first + self.geometry().pages(bytes)
    }

    fn search<'s>(&self, scope: Scope<'s>, source: Source) -> Search<'_, 's, S::Segment> {
        Search { segments: &self.segments, isolation: &self.isolation, scope, source }
    }

    fn grower(&self) -> Grower<'_, S> {
        Grower::new(&self.backend, &self.segments, &self.isolation)
    }
}

/// Pins, which keep a pool alive as a taken page does.
impl<S: Storage> Pages<S> {
    /// Adds a pin, for a caller that holds a page or has a pin already.
    pub(crate) fn pin(&self) {
        self.holders.pin();
    }

    /// Whether any page is taken, or any pin held beside the caller's.
    pub(crate) fn is_held_by_others(&self) -> bool {
        !self.holders.is_one_pin()
    }

    /// The count from which [`Pages::unpin`] takes a pin.
    pub(crate) fn pins(&self) -> &AtomicU64 {
        self.holders.word()
    }

    /// Ends a pin, and says whether no pin and no taken page is left. It is given the count alone,
    /// since another thread may free the map before this call returns.
    pub(crate) fn unpin(pins: &AtomicU64) -> bool {
        Holders::unpin(pins)
    }
}

/// Reserving a segment. A reserved segment is neither released nor given out whole. Its free pages are
/// still given out, so users of a pool with reservations must ask who has the segment of what they get.
#[cfg_attr(not(any(feature = "wgpu-30", feature = "wgpu-31", loom)), allow(dead_code))]
impl<S: Storage> Pages<S> {
    /// Reserves a segment in which `user` holds a page, unless another user has it. Every thread takes
    /// blocks from the segments for slabs, so those cannot be reserved.
    pub(crate) fn reserve_segment(&self, segment: u32, user: NonZeroU64) -> bool {
        let segment = &self.segments[segment];
        segment.arena() != Arena::SLABS && segment.reserve(user)
    }

    pub(crate) fn unreserve_segment(&self, segment: u32) {
        self.segments[segment].unreserve();
    }

    #[inline]
    pub(crate) fn reserved_by(&self, segment: u32) -> Option<NonZeroU64> {
        self.segments[segment].reserved_by()
    }

    /// The id and the bytes of each segment that requests can share.
    pub(crate) fn segment_sizes(&self) -> impl Iterator<Item = (u32, u64)> {
        self.segments.shared().map(|segment| (segment.id(), self.geometry().bytes(segment.pages())))
    }
}

impl<S: Storage> Drop for Pages<S> {
    fn drop(&mut self) {
        // SAFETY: the map ends here, and a pool outlives every run that is in use.
        unsafe { self.releaser().close_all() };
    }
}
