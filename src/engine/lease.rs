//! An allocation, and the two paths that matter most: a hit in the cache, and a free into it.

use std::{mem::ManuallyDrop, ptr::NonNull};

use super::{Engine, Pins, Placement};
use crate::{
    classes::{Block, BlockId, SMALL_BYTES},
    error::AllocError,
    pages::{Address, Place, Run, stagger},
    shards::{Bytes, Visit, Writers},
    storage::Storage,
};

/// What a lease is made of.
pub(super) enum Piece {
    Block(Block),
    Run(Run),
}

/// A block or a run, lent out until this value drops. All words, so that it moves in registers.
pub(crate) struct Lease<S: Storage> {
    /// `None` for the empty lease.
    engine: Option<NonNull<Engine<S>>>,
    address: Address,
    /// A [`BlockId`], or the [`Place`] of the first byte lent from a run.
    key: u64,
    /// A block's class, or the bytes lent from a run. The id has the class too, but a free that had
    /// to wait for the id to load could not overlap with the next allocation.
    extent: u64,
    requested: u64,
}

// SAFETY: a lease owns its piece, and an engine takes pieces back on any thread.
unsafe impl<S: Storage> Send for Lease<S> {}
// SAFETY: a shared lease only reads its own fields and the engine, which is shared anyway.
unsafe impl<S: Storage> Sync for Lease<S> {}

impl<S: Storage> Lease<S> {
    pub(crate) const fn empty(address: Address) -> Self {
        Self { engine: None, address, key: 0, extent: 0, requested: 0 }
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> *mut u8 {
        self.address.0
    }

    #[inline]
    pub(crate) fn capacity(&self) -> u64 {
        match self.engine() {
            Some(engine) if self.is_block() => engine.slabs.sizes.block_bytes(self.extent as usize),
            _ => self.extent,
        }
    }

    /// The capacity, and what a staggered start skipped.
    pub(super) fn lent_bytes(&self) -> u64 {
        match self.engine() {
            Some(engine) if !self.is_block() => self.run(engine).bytes,
            _ => self.capacity(),
        }
    }

    pub(crate) fn requested(&self) -> u64 {
        self.requested
    }

    #[inline]
    pub(crate) fn engine(&self) -> Option<&Engine<S>> {
        // SAFETY: the lease's pins keep the engine alive.
        self.engine.map(|engine| unsafe { engine.as_ref() })
    }

    pub(crate) fn place(&self) -> Option<Place> {
        let engine = self.engine()?;
        Some(if self.is_block() { engine.slabs.place(BlockId(self.key)) } else { Place(self.key) })
    }

    pub(crate) fn segment(&self) -> Option<&S::Segment> {
        // SAFETY: the lease's pages stay taken while it is borrowed.
        Some(unsafe { self.engine()?.pages.segment(self.place()?) })
    }

    #[inline(always)]
    fn is_block(&self) -> bool {
        self.key & BlockId::TAG != 0
    }

    #[inline(always)]
    fn block(&self) -> Block {
        Block { address: self.address, id: BlockId(self.key) }
    }

    #[inline(always)]
    fn run(&self, engine: &Engine<S>) -> Run {
        let skip = self.key & (engine.pages.geometry.page_bytes - 1);
        Run {
            place: Place(self.key - skip),
            address: self.address.minus(skip),
            bytes: self.extent + skip,
        }
    }

    /// Frees the piece into the thread's cache by way of `keep`, which returns its size, or else slowly.
    #[inline(always)]
    fn free(&self, keep: impl FnOnce(&mut Visit<'_>, &Engine<S>) -> Option<u64>) {
        let Some(engine) = self.engine() else { return };
        let Some((local, mut visit)) = engine.shards.glance() else {
            return self.out_of_line(Self::free_slowly);
        };
        let kept = keep(&mut visit, engine);
        // In this frame, since a reference that a call was given must stay valid until it returns.
        drop(visit);
        let Some(lent) = kept else { return self.out_of_line(Self::free_slowly) };
        // From here on the engine may be gone.
        local.shard().tally.returned(Bytes { live: self.requested, lent }, Writers::One);
        if let Some(farewell) = local.farewell() {
            farewell.say();
        }
    }

    /// Calls `path` on a copy that is passed in registers. A call that took the lease's own address
    /// would keep every buffer in memory, on the quick paths too.
    #[inline(always)]
    fn out_of_line(&self, path: impl FnOnce(&Self)) {
        #[inline(never)]
        fn call<S: Storage>(
            (engine, address): (Option<NonNull<Engine<S>>>, Address),
            (key, extent): (u64, u64),
            requested: u64,
            path: impl FnOnce(&Lease<S>),
        ) {
            path(&ManuallyDrop::new(Lease { engine, address, key, extent, requested }));
        }
        call((self.engine, self.address), (self.key, self.extent), self.requested, path);
    }

    #[inline(always)]
    fn free_run(&self) {
        self.free(
            #[inline(always)]
            |visit, engine| {
                let run = self.run(engine);
                let bytes = run.bytes;
                visit.put_run(run).ok().map(|()| bytes)
            },
        );
    }

    #[cold]
    fn free_slowly(&self) {
        let Some(engine) = self.engine() else { return };
        // Once the piece is in the cache its pins no longer keep the engine alive for this thread.
        engine.pin(1);
        let mut pins = Pins { engine: engine.this, count: 1 };
        let piece =
            if self.is_block() { Piece::Block(self.block()) } else { Piece::Run(self.run(engine)) };
        let local = engine.local();
        let (tally, writers) = engine.shards.tally(local);
        tally.returned(Bytes { live: self.requested, lent: self.lent_bytes() }, writers);
        pins.count += engine.with_cache(local, |cache| engine.put(cache, piece));
        if let Some(farewell) = local.and_then(|local| local.farewell()) {
            farewell.say();
        }
        if pins.count > 1 {
            engine.release_excess();
        }
    }
}

impl<S: Storage> Drop for Lease<S> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.is_block() {
            true => self.free(|visit, _| visit.push(self.extent as usize, self.block()).ok()),
            false => self.out_of_line(Self::free_run),
        }
    }
}

impl<S: Storage> Engine<S> {
    /// Lends `bytes`, which is not zero, and says from which offset on they are known to be zero.
    #[inline(always)]
    pub(crate) fn allocate(&self, bytes: u64) -> Result<(Lease<S>, u64), AllocError> {
        let hit = if bytes <= SMALL_BYTES { self.hit_block(bytes) } else { self.hit_run(bytes) };
        match hit {
            Some(lease) => Ok((lease, bytes)),
            None => {
                // Taken apart and rebuilt, so that the hit path need not share this call's result slot:
                // a wide load of that slot after narrow stores stalls for longer than the whole hit.
                let (lease, dirty_bytes) = self.acquire(bytes, Placement::Apart(&[]))?;
                let Lease { engine, address, key, extent, requested } = *ManuallyDrop::new(lease);
                Ok((Lease { engine, address, key, extent, requested }, dirty_bytes))
            }
        }
    }

    #[inline(always)]
    fn hit_block(&self, bytes: u64) -> Option<Lease<S>> {
        let class = self.slabs.sizes.small_class(bytes);
        let (local, mut visit) = self.shards.glance()?;
        let (block, lent) = visit.pop(class)?;
        local.shard().tally.allocated(Bytes { live: bytes, lent }, Writers::One);
        Some(self.lend_block(block, class, bytes))
    }

    #[inline(always)]
    fn hit_run(&self, bytes: u64) -> Option<Lease<S>> {
        if bytes <= self.slabs.sizes.max_block_bytes
            || bytes > self.pages.geometry.max_segment_bytes
        {
            return None;
        }
        let lent = self.pages.geometry.whole_pages(bytes);
        let (local, mut visit) = self.shards.glance()?;
        let run = visit.take_run(lent)?;
        local.shard().tally.allocated(Bytes { live: bytes, lent }, Writers::One);
        Some(self.lend_run(run, bytes, true))
    }

    #[inline(always)]
    pub(super) fn lend_block(&self, block: Block, class: usize, requested: u64) -> Lease<S> {
        Lease {
            engine: Some(self.this),
            address: block.address,
            key: block.id.0,
            extent: class as u64,
            requested,
        }
    }

    #[inline(always)]
    pub(super) fn lend_run(&self, run: Run, requested: u64, staggered: bool) -> Lease<S> {
        let slack = if staggered { run.bytes - requested } else { 0 };
        let skip = stagger(run.place, slack, self.slabs.sizes.unit_shift);
        Lease {
            engine: Some(self.this),
            address: run.address.plus(skip),
            key: run.place.plus(skip).0,
            extent: run.bytes - skip,
            requested,
        }
    }
}
