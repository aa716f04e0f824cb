//! Finding the calling thread's state in a pool.
//!
//! Each pool has a *slot*, the lowest number that no other pool has, from its start to its very end. A
//! thread's entry for a slot is its state in that pool, or in an earlier pool that had the slot. The
//! earlier pool's state says `CLOSED` for good, so the check that every critical section makes anyway tells
//! them apart.

#![allow(unsafe_code)]

use std::{cell::Cell, ptr::NonNull, sync::atomic::Ordering::Relaxed};

use super::state::{CriticalSection, ThreadState};
use crate::base::{
    containers::{Array, IdSet, OnceBox},
    error::AllocError,
    sync::{AtomicU32, catch_panic, global, thread_local},
};

type Entry = Cell<Option<NonNull<ThreadState>>>;

thread_local! {
    /// A copy of the first entries of `ALL`. Having no destructor, it is read without a check.
    static QUICK: [Entry; 256] = const { [const { Cell::new(None) }; 256] };
    static ALL: Entries = const { Entries(Cell::new(None)) };
}

struct Slots {
    next: AtomicU32,
    free: IdSet,
}

global!(static SLOTS: OnceBox<Slots> = OnceBox::new());

fn slots() -> Result<&'static Slots, AllocError> {
    SLOTS.get_or_fill(|| Ok(Slots { next: AtomicU32::new(0), free: IdSet::new() }))
}

/// A slot as the hit paths know it: in one byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct QuickSlot(pub(crate) u8);

impl QuickSlot {
    /// Stands for every slot from 255 on. Its entry stays empty, so every hit that tries it fails.
    pub(crate) const NONE: Self = Self(u8::MAX);

    /// Starts a critical section, if the thread has a state here that needs no fence.
    #[inline(always)]
    pub(crate) fn enter<'a>(self) -> Option<CriticalSection<'a>> {
        let thread = self.get()?;
        // SAFETY: an entry keeps its state alive, and nothing in a critical section starts another.
        unsafe { ThreadState::enter_quickly(thread) }
    }

    #[inline(always)]
    fn get(self) -> Option<NonNull<ThreadState>> {
        let entry = QUICK.try_with(
            #[inline(always)]
            |entries| entries[usize::from(self.0)].get(),
        );
        entry.unwrap_or(None)
    }
}

pub(super) struct Slot(u32);

impl Slot {
    pub(super) fn new() -> Result<Self, AllocError> {
        let slots = slots()?;
        let number = slots.free.take(|_| true).unwrap_or_else(|| slots.next.fetch_add(1, Relaxed));
        slots.free.reserve(number)?;
        Ok(Self(number))
    }

    #[inline]
    pub(super) fn quick(&self) -> QuickSlot {
        u8::try_from(self.0).map_or(QuickSlot::NONE, QuickSlot)
    }

    /// The thread's entry. There is none once its thread-locals have been destroyed.
    #[inline]
    pub(super) fn get(&self) -> Option<NonNull<ThreadState>> {
        if self.quick() == QuickSlot::NONE { self.get_slowly() } else { self.quick().get() }
    }

    #[cold]
    fn get_slowly(&self) -> Option<NonNull<ThreadState>> {
        ALL.try_with(|entries| entries.with(|all| all.get(self.0 as usize)?.get())).unwrap_or(None)
    }

    /// Makes the thread the owner of the state that `register` gives, if it can have one.
    pub(super) fn fill(&self, register: impl FnOnce() -> Option<NonNull<ThreadState>>) {
        self.clear();
        let slot = self.0 as usize;
        let fill = |all: &mut Array<Entry>| {
            if all.len() <= slot {
                let old = |index| Cell::new(all.get(index).and_then(Entry::get));
                let Ok(longer) = Array::new((slot + 1).next_power_of_two(), old) else { return };
                *all = longer;
            }
            set(all, slot, register());
        };
        _ = ALL.try_with(|entries| entries.with(fill));
    }

    /// Leaves the thread without an entry, and its state as it is.
    pub(super) fn forget(&self) {
        if self.get().is_some() {
            _ = ALL.try_with(|entries| entries.with(|all| set(all, self.0 as usize, None)));
        }
    }

    /// Gives up the thread's state in a pool that is gone, or going.
    pub(super) fn clear(&self) {
        if let Some(thread) = self.get() {
            self.forget();
            // SAFETY: the state was this thread's, and no critical section makes or ends a pool.
            unsafe { ThreadState::disown(thread) };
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

fn set(all: &[Entry], slot: usize, thread: Option<NonNull<ThreadState>>) {
    all[slot].set(thread);
    if slot < usize::from(QuickSlot::NONE.0) {
        _ = QUICK.try_with(|entries| entries[slot].set(thread));
    }
}

/// Every entry of the thread. Dropping it gives the states up.
struct Entries(Cell<Option<Array<Entry>>>);

impl Entries {
    fn with<R>(&self, work: impl FnOnce(&mut Array<Entry>) -> R) -> R {
        let mut all = self.0.take().unwrap_or_default();
        let result = work(&mut all);
        self.0.set(Some(all));
        result
    }
}

impl Drop for Entries {
    fn drop(&mut self) {
        let all = self.0.take().unwrap_or_default();
        // This comes first, so that a storage which uses a pool finds no state that is being given up.
        _ = QUICK.try_with(|entries| {
            for entry in entries.iter().take(all.len()) {
                entry.set(None);
            }
        });
        for thread in all.iter().filter_map(Entry::get) {
            // Giving up a state can call a user's storage, and a panic here would abort the process.
            // SAFETY: the state was this thread's, which is past its last critical section.
            _ = catch_panic(|| unsafe { ThreadState::disown(thread) });
        }
    }
}
