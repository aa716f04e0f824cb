//! What the inner allocator has live, so that the retention rule can hold for both together.
//!
//! A program that goes from large allocations to small ones would otherwise hold both peaks at once.

use std::cell::Cell;

use crate::{
    base::{
        settings::{INNER_STEP_BYTES, is_inner_large, most_to_reserve},
        sync::{Gauge, thread_local},
    },
    pool::Handle,
    storage::SystemStorage,
};

// With no destructor, it never calls the global allocator, and works while the thread is torn down.
thread_local!(static UNREPORTED: Cell<usize> = const { Cell::new(INNER_STEP_BYTES) });

/// Counts a change, which wraps, and says whether the thread's changes add up to a step either way.
#[inline(always)]
pub(super) fn count(more_bytes: usize) -> bool {
    let add = |sum: &Cell<usize>| {
        sum.set(sum.get().wrapping_add(more_bytes));
        sum.get() > 2 * INNER_STEP_BYTES
    };
    UNREPORTED.try_with(add).unwrap_or(false)
}

/// The thread's changes since the last call.
pub(super) fn take_change() -> isize {
    let take = |sum: &Cell<usize>| sum.replace(INNER_STEP_BYTES).wrapping_sub(INNER_STEP_BYTES);
    UNREPORTED.try_with(take).unwrap_or(0) as isize
}

/// These numbers only steer, and lack up to a step for each thread.
#[derive(Default)]
pub(super) struct InnerBytes {
    live: Gauge,
    /// The most that both allocators have needed at once since the last decay.
    peak_need: Gauge,
}

impl InnerBytes {
    /// Reports a change, and after a rise releases what the rule no longer has room for.
    pub(super) fn report(&self, more_bytes: isize, handle: &Handle<SystemStorage>) {
        let live = (self.live.add(more_bytes as u64) as i64).max(0) as u64;
        let reserved = handle.pages().budget().reserved();
        let excess = || (reserved + live).saturating_sub(most_to_reserve(self.peak_need.get()));
        self.peak_need.raise_to(handle.peak_need_bytes());
        if more_bytes > 0 && is_inner_large(live, reserved) && excess() > 0 {
            let padded = handle.padded_bytes();
            self.peak_need.raise_to(padded + live);
            if let excess @ 1.. = excess() {
                // A little more, or each step would flush every cache.
                handle.trim_to(reserved.saturating_sub(padded + excess + reserved / 16));
            }
        }
    }

    pub(super) fn forget_peak(&self, handle: &Handle<SystemStorage>) {
        self.peak_need.lower_to(handle.pages().budget().reserved().saturating_add(self.live.get()));
    }
}
