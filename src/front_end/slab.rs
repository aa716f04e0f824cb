//! One slab: a run of pages that is cut into the blocks of one size class, with a ring of the free ones.
//!
//! A slab's record outlives it, because a paused thread may still be reading the ring. The record is in
//! one of two states:
//!
//! - **open**: it has a run, and each index is either in the ring or held as a [`Block`].
//! - **retired**: one thread took every index, and so the run. The record can be opened again, for any class.
//!
//! Only a thread that holds every index changes a record, and the ring publishes the change.

#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::atomic::Ordering::Relaxed};

use crate::{
    base::{
        error::AllocError,
        sync::{AtomicPtr, AtomicU32, AtomicU64},
    },
    block_pool::{Claimed, Ring},
    pages::{Address, Place, Run},
};

/// The `place` of a retired slab.
const NOWHERE: u64 = u64::MAX;

/// A block that is out of its slab's ring, owned by whoever holds this value.
#[must_use]
pub(crate) struct Block {
    address: Address,
    slab: NonNull<Slab>,
}

impl Block {
    #[inline(always)]
    pub(crate) fn into_raw(self) -> (Address, NonNull<()>) {
        (self.address, self.slab.cast())
    }

    /// # Safety
    ///
    /// The two came from [`into_raw`](Self::into_raw), and only one block made of them is freed.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(address: Address, slab: NonNull<()>) -> Self {
        Self { address, slab: slab.cast() }
    }

    /// Stores the block field by field. A wide load of fields that were just stored one by one would
    /// stall the processor for longer than a whole hit takes.
    ///
    /// # Safety
    ///
    /// `slot` may be written.
    #[inline(always)]
    pub(super) unsafe fn write_to(self, slot: *mut Self) {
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
    pub(super) unsafe fn read_from(slot: *const Self) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            Self { address: (*slot).address, slab: (&raw const (*slot).slab).read_volatile() }
        }
    }

    /// The account that pays for the block's slab.
    #[inline(always)]
    pub(crate) fn account(&self) -> Address {
        self.slab().account
    }

    /// The size of the block's class.
    #[inline]
    pub(crate) fn bytes(&self) -> u64 {
        self.slab().block_bytes.load(Relaxed).into()
    }

    pub(crate) fn place(&self) -> Place {
        Place(self.slab().place.load(Relaxed)).plus(self.offset().into())
    }

    /// The distance from the start of the slab, in bytes.
    #[inline]
    pub(crate) fn offset(&self) -> u32 {
        self.address.0.addr().wrapping_sub(self.slab().address.load(Relaxed).addr()) as u32
    }

    #[inline(always)]
    pub(super) fn slab(&self) -> &Slab {
        // SAFETY: a block keeps its slab open, and an open slab keeps its account and so its record alive.
        unsafe { self.slab.as_ref() }
    }
}

pub(super) struct Slab {
    account: Address,
    /// The record's number among those of its account.
    id: u32,
    ring: Ring,
    class: AtomicU32,
    block_bytes: AtomicU32,
    blocks: AtomicU32,
    bytes: AtomicU32,
    place: AtomicU64,
    address: AtomicPtr<u8>,
}

/// An open slab, as it stood while it was read.
pub(crate) struct SlabView {
    pub(crate) segment: u32,
    pub(crate) bytes: u64,
    pub(crate) block_bytes: u64,
    pub(crate) live_blocks: u64,
}

impl Slab {
    /// A retired record with room for `slots` blocks. The caller holds every index.
    pub(super) fn new(account: Address, id: u32, slots: u32) -> Result<Self, AllocError> {
        Ok(Self {
            account,
            id,
            ring: Ring::new(slots)?,
            class: AtomicU32::new(0),
            block_bytes: AtomicU32::new(0),
            blocks: AtomicU32::new(0),
            bytes: AtomicU32::new(0),
            place: AtomicU64::new(NOWHERE),
            address: AtomicPtr::new(Address::NONE.0),
        })
    }

    #[inline]
    pub(super) fn id(&self) -> u32 {
        self.id
    }

    pub(super) fn slots(&self) -> usize {
        self.ring.slots()
    }

    /// Exact for a caller that holds one of the slab's blocks.
    pub(super) fn blocks(&self) -> u32 {
        self.blocks.load(Relaxed)
    }

    /// Exact for a caller that holds one of the slab's blocks.
    pub(super) fn class(&self) -> usize {
        self.class.load(Relaxed) as usize
    }

    pub(super) fn has_free_blocks(&self, class: usize) -> bool {
        self.ring.available() > 0 && self.class() == class
    }

    /// Cuts `run` into blocks. Passes up to `max` of them to `each`, the first one first, and puts the
    /// rest in the ring. Says whether there was any rest.
    ///
    /// # Safety
    ///
    /// The record is retired, and the caller holds every index.
    pub(super) unsafe fn open(
        &self,
        run: Run,
        class: usize,
        block_bytes: u32,
        max: usize,
        mut each: impl FnMut(Block),
    ) -> bool {
        let blocks = run.bytes() as u32 / block_bytes;
        self.class.store(class as u32, Relaxed);
        self.block_bytes.store(block_bytes, Relaxed);
        self.blocks.store(blocks, Relaxed);
        self.bytes.store(run.bytes() as u32, Relaxed);
        self.place.store(run.place().0, Relaxed);
        self.address.store(run.address().0, Relaxed);
        let kept = blocks.min(max as u32);
        if kept < blocks {
            self.ring.restock(kept..blocks);
        }
        for index in 0..kept {
            // SAFETY: these indices have stayed out of the ring.
            each(unsafe { self.block_at(index * block_bytes) });
        }
        kept < blocks
    }

    /// Takes up to `max` free blocks, if the slab is of `class` and its segment `suits`. Returns how many.
    pub(super) fn claim(
        &self,
        class: usize,
        max: usize,
        suits: impl Fn(u32) -> bool,
        mut each: impl FnMut(Block),
    ) -> usize {
        let wanted = || self.class() == class && suits(Place(self.place.load(Relaxed)).segment());
        self.ring.claim_batch(max, wanted, |claimed| {
            // SAFETY: the ring has just given out this index.
            each(unsafe { self.block_at(claimed.index() * self.block_bytes.load(Relaxed)) });
        })
    }

    /// # Safety
    ///
    /// The caller holds the block at `offset` in another form, and gives that up.
    #[inline]
    pub(super) unsafe fn block_at(&self, offset: u32) -> Block {
        Block {
            address: Address(self.address.load(Relaxed)).plus(offset.into()),
            slab: self.into(),
        }
    }

    /// Puts one of this slab's blocks back in the ring.
    pub(super) fn free(&self, block: Block) {
        debug_assert!(std::ptr::eq(block.slab(), self));
        let index = block.offset() / self.block_bytes.load(Relaxed);
        // SAFETY: the block held this index, and ends here.
        self.ring.free(unsafe { Claimed::from_held(index) });
    }

    /// Retires the slab if every block is free. Of threads that race to, one gets the run.
    pub(super) fn retire_if_empty(&self) -> Option<Run> {
        if !self.ring.claim_all(|| self.blocks.load(Relaxed)) {
            return None;
        }
        // SAFETY: every index was just claimed.
        Some(unsafe { self.retire() })
    }

    /// Retires the slab if `block`, which is one of its own, is the only one in use.
    pub(super) fn retire_with(&self, block: Block) -> Result<Run, Block> {
        debug_assert!(std::ptr::eq(block.slab(), self));
        let others = self.blocks.load(Relaxed) - 1;
        if others > 0 && !self.ring.claim_all(|| others) {
            return Err(block);
        }
        // SAFETY: the block ends here, and every other index was just claimed.
        Ok(unsafe { self.retire() })
    }

    /// # Safety
    ///
    /// The slab is open, and the caller holds every index.
    unsafe fn retire(&self) -> Run {
        let place = Place(self.place.load(Relaxed));
        let (address, bytes) = (Address(self.address.load(Relaxed)), self.bytes.load(Relaxed));
        self.place.store(NOWHERE, Relaxed);
        // SAFETY: the slab held these pages, and ends here.
        unsafe { Run::from_held(place, address, bytes.into()) }
    }

    pub(super) fn view(&self) -> Option<SlabView> {
        let place = self.place.load(Relaxed);
        if place == NOWHERE {
            return None;
        }
        let blocks = u64::from(self.blocks.load(Relaxed));
        Some(SlabView {
            segment: Place(place).segment(),
            bytes: self.bytes.load(Relaxed).into(),
            block_bytes: self.block_bytes.load(Relaxed).into(),
            live_blocks: blocks.saturating_sub(self.ring.available() as u64),
        })
    }
}
