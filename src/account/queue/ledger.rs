//! All that the queue's lock guards, and how a change at one account reaches the nodes above it.

use std::{collections::BTreeMap, mem, sync::Arc, task::Waker};

use super::{
    Host,
    line::SUSPENDED,
    node::Node,
    ticket::{Answer, Ask},
};
use crate::{
    account::{record::Account, tree::Accounts},
    base::sync::Clock,
};

#[derive(Default)]
pub(super) struct Ledger {
    /// By account. The waiters and the open quotas that a node stands for keep its account open.
    nodes: BTreeMap<u32, Box<Node>>,
    /// By ticket.
    pub(super) waiters: BTreeMap<u64, Waiter>,
    /// Whether it has yet to enter the quotas that an earlier ledger has granted.
    lacks_quotas: bool,
}

pub(super) struct Waiter {
    /// The parent of the quota that it asks for, or the quota that is to grow.
    pub(super) account: u32,
    pub(super) ask: Ask,
    /// In an `Arc`, since cloning a waker runs the waiter's code.
    pub(super) waker: Arc<Waker>,
    pub(super) answer: Arc<Answer>,
}

/// What must wait until the lock is free. Waking or dropping a waker runs code that may use the pool.
#[derive(Default)]
pub(super) struct Deferred {
    pub(super) wake: Vec<Arc<Waker>>,
    pub(super) drop: Vec<Arc<Waker>>,
    /// The watched limits that have something to recall, each with a reference.
    pub(super) recall: Vec<u32>,
}

/// The ledger in the hands of the thread that has the lock.
pub(super) struct Clerk<'a> {
    pub(super) ledger: &'a mut Ledger,
    pub(super) accounts: &'a Accounts,
    pub(super) host: &'a dyn Host,
    pub(super) clock: &'a Clock,
    pub(super) deferred: Deferred,
    /// The accounts whose waiters are to be looked at before the lock is given up.
    pub(super) to_serve: Vec<u32>,
    /// The nodes whose watches may be out of date.
    pub(super) changed: Vec<u32>,
}

impl Ledger {
    pub(super) fn node(&mut self, account: &Account) -> &mut Node {
        self.nodes.entry(account.id()).or_default()
    }

    pub(super) fn get(&self, id: u32) -> Option<&Node> {
        self.nodes.get(&id).map(|node| &**node)
    }

    pub(super) fn remove(&mut self, id: u32) {
        self.nodes.remove(&id);
    }

    /// What would be available at a limit if all the open quotas below it ended.
    pub(super) fn available_later(&self, account: &Account) -> i128 {
        i128::from(account.limit().balance().available_bytes()) + self.returning_bytes(account)
    }

    /// What would come back to a limit if all the open quotas below it ended.
    pub(super) fn returning_bytes(&self, account: &Account) -> i128 {
        let quota_bytes = self.get(account.id()).map_or(0, |node| node.quota_bytes);
        quota_bytes + i128::from(account.reserve().left_bytes())
    }

    /// How much of a child's minimum would then be unused.
    pub(super) fn minimum_later(&self, account: &Account) -> i128 {
        if account.has_minimum() { self.available_later(account).max(0) } else { 0 }
    }

    fn count_quotas(&mut self, parent: &Account, more: i64, more_bytes: i128) {
        for payer in parent.payers() {
            let node = self.node(payer);
            node.open_quotas = node.open_quotas.wrapping_add_signed(more);
        }
        self.node(parent).quota_bytes += more_bytes;
        self.pass_up(parent);
    }

    pub(super) fn after_fork() -> Self {
        Self { lacks_quotas: true, ..Self::default() }
    }

    /// Enters the quotas that the parent process had granted, unless that has been done.
    pub(super) fn recount_after_fork(&mut self, accounts: &Accounts) {
        if !mem::take(&mut self.lacks_quotas) {
            return;
        }
        accounts.for_each_in_the_ledger(|quota| {
            let parent = quota.parent().expect("a quota has a parent");
            for account in parent.limits() {
                self.node(account).replace_need(0, quota.need_bytes());
            }
            self.count_quotas(parent, 1, quota.limit().max_bytes().into());
        });
    }

    /// Brings the nodes above `account` up to date with it.
    pub(super) fn pass_up(&mut self, account: &Account) {
        for (child, parent) in account.payers().zip(account.payers().skip(1)) {
            let (minimum_bytes, mut counted_bytes) =
                (self.minimum_later(child), self.node(child).quota_bytes);
            if child.has_minimum() {
                // The parent gets back only what it is charged beyond the minimum.
                let overflow_bytes = child.limit().balance().overflow_of_refund(u64::MAX);
                counted_bytes = self.returning_bytes(child).min(overflow_bytes.into());
            }

            let node = self.node(child);
            let more_bytes = counted_bytes - node.counted_bytes;
            node.counted_bytes = counted_bytes;
            let admission_bytes = node.admissions.least_bytes().map(|bytes| {
                let is_suspended = bytes == SUSPENDED || node.admission_wants.is_some();
                if is_suspended { SUSPENDED } else { to_bytes(i128::from(bytes) - minimum_bytes) }
            });
            let growth_bytes = match node.growths.least_bytes() {
                // Below a minimum, quotas grow out of that child's reserve and none above it.
                _ if child.has_minimum() => None,
                Some(_) if node.is_reserve_short => Some(SUSPENDED),
                bytes => bytes,
            };

            let node = self.node(parent);
            node.quota_bytes += more_bytes;
            node.admissions.set_child(child.id(), admission_bytes);
            node.growths.set_child(child.id(), growth_bytes);
        }
    }
}

/// Clamps a sum to the sizes that a line can hold.
pub(super) fn to_bytes(sum: i128) -> u64 {
    sum.clamp(0, (SUSPENDED - 1).into()) as u64
}

impl Clerk<'_> {
    /// Grants all that can be granted now, after a change at `account`.
    pub(super) fn serve(&mut self, account: &Account) {
        // With no waiter there is nothing to grant, and no watch.
        let top = account.payers().last().expect("it is its own payer");
        if self.ledger.get(top.id()).is_none_or(|node| node.wait_starts.is_empty()) {
            return;
        }
        self.reconsider(account);
        // Growth comes first, since a quota that has finished makes room and a new one only takes it.
        for payer in account.payers() {
            if payer.is_prepaid() {
                self.grow_waiters(payer);
            }
            self.refill_minimums(payer);
        }
        for payer in account.payers().filter(|payer| payer.is_prepaid()) {
            self.admit_waiters(payer);
        }
    }

    /// Forgets what was in the way at `account` and above it.
    pub(super) fn reconsider(&mut self, account: &Account) {
        for payer in account.payers() {
            let node = self.ledger.node(payer);
            node.admission_wants = None;
            node.owed_bytes = payer.reserve().owed_bytes();
            node.holds_back_later = false;
            node.is_reserve_short = false;
            self.changed.push(payer.id());
        }
        self.ledger.pass_up(account);
    }

    /// Serves every account that has been noted for it or is due, and leaves each limit with the watch that it needs.
    pub(super) fn settle(&mut self) {
        loop {
            while let Some(id) = self.to_serve.pop().or_else(|| self.take_due()) {
                // An account without a node has no waiter, and may have ended.
                if self.ledger.get(id).is_some() {
                    self.serve(self.accounts.get(id));
                }
            }
            self.update_watches();
            if self.to_serve.is_empty() {
                return;
            }
        }
    }

    /// Takes the mark of a limit that is due, and wakes a waiter there if a recall has stalled.
    fn take_due(&mut self) -> Option<u32> {
        let id = self.accounts.take_due()?;
        if self.accounts.take_stalled(id) {
            self.wake_oldest(id);
        }
        Some(id)
    }

    /// Counts quotas that open or close below `parent`, and a change in their size.
    pub(super) fn count_quotas(&mut self, parent: &Account, more: i64, more_bytes: i128) {
        for payer in parent.payers() {
            payer.counts().set_aside_bytes.add(more_bytes as u64);
            self.changed.push(payer.id());
        }
        self.ledger.count_quotas(parent, more, more_bytes);
    }
}
