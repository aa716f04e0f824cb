//! Claiming pages and giving them back. None of this calls the storage.

use std::{
    mem::ManuallyDrop,
    ops::Range,
    sync::atomic::Ordering::{AcqRel, Relaxed},
};

use crossbeam_utils::CachePadded;

use super::{
    budget::Budget,
    geometry::Geometry,
    huge::HugePages,
    isolation::Scope,
    run::{Address, Place, Run},
    segment::{Arena, Claim, Segment},
    summary::{Summary, Want},
    trust::Trust,
};
use crate::{
    base::{
        containers::{IdSet, Table},
        error::AllocError,
        sync::{AtomicU32, AtomicU64, Gauge},
    },
    storage::{AsPaging, HostStorage, Paging, Storage, os},
};

/// One pin, above any number of pages: their bitmaps would take 256 GiB. There is room for 2²⁴, so only
/// a thread in an operation may have one to itself.
const PIN: u64 = 1 << 40;

/// What a pool's builder can set.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) max_bytes: Option<u64>,
    pub(crate) max_idle_bytes: Option<u64>,
    pub(crate) huge_pages: HugePages,
}

pub(crate) struct Pages<S: Storage> {
    pub(super) geometry: Geometry,
    pub(super) limits: Limits,
    pub(super) storage: S,
    /// `None` if the CPU cannot reach the memory.
    pub(super) base_of: Option<fn(&S, &S::Segment) -> Address>,
    /// Gives `None` unless the memory is the operating system's.
    pub(super) paging_of: fn(&S::Segment) -> Option<&dyn Paging>,
    pub(super) commits_zeroed: bool,
    pub(super) segments: Table<Segment<S::Segment>>,
    /// The segments worth searching: all but the dedicated ones in use. Only a thread that holds
    /// every page of a segment adds or removes it.
    pub(super) shared: IdSet,
    pub(super) segment_count: Gauge,
    /// The records with no segment.
    pub(super) vacant: IdSet,
    /// Spares a growing pool a search of every segment. It does not hear of pages that come back from
    /// a failed claim, so a request at a limit ignores it.
    pub(super) summary: Summary,
    /// The summary's count of frees at the last decay.
    pub(super) last_decay: AtomicU32,
    pub(super) trust: [Trust; Arena::COUNT],
    pub(super) budget: Budget,
    /// How often the storage has refused to decommit.
    pub(super) failed_decommits: Gauge,
    /// How many tenants there have been beside the root.
    pub(super) tenants: Gauge,
    /// The pages of all runs that are held, and the pins.
    held: CachePadded<AtomicU64>,
}

impl<S: HostStorage<Segment: AsPaging>> Pages<S> {
    /// Pages whose runs have real addresses.
    pub(crate) fn on_host(storage: S, limits: Limits) -> Result<Self, AllocError> {
        let mut pages = Self::new(storage, limits)?;
        pages.base_of = Some(|storage, segment| Address(storage.base(segment).as_ptr()));
        pages.paging_of = AsPaging::paging;
        pages.commits_zeroed = pages.geometry.commits_on_demand && pages.storage.commits_zeroed();
        Ok(pages)
    }
}

impl<S: Storage> Pages<S> {
    /// A map with no segment and one pin.
    pub(crate) fn new(storage: S, limits: Limits) -> Result<Self, AllocError> {
        let max_bytes = limits.max_bytes.unwrap_or(u64::MAX);
        Ok(Self {
            geometry: Geometry::new(&storage, max_bytes)?,
            limits,
            storage,
            base_of: None,
            paging_of: |_| None,
            commits_zeroed: false,
            segments: Table::new(),
            shared: IdSet::new(),
            segment_count: Gauge::default(),
            vacant: IdSet::new(),
            summary: Summary::new(),
            last_decay: AtomicU32::new(0),
            trust: std::array::from_fn(|_| Trust::new()),
            budget: Budget::new(max_bytes),
            failed_decommits: Gauge::default(),
            tenants: Gauge::default(),
            held: CachePadded::new(AtomicU64::new(PIN)),
        })
    }

    #[inline(always)]
    pub(crate) fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    #[inline(always)]
    pub(crate) fn limits(&self) -> &Limits {
        &self.limits
    }

    #[inline(always)]
    pub(crate) fn storage(&self) -> &S {
        &self.storage
    }

    #[inline(always)]
    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    pub(crate) fn segment_count(&self) -> u64 {
        self.segment_count.get()
    }

    /// How often the storage has refused to decommit.
    pub(crate) fn failed_decommits(&self) -> u64 {
        self.failed_decommits.get()
    }

    #[inline(always)]
    pub(crate) fn is_on_host(&self) -> bool {
        self.base_of.is_some()
    }

    /// Whether the memory at `place` is the operating system's.
    ///
    /// # Safety
    ///
    /// The caller holds the page there.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn is_paged(&self, place: Place) -> bool {
        // SAFETY: the caller's promise.
        (self.paging_of)(unsafe { self.segment(place) }).is_some()
    }

    pub(super) fn paging<'a>(&self, claim: &'a Claim<'_, S::Segment>) -> Option<&'a dyn Paging> {
        (self.paging_of)(claim.resource())
    }

    /// The limit on the address space that lazy segments take up, if there is one.
    pub(crate) fn address_limit(&self) -> Option<u64> {
        (self.is_on_host() && self.geometry.commits_on_demand).then(os::address_limit)?
    }

    /// Makes a run idle.
    pub(crate) fn give_back(&self, run: Run) {
        let claim = self.redeem(run);
        claim.segment.bitmap.set_used(claim.pages.clone(), self.summary.frees().wrapping_add(1));
        self.make_idle(claim);
    }

    /// Like [`give_back`](Self::give_back), for a run that has been out of use since the last decay.
    pub(crate) fn give_back_unused(&self, run: Run) {
        self.make_idle(self.redeem(run));
    }

    fn make_idle(&self, claim: Claim<'_, S::Segment>) {
        if claim.pages.len() as u32 == claim.segment.pages() {
            self.shared.insert(claim.segment.id);
        }
        drop(claim);
        self.summary.outdate();
    }

    /// Undoes [`issue`](Self::issue).
    pub(super) fn redeem(&self, run: Run) -> Claim<'_, S::Segment> {
        let (first, len) =
            (self.geometry.pages(run.place().offset()), self.geometry.pages(run.bytes()));
        // Before the pages are free, so that the count stays within the reserved bytes.
        self.held.fetch_sub(len.into(), Relaxed);
        Claim { segment: &self.segments[run.place().segment()], pages: first..first + len }
    }

    pub(crate) fn taken_bytes(&self) -> u64 {
        self.held.load(Relaxed) % PIN * self.geometry.page_bytes
    }

    pub(crate) fn idle_bytes(&self) -> u64 {
        self.budget.reserved().saturating_sub(self.taken_bytes())
    }

    /// Counts as holding a page, for a caller that holds one or has a pin already.
    pub(crate) fn pin(&self) {
        self.held.fetch_add(PIN, Relaxed);
    }

    /// Whether any page is taken, or any pin held beside the caller's.
    pub(crate) fn is_held_by_others(&self) -> bool {
        self.held.load(Relaxed) != PIN
    }

    /// The count from which [`Pages::unpin`] takes a pin.
    pub(crate) fn pins(&self) -> &AtomicU64 {
        &self.held
    }

    /// Ends a pin, and says whether no pin and no taken page is left. It is given the count alone,
    /// since another thread may free the map before this call returns.
    pub(crate) fn unpin(pins: &AtomicU64) -> bool {
        // Every use of the map comes before its end. No fence, which ThreadSanitizer cannot see.
        pins.fetch_sub(PIN, AcqRel) == PIN
    }

    /// The storage's segment that `place` lies in.
    ///
    /// # Safety
    ///
    /// The page at `place` stays taken for as long as the reference is used.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn segment(&self, place: Place) -> &S::Segment {
        // SAFETY: the caller's promise.
        unsafe { self.segments[place.segment()].resource() }
    }

    pub(super) fn shared_segments(&self) -> impl Iterator<Item = &Segment<S::Segment>> {
        self.shared.iter().map(|id| &self.segments[id])
    }

    /// Claims the lowest wanted pages in one of `arenas`, within `scope`.
    pub(super) fn claim(
        &self,
        want: Want,
        pages: u32,
        arenas: &dyn Fn(Arena) -> bool,
        scope: Scope<'_>,
    ) -> Option<Claim<'_, S::Segment>> {
        for segment in self.shared_segments() {
            while arenas(segment.arena()) && self.suits(segment.id, scope) {
                let Some(pages) = segment.bitmap.claim_first(want, pages) else { break };
                let claim = Claim { segment, pages };
                // Since the search, the pages may have been released, or the whole segment replaced.
                if (want == Want::Free || claim.is_committed()) && self.suits(segment.id, scope) {
                    return Some(claim);
                }
            }
        }
        None
    }

    /// Turns a claim on committed pages into a run.
    #[allow(unsafe_code)]
    pub(super) fn issue(&self, claim: Claim<'_, S::Segment>) -> Run {
        let claim = ManuallyDrop::new(claim);
        let Range { start, end } = self.byte_range(&claim.pages);
        self.held.fetch_add(claim.pages.len() as u64, Relaxed);
        let address = claim.segment.base().plus(start);
        // SAFETY: the claim held these pages, and ends here.
        unsafe { Run::from_held(Place::new(claim.segment.id, start), address, end - start) }
    }

    pub(super) fn byte_range(&self, pages: &Range<u32>) -> Range<u64> {
        self.geometry.bytes(pages.start)..self.geometry.bytes(pages.end)
    }
}
