//! Threads that may be holding pages which are neither lent nor idle. This only steers retries and waits.

use std::{cell::Cell, ptr, sync::atomic::Ordering::Relaxed};

use super::state::Engine;
use crate::{
    base::sync::{AtomicU64, thread_local},
    storage::Storage,
};

/// The address of a pool's count, and how much of that count is one thread's.
type Depth = (usize, u32);

// With no destructor, it allocates nothing and works while the thread is torn down.
thread_local! {
    static DEPTH: Cell<Depth> = const { Cell::new((0, 0)) };
}

/// Counts a thread as in flight until it drops.
pub(super) struct InFlight<'a> {
    count: &'a AtomicU64,
    outer: Depth,
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Relaxed);
        _ = DEPTH.try_with(|depth| depth.set(self.outer));
    }
}

impl<S: Storage> Engine<S> {
    pub(super) fn in_flight(&self) -> InFlight<'_> {
        let count = &self.shared.in_flight;
        count.fetch_add(1, Relaxed);
        let inner = (ptr::from_ref(count).addr(), self.depth() + 1);
        InFlight { count, outer: DEPTH.try_with(|depth| depth.replace(inner)).unwrap_or_default() }
    }

    /// For a thread in flight: whether the storage has called back. A wait could then be for the thread itself.
    pub(super) fn is_reentered(&self) -> bool {
        self.depth() > 1
    }

    /// For a thread in flight that has just emptied all heaps: whether another is at work.
    pub(super) fn is_contended(&self) -> bool {
        self.shared.in_flight.load(Relaxed) > 1
            || self.engines().any(|engine| engine.shards.others().next().is_some())
    }

    fn depth(&self) -> u32 {
        let (count, depth) = DEPTH.try_with(Cell::get).unwrap_or_default();
        if count == ptr::from_ref(&self.shared.in_flight).addr() { depth } else { 0 }
    }
}
