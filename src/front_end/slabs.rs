//! The slabs of a pool. A slab is a run of pages cut into the blocks of one size class.
//!
//! A slab's record outlives it, because a paused thread may still be reading the ring:
//!
//! - **open**: it has a run, and each index is in the ring or held as a [`Block`].
//! - **retired**: one thread took every index, and so the run. The record waits among the spares,
//!   for a slab of any class.
//!
//! Only a thread that holds every index changes a record, and the ring publishes the change. Each
//! class lists its slabs that may have free blocks. The list may also name full slabs, and records
//! that have moved on; a claim removes those when it meets them.

#![allow(unsafe_code)]

use std::{iter, ptr::NonNull, sync::atomic::Ordering::Relaxed};

use super::size_class::SizeClasses;
use crate::block_pool::{Claimed, Ring};
use crate::{
    base::{
        containers::{Array, IdSet, OnceBox, Table},
        error::AllocError,
        settings::SLAB_BLOCKS,
        sync::{AtomicPtr, AtomicU32, AtomicU64},
    },
    pages::{Address, Place, Run},
};

/// The `place` of a retired slab.
const NOWHERE: u64 = u64::MAX;
/// Rings have [`SLAB_BLOCKS`] slots, doubled up to this often where a page holds more blocks.
const RING_SIZES: usize = 24;

/// A block that is out of its slab's ring, owned by whoever holds this value.
#[must_use]
pub(crate) struct Block {
    address: Address,
    slab: NonNull<Slab>,
}

impl Block {
    #[inline(always)]
    pub(crate) fn into_raw(self) -> (Address, NonNull<Slab>) {
        (self.address, self.slab)
    }

    /// # Safety
    ///
    /// The two came from [`into_raw`](Self::into_raw), and only one block made of them is freed.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(address: Address, slab: NonNull<Slab>) -> Self {
        Self { address, slab }
    }

    /// Stores the block field by field. A wide load of fields that were just stored narrowly would
    /// stall for longer than a whole hit takes.
    ///
    /// # Safety
    ///
    /// `slot` may be written.
    #[inline(always)]
    pub(crate) unsafe fn write_to(self, slot: *mut Self) {
        // SAFETY: the caller's promise.
        unsafe {
            (&raw mut (*slot).address.0).write_volatile(self.address.0);
            (&raw mut (*slot).slab).write_volatile(self.slab);
        }
    }

    /// The counterpart of [`write_to`](Self::write_to).
    ///
    /// # Safety
    ///
    /// `slot` holds a block, which this moves out.
    #[inline(always)]
    pub(crate) unsafe fn read_from(slot: *const Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self { address: (*slot).address, slab: (&raw const (*slot).slab).read_volatile() }
        }
    }

    pub(crate) fn slab(&self) -> &Slab {
        // SAFETY: a block keeps its slab's pages taken, and so the pool and its records alive.
        unsafe { self.slab.as_ref() }
    }

    pub(crate) fn place(&self) -> Place {
        self.slab().place().plus(self.offset().into())
    }

    fn offset(&self) -> u32 {
        self.address.0.addr().wrapping_sub(self.slab().address.load(Relaxed).addr()) as u32
    }
}

pub(crate) struct Slab {
    /// The pool that the record belongs to.
    pub(crate) pool: Address,
    id: u32,
    ring: Ring,
    class: AtomicU32,
    blocks: AtomicU32,
    bytes: AtomicU32,
    place: AtomicU64,
    address: AtomicPtr<u8>,
}

impl Slab {
    fn class(&self) -> usize {
        self.class.load(Relaxed) as usize
    }

    fn place(&self) -> Place {
        Place(self.place.load(Relaxed))
    }

    /// The caller holds `index`, so the record stands still.
    fn block(&self, index: u32, block_bytes: u64) -> Block {
        let address = Address(self.address.load(Relaxed)).plus(u64::from(index) * block_bytes);
        Block { address, slab: self.into() }
    }
}

/// An open slab, as it stood while it was read.
pub(crate) struct SlabView {
    pub(crate) segment: u32,
    pub(crate) bytes: u64,
    pub(crate) block_bytes: u64,
    pub(crate) live_blocks: u64,
}

pub(crate) struct Slabs {
    pub(crate) sizes: SizeClasses,
    records: Table<Slab>,
    /// By class.
    listed: Array<OnceBox<IdSet>>,
    /// By the size of their ring.
    spares: Array<OnceBox<IdSet>>,
    ring_slots: AtomicU64,
}

impl Slabs {
    pub(crate) fn new(sizes: SizeClasses) -> Result<Self, AllocError> {
        Ok(Self {
            records: Table::new(),
            listed: Array::new(sizes.count(), |_| OnceBox::new())?,
            spares: Array::new(if cfg!(loom) { 2 } else { RING_SIZES }, |_| OnceBox::new())?,
            ring_slots: AtomicU64::new(0),
            sizes,
        })
    }

    /// Takes up to `max` blocks from one slab in a segment that `suits`, and returns how many.
    pub(crate) fn claim(
        &self,
        class: usize,
        max: usize,
        suits: impl Fn(u32) -> bool,
        mut each: impl FnMut(Block),
    ) -> usize {
        let Some(listed) = self.listed[class].get() else { return 0 };
        let block_bytes = self.sizes.block_bytes(class);
        for slab in listed.iter().map(|id| &self.records[id]) {
            let wanted = || slab.class() == class && suits(slab.place().segment());
            let take = |claimed: Claimed| each(slab.block(claimed.index(), block_bytes));
            let has_blocks = || slab.ring.available() > 0 && slab.class() == class;
            match slab.ring.claim_batch(max, wanted, take) {
                0 if has_blocks() => {}
                // A racing free inserts the slab too. If it does so first, the removal shows its block.
                0 if listed.remove(slab.id) && has_blocks() => _ = listed.insert(slab.id),
                0 => {}
                count => return count,
            }
        }
        0
    }

    /// Makes a slab of `run`, and takes between one and `max` of its blocks, the first one first. On
    /// failure the run comes back.
    pub(crate) fn open(
        &self,
        (pool, class): (Address, usize),
        run: Run,
        max: usize,
        mut each: impl FnMut(Block),
    ) -> Result<(), Run> {
        let block_bytes = self.sizes.block_bytes(class);
        let blocks = (run.bytes() / block_bytes) as u32;
        let Ok(slab) = self.record(pool, blocks) else { return Err(run) };
        let Ok(listed) = reserve(&self.listed[class], slab.id) else {
            self.keep_spare(slab);
            return Err(run);
        };
        slab.class.store(class as u32, Relaxed);
        slab.blocks.store(blocks, Relaxed);
        slab.bytes.store(run.bytes() as u32, Relaxed);
        slab.place.store(run.place().0, Relaxed);
        slab.address.store(run.address().0, Relaxed);
        let kept = blocks.min(max as u32);
        if kept < blocks {
            slab.ring.restock(kept..blocks);
            listed.insert(slab.id);
        }
        (0..kept).for_each(|index| each(slab.block(index, block_bytes)));
        Ok(())
    }

    /// Returns blocks to their slabs, and passes on the run of each slab that this empties.
    pub(crate) fn free(
        &self,
        blocks: impl IntoIterator<Item = Block>,
        mut retired: impl FnMut(Run),
    ) {
        let mut blocks = blocks.into_iter().peekable();
        while let Some(first) = blocks.next() {
            let record = first.slab;
            // SAFETY: records live as long as `self`.
            let slab = unsafe { record.as_ref() };
            let class = slab.class();
            let block_bytes = self.sizes.block_bytes(class) as u32;
            // A block that is a whole slab has no need of the ring.
            if slab.blocks.load(Relaxed) == 1 {
                retired(self.retire(slab));
                continue;
            }
            let siblings = iter::from_fn(|| blocks.next_if(|block| block.slab == record));
            for block in iter::once(first).chain(siblings) {
                // SAFETY: the block held this index, and ends here.
                slab.ring.free(unsafe { Claimed::from_held(block.offset() / block_bytes) });
            }
            if slab.ring.claim_all(|| slab.blocks.load(Relaxed)) {
                retired(self.retire(slab));
            } else {
                self.listed[class].get().expect("`open` made the list").insert(slab.id);
            }
        }
    }

    pub(crate) fn views(&self) -> impl Iterator<Item = SlabView> {
        self.records.iter().filter_map(|(_, slab)| {
            let place = Some(slab.place()).filter(|place| place.0 != NOWHERE)?;
            let blocks = u64::from(slab.blocks.load(Relaxed));
            Some(SlabView {
                segment: place.segment(),
                bytes: slab.bytes.load(Relaxed).into(),
                block_bytes: self.sizes.block_bytes(slab.class()),
                live_blocks: blocks.saturating_sub(slab.ring.available() as u64),
            })
        })
    }

    /// About the most slabs that have been open at once.
    pub(crate) fn peak_count(&self) -> u64 {
        self.ring_slots.load(Relaxed) / SLAB_BLOCKS
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        let sets = self.listed.iter().chain(&*self.spares).filter_map(OnceBox::get);
        sets.map(IdSet::metadata_bytes).sum::<u64>()
            + self.records.metadata_bytes()
            + self.ring_slots.load(Relaxed) * size_of::<u64>() as u64
    }

    /// A retired record or a new one, with room for `blocks`. The caller holds every index.
    fn record(&self, pool: Address, blocks: u32) -> Result<&Slab, AllocError> {
        let slots = blocks.max(SLAB_BLOCKS as u32).next_power_of_two();
        let spares = self.spares_with(slots as usize);
        if let Some(id) = spares.get().and_then(|spares| spares.take(|_| true)) {
            return Ok(&self.records[id]);
        }
        self.records.push(|id| {
            reserve(spares, id)?;
            let ring = Ring::new(slots)?;
            self.ring_slots.fetch_add(slots.into(), Relaxed);
            let [class, blocks, bytes] = [0; 3].map(AtomicU32::new);
            let (place, address) = (AtomicU64::new(NOWHERE), AtomicPtr::new(Address::NONE.0));
            Ok(Slab { pool, id, ring, class, blocks, bytes, place, address })
        })
    }

    /// The caller holds every index.
    fn retire(&self, slab: &Slab) -> Run {
        let (address, bytes) = (Address(slab.address.load(Relaxed)), slab.bytes.load(Relaxed));
        // SAFETY: the slab held these pages, and ends here.
        let run = unsafe { Run::from_held(slab.place(), address, bytes.into()) };
        slab.place.store(NOWHERE, Relaxed);
        self.keep_spare(slab);
        run
    }

    fn keep_spare(&self, slab: &Slab) {
        self.spares_with(slab.ring.slots()).get().expect("`record` made the set").insert(slab.id);
    }

    fn spares_with(&self, slots: usize) -> &OnceBox<IdSet> {
        &self.spares[(slots / SLAB_BLOCKS as usize).ilog2() as usize]
    }
}

/// The set, made if need be, with room for `id`.
fn reserve(set: &OnceBox<IdSet>, id: u32) -> Result<&IdSet, AllocError> {
    let set = set.get_or_fill(|| Ok(IdSet::new()))?;
    set.reserve(id).map(|()| set)
}
