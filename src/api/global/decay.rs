//! When to give back the memory that has gone unused.
//!
//! There is no thread to do it, so the calls that the program makes anyway look at the clock.

use std::{cell::Cell, sync::atomic::Ordering::Relaxed};

use crate::{
    policy::{CALLS_TO_A_LOOK, DECAY_PERIOD},
    sync::{AtomicU64, Clock, thread_local},
};

/// Counts a call, and says whether it should look at the clock. A thread's first does.
#[inline(always)]
pub(super) fn should_look() -> bool {
    thread_local! {
        // With no destructor, it allocates nothing and works while the thread is torn down.
        static CALLS: Cell<u32> = const { Cell::new(0) };
    }
    let count = |calls: &Cell<u32>| calls.replace(calls.get().wrapping_add(1));
    CALLS.try_with(count).is_ok_and(|calls| calls % CALLS_TO_A_LOOK == 0)
}

pub(super) struct Timer {
    clock: Clock,
    due: AtomicU64,
}

impl Timer {
    pub(super) fn new() -> Self {
        Self { clock: Clock::new(), due: AtomicU64::new(DECAY_PERIOD.as_nanos() as u64) }
    }

    /// Says `true` to one caller, once a period has passed since it last did.
    pub(super) fn is_due(&self) -> bool {
        let now = self.clock.nanoseconds();
        let next = |due| (now >= due).then_some(now + DECAY_PERIOD.as_nanos() as u64);
        self.due.fetch_update(Relaxed, Relaxed, next).is_ok()
    }
}
