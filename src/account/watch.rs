//! How a free wakes the first quota that waits for an account, with no lock.
//!
//! The waiter starts the watch, fences, and looks at the account again. A free refunds, fences, and
//! looks at the watch. So at least one of them sees the other.

use std::{
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
    task::Waker,
};

use crate::base::sync::{AtomicCell, AtomicU64, catch_panic, fence};

pub(crate) struct Watch {
    /// The waiter fits once fewer bytes than this are used. Zero with no waiter.
    below_bytes: AtomicU64,
    /// At the root, the most that frees may have left in heaps since those were last emptied.
    cached_bytes: AtomicU64,
    /// Boxed, so that a swap takes no lock. The usual `AtomicWaker` can wake while it registers, which
    /// here is under the queue's lock.
    waker: AtomicCell<Option<Box<Waker>>>,
}

impl Watch {
    pub(super) fn new() -> Self {
        let [below_bytes, cached_bytes] = [0; 2].map(AtomicU64::new);
        Self { below_bytes, cached_bytes, waker: AtomicCell::new(None) }
    }

    /// Has `waker` woken when at most `used_bytes` are used, and returns the waker that it replaces.
    pub(crate) fn start(&self, used_bytes: u64, waker: &Waker) -> Option<Waker> {
        let old = self.waker.swap(Some(Box::new(waker.clone())));
        self.below_bytes.store(used_bytes.saturating_add(1), Relaxed);
        fence(SeqCst);
        old.map(|old| *old)
    }

    pub(crate) fn stop(&self) -> Option<Waker> {
        self.below_bytes.store(0, Relaxed);
        self.waker.swap(None).map(|old| *old)
    }

    pub(crate) fn add_cached(&self, bytes: u64) {
        // Release: pairs with `forget_cached`, so that the heaps are emptied after this free.
        self.cached_bytes.fetch_add(bytes, Release);
    }

    /// For a caller that goes on to empty the heaps.
    pub(crate) fn forget_cached(&self) {
        self.cached_bytes.swap(0, Acquire);
    }

    /// Whether a waiter may fit, with `used_bytes` used. The caller has fenced.
    pub(crate) fn is_due(&self, used_bytes: impl FnOnce() -> u64) -> bool {
        let below = self.below_bytes.load(Relaxed);
        below > 0 && used_bytes().saturating_sub(self.cached_bytes.load(Relaxed)) < below
    }

    /// This runs the waiter's code, which may use the pool.
    pub(super) fn wake(&self) {
        self.waker.swap(None).into_iter().for_each(|waker| wake(*waker));
    }
}

/// A waker's panic is no fault of the caller's, which has accounts to settle and others to wake.
pub(crate) fn wake(waker: Waker) {
    _ = catch_panic(|| waker.wake());
}
