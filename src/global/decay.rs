//! How much memory was needed lately: the peak over the last two windows of calls.
//!
//! These numbers only steer what is released, so a lost update costs some page faults at worst.

use std::{cell::Cell, sync::atomic::Ordering::Relaxed, time::Instant};

use crate::sync::{AtomicU64, thread_local};

/// A window ends after this many ticks or milliseconds, whichever comes first.
const WINDOW_TICKS: u64 = 1024;
const WINDOW_MILLIS: u64 = 1000;
/// A large free is a tick, and so are this many small requests on one thread.
const SMALL_CALLS_PER_TICK: u32 = 1024;

/// Counts a small request, and says whether it makes a tick.
#[inline]
pub(super) fn small_call_is_due() -> bool {
    thread_local! {
        // With no destructor, it allocates nothing and works while the thread is torn down.
        static CALLS: Cell<u32> = const { Cell::new(0) };
    }
    let count = |calls: &Cell<u32>| calls.replace(calls.get().wrapping_add(1));
    CALLS.try_with(count).is_ok_and(|calls| calls % SMALL_CALLS_PER_TICK == 0)
}

pub(super) struct Decay {
    origin: Instant,
    window_began: AtomicU64,
    ticks: AtomicU64,
    peak: AtomicU64,
    previous_peak: AtomicU64,
}

impl Decay {
    pub(super) fn new() -> Self {
        let [window_began, ticks, peak, previous_peak] = [0; 4].map(AtomicU64::new);
        Self { origin: Instant::now(), window_began, ticks, peak, previous_peak }
    }

    pub(super) fn observe(&self, taken_bytes: u64) {
        if taken_bytes > self.peak.load(Relaxed) {
            self.peak.fetch_max(taken_bytes, Relaxed);
        }
    }

    /// The bytes needed lately, if this tick ends a window.
    pub(super) fn tick(&self, taken_bytes: impl FnOnce() -> u64) -> Option<u64> {
        let now = self.origin.elapsed().as_millis() as u64;
        let age = now.saturating_sub(self.window_began.load(Relaxed));
        if self.ticks.fetch_add(1, Relaxed) < WINDOW_TICKS && age < WINDOW_MILLIS {
            return None;
        }
        self.ticks.store(0, Relaxed);
        self.window_began.store(now, Relaxed);
        let taken = taken_bytes();
        let peak = self.peak.swap(taken, Relaxed);
        // A window's peak dates from its first second, so after a long pause it is old news too.
        let peak = if age >= 2 * WINDOW_MILLIS { taken } else { peak };
        let previous = self.previous_peak.swap(peak, Relaxed);
        Some(if age >= 2 * WINDOW_MILLIS { peak } else { peak.max(previous) })
    }
}
