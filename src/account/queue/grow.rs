//! Changing the size of a quota. [`reserve`](crate::account::reserve) says why growth cannot deadlock.

use super::{
    admit::{Obstacle, Standing},
    ledger::Clerk,
    line::SUSPENDED,
    node::Turn,
    ticket::{Ask, AtMaximum, Outcome},
};
use crate::account::{limit::UNLIMITED, record::Account};

fn parent_of(quota: &Account) -> &Account {
    quota.parent().expect("it is not the root")
}

/// Growing.
impl Clerk<'_> {
    /// Grows a quota by `bytes` now, or not at all. What goes beyond its maximum is admitted as a new quota is.
    pub(super) fn try_grow<'b>(
        &mut self,
        quota: &'b Account,
        bytes: u64,
    ) -> Result<(), Obstacle<'b>> {
        let (parent, need_bytes) = (parent_of(quota), quota.need_bytes());
        for account in parent.limits() {
            account.refill_reserve();
            let left_bytes = account.reserve().left_bytes();
            if left_bytes < need_bytes {
                let full = account.check_room(1).err().unwrap_or(account);
                return Err(Obstacle { full, bytes: need_bytes - left_bytes });
            }
        }
        if bytes > need_bytes {
            self.charge_for_quota(parent, bytes - need_bytes, 0, Standing::Newcomer)?;
        }
        self.grow(quota, bytes);
        Ok(())
    }

    /// Adds `bytes` to a quota. Up to its need they come out of the reserves, and the rest has been charged.
    fn grow(&mut self, quota: &Account, bytes: u64) {
        let (parent, old_need_bytes) = (parent_of(quota), quota.need_bytes());
        for account in parent.limits() {
            account.reserve().take(bytes.min(old_need_bytes));
        }
        // The size changes before the room does. A request that is refused in between is to try again.
        let _moving = quota.moves().during();
        quota.limit().set_max_bytes(quota.limit().max_bytes() + bytes);
        self.change_need(parent, old_need_bytes, quota.need_bytes());
        self.count_quotas(parent, 0, bytes.into());
        self.place_growth(quota);
        quota.refund_here(bytes);
        for account in parent.limits() {
            account.refill_reserve();
        }
    }

    /// How much of a growth of `bytes` the quota's maximum allows. The error has what it does allow.
    pub(super) fn allowed_growth(
        &self,
        quota: &Account,
        bytes: u64,
        at_maximum: AtMaximum,
    ) -> Result<u64, u64> {
        // Growth that waits, and may not be cut short, has been promised its part.
        let promised_bytes = self.ledger.get(quota.id()).map_or(0, |node| node.promised_bytes);
        let left_bytes = quota.need_bytes() - promised_bytes;
        let can_pass =
            promised_bytes == 0 && quota.limit().max_bytes().saturating_add(bytes) < UNLIMITED;
        match at_maximum {
            _ if bytes <= left_bytes => Ok(bytes),
            AtMaximum::Stop => Ok(left_bytes),
            AtMaximum::Pass if can_pass => Ok(bytes),
            AtMaximum::Pass | AtMaximum::Refuse => Err(left_bytes),
        }
    }

    /// Puts a quota in its parent's lane with its present need, or takes it out if it does not wait to grow.
    pub(super) fn place_growth(&mut self, quota: &Account) {
        let waits = self.ledger.get(quota.id()).is_some_and(|node| !node.own_growths.is_empty());
        let lane = &mut self.ledger.node(parent_of(quota)).growths;
        lane.set_own(quota.id().into(), waits.then(|| quota.need_bytes()));
    }

    /// Grows the waiters below the prepaid account `top`, while the reserves have the whole need of one.
    pub(super) fn grow_waiters(&mut self, top: &Account) {
        while let Some(id) = self.next_growth(top) {
            let quota = self.accounts.get(id);
            // They get no more than its need together, so all of them fit.
            while let Some(&number) = self.ledger.node(quota).own_growths.first() {
                let Ask::Growth { mut bytes, at_maximum } = self.ledger.waiters[&number].ask else {
                    unreachable!("an admission has its own lane")
                };
                if at_maximum == AtMaximum::Stop {
                    bytes = bytes.min(quota.need_bytes() - self.ledger.node(quota).promised_bytes);
                }
                self.grow(quota, bytes);
                self.leave(number, Some(Outcome::Grown(bytes)));
            }
        }
        if top.has_minimum() {
            self.wait_for_refill(top);
        }
    }

    /// The id of the first quota below `top` that can grow.
    fn next_growth(&mut self, top: &Account) -> Option<u32> {
        let (mut account, mut most_bytes) = (top, u64::MAX);
        loop {
            self.ledger.node(account).growths.least_bytes()?;
            if account.has_limit() {
                account.refill_reserve();
                most_bytes = most_bytes.min(account.reserve().left_bytes());
            }
            let node = self.ledger.node(account);
            match node.growths.first_up_to(most_bytes) {
                Some(Turn::Own(id)) => return Some(id as u32),
                Some(Turn::Child(id)) => account = self.accounts.get(id),
                None => {
                    node.is_reserve_short = node.growths.least_bytes() != Some(SUSPENDED);
                    self.changed.push(account.id());
                    if account.id() == top.id() {
                        return None;
                    }
                    self.ledger.pass_up(account);
                    (account, most_bytes) = (top, u64::MAX);
                }
            }
        }
    }

    /// Has a child with a minimum, if its reserve is short, served again when the limit in its way has room.
    fn wait_for_refill(&mut self, child: &Account) {
        self.stop_waiting_for_refill(child);
        if !self.ledger.node(child).is_reserve_short {
            return;
        }
        match child.check_room(1) {
            Err(full) if full.id() == child.id() => {}
            Err(full) => {
                self.ledger.node(child).refills_from = Some(full.id());
                self.ledger.node(full).refills.insert(child.id());
                self.changed.push(full.id());
            }
            // Room has just been made.
            Ok(()) => self.to_serve.push(child.id()),
        }
    }

    pub(super) fn stop_waiting_for_refill(&mut self, child: &Account) {
        if let Some(id) = self.ledger.node(child).refills_from.take() {
            self.ledger.node(self.accounts.get(id)).refills.remove(&child.id());
            self.changed.push(id);
        }
    }

    /// Serves the children that wait for room at `account` to refill their reserves, until it has none.
    pub(super) fn refill_minimums(&mut self, account: &Account) {
        while let Some(&id) = self.ledger.node(account).refills.first() {
            self.grow_waiters(self.accounts.get(id));
            if self.ledger.node(account).refills.contains(&id) {
                return;
            }
        }
    }
}

/// Giving bytes back.
impl Clerk<'_> {
    /// Takes up to `bytes` that are not in use off a quota, and returns how many.
    pub(super) fn shrink(&mut self, quota: &Account, bytes: u64) -> u64 {
        let (parent, old_need_bytes) = (parent_of(quota), quota.need_bytes());
        // The room changes before the size does. A request that is refused in between is to see the new size.
        let _moving = quota.moves().during();
        let bytes = loop {
            let unused_bytes = bytes.min(quota.limit().room_bytes());
            if unused_bytes == 0 || quota.limit().try_charge(unused_bytes) {
                break unused_bytes;
            }
        };
        quota.limit().set_max_bytes(quota.limit().max_bytes() - bytes);
        self.change_need(parent, old_need_bytes, quota.need_bytes());
        self.count_quotas(parent, 0, -i128::from(bytes));
        self.place_growth(quota);
        parent.refund_prepaid(bytes);
        self.to_serve.extend([parent.id(), quota.id()]);
        bytes
    }

    /// For a quota, or a child with a minimum, whose last handle has gone. It goes on paying only for its buffers.
    pub(super) fn close(&mut self, account: &Account) {
        let parent = parent_of(account);
        if account.is_quota() {
            account.is_in_the_ledger().set(0);
            self.change_need(parent, account.need_bytes(), 0);
            self.count_quotas(parent, -1, -i128::from(account.limit().max_bytes()));
        } else {
            parent.count_minimum(account.limit().prepaid_bytes().wrapping_neg());
        }
        if account.has_limit() {
            // A buffer that grows in the middle of this finds too little room, and is to try again.
            let _moving = account.moves().during();
            parent.refund_prepaid(account.limit().stop_prepaying());
        }
        self.to_serve.push(parent.id());
    }

    /// Counts a quota below `parent` with another need, and resizes the reserves. A rise is left owed.
    pub(super) fn change_need(&mut self, parent: &Account, old_bytes: u64, new_bytes: u64) {
        if old_bytes == new_bytes {
            return;
        }
        for account in parent.limits() {
            let greatest_bytes = self.ledger.node(account).replace_need(old_bytes, new_bytes);
            self.changed.push(account.id());
            let free_bytes = account.reserve().resize(greatest_bytes);
            if free_bytes > 0 {
                account.refund_here(free_bytes);
            }
        }
    }
}

impl Account {
    /// Repays this limit's reserve out of such room as there is.
    fn refill_reserve(&self) {
        let mut bytes = self.reserve().owed_bytes();
        while bytes > 0 {
            let Err(full) = self.charge_here(bytes) else { return self.repay_reserve(bytes) };
            // Only an overflow reaches a limit above, so that one's room counts beside the minimum's.
            let share = self.shares_of(bytes).find(|share| share.account.id() == full.id());
            let missing_bytes =
                share.map_or(0, |it| it.bytes.saturating_sub(full.limit().room_bytes()));
            bytes -= missing_bytes;
        }
    }

    /// Puts `bytes` that this limit has been charged into its reserve, and refunds what is not owed.
    pub(super) fn repay_reserve(&self, bytes: u64) {
        let rest_bytes = self.reserve().repay(bytes);
        if rest_bytes > 0 {
            self.refund_here(rest_bytes);
        }
    }
}
