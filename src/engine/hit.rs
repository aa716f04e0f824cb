//! The two paths that matter most: a request that the thread's heap serves, and a free into it.
//! Neither makes an atomic read-modify-write or writes what another thread writes.
//!
//! A block's path is inlined. A run's is one call, so that the inlined code stays small.

#![allow(unsafe_code)]

use std::{mem::ManuallyDrop, ptr};

use super::{
    lease::{Lease, Piece},
    state::Handle,
};
use crate::{
    heap::Lent,
    policy::BLOCK_BYTES,
    shard::{Shard, Visit},
    storage::Storage,
};

impl<S: Storage> Handle<S> {
    /// `len` elements of `element_bytes` from the thread's heap. It has none of no bytes, nor of too
    /// many, so a caller need check for those only after a miss.
    #[inline(always)]
    pub(crate) fn hit(&self, len: u64, element_bytes: u64) -> Option<Lease<S>> {
        if len.wrapping_sub(1) < BLOCK_BYTES.checked_div(element_bytes)? {
            let bytes = len * element_bytes;
            let mut visit = self.slot.visit()?;
            let class = self.slabs.sizes.small_class((len - 1) * element_bytes + (element_bytes - 1));
            let block = visit.with_quickly(|heap| heap.bins.pop(class))?;
            visit.tally().lent_block(class, bytes);
            Some(Lease::of_block(block, class, bytes, self.slot))
        } else {
            self.hit_run(len.checked_mul(element_bytes)?)
        }
    }

    /// Like [`hit`](Self::hit), for a request that is no block.
    #[inline(always)]
    pub(crate) fn hit_run(&self, bytes: u64) -> Option<Lease<S>> {
        let mut visit = self.slot.visit()?;
        take_run(visit.reborrow(), bytes).map(|run| Lease::of_run(run, self.slot))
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
    #[inline(always)]
    fn drop(&mut self) {
        if !self.slot().visit().is_some_and(#[inline(always)] |visit| self.keep(visit)) {
            self.out_of_line(Self::free_slowly);
        }
    }
}

impl<S: Storage> Lease<S> {
    /// Frees a lease that is not empty into the heap, if that has room. The engine may then be gone.
    #[inline(always)]
    pub(super) fn keep(&self, mut visit: Visit<'_>) -> bool {
        // SAFETY: an empty lease has no slot, and the caller forgets the lease if the piece is kept.
        let kept = match unsafe { self.piece().unwrap_unchecked() } {
            Piece::Block { block, class } => (visit.with_quickly(|heap| heap.bins.push(class, block)))
                .map(|()| visit.tally().returned_block(class, self.requested_bytes()))
                .is_ok(),
            Piece::Run(run) => keep_run(visit.reborrow(), run),
        };
        if kept {
            // SAFETY: the thread owns the shard that it leaves.
            unsafe { Shard::after_free(visit.leave()) };
        }
        kept
    }
}

#[inline(never)]
fn keep_run(mut visit: ManuallyDrop<Visit<'_>>, run: Lent) -> bool {
    if !ptr::addr_eq(run.home.shard.0, visit.shard()) {
        return false;
    }
    let (tally, run_bytes, bytes) = (visit.tally(), run.bytes(), run.requested_bytes());
    visit.with_quickly(|heap| {
        let has_room = heap.has_room(run_bytes);
        if has_room {
            tally.returned_run(run_bytes, bytes);
            heap.put(run, run_bytes);
        }
        has_room
    })
}
