//! Moving memory down: from buffers to caches, from caches to slabs and pages, and to the storage.
//!
//! A function here that returns a number returns pins, which the caller must give up.

use super::{Engine, lease::Piece};
use crate::{
    classes::Block,
    pages::Run,
    shards::{Cache, Local, Reach, RunCache},
    storage::Storage,
};

impl<S: Storage> Engine<S> {
    /// Gives every idle page back to the storage, and returns their bytes.
    pub(crate) fn trim(&self) -> u64 {
        self.recover();
        let released = self.pages.trim();
        self.pages.storage.flush();
        released
    }

    /// Empties every cache that is not in use at this moment.
    pub(super) fn recover(&self) {
        self.pages.storage.flush();
        self.shards.revoke(Reach::All, |cache| self.unpin(self.drain(cache)));
    }

    /// Empties the calling thread's cache, and returns what it held, already unpinned.
    pub(super) fn drain_own(&self, local: Option<Local<'_>>) -> u64 {
        let bytes = self.with_cache(local, |cache| self.drain(cache));
        self.unpin(bytes);
        bytes
    }

    /// Empties the caches that dead threads left, and says whether they held anything.
    pub(super) fn inherit(&self) -> bool {
        let mut bytes = 0;
        self.shards.revoke(Reach::Dead, |cache| bytes += self.drain(cache));
        self.unpin(bytes);
        bytes > 0
    }

    /// Takes the runs out of other threads' caches, unless they are too few to be worth a system
    /// call beside a request for `bytes`.
    pub(super) fn steal_runs(&self, bytes: u64) -> bool {
        let cached = self.shards.run_bytes();
        if cached == 0 || cached < bytes.min(self.pages.budget.reserved() / 16) {
            return false;
        }
        self.shards.revoke(Reach::Runs, |cache| self.unpin(self.drain_runs(&mut cache.runs)));
        true
    }

    /// Puts a piece in the cache, after making room, or else in the shared layers.
    pub(super) fn put(&self, cache: &mut Cache, piece: Piece) -> u64 {
        match piece {
            Piece::Block(block) => {
                let class = block.id.class();
                let shed = cache.make_room(class, |blocks| self.free_blocks(blocks));
                let Err(block) = cache.push(class, block) else { return shed };
                self.free_blocks([block]);
                shed + self.slabs.sizes.block_bytes(class)
            }
            Piece::Run(run) => {
                let Err(run) = cache.runs.put_widening(run) else { return 0 };
                let drained = self.drain_runs(&mut cache.runs);
                drained + cache.runs.put(run).map_or_else(|run| self.give_back(run), |()| 0)
            }
        }
    }

    pub(super) fn drain(&self, cache: &mut Cache) -> u64 {
        cache.drain_blocks(|blocks| self.free_blocks(blocks)) + self.drain_runs(&mut cache.runs)
    }

    fn drain_runs(&self, runs: &mut RunCache) -> u64 {
        runs.drain(|run| self.pages.give_back(run))
    }

    pub(super) fn give_back(&self, run: Run) -> u64 {
        let bytes = run.bytes;
        self.pages.give_back(run);
        bytes
    }

    /// Returns blocks to their slabs, and emptied slabs to the pages.
    pub(super) fn free_blocks(&self, blocks: impl IntoIterator<Item = Block>) {
        self.slabs.free(blocks, |run| self.pages.give_back(run));
    }

    /// Releases idle pages above the cap on them, or all of them once the pool has no handle.
    pub(super) fn release_excess(&self) {
        let cap = if self.shards.is_closed() { Some(0) } else { self.max_idle_bytes };
        if let Some(excess @ 1..) = cap.map(|cap| self.pages.idle_bytes().saturating_sub(cap)) {
            self.pages.release(excess);
        }
    }
}
