//! Serving a request that the thread's cache could not.
//!
//! Each step costs more than the last: the shared slabs and idle pages; the same after emptying
//! this thread's cache and those of dead threads; the same after taking other threads' runs; new
//! memory. Before a refusal it is all tried again, with every cache emptied and the smallest slab.

use std::sync::atomic::Ordering::Relaxed;

use super::{Engine, Lease};
use crate::{
    classes::{Block, Fit},
    error::AllocError,
    pages::{Grant, Refusal, Run},
    shards::{BATCH_BYTES, Bytes, Cache, Local, RunCache},
    storage::Storage,
};

/// Where an allocation may lie.
#[derive(Clone, Copy)]
pub(crate) enum Placement<'a> {
    /// In none of these segments.
    Apart(&'a [u32]),
    /// In a segment of its own.
    Alone,
}

impl<S: Storage> Engine<S> {
    /// Like [`allocate`](Self::allocate), from the shared layers.
    #[cold]
    #[inline(never)]
    pub(crate) fn acquire(
        &self,
        bytes: u64,
        placement: Placement<'_>,
    ) -> Result<(Lease<S>, u64), AllocError> {
        let (local, sizes) = (self.local(), &self.slabs.sizes);
        let (lease, dirty_bytes, missed) = self.insist(bytes, |fit| match placement {
            Placement::Apart(avoid) if bytes <= sizes.max_block_bytes => {
                let class = sizes.class_of(bytes);
                let (block, dirty_bytes, missed) = self.block(local, (class, fit), avoid)?;
                Ok((self.lend_block(block, class, bytes), dirty_bytes, missed))
            }
            _ => {
                let Grant { run, dirty_bytes, missed } = self.run(local, bytes, placement)?;
                Ok((
                    self.lend_run(run, bytes, !matches!(placement, Placement::Alone)),
                    dirty_bytes,
                    missed,
                ))
            }
        })?;
        let (tally, writers) = self.shards.tally(local);
        tally.allocated(Bytes { live: bytes, lent: lease.lent_bytes() }, writers);
        if missed {
            self.counters.misses.fetch_add(1, Relaxed);
        }
        Ok((lease, dirty_bytes.min(bytes)))
    }

    /// Reserves the memory that requests of these sizes need all at once, shows each run of it to
    /// `touch`, and leaves it idle where any thread finds it.
    pub(crate) fn preallocate(
        &self,
        requests: &[u64],
        touch: impl Fn(&Run),
    ) -> Result<(), AllocError> {
        let (local, sizes) = (self.local(), &self.slabs.sizes);
        let mut held = Held { engine: self, runs: Vec::new() };
        let mut spare_blocks = vec![0; sizes.count()];
        for &bytes in requests.iter().filter(|&&bytes| bytes > 0) {
            if bytes > sizes.max_block_bytes {
                held.runs.push(
                    self.insist(bytes, |_| self.run(local, bytes, Placement::Apart(&[])))?.run,
                );
                continue;
            }
            let class = sizes.class_of(bytes);
            if spare_blocks[class] == 0 {
                let run = self.insist(bytes, |fit| self.slab_run(local, (class, fit), &[]))?.run;
                spare_blocks[class] = run.bytes / sizes.block_bytes(class);
                held.runs.push(run);
            }
            spare_blocks[class] -= 1;
        }
        held.runs.iter().for_each(touch);
        Ok(())
    }

    /// Tries, recovers idle memory, tries again, and words the refusal.
    fn insist<T>(
        &self,
        bytes: u64,
        attempt: impl Fn(Fit) -> Result<T, Refusal>,
    ) -> Result<T, AllocError> {
        let (max_bytes, limit_bytes) =
            (self.pages.budget.max_bytes(), self.pages.geometry.max_segment_bytes);
        let mut result = if bytes > max_bytes {
            Err(Refusal::Budget)
        } else if bytes > limit_bytes {
            let limit = "the storage's largest segment";
            Err(AllocError::TooLarge { requested_bytes: bytes, limit, limit_bytes }.into())
        } else {
            attempt(Fit::Roomy)
        };
        if bytes <= max_bytes && result.as_ref().is_err_and(Refusal::wants_less) {
            self.recover();
            result = attempt(Fit::Tight);
            // A storage that is short may do better with the idle pages back.
            if matches!(&result, Err(refusal @ Refusal::Failed(_)) if refusal.wants_less())
                && self.trim() > 0
            {
                result = attempt(Fit::Tight);
            }
        }
        result.map_err(|refusal| {
            self.counters.failures.fetch_add(1, Relaxed);
            match refusal {
                Refusal::Failed(error) => error,
                Refusal::Budget => AllocError::BudgetExhausted {
                    requested_bytes: bytes,
                    live_bytes: self.stats().live_bytes,
                    max_bytes,
                },
            }
        })
    }

    /// A pinned block, with a [`Grant`]'s other two fields.
    fn block(
        &self,
        local: Option<Local<'_>>,
        slab: (usize, Fit),
        avoid: &[u32],
    ) -> Result<(Block, u64, bool), Refusal> {
        if let Some(block) = self.with_cache(local, |cache| self.reuse_block(cache, slab.0, avoid))
        {
            return Ok((block, u64::MAX, false));
        }
        let Grant { run, dirty_bytes, missed } = self.slab_run(local, slab, avoid)?;
        self.unpin(run.bytes);
        let block = self.with_cache(local, |cache| {
            self.refill(cache, slab.0, |max, each| {
                self.slabs
                    .open(slab, run, max, each)
                    .map_err(|run| self.pages.give_back(run))
                    .unwrap_or(0)
            })
        });
        // The block is the slab's first, so the offset holds for it too.
        Ok((block.ok_or(AllocError::NO_METADATA)?, dirty_bytes, missed))
    }

    fn reuse_block(&self, cache: &mut Cache, class: usize, avoid: &[u32]) -> Option<Block> {
        let suits = |block: &Block| {
            avoid.is_empty() || !avoid.contains(&self.slabs.place(block.id).segment())
        };
        if let Some(block) = cache.pop_if(class, suits) {
            return Some(block);
        }
        if avoid.is_empty() {
            return self.refill(cache, class, |max, each| self.slabs.claim(class, max, each));
        }
        loop {
            let block = self.slabs.claim_apart(class, avoid)?;
            if suits(&block) {
                self.pin(self.slabs.sizes.block_bytes(class));
                return Some(block);
            }
            self.free_blocks([block]);
        }
    }

    /// Pins the blocks that `claim` gives, returns the first and caches the others.
    fn refill(
        &self,
        cache: &mut Cache,
        class: usize,
        claim: impl FnOnce(usize, &mut dyn FnMut(Block)) -> usize,
    ) -> Option<Block> {
        let mut first = None;
        let count = claim(cache.refill_count(class) + 1, &mut |block| match first {
            None => first = Some(block),
            Some(_) => _ = cache.push(class, block).expect("`refill_count` counted the room"),
        });
        cache.reverse_newest(class, count.saturating_sub(1));
        first.inspect(|_| self.pin(count as u64 * self.slabs.sizes.block_bytes(class)))
    }

    /// Pinned pages for a slab.
    fn slab_run(
        &self,
        local: Option<Local<'_>>,
        (class, fit): (usize, Fit),
        avoid: &[u32],
    ) -> Result<Grant, Refusal> {
        let bytes = self.slabs.sizes.slab_bytes(class, fit);
        match self.pages.nurse(bytes, avoid) {
            Some(grant) => {
                self.pin(bytes);
                Ok(grant)
            }
            None => self.run(local, bytes, Placement::Apart(avoid)),
        }
    }

    /// Pinned pages that hold `bytes`.
    fn run(
        &self,
        local: Option<Local<'_>>,
        bytes: u64,
        placement: Placement<'_>,
    ) -> Result<Grant, Refusal> {
        let bytes = self.pages.geometry.whole_pages(bytes);
        let adopt = |grant: Grant| {
            self.pin(grant.run.bytes);
            self.with_cache(local, |cache| cache.runs.earn(grant.run.bytes));
            grant
        };
        let reuse = || match placement {
            Placement::Alone => self.pages.dedicate(bytes).map(|grant| grant.map(adopt)),
            Placement::Apart(avoid) => self
                .with_cache(local, |cache| self.reuse_run(cache, bytes, avoid))
                .map(Grant::reused)
                .map(Ok),
        };
        let grow = || match placement {
            Placement::Alone => self.pages.grow_dedicated(bytes),
            Placement::Apart(avoid) => self.pages.grow(bytes, avoid, self.shards.run_bytes()),
        };
        if let Some(grant) = reuse() {
            return grant;
        }
        let drained = self.drain_own(local);
        let idle = self.pages.idle_bytes();
        let grant = ((self.inherit() || drained > 0).then(reuse).flatten())
            .or_else(|| self.steal_runs(bytes).then(reuse)?)
            .unwrap_or_else(|| grow().map(adopt))?;
        // A cache that saw only part of the free space would place long-lived runs badly.
        let spare = if grant.missed && !self.pages.geometry.lazy {
            self.pages.idle_bytes().max(idle)
        } else {
            drained
        };
        self.with_cache(local, |cache| {
            cache.runs.earn(spare.saturating_sub(drained));
            self.gather(&mut cache.runs, spare);
        });
        Ok(grant)
    }

    /// Moves idle pages into a cache, the lowest first, until it has `bytes`.
    fn gather(&self, runs: &mut RunCache, bytes: u64) {
        let page_bytes = self.pages.geometry.page_bytes;
        loop {
            let wanted = bytes.saturating_sub(runs.bytes()).min(runs.room());
            let Some(run) =
                (wanted >= page_bytes).then(|| self.pages.reuse(page_bytes, wanted, &[])).flatten()
            else {
                return;
            };
            self.pin(run.bytes);
            if let Err(run) = runs.put_widening(run) {
                return self.unpin(self.give_back(run));
            }
        }
    }

    /// A pinned run, from the cache or from the idle pages.
    fn reuse_run(&self, cache: &mut Cache, bytes: u64, avoid: &[u32]) -> Option<Run> {
        let suits = |run: &Run| !avoid.contains(&run.place.segment());
        if let Some(run) = cache.runs.take(bytes, suits) {
            return Some(run);
        }
        // Taking a batch spares the next few requests a visit to the bitmap.
        let batch =
            self.pages.reuse(bytes, BATCH_BYTES.min(cache.runs.room()).max(bytes), avoid)?;
        self.pin(batch.bytes);
        cache.runs.earn(batch.bytes);
        // Through the cache, so that it joins what is left of the last batch.
        match cache.runs.put_widening(batch) {
            Ok(()) => cache.runs.take(bytes, suits),
            Err(mut batch) => {
                let run = batch.split_front(bytes);
                self.unpin(self.give_back(batch));
                Some(run)
            }
        }
    }
}

/// Pinned runs that become idle on drop.
struct Held<'a, S: Storage> {
    engine: &'a Engine<S>,
    runs: Vec<Run>,
}

impl<S: Storage> Drop for Held<'_, S> {
    fn drop(&mut self) {
        self.engine.unpin(self.runs.drain(..).map(|run| self.engine.give_back(run)).sum());
        self.engine.drain_own(self.engine.local());
    }
}
