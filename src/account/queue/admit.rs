//! Admitting new quotas.
//!
//! The next waiter is the first, in its tenant's turn, that would fit if all the open quotas ended. If it does
//! not fit yet, it holds back all later ones at the limit that is full, so it cannot be starved. A waiter that
//! would not fit even then is passed over, and keeps its place.
//!
//! In the names here, *later* means "if all the open quotas ended".

use super::{
    ledger::{Clerk, to_bytes},
    line::SUSPENDED,
    node::Turn,
    ticket::{Ask, NoBookkeeping, Outcome},
};
use crate::account::{
    limit::UNLIMITED,
    record::{Account, Kind},
};

/// More than any sum of sizes.
const NO_LIMIT: i128 = 1 << 100;

/// The limit that is in a request's way.
#[derive(Clone, Copy)]
pub(super) struct Obstacle<'a> {
    pub(super) full: &'a Account,
    /// What the request would have had to find there.
    pub(super) bytes: u64,
}

/// Who is asking.
#[derive(Clone, Copy)]
pub(super) enum Standing<'a> {
    /// A request that is not in line, and so comes after all that are.
    Newcomer,
    /// The next waiter below this prepaid account. It has no turn above that.
    NextBelow(&'a Account),
}

impl Clerk<'_> {
    /// Admits the waiters below the prepaid account `top`, as far as it can pay for them itself.
    pub(super) fn admit_waiters(&mut self, top: &Account) {
        while let Some(number) = self.next_admission(top) {
            let waiter = &self.ledger.waiters[&number];
            let parent = self.accounts.get(waiter.account);
            let Ask::Quota { bytes, max_bytes } = waiter.ask else {
                unreachable!("a growth has its own lane")
            };
            match self.try_admit(parent, bytes, max_bytes, Standing::NextBelow(top)) {
                Ok(outcome) => {
                    self.end_turn(parent);
                    self.leave(number, Some(outcome));
                }
                Err(Obstacle { full, bytes }) if full.is_within(top) => {
                    self.ledger.node(full).holds_back_later = true;
                    self.suspend(full, bytes.into());
                    if full.id() == top.id() {
                        return;
                    }
                }
                Err(_) => {
                    // It needs more than this child's minimum, and waits for its turn above.
                    self.ledger.node(top).holds_back_later = true;
                    return;
                }
            }
        }
    }

    /// The ticket of the waiter whose turn it is below `top`.
    fn next_admission(&mut self, top: &Account) -> Option<u64> {
        let (mut account, mut parent_bytes) = (top, self.room_later_above(top));
        loop {
            // Read once: a refund between two readings would leave a waiter with neither a turn nor a watch.
            let own_bytes = self.own_room_later(account);
            let most_bytes = own_bytes.min(self.room_later_from(parent_bytes, account));
            match self.ledger.node(account).admissions.first_up_to(to_bytes(most_bytes)) {
                Some(Turn::Own(number)) => return Some(number),
                Some(Turn::Child(id)) => {
                    (account, parent_bytes) = (self.accounts.get(id), most_bytes)
                }
                None => {
                    self.pass_over(account, own_bytes);
                    if account.id() == top.id() {
                        return None;
                    }
                    (account, parent_bytes) = (top, self.room_later_above(top));
                }
            }
        }
    }

    /// The largest quota that the payers above `account` could give if all the open quotas ended.
    fn room_later_above(&self, account: &Account) -> i128 {
        let payers: Vec<&Account> = account.payers().skip(1).collect();
        payers.iter().rev().fold(NO_LIMIT, |bytes, payer| {
            self.own_room_later(payer).min(self.room_later_from(bytes, payer))
        })
    }

    /// The largest that `account` could then pay for, if its parent could give `parent_bytes`.
    fn room_later_from(&self, parent_bytes: i128, account: &Account) -> i128 {
        parent_bytes.max(0) + self.ledger.minimum_later(account)
    }

    /// The largest that its own limit would then allow.
    fn own_room_later(&self, account: &Account) -> i128 {
        if !account.has_limit() {
            return NO_LIMIT;
        }
        self.ledger.available_later(account) + i128::from(account.limit().max_overflow_bytes())
    }

    /// For an account none of whose waiters would fit. If its own limit is why, with room for `own_bytes`, that is
    /// watched.
    fn pass_over(&mut self, account: &Account, own_bytes: i128) {
        let least_bytes = self.ledger.node(account).admissions.least_bytes();
        match least_bytes.filter(|&bytes| bytes != SUSPENDED) {
            Some(bytes) if bytes > to_bytes(own_bytes) => {
                self.suspend(account, i128::from(bytes) - self.ledger.returning_bytes(account));
            }
            _ => self.ledger.pass_up(account),
        }
    }

    /// Leaves the waiters below `account` out of every search, until its limit has room for `bytes`.
    fn suspend(&mut self, account: &Account, bytes: i128) {
        let node = self.ledger.node(account);
        // A repayment of the reserve brings a waiter nearer without raising the count, so the watch allows for all.
        let wanted_bytes =
            bytes - i128::from(node.owed_bytes) - i128::from(account.limit().max_overflow_bytes());
        node.admission_wants = Some(wanted_bytes as i64);
        self.changed.push(account.id());
        self.ledger.pass_up(account);
    }

    /// Sends `parent`, and each account above it, behind the others that wait.
    fn end_turn(&mut self, parent: &Account) {
        self.ledger.node(parent).admissions.end_own_turn();
        for (child, above) in parent.payers().zip(parent.payers().skip(1)) {
            self.ledger.node(above).admissions.set_child(child.id(), None);
        }
    }

    /// Opens a quota with one handle, unless a limit is in the way.
    pub(super) fn try_admit<'b>(
        &mut self,
        parent: &'b Account,
        bytes: u64,
        max_bytes: Option<u64>,
        standing: Standing<'_>,
    ) -> Result<Outcome, Obstacle<'b>> {
        let reaches_the_root = parent.shares_of(bytes.max(1)).any(|share| share.account.is_root());
        if let Err(bytes) = self.host.pay_for_bookkeeping(!reaches_the_root) {
            return match parent.all_limits().last().filter(|_| reaches_the_root) {
                Some(root) => Err(Obstacle { full: root, bytes }),
                None => Ok(Outcome::Failed(NoBookkeeping::Budget)),
            };
        }
        let max_bytes = max_bytes.map_or(0, |max_bytes| max_bytes.min(UNLIMITED - 1));
        let need_bytes = max_bytes.saturating_sub(bytes);
        self.charge_for_quota(parent, bytes, need_bytes, standing)?;
        let Ok(quota) = self.accounts.open(parent, Kind::Quota { max_bytes }, bytes) else {
            self.change_need(parent, need_bytes, 0);
            parent.refund_prepaid(bytes);
            return Ok(Outcome::Failed(NoBookkeeping::Heap));
        };
        quota.is_in_the_ledger().set(1);
        self.count_quotas(parent, 1, bytes.into());
        Ok(Outcome::Opened(quota.id()))
    }

    /// Charges `parent` for `bytes`, and leaves each of its reserves full and at least `need_bytes` large.
    pub(super) fn charge_for_quota<'b>(
        &mut self,
        parent: &'b Account,
        bytes: u64,
        need_bytes: u64,
        standing: Standing<'_>,
    ) -> Result<(), Obstacle<'b>> {
        let reserve_cost = |account: &Account| {
            let reserve = account.reserve();
            reserve.owed_bytes() + need_bytes.saturating_sub(reserve.full_bytes())
        };
        let costs: Vec<(&Account, u64)> = (parent.limits())
            .map(|account| (account, bytes.saturating_add(reserve_cost(account))))
            .collect();
        loop {
            // Nothing is charged until all is seen to fit, so a request that fails is in nobody's way.
            for &(account, cost_bytes) in &costs {
                self.check_way(account, cost_bytes, standing)?;
            }
            let is_refused =
                |&(account, bytes): &(&Account, u64)| account.charge_here(bytes).is_err();
            let Some(refused) = costs.iter().position(is_refused) else { break };
            // A buffer has just taken the room.
            for &(account, cost_bytes) in &costs[..refused] {
                account.refund_here(cost_bytes);
            }
        }
        self.change_need(parent, 0, need_bytes);
        for (account, cost_bytes) in costs {
            account.repay_reserve(cost_bytes - bytes);
        }
        Ok(())
    }

    /// Finds what is in the way of charging `bytes` to the limit of `account` alone, with any overflow.
    fn check_way<'b>(
        &self,
        account: &'b Account,
        bytes: u64,
        standing: Standing<'_>,
    ) -> Result<(), Obstacle<'b>> {
        for share in account.shares_of(bytes) {
            let has_turn = match standing {
                Standing::Newcomer => {
                    self.ledger.get(share.account.id()).is_none_or(|node| !node.holds_back_later)
                }
                Standing::NextBelow(top) => !top.has_minimum() || share.account.is_within(top),
            };
            if !share.fits || !has_turn {
                return Err(Obstacle { full: share.account, bytes: share.bytes });
            }
            if !account.is_prepaid() {
                // The next limit has a cost of its own.
                break;
            }
        }
        Ok(())
    }
}
