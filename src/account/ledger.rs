//! All the accounts of a pool, and what is written along a path through them.
//!
//! Whoever names an account has a reference to it, and so to its ancestors.

use std::{iter, sync::atomic::Ordering::SeqCst};

use super::{
    record::{Account, AccountId, TAB_REFERENCES, Terms},
    tab::Tab,
};
use crate::base::{
    containers::{IdSet, Table},
    error::AllocError,
    settings::advance_bytes,
    sync::fence,
};

/// What one buffer counts for.
#[derive(Clone, Copy)]
pub(crate) struct Debit {
    pub(crate) account: AccountId,
    pub(crate) cost_bytes: u64,
    pub(crate) requested_bytes: u64,
}

pub(crate) struct Accounts {
    pub(crate) root: Account,
    /// From account 1 on.
    records: Table<Account>,
    vacant: IdSet,
}

/// The tree.
impl Accounts {
    pub(crate) fn new(max_bytes: u64) -> Self {
        let root = Account::new(AccountId::ROOT, max_bytes);
        Self { root, records: Table::new(), vacant: IdSet::new() }
    }

    pub(crate) fn get(&self, id: AccountId) -> &Account {
        id.0.checked_sub(1).map_or(&self.root, |index| &self.records[index])
    }

    /// Opens an account with one handle. For a quota, the caller has set its bytes aside.
    #[allow(unsafe_code)]
    pub(crate) fn open(&self, terms: Terms) -> Result<AccountId, AllocError> {
        let new =
            |index| self.vacant.reserve(index).map(|()| Account::new(AccountId(index + 1), 0));
        let account = match self.vacant.take(|_| true) {
            Some(index) => &self.records[index],
            None => self.records.push(new)?,
        };
        self.retain(terms.parent);
        // SAFETY: the record is vacant, and this thread's.
        unsafe { account.open(terms) };
        Ok(account.id)
    }

    pub(crate) fn retain(&self, id: AccountId) {
        self.ancestry(id).take(1).for_each(|account| account.retain(1));
    }

    /// Ends a reference. A quota's last returns its bytes, and wakes who waits for them.
    pub(crate) fn release(&self, id: AccountId) {
        self.release_many(id, 1, true);
    }

    fn release_many(&self, mut id: AccountId, mut count: u64, wakes: bool) {
        while id != AccountId::ROOT && self.get(id).release(count) {
            let account = self.get(id);
            (id, count) = (account.parent(), 1);
            if account.is_quota() {
                self.end_set_aside(id, account.max_bytes());
                if wakes {
                    fence(SeqCst);
                    // Whether the rest is in heaps is for the waiter to find out.
                    let watched = self.quota_limits(id).filter(|limit| limit.watch.is_due(|| 0));
                    watched.for_each(|limit| limit.watch.wake());
                }
            }
            self.vacant.insert(account.id.0 - 1);
        }
    }

    /// Calls `each` on the open accounts, with a reference.
    pub(crate) fn for_each(&self, mut each: impl FnMut(&Account)) {
        for (_, account) in self.records.iter().filter(|(_, account)| account.try_retain()) {
            each(account);
            self.release(account.id);
        }
    }

    /// An account and those above it, without the root.
    pub(crate) fn ancestry(&self, id: AccountId) -> impl Iterator<Item = &Account> + Clone {
        self.path(id, |_| true)
    }

    /// The accounts that a buffer of `id` counts against.
    pub(crate) fn limits(&self, id: AccountId) -> impl Iterator<Item = &Account> + Clone {
        self.path(id, |account| !account.is_quota())
    }

    /// The accounts that a quota from `id` counts against.
    pub(crate) fn quota_limits(&self, id: AccountId) -> impl Iterator<Item = &Account> + Clone {
        self.limits(id).chain((!self.limits(id).any(Account::is_quota)).then_some(&self.root))
    }

    fn path(
        &self,
        id: AccountId,
        goes_on: fn(&Account) -> bool,
    ) -> impl Iterator<Item = &Account> + Clone {
        let below_root = move |id| (id != AccountId::ROOT).then(|| self.get(id));
        iter::successors(below_root(id), move |account| {
            goes_on(account).then(|| below_root(account.parent()))?
        })
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        self.records.metadata_bytes() + self.vacant.metadata_bytes()
    }
}

/// Charges all of `limits` or none, and then says which is full.
fn charge_all<'a>(
    limits: impl Iterator<Item = &'a Account> + Clone,
    bytes: u64,
) -> Result<(), AccountId> {
    // Looking first spares the others a charge that would be rolled back, and could refuse a request.
    let is_full = |limit: &&Account| limit.max_bytes().saturating_sub(limit.used_bytes()) < bytes;
    limits.clone().find(is_full).map_or(Ok(()), |full| Err(full.id))?;
    let Some(full) = limits.clone().find(|limit| !limit.charge(bytes)) else { return Ok(()) };
    limits.take_while(|limit| limit.id != full.id).for_each(|limit| limit.refund(bytes));
    Err(full.id)
}

/// Caps and counts.
impl Accounts {
    /// Charges for a buffer, or says which account is full. After a refusal, call [`wake`](Self::wake).
    pub(crate) fn charge(&self, id: AccountId, bytes: u64) -> Result<(), AccountId> {
        charge_all(self.limits(id), bytes)
    }

    pub(crate) fn refund(&self, id: AccountId, bytes: u64) {
        self.limits(id).for_each(|limit| limit.refund(bytes));
    }

    /// Charges for a quota from `id`, or says which account is full.
    pub(crate) fn set_aside(&self, id: AccountId, bytes: u64) -> Result<(), AccountId> {
        charge_all(self.quota_limits(id).filter(|limit| self.has_cap(limit)), bytes)?;
        self.quota_limits(id).for_each(|limit| _ = limit.counts.set_aside_bytes.add(bytes));
        Ok(())
    }

    pub(crate) fn end_set_aside(&self, id: AccountId, bytes: u64) {
        for limit in self.quota_limits(id) {
            limit.counts.set_aside_bytes.add(bytes.wrapping_neg());
            self.has_cap(limit).then(|| limit.refund(bytes));
        }
    }

    /// A pool with no budget keeps no sum of what it has promised, which could overflow.
    pub(crate) fn has_cap(&self, account: &Account) -> bool {
        account.id != AccountId::ROOT || account.max_bytes() < u64::MAX
    }

    /// Wakes the waiters that may fit after a refund to `id`. Not for a thread that is in its heap.
    pub(crate) fn wake(&self, id: AccountId) {
        fence(SeqCst);
        let due = self.quota_limits(id).filter(|limit| limit.watch.is_due(|| limit.used_bytes()));
        due.for_each(|limit| limit.watch.wake());
    }

    /// Counts a new buffer that has been charged for.
    pub(crate) fn lent(&self, debit: Debit, missed: bool) {
        for Account { counts, .. } in self.ancestry(debit.account) {
            if missed { &counts.misses } else { &counts.hits }.add(1);
            counts.live_buffers.add(1);
        }
        self.resized(debit.account, debit.cost_bytes, debit.requested_bytes);
        self.retain(debit.account);
    }

    /// Both changes wrap.
    pub(crate) fn resized(&self, id: AccountId, more_cost_bytes: u64, more_live_bytes: u64) {
        for Account { counts, .. } in self.ancestry(id) {
            counts.live_bytes.add(more_live_bytes);
            counts.peak_cost_bytes.raise_to(counts.cost_bytes.add(more_cost_bytes));
        }
    }

    /// Ends a buffer whose memory has been freed.
    pub(crate) fn returned(&self, Debit { account, cost_bytes, requested_bytes }: Debit) {
        for Account { counts, .. } in self.ancestry(account) {
            counts.returns.add(1);
            counts.live_buffers.add(u64::MAX);
        }
        self.resized(account, cost_bytes.wrapping_neg(), requested_bytes.wrapping_neg());
        self.refund(account, cost_bytes);
        self.wake(account);
        self.release(account);
    }
}

/// These run in a heap, and wake nobody: an account that a quota waits for has no tabs.
impl Accounts {
    /// A new tab, unless a limit has a hold.
    pub(crate) fn open_tab(&self, id: AccountId) -> Option<Tab> {
        if self.limits(id).filter(|limit| !limit.add_tab()).count() > 0 {
            self.limits(id).for_each(Account::remove_tab);
            return None;
        }
        self.ancestry(id).for_each(|account| _ = account.counts.tabs.add(1));
        self.get(id).retain(TAB_REFERENCES);
        Some(Tab::new(id))
    }

    /// Moves `bytes` from a tab's room to a charge of the caller's. If it has too few, it is settled.
    pub(crate) fn pay_from(&self, tab: &mut Tab, bytes: u64) -> bool {
        let has_paid = tab.withdraw(bytes).is_some();
        match has_paid {
            true => self.resized(tab.account, bytes.wrapping_neg(), 0),
            false => self.settle(tab),
        }
        has_paid
    }

    /// Charges for the thread's next small buffers at once, while no limit is near.
    pub(crate) fn advance(&self, tab: &mut Tab, cost_bytes: u64) {
        let headroom = |limit: &Account| limit.max_bytes().saturating_sub(limit.used_bytes());
        let headroom_bytes = self.limits(tab.account).map(headroom).min().unwrap_or(0);
        let used_bytes = self.get(tab.account).counts.cost_bytes.get();
        let bytes = advance_bytes(tab.most_room.min(used_bytes).min(headroom_bytes));
        if tab.room < cost_bytes && cost_bytes < bytes && self.charge(tab.account, bytes).is_ok() {
            self.resized(tab.account, bytes, 0);
            tab.widen(bytes);
            tab.room += bytes;
        }
    }

    /// Settles a tab that is too full to take back `cost_bytes`, and lets it take many such.
    pub(crate) fn clear(&self, tab: &mut Tab, cost_bytes: u64) {
        let bytes = advance_bytes(self.get(tab.account).counts.cost_bytes.get());
        if tab.room + cost_bytes > tab.most_room && cost_bytes < bytes {
            self.settle(tab);
            tab.most_room = tab.most_room.max(bytes);
        }
    }

    /// Reports what is on a tab, and refunds its room.
    pub(crate) fn settle(&self, tab: &mut Tab) {
        let Tab { account, room, hits, returns, live_bytes, .. } = tab.take();
        if hits == 0 && returns == 0 && room == 0 {
            return;
        }
        self.get(account).retain(hits.wrapping_sub(returns));
        self.resized(account, room.wrapping_neg(), live_bytes);
        self.refund(account, room);
        for Account { counts, .. } in self.ancestry(account) {
            counts.hits.add(hits);
            counts.returns.add(returns);
            counts.live_buffers.add(hits.wrapping_sub(returns));
        }
    }

    pub(crate) fn close_tab(&self, mut tab: Tab) {
        self.settle(&mut tab);
        self.ancestry(tab.account).for_each(|account| _ = account.counts.tabs.add(u64::MAX));
        self.limits(tab.account).for_each(Account::remove_tab);
        self.release_many(tab.account, TAB_REFERENCES, false);
    }
}
