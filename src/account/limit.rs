//! One limit in the tree: a count of the bytes that are still available under it.
//!
//! **Below zero.** The count of a prepaid account falls below zero when the account uses more than it has paid
//! for in advance. That part is its *overflow*, for which its parent is charged.
//!
//! **Loans.** A loan keeps bytes charged that nobody is using. A *hold* stops new loans. Both are counted in one
//! word, so a loan either sees a hold or is seen by it. Once a holder has seen no loan, the count is exact.
//!
//! **Watching.** The queue sets a flag in the same word as the count. So a refund either comes first, and the
//! queue sees it, or it sees the flag and tells the queue. Neither needs a lock or a fence.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::base::sync::{AtomicU64, Gauge};

/// A maximum from here up is no limit. Nothing is counted against it, so sums of vast quotas cannot overflow.
pub(crate) const UNLIMITED: u64 = 1 << 60;
/// The limit of a root whose budget may be set later. All is counted against it, so that the count is right by then.
pub(crate) const NO_BUDGET_YET: u64 = UNLIMITED / 2;
/// In a [`Balance`]: the queue wants to hear of refunds.
const WATCHED: u64 = 1;
/// In `loans`: one hold, above any number of loans.
const HOLD: u64 = 1 << 32;

/// The count at one moment: a signed number of bytes, shifted left to make room for [`WATCHED`].
#[derive(Clone, Copy)]
pub(super) struct Balance(u64);

impl Balance {
    #[inline(always)]
    pub(super) fn available_bytes(self) -> i64 {
        self.0.cast_signed() >> 1
    }

    #[inline(always)]
    pub(super) fn is_watched(self) -> bool {
        self.0 & WATCHED != 0
    }

    /// Whether a refund that found this balance has nothing more to do at this limit.
    #[inline(always)]
    pub(super) fn is_plain(self) -> bool {
        self.0 & (1 << 63 | WATCHED) == 0
    }

    /// How much of a charge of `bytes` would take the count below zero.
    pub(super) fn overflow_of_charge(self, bytes: u64) -> u64 {
        bytes.saturating_sub(self.available_bytes().max(0).cast_unsigned())
    }

    /// How much of a refund of `bytes` would only bring the count back up to zero.
    pub(super) fn overflow_of_refund(self, bytes: u64) -> u64 {
        bytes.min(self.available_bytes().min(0).unsigned_abs())
    }
}

#[repr(C)]
pub(crate) struct ByteLimit {
    /// A request may read it in the middle of a resize. It is not a `Gauge`, because loom cannot see those.
    max_bytes: AtomicU64,
    /// How far the count may fall below zero. The rest of the maximum is prepaid.
    max_overflow_bytes: Gauge,
    loans: AtomicU64,
    /// What is charged for the pool's bookkeeping, or on a device for the root's segments. A recall frees some of
    /// that, once its buffers are gone.
    reclaimable_bytes: Gauge,
    /// The count from which the queue wants to hear of refunds. It is signed.
    wanted_bytes: AtomicU64,
    /// A [`Balance`]. Last, so that it lies beside the other words of its account that a hit writes.
    balance: AtomicU64,
}

/// The count. Each change acquires what earlier refunds have released, so that whoever gets their bytes finds their
/// pages free. A refund also acquires what a watch wants.
impl ByteLimit {
    pub(super) fn new() -> Self {
        Self {
            max_bytes: AtomicU64::new(0),
            max_overflow_bytes: Gauge::default(),
            balance: AtomicU64::new(0),
            loans: AtomicU64::new(0),
            reclaimable_bytes: Gauge::default(),
            wanted_bytes: AtomicU64::new(0),
        }
    }

    /// For a limit that has nothing charged to it. The count starts at `own_bytes`, and the rest of
    /// `max_bytes` is overflow.
    pub(super) fn start(&self, own_bytes: u64, max_bytes: u64) {
        let own_bytes = own_bytes.min(UNLIMITED);
        self.max_bytes.store(max_bytes, Relaxed);
        self.max_overflow_bytes.set(max_bytes.min(UNLIMITED) - own_bytes);
        self.balance.store(own_bytes << 1, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn max_bytes(&self) -> u64 {
        self.max_bytes.load(Relaxed)
    }

    /// For a caller that has the queue's lock, and changes the count by as much.
    pub(super) fn set_max_bytes(&self, bytes: u64) {
        self.max_bytes.store(bytes, Relaxed);
    }

    pub(super) fn max_overflow_bytes(&self) -> u64 {
        self.max_overflow_bytes.get()
    }

    /// What a prepaid account has paid in advance.
    pub(crate) fn prepaid_bytes(&self) -> u64 {
        self.max_bytes().min(UNLIMITED).saturating_sub(self.max_overflow_bytes())
    }

    pub(super) fn balance(&self) -> Balance {
        Balance(self.balance.load(Relaxed))
    }

    /// What could still be charged at `balance`. It is negative if the limit is overdrawn.
    pub(super) fn room_at(&self, balance: Balance) -> i64 {
        balance.available_bytes() + self.max_overflow_bytes().cast_signed()
    }

    pub(super) fn has_room_at(&self, balance: Balance, bytes: u64) -> bool {
        i128::from(bytes) <= self.room_at(balance).into()
    }

    /// What could still be charged, if the parent has room for any overflow.
    pub(crate) fn room_bytes(&self) -> u64 {
        self.room_at(self.balance()).max(0).cast_unsigned()
    }

    /// By how much charges that were forced have passed the maximum.
    pub(crate) fn overdraft_bytes(&self) -> u64 {
        self.room_at(self.balance()).min(0).unsigned_abs()
    }

    /// Charges `bytes`, unless that would take the count below zero.
    #[inline(always)]
    pub(super) fn try_charge(&self, bytes: u64) -> bool {
        if bytes >= UNLIMITED {
            return false;
        }
        let take = |word: u64| {
            let new = word.wrapping_sub(bytes << 1);
            if new.cast_signed() >= 0 { Some(new) } else { None }
        };
        self.balance.fetch_update(Acquire, Relaxed, take).is_ok()
    }

    /// Charges `bytes`, if the balance is still `seen`.
    pub(super) fn try_charge_at(&self, seen: Balance, bytes: u64) -> bool {
        let new = seen.0.wrapping_sub(bytes << 1);
        // Release: pairs with `refund`, which passes an overflow on only after the parent was charged for it.
        self.balance.compare_exchange(seen.0, new, AcqRel, Relaxed).is_ok()
    }

    /// Charges `bytes` whatever the count is, and returns the balance before.
    pub(super) fn force_charge(&self, bytes: u64) -> Balance {
        Balance(self.balance.fetch_sub(bytes << 1, Acquire))
    }

    /// Returns the balance before.
    #[inline(always)]
    pub(super) fn refund(&self, bytes: u64) -> Balance {
        Balance(self.balance.fetch_add(bytes << 1, AcqRel))
    }

    /// Turns all that is charged into overflow, and returns the prepaid bytes that were not in use.
    pub(super) fn stop_prepaying(&self) -> u64 {
        let prepaid_bytes = self.prepaid_bytes();
        // The count falls first, so that no charge in between can pass the maximum.
        let before = self.force_charge(prepaid_bytes);
        self.max_overflow_bytes.add(prepaid_bytes);
        prepaid_bytes - before.overflow_of_charge(prepaid_bytes)
    }
}

/// Reclaimable bytes, which only the root is charged for.
impl ByteLimit {
    pub(crate) fn reclaimable_bytes(&self) -> u64 {
        self.reclaimable_bytes.get()
    }

    pub(crate) fn add_reclaimable(&self, bytes: u64) {
        self.reclaimable_bytes.add(bytes);
    }

    pub(crate) fn remove_reclaimable(&self, bytes: u64) {
        self.reclaimable_bytes.subtract(bytes);
    }

    /// Returns the bytes for the caller to refund.
    pub(crate) fn lower_reclaimable_to(&self, bytes: u64) -> u64 {
        self.reclaimable_bytes.lower_to(bytes)
    }
}

/// Loans and holds.
impl ByteLimit {
    /// Counts a loan, unless there is a hold.
    pub(super) fn start_loan(&self) -> bool {
        let add = |loans| (loans < HOLD).then_some(loans + 1);
        // Release: pairs with `has_loans`, so that the holder can find the borrower.
        self.loans.fetch_update(Release, Relaxed, add).is_ok()
    }

    /// For a borrower that has refunded all that it kept.
    pub(super) fn end_loan(&self) {
        // Release: pairs with `has_loans`, for those refunds.
        self.loans.fetch_sub(1, Release);
    }

    pub(crate) fn has_loans(&self) -> bool {
        !self.loans.load(Acquire).is_multiple_of(HOLD)
    }

    /// Stops new loans until the result drops.
    pub(crate) fn hold(&self) -> Hold<'_> {
        self.start_hold();
        Hold(self)
    }

    /// Forgets every loan, hold and watch.
    pub(super) fn forget_other_threads(&self) {
        self.loans.store(0, Relaxed);
        self.stop_watching();
    }

    pub(super) fn start_hold(&self) {
        self.loans.fetch_add(HOLD, Relaxed);
    }

    pub(super) fn end_hold(&self) {
        self.loans.fetch_sub(HOLD, Relaxed);
    }
}

pub(crate) struct Hold<'a>(&'a ByteLimit);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.end_hold();
    }
}

/// Only a thread that has the queue's lock starts or stops a watch.
impl ByteLimit {
    /// Has each refund that leaves `wanted_bytes` available tell the queue.
    pub(super) fn watch(&self, wanted_bytes: i64) {
        self.wanted_bytes.store(wanted_bytes.cast_unsigned(), Relaxed);
        // Pairs with `refund`. Release, for the bytes. Acquire, for what an earlier one paid into the reserve.
        self.balance.fetch_or(WATCHED, AcqRel);
    }

    pub(super) fn stop_watching(&self) {
        self.balance.fetch_and(!WATCHED, Relaxed);
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.balance().is_watched()
    }

    /// Whether there is a watch, and room for what it wants or a chance of that.
    pub(super) fn is_due(&self) -> bool {
        let balance = self.balance();
        let most_bytes = balance.available_bytes() + self.reclaimable_bytes().cast_signed();
        balance.is_watched() && most_bytes >= self.wanted_bytes.load(Relaxed).cast_signed()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn limit(max_bytes: u64) -> ByteLimit {
        let limit = ByteLimit::new();
        limit.start(max_bytes, max_bytes);
        limit
    }

    #[test]
    fn the_count_reaches_the_maximum_and_never_passes_it() {
        let limit = limit(10);
        assert!(limit.try_charge(6) && !limit.try_charge(5) && !limit.try_charge(u64::MAX));
        assert!(limit.try_charge(4) && limit.room_bytes() == 0);
    }

    #[test]
    fn a_watch_is_due_once_its_bytes_fit() {
        let limit = limit(10);
        assert!(limit.try_charge(9) && limit.refund(1).is_plain());
        limit.watch(5);
        assert!(limit.refund(2).is_watched() && !limit.is_due());
        assert!(limit.refund(1).is_watched() && limit.is_due() && limit.room_bytes() == 5);
        limit.stop_watching();
        assert!(!limit.is_due());
    }

    #[test]
    fn what_is_in_use_becomes_overflow_when_prepaying_stops() {
        let limit = limit(10);
        assert!(limit.try_charge(3));
        assert_eq!((limit.stop_prepaying(), limit.room_bytes()), (7, 7));
        assert!(!limit.try_charge(0));
        assert_eq!(limit.balance().overflow_of_charge(2), 2);
        assert_eq!(limit.refund(3).overflow_of_refund(3), 3);
    }

    #[test]
    fn a_hold_stops_new_loans_and_sees_the_old() {
        let limit = limit(10);
        assert!(limit.start_loan());
        let hold = limit.hold();
        assert!(limit.has_loans() && !limit.start_loan());
        limit.end_loan();
        assert!(!limit.has_loans());
        drop(hold);
        assert!(limit.start_loan());
    }
}
