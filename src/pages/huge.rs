//! A segment as the storage's huge-page policy sees it: in bytes, and without the bitmap.

use std::ops::Range;

use super::{budget::Budget, geometry::Geometry, run::Place, segment::Claim};
use crate::storage::{Storage, huge::SegmentPages};

pub(super) struct PolicyView<'a, S: Storage> {
    pub(super) storage: &'a S,
    pub(super) geometry: &'a Geometry,
    pub(super) budget: &'a Budget,
    /// Any claim in the segment, which keeps it open.
    pub(super) claim: &'a Claim<'a, S::Segment>,
}

impl<'a, S: Storage> SegmentPages for PolicyView<'a, S> {
    type Claim = Claim<'a, S::Segment>;

    fn position(&self) -> u64 {
        Place::new(self.claim.segment().id(), 0).0
    }

    fn page_bytes(&self) -> u64 {
        self.geometry.page_bytes
    }

    fn reserved_bytes(&self) -> u64 {
        self.budget.reserved()
    }

    fn uncommitted(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let runs = self.claim.segment().bitmap().uncommitted_runs(self.geometry.page_range(range));
        runs.map(|pages| self.geometry.byte_range(pages))
    }

    fn claim_uncommitted(&self, range: Range<u64>) -> Option<Self::Claim> {
        self.claim.segment().claim_uncommitted(self.geometry.page_range(range))
    }

    fn commit_uncounted(&self, range: Range<u64>) -> bool {
        self.storage.commit(self.claim.resource(), range).is_ok()
    }

    fn decommit_uncounted(&self, range: Range<u64>) {
        _ = self.storage.decommit(self.claim.resource(), range);
    }
}
