//! A block or a run, while a user has it.

#![allow(unsafe_code)]

use std::{marker::PhantomData, mem::ManuallyDrop, ptr::NonNull};

use super::state::Engine;
use crate::{
    heap::{Lent, NodeRef},
    pages::{Address, Place},
    shard::{NearSlot, Tally},
    slab::{Block, CLASSES},
    storage::Storage,
};

/// A lease without its slot or its destructor.
pub(super) struct Parts {
    pub(super) record: NonNull<()>,
    pub(super) address: Address,
    pub(super) requested_bytes: u32,
    pub(super) class: u8,
}

impl Parts {
    /// In place of a size class.
    pub(super) const RUN: u8 = u8::MAX;
    pub(super) const EMPTY: u8 = u8::MAX - 1;
}

/// What a lease is made of.
pub(super) enum Piece {
    Block { block: Block, class: usize },
    Run(Lent),
}

/// A block or a run, lent out until this value drops. Three words, so that it moves in registers.
pub(crate) struct Lease<S: Storage> {
    /// The block's slab, or the run's node.
    record: NonNull<()>,
    address: Address,
    /// For a block. A run's node has its own.
    requested_bytes: u32,
    /// The record knows these two as well, but a free that had to wait for it to load could not
    /// overlap with the next allocation.
    class: u8,
    slot: NearSlot,
    engine: PhantomData<NonNull<Engine<S>>>,
}

// SAFETY: a lease owns its piece, and an engine takes pieces back on any thread.
unsafe impl<S: Storage> Send for Lease<S> {}
// SAFETY: a shared lease only reads what stands still while it is lent, and the engine.
unsafe impl<S: Storage> Sync for Lease<S> {}

impl<S: Storage> Lease<S> {
    pub(crate) const fn empty(address: Address) -> Self {
        Self::new((address, NonNull::dangling()), 0, Parts::EMPTY, NearSlot::NONE)
    }

    #[inline(always)]
    pub(super) fn of_block(
        block: Block,
        class: usize,
        requested_bytes: u64,
        slot: NearSlot,
    ) -> Self {
        let (address, slab) = block.into_raw();
        Self::new((address, slab.cast()), requested_bytes as u32, class as u8, slot)
    }

    #[inline(always)]
    pub(super) fn of_run(run: Lent, slot: NearSlot) -> Self {
        Self::new((run.buffer_address(), run.into_raw().as_ptr().cast()), 0, Parts::RUN, slot)
    }

    #[inline(always)]
    const fn new(
        (address, record): (Address, NonNull<()>),
        requested_bytes: u32,
        class: u8,
        slot: NearSlot,
    ) -> Self {
        Self { address, record, requested_bytes, class, slot, engine: PhantomData }
    }

    /// The same lease, moved field by field, so that a hit need not pass through a slow call's
    /// result in memory.
    #[inline(always)]
    pub(crate) fn rebuilt(self) -> Self {
        let this = ManuallyDrop::new(self);
        Self::new((this.address, this.record), this.requested_bytes, this.class, this.slot)
    }

    #[inline(always)]
    pub(super) fn parts(&self) -> Parts {
        let Self { record, address, requested_bytes, class, .. } = *self;
        Parts { record, address, requested_bytes, class }
    }

    /// # Safety
    ///
    /// The parts are those of a lease that is forgotten.
    #[inline(always)]
    pub(super) unsafe fn from_parts(parts: Parts) -> ManuallyDrop<Self> {
        let Parts { record, address, requested_bytes, class } = parts;
        ManuallyDrop::new(Self::new((address, record), requested_bytes, class, NearSlot::NONE))
    }

    /// # Safety
    ///
    /// Only one piece made of this lease is freed, and the lease is then forgotten.
    #[inline(always)]
    pub(super) unsafe fn piece(&self) -> Option<Piece> {
        // SAFETY: `class` says what the fields were made of.
        unsafe {
            match usize::from(self.class) {
                class @ ..CLASSES => Some(Piece::Block {
                    block: Block::from_raw(self.address, self.record.cast()),
                    class,
                }),
                _ if self.class == Parts::EMPTY => None,
                _ => Some(Piece::Run(Lent::from_raw(NodeRef::from_ptr(self.record.cast())))),
            }
        }
    }

    #[inline(always)]
    fn inspect<R>(&self, look: impl FnOnce(&Piece) -> R) -> Option<R> {
        // SAFETY: it is only looked at.
        unsafe { self.piece() }.as_ref().map(look)
    }

    /// The run's record, which stands for the lease until [`from_record`](Self::from_record).
    #[inline(always)]
    pub(crate) fn into_record(self) -> NonNull<()> {
        ManuallyDrop::new(self).record()
    }

    #[inline(always)]
    pub(crate) fn record(&self) -> NonNull<()> {
        self.record
    }

    /// Whether it is a run that belongs to no heap.
    pub(crate) fn is_loose(&self) -> bool {
        self.inspect(|piece| matches!(piece, Piece::Run(run) if run.is_loose())).unwrap_or(false)
    }

    /// # Safety
    ///
    /// `record` came from a lease of a run of the pool that has `slot`. Only one lease made of it drops.
    #[inline(always)]
    pub(crate) unsafe fn from_record(record: NonNull<()>, slot: NearSlot) -> Self {
        // SAFETY: the caller's promise.
        Self::of_run(unsafe { Lent::from_raw(NodeRef::from_ptr(record.cast())) }, slot)
    }

    /// Moves a run's buffer, whose contents do not matter yet, to the start of its first page.
    pub(crate) fn unstagger(&mut self) {
        // SAFETY: it is not freed.
        if let Some(Piece::Run(mut run)) = unsafe { self.piece() } {
            run.unstagger();
            self.address = run.buffer_address();
        }
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> NearSlot {
        self.slot
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> *mut u8 {
        self.address.0
    }

    #[inline(always)]
    pub(crate) fn requested_bytes(&self) -> u64 {
        self.inspect(|piece| match piece {
            Piece::Block { .. } => self.requested_bytes.into(),
            Piece::Run(run) => run.requested_bytes(),
        })
        .unwrap_or(0)
    }

    /// The bytes from the address on that are the lease's.
    #[inline]
    pub(crate) fn capacity(&self) -> u64 {
        self.inspect(|piece| match piece {
            &Piece::Block { class, .. } => {
                self.engine().map_or(0, |engine| engine.slabs.sizes.block_bytes(class))
            }
            Piece::Run(run) => run.capacity(),
        })
        .unwrap_or(0)
    }

    /// Counts the lease as lent or, with `false`, as returned.
    pub(super) fn count(&self, tally: Tally<'_>, is_lent: bool) {
        let bytes = self.requested_bytes();
        self.inspect(|piece| match (piece, is_lent) {
            (&Piece::Block { class, .. }, true) => tally.lent_block(class, bytes),
            (&Piece::Block { class, .. }, false) => tally.returned_block(class, bytes),
            (Piece::Run(run), true) => tally.lent_run(run.bytes(), bytes),
            (Piece::Run(run), false) => tally.returned_run(run.bytes(), bytes),
        });
    }

    #[inline]
    pub(crate) fn engine(&self) -> Option<&Engine<S>> {
        let pool = self.inspect(|piece| match piece {
            Piece::Block { block, .. } => block.slab().pool,
            Piece::Run(run) => run.home.pool,
        })?;
        // SAFETY: the lease's pages keep the engine alive.
        Some(unsafe { Engine::at(pool) })
    }

    #[inline]
    pub(crate) fn place(&self) -> Option<Place> {
        self.inspect(|piece| match piece {
            Piece::Block { block, .. } => block.place(),
            Piece::Run(run) => run.buffer_place(),
        })
    }

    pub(crate) fn segment(&self) -> Option<&S::Segment> {
        // SAFETY: the lease's pages stay taken while it is borrowed.
        Some(unsafe { self.engine()?.pages.segment(self.place()?) })
    }
}
