//! Which shards the calling thread owns, by pool.

#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    marker::PhantomData,
    ptr,
};

use super::{
    cache::Cache,
    shard::{Shard, Visit},
};
use crate::sync::{Arc, catch_panic, thread_local};

/// A pool's name for good: never zero and never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PoolId(u64);

impl PoolId {
    pub(super) fn new() -> Self {
        static NEXT: portable_atomic::AtomicU64 = portable_atomic::AtomicU64::new(1);
        Self(NEXT.fetch_add(1, portable_atomic::Ordering::Relaxed))
    }

    #[inline(always)]
    fn slot(self) -> usize {
        self.0 as usize % RECENT_POOLS
    }

    fn set_recent(self, entry: (PoolId, *const Shard)) {
        let _ = RECENT.try_with(|recent| recent[self.slot()].set(entry));
    }
}

const RECENT_POOLS: usize = 8;
const NO_POOL: (PoolId, *const Shard) = (PoolId(0), ptr::null());

thread_local! {
    /// Some entries of `OWNED` that this thread is not visiting. With no destructor, it is read
    /// without a check.
    static RECENT: [Cell<(PoolId, *const Shard)>; RECENT_POOLS] =
        const { [const { Cell::new(NO_POOL) }; RECENT_POOLS] };
    static OWNED: RefCell<Owned> = const { RefCell::new(Owned { shards: BTreeMap::new(), purge_at: 0 }) };
}

struct Owned {
    shards: BTreeMap<PoolId, Ownership>,
    /// The length at which to look for closed pools next, so that looking costs O(1) a pool.
    purge_at: usize,
}

/// A shard of this thread. Dropping it gives the shard up.
struct Ownership {
    pool: PoolId,
    shard: Arc<Shard>,
}

impl Drop for Ownership {
    fn drop(&mut self) {
        self.pool.set_recent(NO_POOL);
        // SAFETY: the shard is this thread's. It is dropped at thread exit or once abandoned, and a
        // shard is neither during a visit.
        unsafe { self.shard.disown() };
    }
}

/// The calling thread's shard of a pool. It must not be kept past the end of the operation, nor
/// across a storage call by a thread that has no handle to the pool.
#[derive(Clone, Copy)]
pub(crate) struct Local<'a> {
    pool: PoolId,
    shard: &'a Shard,
    not_send: PhantomData<*const ()>,
}

impl<'a> Local<'a> {
    /// # Safety
    ///
    /// `shard` is this thread's entry for `pool`.
    #[inline(always)]
    unsafe fn new(pool: PoolId, shard: *const Shard) -> Self {
        // SAFETY: the entry keeps the shard alive.
        Self { pool, shard: unsafe { &*shard }, not_send: PhantomData }
    }

    /// The shard, if it was used lately.
    #[inline(always)]
    fn recent(pool: PoolId) -> Option<Self> {
        let (id, shard) = RECENT.try_with(|recent| recent[pool.slot()].get()).ok()?;
        // SAFETY: an entry leaves `RECENT` before it leaves `OWNED`.
        (id == pool).then(|| unsafe { Self::new(pool, shard) })
    }

    /// Starts a visit for a hit or a free, if the shard is at hand and needs no fence. The methods of
    /// a [`Visit`] call nothing that could come back to the pool.
    #[inline(always)]
    pub(super) fn glance(pool: PoolId) -> Option<(Self, Visit<'a>)> {
        let local = Self::recent(pool)?;
        // SAFETY: the shard is this thread's, and would not be in `RECENT` during another visit.
        Some((local, unsafe { local.shard.enter_quickly() }?))
    }

    /// The shard, which `register` may supply if there is none yet. There is none to be had while the
    /// thread's locals are being destroyed, nor during a visit to it.
    pub(super) fn find(pool: PoolId, register: &dyn Fn() -> Option<Arc<Shard>>) -> Option<Self> {
        if let Some(local) = Self::recent(pool) {
            return Some(local);
        }
        // Dropped outside the borrow: giving up a shard can free a pool and run a user's code.
        let mut closed = Vec::new();
        let shard = OWNED.try_with(|owned| {
            let mut owned = owned.try_borrow_mut().ok()?;
            if !owned.shards.contains_key(&pool) {
                let shard = register()?;
                closed = owned.purge();
                owned.shards.insert(pool, Ownership { pool, shard });
            }
            let shard = &owned.shards[&pool].shard;
            (!shard.is_visited()).then_some(Arc::as_ptr(shard))
        });
        if !closed.is_empty() {
            drop(closed);
            return Self::find(pool, &|| None);
        }
        let shard = shard.ok()??;
        pool.set_recent((pool, shard));
        // SAFETY: just read from `OWNED`.
        Some(unsafe { Self::new(pool, shard) })
    }

    #[inline(always)]
    pub(crate) fn shard(self) -> &'a Shard {
        self.shard
    }

    /// Runs `work` on the thread's cache, with `true`, or else on one with no room, with `false`.
    /// The work may allocate, and a global allocator may use the pool, so the shard is hidden meanwhile.
    pub(crate) fn visit<R>(local: Option<Self>, work: impl FnOnce(&mut Cache, bool) -> R) -> R {
        // SAFETY: a `Local` stays on the thread that owns its shard, and none is made during a visit.
        match local.and_then(|local| Some((local, unsafe { local.shard.enter() }?))) {
            Some((Self { pool, shard, .. }, mut visit)) => {
                pool.set_recent(NO_POOL);
                let result = visit.with(|cache| work(cache, true));
                pool.set_recent((pool, shard));
                result
            }
            None => work(&mut Cache::default(), false),
        }
    }

    /// After a visit without a handle to the pool: the duty to give up the shard, if the pool has closed.
    #[inline(always)]
    pub(crate) fn farewell(self) -> Option<Farewell> {
        self.shard.is_flagged().then_some(Farewell { pool: self.pool, shard: self.shard })
    }
}

/// Giving up a shard can free it and its pool, so no reference to either may be in use.
#[must_use]
pub(crate) struct Farewell {
    pool: PoolId,
    shard: *const Shard,
}

impl Farewell {
    #[cold]
    #[inline(never)]
    pub(crate) fn say(self) {
        // SAFETY: it comes straight from a `Local`.
        if unsafe { &*self.shard }.is_abandoned() {
            drop(OWNED.try_with(|owned| owned.try_borrow_mut().ok()?.shards.remove(&self.pool)));
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        while let Some((_, ownership)) = self.shards.pop_first() {
            // Giving up a shard can call a user's storage, and a panic here would abort the process.
            let _ = catch_panic(|| drop(ownership));
        }
    }
}

impl Owned {
    fn purge(&mut self) -> Vec<Ownership> {
        if self.shards.len() < self.purge_at {
            return Vec::new();
        }
        let closed: Vec<PoolId> = self
            .shards
            .values()
            .filter(|own| own.shard.is_abandoned())
            .map(|own| own.pool)
            .collect();
        let closed = closed.iter().filter_map(|pool| self.shards.remove(pool)).collect();
        self.purge_at = 2 * self.shards.len();
        closed
    }
}
