//! The two paths that matter most: a request that the thread's heap serves, and a free into it.
//! Neither makes an atomic read-modify-write or writes what another thread writes.
//!
//! A block's path is inlined. A run's is one call, so that the inlined code stays small.

#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    ptr::{self, NonNull},
};

use super::{
    lease::{Lease, Parts},
    state::{Engine, Handle},
};
use crate::{
    base::settings::BLOCK_BYTES,
    front_end::{Block, CLASSES, Lent, NodeRef},
    pages::Address,
    storage::Storage,
    threads::{NearSlot, Shard, Visit},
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
}

#[inline(never)]
pub(super) fn take_run(mut visit: ManuallyDrop<Visit<'_>>, bytes: u64) -> Option<Lent> {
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
        let Parts { record, address, requested_bytes, class } = parts;
        // SAFETY: the lease ends here, and `shard` is what that function asks for.
        unsafe { Self::finish_free(shard, record, address, requested_bytes, class) };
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
                Some(shard) => {
                    return Self::finish_charged(shard, record, address, requested_bytes, class);
                }
                None => {}
            }
            Self::free_slowly(record, address, requested_bytes, class);
        }
    }

    /// Frees a block into the heap, if the lease is an uncharged one and its bin has room.
    #[inline(always)]
    pub(super) fn keep_block(&self, visit: &mut Visit<'_>) -> bool {
        let Parts { record, address, requested_bytes, class } = self.parts();
        let class @ ..CLASSES = usize::from(class) else { return false };
        // SAFETY: the lease is a block, and the caller forgets it if that is kept.
        let block = unsafe { Block::from_raw(address, record.cast()) };
        let kept = visit.with_quickly(|heap| heap.bins.push(class, block));
        kept.map(|()| visit.tally().returned_block(class, requested_bytes.into())).is_ok()
    }

    #[inline(always)]
    pub(super) fn can_keep(visit: &mut Visit<'_>, run: &Lent) -> bool {
        ptr::addr_eq(run.home.shard.0, visit.shard())
            && visit.with_quickly(|heap| heap.has_room(run.bytes()))
    }

    /// Frees a run into the heap, if it is that heap's and there is room. The engine may then be gone.
    #[inline(always)]
    pub(super) fn keep_run(mut visit: Visit<'_>, run: Lent) -> bool {
        Self::can_keep(&mut visit, &run).then(|| Self::put_run(visit, run)).is_some()
    }

    #[inline(always)]
    pub(super) fn put_run(mut visit: Visit<'_>, run: Lent) {
        let run_bytes = run.bytes();
        visit.tally().returned_run(run_bytes, run.requested_bytes());
        match visit.with_quickly(|heap| heap.put_last(run, run_bytes)) {
            Some(older) => coalesce(visit, older),
            None => visit.end_free(),
        }
    }
}

/// Apart, so that the quicker path does not pay for its registers.
#[inline(never)]
fn coalesce(mut visit: Visit<'_>, run: Lent) {
    visit.with_quickly(|heap| heap.coalesce(run));
    visit.end_free();
}
