//! What a limit holds back so that the growing quotas under it can always finish.
//!
//! A quota's *need* is how far it may still grow. A limit's reserve is as large as the greatest need under it,
//! and is charged to that limit alone. A quota grows out of the reserves of its limits, and only when each of
//! them has its **whole** need left. It could then reach its maximum and end, which would repay all that it took.
//! So there is always an order in which every quota can finish: this is the banker's algorithm.
//!
//! What quotas have taken is *owed* to the reserve. Free room repays that when there is any. Bytes that
//! a quota gives up repay it first, before any other request can take them.

use std::sync::atomic::Ordering::Relaxed;

use crate::base::sync::{AtomicU64, Gauge};

/// Only a thread that has the queue's lock changes it, except that any may repay.
pub(crate) struct Reserve {
    full_bytes: Gauge,
    owed_bytes: AtomicU64,
}

impl Reserve {
    pub(super) fn new() -> Self {
        Self { full_bytes: Gauge::default(), owed_bytes: AtomicU64::new(0) }
    }

    /// The size of the reserve when nothing is owed.
    pub(super) fn full_bytes(&self) -> u64 {
        self.full_bytes.get()
    }

    pub(super) fn owed_bytes(&self) -> u64 {
        self.owed_bytes.load(Relaxed)
    }

    /// What it has now.
    pub(crate) fn left_bytes(&self) -> u64 {
        self.full_bytes().saturating_sub(self.owed_bytes())
    }

    pub(super) fn take(&self, bytes: u64) {
        self.owed_bytes.fetch_add(bytes, Relaxed);
    }

    /// Repays what is owed out of `bytes`, and returns the rest.
    pub(super) fn repay(&self, bytes: u64) -> u64 {
        let repay = |owed: u64| (owed > 0).then(|| owed.saturating_sub(bytes));
        // A stale zero is a repayment that came just before the debt.
        bytes.saturating_sub(self.owed_bytes.fetch_update(Relaxed, Relaxed, repay).unwrap_or(0))
    }

    /// Changes the full size. A rise is owed. Returns the bytes that a fall sets free.
    pub(super) fn resize(&self, full_bytes: u64) -> u64 {
        let old_bytes = self.full_bytes.replace(full_bytes);
        if full_bytes >= old_bytes {
            self.take(full_bytes - old_bytes);
            return 0;
        }
        self.repay(old_bytes - full_bytes)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_debt_is_repaid_first_and_forgiven_when_the_reserve_shrinks() {
        let reserve = Reserve::new();
        assert_eq!((reserve.resize(10), reserve.left_bytes()), (0, 0));
        assert_eq!((reserve.repay(12), reserve.left_bytes()), (2, 10));
        reserve.take(3);
        assert_eq!((reserve.resize(8), reserve.left_bytes()), (0, 7));
        assert_eq!((reserve.resize(0), reserve.owed_bytes()), (7, 0));
    }
}
