//! Serving a request that was no hit. Each step costs more than the one before.

use super::{
    lease::{Lease, Packed},
    share::WakeOnPanic,
    state::{Engine, Handle, Serves},
    take::{Kind, Request},
};
use crate::{
    account::AccountId,
    base::{
        error::AllocError,
        settings::RETRIES,
        sync::{wait_for, yield_now},
    },
    pages::{Grant, Refusal, Source},
    storage::Storage,
};

/// Where an allocation may lie.
#[derive(Clone, Copy)]
pub(crate) enum Placement<'a> {
    /// In none of these segments.
    Apart(&'a [u32]),
    /// In a segment of its own.
    Dedicated,
    /// In a run, at an address that is a multiple of `alignment`. That takes up to `extra_bytes` more
    /// than the request.
    Run { alignment: u64, extra_bytes: u64 },
}

impl<S: Storage> Handle<S> {
    /// Lends `bytes`, which is not zero, and says from which offset on they are known to be zero.
    #[cold]
    #[inline(never)]
    pub(crate) fn miss(
        &self,
        bytes: u64,
        placement: Placement<'_>,
    ) -> Result<(Packed<S>, u64), AllocError> {
        // A hit after all, for a thread that needs a real fence, or after a search for a child or a quota.
        if let Placement::Apart([]) = placement
            && self.recording.is_none()
            && let Some(lease) = match self.account {
                AccountId::ROOT => self.hit_by(bytes, 1, self.quick_slot, || self.shards.visit()),
                _ => self.search_on_tab(bytes),
            }
        {
            return Ok((lease.packed(), bytes));
        }
        self.charge_and_serve(bytes, placement)
    }

    #[inline(never)]
    fn charge_and_serve(
        &self,
        bytes: u64,
        placement: Placement<'_>,
    ) -> Result<(Packed<S>, u64), AllocError> {
        let (lease, dirty_bytes) =
            self.allocate(self.account, bytes, placement).map_err(|refusal| {
                self.refuse(
                    self.account,
                    (bytes, self.cost(self.request(bytes, placement))),
                    refusal,
                )
            })?;
        lease.debit().inspect(|&debit| self.put_on_tab(debit));
        Ok((lease.packed(), dirty_bytes))
    }
}

impl<S: Storage> Engine<S> {
    /// Lends a run of `bytes` if that takes no new memory. The caller has a handle.
    pub(crate) fn idle_run(&self, bytes: u64) -> Option<Lease<S>> {
        let request = Request::new(bytes, Kind::Run);
        self.check_size(bytes).ok()?;
        self.register();
        let idle = || Some(self.take(request, Source::Idle).ok()?.memory);
        self.take_cached(request).or_else(idle).inspect(|lease| {
            self.count_lent(lease, false);
            self.after_taking_pages();
        })
    }

    pub(super) fn request<'a>(&self, bytes: u64, placement: Placement<'a>) -> Request<'a> {
        match placement {
            Placement::Dedicated => Request::new(bytes, Kind::Segment),
            Placement::Run { extra_bytes: 0, .. } => Request::new(bytes, Kind::Run),
            // In a heap, the next request for this size would get all of it.
            Placement::Run { extra_bytes, .. } => {
                Request::new(bytes.saturating_add(extra_bytes), Kind::Loose(self.own_arena()))
            }
            Placement::Apart(avoid) if bytes > self.shape.max_block_bytes => {
                let kind = Kind::Run;
                Request { avoid, ..Request::new(bytes, kind) }
            }
            Placement::Apart(avoid) => Request {
                avoid,
                ..Request::new(bytes, Kind::Block(self.slabs.sizes.class_of(bytes)))
            },
        }
    }

    /// Charges for a request, serves it and counts it. With the root for `account`, it does not wait.
    #[inline(never)]
    pub(super) fn allocate(
        &self,
        account: AccountId,
        bytes: u64,
        placement: Placement<'_>,
    ) -> Result<(Lease<S>, u64), Refusal> {
        let mut request = self.request(bytes, placement);
        request.is_promised = self.serves == Serves::Quotas && account != AccountId::ROOT;
        if request.block_class().is_some() && !Lease::<S>::block_can_name(account, bytes) {
            request.kind = Kind::Run;
        }
        self.check_size(request.bytes)?;
        let _wake = WakeOnPanic(self, account);
        let payment = self.pay(account, self.cost(request))?;
        self.register();
        // 1. The thread's own heap, with what other threads have sent back to it; or an open slab.
        let cached = self.take_cached(request);
        let is_from_the_map = cached.is_none();
        let Grant { memory: mut lease, mut dirty_bytes, missed } =
            cached.map_or_else(|| self.serve(request), |lease| Ok(Grant::reused(lease)))?;
        if let Placement::Run { alignment, .. } = placement {
            lease.align(alignment, bytes);
            dirty_bytes = bytes;
        }
        self.count_lent(&lease, missed);
        payment.keep_for(&mut lease, missed);
        if is_from_the_map {
            self.after_taking_pages();
        }
        if missed {
            // A new slab comes with idle pages for the next ones.
            self.release_for_credit(0);
        }
        Ok((lease, dirty_bytes.min(bytes)))
    }

    fn count_lent(&self, lease: &Lease<S>, missed: bool) {
        lease.count_lent(self.shards.tally(), missed);
        self.record(lease, true);
    }

    pub(super) fn after_taking_pages(&self) {
        // Until more are taken, no hit can raise the live bytes above these.
        self.shared.peak_live.raise_to(self.pages.taken_bytes());
        // An attempt that failed on the way may have looked to a waiter like memory in use.
        self.report_freed(0);
    }

    /// Serves a request from the page map.
    pub(super) fn serve(&self, request: Request<'_>) -> Result<Grant<Lease<S>>, Refusal> {
        // 2. Idle pages in the map, or for one of many slabs in the thread's free runs.
        let _in_flight = self.in_flight();
        self.note_past_need();
        let idle = || self.take(request, Source::Idle).ok().or_else(|| self.take_scraps(request));
        if let Some(grant) = idle() {
            return Ok(grant);
        }

        // 3. The same, with the heaps of threads that are not busy, or all if they keep too much.
        let ceiling_bytes = self.ceiling_bytes(request);
        if self.recover_before_growth(request.bytes, ceiling_bytes)
            && let Some(grant) = idle()
        {
            return Ok(grant);
        }

        // 4. New memory, in place of as much idle memory as the retention rule says.
        let growth = self.plan_growth(request, ceiling_bytes);
        self.release_excess(growth.excess_bytes);
        let grant = match self.take(request, Source::New) {
            // 5. At a limit: every page that is not lent.
            Err(refusal) if refusal.is_shortage() => {
                self.at_a_limit(request, refusal, || self.take(request, Source::Any))
            }
            result => result,
        }?;
        self.shared.peak_need.raise_to(growth.needed_bytes);
        Ok(grant)
    }

    /// Recovers memory for `attempt`, which has met `refusal`. The caller is in flight.
    pub(super) fn at_a_limit<T>(
        &self,
        request: Request<'_>,
        refusal: Refusal,
        attempt: impl Fn() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        self.pages.storage().flush();
        let storage_is_short =
            |refusal: &Refusal| matches!(refusal, Refusal::Failed(_)) && refusal.is_shortage();
        if storage_is_short(&refusal)
            && !self.pages.could_serve_after_a_trim(request.bytes, self.lent_bytes())
        {
            return Err(refusal);
        }
        let try_everything = || {
            self.empty_all_heaps();
            let was_contended = self.is_contended();
            let mut result = attempt();
            if result.as_ref().is_err_and(storage_is_short) && self.trim() > 0 {
                result = attempt();
            }
            if result.as_ref().is_err_and(storage_is_short) && self.pages.unmap_free(0) {
                result = attempt();
            }
            (result, was_contended)
        };
        if request.is_promised && self.pages.geometry().commits_on_demand && !self.is_reentered() {
            // Other threads can only be holding the memory for a moment, unless the storage keeps it.
            let failed_decommits = self.pages.failed_decommits();
            return wait_for(|| match try_everything().0 {
                Err(Refusal::Budget) if self.pages.failed_decommits() == failed_decommits => None,
                result => Some(result),
            });
        }
        for _ in 0..RETRIES {
            match try_everything() {
                (Err(Refusal::Budget), was_contended)
                    if (was_contended || self.is_contended()) && self.should_fit(request.bytes) =>
                {
                    yield_now();
                }
                (result, _) => return result,
            }
        }
        try_everything().0
    }

    /// Whether only memory that is not lent can be in the way of `bytes`.
    fn should_fit(&self, bytes: u64) -> bool {
        let in_use = match self.share() {
            Some(share) => self.own_lent_bytes() + share.counts.set_aside_bytes.get(),
            None => self.lent_bytes(),
        };
        in_use.saturating_add(bytes) <= self.pages.budget().max_bytes()
    }

    pub(super) fn check_size(&self, bytes: u64) -> Result<(), Refusal> {
        let limit_bytes = self.pages.geometry().max_segment_bytes;
        if bytes > self.pages.budget().max_bytes() {
            Err(Refusal::Budget)
        } else if bytes > limit_bytes {
            let limit = "the storage's largest segment";
            Err(AllocError::TooLarge { requested_bytes: bytes, limit, limit_bytes }.into())
        } else {
            Ok(())
        }
    }
}
