//! The threads that may be holding pages which are neither allocated nor idle, such as those that they
//! are releasing. The count steers retries and waits.
//!
//! A thread must be in flight or in a critical section while it has pages that no account is charged for. Otherwise the
//! child of a `fork` cannot know that they are lost, and a quota there waits for them for ever.

use std::{cell::Cell, ptr, sync::atomic::Ordering::Relaxed};

use crate::base::sync::{AtomicU64, Gauge, thread_local};

/// How much of one pool's count is the calling thread's.
#[derive(Clone, Copy, Default)]
struct Depth {
    pool: usize,
    count: u32,
}

// With no destructor, it allocates nothing and works while the thread is torn down.
thread_local! {
    static DEPTH: Cell<Depth> = const { Cell::new(Depth { pool: 0, count: 0 }) };
}

pub(super) struct InFlight {
    count: AtomicU64,
    /// One if a `fork` has stopped a thread for ever, with pages in its hands.
    has_stranded_pages: Gauge,
}

impl InFlight {
    pub(super) fn new() -> Self {
        Self { count: AtomicU64::new(0), has_stranded_pages: Gauge::default() }
    }

    /// Counts the calling thread until the result drops.
    pub(super) fn enter(&self) -> Flight<'_> {
        self.count.fetch_add(1, Relaxed);
        let inner = Depth { pool: ptr::from_ref(self).addr(), count: self.own_count() + 1 };
        let outer = DEPTH.try_with(|depth| depth.replace(inner)).unwrap_or_default();
        Flight { in_flight: self, outer }
    }

    /// For a thread in flight: whether the pages that others hold are sure to come back. They are not if the storage
    /// has called back into the pool, since this thread may be the one that holds them.
    pub(super) fn may_wait(&self) -> bool {
        self.own_count() <= 1 && self.has_stranded_pages.get() == 0
    }

    /// For the child of a `fork`.
    pub(super) fn forget_other_threads(&self, has_lost_a_cache: bool) {
        let own_count = self.own_count().into();
        if self.count.swap(own_count, Relaxed) > own_count || has_lost_a_cache {
            self.has_stranded_pages.set(1);
        }
    }

    /// Whether any thread but the calling one is in flight.
    pub(super) fn has_others(&self) -> bool {
        self.count.load(Relaxed) > self.own_count().into()
    }

    fn own_count(&self) -> u32 {
        let depth = DEPTH.try_with(Cell::get).unwrap_or_default();
        if depth.pool == ptr::from_ref(self).addr() { depth.count } else { 0 }
    }
}

pub(super) struct Flight<'a> {
    in_flight: &'a InFlight,
    outer: Depth,
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.in_flight.count.fetch_sub(1, Relaxed);
        _ = DEPTH.try_with(|depth| depth.set(self.outer));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_a_second_entry_to_the_same_pool_is_a_reentry() {
        let (pool, other_pool) = (InFlight::new(), InFlight::new());
        let _outer = pool.enter();
        drop(other_pool.enter());
        assert!(pool.may_wait() && !pool.has_others());
        let inner = pool.enter();
        assert!(!pool.may_wait());
        drop(inner);
        assert!(pool.may_wait());
    }
}
