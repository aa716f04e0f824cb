//! A segment as the storage's huge-page policy sees it: in bytes, and without the bitmap.

use std::ops::Range;

use super::{budget::Budget, geometry::Geometry, run::Place, segment::Segment};
use crate::storage::huge::SegmentPages;

pub(super) struct PolicyView<'a, T> {
    pub(super) geometry: &'a Geometry,
    pub(super) budget: &'a Budget,
    /// The caller has a claim in it, which keeps it open.
    pub(super) segment: &'a Segment<T>,
}

impl<T> SegmentPages for PolicyView<'_, T> {
    fn position(&self) -> u64 {
        Place::new(self.segment.id(), 0).0
    }

    fn page_bytes(&self) -> u64 {
        self.geometry.page_bytes
    }

    fn reserved_bytes(&self) -> u64 {
        self.budget.reserved()
    }

    fn uncommitted(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let runs = self.segment.bitmap().uncommitted_runs(self.geometry.page_range(range));
        runs.map(|pages| self.geometry.byte_range(pages))
    }
}
