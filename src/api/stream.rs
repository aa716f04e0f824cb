//! Stream-ordered allocation: memory that a command list has finished with serves its later commands,
//! before any of them is submitted.
//!
//! A stream frees such memory into the pool as usual, where it coalesces. Anybody else who got it could
//! have it overwritten by the commands that are still to come. So before its first free in a segment,
//! the stream *enters* it, and leaves when its commands are submitted. Meanwhile:
//!
//! - whoever else is given memory there sees the mark, which was set before the free, and asks again;
//! - the segment is not released, even if it is empty.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::offset_pool::{Allocation, OffsetPool};
use crate::{
    engine::Placement,
    error::AllocError,
    pages::{Place, streams::StreamId},
    policy::BLOCK_BYTES,
    storage::Storage,
};

pub(crate) fn new_stream_id() -> StreamId {
    static TAKEN: AtomicU64 = AtomicU64::new(0);
    StreamId::MIN.saturating_add(TAKEN.fetch_add(1, Relaxed))
}

/// Dropping it says that its commands have been submitted, or never will be.
pub(crate) struct Stream<S: Storage> {
    pub(crate) pool: OffsetPool<S>,
    id: StreamId,
    entered: Vec<u32>,
}

impl<S: Storage> Stream<S> {
    pub(crate) fn new(pool: OffsetPool<S>, id: StreamId) -> Self {
        Self { pool, id, entered: Vec::new() }
    }

    /// Memory that only this stream's commands may touch until they are submitted, in none of the
    /// segments in `avoid`.
    pub(crate) fn allocate(&self, bytes: u64, avoid: &[u32]) -> Result<Allocation<S>, AllocError> {
        let attempt = |avoid| self.pool.allocate_for(Some(self.id), bytes, Placement::Apart(avoid));
        let mut wider = match bytes > BLOCK_BYTES {
            true => self.pool.0.pages.oversized(bytes, self.pool.0.own_zone()),
            false => Vec::new(),
        };
        if wider.is_empty() {
            return attempt(avoid);
        }
        wider.extend(avoid);
        attempt(&wider).or_else(|_| attempt(avoid))
    }

    /// Frees one of the pool's allocations that only this stream's commands name, or hands it back if
    /// that has to wait for their submit.
    pub(crate) fn free(&mut self, allocation: Allocation<S>) -> Result<(), Allocation<S>> {
        // Such a segment serves only those that can take all of it, which nobody can once it is entered.
        if self.pool.0.pages.is_most_of_the_budget(allocation.capacity()) {
            return Err(allocation);
        }
        let segment = allocation.place().segment();
        if !self.entered.contains(&segment) {
            if !self.pool.0.pages.enter(segment, self.id) {
                return Err(allocation);
            }
            self.entered.push(segment);
        }
        Ok(())
    }
}

impl<S: Storage> Drop for Stream<S> {
    fn drop(&mut self) {
        if !self.entered.is_empty() {
            self.entered.iter().for_each(|&segment| self.pool.0.pages.leave(segment));
            self.pool.0.release_above_cap();
        }
    }
}

impl<S: Storage> OffsetPool<S> {
    /// Allocates outside the segments of all streams but `own`.
    #[inline(always)]
    pub(crate) fn allocate_for(
        &self,
        own: Option<StreamId>,
        bytes: u64,
        placement: Placement<'_>,
    ) -> Result<Allocation<S>, AllocError> {
        let allocation = match placement {
            Placement::Apart([]) => self.allocate(bytes)?,
            _ => self.place(bytes, placement)?,
        };
        match placement {
            // A dedicated segment is never a stream's.
            Placement::Apart(avoid) if !self.is_for(own, &allocation) => {
                drop(allocation);
                self.allocate_elsewhere(own, bytes, avoid.to_vec())
            }
            _ => Ok(allocation),
        }
    }

    #[inline(always)]
    fn is_for(&self, own: Option<StreamId>, allocation: &Allocation<S>) -> bool {
        let stream = self.0.pages.stream_in(allocation.place().segment());
        stream.is_none() || stream == own
    }

    #[cold]
    fn allocate_elsewhere(
        &self,
        own: Option<StreamId>,
        bytes: u64,
        mut avoid: Vec<u32>,
    ) -> Result<Allocation<S>, AllocError> {
        // It goes round again only if a stream has entered one more segment.
        loop {
            avoid.extend(self.0.pages.of_other_streams(own));
            let allocation = self.place(bytes, Placement::Apart(&avoid))?;
            if self.is_for(own, &allocation) {
                return Ok(allocation);
            }
            avoid.push(allocation.place().segment());
        }
    }
}

impl<S: Storage> Allocation<S> {
    #[inline]
    pub(crate) fn place(&self) -> Place {
        self.0.place().expect("streams deal in no empty allocation")
    }
}
