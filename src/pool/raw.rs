//! A block or a run, while a user has it. Dropping it frees it, as [`hit`](super::hit) describes.

#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    mem::{self, ManuallyDrop},
    ptr::{self, NonNull},
};

use super::{
    core::{Core, Reference},
    request::Piece,
};
use crate::{
    account::Account,
    front_end::{Block, CLASSES, LiveRun, RunRef},
    pages::{Address, Pages, Place},
    storage::Storage,
    threads::QuickSlot,
};

/// What an allocation is. A number below [`CLASSES`] is a block of the root, and is its size class.
pub(super) mod tag {
    /// Plus its class: a block of a child or a quota.
    pub(in super::super) const ACCOUNT_BLOCK: u8 = 64;
    /// A run of a child or a quota. It has a reference to that account.
    pub(in super::super) const ACCOUNT_RUN: u8 = 128;
    /// A run of the root.
    pub(in super::super) const RUN: u8 = 129;
    /// No memory, but a reference to the account that it can grow in.
    pub(in super::super) const EMPTY: u8 = 130;
    /// No memory, and no pool.
    pub(in super::super) const DETACHED: u8 = 131;
}

const _: () = assert!(CLASSES <= tag::ACCOUNT_BLOCK as usize);

/// An allocation without its slot or its destructor.
#[derive(Clone, Copy)]
pub(super) struct Parts {
    /// A block's slab, a run's record, or an empty allocation's account.
    pub(super) record: NonNull<()>,
    /// For an empty allocation, its alignment.
    pub(super) address: Address,
    /// For a block, the bytes that were asked for. For a run, the alignment that was asked for, or zero.
    pub(super) detail: u32,
    pub(super) tag: u8,
}

impl Parts {
    /// # Safety
    ///
    /// The parts are a block's, and only one block made of them is freed.
    #[inline(always)]
    pub(super) unsafe fn block(self) -> Block {
        // SAFETY: the caller's promise.
        unsafe { Block::from_raw(self.address, self.record) }
    }

    /// # Safety
    ///
    /// The parts are a run's, and only one run made of them is freed.
    #[inline(always)]
    pub(super) unsafe fn run(self) -> LiveRun {
        // SAFETY: the caller's promise.
        unsafe { LiveRun::from_raw(RunRef::from_ptr(self.record.cast())) }
    }
}

/// Three words, so that it moves in registers. The fields are those of [`Parts`].
pub(crate) struct RawAllocation<S: Storage> {
    record: NonNull<()>,
    address: Address,
    detail: u32,
    /// The record could tell these two as well. But a free that had to wait for it to load could not
    /// overlap with the next allocation.
    tag: u8,
    slot: QuickSlot,
    pool: PhantomData<NonNull<Core<S>>>,
}

// SAFETY: an allocation owns its piece, and a pool takes pieces back on any thread.
unsafe impl<S: Storage> Send for RawAllocation<S> {}
// SAFETY: a shared allocation only reads what stands still while it is live, and the pool.
unsafe impl<S: Storage> Sync for RawAllocation<S> {}

/// Making one.
impl<S: Storage> RawAllocation<S> {
    #[inline(always)]
    const fn new(parts: Parts, slot: QuickSlot) -> Self {
        let Parts { record, address, detail, tag } = parts;
        Self { record, address, detail, tag, slot, pool: PhantomData }
    }

    /// No memory at `address`, in no pool.
    pub(crate) const fn detached(address: Address) -> Self {
        Self::new(
            Parts { record: NonNull::dangling(), address, detail: 0, tag: tag::DETACHED },
            QuickSlot::NONE,
        )
    }

    /// No memory, but it can grow in `account`, at a multiple of `alignment`.
    pub(super) fn empty(core: &Core<S>, account: &Account, alignment: usize) -> Self {
        mem::forget(Reference::new(core, account));
        let address = Address(ptr::without_provenance_mut(alignment));
        Self::new(
            Parts { record: NonNull::from(account).cast(), address, detail: 0, tag: tag::EMPTY },
            QuickSlot::NONE,
        )
    }

    #[inline(always)]
    pub(super) fn of_block(
        block: Block,
        class: usize,
        requested_bytes: u64,
        slot: QuickSlot,
    ) -> Self {
        let (address, record) = block.into_raw();
        Self::new(Parts { record, address, detail: requested_bytes as u32, tag: class as u8 }, slot)
    }

    #[inline(always)]
    pub(super) fn of_account_block(
        block: Block,
        class: usize,
        requested_bytes: u64,
        slot: QuickSlot,
    ) -> Self {
        Self::of_block(block, class + usize::from(tag::ACCOUNT_BLOCK), requested_bytes, slot)
    }

    #[inline(always)]
    pub(super) fn of_run(run: LiveRun, slot: QuickSlot) -> Self {
        let address = run.buffer_address();
        Self::new(
            Parts { record: run.into_raw().as_ptr().cast(), address, detail: 0, tag: tag::RUN },
            slot,
        )
    }

    /// The caller has counted the run's reference to `account`.
    #[inline(always)]
    pub(super) fn of_account_run(run: LiveRun, account: &Account, slot: QuickSlot) -> Self {
        run.set_account(account.address(), account.id());
        let mut allocation = Self::of_run(run, slot);
        allocation.tag = tag::ACCOUNT_RUN;
        allocation
    }

    /// Notes the alignment that a run must keep if it moves.
    pub(super) fn set_alignment(&mut self, alignment: u64) {
        self.detail = alignment as u32;
    }

    /// Has the allocation of a run stand for `run`, in the same account, and returns the old one.
    pub(super) fn replace_run(&mut self, run: LiveRun) -> LiveRun {
        let old = self.run().expect("it is a run");
        if self.tag == tag::ACCOUNT_RUN {
            let account = self.account().expect("it has memory");
            run.set_account(account.address(), account.id());
            old.clear_account();
        }
        self.address = run.buffer_address();
        self.record = run.into_raw().as_ptr().cast();
        old
    }

    /// The record of a run, which stands for the allocation in [`from_record`](Self::from_record).
    #[inline(always)]
    pub(crate) fn record(&self) -> NonNull<()> {
        self.record
    }

    /// # Safety
    ///
    /// `record` is that of a run of the pool whose root's handle has `slot`. Only one allocation made of it drops.
    #[inline(always)]
    pub(crate) unsafe fn from_record(record: NonNull<()>, slot: QuickSlot) -> Self {
        // SAFETY: the caller's promise.
        let run = unsafe { LiveRun::from_raw(RunRef::from_ptr(record.cast())) };
        let tag = if run.has_account() { tag::ACCOUNT_RUN } else { tag::RUN };
        let mut allocation = Self::of_run(run, slot);
        allocation.tag = tag;
        allocation
    }

    /// A view of `parts` that frees nothing.
    ///
    /// # Safety
    ///
    /// The parts are those of an allocation of a pool of this type, and it is live while the view is used.
    #[inline(always)]
    pub(super) unsafe fn view(parts: Parts) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self::new(parts, QuickSlot::NONE))
    }

    #[inline(always)]
    pub(crate) fn packed(self) -> Packed<S> {
        let Self { record, address, detail, tag, slot, pool } = *ManuallyDrop::new(self);
        let rest = u64::from(detail) | u64::from(tag) << 32 | u64::from(slot.0) << 40;
        Packed { record, address, rest, pool }
    }
}

/// Looking at one.
impl<S: Storage> RawAllocation<S> {
    #[inline(always)]
    pub(super) fn parts(&self) -> Parts {
        Parts { record: self.record, address: self.address, detail: self.detail, tag: self.tag }
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> QuickSlot {
        self.slot
    }

    /// A second value for the allocation's memory. The caller frees it only if it forgets the allocation.
    #[inline(always)]
    pub(super) fn piece(&self) -> Option<Piece> {
        // SAFETY: the tag says what the fields were made of.
        unsafe {
            match self.tag {
                tag::EMPTY | tag::DETACHED => None,
                tag::RUN | tag::ACCOUNT_RUN => Some(Piece::Run(self.parts().run())),
                class => {
                    let class = usize::from(class % tag::ACCOUNT_BLOCK);
                    Some(Piece::Block { block: self.parts().block(), class })
                }
            }
        }
    }

    /// Like [`piece`](Self::piece), if it is a run.
    #[inline(always)]
    pub(super) fn run(&self) -> Option<LiveRun> {
        match self.piece()? {
            Piece::Run(run) => Some(run),
            Piece::Block { .. } => None,
        }
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> *mut u8 {
        self.address.0
    }

    #[inline]
    pub(crate) fn place(&self) -> Option<Place> {
        Some(match self.piece()? {
            Piece::Block { block, .. } => block.place(),
            Piece::Run(run) => run.buffer_place(),
        })
    }

    #[inline(always)]
    pub(crate) fn requested_bytes(&self) -> u64 {
        match self.piece() {
            Some(Piece::Block { .. }) => self.detail.into(),
            Some(Piece::Run(run)) => run.requested_bytes(),
            None => 0,
        }
    }

    /// The bytes from the address on that are the allocation's.
    #[inline]
    pub(crate) fn capacity(&self) -> u64 {
        match self.piece() {
            Some(Piece::Block { block, .. }) => block.bytes(),
            Some(Piece::Run(run)) => run.capacity(),
            None => 0,
        }
    }

    /// The alignment that was asked for, or zero.
    pub(crate) fn alignment(&self) -> u64 {
        match self.tag {
            tag::RUN | tag::ACCOUNT_RUN => self.detail.into(),
            tag::EMPTY => self.address.0.addr() as u64,
            _ => 0,
        }
    }

    /// Whether it is a run that belongs to no thread's cache.
    pub(crate) fn is_unowned(&self) -> bool {
        self.run().is_some_and(|run| run.is_unowned())
    }

    #[inline]
    pub(super) fn account(&self) -> Option<&Account> {
        // SAFETY: an allocation's pages or its reference keep its account and its pool alive.
        unsafe {
            Some(match (self.tag, self.piece()) {
                (tag::EMPTY, _) => self.record.cast().as_ref(),
                (_, Some(Piece::Block { block, .. })) => Account::at(block.account()),
                (tag::ACCOUNT_RUN, Some(Piece::Run(run))) => Account::at(run.account()),
                (_, Some(Piece::Run(run))) => Core::<S>::at(run.home().pool).root(),
                (_, None) => return None,
            })
        }
    }

    #[cfg(any(feature = "wgpu-30", feature = "wgpu-31", loom))]
    pub(crate) fn has_own_segment(&self) -> bool {
        self.account().is_some_and(Account::has_own_segments)
    }

    /// The allocation's pool and account.
    ///
    /// # Safety
    ///
    /// For `'a`, the caller keeps both alive: with this allocation, or with another of the same account.
    #[inline]
    pub(super) unsafe fn home<'a>(&self) -> Option<(&'a Core<S>, &'a Account)> {
        let account = self.account()?;
        // SAFETY: the caller's promise.
        Some(unsafe { (Core::at(account.pool()), Account::at(account.address())) })
    }

    #[inline]
    pub(crate) fn pages(&self) -> Option<&Pages<S>> {
        // SAFETY: the result borrows the allocation.
        Some(unsafe { self.home() }?.0.pages())
    }

    pub(crate) fn segment(&self) -> Option<&S::Segment> {
        // SAFETY: the allocation's pages stay taken while it is borrowed.
        Some(unsafe { self.pages()?.segment(self.place()?) })
    }

    /// Says that all of it is about to be written, so that it may as well have huge pages.
    #[cold]
    pub(crate) fn expect_writes(&self) {
        if let (Some(pages), Some(place)) = (self.pages(), self.place()) {
            // SAFETY: the allocation holds these pages.
            unsafe { pages.expect_writes(place, self.capacity()) };
        }
    }
}

/// The pool's recording, if it has one.
impl<S: Storage> RawAllocation<S> {
    /// Logs that the allocation has been made or resized.
    #[inline(always)]
    pub(super) fn log_live(&self, core: &Core<S>) {
        if let Some(recording) = core.recording() {
            recording.log(self.key(), self.requested_bytes());
        }
    }

    /// Logs that the allocation is about to be freed.
    #[inline(always)]
    pub(super) fn log_freed(&self, core: &Core<S>) {
        if let Some(recording) = core.recording() {
            recording.log(self.key(), 0);
        }
    }

    /// A number that no other live allocation of the pool has. A record's address is even.
    #[cold]
    fn key(&self) -> u64 {
        match self.piece() {
            Some(Piece::Block { block, .. }) => block.place().0 | 1,
            _ => self.record.addr().get() as u64,
        }
    }
}

/// An allocation as a call returns it: in whole words. The caller loads whole words from memory, and would
/// stall for longer than a hit takes if they had been stored in parts.
#[must_use]
pub(crate) struct Packed<S: Storage> {
    record: NonNull<()>,
    address: Address,
    rest: u64,
    pool: PhantomData<NonNull<Core<S>>>,
}

impl<S: Storage> Packed<S> {
    #[inline(always)]
    pub(crate) fn unpacked(self) -> RawAllocation<S> {
        let Self { record, address, rest, .. } = self;
        let parts = Parts { record, address, detail: rest as u32, tag: (rest >> 32) as u8 };
        RawAllocation::new(parts, QuickSlot((rest >> 40) as u8))
    }
}
