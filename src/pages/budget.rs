//! The count of reserved bytes, and its limit.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::base::sync::{AtomicU64, Gauge};

/// Memory is charged before it is obtained and refunded after it is gone, so the count is never
/// below what the storage holds, and never above the limit. It is always whole pages, since amounts to evict and to
/// release are worked out from it.
pub(crate) struct Budget {
    max_bytes: u64,
    reserved: AtomicU64,
    peak: AtomicU64,
    /// The part of the budget that goes to bookkeeping, or to a sibling pool. A charge that races a rise may miss it, and the next
    /// one then makes up for that.
    overhead_bytes: Gauge,
    /// A limit that no charge fails for. The pool releases idle pages to keep to it.
    soft_max_bytes: Gauge,
    /// The segments that have gone since the root account, which paid for them whole, was last refunded.
    released_root_bytes: AtomicU64,
}

/// Bytes charged ahead of a storage call. What is not kept is refunded, even in a panic.
pub(super) struct Charge<'a> {
    budget: &'a Budget,
    bytes: u64,
}

impl Budget {
    pub(super) fn new(max_bytes: u64) -> Self {
        let budget = Self {
            max_bytes,
            reserved: AtomicU64::new(0),
            peak: AtomicU64::new(0),
            overhead_bytes: Gauge::default(),
            soft_max_bytes: Gauge::default(),
            released_root_bytes: AtomicU64::new(0),
        };
        budget.set_soft_max_bytes(u64::MAX);
        budget
    }

    pub(crate) fn max_bytes(&self) -> u64 {
        self.max_bytes
    }

    pub(crate) fn reserved(&self) -> u64 {
        self.reserved.load(Relaxed)
    }

    pub(crate) fn peak(&self) -> u64 {
        self.peak.load(Relaxed)
    }

    pub(crate) fn reset_peak(&self) {
        self.peak.store(self.reserved(), Relaxed);
    }

    pub(crate) fn headroom(&self) -> u64 {
        self.max_page_bytes().min(self.soft_max_bytes()).saturating_sub(self.reserved())
    }

    pub(crate) fn soft_max_bytes(&self) -> u64 {
        self.soft_max_bytes.get()
    }

    pub(crate) fn set_soft_max_bytes(&self, bytes: u64) {
        self.soft_max_bytes.set(bytes);
    }

    /// What the overhead leaves for pages.
    pub(crate) fn max_page_bytes(&self) -> u64 {
        self.max_bytes.saturating_sub(self.overhead_bytes.get())
    }

    /// The caller has charged the root for `bytes`, so the overhead stays within the budget.
    pub(crate) fn add_overhead(&self, bytes: u64) {
        self.overhead_bytes.add(bytes);
    }

    pub(crate) fn remove_overhead(&self, bytes: u64) {
        self.overhead_bytes.subtract(bytes);
    }

    /// Counts `bytes` more, unless that would pass the limit.
    pub(super) fn charge(&self, bytes: u64) -> Option<Charge<'_>> {
        let add =
            |reserved: u64| reserved.checked_add(bytes).filter(|&sum| sum <= self.max_page_bytes());
        // Acquire: pairs with `refund`, so that memory is gone before its successor is obtained.
        self.reserved.fetch_update(Acquire, Relaxed, add).ok()?;
        Some(Charge { budget: self, bytes })
    }

    pub(super) fn refund(&self, bytes: u64) {
        // Release: pairs with `charge`, and publishes that the memory is gone.
        self.reserved.fetch_sub(bytes, Release);
    }

    pub(super) fn add_released_root_bytes(&self, bytes: u64) {
        // Release: pairs with the next function, so that whoever is granted these bytes finds them refunded here.
        self.released_root_bytes.fetch_add(bytes, Release);
    }

    pub(super) fn take_released_root_bytes(&self) -> u64 {
        self.released_root_bytes.swap(0, Acquire)
    }

    /// Takes over bytes that are already counted, to refund them when the charge drops.
    pub(super) fn reopen(&self, bytes: u64) -> Charge<'_> {
        Charge { budget: self, bytes }
    }
}

impl Charge<'_> {
    /// The bytes that are not kept yet.
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Leaves `bytes` of the charge counted, now that the storage has provided them.
    pub(super) fn keep(&mut self, bytes: u64) {
        self.bytes -= bytes;
        self.budget.peak.fetch_max(self.budget.reserved() - self.bytes, Relaxed);
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.refund(self.bytes);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_charge_counts_at_once_and_only_what_is_kept_stays() {
        let budget = Budget::new(100);
        let mut charge = budget.charge(70).unwrap();
        assert!(budget.charge(31).is_none());
        assert!(budget.charge(u64::MAX).is_none());
        charge.keep(20);
        drop(charge);
        assert_eq!((budget.reserved(), budget.peak(), budget.headroom()), (20, 20, 80));

        drop(budget.reopen(20));
        assert_eq!((budget.reserved(), budget.peak()), (0, 20));
    }
}
