//! Reading the state of the pages, for reports.

use std::ops::Range;

use super::{map::Pages, summary::Want};
use crate::storage::Storage;

/// What a stretch of free pages is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PageState {
    Idle,
    Uncommitted,
}

/// One segment, as it stood while it was read.
pub(crate) struct SegmentView {
    pub(crate) id: u32,
    pub(crate) bytes: u64,
    /// The byte ranges that nobody holds.
    pub(crate) free: Vec<(Range<u64>, PageState)>,
}

impl<S: Storage> Pages<S> {
    pub(crate) fn views(&self) -> impl Iterator<Item = SegmentView> {
        self.segments.iter().filter_map(|(id, segment)| {
            let (bitmap, pages) = (&segment.bitmap, segment.pages());
            let idle = bitmap.free_runs(0..pages, Want::Idle).map(|run| (run, PageState::Idle));
            let uncommitted =
                bitmap.stretches(0..pages, false).map(|run| (run, PageState::Uncommitted));
            let free = idle
                .chain(uncommitted)
                .map(|(run, state)| (self.byte_range(&run), state))
                .collect();
            (pages > 0).then(|| SegmentView { id, bytes: self.geometry.bytes(pages), free })
        })
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        let bitmaps = self.segments.iter().map(|(_, segment)| {
            segment.bitmap.metadata_bytes() + segment.last_tenants.metadata_bytes()
        });
        self.segments.metadata_bytes()
            + self.shared.metadata_bytes()
            + self.vacant.metadata_bytes()
            + bitmaps.sum::<u64>()
    }
}
