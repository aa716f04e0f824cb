//! Which stream has freed memory early in which segment. `api/stream.rs` has the protocol.

#![cfg_attr(not(any(feature = "wgpu-30", feature = "wgpu-31")), allow(dead_code))]

use std::{
    num::NonZeroU64,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::{
    map::Pages,
    segment::{Segment, Zone},
};
use crate::{policy::OVERSIZED, storage::Storage};

/// No two streams of a process have the same.
pub(crate) type StreamId = NonZeroU64;

impl<T> Segment<T> {
    pub(super) fn stream(&self) -> Option<StreamId> {
        // Pairs with `leave`: the stream's commands were submitted before the next user's.
        StreamId::new(self.stream.load(Acquire))
    }
}

impl<S: Storage> Pages<S> {
    /// The stream that has a segment to itself.
    #[inline]
    pub(crate) fn stream_in(&self, segment: u32) -> Option<StreamId> {
        self.segments[segment].stream()
    }

    /// The segments that streams other than `own` have to themselves.
    pub(crate) fn of_other_streams(&self, own: Option<StreamId>) -> impl Iterator<Item = u32> {
        let is_anothers = move |stream| Some(stream) != own;
        let segments = self.shared_segments();
        segments.filter(move |segment| segment.stream().is_some_and(is_anothers)).map(|it| it.id)
    }

    /// Gives a stream a segment in which it holds a page, unless another has it. Every thread takes
    /// blocks from the segments for slabs, so no stream gets those.
    pub(crate) fn enter(&self, segment: u32, stream: StreamId) -> bool {
        let segment = &self.segments[segment];
        // A later load of this mark still pairs with the last `leave`, through its release sequence.
        segment.zone() != Zone::SLABS
            && segment.stream.compare_exchange(0, stream.get(), Relaxed, Relaxed).is_ok()
    }

    /// The segments that a run of `bytes` for `zone` had better leave to larger ones.
    pub(crate) fn oversized(&self, bytes: u64, zone: Zone) -> Vec<u32> {
        let most_bytes = bytes.max(self.segment_bytes(zone)).saturating_mul(OVERSIZED);
        let segments = self.shared_segments().filter(|_| self.budget.headroom() >= bytes);
        segments.filter(|it| self.geometry.bytes(it.pages()) > most_bytes).map(|it| it.id).collect()
    }

    pub(crate) fn leave(&self, segment: u32) {
        self.segments[segment].stream.store(0, Release);
    }
}
