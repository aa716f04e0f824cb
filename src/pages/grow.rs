//! Getting more memory from the storage: committing free pages, and adding segments.

use std::ops::Range;

use super::{
    arena::Arena,
    backend::{Backend, NewSegment},
    bitmap::Age,
    budget::Charge,
    isolation::{Isolation, Scope},
    release::Releaser,
    request::{Grant, Refusal},
    segment::{Claim, Contents, Segment},
    segment_table::{SegmentTable, Vacancy},
    tenants::Tenant,
};
use crate::{
    base::{
        error::AllocError,
        settings::{
            self, ADDRESS_BYTES_PER_BUDGET_BYTE, HUGE_AHEAD_SLACK_BYTES,
            MIN_SEGMENTS_PER_ADDRESS_LIMIT, MIN_SEGMENTS_PER_LIMIT, max_huge_ahead_bytes,
            slab_commit_ahead_bytes,
        },
    },
    storage::Storage,
};

/// A claim on pages that are all committed, or why there is none.
pub(super) type Granted<'a, S> = Result<Grant<Claim<'a, <S as Storage>::Segment>>, Refusal>;

pub(super) struct Grower<'a, S: Storage> {
    backend: &'a Backend<S>,
    segments: &'a SegmentTable<S::Segment>,
    isolation: &'a Isolation,
}

impl<'a, S: Storage> Grower<'a, S> {
    pub(super) fn new(
        backend: &'a Backend<S>,
        segments: &'a SegmentTable<S::Segment>,
        isolation: &'a Isolation,
    ) -> Self {
        Self { backend, segments, isolation }
    }

    /// Charges `bytes` to the budget, and releases idle memory if that makes room.
    pub(super) fn charge(&self, bytes: u64) -> Result<Charge<'a>, Refusal> {
        let budget = self.backend.budget();
        let releaser = Releaser::new(self.backend, self.segments);
        loop {
            if let Some(charge) = budget.charge(bytes) {
                return Ok(charge);
            }
            let missing_bytes = bytes.saturating_sub(budget.headroom()).max(1);
            if releaser.release_up_to(missing_bytes, Age::ANY) == 0 {
                // Other threads may have been the ones to release it.
                return budget.charge(bytes).ok_or(Refusal::Budget);
            }
        }
    }

    /// Commits the pages of a claim that have no memory behind them.
    pub(super) fn commit(&self, claim: Claim<'a, S::Segment>) -> Granted<'a, S> {
        let geometry = self.backend.geometry();
        let segment = claim.segment();
        let fresh_pages = claim.page_count() - segment.bitmap().committed_pages(claim.pages());
        let known_zeros = segment.ahead().take(claim.pages());
        if fresh_pages == 0 && known_zeros.is_none() {
            return Ok(Grant::reused(claim));
        }
        let mut dirty_end = claim.pages().end;
        if fresh_pages > 0 {
            let mut charge = self.charge(geometry.bytes(fresh_pages))?;
            self.isolation.before_commit(segment, claim.pages())?;
            for gap in segment.bitmap().uncommitted_runs(claim.pages()) {
                self.backend.commit(&claim, gap.clone(), &mut charge)?;
                if self.backend.commits_zeroed() && gap.end == claim.pages().end {
                    dirty_end = gap.start;
                }
                self.isolation.after_commit(segment, gap.clone());
                self.place_huge_pages(&claim, gap);
            }
        }
        if let Some(zeros) = known_zeros
            && zeros.end >= dirty_end
        {
            dirty_end = dirty_end.min(zeros.start);
        }
        let dirty_bytes = geometry.bytes(dirty_end - claim.pages().start);
        Ok(Grant { memory: claim, dirty_bytes, missed: fresh_pages > 0 })
    }

    /// Lets the `fresh` pages of a claim be huge, as far as the policy allows.
    fn place_huge_pages(&self, claim: &Claim<'a, S::Segment>, fresh: Range<u32>) {
        let complete = |rest| self.complete_huge_page(claim.segment(), rest);
        if let Some(idle) = self.backend.place_huge_pages(claim, fresh, complete) {
            drop(idle);
            self.segments.summary().outdate();
        }
    }

    /// Claims and commits the `rest` of a huge page in which a request ends, if every limit has room for as
    /// many idle pages. It releases nothing to make that room.
    fn complete_huge_page(
        &self,
        segment: &'a Segment<S::Segment>,
        rest: Range<u32>,
    ) -> Option<Claim<'a, S::Segment>> {
        let (geometry, budget) = (self.backend.geometry(), self.backend.budget());
        let bytes = geometry.bytes(rest.end - rest.start);
        let ceiling_bytes =
            self.backend.ahead_ceiling_bytes().get().saturating_add(HUGE_AHEAD_SLACK_BYTES);
        let retained_bytes = ceiling_bytes.saturating_sub(budget.reserved());
        let mut room_bytes = retained_bytes.min(max_huge_ahead_bytes(self.max_idle_bytes()));
        if segment.arena() == Arena::DEDICATED {
            // Only the one buffer there will use them, and it may have stopped growing.
            room_bytes = room_bytes.min(max_huge_ahead_bytes(geometry.bytes(rest.start)));
        }
        if bytes > room_bytes {
            return None;
        }
        let claim = segment.claim_uncommitted(rest.clone())?;
        let mut charge = budget.charge(bytes)?;
        self.isolation.before_commit(segment, rest.clone()).ok()?;
        self.backend.commit(&claim, rest.clone(), &mut charge).ok()?;
        self.isolation.after_commit(segment, rest.clone());
        if self.backend.commits_zeroed() {
            segment.ahead().set(rest);
        }
        Some(claim)
    }

    /// Like [`commit`](Self::commit), and in the same call to the storage commits some pages after the
    /// claim, which become idle. A pool of 16 MiB commits 256 KiB ahead, for the next slabs.
    pub(super) fn commit_ahead(&self, mut claim: Claim<'a, S::Segment>) -> Granted<'a, S> {
        let budget = self.backend.budget();
        let room_bytes = budget.headroom().min(self.max_idle_bytes());
        let ahead_bytes = slab_commit_ahead_bytes(budget.reserved().min(room_bytes));
        let wanted_pages = claim.page_count();
        let end = claim.pages().end;
        let ahead_end =
            claim.segment().pages().min(end + self.backend.geometry().pages(ahead_bytes));
        claim.extend_over_uncommitted(end..ahead_end);

        let mut grant = self.commit(claim)?;
        if grant.memory.page_count() > wanted_pages {
            grant.memory.keep_first(wanted_pages);
            self.segments.summary().outdate();
        }
        Ok(grant)
    }

    /// Adds a segment to `arena`, and claims its first `bytes`. A dedicated one has only those.
    pub(super) fn add_segment(&self, bytes: u64, arena: Arena, scope: Scope<'_>) -> Granted<'a, S> {
        let (geometry, tenant) = (self.backend.geometry(), scope.tenant);
        let mut segment_bytes = self.segment_bytes_for(bytes, arena, tenant);
        let new = loop {
            let paid = scope.pay_for_segment.map_or(Ok(()), |pay| pay(segment_bytes));
            match paid.and_then(|()| self.allocate(segment_bytes, bytes)) {
                Err(refusal) if segment_bytes > bytes && refusal.is_shortage() => {
                    // The refusal may have shown a limit on address space, which lowers the usual size.
                    let smaller_bytes =
                        (segment_bytes / 2).min(self.usual_segment_bytes(arena, tenant));
                    segment_bytes = geometry.whole_pages(smaller_bytes).max(bytes);
                }
                result => break result?,
            }
        };
        let committed = 0..geometry.pages(new.committed_bytes());
        let vacancy = self.vacancy(segment_bytes, new.committed_bytes())?;
        let base = self.backend.base(new.resource());
        let pages = geometry.pages(segment_bytes);
        let mut claim = vacancy.open(Contents { resource: new.keep(), base, pages, arena, tenant });
        claim.segment().bitmap().mark_committed(committed.clone());
        self.isolation.after_commit(claim.segment(), committed);

        claim.keep_first(geometry.pages(bytes));
        self.segments.summary().outdate();
        self.place_huge_pages(&claim, claim.pages());
        let dirty_bytes = if self.backend.commits_zeroed() { 0 } else { bytes };
        Ok(Grant { memory: claim, dirty_bytes, missed: true })
    }

    /// A record for a segment of `segment_bytes`, of which the first `committed_bytes` will be committed.
    pub(super) fn vacancy(
        &self,
        segment_bytes: u64,
        committed_bytes: u64,
    ) -> Result<Vacancy<'a, S::Segment>, AllocError> {
        let geometry = self.backend.geometry();
        let vacancy = self.segments.vacancy(geometry.pages(segment_bytes))?;
        self.isolation.before_commit(vacancy.record(), 0..geometry.pages(committed_bytes))?;
        Ok(vacancy)
    }

    /// Whether the storage could serve `bytes` if the pool gave back all but its `live_bytes`. This asks
    /// the storage for the difference, and returns that at once.
    pub(super) fn could_serve_after_a_trim(&self, bytes: u64, live_bytes: u64) -> bool {
        let spare_bytes = self.mapped_bytes(|_| true).saturating_sub(live_bytes);
        if spare_bytes == 0 {
            return false;
        }
        let missing_bytes = self.backend.geometry().whole_pages(bytes.saturating_sub(spare_bytes));
        missing_bytes == 0 || self.check_storage_has(missing_bytes).is_ok()
    }

    /// Asks the storage for `bytes`, and returns them at once.
    pub(super) fn check_storage_has(&self, bytes: u64) -> Result<(), Refusal> {
        self.allocate(bytes, bytes).map(drop)
    }

    /// The size of the segment that `arena` would get next for `tenant`, unless a request needs more.
    pub(super) fn usual_segment_bytes(&self, arena: Arena, tenant: Tenant) -> u64 {
        let (geometry, budget) = (self.backend.geometry(), self.backend.budget());
        let limit_bytes = if geometry.commits_on_demand {
            // Only addresses are at stake. A budget of 10 MiB gets segments of up to 40 MiB.
            let address_bytes = self.backend.address_limit().unwrap_or(u64::MAX);
            let useful_bytes = budget.max_bytes().saturating_mul(ADDRESS_BYTES_PER_BUDGET_BYTE);
            useful_bytes.min(address_bytes / MIN_SEGMENTS_PER_ADDRESS_LIMIT)
        } else {
            // All of the segment counts. A budget of 10 MiB gets segments of up to 2.5 MiB.
            let tightest_bytes = budget.max_bytes().min(self.max_idle_bytes());
            (tightest_bytes / MIN_SEGMENTS_PER_LIMIT).min(budget.headroom())
        };
        let arena_bytes = self.mapped_bytes(|segment| {
            segment.arena() == arena
                && self.isolation.suits(self.segments, segment.id(), Scope::of(tenant))
        });
        let bytes = settings::next_segment_bytes(
            arena_bytes,
            geometry.commits_on_demand,
            arena == Arena::SLABS,
        );
        geometry.bytes(geometry.pages(bytes.min(limit_bytes)))
    }

    /// The size of the segment to add to `arena` for a request of `bytes`.
    fn segment_bytes_for(&self, bytes: u64, arena: Arena, tenant: Tenant) -> u64 {
        if arena == Arena::DEDICATED {
            return bytes;
        }
        let usual_bytes = self.usual_segment_bytes(arena, tenant);
        if self.backend.geometry().commits_on_demand || arena == Arena::SLABS {
            return usual_bytes.max(bytes);
        }
        // In a fully committed segment, a rest that is too short for the same request would mostly be
        // waste. So where 1 MiB is usual, a request for 300 KiB gets 900 KiB.
        (usual_bytes / bytes).max(1) * bytes
    }

    /// Charges for and gets a segment that has memory behind at least its first `bytes`.
    fn allocate(&self, segment_bytes: u64, bytes: u64) -> Result<NewSegment<'a, S>, Refusal> {
        let commits_on_demand = self.backend.geometry().commits_on_demand;
        let charge = self.charge(if commits_on_demand { bytes } else { segment_bytes })?;
        Ok(self.backend.allocate(segment_bytes, charge)?)
    }

    /// The bytes of the shared segments that `counts` accepts, without their retired pages.
    fn mapped_bytes(&self, counts: impl Fn(&Segment<S::Segment>) -> bool) -> u64 {
        let mut bytes = 0;
        for segment in self.segments.shared().filter(|segment| counts(segment)) {
            let pages = segment.pages().saturating_sub(segment.retired_pages());
            bytes += self.backend.geometry().bytes(pages);
        }
        bytes
    }

    fn max_idle_bytes(&self) -> u64 {
        self.backend.limits().max_idle_bytes.unwrap_or(u64::MAX)
    }
}
