//! The one way to charge an account: at each limit from there upwards, all or nothing.

use std::mem;

use super::{limit::ByteLimit, record::Account};

impl Account {
    /// Charges every limit or none. The error has the one that is full.
    pub(crate) fn try_charge(&self, bytes: u64) -> Result<Charge<'_>, &Self> {
        self.check_room(bytes)?;
        self.try_charge_quickly(bytes)
    }

    /// Finds a limit that is full, without charging any. That spares the lower ones a charge which would have
    /// to be undone, and which could refuse another request meanwhile.
    pub(crate) fn check_room(&self, bytes: u64) -> Result<(), &Self> {
        match self.limits().find(|account| !account.limit().has_room(bytes)) {
            Some(full) => Err(full),
            None => Ok(()),
        }
    }

    /// Like `try_charge`, for a first attempt that will seldom fail.
    #[inline(always)]
    pub(crate) fn try_charge_quickly(&self, bytes: u64) -> Result<Charge<'_>, &Self> {
        self.charge_each(bytes, ByteLimit::wake_if_due)?;
        Ok(Charge { account: self, bytes })
    }

    /// `wake` gets each watched limit whose charge had to be undone, since another thread's refund may have
    /// seen that charge and woken nobody.
    #[inline(always)]
    pub(super) fn charge_each(&self, bytes: u64, wake: impl Fn(&ByteLimit)) -> Result<(), &Self> {
        for account in self.limits() {
            if !account.limit().try_charge(bytes) {
                self.undo_charge_below(account, bytes, wake);
                return Err(account);
            }
        }
        Ok(())
    }

    #[cold]
    fn undo_charge_below(&self, full: &Self, bytes: u64, wake: impl Fn(&ByteLimit)) {
        for account in self.limits().take_while(|account| account.id() != full.id()) {
            if account.limit().refund(bytes) {
                wake(account.limit());
            }
        }
    }

    /// Refunds `bytes`, and wakes the waiters that now fit. Not for a critical section or the queue's lock.
    #[inline(always)]
    pub(crate) fn refund(&self, bytes: u64) {
        for account in self.limits() {
            if account.limit().refund(bytes) {
                return account.finish_refund_and_wake(bytes);
            }
        }
    }

    /// Refunds the limits above this one, and only then wakes, so that a waiter finds room in them too.
    #[cold]
    #[inline(never)]
    fn finish_refund_and_wake(&self, bytes: u64) {
        for account in self.limits().skip(1) {
            account.limit().refund(bytes);
        }
        for account in self.limits() {
            account.limit().wake_if_due();
        }
    }

    /// Refunds `bytes`, and wakes nobody. That will do during a loan, since a waiter looks again when the loans
    /// have ended.
    pub(crate) fn refund_quietly(&self, bytes: u64) {
        for account in self.limits() {
            account.limit().refund(bytes);
        }
    }

    /// Counts a loan at every limit, unless one of them has a hold.
    pub(super) fn start_loan(&self) -> bool {
        let Some(held) = self.limits().find(|account| !account.limit().start_loan()) else {
            return true;
        };
        for account in self.limits().take_while(|account| account.id() != held.id()) {
            account.limit().end_loan();
        }
        false
    }

    pub(super) fn end_loan(&self) {
        for account in self.limits() {
            account.limit().end_loan();
        }
    }
}

/// Bytes that an account has been charged ahead of the memory. What is not kept is refunded, even in a panic.
#[must_use]
pub(crate) struct Charge<'a> {
    account: &'a Account,
    bytes: u64,
}

impl<'a> Charge<'a> {
    /// Takes over `bytes` that `account` has been charged already.
    pub(crate) fn take_over(account: &'a Account, bytes: u64) -> Self {
        Self { account, bytes }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Adds another charge to the same account.
    pub(crate) fn join(&mut self, other: Self) {
        self.bytes += other.bytes;
        mem::forget(other);
    }

    /// Leaves `bytes` charged, for the memory that they have bought, and refunds the rest. An account
    /// with no limit may keep more than it was charged.
    #[inline(always)]
    pub(crate) fn keep(mut self, bytes: u64) {
        self.bytes = self.bytes.saturating_sub(bytes);
    }
}

impl Drop for Charge<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.account.refund(self.bytes);
        }
    }
}

/// Counts as a move at each of an account's limits, until it drops.
pub(crate) struct Moving<'a>(&'a Account);

impl<'a> Moving<'a> {
    pub(crate) fn start(account: &'a Account) -> Self {
        for above in account.limits() {
            above.moves().start();
        }
        Self(account)
    }
}

impl Drop for Moving<'_> {
    fn drop(&mut self) {
        for above in self.0.limits() {
            above.moves().finish();
        }
    }
}
