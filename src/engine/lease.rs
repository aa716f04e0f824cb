//! An allocation, and the two paths that matter most: a hit in the cache, and a free into it.

use std::ptr::NonNull;

use super::{Engine, Pins, Placement};
use crate::{
    classes::{Block, BlockId},
    error::AllocError,
    pages::{Address, Place, Run, stagger},
    shards::{Cache, Writers},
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
    capacity: u64,
    requested: u64,
}

// SAFETY: a lease owns its piece, and an engine takes pieces back on any thread.
unsafe impl<S: Storage> Send for Lease<S> {}
// SAFETY: a shared lease only reads its own fields and the engine, which is shared anyway.
unsafe impl<S: Storage> Sync for Lease<S> {}

impl<S: Storage> Lease<S> {
    pub(crate) const fn empty(address: Address) -> Self {
        Self { engine: None, address, key: 0, capacity: 0, requested: 0 }
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> *mut u8 {
        self.address.0
    }

    #[inline(always)]
    pub(crate) fn capacity(&self) -> u64 {
        self.capacity
    }

    pub(crate) fn requested(&self) -> u64 {
        self.requested
    }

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
}

impl<S: Storage> Drop for Lease<S> {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(engine) = self.engine else { return };
        // SAFETY: the lease owns the piece, and is not used again.
        unsafe {
            if self.is_block() {
                let block = Block { address: self.address, id: BlockId(self.key) };
                Engine::free(engine, block, self.requested, Cache::push, Piece::Block);
            } else {
                Engine::free_run(
                    engine,
                    self.address,
                    Place(self.key),
                    self.capacity,
                    self.requested,
                );
            }
        }
    }
}

impl<S: Storage> Engine<S> {
    /// Lends `bytes`, which is not zero, and says from which offset on they are known to be zero.
    #[inline(always)]
    pub(crate) fn allocate(&self, bytes: u64) -> Result<(Lease<S>, u64), AllocError> {
        let hit = if bytes <= self.slabs.sizes.max_block_bytes {
            let class = self.slabs.sizes.class_of(bytes);
            self.hit(bytes, |cache| cache.pop(class))
                .map(|(block, capacity)| self.lend_block(block, capacity, bytes))
        } else {
            self.hit_run(bytes).map(|run| self.lend_run(run, bytes, true))
        };
        match hit {
            Some(lease) => Ok((lease, bytes)),
            None => self.acquire(bytes, Placement::Apart(&[])),
        }
    }

    #[inline(always)]
    fn hit<T>(&self, bytes: u64, take: impl FnOnce(&mut Cache) -> Option<T>) -> Option<T> {
        let local = self.shards.recent()?;
        let piece = local.enter()?.with(take)?;
        local.shard().tally.allocated(bytes, Writers::One);
        Some(piece)
    }

    #[inline]
    fn hit_run(&self, bytes: u64) -> Option<Run> {
        let geometry = &self.pages.geometry;
        if bytes > geometry.max_segment_bytes {
            return None;
        }
        self.hit(bytes, |cache| cache.runs.take(geometry.whole_pages(bytes), |_| true))
    }

    #[inline(always)]
    pub(super) fn lend_block(&self, block: Block, capacity: u64, requested: u64) -> Lease<S> {
        Lease {
            engine: Some(self.this),
            address: block.address,
            key: block.id.0,
            capacity,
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
            capacity: run.bytes - skip,
            requested,
        }
    }

    /// # Safety
    ///
    /// The arguments are those of a lease of a run, which the caller gives up.
    #[inline]
    unsafe fn free_run(
        this: NonNull<Self>,
        address: Address,
        place: Place,
        capacity: u64,
        requested: u64,
    ) {
        // SAFETY: the run's pins keep the engine alive.
        let skip = place.0 & (unsafe { this.as_ref() }.pages.geometry.page_bytes - 1);
        let run = Run {
            place: Place(place.0 - skip),
            address: address.minus(skip),
            bytes: capacity + skip,
        };
        // SAFETY: the caller's promise.
        unsafe { Self::free(this, run, requested, |cache, run| cache.runs.put(run), Piece::Run) };
    }

    /// Takes a pointer, since the engine may be freed as soon as the piece is in the cache.
    ///
    /// # Safety
    ///
    /// `piece` was lent by this engine.
    #[inline(always)]
    unsafe fn free<T>(
        this: NonNull<Self>,
        mut piece: T,
        requested: u64,
        keep: impl FnOnce(&mut Cache, T) -> Result<(), T>,
        wrap: impl FnOnce(T) -> Piece,
    ) {
        // SAFETY: the piece's pins keep the engine alive.
        if let Some(local) = unsafe { this.as_ref() }.shards.recent()
            && let Some(mut visit) = local.enter()
        {
            match visit.with(|cache| keep(cache, piece)) {
                Err(refused) => piece = refused,
                Ok(()) => {
                    local.shard().tally.returned(requested, Writers::One);
                    drop(visit);
                    if let Some(farewell) = local.farewell() {
                        farewell.say();
                    }
                    return;
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe { Self::free_slowly(this, wrap(piece), requested) }
    }

    /// # Safety
    ///
    /// As for `free`.
    #[cold]
    #[inline(never)]
    unsafe fn free_slowly(this: NonNull<Self>, piece: Piece, requested: u64) {
        // SAFETY: the piece's pins keep the engine alive, and then `pins` does.
        let engine = unsafe { this.as_ref() };
        let local = engine.local();
        let (tally, writers) = engine.shards.tally(local);
        tally.returned(requested, writers);
        let pins = Pins {
            engine: this,
            count: engine.with_cache(local, |cache| engine.put(cache, piece)),
        };
        if let Some(farewell) = local.and_then(|local| local.farewell()) {
            farewell.say();
        }
        if pins.count > 0 {
            engine.release_excess();
        }
    }
}
