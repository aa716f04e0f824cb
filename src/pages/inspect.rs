//! Reading the state of the pages, for reports.

use std::ops::Range;

use super::{geometry::Geometry, segment::Segment, summary::Want};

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

impl SegmentView {
    /// `None` for a vacant record.
    pub(super) fn of<T>(segment: &Segment<T>, geometry: &Geometry) -> Option<Self> {
        let pages = segment.pages();
        if pages == 0 {
            return None;
        }
        let mut free = Vec::new();
        for run in segment.bitmap().free_runs(0..pages, Want::Idle) {
            free.push((geometry.byte_range(run), PageState::Idle));
        }
        for run in segment.bitmap().uncommitted_runs(0..pages) {
            free.push((geometry.byte_range(run), PageState::Uncommitted));
        }
        Some(Self { id: segment.id(), bytes: geometry.bytes(pages), free })
    }
}
