//! One attempt at a request: from the thread's heap, or with pages from one source.

use super::{lease::Lease, state::Engine};
use crate::{
    base::{
        error::AllocError,
        settings::{SCRAP_BYTES, bins_bytes},
    },
    front_end::{Block, Heap, Lent},
    pages::{Arena, Grant, Refusal, Run, Source},
    storage::Storage,
    threads::Shard,
};

#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) bytes: u64,
    pub(super) kind: Kind,
    /// The segments that it must not lie in.
    pub(super) avoid: &'a [u32],
    /// Whether a quota has paid for it, so that it waits rather than fail.
    pub(super) is_promised: bool,
}

impl Request<'_> {
    pub(super) fn new(bytes: u64, kind: Kind) -> Self {
        Self { bytes, kind, avoid: &[], is_promised: false }
    }

    pub(super) fn block_class(&self) -> Option<usize> {
        if let Kind::Block(class) = self.kind { Some(class) } else { None }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Of this size class.
    Block(usize),
    Run,
    /// A run that belongs to no heap.
    Loose(Arena),
    Segment,
}

impl<S: Storage> Engine<S> {
    /// Serves a request without the page map.
    pub(super) fn take_cached(&self, request: Request<'_>) -> Option<Lease<S>> {
        let Request { bytes, kind, avoid, .. } = request;
        match kind {
            Kind::Block(class) => {
                let suits =
                    |block: &Block| avoid.is_empty() || !avoid.contains(&block.place().segment());
                let cached = self.with_heap(|_, heap| heap.bins.pop_if(class, suits)).flatten();
                cached
                    .or_else(|| self.claim_blocks(class, avoid))
                    .map(|block| self.lend_block(block, class, bytes))
            }
            Kind::Run => {
                let run = self.with_heap(|shard, heap| {
                    self.collect(shard, heap);
                    heap.take_apart(bytes, avoid)
                });
                run.flatten().map(|run| self.lend_run(run))
            }
            Kind::Loose(_) | Kind::Segment => None,
        }
    }

    /// Serves a request with pages from `source`.
    pub(super) fn take(
        &self,
        request: Request<'_>,
        source: Source,
    ) -> Result<Grant<Lease<S>>, Refusal> {
        let Request { bytes, kind, avoid, .. } = request;
        let whole_pages = self.pages.geometry().whole_pages(bytes);
        match kind {
            Kind::Block(class) => self.take_block(request, class, source),
            Kind::Run => self.take_run(request, source),
            Kind::Loose(arena) => {
                self.lend_loose(self.take_pages(whole_pages, (arena, avoid), source)?, bytes)
            }
            Kind::Segment => self.lend_loose(self.take_segment(whole_pages, source)?, bytes),
        }
    }

    /// The arena in which the calling thread's runs lie.
    pub(crate) fn own_arena(&self) -> Arena {
        Arena::of_thread(self.shards.own_id().unwrap_or(0))
    }

    fn take_block(
        &self,
        request: Request<'_>,
        class: usize,
        source: Source,
    ) -> Result<Grant<Lease<S>>, Refusal> {
        // Since the last look, another thread may have opened a slab or given up its blocks.
        if let Some(block) = self.claim_blocks(class, request.avoid) {
            return Ok(Grant::reused(self.lend_block(block, class, request.bytes)));
        }
        let slab_bytes = match source {
            Source::Any => self.slabs.sizes.least_slab_bytes(class),
            Source::Idle | Source::New => self.slabs.sizes.slab_bytes(class),
        };
        let pages = self.take_pages(slab_bytes, (Arena::SLABS, request.avoid), source)?;
        self.open_slab(pages, class, request.bytes)
    }

    /// Serves a request for a block with a slab of any size, in idle pages that were meant for runs.
    pub(super) fn take_scraps(&self, request: Request<'_>) -> Option<Grant<Lease<S>>> {
        let (class, sizes) = (request.block_class()?, &self.slabs.sizes);
        // A slab would keep all of an eager segment from the storage.
        if !self.pages.geometry().commits_on_demand || !self.has_many_slabs() {
            return None;
        }
        let take =
            |bytes| self.take_pages(bytes, (self.own_arena(), request.avoid), Source::Idle).ok();
        let evict = |_: &Shard, heap: &mut Heap| {
            heap.evict(self.pages.geometry().whole_pages(SCRAP_BYTES), |run| self.give_back(run))
        };
        let pages = take(sizes.slab_bytes(class))
            .or_else(|| self.with_heap(evict).and_then(|()| take(sizes.slab_bytes(class))))
            .or_else(|| take(sizes.least_slab_bytes(class)))?;
        self.open_slab(pages, class, request.bytes).ok()
    }

    fn open_slab(
        &self,
        pages: Grant,
        class: usize,
        bytes: u64,
    ) -> Result<Grant<Lease<S>>, Refusal> {
        let Grant { memory: run, dirty_bytes, missed } = pages;
        let block = self.refill(class, |max, each| {
            let opened = self.slabs.open((self.address(), class), run, max, each);
            opened.unwrap_or_else(|run| self.give_back(run));
        });
        // The block is the slab's first, so the offset holds for it too.
        let memory = self.lend_block(block.ok_or(AllocError::NO_METADATA)?, class, bytes);
        Ok(Grant { memory, dirty_bytes, missed })
    }

    fn claim_blocks(&self, class: usize, avoid: &[u32]) -> Option<Block> {
        let suits = |segment| !avoid.contains(&segment);
        self.refill(class, |max, each| _ = self.slabs.claim(class, max, suits, each))
    }

    /// Returns the first of the blocks that `claim` gives, and keeps the others in the thread's heap.
    fn refill(
        &self,
        class: usize,
        claim: impl FnOnce(usize, &mut dyn FnMut(Block)),
    ) -> Option<Block> {
        let (mut claim, mut first) = (Some(claim), None);
        self.with_heap(|_, heap| {
            let mut kept = 0;
            claim.take().expect("called once")(heap.bins.refill_count(class) + 1, &mut |block| {
                match first {
                    None => first = Some(block),
                    Some(_) => kept += usize::from(heap.bins.push(class, block).is_ok()),
                }
            });
            heap.bins.reverse_newest(class, kept);
            if first.is_some() {
                self.widen(heap, class);
            }
        });
        if let Some(claim) = claim {
            claim(1, &mut |block| first = Some(block));
        }
        first
    }

    /// Doubles the limit of a bin, within the heap's allowance and with such credit as nobody is using.
    pub(super) fn widen(&self, heap: &mut Heap, class: usize) -> bool {
        let block_bytes = self.slabs.sizes.block_bytes(class);
        let wanted_bytes @ 1.. = heap.bins.widening_bytes(class, block_bytes) else { return false };
        let limit_bytes = self.pages.budget().max_bytes().min(self.cap().unwrap_or(u64::MAX));
        let allowance_bytes = bins_bytes(self.pages.budget().reserved(), limit_bytes)
            / self.shards.active_count().max(1);
        if heap.bins.allowed_bytes(class, wanted_bytes, allowance_bytes) < wanted_bytes {
            heap.narrow_another(class, &self.slabs.sizes, |blocks| self.free_blocks(blocks));
        }
        let bytes = heap.bins.allowed_bytes(class, wanted_bytes, allowance_bytes);
        if let bytes @ 1.. = heap.shortfall(bytes) {
            heap.add_credit(self.unused_credit(bytes));
        }
        bytes >= block_bytes && heap.widen(class, block_bytes, bytes)
    }

    /// Grows the thread's heap, at its top if that can be, and lets the heap place the request.
    fn take_run(&self, request: Request<'_>, source: Source) -> Result<Grant<Lease<S>>, Refusal> {
        let Request { bytes, avoid, .. } = request;
        let plan = self.with_heap(|_, heap| (heap.run_bytes(bytes), heap.top()));
        let (run_bytes, top) = plan.unwrap_or((self.pages.geometry().whole_pages(bytes), None));
        let top = top
            .filter(|&(end, free_bytes)| free_bytes < run_bytes && !avoid.contains(&end.segment()));
        if let Some((end, free_bytes)) = top {
            match self.take_pages_at(end, run_bytes - free_bytes, source) {
                Ok(more) => match self.adopt(more, request) {
                    Ok(grant) => return Ok(grant),
                    Err(more) => more.into_iter().for_each(|more| self.give_back(more.memory)),
                },
                Err(refusal) if refusal.is_shortage() => {}
                Err(refusal) => return Err(refusal),
            }
        }
        let grant = self.take_pages(run_bytes, (self.own_arena(), avoid), source)?;
        self.adopt(grant, request)
            .or_else(|unused| self.lend_loose(unused.ok_or(AllocError::NO_METADATA)?, bytes))
    }

    /// Adds pages to the thread's heap, and takes the request from it. The error has the pages, if the
    /// heap did not take them.
    fn adopt(&self, grant: Grant, request: Request<'_>) -> Result<Grant<Lease<S>>, Option<Grant>> {
        let Grant { memory: pages, dirty_bytes, missed } = grant;
        let (start, end) = (pages.place(), pages.end());
        let mut unused: Option<Run> = Some(pages);
        let run = self.with_heap(|shard, heap: &mut Heap| {
            self.collect(shard, heap);
            // The free run that these pages were to extend may have been revoked meanwhile.
            let below = heap.top().filter(|&(top, _)| top == start).map_or(0, |(_, bytes)| bytes);
            // A new segment can have the number of one to avoid that has been released.
            let will_do = !request.avoid.contains(&start.segment());
            unused = heap
                .add(unused.take_if(|it| will_do && below + it.bytes() >= request.bytes)?)
                .err();
            unused.is_none().then(|| heap.take_apart(request.bytes, request.avoid))?
        });
        let Some(run) = run.flatten() else {
            return Err(unused.map(|memory| Grant { memory, dirty_bytes, missed }));
        };
        let dirty_bytes = match start < run.end() && run.end() <= end {
            true => start.0.saturating_add(dirty_bytes).saturating_sub(run.buffer_place().0),
            false => u64::MAX,
        };
        Ok(Grant { memory: self.lend_run(run), dirty_bytes, missed })
    }

    fn lend_loose(&self, grant: Grant, bytes: u64) -> Result<Grant<Lease<S>>, Refusal> {
        let Grant { memory: run, dirty_bytes, missed } = grant;
        match self.loose.take(self.address()) {
            Ok(record) => Ok(Grant {
                memory: self.lend_run(record.with_pages(run, 0, bytes)),
                dirty_bytes,
                missed,
            }),
            Err(error) => {
                self.give_back(run);
                Err(error.into())
            }
        }
    }

    fn lend_block(&self, block: Block, class: usize, bytes: u64) -> Lease<S> {
        Lease::of_block(block, class, bytes, self.quick_slot)
    }

    pub(super) fn lend_run(&self, run: Lent) -> Lease<S> {
        Lease::of_run(run, self.quick_slot)
    }
}
