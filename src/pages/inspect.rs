//! Reading the state of the pages, for reports.

use std::ops::Range;

use super::{map::Pages, summary::Want};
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

    pub(crate) fn metadata_bytes(&self) -> u64 {
        let bitmaps = self.segments.iter().map(|(_, segment)| segment.bitmap.metadata_bytes());
        self.segments.metadata_bytes()
            + self.shared.metadata_bytes()
            + self.vacant.metadata_bytes()
            + bitmaps.sum::<u64>()
    }
}
