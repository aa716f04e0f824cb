//! Whether a thread is busy enough with its heap to keep it, when another would rather not grow.
//!
//! Threads that take each other's holes in the middle of their work interleave their runs, which
//! wastes more than it shares. So each operation earns a heap some time in peace, and it is taken when
//! that has run out.
//!
//! These numbers only steer, so racing revokers need not agree.

use std::sync::atomic::Ordering::Relaxed;

use super::counters::Counters;
use crate::{
    policy::{MOST_PEACE, PEACE_FOR_AN_OPERATION},
    sync::AtomicU64,
};

pub(super) struct Activity {
    /// The thread's operations at the last look, or zero before the first.
    seen: AtomicU64,
    /// When the time that they earned runs out, in nanoseconds.
    kept_until: AtomicU64,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self { seen: AtomicU64::new(0), kept_until: AtomicU64::new(0) }
    }

    /// Takes a look at the thread. The first knows nothing of it, and takes it for idle.
    pub(super) fn is_busy(&self, counters: &Counters, now: u64) -> bool {
        let operations = counters.heap_operations();
        let earned = match self.seen.load(Relaxed) {
            0 => 0,
            seen => operations
                .saturating_sub(seen)
                .saturating_mul(PEACE_FOR_AN_OPERATION.as_nanos() as u64),
        };
        let until = self.kept_until.load(Relaxed).saturating_add(earned);
        let until = until.clamp(now, now + MOST_PEACE.as_nanos() as u64);
        self.seen.store(operations, Relaxed);
        self.kept_until.store(until, Relaxed);
        until > now
    }
}
