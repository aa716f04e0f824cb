//! Whether a thread is busy enough with its heap to keep it, when another would rather not grow.
//!
//! Threads that take each other's holes in the middle of their work interleave their runs, which
//! wastes more than it shares. So each operation extends a heap's grace period, and it is taken only
//! when that has run out.
//!
//! These numbers only steer, so racing revokers need not agree.

use std::sync::atomic::Ordering::Relaxed;

use super::counters::Counters;
use crate::base::{
    settings::{GRACE_PER_OPERATION, MAX_GRACE},
    sync::AtomicU64,
};

pub(super) struct Activity {
    /// The thread's operations at the last look, or zero before the first.
    seen: AtomicU64,
    /// When the grace period ends, in nanoseconds.
    grace_ends: AtomicU64,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self { seen: AtomicU64::new(0), grace_ends: AtomicU64::new(0) }
    }

    /// Takes a look at the thread. The first knows nothing of it, and takes it for idle.
    pub(super) fn is_busy(&self, counters: &Counters, now: u64) -> bool {
        let operations = counters.heap_operations();
        let grace = match self.seen.load(Relaxed) {
            0 => 0,
            seen => operations
                .saturating_sub(seen)
                .saturating_mul(GRACE_PER_OPERATION.as_nanos() as u64),
        };
        let until = self.grace_ends.load(Relaxed).saturating_add(grace);
        let until = until.clamp(now, now + MAX_GRACE.as_nanos() as u64);
        self.seen.store(operations, Relaxed);
        self.grace_ends.store(until, Relaxed);
        until > now
    }
}
