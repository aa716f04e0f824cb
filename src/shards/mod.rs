//! Per-thread caches and counters, and the list of them that a pool keeps.

mod cache;
mod local;
mod runs;
mod shard;
mod tally;

use std::{
    ptr,
    sync::atomic::Ordering::{Relaxed, SeqCst},
};

pub(crate) use self::{
    cache::{Cache, CacheLimits},
    local::{Farewell, Local},
    runs::{BATCH_BYTES, RunCache},
    shard::{Home, Visit},
    tally::{Bytes, Tally, Totals, Writers},
};
use self::{
    local::PoolId,
    shard::{Needs, Shard},
};
use crate::{
    meta::Table,
    sync::{Arc, AtomicBool, fence, membarrier},
};

/// How many shards a revoker flags for each fence.
const REVOKE_BATCH: usize = if cfg!(loom) { 4 } else { 64 };

/// Which caches to revoke, among those that hold something.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    /// Those of threads that have exited, which takes no system call.
    Dead,
    /// Those that hold runs.
    Runs,
    All,
}

pub(crate) struct Shards {
    id: PoolId,
    closed: AtomicBool,
    records: Table<Arc<Shard>>,
    /// For threads that have no shard.
    strays: Tally,
}

impl Shards {
    pub(crate) fn new() -> Self {
        membarrier::prepare();
        Self {
            id: PoolId::new(),
            closed: AtomicBool::new(false),
            records: Table::new(),
            strays: Tally::new(),
        }
    }

    /// Starts a short visit to the calling thread's cache, if that is at hand.
    #[inline(always)]
    pub(crate) fn glance<'a>(&self) -> Option<(Local<'a>, Visit<'a>)> {
        Local::glance(self.id)
    }

    /// The calling thread's shard, which is made if need be and if possible.
    pub(crate) fn local<'a>(&self, home: Home) -> Option<Local<'a>> {
        let local = Local::find(self.id, &|| self.register(home))?;
        local.shard().keep_revocable();
        Some(local)
    }

    fn register(&self, home: Home) -> Option<Arc<Shard>> {
        if self.closed.load(Relaxed) {
            return None;
        }
        if let Some(vacant) = self.iter().find(|shard| shard.adopt()) {
            return Some(Arc::clone(vacant));
        }
        let (_, shard) = self.records.push(Arc::new(Shard::new(home))).ok()?;
        // Pairs with the fence in `close`: it sees this record, or this thread sees the flag.
        fence(SeqCst);
        (!self.closed.load(Relaxed)).then(|| Arc::clone(shard))
    }

    /// The most threads that have used the pool at once.
    pub(crate) fn count(&self) -> u64 {
        self.records.len().into()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// The tally that the calling thread writes.
    pub(crate) fn tally<'a>(&'a self, local: Option<Local<'a>>) -> (&'a Tally, Writers) {
        local.map_or((&self.strays, Writers::Many), |local| (&local.shard().tally, Writers::One))
    }

    fn iter(&self) -> impl Iterator<Item = &Arc<Shard>> {
        self.records.iter().map(|(_, shard)| shard)
    }

    pub(crate) fn totals(&self) -> Totals {
        self.iter()
            .fold(self.strays.add_to(Totals::default()), |sum, shard| shard.tally.add_to(sum))
    }

    /// The bytes of the runs in all caches.
    pub(crate) fn run_bytes(&self) -> u64 {
        self.iter().map(|shard| shard.run_bytes()).sum()
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        self.records.metadata_bytes() + self.iter().map(|shard| shard.metadata_bytes()).sum::<u64>()
    }

    /// Calls `drain` on each cache within `reach`, except those whose owner is in the middle of an
    /// operation.
    #[allow(unsafe_code)]
    pub(crate) fn revoke(&self, reach: Reach, mut drain: impl FnMut(&mut Cache)) {
        let holds = |shard: &&Arc<Shard>| match reach {
            Reach::Dead if !shard.is_vacant() => false,
            Reach::Runs => shard.run_bytes() > 0,
            Reach::Dead | Reach::All => shard.run_bytes() > 0 || shard.may_hold_blocks(),
        };
        let locks = self
            .iter()
            .filter(holds)
            .filter_map(|shard| shard.lock().map(|(lock, needs)| (&**shard, needs, lock)));
        // SAFETY: `for_quiet` passes on only shards whose owner is out and will see the lock.
        self.for_quiet(locks, |lock| unsafe { lock.with(&mut drain) });
    }

    /// Ends all caching, and hands each cache to `take_back`, except those that their owner will.
    #[allow(unsafe_code)]
    pub(crate) fn close(&self, mut take_back: impl FnMut(Cache)) -> Option<Farewell> {
        self.closed.store(true, Relaxed);
        fence(SeqCst);
        let shards = self.iter().map(|shard| (&**shard, shard.close(), shard));
        self.for_quiet(shards, |shard| {
            // Whoever else has the lock is the owner, emptying the cache.
            if let Some((lock, _)) = shard.lock() {
                // SAFETY: the owner is out, and will see that the shard is closed.
                take_back(unsafe { lock.with(std::mem::take) });
            }
        });
        Local::find(self.id, &|| None)?.farewell()
    }

    /// Fences after `flagged` has set a flag in each shard, and calls `each` for the quiet ones.
    fn for_quiet<'a, T>(
        &self,
        flagged: impl Iterator<Item = (&'a Shard, Needs, T)>,
        mut each: impl FnMut(T),
    ) {
        let own = Local::find(self.id, &|| None)
            .map_or(ptr::null(), |local| ptr::from_ref(local.shard()));
        let mut flagged = flagged
            .map(|(shard, needs, item)| {
                (shard, needs == Needs::Membarrier && !ptr::eq(shard, own), item)
            })
            .fuse();
        loop {
            let batch: [_; REVOKE_BATCH] = std::array::from_fn(|_| flagged.next());
            if batch[0].is_none() {
                return;
            }
            fence(SeqCst);
            let fenced =
                batch.iter().flatten().any(|(_, remote, _)| *remote) && membarrier::heavy();
            for (shard, remote, item) in batch.into_iter().flatten() {
                if (fenced || !remote) && shard.is_quiet() {
                    each(item);
                }
            }
        }
    }
}
