//! Statistics and snapshots of an engine.

use std::sync::atomic::Ordering::Relaxed;

use super::{Engine, HANDLES};
use crate::{
    snapshot::Snapshot,
    stats::{Readings, Stats},
    storage::Storage,
};

impl<S: Storage> Engine<S> {
    pub(crate) fn stats(&self) -> Stats {
        let (blocks, runs) = self.shards.held_bytes();
        let pins = self.counters.pins.load(Relaxed);
        // The handles' weight is missing in a closed pool, and may be dented in a busy one.
        let out = if pins > HANDLES / 2 { pins.saturating_sub(HANDLES) } else { pins };
        Readings {
            totals: self.shards.totals(),
            lent_bytes: out.saturating_sub(blocks + runs),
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
