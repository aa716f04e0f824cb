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
    base::settings::BLOCK_BYTES,
    front_end::{Block, CLASSES},
    pages::Address,
    storage::Storage,
    threads::{Shard, Visit},
};

impl<S: Storage> Handle<S> {
    /// `len` elements of `element_bytes`, if no search is needed. It makes no call, and so saves few
    /// registers.
    #[inline(always)]
    pub(crate) fn hit_on_tab(&self, len: u64, element_bytes: u64) -> Option<Lease<S>> {
        let visit = (self.account != AccountId::ROOT).then(|| self.quick_slot.visit())??;
        match len.wrapping_sub(1) < BLOCK_BYTES.checked_div(element_bytes)? {
            true => self.lend_block_on_tab(visit, len * element_bytes),
            false => self.lend_run_on_tab(visit, len.checked_mul(element_bytes)?, false),
        }
    }

    /// Any hit, also for a thread that needs a real fence or has very many pools.
    #[inline(always)]
    pub(super) fn search_on_tab(&self, bytes: u64) -> Option<Lease<S>> {
        match bytes {
            1..=BLOCK_BYTES => self.lend_block_on_tab(self.shards.visit()?, bytes),
            _ => self.lend_run_on_tab(self.shards.visit()?, bytes, true),
        }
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
                let (tab, bins) = (heap.tabs.able_to_lend(debit)?, &mut heap.bins);
                bins.pop(class).inspect(|_| tab.lend(debit))
            },
        )?;
        visit.tally().lent_block(class, bytes);
        let mut lease = Lease::of_block(block, class, bytes, self.quick_slot);
        lease.set_debit(debit);
        Some(lease)
    }

    #[inline(always)]
    fn lend_run_on_tab(
        &self,
        mut visit: Visit<'_>,
        bytes: u64,
        searches: bool,
    ) -> Option<Lease<S>> {
        // A size for which this wraps is no run's.
        let cost_bytes = (bytes.wrapping_sub(1) | (self.shape.page_bytes - 1)).wrapping_add(1);
        let debit = Debit { account: self.account, cost_bytes, requested_bytes: bytes };
        let last = visit.with_quickly(
            #[inline(always)]
            |heap| {
                heap.tabs.able_to_lend(debit)?;
                let last = heap.take_last(bytes);
                last.is_some().then(|| heap.tabs.slot(debit.account).lend(debit));
                Some(last)
            },
        )?;
        let run = match last {
            Some((run, run_bytes)) => (visit.tally().lent_run(run_bytes, bytes), run).1,
            None if searches => {
                let run = take_run(visit.reborrow(), bytes)?;
                visit.with_quickly(|heap| heap.tabs.slot(debit.account).lend(debit));
                run
            }
            None => return None,
        };
        let mut lease = Lease::of_run(run, self.quick_slot);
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
                    let (tab, bins) = (heap.tabs.able_to_take_back(debit)?, &mut heap.bins);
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
                        heap.tabs.able_to_take_back(debit).map(|tab| tab.take_back(debit))
                    })
                    .is_some()
                && (Self::put_run(visit, run), true).1
        } else {
            false
        }
    }
}
