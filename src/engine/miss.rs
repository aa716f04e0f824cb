//! Serving a request that was no hit. Each step costs more than the one before.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    lease::Lease,
    state::Engine,
    take::{Kind, Request},
};
use crate::{
    error::AllocError,
    pages::{Grant, Refusal, Source},
    policy::RETRIES,
    shard::Reach,
    storage::Storage,
    sync::yield_now,
};

/// Where an allocation may lie.
#[derive(Clone, Copy)]
pub(crate) enum Placement<'a> {
    /// In none of these segments.
    Apart(&'a [u32]),
    /// In a segment of its own.
    Dedicated,
}

impl<S: Storage> Engine<S> {
    /// Lends `bytes`, which is not zero, and says from which offset on they are known to be zero.
    /// The caller has a handle.
    #[cold]
    #[inline(never)]
    pub(crate) fn miss(
        &self,
        bytes: u64,
        placement: Placement<'_>,
    ) -> Result<(Lease<S>, u64), AllocError> {
        // A hit after all, for a thread that needs a real fence or has very many pools.
        if let Placement::Apart([]) = placement
            && let Some(lease) =
                self.hit_by(bytes, 1, self.shards.near_slot(), || self.shards.visit())
        {
            return Ok((lease, bytes));
        }
        self.serve_and_count(bytes, placement)
    }

    /// Lends a run of `bytes` if that takes no new memory. The caller has a handle.
    pub(crate) fn idle_run(&self, bytes: u64) -> Option<Lease<S>> {
        let request = Request { bytes, kind: Kind::Run, avoid: &[] };
        self.check_size(bytes).ok()?;
        self.register();
        let idle = || Some(self.take(request, Source::Idle).ok()?.memory);
        self.take_cached(request)
            .or_else(idle)
            .inspect(|lease| lease.count(self.shards.tally(), true))
    }

    #[inline(never)]
    fn serve_and_count(
        &self,
        bytes: u64,
        placement: Placement<'_>,
    ) -> Result<(Lease<S>, u64), AllocError> {
        let (kind, avoid) = match placement {
            Placement::Dedicated => (Kind::Segment, &[][..]),
            Placement::Apart(avoid) if bytes > self.shape.max_block_bytes => (Kind::Run, avoid),
            Placement::Apart(avoid) => (Kind::Block(self.slabs.sizes.class_of(bytes)), avoid),
        };
        let Grant { memory: lease, dirty_bytes, missed } = self
            .serve(Request { bytes, kind, avoid })
            .map_err(|refusal| self.refuse(bytes, refusal))?;
        lease.count(self.shards.tally(), true);
        if missed {
            self.shards.tally().missed();
        }
        Ok((lease, dirty_bytes.min(bytes)))
    }

    pub(super) fn serve(&self, request: Request<'_>) -> Result<Grant<Lease<S>>, Refusal> {
        self.check_size(request.bytes)?;
        self.register();

        // 1. The thread's own heap, with what other threads have sent back to it; or an open slab.
        if let Some(lease) = self.take_cached(request) {
            return Ok(Grant::reused(lease));
        }

        // 2. Idle pages in the map.
        let _in_flight = self.in_flight();
        if let Ok(grant) = self.take(request, Source::Idle) {
            return Ok(grant);
        }

        // 3. The same, with the heaps of threads that are not busy.
        if self.revoke(Reach::Idle)
            && let Ok(grant) = self.take(request, Source::Idle)
        {
            return Ok(grant);
        }

        // 4. New memory, in place of as much idle memory as the retention rule says.
        let needed_bytes = self.release_before_growth(request);
        let grant = match self.take(request, Source::New) {
            // 5. At a limit: every page that is not lent.
            Err(refusal) if refusal.is_shortage() => self.serve_at_a_limit(request, refusal),
            result => result,
        }?;
        self.shared.peak_need.fetch_max(needed_bytes, Relaxed);
        Ok(grant)
    }

    fn serve_at_a_limit(
        &self,
        request: Request<'_>,
        refusal: Refusal,
    ) -> Result<Grant<Lease<S>>, Refusal> {
        self.pages.storage.flush();
        let storage_is_short =
            |refusal: &Refusal| matches!(refusal, Refusal::Failed(_)) && refusal.is_shortage();
        if storage_is_short(&refusal)
            && !self.pages.could_serve_after_a_trim(request.bytes, self.lent_bytes())
        {
            return Err(refusal);
        }
        let mut retries = RETRIES;
        loop {
            self.empty_all_heaps();
            let was_contended = self.is_contended();
            let mut result = self.take(request, Source::Any);
            if result.as_ref().is_err_and(storage_is_short) && self.trim() > 0 {
                result = self.take(request, Source::Any);
            }
            if result.as_ref().is_err_and(storage_is_short) && self.pages.unmap_free(0) {
                result = self.take(request, Source::Any);
            }
            // Other threads may be holding, for a moment, the memory that would do.
            let should_fit = || self.lent_bytes() + request.bytes <= self.pages.budget.max_bytes();
            let hopeful = matches!(result, Err(Refusal::Budget))
                && (was_contended || self.is_contended())
                && should_fit();
            if !hopeful || retries == 0 {
                return result;
            }
            retries -= 1;
            yield_now();
        }
    }

    fn check_size(&self, bytes: u64) -> Result<(), Refusal> {
        let limit_bytes = self.pages.geometry.max_segment_bytes;
        if bytes > self.pages.budget.max_bytes() {
            Err(Refusal::Budget)
        } else if bytes > limit_bytes {
            let limit = "the storage's largest segment";
            Err(AllocError::TooLarge { requested_bytes: bytes, limit, limit_bytes }.into())
        } else {
            Ok(())
        }
    }

    /// Counts a failure, and words it.
    pub(super) fn refuse(&self, requested_bytes: u64, refusal: Refusal) -> AllocError {
        self.shared.failures.fetch_add(1, Relaxed);
        match refusal {
            Refusal::Failed(error) => error,
            Refusal::Budget | Refusal::NotFound => AllocError::BudgetExhausted {
                requested_bytes,
                live_bytes: self.readings().live_bytes,
                max_bytes: self.pages.budget.max_bytes(),
            },
        }
    }

    fn lent_bytes(&self) -> u64 {
        self.readings().lent_bytes
    }
}
