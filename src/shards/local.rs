//! Which shards the calling thread owns, by pool.

#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ptr,
};

use super::shard::{Shard, Visit};
use crate::sync::{Arc, thread_local};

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
}

const RECENT_POOLS: usize = 8;
const NO_POOL: (PoolId, *const Shard) = (PoolId(0), ptr::null());

thread_local! {
    /// Some entries of `OWNED`. With no destructor, it is read without a check.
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
        let _ = RECENT.try_with(|recent| recent[self.pool.slot()].set(NO_POOL));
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
    not_send: std::marker::PhantomData<*const ()>,
}

impl<'a> Local<'a> {
    /// # Safety
    ///
    /// `shard` is this thread's entry for `pool`, which is alive.
    #[inline(always)]
    unsafe fn new(pool: PoolId, shard: *const Shard) -> Self {
        // SAFETY: both the pool and this thread keep the shard alive.
        Self { pool, shard: unsafe { &*shard }, not_send: std::marker::PhantomData }
    }

    /// The shard, if it was used lately.
    #[inline(always)]
    pub(super) fn recent(pool: PoolId) -> Option<Self> {
        let (id, shard) = RECENT.try_with(|recent| recent[pool.slot()].get()).ok()?;
        // SAFETY: an entry leaves `RECENT` before it leaves `OWNED`.
        (id == pool).then(|| unsafe { Self::new(pool, shard) })
    }

    /// The shard, which `register` may supply if there is none yet. There is none to be had while the
    /// thread's locals are being destroyed.
    pub(super) fn find(pool: PoolId, register: &dyn Fn() -> Option<Arc<Shard>>) -> Option<Self> {
        if let Some(local) = Self::recent(pool) {
            return Some(local);
        }
        // Dropped last, outside the borrow: giving up a shard can free a pool and run a user's code.
        let mut closed = Vec::new();
        let shard = OWNED.try_with(|owned| {
            let mut owned = owned.try_borrow_mut().ok()?;
            if !owned.shards.contains_key(&pool) {
                let shard = register()?;
                closed = owned.purge();
                owned.shards.insert(pool, Ownership { pool, shard });
            }
            Some(Arc::as_ptr(&owned.shards[&pool].shard))
        });
        let shard = shard.ok()??;
        if !closed.is_empty() {
            drop(closed);
            return Self::find(pool, &|| None);
        }
        let _ = RECENT.try_with(|recent| recent[pool.slot()].set((pool, shard)));
        // SAFETY: just read from `OWNED`.
        Some(unsafe { Self::new(pool, shard) })
    }

    #[inline(always)]
    pub(crate) fn shard(self) -> &'a Shard {
        self.shard
    }

    #[inline(always)]
    pub(crate) fn enter(self) -> Option<Visit<'a>> {
        // SAFETY: a `Local` stays on the thread that owns its shard.
        unsafe { self.shard.enter() }
    }

    /// After a visit without a handle to the pool: the duty to give up the shard, if the pool has closed.
    #[inline(always)]
    pub(crate) fn farewell(self) -> Option<Farewell> {
        self.shard.is_abandoned().then_some(Farewell(self.pool))
    }
}

/// Giving up a shard can free it and its pool, so no reference to either may be in use.
#[must_use]
pub(crate) struct Farewell(pub(super) PoolId);

impl Farewell {
    #[cold]
    pub(crate) fn say(self) {
        drop(OWNED.try_with(|owned| {
            let shards = &mut owned.try_borrow_mut().ok()?.shards;
            shards.get(&self.0)?.shard.is_abandoned().then(|| shards.remove(&self.0))
        }));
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
