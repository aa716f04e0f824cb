//! Runs of pages in segments, under a byte budget.
//!
//! A page is *taken* (part of a [`Run`] that somebody holds), *idle* (free, with memory behind
//! it) or unbacked. Reserved bytes are the taken and the idle. This layer never calls the global
//! allocator, so it can be one.

mod bitmap;
mod budget;
mod geometry;
mod grow;
mod inspect;
mod release;
mod run;
mod segment;
mod summary;

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use crossbeam_utils::CachePadded;

pub(crate) use self::{
    budget::Budget,
    geometry::Geometry,
    grow::{Grant, Refusal},
    inspect::{PageState, SegmentView},
    run::{Address, Place, Run, stagger},
};
use self::{release::Tolerance, segment::Segment, summary::Want};
use crate::{
    error::AllocError,
    meta::Table,
    storage::{HostStorage, Storage},
    sync::AtomicU64,
};

pub(crate) struct Pages<S: Storage> {
    pub(crate) geometry: Geometry,
    pub(crate) storage: S,
    base_of: fn(&S, &S::Segment) -> Address,
    commits_zeroed: bool,
    /// Whether segments stay until the end, so that an address always has one meaning.
    pub(crate) keeps_segments: bool,
    segments: Table<Segment<S::Segment>>,
    pub(crate) budget: Budget,
    tolerance: Tolerance,
    /// The bytes of all runs that are held.
    taken: CachePadded<AtomicU64>,
}

/// Which segments a search looks in.
#[derive(Clone, Copy)]
struct Scope<'a> {
    nursery: bool,
    avoid: &'a [u32],
}

/// Pages that this thread has set in a bitmap. They are freed on drop, even in a panic.
struct Claim<'a, T> {
    id: u32,
    segment: &'a Segment<T>,
    pages: Range<u32>,
}

impl<T> Claim<'_, T> {
    #[allow(unsafe_code)]
    fn resource(&self) -> &T {
        // SAFETY: a claim holds at least one page, and the reference borrows it.
        unsafe { self.segment.resource() }
    }

    fn is_backed(&self) -> bool {
        self.segment.bitmap.stretches(self.pages.clone(), false).next().is_none()
    }
}

impl<T> Drop for Claim<'_, T> {
    fn drop(&mut self) {
        self.segment.bitmap.free(self.pages.clone());
    }
}

impl<S: HostStorage> Pages<S> {
    /// Pages whose runs have real addresses.
    pub(crate) fn on_host(storage: S, max_bytes: u64) -> Result<Self, AllocError> {
        let mut pages = Self::new(storage, max_bytes)?;
        pages.base_of = |storage, segment| Address(storage.base(segment).as_ptr());
        pages.commits_zeroed = pages.geometry.lazy && pages.storage.commits_zeroed();
        Ok(pages)
    }
}

impl<S: Storage> Pages<S> {
    pub(crate) fn new(storage: S, max_bytes: u64) -> Result<Self, AllocError> {
        Ok(Self {
            geometry: Geometry::new(&storage, max_bytes)?,
            storage,
            base_of: |_, _| Address::NONE,
            commits_zeroed: false,
            keeps_segments: false,
            segments: Table::new(),
            budget: Budget::new(max_bytes),
            tolerance: Tolerance::new(),
            taken: CachePadded::new(AtomicU64::new(0)),
        })
    }

    /// Takes at least `min_bytes` and at most `max_bytes` of idle pages, in none of the segments
    /// in `avoid`. This never calls the storage.
    pub(crate) fn reuse(&self, min_bytes: u64, max_bytes: u64, avoid: &[u32]) -> Option<Run> {
        let pages = |bytes| self.geometry.pages(bytes);
        let scope = Scope { nursery: false, avoid };
        self.claim_idle(pages(min_bytes), pages(max_bytes), scope).map(|claim| self.issue(claim))
    }

    /// Makes a run idle. This never calls the storage.
    pub(crate) fn give_back(&self, run: Run) {
        if run.bytes == 0 {
            return;
        }
        // First, so that the count stays within the reserved bytes.
        self.taken.fetch_sub(run.bytes, Relaxed);
        let first = self.geometry.pages(run.place.offset());
        self.segments[run.place.segment()]
            .bitmap
            .free(first..first + self.geometry.pages(run.bytes));
    }

    pub(crate) fn taken_bytes(&self) -> u64 {
        self.taken.load(Relaxed)
    }

    pub(crate) fn idle_bytes(&self) -> u64 {
        self.budget.reserved().saturating_sub(self.taken_bytes())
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

    fn claim_idle(&self, min: u32, max: u32, scope: Scope<'_>) -> Option<Claim<'_, S::Segment>> {
        // Between the search and the claim, another thread may have released the pages.
        std::iter::from_fn(|| self.claim(Want::Idle, min, max, scope)).find(Claim::is_backed)
    }

    fn claim(
        &self,
        want: Want,
        min: u32,
        max: u32,
        scope: Scope<'_>,
    ) -> Option<Claim<'_, S::Segment>> {
        (self.segments.iter())
            .filter(|(id, segment)| segment.nursery == scope.nursery && !scope.avoid.contains(id))
            .find_map(|(id, segment)| {
                Some(Claim { id, segment, pages: segment.bitmap.claim_first(want, min, max)? })
            })
    }

    /// Turns a claim on backed pages into a run.
    fn issue(&self, claim: Claim<'_, S::Segment>) -> Run {
        let claim = std::mem::ManuallyDrop::new(claim);
        let Range { start, end } = self.byte_range(&claim.pages);
        self.taken.fetch_add(end - start, Relaxed);
        let address = claim.segment.base().plus(start);
        Run { place: Place::new(claim.id, start), address, bytes: end - start }
    }

    fn byte_range(&self, pages: &Range<u32>) -> Range<u64> {
        self.geometry.bytes(pages.start)..self.geometry.bytes(pages.end)
    }
}
