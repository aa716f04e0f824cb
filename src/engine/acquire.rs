//! Serving a request that the thread's cache could not.
//!
//! Each step costs more than the last: the shared slabs and idle pages; the same after emptying
//! this thread's cache; the same after taking other threads' runs; new memory. Before a refusal it is
//! all tried again, with every cache emptied and the smallest slab.

use std::sync::atomic::Ordering::Relaxed;

use super::{Engine, Lease, lease::Piece};
use crate::{
    classes::{Block, Fit},
    error::AllocError,
    pages::{Grant, Refusal, Run},
    shards::{BATCH_BYTES, Cache, Local},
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

/// One try at a request.
#[derive(Clone, Copy)]
struct Plan<'a> {
    /// The class and the slab to make for it, for a block.
    slab: Option<(usize, Fit)>,
    /// The pages needed: for the slab, or for the request itself.
    run_bytes: u64,
    avoid: &'a [u32],
    alone: bool,
}

/// A piece that is pinned, and how it was come by.
struct Found {
    piece: Piece,
    dirty_bytes: u64,
    missed: bool,
}

impl Found {
    fn reused(piece: Piece) -> Self {
        Self { piece, dirty_bytes: u64::MAX, missed: false }
    }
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
        let local = self.local();
        let found =
            self.insist(bytes, |fit| self.attempt(local, self.plan(bytes, placement, fit)))?;
        let (tally, writers) = self.shards.tally(local);
        tally.allocated(bytes, writers);
        if found.missed {
            self.counters.misses.fetch_add(1, Relaxed);
        }
        let lease = match found.piece {
            Piece::Block(block) => {
                let capacity = self.slabs.sizes.block_bytes(block.id.class());
                self.lend_block(block, capacity, bytes)
            }
            Piece::Run(run) => self.lend_run(run, bytes, !matches!(placement, Placement::Alone)),
        };
        Ok((lease, found.dirty_bytes.min(bytes)))
    }

    /// Reserves the memory that requests of these sizes need all at once, shows each run of it to
    /// `touch`, and leaves it idle where any thread finds it.
    pub(crate) fn preallocate(
        &self,
        requests: &[u64],
        touch: impl Fn(&Run),
    ) -> Result<(), AllocError> {
        let sizes = &self.slabs.sizes;
        let local = self.local();
        let mut held = Held { engine: self, runs: Vec::new() };
        let mut spare_blocks = vec![0; sizes.count()];
        for &bytes in requests.iter().filter(|&&bytes| bytes > 0) {
            let class = (bytes <= sizes.max_block_bytes).then(|| sizes.class_of(bytes));
            if class.is_none_or(|class| spare_blocks[class] == 0) {
                let run = self.insist(bytes, |fit| {
                    let plan = Plan { slab: None, ..self.plan(bytes, Placement::Apart(&[]), fit) };
                    match self.attempt(local, plan)?.piece {
                        Piece::Run(run) => Ok(run),
                        Piece::Block(_) => unreachable!("the plan has no slab"),
                    }
                })?;
                class.inspect(|&class| spare_blocks[class] = run.bytes / sizes.block_bytes(class));
                held.runs.push(run);
            }
            class.inspect(|&class| spare_blocks[class] -= 1);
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
        let result = if bytes > max_bytes {
            Err(Refusal::Budget)
        } else if bytes > limit_bytes {
            let limit = "the storage's largest segment";
            Err(AllocError::TooLarge { requested_bytes: bytes, limit, limit_bytes }.into())
        } else {
            attempt(Fit::Roomy).or_else(|refusal| {
                if !refusal.wants_less() {
                    return Err(refusal);
                }
                self.recover();
                attempt(Fit::Tight).or_else(|refusal| match refusal {
                    // The storage is short, and may do better with the idle pages back.
                    Refusal::Failed(_) if refusal.wants_less() && self.pages.trim() > 0 => {
                        attempt(Fit::Tight)
                    }
                    _ => Err(refusal),
                })
            })
        };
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

    fn plan<'a>(&self, bytes: u64, placement: Placement<'a>, fit: Fit) -> Plan<'a> {
        let (sizes, geometry) = (&self.slabs.sizes, &self.pages.geometry);
        let run =
            Plan { slab: None, run_bytes: geometry.whole_pages(bytes), avoid: &[], alone: false };
        match placement {
            Placement::Alone => Plan { alone: true, ..run },
            Placement::Apart(avoid) if bytes > sizes.max_block_bytes => Plan { avoid, ..run },
            Placement::Apart(avoid) => {
                let class = sizes.class_of(bytes);
                let too_large = sizes.slab_bytes(class, fit) > geometry.max_segment_bytes;
                let fit = if too_large { Fit::Tight } else { fit };
                Plan {
                    slab: Some((class, fit)),
                    run_bytes: sizes.slab_bytes(class, fit),
                    avoid,
                    alone: false,
                }
            }
        }
    }

    fn attempt(&self, local: Option<Local<'_>>, plan: Plan<'_>) -> Result<Found, Refusal> {
        let reuse = || -> Result<Option<Found>, Refusal> {
            if plan.alone {
                let grant = self.pages.dedicate(plan.run_bytes).transpose()?;
                return grant.map(|grant| self.settle(local, plan, grant)).transpose();
            }
            Ok(self.with_cache(local, |cache| self.reuse(cache, plan))?.map(Found::reused))
        };
        if let Some(found) = reuse()? {
            return Ok(found);
        }
        if self.drain_own(local)
            && let Some(found) = reuse()?
        {
            return Ok(found);
        }
        if self.steal_runs(plan.run_bytes)
            && let Some(found) = reuse()?
        {
            return Ok(found);
        }
        let grant = match plan.alone {
            true => self.pages.grow_dedicated(plan.run_bytes)?,
            false => self.pages.grow(plan.run_bytes, plan.avoid)?,
        };
        self.settle(local, plan, grant)
    }

    /// Turns pages fresh from the page layer into what the plan is for.
    fn settle(
        &self,
        local: Option<Local<'_>>,
        plan: Plan<'_>,
        grant: Grant,
    ) -> Result<Found, Refusal> {
        let Grant { run, dirty_bytes, missed } = grant;
        let piece = self.with_cache(local, |cache| {
            cache.runs.earn(run.bytes);
            self.pin(run.bytes);
            self.shape(cache, plan, run)
        })?;
        // A slab's first block is its lowest, so the offset holds for it too.
        Ok(Found { piece, dirty_bytes, missed })
    }

    /// A piece from memory that is already reserved.
    fn reuse(&self, cache: &mut Cache, plan: Plan<'_>) -> Result<Option<Piece>, AllocError> {
        if let Some((class, _)) = plan.slab
            && let Some(block) = self.reuse_block(cache, class, plan.avoid)
        {
            return Ok(Some(Piece::Block(block)));
        }
        let run = self.reuse_run(cache, plan.run_bytes, plan.avoid);
        run.map(|run| self.shape(cache, plan, run)).transpose()
    }

    fn reuse_block(&self, cache: &mut Cache, class: usize, avoid: &[u32]) -> Option<Block> {
        let suits = |block: &Block| {
            avoid.is_empty() || !avoid.contains(&self.slabs.place(block.id).segment())
        };
        if let Some(block) = cache.pop_if(class, suits) {
            return Some(block);
        }
        if avoid.is_empty() {
            return self.refill(cache, class, |max, each| Some(self.slabs.claim(class, max, each)));
        }
        loop {
            let block = self.slabs.claim_apart(class, avoid)?;
            if suits(&block) {
                self.pin(self.slabs.sizes.block_bytes(class));
                return Some(block);
            }
            self.slabs.free([block], |run| self.pages.give_back(run));
        }
    }

    /// A pinned run, from the cache or from the idle pages.
    fn reuse_run(&self, cache: &mut Cache, bytes: u64, avoid: &[u32]) -> Option<Run> {
        if let Some(run) = cache.runs.take(bytes, |run| !avoid.contains(&run.place.segment())) {
            return Some(run);
        }
        // Taking a batch spares the next few requests a visit to the bitmap.
        let batch = BATCH_BYTES.min(bytes + cache.runs.room()).max(bytes);
        let mut rest = self.pages.reuse(bytes, batch, avoid)?;
        self.pin(rest.bytes);
        cache.runs.earn(rest.bytes);
        let run = rest.split_front(bytes);
        if rest.bytes > 0
            && let Err(rest) = cache.runs.put(rest)
        {
            self.unpin(self.give_back(rest));
        }
        Some(run)
    }

    /// Makes a slab of a pinned run, if the plan is for a block.
    fn shape(&self, cache: &mut Cache, plan: Plan<'_>, run: Run) -> Result<Piece, AllocError> {
        let Some(slab) = plan.slab else { return Ok(Piece::Run(run)) };
        self.unpin(run.bytes);
        let block = self.refill(cache, slab.0, |max, each| {
            self.slabs.open(slab, run, max, each).map_err(|run| self.pages.give_back(run)).ok()
        });
        block.map(Piece::Block).ok_or(AllocError::NO_METADATA)
    }

    /// Pins the blocks that `claim` gives, returns the last and caches the others.
    fn refill(
        &self,
        cache: &mut Cache,
        class: usize,
        claim: impl FnOnce(usize, &mut dyn FnMut(Block)) -> Option<usize>,
    ) -> Option<Block> {
        let mut last = None;
        let count = claim(cache.prepare(class) + 1, &mut |block| {
            if let Some(earlier) = last.replace(block) {
                cache.push(earlier).expect("`prepare` counted the room");
            }
        })?;
        if count > 0 {
            self.pin(count as u64 * self.slabs.sizes.block_bytes(class));
        }
        last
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
