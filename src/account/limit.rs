//! One limit in the tree: a count of the bytes that are still available under it.
//!
//! **Loans.** A loan keeps bytes charged that nobody is using. A *hold* stops new loans. Both are counted in one
//! word, so a loan either sees a hold or is seen by it. Once a holder has seen no loan, the count is exact.
//!
//! **Waking.** A waiter sets a flag in the same word as the count. So a refund either comes first, and the
//! waiter sees it, or it sees the flag and wakes the waiter. Neither needs a lock or a fence.

use std::{
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
    task::Waker,
};

use crate::base::sync::{AtomicCell, AtomicU64, Gauge, catch_panic};

/// A maximum from here up is no limit. Nothing is counted against it, so sums of vast quotas cannot overflow.
pub(super) const UNLIMITED: u64 = 1 << 62;
/// In `available`: a waiter wants to hear of refunds.
const WATCHED: u64 = 1 << 63;
/// In `loans`: one hold, above any number of loans.
const HOLD: u64 = 1 << 32;

#[repr(C)]
pub(crate) struct ByteLimit {
    max_bytes: Gauge,
    loans: AtomicU64,
    /// What is charged for the pool's bookkeeping. A recall frees some of that, once its buffers are gone.
    reclaimable_bytes: Gauge,
    /// What the waiter needs.
    wanted_bytes: AtomicU64,
    /// One pointer, so that a swap takes no lock and a copy runs none of the waiter's code. The usual
    /// `AtomicWaker` does that while it registers, which here is under the queue's lock.
    waker: AtomicCell<Option<Arc<Waker>>>,
    /// Last, so that it lies beside the other words of its account that a hit writes.
    available: AtomicU64,
}

/// The count.
impl ByteLimit {
    pub(super) fn new() -> Self {
        Self {
            max_bytes: Gauge::default(),
            available: AtomicU64::new(0),
            loans: AtomicU64::new(0),
            reclaimable_bytes: Gauge::default(),
            wanted_bytes: AtomicU64::new(0),
            waker: AtomicCell::new(None),
        }
    }

    /// For a limit that has nothing charged to it.
    pub(super) fn set_max_bytes(&self, bytes: u64) {
        self.max_bytes.set(bytes);
        self.available.store(bytes.min(UNLIMITED), Relaxed);
    }

    #[inline(always)]
    pub(crate) fn max_bytes(&self) -> u64 {
        self.max_bytes.get()
    }

    #[inline(always)]
    pub(super) fn has_room(&self, bytes: u64) -> bool {
        bytes <= self.available.load(Relaxed) & !WATCHED
    }

    #[inline(always)]
    pub(super) fn try_charge(&self, bytes: u64) -> bool {
        let take = |word| if bytes <= word & !WATCHED { Some(word - bytes) } else { None };
        self.available.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    /// Says whether there is a waiter, for which the caller owes a [`wake_if_due`](Self::wake_if_due).
    #[inline(always)]
    pub(super) fn refund(&self, bytes: u64) -> bool {
        // Acquire: pairs with `watch`, for its waker and its bytes.
        self.available.fetch_add(bytes, Acquire) & WATCHED != 0
    }
}

/// Bookkeeping, which only the root is charged for.
impl ByteLimit {
    pub(crate) fn reclaimable_bytes(&self) -> u64 {
        self.reclaimable_bytes.get()
    }

    pub(crate) fn add_reclaimable(&self, bytes: u64) {
        self.reclaimable_bytes.add(bytes);
    }

    /// Returns the bytes for the caller to refund.
    pub(crate) fn lower_reclaimable_to(&self, bytes: u64) -> u64 {
        self.reclaimable_bytes.lower_to(bytes)
    }

    /// Whether a recall could make room.
    pub(super) fn is_worth_a_recall(&self) -> bool {
        self.has_loans() || self.reclaimable_bytes() > 0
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

    /// Forgets every loan, hold and waiter. The waker is leaked, since its code may need a thread that is gone.
    pub(super) fn forget_other_threads(&self) {
        self.loans.store(0, Relaxed);
        std::mem::forget(self.stop_watching());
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

/// The first waiter. Only a thread that has the queue's lock starts or stops a watch.
impl ByteLimit {
    /// Has `waker` woken when there is room for `bytes`, and returns the waker that it replaces.
    pub(super) fn watch(&self, bytes: u64, waker: &Arc<Waker>) -> Option<Arc<Waker>> {
        let old = self.waker.swap(Some(Arc::clone(waker)));
        self.wanted_bytes.store(bytes, Relaxed);
        // Release: pairs with `refund`.
        self.available.fetch_or(WATCHED, Release);
        old
    }

    pub(super) fn stop_watching(&self) -> Option<Arc<Waker>> {
        self.available.fetch_and(!WATCHED, Relaxed);
        self.waker.swap(None)
    }

    pub(crate) fn is_watched(&self) -> bool {
        self.available.load(Relaxed) & WATCHED != 0
    }

    /// Whether there is a waiter, and room for it or a chance of that.
    pub(super) fn is_due(&self) -> bool {
        let available = self.available.load(Relaxed);
        let most_bytes = (available & !WATCHED) + self.reclaimable_bytes();
        available & WATCHED != 0 && most_bytes >= self.wanted_bytes.load(Relaxed)
    }

    /// This runs the waiter's code, which may use the pool.
    #[cold]
    pub(super) fn wake_if_due(&self) {
        if self.is_due() {
            self.wake();
        }
    }

    /// This runs the waiter's code, which may use the pool.
    pub(crate) fn wake(&self) {
        if let Some(waker) = self.waker.swap(None) {
            wake(waker);
        }
    }
}

/// A waker's panic is no fault of the caller's, which has accounts to settle and others to wake.
pub(super) fn wake(waker: Arc<Waker>) {
    _ = catch_panic(|| waker.wake_by_ref());
    discard(waker);
}

/// A waker's destructor can panic too.
pub(super) fn discard(waker: Arc<Waker>) {
    _ = catch_panic(|| drop(waker));
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn limit(max_bytes: u64) -> ByteLimit {
        let limit = ByteLimit::new();
        limit.set_max_bytes(max_bytes);
        limit
    }

    #[test]
    fn the_count_reaches_the_maximum_and_never_passes_it() {
        let limit = limit(10);
        assert!(limit.try_charge(6) && !limit.try_charge(5) && !limit.try_charge(u64::MAX));
        assert!(limit.try_charge(4) && !limit.has_room(1));
    }

    #[test]
    fn a_waiter_is_due_once_it_fits() {
        let limit = limit(10);
        assert!(limit.try_charge(9) && !limit.refund(1));
        limit.watch(5, &Arc::new(Waker::noop().clone()));
        assert!(limit.refund(2) && !limit.is_due());
        assert!(limit.refund(1) && limit.is_due() && limit.has_room(5) && !limit.has_room(6));
        assert!(limit.stop_watching().is_some() && !limit.is_due());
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
