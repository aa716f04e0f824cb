//! Buffers that are on their way to a larger or a smaller place.
//!
//! While a buffer is copied, its account is charged for both places. In a quota that must not cost another
//! buffer what it was promised. So each limit counts the moves under it, and a request that is refused there
//! tries again if a move may have been in its way. Resizing or closing the quota itself counts as a move too.

use std::{
    cell::Cell,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use crate::base::sync::{AtomicU64, fence, thread_local};

// With no destructor, it allocates nothing and works while the thread is torn down.
thread_local! {
    /// How many limits count a move of this thread's.
    static OWN_MOVES: Cell<u32> = const { Cell::new(0) };
}

pub(crate) struct Moves {
    started: AtomicU64,
    finished: AtomicU64,
}

impl Moves {
    pub(super) fn new() -> Self {
        Self { started: AtomicU64::new(0), finished: AtomicU64::new(0) }
    }

    pub(super) fn start(&self) {
        _ = OWN_MOVES.try_with(|count| count.set(count.get() + 1));
        self.started.fetch_add(1, Relaxed);
        // Pairs with the fence in `any_since`: whoever sees the move's charge sees its start.
        fence(Release);
    }

    pub(super) fn finish(&self) {
        // Release: pairs with `mark`, for the refund of the old place.
        self.finished.fetch_add(1, Release);
        _ = OWN_MOVES.try_with(|count| count.set(count.get() - 1));
    }

    /// Counts as a move until the result drops.
    pub(super) fn during(&self) -> impl Drop {
        struct Finish<'a>(&'a Moves);
        impl Drop for Finish<'_> {
            fn drop(&mut self) {
                self.0.finish();
            }
        }
        self.start();
        Finish(self)
    }

    pub(super) fn forget_other_threads(&self) {
        self.finished.store(self.started.load(Relaxed), Relaxed);
    }

    /// The moment to pass to [`any_since`](Self::any_since).
    pub(crate) fn mark(&self) -> u64 {
        self.finished.load(Acquire)
    }

    /// Whether a move may have been in the way of a charge that was refused since `mark`. A thread that is
    /// moving a buffer itself is told `false`, since two such threads would wait for each other.
    pub(crate) fn any_since(&self, mark: u64) -> bool {
        fence(Acquire);
        let is_moving = OWN_MOVES.try_with(Cell::get).unwrap_or(0) > 0;
        self.started.load(Relaxed) > mark && !is_moving
    }
}
