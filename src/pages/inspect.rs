//! Reading the state of the pages, for reports and for finding a run by its address.

use std::ops::Range;

use super::{Address, Pages, Place, summary::Want};
use crate::storage::Storage;

/// What a stretch of free pages is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PageState {
    Idle,
    Unbacked,
}

/// One segment, as it stood while it was read.
pub(crate) struct SegmentView {
    pub(crate) id: u32,
    pub(crate) bytes: u64,
    /// The byte ranges that are not taken.
    pub(crate) free: Vec<(Range<u64>, PageState)>,
}

impl<S: Storage> Pages<S> {
    pub(crate) fn views(&self) -> impl Iterator<Item = SegmentView> {
        self.segments.iter().filter_map(|(id, segment)| {
            let (bitmap, pages) = (&segment.bitmap, segment.pages());
            let mut free = Vec::new();
            for run in bitmap.free_runs(0..pages, Want::Free) {
                for (backed, state) in [(true, PageState::Idle), (false, PageState::Unbacked)] {
                    let stretches = bitmap.stretches(run.clone(), backed);
                    free.extend(stretches.map(|pages| (self.byte_range(&pages), state)));
                }
            }
            (pages > 0).then(|| SegmentView { id, bytes: self.geometry.bytes(pages), free })
        })
    }

    /// The place of a host address, if it lies in a segment. Needs `keeps_segments`.
    pub(crate) fn locate(&self, address: Address) -> Option<Place> {
        self.segments.iter().find_map(|(id, segment)| {
            // A segment that is just being opened may show its size before its address.
            let base = std::ptr::NonNull::new(segment.base().0)?;
            let offset = address.0.addr().wrapping_sub(base.addr().get()) as u64;
            (offset < self.geometry.bytes(segment.pages())).then(|| Place::new(id, offset))
        })
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        let bitmaps = self.segments.iter().map(|(_, segment)| segment.bitmap.metadata_bytes());
        self.segments.metadata_bytes() + bitmaps.sum::<u64>()
    }
}
