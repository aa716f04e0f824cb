//! The two paths that matter most: a request that the thread's heap serves, and a free into it.
//! Neither makes an atomic read-modify-write or writes what another thread writes.

#![allow(unsafe_code)]

use std::ptr;

use super::{
    lease::{Lease, Piece},
    miss::Placement,
    state::Handle,
};
use crate::{
    error::AllocError,
    heap::Lent,
    policy::BLOCK_BYTES,
    shard::{Bytes, NearSlot, Shard, Visit},
    slab::Block,
    storage::Storage,
};

impl<S: Storage> Handle<S> {
    /// Lends `bytes`, which is not zero, and says from which offset on they are known to be zero.
    #[inline(always)]
    pub(crate) fn allocate(&self, bytes: u64) -> Result<(Lease<S>, u64), AllocError> {
        match self.hit(bytes) {
            Some(lease) => Ok((lease, bytes)),
            None => {
                let (lease, dirty_bytes) = self.miss(bytes, Placement::Apart(&[]))?;
                Ok((lease.rebuilt(), dirty_bytes))
            }
        }
    }

    /// A lease from the thread's heap. There is none for zero bytes, nor for more than fit a segment.
    #[inline(always)]
    pub(crate) fn hit(&self, bytes: u64) -> Option<Lease<S>> {
        if bytes.wrapping_sub(1) < BLOCK_BYTES {
            let class = self.slabs.sizes.small_class(bytes);
            let block = pop_block(self.slot.visit()?, class, bytes)?;
            Some(Lease::of_block(block, class, bytes, self.slot))
        } else {
            self.hit_run(bytes)
        }
    }

    /// Like [`hit`](Self::hit), for an engine that has no blocks.
    #[inline(always)]
    pub(crate) fn hit_run(&self, bytes: u64) -> Option<Lease<S>> {
        take_run(self.slot, bytes).map(|run| Lease::of_run(run, self.slot))
    }

    pub(crate) fn slot(&self) -> NearSlot {
        self.slot
    }
}

#[inline(always)]
fn pop_block(mut visit: Visit<'_>, class: usize, live: u64) -> Option<Block> {
    let (block, lent) = visit.with_quickly(|heap| heap.pop(class))?;
    visit.tally().allocated(Bytes { live, lent }, false);
    Some(block)
}

#[inline(never)]
fn take_run(slot: NearSlot, live: u64) -> Option<Lent> {
    /// Apart, so that the quick lists do not pay for its registers.
    #[inline(never)]
    fn fitting(mut visit: Visit<'_>, live: u64) -> Option<Lent> {
        let run = visit.with_quickly(|heap| heap.take_fitting(live))?;
        visit.tally().allocated(Bytes { live, lent: run.bytes() }, false);
        Some(run)
    }
    let mut visit = slot.visit()?;
    let Some(run) = visit.with_quickly(|heap| heap.take_quick(live)) else {
        return fitting(visit, live);
    };
    visit.tally().allocated(Bytes { live, lent: run.bytes() }, false);
    Some(run)
}

impl<S: Storage> Drop for Lease<S> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the piece is freed here, or else the slow path makes it again.
        let kept = match unsafe { self.piece() } {
            Some(Piece::Block { block, class }) => (self.slot().visit()).is_some_and(
                #[inline(always)]
                |visit| keep_block(visit, block, class, self.requested_bytes()),
            ),
            Some(Piece::Run(run)) => put_run(self.slot(), run),
            None => true,
        };
        if !kept {
            self.out_of_line(Self::free_slowly);
        }
    }
}

#[inline(never)]
fn put_run(slot: NearSlot, run: Lent) -> bool {
    slot.visit().is_some_and(|visit| keep_run(visit, run))
}

#[inline(always)]
pub(super) fn keep_block(mut visit: Visit<'_>, block: Block, class: usize, live: u64) -> bool {
    let kept = visit.with_quickly(|heap| heap.push(class, block));
    kept.map(
        #[inline(always)]
        |lent| finish(visit, Bytes { live, lent }),
    )
    .is_ok()
}

#[inline(always)]
pub(super) fn keep_run(mut visit: Visit<'_>, run: Lent) -> bool {
    let bytes = Bytes { live: run.requested_bytes(), lent: run.bytes() };
    let is_own = ptr::addr_eq(run.home.shard.0, visit.shard());
    let kept = is_own && visit.with_quickly(|heap| heap.put(run)).is_ok();
    kept.then(
        #[inline(always)]
        || finish(visit, bytes),
    )
    .is_some()
}

/// Ends a visit that has kept a piece. From here on the engine may be gone.
#[inline(always)]
fn finish(visit: Visit<'_>, bytes: Bytes) {
    visit.tally().returned(bytes);
    let shard = visit.leave();
    // SAFETY: the thread owns the shard that it has just left.
    unsafe { Shard::after_free(shard) };
}
