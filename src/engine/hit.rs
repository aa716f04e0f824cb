//! The two paths that matter most: a request that the thread's heap serves, and a free into it.
//! Neither makes an atomic read-modify-write or writes what another thread writes.
//!
//! A block's path is inlined. A run's is one call, so that the inlined code stays small.

#![allow(unsafe_code)]

use std::{
    mem::{ManuallyDrop, MaybeUninit},
    ptr::{self, NonNull},
};

use super::{
    lease::{Lease, Parts, Piece},
    state::{Engine, Handle},
};
use crate::{
    account::{AccountId, Debit},
    heap::{Lent, NodeRef},
    pages::Address,
    policy::BLOCK_BYTES,
    shard::{NearSlot, Shard, Visit},
    slab::{Block, CLASSES},
    storage::Storage,
};

impl<S: Storage> Handle<S> {
    /// `len` elements of `element_bytes` from the thread's heap. It has none of no bytes, nor of too
    /// many, so a caller need check for those only after a miss.
    #[inline(always)]
    pub(crate) fn hit(&self, len: u64, element_bytes: u64) -> Option<Lease<S>> {
        self.hit_by(
            len,
            element_bytes,
            self.slot,
            #[inline(always)]
            || self.slot.visit(),
        )
    }

    /// Like [`hit`](Self::hit), for a child or a quota. It is for the start of a slow path.
    #[inline(always)]
    pub(crate) fn hit_on_tab(&self, bytes: u64) -> Option<Lease<S>> {
        let account = Some(self.account).filter(|&account| account != AccountId::ROOT)?;
        self.hit_on_tab_by(
            account,
            bytes,
            #[inline(always)]
            || self.quick_slot.visit(),
        )
    }

    /// Like [`hit`](Self::hit), for a request that is no block.
    #[inline(always)]
    pub(crate) fn hit_run(&self, bytes: u64) -> Option<Lease<S>> {
        take_run(self.slot.visit()?.reborrow(), bytes).map(|run| Lease::of_run(run, self.slot))
    }
}

impl<S: Storage> Engine<S> {
    /// A hit, in the heap that `visit` enters.
    #[inline(always)]
    pub(super) fn hit_by<'a>(
        &self,
        len: u64,
        element_bytes: u64,
        slot: NearSlot,
        visit: impl FnOnce() -> Option<Visit<'a>>,
    ) -> Option<Lease<S>> {
        if len.wrapping_sub(1) < BLOCK_BYTES.checked_div(element_bytes)? {
            let (bytes, mut visit) = (len * element_bytes, visit()?);
            let class = self.classes.class((len - 1) * element_bytes + (element_bytes - 1));
            let block = visit.with_quickly(|heap| heap.bins.pop(class))?;
            visit.tally().lent_block(class, bytes);
            Some(Lease::of_block(block, class, bytes, slot))
        } else {
            let bytes = len.checked_mul(element_bytes)?;
            take_run(visit()?.reborrow(), bytes).map(|run| Lease::of_run(run, slot))
        }
    }

    /// A hit that the thread's tab with `account` pays for.
    #[inline(always)]
    pub(super) fn hit_on_tab_by<'a>(
        &self,
        account: AccountId,
        bytes: u64,
        visit: impl FnOnce() -> Option<Visit<'a>>,
    ) -> Option<Lease<S>> {
        let mut visit = visit()?;
        let debit = |cost_bytes| Debit { account, cost_bytes, requested_bytes: bytes };
        if bytes.wrapping_sub(1) < BLOCK_BYTES {
            let class = self.classes.class(bytes - 1);
            let debit = debit(self.block_costs[class].into());
            let block = visit.with_quickly(
                #[inline(always)]
                |heap| {
                    let (tab, bins) = (heap.tabs.to_lend(debit)?, &mut heap.bins);
                    bins.pop(class).inspect(|_| tab.lend(debit))
                },
            )?;
            visit.tally().lent_block(class, bytes);
            let mut lease = Lease::of_block(block, class, bytes, self.quick_slot);
            lease.set_debit(debit);
            Some(lease)
        } else {
            // Zero, or too many for the rounding, is no run's size.
            let debit =
                debit((bytes.wrapping_sub(1) | (self.shape.page_bytes - 1)).wrapping_add(1));
            visit.with_quickly(|heap| heap.tabs.to_lend(debit).map(drop))?;
            let mut lease = Lease::of_run(take_run(visit.reborrow(), bytes)?, self.quick_slot);
            visit.with_quickly(|heap| heap.tabs.get(account).map(|tab| tab.lend(debit)));
            lease.set_debit(debit);
            Some(lease)
        }
    }
}

#[inline(never)]
fn take_run(mut visit: ManuallyDrop<Visit<'_>>, bytes: u64) -> Option<Lent> {
    /// Apart, so that the quicker path does not pay for its registers.
    #[inline(never)]
    fn fitting(mut visit: ManuallyDrop<Visit<'_>>, bytes: u64) -> Option<Lent> {
        let (run, run_bytes) = visit.with_quickly(|heap| heap.take_fitting(bytes))?;
        visit.tally().lent_run(run_bytes, bytes);
        Some(run)
    }
    let Some((run, run_bytes)) = visit.with_quickly(|heap| heap.take_last(bytes)) else {
        return fitting(visit, bytes);
    };
    visit.tally().lent_run(run_bytes, bytes);
    Some(run)
}

impl<S: Storage> Drop for Lease<S> {
    /// It makes one call at most, or the compiler would not inline it into the code that drops a buffer.
    #[inline(always)]
    fn drop(&mut self) {
        let (mut parts, mut shard) = (self.parts(), None);
        if let Some(mut visit) = self.slot().visit() {
            if !self.keep_block(&mut visit) {
                shard = Some(ManuallyDrop::new(visit).as_ptr());
            } else if let Some(flagged) = visit.leave_after_free() {
                (parts.class, shard) = (Parts::EMPTY, Some(flagged));
            } else {
                return;
            }
        }
        let Parts { record, address, requested_bytes, class, account } = parts;
        // SAFETY: the lease ends here, and `shard` is what that function asks for.
        unsafe { Self::finish_free(shard, record, address, requested_bytes, class, account) };
    }
}

impl<S: Storage> Lease<S> {
    /// Frees the lease made of these [`Parts`], which come one by one so as to stay in registers.
    ///
    /// # Safety
    ///
    /// The lease ends here. `shard` is the thread's: with a visit under way or, if the lease is empty,
    /// as [`Visit::leave_after_free`] gave it.
    #[inline(never)]
    unsafe fn finish_free(
        shard: Option<NonNull<Shard>>,
        record: NonNull<()>,
        address: Address,
        requested_bytes: u32,
        class: u8,
        account: MaybeUninit<u16>,
    ) {
        // SAFETY: the caller's promises.
        unsafe {
            match shard {
                Some(shard) if class == Parts::RUN => {
                    let run = Lent::from_raw(NodeRef::from_ptr(record.cast()));
                    if Self::keep_run(Visit::from_ptr(shard), run) {
                        return;
                    }
                }
                Some(shard) if class == Parts::EMPTY => return Shard::empty_if_closed(shard),
                Some(shard) => {
                    return Self::finish_charged(
                        shard,
                        record,
                        address,
                        requested_bytes,
                        class,
                        account,
                    );
                }
                None => {}
            }
            Self::free_slowly(record, address, requested_bytes, class, account);
        }
    }

    /// Apart, so that a plain run does not pay for its registers.
    ///
    /// # Safety
    ///
    /// As for `finish_free`, with a visit under way.
    #[inline(never)]
    unsafe fn finish_charged(
        shard: NonNull<Shard>,
        record: NonNull<()>,
        address: Address,
        requested_bytes: u32,
        class: u8,
        account: MaybeUninit<u16>,
    ) {
        // SAFETY: the caller's promises.
        unsafe {
            let lease =
                Self::from_parts(Parts { record, address, requested_bytes, class, account });
            if !lease.keep_on_tab(Visit::from_ptr(shard)) {
                Self::free_slowly(record, address, requested_bytes, class, account);
            }
        }
    }

    /// Frees a charged lease into the heap, if that and the thread's tab have room. The engine may then
    /// be gone, and the caller forgets the lease.
    #[inline(always)]
    pub(super) fn keep_on_tab(&self, mut visit: Visit<'_>) -> bool {
        // SAFETY: the shard is of the lease's engine, which the lease keeps alive.
        let Some(debit) = self.debit_in(|| unsafe { Engine::at(visit.shard().pool) }) else {
            return false;
        };
        // SAFETY: the caller forgets the lease if the piece is kept.
        match unsafe { self.piece() } {
            Some(Piece::Block { block, class }) => {
                let kept = visit.with_quickly(
                    #[inline(always)]
                    |heap| {
                        let (tab, bins) = (heap.tabs.to_take_back(debit)?, &mut heap.bins);
                        bins.push(class, block).ok().map(|()| tab.take_back(debit))
                    },
                );
                kept.map(|()| {
                    visit.tally().returned_block(class, debit.requested_bytes);
                    visit.end_free();
                })
                .is_some()
            }
            Some(Piece::Run(run)) => {
                Self::can_keep(&mut visit, &run)
                    && visit
                        .with_quickly(|heap| {
                            heap.tabs.to_take_back(debit).map(|tab| tab.take_back(debit))
                        })
                        .is_some()
                    && Self::keep_run(visit, run)
            }
            None => false,
        }
    }

    /// Frees a block into the heap, if the lease is an uncharged one and its bin has room.
    #[inline(always)]
    pub(super) fn keep_block(&self, visit: &mut Visit<'_>) -> bool {
        let Parts { record, address, requested_bytes, class, .. } = self.parts();
        let class @ ..CLASSES = usize::from(class) else { return false };
        // SAFETY: the lease is a block, and the caller forgets it if that is kept.
        let block = unsafe { Block::from_raw(address, record.cast()) };
        let kept = visit.with_quickly(|heap| heap.bins.push(class, block));
        kept.map(|()| visit.tally().returned_block(class, requested_bytes.into())).is_ok()
    }

    #[inline(always)]
    fn can_keep(visit: &mut Visit<'_>, run: &Lent) -> bool {
        ptr::addr_eq(run.home.shard.0, visit.shard())
            && visit.with_quickly(|heap| heap.has_room(run.bytes()))
    }

    /// Frees a run into the heap, if it is that heap's and there is room. The engine may then be gone.
    #[inline(always)]
    pub(super) fn keep_run(mut visit: Visit<'_>, run: Lent) -> bool {
        let run_bytes = run.bytes();
        if !Self::can_keep(&mut visit, &run) {
            return false;
        }
        visit.tally().returned_run(run_bytes, run.requested_bytes());
        match visit.with_quickly(|heap| heap.put_last(run, run_bytes)) {
            Some(older) => coalesce(visit, older),
            None => visit.end_free(),
        }
        true
    }
}

/// Apart, so that the quicker path does not pay for its registers.
#[inline(never)]
fn coalesce(mut visit: Visit<'_>, run: Lent) {
    visit.with_quickly(|heap| heap.coalesce(run));
    visit.end_free();
}
