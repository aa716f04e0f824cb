//! The one way to charge an account: at each limit from there upwards, all or nothing.
//!
//! A cap passes every charge on. A prepaid account passes on only its overflow.

use std::{iter, mem};

use super::{limit::Balance, record::Account};

/// Charging.
impl Account {
    /// Charges every limit or none. The error has the one that is full.
    pub(crate) fn try_charge(&self, bytes: u64) -> Result<Charge<'_>, &Self> {
        self.check_room(bytes)?;
        self.try_charge_quickly(bytes)
    }

    /// Finds a limit that is full, without charging any. That spares the lower ones a charge which would have
    /// to be undone, and which could refuse another request meanwhile.
    pub(crate) fn check_room(&self, bytes: u64) -> Result<(), &Self> {
        match self.shares_of(bytes).find(|share| !share.fits) {
            Some(share) => Err(share.account),
            None => Ok(()),
        }
    }

    /// What a charge of `bytes` would come to at each limit that it reaches, the lowest first.
    pub(super) fn shares_of(&self, bytes: u64) -> impl Iterator<Item = Share<'_>> {
        let mut next = self.first_limit().map(|account| (account, bytes));
        iter::from_fn(move || {
            let (account, bytes) = next?;
            let balance = account.limit().balance();
            next = account.pass_on(bytes, balance.overflow_of_charge(bytes));
            Some(Share { account, bytes, fits: account.limit().has_room_at(balance, bytes) })
        })
    }

    /// The limit after this one, and how much of a change of `bytes` reaches it.
    fn pass_on(&self, bytes: u64, overflow_bytes: u64) -> Option<(&Self, u64)> {
        if !self.is_prepaid() {
            return self.next_limit().map(|next| (next, bytes));
        }
        if overflow_bytes == 0 {
            return None;
        }
        self.parent()?.first_limit().map(|next| (next, overflow_bytes))
    }

    /// Like `try_charge`, for a first attempt that will seldom fail.
    #[inline(always)]
    pub(crate) fn try_charge_quickly(&self, bytes: u64) -> Result<Charge<'_>, &Self> {
        let mut next = self.first_limit();
        while let Some(account) = next {
            if !account.limit().try_charge(bytes) {
                if let Some(full) = self.overflow_or_undo(account, bytes) {
                    return Err(full);
                }
                break;
            }
            next = account.next_limit();
        }
        Ok(Charge::take_over(self, bytes))
    }

    /// Ends a charge that has passed the limits below `last`, whose own count is too low. Returns the limit
    /// that refuses it, if any.
    #[cold]
    #[inline(never)]
    fn overflow_or_undo<'a>(&'a self, last: &'a Self, bytes: u64) -> Option<&'a Self> {
        let full = if last.is_prepaid() { last.charge_here(bytes).err()? } else { last };
        for account in self.limits().take_while(|account| account.id() != last.id()) {
            // Another thread's refund may have seen this charge, and so not told the queue.
            account.refund_here(bytes);
        }
        Some(full)
    }

    /// Charges this account's own limit, and its parent for any overflow.
    pub(super) fn charge_here(&self, bytes: u64) -> Result<(), &Self> {
        let Some(parent) = self.parent().filter(|_| self.is_prepaid()) else {
            return if self.limit().try_charge(bytes) { Ok(()) } else { Err(self) };
        };
        // The parent is charged first, or a refund could pass on an overflow that nobody has paid for.
        let mut paid = Charge::take_over(parent, 0);
        loop {
            let balance = self.limit().balance();
            if !self.limit().has_room_at(balance, bytes) {
                return Err(self);
            }
            let overflow_bytes = balance.overflow_of_charge(bytes);
            if overflow_bytes > paid.bytes() {
                paid.join(parent.try_charge(overflow_bytes - paid.bytes())?);
            }
            if self.limit().try_charge_at(balance, bytes) {
                paid.keep(overflow_bytes);
                return Ok(());
            }
        }
    }
}

/// Refunding. Unless a call is quiet, it may grant waiters and run their wakers, which may use the pool. So it
/// is not for a critical section.
///
/// | call | refunds | repays a reserve first | tells the queue |
/// | --- | --- | --- | --- |
/// | `refund` | every limit that a charge reaches | above a prepaid account | yes |
/// | `refund_quietly` | the same | above a prepaid account | no |
/// | `refund_prepaid` | the same | at every limit | yes |
/// | `refund_here` | this limit, and any overflow of it | above a prepaid account | yes |
impl Account {
    #[inline(always)]
    pub(crate) fn refund(&self, bytes: u64) {
        let Some(mut account) = self.first_limit() else { return };
        loop {
            let before = account.limit().refund(bytes);
            if !before.is_plain() {
                return account.finish_refund(bytes, before);
            }
            let Some(next) = account.next_limit() else { return };
            account = next;
        }
    }

    /// Refunds the limits above this one, and only then tells the queue, so that it finds room in them too.
    #[cold]
    #[inline(never)]
    fn finish_refund(&self, bytes: u64, before: Balance) {
        let next = self.pass_on(bytes, before.overflow_of_refund(bytes));
        let is_watched_above = refund_upwards(next, self.is_prepaid());
        if before.is_watched() || is_watched_above {
            self.notify_if_due();
        }
    }

    /// Refunds `bytes`, and tells nobody. That will do during a loan, since the queue looks again when the loans
    /// have ended.
    pub(crate) fn refund_quietly(&self, bytes: u64) {
        refund_upwards(self.first_limit().map(|account| (account, bytes)), false);
    }

    /// Refunds bytes that an account below this one had prepaid. They repay the reserves first.
    pub(super) fn refund_prepaid(&self, bytes: u64) {
        if refund_upwards(self.first_limit().map(|account| (account, bytes)), true) {
            self.notify_if_due();
        }
    }

    /// The reverse of [`charge_here`](Self::charge_here).
    pub(super) fn refund_here(&self, bytes: u64) {
        if self.is_prepaid() {
            self.refund(bytes);
        } else if self.limit().refund(bytes).is_watched() {
            self.notify_if_due();
        }
    }

    /// Tells the queue of each limit from here up that may have room for a waiter.
    pub(crate) fn notify_if_due(&self) {
        for account in self.ancestry().filter(|account| account.limit().is_due()) {
            account.notify();
        }
    }
}

/// Refunds from the `next` limit up, and says whether any was watched.
fn refund_upwards(mut next: Option<(&Account, u64)>, mut was_prepaid: bool) -> bool {
    let mut is_watched = false;
    while let Some((account, mut bytes)) = next {
        let own_bytes = if was_prepaid { account.reserve().repay(bytes) } else { bytes };
        let before = account.limit().refund(own_bytes);
        is_watched |= before.is_watched();
        if account.is_prepaid() {
            // Its reserve is among the bytes that it has, so a repayment stays here.
            bytes = own_bytes;
            was_prepaid = true;
        }
        next = account.pass_on(bytes, before.overflow_of_refund(bytes));
    }
    is_watched
}

/// Loans.
impl Account {
    /// Counts a loan at every limit, unless one of them has a hold.
    pub(super) fn start_loan(&self) -> bool {
        let Some(held) = self.all_limits().find(|account| !account.limit().start_loan()) else {
            return true;
        };
        for account in self.all_limits().take_while(|account| account.id() != held.id()) {
            account.limit().end_loan();
        }
        false
    }

    pub(super) fn end_loan(&self) {
        for account in self.all_limits() {
            account.limit().end_loan();
        }
    }
}

/// Overdrawing.
impl Account {
    /// Charges every limit, whether or not it has room. If one has none, keeping the charge counts an overdraft.
    ///
    /// The lower limits go first here. A refund may then pass on an overflow a moment before its parent is charged for it,
    /// which at worst lets a quota in early.
    pub(crate) fn force_charge(&self, bytes: u64) -> Charge<'_> {
        let (mut next, mut overdraws) = (self.first_limit().map(|account| (account, bytes)), false);
        while let Some((account, bytes)) = next {
            let before = account.limit().force_charge(bytes);
            // What has outlived its account is the parent's, and is not held to the old limit.
            overdraws |= account.is_open() && !account.limit().has_room_at(before, bytes);
            next = account.pass_on(bytes, before.overflow_of_charge(bytes));
        }
        Charge { account: self, bytes, overdraws }
    }

    #[cold]
    fn count_overdraft(&self) {
        for account in self.ancestry() {
            account.counts().overdrafts.add(1);
        }
    }
}

/// What one limit would have of a charge.
pub(super) struct Share<'a> {
    pub(super) account: &'a Account,
    pub(super) bytes: u64,
    pub(super) fits: bool,
}

/// Bytes that an account has been charged ahead of the memory. What is not kept is refunded, even in a panic.
#[must_use]
pub(crate) struct Charge<'a> {
    account: &'a Account,
    bytes: u64,
    overdraws: bool,
}

impl<'a> Charge<'a> {
    /// Takes over `bytes` that `account` has been charged already.
    #[inline(always)]
    pub(crate) fn take_over(account: &'a Account, bytes: u64) -> Self {
        Self { account, bytes, overdraws: false }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Adds another charge to the same account.
    pub(crate) fn join(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.overdraws |= other.overdraws;
        mem::forget(other);
    }

    /// Leaves `bytes` charged, for the memory that they have bought, and refunds the rest. An account
    /// with no limit may keep more than it was charged.
    #[inline(always)]
    pub(crate) fn keep(mut self, bytes: u64) {
        if self.overdraws {
            self.account.count_overdraft();
        }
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
        for above in account.all_limits() {
            above.moves().start();
        }
        Self(account)
    }
}

impl Drop for Moving<'_> {
    fn drop(&mut self) {
        for above in self.0.all_limits() {
            above.moves().finish();
        }
    }
}
