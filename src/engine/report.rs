//! Statistics and snapshots of an engine.

use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use crate::{
    snapshot::Snapshot,
    stats::{Readings, Stats},
    storage::Storage,
};

impl<S: Storage> Engine<S> {
    pub(crate) fn stats(&self) -> Stats {
        Readings {
            totals: self.shards.totals(),
            misses: self.counters.misses.load(Relaxed),
            failures: self.counters.failures.load(Relaxed),
            budget: &self.pages.budget,
            metadata_bytes: size_of::<Self>() as u64
                + self.pages.metadata_bytes()
                + self.slabs.metadata_bytes()
                + self.shards.metadata_bytes(),
        }
        .reconcile()
    }

    /// Empties the caches first, since what they hold would look live.
    pub(crate) fn snapshot(&self) -> Snapshot {
        self.recover();
        Snapshot::new(&self.slabs.sizes, self.pages.views(), self.slabs.views())
    }
}
