//! Whether a thread is busy enough to keep its cache, when another thread would rather not grow the pool.
//!
//! Threads that take each other's holes in the middle of their work interleave their runs, which wastes
//! more than it shares. So each operation extends a thread's *grace period*, and its cache is flushed only
//! when that has run out.
//!
//! These numbers only steer, so threads that race here need not agree.

use crate::base::{
    settings::{GRACE_PER_OPERATION, MAX_GRACE},
    sync::Gauge,
};

#[derive(Default)]
pub(super) struct Activity {
    /// The thread's count of operations at the last poll, or zero before the first.
    operations: Gauge,
    grace_ends_nanoseconds: Gauge,
}

impl Activity {
    /// Polls a thread that has made `operations` so far. The first poll knows nothing of when it made
    /// them, and takes it for idle.
    pub(super) fn is_busy(&self, operations: u64, now_nanoseconds: u64) -> bool {
        let new_operations = match self.operations.get() {
            0 => 0,
            before => operations.saturating_sub(before),
        };
        let earned = new_operations.saturating_mul(GRACE_PER_OPERATION.as_nanos() as u64);
        let latest = now_nanoseconds + MAX_GRACE.as_nanos() as u64;
        let ends =
            self.grace_ends_nanoseconds.get().saturating_add(earned).clamp(now_nanoseconds, latest);
        self.operations.set(operations);
        self.grace_ends_nanoseconds.set(ends);
        ends > now_nanoseconds
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const MILLISECOND: u64 = 1_000_000;

    #[test]
    fn each_operation_earns_a_millisecond_of_grace() {
        let activity = Activity::default();
        assert!(!activity.is_busy(100, 0));
        assert!(activity.is_busy(150, 10 * MILLISECOND));
        assert!(activity.is_busy(150, 49 * MILLISECOND));
        assert!(!activity.is_busy(150, 50 * MILLISECOND));
    }

    #[test]
    fn a_thread_that_stops_loses_its_grace_however_busy_it_was() {
        let activity = Activity::default();
        activity.is_busy(1, 0);
        assert!(activity.is_busy(u64::MAX, 0));
        assert!(!activity.is_busy(u64::MAX, MAX_GRACE.as_nanos() as u64));
    }
}
