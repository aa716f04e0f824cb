//! A block or a run, while a user has it.

#![allow(unsafe_code)]

use std::{marker::PhantomData, mem::ManuallyDrop, ptr::NonNull};

use super::state::Engine;
use crate::{
    account::{AccountId, Debit},
    front_end::{Block, CLASSES, Lent, NodeRef},
    pages::{Address, Place},
    storage::Storage,
    threads::{NearSlot, Tally},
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
    /// Empty, but it keeps alive the pool and the account that it can grow in.
    pub(super) const ANCHOR: u8 = u8::MAX - 2;
    /// A run that is charged to a child or a quota.
    pub(super) const CHARGED_RUN: u8 = u8::MAX - 3;
    /// Added to the class of a block that is.
    pub(super) const CHARGED: u8 = 64;

    /// A charged block's account and size in one field, so that other leases are no larger for them.
    #[inline(always)]
    fn pack(account: AccountId, requested_bytes: u64) -> u32 {
        (account.0 << 16) | (requested_bytes as u32 - 1)
    }

    #[inline(always)]
    pub(super) fn unpack(field: u32) -> (AccountId, u64) {
        (AccountId(field >> 16), u64::from(field as u16) + 1)
    }
}

/// What a lease is made of.
pub(super) enum Piece {
    Block { block: Block, class: usize },
    Run(Lent),
}

/// A block or a run, lent out until this value drops. Three words, so that it moves in registers.
pub(crate) struct Lease<S: Storage> {
    /// The block's slab, the run's node, or the anchor's engine.
    record: NonNull<()>,
    address: Address,
    /// For a block. A charged one has its account here too, an anchor has only that, and a run has the
    /// alignment that was asked for, if any.
    requested_bytes: u32,
    /// The record knows these two as well, but a free that had to wait for it to load could not
    /// overlap with the next allocation.
    class: u8,
    slot: NearSlot,
    engine: PhantomData<NonNull<Engine<S>>>,
}

/// A lease as a call returns it. The caller loads whole words from memory, and would stall for longer than
/// a hit takes if they had been stored in parts. It also keeps a hit from passing through that memory.
#[must_use]
pub(crate) struct Packed<S: Storage> {
    record: NonNull<()>,
    address: Address,
    rest: u64,
    engine: PhantomData<NonNull<Engine<S>>>,
}

impl<S: Storage> Packed<S> {
    #[inline(always)]
    pub(crate) fn unpacked(self) -> Lease<S> {
        let Self { record, address, rest, .. } = self;
        Lease::new((address, record), rest as u32, (rest >> 32) as u8, NearSlot((rest >> 40) as u8))
    }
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

    #[inline(always)]
    pub(crate) fn packed(self) -> Packed<S> {
        let Self { record, address, requested_bytes, class, slot, engine } =
            *ManuallyDrop::new(self);
        let rest = u64::from(requested_bytes) | u64::from(class) << 32 | u64::from(slot.0) << 40;
        Packed { record, address, rest, engine }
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
        let (Parts { record, address, requested_bytes, class }, slot) = (parts, NearSlot::NONE);
        ManuallyDrop::new(Self {
            record,
            address,
            requested_bytes,
            class,
            slot,
            engine: PhantomData,
        })
    }

    /// # Safety
    ///
    /// Only one piece made of this lease is freed, and the lease is then forgotten.
    #[inline(always)]
    pub(super) unsafe fn piece(&self) -> Option<Piece> {
        // SAFETY: `class` says what the fields were made of.
        unsafe {
            match self.class {
                Parts::EMPTY | Parts::ANCHOR => None,
                Parts::RUN | Parts::CHARGED_RUN => {
                    Some(Piece::Run(Lent::from_raw(NodeRef::from_ptr(self.record.cast()))))
                }
                class => Some(Piece::Block {
                    block: Block::from_raw(self.address, self.record.cast()),
                    class: usize::from(class % Parts::CHARGED),
                }),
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

    pub(super) fn is_run(&self) -> bool {
        matches!(self.class, Parts::RUN | Parts::CHARGED_RUN)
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

    /// Makes a new run's buffer one of `bytes` at a multiple of `alignment`, which it keeps if it moves.
    pub(super) fn align(&mut self, alignment: u64, bytes: u64) {
        // SAFETY: it is not freed.
        if let Some(Piece::Run(mut run)) = unsafe { self.piece() } {
            run.align(alignment, bytes);
            (self.address, self.requested_bytes) = (run.buffer_address(), alignment as u32);
        }
    }

    /// The alignment that was asked for, or zero.
    pub(crate) fn alignment(&self) -> u64 {
        match self.class {
            Parts::RUN | Parts::CHARGED_RUN => self.requested_bytes.into(),
            Parts::ANCHOR => self.address.0.addr() as u64,
            _ => 0,
        }
    }

    /// Has the lease of a run stand for `run`, which has the same buffer, and returns the old one.
    pub(super) fn replace_run(&mut self, run: Lent) -> Lent {
        // SAFETY: the lease lets go of it.
        let Some(Piece::Run(old)) = (unsafe { self.piece() }) else { unreachable!("it is a run") };
        run.account.set(old.account.get());
        run.cost_bytes.set(old.cost_bytes.get());
        (self.address, self.record) = (run.buffer_address(), run.into_raw().as_ptr().cast());
        old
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
            Piece::Block { .. } if self.class < Parts::CHARGED => self.requested_bytes.into(),
            Piece::Block { .. } => Parts::unpack(self.requested_bytes).1,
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

    pub(super) fn count_lent(&self, tally: Tally<'_>, missed: bool) {
        let bytes = self.requested_bytes();
        self.inspect(|piece| match (piece, missed) {
            (&Piece::Block { class, .. }, false) => tally.lent_block(class, bytes),
            (Piece::Block { .. }, true) => tally.missed(false, self.capacity(), bytes),
            (Piece::Run(run), false) => tally.lent_run(run.bytes(), bytes),
            (Piece::Run(run), true) => tally.missed(true, run.bytes(), bytes),
        });
    }

    pub(super) fn count_returned(&self, tally: Tally<'_>) {
        let bytes = self.requested_bytes();
        self.inspect(|piece| match piece {
            &Piece::Block { class, .. } => tally.returned_block(class, bytes),
            Piece::Run(run) => tally.returned_run(run.bytes(), bytes),
        });
    }

    /// A number that no other live lease of the pool has. A node's address is even.
    pub(super) fn key(&self) -> u64 {
        self.inspect(|piece| match piece {
            Piece::Block { block, .. } => block.place().0 | 1,
            Piece::Run(_) => self.record.addr().get() as u64,
        })
        .unwrap_or(0)
    }

    #[inline]
    pub(crate) fn engine(&self) -> Option<&Engine<S>> {
        let pool = self.inspect(|piece| match piece {
            Piece::Block { block, .. } => block.slab().pool,
            Piece::Run(run) => run.home.pool,
        });
        let anchor =
            || (self.class == Parts::ANCHOR).then_some(Address(self.record.as_ptr().cast()));
        // SAFETY: the lease's pages or its anchor keep the pool alive.
        Some(unsafe { Engine::at(pool.or_else(anchor)?) })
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

/// Whom a lease is charged to.
impl<S: Storage> Lease<S> {
    /// An empty lease that can grow in `account`. Its address is its `alignment`.
    pub(super) fn anchor(engine: &Engine<S>, account: AccountId, alignment: usize) -> Self {
        engine.add_anchor();
        engine.accounts.retain(account);
        let address = Address(std::ptr::without_provenance_mut(alignment));
        Self::new((address, NonNull::from(engine).cast()), account.0, Parts::ANCHOR, NearSlot::NONE)
    }

    /// Whether the lease of a block has room to say so. Otherwise the request must get a run.
    pub(super) fn block_can_name(account: AccountId, requested_bytes: u64) -> bool {
        account == AccountId::ROOT || (account.0 < 1 << 16 && requested_bytes <= 1 << 16)
    }

    pub(super) fn account(&self) -> AccountId {
        match self.class {
            Parts::ANCHOR => AccountId(self.requested_bytes),
            _ => self.debit().map_or(AccountId::ROOT, |debit| debit.account),
        }
    }

    pub(super) fn debit(&self) -> Option<Debit> {
        if self.class != Parts::CHARGED_RUN && self.class / Parts::CHARGED != 1 {
            return None;
        }
        let engine = self.engine()?;
        self.inspect(|piece| match piece {
            &Piece::Block { class, .. } => {
                let (account, requested_bytes) = Parts::unpack(self.requested_bytes);
                Debit { account, cost_bytes: engine.block_costs[class].into(), requested_bytes }
            }
            Piece::Run(run) => run.debit(),
        })
    }

    /// For a block, the debit's account is one that it can name, and its cost that of the class.
    #[inline(always)]
    pub(super) fn set_debit(&mut self, debit: Debit) {
        // SAFETY: it is not freed.
        match unsafe { self.piece() } {
            Some(Piece::Block { class, .. }) => {
                self.class = class as u8 + Parts::CHARGED;
                self.requested_bytes = Parts::pack(debit.account, debit.requested_bytes);
            }
            Some(Piece::Run(run)) => {
                run.account.set(debit.account);
                run.cost_bytes.set(debit.cost_bytes);
                self.class = Parts::CHARGED_RUN;
            }
            None => {}
        }
    }

    /// Leaves the debit for the caller to settle.
    pub(super) fn take_debit(&mut self) -> Option<Debit> {
        let debit = self.debit()?;
        if self.class == Parts::CHARGED_RUN {
            self.class = Parts::RUN;
        } else {
            (self.class, self.requested_bytes) =
                (self.class - Parts::CHARGED, debit.requested_bytes as u32);
        }
        Some(debit)
    }
}

const _: () = assert!(CLASSES <= Parts::CHARGED as usize);
