//! Changing the size of a run without moving it.

#![allow(unsafe_code)]

use super::{
    lease::{Lease, Piece},
    state::Engine,
};
use crate::{
    pages::{Run, Source},
    storage::Storage,
};

impl<S: Storage> Engine<S> {
    /// Makes a lease of this pool one of `bytes`, if it is a run of the thread's own heap and the
    /// pages after it allow. The caller has a handle.
    pub(crate) fn resize(&self, lease: &mut Lease<S>, bytes: u64) -> bool {
        // SAFETY: it is not freed.
        let Some(Piece::Run(mut run)) = (unsafe { lease.piece() }) else { return false };
        if bytes <= self.shape.max_block_bytes || bytes > self.shape.max_bytes {
            return false;
        }
        let (run_bytes, requested_bytes) = (run.bytes(), run.requested_bytes());
        let mut resize = |mut more: Option<Run>| {
            let result = self.with_heap(|shard, heap| {
                if !std::ptr::addr_eq(run.home.shard.0, shard) {
                    return Err(None);
                }
                self.collect(shard, heap);
                more = more.take().and_then(|more| heap.add(more).err());
                heap.resize(&mut run, bytes)
            });
            more.into_iter().for_each(|more| self.pages.give_back(more));
            result.unwrap_or(Err(None))
        };
        let resized = match resize(None) {
            Err(Some((end, missing_bytes))) => {
                (self.pages.take_at(end, missing_bytes, Source::New))
                    .is_ok_and(|more| resize(Some(more.memory)).is_ok())
            }
            result => result.is_ok(),
        };
        self.note_idle_bytes();
        self.shards.tally().resized_run(
            run.bytes().wrapping_sub(run_bytes),
            run.requested_bytes().wrapping_sub(requested_bytes),
        );
        resized
    }
}
