//! Keeping a watch on each limit at which a refund could let a waiter in.
//!
//! A watched limit has a hold, and its loans are recalled, so that every free under it reaches its count.

use super::{ledger::Clerk, node::Node};
use crate::account::record::Account;

/// A watch that wants to hear of every refund.
const ANY_REFUND: i64 = i64::MIN;

fn wanted_watch(account: &Account, node: &Node) -> Option<i64> {
    // What is freed within a minimum reaches no limit above, yet a waiter then needs less of those.
    let waits_on_minimum = account.has_minimum() && !node.wait_starts.is_empty();
    if waits_on_minimum || node.is_reserve_short || !node.refills.is_empty() {
        return Some(ANY_REFUND);
    }
    node.admission_wants
}

impl Clerk<'_> {
    /// Gives each changed node the watch that it needs, and removes those that are no longer used.
    pub(super) fn update_watches(&mut self) {
        while let Some(id) = self.changed.pop() {
            let Some(node) = self.ledger.get(id) else { continue };
            let account = self.accounts.get(id);
            if node.refills_from.is_some() && node.growths.least_bytes().is_none() {
                self.stop_waiting_for_refill(account);
            }
            self.update_watch(account);
            let node = self.ledger.node(account);
            if node.is_unused() && node.refills.is_empty() {
                self.ledger.remove(id);
            }
        }
    }

    fn update_watch(&mut self, account: &Account) {
        let (node, limit) = (self.ledger.node(account), account.limit());
        let (old, new) = (node.watch, wanted_watch(account, node));
        node.watch = new;
        let Some(wanted_bytes) = new else {
            if old.is_some() {
                limit.stop_watching();
                limit.end_hold();
            }
            return;
        };
        if old.is_none() {
            limit.start_hold();
        }
        if old != new {
            limit.watch(wanted_bytes);
        }
        // The count is read again if a refund may have gone unheard: before this watch, or at the end of a loan.
        let has_loans = limit.has_loans();
        let is_new_or_keener = old.is_none_or(|old_bytes| wanted_bytes < old_bytes);
        if is_new_or_keener || (node.had_loans && !has_loans) {
            self.to_serve.push(account.id());
        }
        node.had_loans = has_loans;

        let is_worth_a_recall = has_loans || (limit.reclaimable_bytes() > 0 && limit.is_due());
        if is_worth_a_recall && !self.deferred.recall.contains(&account.id()) {
            account.retain();
            self.deferred.recall.push(account.id());
        }
    }
}
