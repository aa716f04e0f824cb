//! The cap on idle bytes, shared out among the threads' caches.
//!
//! A cache keeps no more than its limit, and a run on a remote-free list has a limit of its own size. All
//! those limits and the idle pages in the page map together stay within the cap, so a hit need not look at it.

use std::sync::atomic::Ordering::Relaxed;

use crate::base::sync::AtomicU64;

/// More than any cache can use.
const NO_LIMIT: u64 = 1 << 62;

pub(super) struct IdleCap {
    max_bytes: Option<u64>,
    /// The sum of all limits. With no cap it stays zero.
    granted: AtomicU64,
}

impl IdleCap {
    pub(super) fn new(max_bytes: Option<u64>) -> Self {
        Self { max_bytes: max_bytes.map(|bytes| bytes.min(NO_LIMIT)), granted: AtomicU64::new(0) }
    }

    #[inline]
    pub(super) fn max_bytes(&self) -> Option<u64> {
        self.max_bytes
    }

    /// The limit that a cache gets when its thread becomes active.
    pub(super) fn first_limit(&self) -> u64 {
        if self.max_bytes.is_some() { 0 } else { NO_LIMIT }
    }

    /// What the cap has left beside the limits, if the page map had no idle pages.
    pub(super) fn ungranted_bytes(&self) -> u64 {
        self.max_bytes.map_or(u64::MAX, |max| max.saturating_sub(self.granted.load(Relaxed)))
    }

    /// Grants as much of `bytes` as there is room for beside `idle_bytes` in the page map.
    pub(super) fn grant(&self, bytes: u64, idle_bytes: u64) -> u64 {
        let available = self.max_bytes.unwrap_or(0).saturating_sub(idle_bytes);
        let share = |granted: u64| bytes.min(available.saturating_sub(granted));
        let add = |granted| (share(granted) > 0).then(|| granted + share(granted));
        self.granted.fetch_update(Relaxed, Relaxed, add).map_or(0, share)
    }

    pub(super) fn take_back(&self, bytes: u64) {
        if self.max_bytes.is_some() && bytes > 0 {
            self.granted.fetch_sub(bytes, Relaxed);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn limits_and_idle_pages_together_stay_within_the_cap() {
        let cap = IdleCap::new(Some(100));
        assert_eq!([cap.grant(30, 50), cap.grant(30, 50), cap.grant(30, 50)], [30, 20, 0]);
        cap.take_back(40);
        assert_eq!((cap.ungranted_bytes(), cap.grant(200, 0)), (90, 90));
    }
}
