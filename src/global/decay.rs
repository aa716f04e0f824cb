//! When to give back the memory that has gone unused.
//!
//! Unless the program asks for a thread to do it, the calls that it makes anyway poll the clock.

use std::{cell::Cell, sync::atomic::Ordering::Relaxed};

use crate::base::{
    settings::{CALLS_PER_POLL, DECAY_PERIOD, SILENCE},
    sync::{AtomicU64, Clock, thread_local},
};

// With no destructors, these never call the global allocator, and work while the thread is torn down.
thread_local! {
    static CALLS_LEFT: Cell<u32> = const { Cell::new(0) };
    static LAST_POLL: Cell<u64> = const { Cell::new(0) };
}

/// Counts a call, and says whether it should poll the clock. A thread's first does.
#[inline(always)]
pub(super) fn should_poll() -> bool {
    CALLS_LEFT.try_with(|left| left.replace(left.get().wrapping_sub(1)) == 0).unwrap_or(false)
}

/// Sets the calls until the thread's next poll.
pub(super) fn poll_later() {
    _ = CALLS_LEFT.try_with(|left| left.set(CALLS_PER_POLL - 1));
}

pub(super) struct Schedule {
    clock: Clock,
    /// When the next decay is due, in nanoseconds. Odd if it has been put off once. It only steers.
    due: AtomicU64,
}

impl Schedule {
    pub(super) fn new() -> Self {
        let clock = Clock::new();
        let due = (clock.coarse_nanoseconds() + DECAY_PERIOD.as_nanos() as u64) & !1;
        Self { clock, due: AtomicU64::new(due) }
    }

    /// Polls the clock, and says `true` to one caller once a period has passed since it last did.
    pub(super) fn is_due(&self) -> bool {
        let (now, due) = (self.clock.coarse_nanoseconds(), self.due.load(Relaxed));
        let [period, silence] = [DECAY_PERIOD, SILENCE].map(|time| time.as_nanos() as u64);
        let since_last_poll =
            now.wrapping_sub(LAST_POLL.try_with(|last| last.replace(now)).unwrap_or(0));
        // A thread that makes few calls can afford a poll in each.
        if since_last_poll > silence / 8 {
            _ = CALLS_LEFT.try_with(|left| left.set(0));
        }
        let puts_off = due & 1 == 0 && since_last_poll > silence;
        let next = if puts_off { (now + silence) | 1 } else { (now + period) & !1 };
        now >= due && self.due.compare_exchange(due, next, Relaxed, Relaxed).is_ok() && !puts_off
    }
}
