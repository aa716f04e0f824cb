//! The calls to the storage.
//!
//! They keep three things in step with what the storage holds: the budget, the committed bits of the
//! claimed pages, and the huge-page policy. None decides which pages to commit or to release.

#![allow(unsafe_code)]

use std::ops::Range;

use super::{
    arena::Arena,
    budget::{Budget, Charge},
    geometry::Geometry,
    huge::PolicyView,
    run::Address,
    segment::Claim,
};
use crate::{
    base::{
        error::{AllocError, StorageError},
        sync::Gauge,
    },
    storage::{
        AsPaging, HostStorage, HugePages, Paging, Released, Storage,
        huge::{Allowance, Frames, HugePagePolicy},
        os,
    },
};

/// What a pool's builder can set.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub(crate) max_bytes: Option<u64>,
    pub(crate) max_idle_bytes: Option<u64>,
    pub(crate) huge_pages: HugePages,
    /// Whether accounts are charged for whole segments. Only a pool of wgpu buffers does that.
    pub(crate) counts_whole_segments: bool,
}

/// What a [`HostStorage`] adds to a storage, kept so that other code needs no such bound.
struct Host<S: Storage> {
    base: fn(&S, &S::Segment) -> Address,
    paging: fn(&S::Segment) -> Option<&dyn Paging>,
    commits_zeroed: bool,
}

/// Whether the budget gets back the bytes of pages that go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Refund {
    Yes,
    /// Their contents have moved to another segment, and their charge went with them.
    No,
}

pub(super) struct Backend<S: Storage> {
    storage: S,
    /// `None` if the CPU cannot reach the memory.
    host: Option<Host<S>>,
    geometry: Geometry,
    limits: Limits,
    budget: Budget,
    huge_page_allowances: [Allowance; Arena::COUNT],
    /// The most that the retention rule lets the pool reserve, as of the last request for new memory.
    ahead_ceiling_bytes: Gauge,
    failed_decommits: Gauge,
}

impl<S: HostStorage<Segment: AsPaging>> Backend<S> {
    pub(super) fn on_host(storage: S, limits: Limits) -> Result<Self, AllocError> {
        let mut backend = Self::new(storage, limits)?;
        backend.host = Some(Host {
            base: |storage, resource| Address(storage.base(resource).as_ptr()),
            paging: AsPaging::paging,
            commits_zeroed: backend.geometry.commits_on_demand && backend.storage.commits_zeroed(),
        });
        Ok(backend)
    }
}

impl<S: Storage> Backend<S> {
    pub(super) fn new(storage: S, limits: Limits) -> Result<Self, AllocError> {
        let max_bytes = limits.max_bytes.unwrap_or(u64::MAX);
        Ok(Self {
            geometry: Geometry::new(&storage, max_bytes)?,
            storage,
            host: None,
            limits,
            budget: Budget::new(max_bytes),
            huge_page_allowances: std::array::from_fn(|_| Allowance::new()),
            ahead_ceiling_bytes: Gauge::default(),
            failed_decommits: Gauge::default(),
        })
    }

    #[inline(always)]
    pub(super) fn storage(&self) -> &S {
        &self.storage
    }

    #[inline(always)]
    pub(super) fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    #[inline(always)]
    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    #[inline(always)]
    pub(super) fn budget(&self) -> &Budget {
        &self.budget
    }

    #[inline(always)]
    pub(super) fn is_on_host(&self) -> bool {
        self.host.is_some()
    }

    /// Whether newly committed pages are known to be zero.
    pub(super) fn commits_zeroed(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.commits_zeroed)
    }

    pub(super) fn ahead_ceiling_bytes(&self) -> &Gauge {
        &self.ahead_ceiling_bytes
    }

    pub(super) fn failed_decommits(&self) -> u64 {
        self.failed_decommits.get()
    }

    pub(super) fn base(&self, resource: &S::Segment) -> Address {
        match &self.host {
            Some(host) => (host.base)(&self.storage, resource),
            None => Address::NONE,
        }
    }

    /// `None` unless the segment is the operating system's memory.
    pub(super) fn paging<'a>(&self, resource: &'a S::Segment) -> Option<&'a dyn Paging> {
        (self.host.as_ref()?.paging)(resource)
    }

    /// The process's limit on address space, if it has one and this storage's segments are address space.
    pub(super) fn address_limit(&self) -> Option<u64> {
        if self.is_on_host() && self.geometry.commits_on_demand {
            os::address_limit()
        } else {
            None
        }
    }

    /// Gets a segment of `segment_bytes`, and commits as much of its start as `charge` pays for.
    pub(super) fn allocate<'a>(
        &'a self,
        segment_bytes: u64,
        charge: Charge<'a>,
    ) -> Result<NewSegment<'a, S>, StorageError> {
        let resource = self.storage.allocate(segment_bytes)?;
        let new = NewSegment { storage: &self.storage, resource: Some(resource), charge };
        if self.geometry.commits_on_demand {
            self.storage.commit(new.resource(), 0..new.committed_bytes())?;
        }
        Ok(new)
    }

    /// Gives back a segment that has `committed_bytes`.
    pub(super) fn release(&self, resource: S::Segment, committed_bytes: u64) {
        // The refund comes after the release, even if that panics.
        let _refund = self.budget.reopen(committed_bytes);
        self.storage.release(resource);
    }

    /// Commits uncommitted `pages` of a claim, and pays for them out of `charge`.
    pub(super) fn commit(
        &self,
        claim: &Claim<'_, S::Segment>,
        pages: Range<u32>,
        charge: &mut Charge<'_>,
    ) -> Result<(), StorageError> {
        let range = self.geometry.byte_range(pages.clone());
        self.storage.commit(claim.resource(), range.clone())?;
        charge.keep(range.end - range.start);
        claim.segment().bitmap().mark_committed(pages);
        Ok(())
    }

    /// Decommits what it can of a claim, which may grow over uncommitted neighbours. Returns the bytes
    /// that went, and what became of the rest.
    pub(super) fn decommit(
        &self,
        claim: &mut Claim<'_, S::Segment>,
        refund: Refund,
    ) -> (u64, Released) {
        self.end_sample(claim);
        if let Some(frames) = self.huge_pages(claim).map(|policy| policy.frames) {
            // If the rest of a frame has nothing in it, its huge page can go whole.
            let pages = claim.pages();
            let covering = self.geometry.page_range(frames.covering(&self.byte_range(claim)));
            claim.extend_over_uncommitted(covering.start..pages.start);
            claim.extend_over_uncommitted(pages.end..covering.end);
        }
        let policy = self.huge_pages(claim);
        if let Some(policy) = &policy {
            policy.before_decommit(&self.byte_range(claim));
        }

        let bitmap = claim.segment().bitmap();
        let mut released_bytes = 0;
        let mut outcome = Released::Yes;
        for pages in bitmap.committed_runs(claim.pages()) {
            let range = self.geometry.byte_range(pages.clone());
            let bytes = range.end - range.start;
            if self.storage.decommit(claim.resource(), range).is_err() {
                self.failed_decommits.add(1);
                outcome =
                    self.paging(claim.resource()).map_or(Released::No, Paging::failed_decommit);
                continue;
            }
            bitmap.mark_uncommitted(pages);
            if refund == Refund::Yes {
                self.budget.refund(bytes);
            }
            released_bytes += bytes;
        }

        if let Some(policy) = &policy {
            // SAFETY: the claim holds these pages, so nothing refers to them.
            outcome = unsafe { policy.after_decommit(&self.byte_range(claim), outcome) };
        }
        (released_bytes, outcome)
    }

    /// Gives the addresses of a claim back to the system, and says whether it could.
    ///
    /// # Safety
    ///
    /// If it could, the caller retires the claim.
    pub(super) unsafe fn unmap(&self, claim: &Claim<'_, S::Segment>) -> bool {
        let Some(paging) = self.paging(claim.resource()) else { return false };
        self.end_sample(claim);
        // SAFETY: the claim holds these pages, and once they are retired nothing can refer to them.
        unsafe { paging.unmap(self.byte_range(claim)) }
    }

    /// Makes a claim whose pages have moved away uncommitted, and says whether it got the addresses back for that.
    pub(super) fn map_again(&self, claim: &Claim<'_, S::Segment>) -> bool {
        let Some(paging) = self.paging(claim.resource()) else { return false };
        // Under a limit, the addresses are of more use to the rest of the process.
        if self.address_limit().is_some() || !paging.map_again(self.byte_range(claim)) {
            return false;
        }
        claim.segment().bitmap().mark_uncommitted(claim.pages());
        if let Some(policy) = self.huge_pages(claim) {
            policy.forget_sample_in(&self.byte_range(claim));
        }
        true
    }

    /// Notes that the addresses of a claim are no longer the segment's to unmap or to sample.
    pub(super) fn disown(&self, claim: &Claim<'_, S::Segment>) {
        if let Some(paging) = self.paging(claim.resource()) {
            paging.disown();
        }
        if let Some(policy) = self.huge_pages(claim) {
            policy.forget_sample_in(&self.byte_range(claim));
        }
    }

    /// Tells the huge-page policy that `pages` of a claim were just committed. It may ask `commit_ahead` for
    /// a claim on the pages after them, and returns that.
    pub(super) fn place_huge_pages<C>(
        &self,
        claim: &Claim<'_, S::Segment>,
        pages: Range<u32>,
        commit_ahead: impl FnOnce(Range<u32>) -> Option<C>,
    ) -> Option<C> {
        let commit_ahead = |range| commit_ahead(self.geometry.page_range(range));
        self.huge_pages(claim)?.after_commit(self.geometry.byte_range(pages), commit_ahead)
    }

    /// Tells the huge-page policy that the memory behind a claim is about to go.
    pub(super) fn end_sample(&self, claim: &Claim<'_, S::Segment>) {
        if let Some(policy) = self.huge_pages(claim) {
            policy.end_sample_in(&self.byte_range(claim));
        }
    }

    /// Asks for huge pages behind `bytes` at `offset`, which are about to be written.
    pub(super) fn expect_writes(&self, resource: &S::Segment, offset: u64, bytes: u64) {
        if let Some(system) = self.paging(resource).and_then(Paging::huge_pages)
            && self.limits.huge_pages.suits_filled_buffer(bytes, system.frame_bytes())
        {
            let start = offset - offset % self.geometry.page_bytes;
            system.advise(start..self.geometry.whole_pages(offset + bytes));
        }
    }

    /// The policy for the segment of `claim`, if that can have huge pages.
    fn huge_pages<'a>(
        &'a self,
        claim: &'a Claim<'a, S::Segment>,
    ) -> Option<HugePagePolicy<'a, PolicyView<'a, S::Segment>>> {
        let system = self.paging(claim.resource())?.huge_pages()?;
        let Self { geometry, budget, .. } = self;
        let segment = claim.segment();
        let allowance = match segment.arena() {
            Arena::DEDICATED => segment.own_allowance(),
            arena => &self.huge_page_allowances[arena.index()],
        };
        let address = segment.base().0.addr() as u64;
        Some(HugePagePolicy {
            setting: self.limits.huge_pages,
            allowance,
            frames: Frames::new(system.frame_bytes(), address, geometry.bytes(segment.pages())),
            system,
            pages: PolicyView { geometry, budget, segment },
        })
    }

    fn byte_range(&self, claim: &Claim<'_, S::Segment>) -> Range<u64> {
        self.geometry.byte_range(claim.pages())
    }
}

/// A segment that has no record yet. Unless it is kept, it goes back to the storage and is refunded,
/// so a refused request leaves nothing behind.
pub(super) struct NewSegment<'a, S: Storage> {
    storage: &'a S,
    resource: Option<S::Segment>,
    charge: Charge<'a>,
}

impl<S: Storage> NewSegment<'_, S> {
    const NOT_KEPT: &'static str = "a new segment has its resource until it is kept";

    pub(super) fn committed_bytes(&self) -> u64 {
        self.charge.bytes()
    }

    pub(super) fn keep(mut self) -> S::Segment {
        self.charge.keep(self.committed_bytes());
        self.resource.take().expect(Self::NOT_KEPT)
    }

    pub(super) fn resource(&self) -> &S::Segment {
        self.resource.as_ref().expect(Self::NOT_KEPT)
    }
}

impl<S: Storage> Drop for NewSegment<'_, S> {
    fn drop(&mut self) {
        if let Some(resource) = self.resource.take() {
            self.storage.release(resource);
        }
    }
}
