//! Which shards the calling thread owns, by pool.
//!
//! Each pool has a *slot*, the lowest number that no other has, from its start to its very end. A
//! thread's entry for a slot is its shard of that pool, or of an earlier one. The earlier pool's
//! shard says `CLOSED` for good, so the check that every visit makes anyway tells them apart.

#![allow(unsafe_code)]

use std::{cell::Cell, ptr::NonNull, sync::atomic::Ordering::Relaxed};

use super::record::{Shard, Visit};
use crate::base::{
    containers::{Array, IdSet, OnceBox},
    error::AllocError,
    sync::{AtomicU32, catch_panic, global, thread_local},
};

type Entry = Cell<Option<NonNull<Shard>>>;

thread_local! {
    /// The first entries of `OWNED`. With no destructor, it is read without a check.
    static NEAR: [Entry; 256] = const { [const { Cell::new(None) }; 256] };
    static OWNED: Owned = const { Owned(Cell::new(None)) };
}

struct Slots {
    next: AtomicU32,
    free: IdSet,
}

global!(static SLOTS: OnceBox<Slots> = OnceBox::new());

fn slots() -> Result<&'static Slots, AllocError> {
    SLOTS.get_or_fill(|| Ok(Slots { next: AtomicU32::new(0), free: IdSet::new() }))
}

/// A slot as the quickest paths know it. All from the last on share an entry that stays empty.
#[derive(Clone, Copy)]
pub(crate) struct NearSlot(pub(crate) u8);

impl NearSlot {
    pub(crate) const NONE: Self = Self(u8::MAX);

    /// Starts a visit, if the thread's shard is at hand and needs no fence.
    #[inline(always)]
    pub(crate) fn visit<'a>(self) -> Option<Visit<'a>> {
        let shard = NEAR
            .try_with(
                #[inline(always)]
                |near| near[usize::from(self.0)].get(),
            )
            .ok()??;
        // SAFETY: an entry keeps its shard alive, and nothing in a visit starts another.
        unsafe { Shard::enter_quickly(shard) }
    }
}

pub(super) struct Slot(u32);

impl Slot {
    pub(super) fn new() -> Result<Self, AllocError> {
        let slots = slots()?;
        let number = slots.free.take(|_| true).unwrap_or_else(|| slots.next.fetch_add(1, Relaxed));
        slots.free.reserve(number).map(|()| Self(number))
    }

    #[inline]
    pub(super) fn near(&self) -> NearSlot {
        u8::try_from(self.0).map_or(NearSlot::NONE, NearSlot)
    }

    /// The thread's entry. There is none once its locals have been destroyed.
    #[inline]
    pub(super) fn get(&self) -> Option<NonNull<Shard>> {
        match self.near().0 {
            u8::MAX => {
                OWNED.try_with(|owned| owned.with(|all| all.get(self.0 as usize)?.get())).ok()?
            }
            near => NEAR.try_with(|entries| entries[usize::from(near)].get()).ok()?,
        }
    }

    /// Makes the thread the owner of the shard that `register` gives, if it can have one.
    pub(super) fn fill(
        &self,
        register: impl FnOnce() -> Option<NonNull<Shard>>,
    ) -> Option<NonNull<Shard>> {
        self.clear();
        let fill = |owned: &Owned| {
            owned.with(|all| {
                if all.len() <= self.0 as usize {
                    let old = |index| Cell::new(all.get(index).and_then(Entry::get));
                    *all = Array::new((self.0 as usize + 1).next_power_of_two(), old).ok()?;
                }
                let shard = register();
                set(all, self.0 as usize, shard);
                shard
            })
        };
        OWNED.try_with(fill).ok()?
    }

    /// Gives up the thread's shard of a pool that is gone, or going.
    pub(super) fn clear(&self) {
        if let Some(shard) = self.get() {
            let _ = OWNED.try_with(|owned| owned.with(|all| set(all, self.0 as usize, None)));
            // SAFETY: the shard was this thread's, and no visit makes or ends a pool.
            unsafe { Shard::disown(shard) };
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Ok(slots) = slots() {
            slots.free.insert(self.0);
        }
    }
}

fn set(all: &[Entry], slot: usize, shard: Option<NonNull<Shard>>) {
    all[slot].set(shard);
    if slot < usize::from(NearSlot::NONE.0) {
        let _ = NEAR.try_with(|near| near[slot].set(shard));
    }
}

/// Every entry of the thread. Dropping it gives the shards up.
struct Owned(Cell<Option<Array<Entry>>>);

impl Owned {
    fn with<R>(&self, work: impl FnOnce(&mut Array<Entry>) -> R) -> R {
        let mut all = self.0.take().unwrap_or_default();
        let result = work(&mut all);
        self.0.set(Some(all));
        result
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let all = self.0.take().unwrap_or_default();
        // First, so that a storage which uses a pool finds no shard that is being given up.
        let _ = NEAR.try_with(|near| near.iter().take(all.len()).for_each(|entry| entry.set(None)));
        for shard in all.iter().filter_map(Entry::get) {
            // Giving up a shard can call a user's storage, and a panic here would abort the process.
            // SAFETY: the shard was this thread's, which is past its last visit.
            let _ = catch_panic(|| unsafe { Shard::disown(shard) });
        }
    }
}
