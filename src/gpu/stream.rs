//! Stream-ordered allocation: memory that a command list has finished with serves its later commands,
//! before any of them is submitted.
//!
//! A stream frees such memory into the pool as usual, where it coalesces. Anybody else who got it could
//! have it overwritten by the commands that are still to come. So the stream reserves a segment before
//! its first free there, and ends the reservation when its commands are submitted. Meanwhile:
//!
//! - whoever else is given memory there sees the reservation, which came before the free, and asks again;
//! - the segment is not released, even if it is empty.

use std::{
    num::NonZeroU64,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{
    api::offset_pool::{Allocation, OffsetPool},
    base::{
        error::AllocError,
        settings::{BLOCK_BYTES, OVERSIZED},
    },
    pool::Placement,
    storage::Storage,
};

/// No two streams have the same.
pub(crate) type StreamId = NonZeroU64;

pub(crate) fn new_stream_id() -> StreamId {
    static TAKEN: AtomicU64 = AtomicU64::new(0);
    StreamId::MIN.saturating_add(TAKEN.fetch_add(1, Relaxed))
}

/// Dropping it says that its commands have been submitted, or never will be.
pub(crate) struct Stream<S: Storage> {
    pub(crate) pool: OffsetPool<S>,
    id: StreamId,
    reserved_segments: Vec<u32>,
}

impl<S: Storage> Stream<S> {
    pub(crate) fn new(pool: OffsetPool<S>, id: StreamId) -> Self {
        Self { pool, id, reserved_segments: Vec::new() }
    }

    /// Memory that only this stream's commands may touch until they are submitted, in none of the
    /// segments in `avoid`.
    pub(crate) fn allocate(&self, bytes: u64, avoid: &[u32]) -> Result<Allocation<S>, AllocError> {
        let attempt = |avoid| allocate(&self.pool, Some(self.id), bytes, Placement::Apart(avoid));
        let mut avoid_if_possible = self.oversized_segments(bytes);
        if avoid_if_possible.is_empty() {
            return attempt(avoid);
        }
        avoid_if_possible.extend(avoid);
        attempt(&avoid_if_possible).or_else(|_| attempt(avoid))
    }

    /// The segments that an intermediate of `bytes` had better leave to larger ones.
    fn oversized_segments(&self, bytes: u64) -> Vec<u32> {
        let pages = self.pool.handle().pages();
        if bytes <= BLOCK_BYTES || pages.budget().headroom() < bytes {
            return Vec::new();
        }
        let usual_bytes = self.pool.handle().next_segment_bytes();
        let most_bytes = bytes.max(usual_bytes).saturating_mul(OVERSIZED);
        let oversized = pages.segment_sizes().filter(|&(_, bytes)| bytes > most_bytes);
        oversized.map(|(segment, _)| segment).collect()
    }

    /// Frees one of the pool's allocations that only this stream's commands name, or hands it back if
    /// that has to wait for their submit.
    pub(crate) fn free(&mut self, allocation: Allocation<S>) -> Result<(), Allocation<S>> {
        // Its segment would stay, although its account is no longer charged for it.
        if allocation.has_own_segment() {
            return Err(allocation);
        }
        let segment = segment_of(&allocation);
        if !self.reserved_segments.contains(&segment) {
            if !self.pool.handle().pages().reserve_segment(segment, self.id) {
                return Err(allocation);
            }
            self.reserved_segments.push(segment);
        }
        Ok(())
    }
}

impl<S: Storage> Drop for Stream<S> {
    fn drop(&mut self) {
        if self.reserved_segments.is_empty() {
            return;
        }
        for &segment in &self.reserved_segments {
            self.pool.handle().pages().unreserve_segment(segment);
        }
        self.pool.handle().release_above_cap();
    }
}

/// Allocates outside the segments that any stream but `own` has reserved.
#[inline(always)]
pub(crate) fn allocate<S: Storage>(
    pool: &OffsetPool<S>,
    own: Option<StreamId>,
    bytes: u64,
    placement: Placement<'_>,
) -> Result<Allocation<S>, AllocError> {
    let allocation = match placement {
        Placement::Apart([]) => pool.allocate(bytes)?,
        _ => pool.place(bytes, placement)?,
    };
    match placement {
        // A reserved segment is never given out as a dedicated one.
        Placement::Apart(avoid) if !may_use(pool, own, segment_of(&allocation)) => {
            drop(allocation);
            allocate_elsewhere(pool, own, bytes, avoid.to_vec())
        }
        _ => Ok(allocation),
    }
}

#[cold]
fn allocate_elsewhere<S: Storage>(
    pool: &OffsetPool<S>,
    own: Option<StreamId>,
    bytes: u64,
    mut avoid: Vec<u32>,
) -> Result<Allocation<S>, AllocError> {
    // It goes round again only if a stream has reserved one more segment.
    loop {
        let segments = pool.handle().pages().segment_sizes().map(|(segment, _)| segment);
        avoid.extend(segments.filter(|&segment| !may_use(pool, own, segment)));
        let allocation = pool.place(bytes, Placement::Apart(&avoid))?;
        if may_use(pool, own, segment_of(&allocation)) {
            return Ok(allocation);
        }
        avoid.push(segment_of(&allocation));
    }
}

#[inline(always)]
fn may_use<S: Storage>(pool: &OffsetPool<S>, own: Option<StreamId>, segment: u32) -> bool {
    let reserved_by = pool.handle().pages().reserved_by(segment);
    reserved_by.is_none() || reserved_by == own
}

#[inline]
fn segment_of<S: Storage>(allocation: &Allocation<S>) -> u32 {
    allocation.place().expect("streams deal in no empty allocation").segment()
}
