//! One attempt at a request: from what is cached, or with pages from one source.

use super::{
    caches::Caches,
    request::{Form, Piece, Request, Taken},
    room, whole_segments,
};
use crate::{
    base::error::AllocError,
    front_end::{Block, LiveRun, SizeClasses},
    pages::{Arena, Grant, Refusal, Source},
    storage::Storage,
    threads::ThreadData,
};

pub(super) struct Attempt<'a, S: Storage> {
    caches: &'a Caches<'a, S>,
    classes: &'a SizeClasses,
    request: Request<'a>,
}

impl<'a, S: Storage> Attempt<'a, S> {
    pub(super) fn new(
        caches: &'a Caches<'a, S>,
        classes: &'a SizeClasses,
        request: Request<'a>,
    ) -> Self {
        Self { caches, classes, request }
    }

    /// Serves the request from the thread's cache or an open slab.
    pub(super) fn take_cached(&self) -> Option<Taken> {
        match self.request.form {
            Form::Block(class) => {
                let block = self.take_from_bin(class).or_else(|| self.claim_block(class))?;
                Some(Taken::block(block, class))
            }
            Form::Run => {
                let run = self.caches.with_own(|thread, data| {
                    self.caches.collect(thread, &mut data.cache);
                    self.cut_run(data)
                });
                Some(Taken::run(run.flatten()?, u64::MAX, false))
            }
            Form::Unowned(_) | Form::Segment => None,
        }
    }

    /// Serves the request with pages from `source`.
    pub(super) fn take_pages(&self, source: Source) -> Result<Taken, Refusal> {
        let (pages, request) = (self.caches.pages, self.request);
        let bytes = pages.geometry().whole_pages(request.bytes);
        match request.form {
            Form::Block(class) => self.open_slab(class, source),
            Form::Run => self.grow_cache(source),
            Form::Unowned(arena) => self.make_unowned(self.take(bytes, arena, source)?),
            Form::Segment => {
                // An empty segment that is a little too large will do, if nobody has to pay for the rest.
                let most_bytes = (bytes + bytes / 4).min(request.max_bytes);
                self.make_unowned(self.take_segment(bytes, most_bytes, source)?)
            }
        }
    }

    fn take(&self, bytes: u64, arena: Arena, source: Source) -> Result<Grant, Refusal> {
        whole_segments::take_and_pay(self.caches, self.request, bytes, |scope| {
            self.caches.pages.take(bytes, arena, scope, source)
        })
    }

    fn take_segment(&self, bytes: u64, most_bytes: u64, source: Source) -> Result<Grant, Refusal> {
        whole_segments::take_and_pay(self.caches, self.request, bytes, |scope| {
            self.caches.pages.take_segment(bytes, most_bytes, scope, source)
        })
    }

    fn suits(&self, segment: u32) -> bool {
        self.caches.pages.suits(segment, self.request.scope())
    }
}

/// Blocks.
impl<S: Storage> Attempt<'_, S> {
    fn take_from_bin(&self, class: usize) -> Option<Block> {
        if !self.request.account.is_root() {
            return None;
        }
        let avoid = self.request.avoid;
        let suits = |block: &Block| avoid.is_empty() || !avoid.contains(&block.place().segment());
        self.caches.with_own_cache(|cache| cache.bins().pop_if(class, suits))?
    }

    fn claim_block(&self, class: usize) -> Option<Block> {
        let (blocks, avoid) = (self.request.account.blocks()?, self.request.avoid);
        if avoid.is_empty()
            && let Some(block) = blocks.take_cached(class)
        {
            return Some(block);
        }
        let suits = |segment| !avoid.contains(&segment);
        self.refill(class, |max, each| _ = blocks.slabs().claim(class, max, suits, each))
    }

    #[allow(unsafe_code)]
    fn open_slab(&self, class: usize, source: Source) -> Result<Taken, Refusal> {
        // Since the last attempt, another thread may have opened a slab or given up its blocks.
        if let Some(block) = self.claim_block(class) {
            return Ok(Taken::block(block, class));
        }
        let (pages, account) = (self.caches.pages, self.request.account);
        let slabs = account.get_or_make_blocks(self.classes)?.slabs();
        let page_bytes = match source {
            Source::Any => self.classes.least_slab_bytes(class),
            Source::Idle | Source::New => self.request.max_bytes,
        };
        let Grant { memory: run, dirty_bytes, missed } = if account.has_own_segments() {
            self.take_segment(page_bytes, page_bytes, source)?
        } else {
            self.take(page_bytes, Arena::SLABS, source)?
        };
        // SAFETY: the run is this thread's. After an error it is never given back.
        unsafe { pages.hand_over(run.place(), page_bytes, dirty_bytes, account.tenant()) }?;
        let block = self.refill(class, |max, each| {
            if let Err(run) = slabs.open(run, class, self.classes.block_bytes(class), max, each) {
                pages.give_back(run);
            }
        });
        self.caches.accounts.count_metadata(account);
        // The block is the slab's first, so `dirty_bytes` holds for it too.
        let piece = Piece::Block { block: block.ok_or(AllocError::NO_METADATA)?, class };
        Ok(Taken { piece, dirty_bytes, page_bytes, missed })
    }

    /// Calls `claim(max, each)`, which passes up to `max` blocks to `each`. Returns the first block. For the
    /// root, the others refill the thread's bin.
    fn refill(
        &self,
        class: usize,
        claim: impl FnOnce(usize, &mut dyn FnMut(Block)),
    ) -> Option<Block> {
        let (mut claim, mut first) = (Some(claim), None);
        if self.request.account.is_root() {
            self.caches.with_own(|_, data| {
                let (bins, mut kept) = (data.cache.bins(), 0);
                let claim = claim.take().expect("it is taken once");
                claim(bins.refill_count(class) + 1, &mut |block| match first {
                    None => first = Some(block),
                    Some(_) => kept += usize::from(bins.push(class, block).is_ok()),
                });
                bins.reverse_newest(class, kept);
                if first.is_some() {
                    let size = room::block_size(self.caches, self.classes, class);
                    room::grow_bin(self.caches, data, class, size);
                }
            });
        }
        if let Some(claim) = claim {
            claim(1, &mut |block| first = Some(block));
        }
        first
    }
}

/// Runs.
impl<S: Storage> Attempt<'_, S> {
    fn cut_run(&self, data: &mut ThreadData) -> Option<LiveRun> {
        let Request { bytes, max_bytes, account, .. } = self.request;
        data.cache.take_where(bytes, max_bytes, account.tenant(), |segment| self.suits(segment))
    }

    /// Adds pages to the thread's cache, at its top if that can be, and lets the cache place the request.
    fn grow_cache(&self, source: Source) -> Result<Taken, Refusal> {
        let (pages, request) = (self.caches.pages, self.request);
        let plan =
            self.caches.with_own_cache(|cache| (cache.run_bytes(request.bytes), cache.top()));
        let (run_bytes, top) = plan.unwrap_or((pages.geometry().whole_pages(request.bytes), None));
        let run_bytes = run_bytes.min(request.max_bytes);
        if let Some((end, free_bytes)) = top
            && free_bytes < run_bytes
            && self.suits(end.segment())
        {
            match pages.take_at(end, run_bytes - free_bytes, request.scope(), source) {
                Ok(more) => match self.add_and_cut(more) {
                    Ok(taken) => return Ok(taken),
                    Err(Some(unused)) => pages.give_back(unused.memory),
                    Err(None) => {}
                },
                Err(refusal) if refusal.is_shortage() => {}
                Err(refusal) => return Err(refusal),
            }
        }
        // What would be a block of the root starts among the slabs, where a survivor splits no large free run.
        let is_small =
            !request.account.is_root() && request.bytes <= self.classes.max_block_bytes();
        let arena = if is_small { Arena::SLABS } else { self.caches.own_arena() };
        let grant = self.take(run_bytes, arena, source)?;
        if pages.is_in_a_growth_segment(&grant.memory) {
            // The cache would cut small runs from these pages, and each of those could keep the segment.
            return self.make_unowned(grant);
        }
        match self.add_and_cut(grant) {
            Ok(taken) => Ok(taken),
            Err(unused) => self.make_unowned(unused.ok_or(AllocError::NO_METADATA)?),
        }
    }

    /// Adds pages to the thread's cache, and cuts the request from it. The error has the pages, if the cache
    /// did not take them.
    fn add_and_cut(&self, grant: Grant) -> Result<Taken, Option<Grant>> {
        let Grant { memory: pages, dirty_bytes, missed } = grant;
        let (start, end, bytes) = (pages.place(), pages.end(), pages.bytes());
        let mut unused = Some(pages);
        let run = self.caches.with_own(|thread, data| {
            self.caches.collect(thread, &mut data.cache);
            // The free run that these pages were to extend may have been flushed meanwhile.
            let top = data.cache.top().filter(|&(top, _)| top == start);
            let is_enough =
                top.map_or(0, |(_, free_bytes)| free_bytes) + bytes >= self.request.bytes;
            // A new segment can have the number of one to avoid that has been released.
            if !is_enough || !self.suits(start.segment()) {
                return None;
            }
            unused = data.cache.add(unused.take()?).err();
            if unused.is_some() { None } else { self.cut_run(data) }
        });
        let Some(run) = run.flatten() else {
            return Err(unused.map(|memory| Grant { memory, dirty_bytes, missed }));
        };
        // What is known to be zero of the new pages holds for the run only if it ends among them.
        let ends_in_new_pages = start < run.end() && run.end() <= end;
        let dirty_end =
            if ends_in_new_pages { start.0.saturating_add(dirty_bytes) } else { u64::MAX };
        let dirty_bytes = dirty_end.saturating_sub(run.start().0);
        Ok(Taken::run(run, dirty_bytes, missed))
    }

    fn make_unowned(&self, grant: Grant) -> Result<Taken, Refusal> {
        let Grant { memory: pages, dirty_bytes, missed } = grant;
        match self.caches.unowned.take(self.request.account.pool()) {
            Ok(record) => {
                Ok(Taken::run(record.with_pages(pages, self.request.bytes), dirty_bytes, missed))
            }
            Err(error) => {
                self.caches.pages.give_back(pages);
                Err(error.into())
            }
        }
    }
}
