//! What an engine can say about itself.

use std::sync::atomic::Ordering::Relaxed;

use super::state::Engine;
use crate::{pages::SegmentView, shard::Totals, slab::SlabView, storage::Storage};

/// Counters read one after another, which need not agree while threads are at work.
pub(crate) struct Readings {
    pub(crate) allocations: u64,
    pub(crate) misses: u64,
    pub(crate) returns: u64,
    pub(crate) failures: u64,
    pub(crate) live_bytes: u64,
    /// With the padding.
    pub(crate) lent_bytes: u64,
    pub(crate) reserved_bytes: u64,
    pub(crate) peak_reserved_bytes: u64,
    pub(crate) metadata_bytes: u64,
}

impl<S: Storage> Engine<S> {
    pub(crate) fn readings(&self) -> Readings {
        let Totals { allocations, misses, returns, live_bytes, lent_bytes } =
            self.shards.totals(self.slabs.sizes.all());
        Readings {
            allocations,
            misses,
            returns,
            live_bytes: live_bytes.max(0) as u64,
            lent_bytes: lent_bytes.max(0) as u64,
            failures: self.shared.failures.load(Relaxed),
            reserved_bytes: self.pages.budget.reserved(),
            peak_reserved_bytes: self.pages.budget.peak(),
            metadata_bytes: size_of::<Self>() as u64
                + self.pages.metadata_bytes()
                + self.slabs.metadata_bytes()
                + self.shards.metadata_bytes(),
        }
    }

    /// Empties the heaps first, since what they hold would look live.
    pub(crate) fn views(
        &self,
    ) -> (impl Iterator<Item = SegmentView>, impl Iterator<Item = SlabView>) {
        let _in_flight = self.in_flight();
        self.pages.storage.flush();
        self.empty_all_heaps();
        (self.pages.views(), self.slabs.views())
    }
}
