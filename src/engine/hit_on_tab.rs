//! A hit and a free for a child or a quota: those of [`hit`](super::hit), with the thread's tab.
//!
//! They lie just past the inlined paths, which fail for them at the first check. So other requests pay nothing.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::{
    hit::take_run,
    lease::{Lease, Parts, Piece},
    state::{Engine, Handle},
};
use crate::{
    account::{AccountId, Debit},
    pages::Address,
    policy::BLOCK_BYTES,
    shard::{Shard, Visit},
    slab::{Block, CLASSES},
    storage::Storage,
};

impl<S: Storage> Handle<S> {
    /// A block of `len` elements of `element_bytes`. It makes no call, and so saves no register.
    #[inline(always)]
    pub(crate) fn block_on_tab(&self, len: u64, element_bytes: u64) -> Option<Lease<S>> {
        let is_block = len.wrapping_sub(1) < BLOCK_BYTES.checked_div(element_bytes)?;
        (is_block && self.account != AccountId::ROOT).then_some(())?;
        self.lend_block_on_tab(self.quick_slot.visit()?, len * element_bytes)
    }

    /// A block or a run, in the heap that `visit` enters.
    #[inline(always)]
    pub(super) fn hit_on_tab_by<'a>(
        &self,
        bytes: u64,
        visit: impl FnOnce() -> Option<Visit<'a>>,
    ) -> Option<Lease<S>> {
        match bytes {
            0 => None,
            1..=BLOCK_BYTES => self.lend_block_on_tab(visit()?, bytes),
            _ => self.lend_run_on_tab(visit()?, bytes),
        }
    }

    #[inline(always)]
    pub(crate) fn run_on_tab(&self, bytes: u64) -> Option<Lease<S>> {
        (bytes > BLOCK_BYTES && self.account != AccountId::ROOT).then_some(())?;
        self.lend_run_on_tab(self.quick_slot.visit()?, bytes)
    }

    #[inline(always)]
    fn lend_block_on_tab(&self, mut visit: Visit<'_>, bytes: u64) -> Option<Lease<S>> {
        let class = self.classes.class(bytes - 1);
        let debit = Debit {
            account: self.account,
            cost_bytes: self.block_costs[class].into(),
            requested_bytes: bytes,
        };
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
    }

    #[inline(always)]
    fn lend_run_on_tab(&self, mut visit: Visit<'_>, bytes: u64) -> Option<Lease<S>> {
        // A size for which this wraps is no run's.
        let cost_bytes = ((bytes - 1) | (self.shape.page_bytes - 1)).wrapping_add(1);
        let debit = Debit { account: self.account, cost_bytes, requested_bytes: bytes };
        visit.with_quickly(|heap| heap.tabs.to_lend(debit).map(drop))?;
        let mut lease = Lease::of_run(take_run(visit.reborrow(), bytes)?, self.quick_slot);
        visit.with_quickly(|heap| heap.tabs.get(debit.account).map(|tab| tab.lend(debit)));
        lease.set_debit(debit);
        Some(lease)
    }
}

impl<S: Storage> Lease<S> {
    /// The rest of `finish_free`, apart so that a plain run does not pay for its registers.
    ///
    /// # Safety
    ///
    /// As there.
    #[inline(never)]
    pub(super) unsafe fn finish_charged(
        shard: NonNull<Shard>,
        record: NonNull<()>,
        address: Address,
        requested_bytes: u32,
        class: u8,
    ) {
        // SAFETY: the caller's promises.
        unsafe {
            if class == Parts::EMPTY {
                return Shard::empty_if_closed(shard);
            }
            let lease = Self::from_parts(Parts { record, address, requested_bytes, class });
            if !lease.keep_on_tab(Visit::from_ptr(shard)) {
                Self::free_slowly(record, address, requested_bytes, class);
            }
        }
    }

    /// Frees a charged lease into the heap, if that and the thread's tab have room. The engine may then
    /// be gone, and the caller forgets the lease.
    #[inline(always)]
    pub(super) fn keep_on_tab(&self, mut visit: Visit<'_>) -> bool {
        let Parts { record, address, requested_bytes, class } = self.parts();
        if let class @ ..CLASSES = usize::from(class).wrapping_sub(Parts::CHARGED.into()) {
            // SAFETY: the lease is a charged block. The shard is of its engine, which it keeps alive.
            let (block, engine) = unsafe {
                (Block::from_raw(address, record.cast()), Engine::<S>::at(visit.shard().pool))
            };
            let (account, requested_bytes) = Parts::unpack(requested_bytes);
            let debit =
                Debit { account, cost_bytes: engine.block_costs[class].into(), requested_bytes };
            let kept = visit.with_quickly(
                #[inline(always)]
                |heap| {
                    let (tab, bins) = (heap.tabs.to_take_back(debit)?, &mut heap.bins);
                    bins.push(class, block).ok().map(|()| tab.take_back(debit))
                },
            );
            kept.inspect(|()| visit.tally().returned_block(class, requested_bytes))
                .map(|()| visit.end_free())
                .is_some()
        // SAFETY: the caller forgets the lease if the run is kept.
        } else if let (Parts::CHARGED_RUN, Some(Piece::Run(run))) = (class, unsafe { self.piece() })
        {
            let debit = run.debit();
            Self::can_keep(&mut visit, &run)
                && visit
                    .with_quickly(|heap| {
                        heap.tabs.to_take_back(debit).map(|tab| tab.take_back(debit))
                    })
                    .is_some()
                && Self::keep_run(visit, run)
        } else {
            false
        }
    }
}
