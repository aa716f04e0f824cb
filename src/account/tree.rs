//! All the accounts of one pool.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::{
    blocks::Blocks,
    moves::Moves,
    record::{Account, Kind, Owner},
};
use crate::{
    base::{
        containers::{IdSet, Records},
        error::AllocError,
        sync::Gauge,
    },
    front_end::Block,
    pages::Tenant,
};

pub(crate) struct Accounts {
    /// By id. The root is the first. A record is held by whoever has a reference, or took it out of `vacant`.
    records: Records<Account>,
    vacant: IdSet,
    /// The accounts that may have cached blocks.
    caching: IdSet,
    /// The accounts that may have records of retired slabs.
    shrinkable: IdSet,
    /// The accounts whose limits may have room for a waiter, and that the queue has yet to look at.
    due: IdSet,
    /// Those of them at which a recall has met another thread. No free may come to try again, so a waiter has to.
    stalled: IdSet,
    /// A thread that lists the accounts may be freeing the cached block of a quota that has just closed, and so
    /// be in a request's way as a move is.
    listings: Moves,
    /// The sum of all accounts' own bookkeeping.
    metadata_bytes: Gauge,
}

impl Accounts {
    /// A tree that is still without its root.
    pub(crate) fn new() -> Self {
        Self {
            records: Records::new(),
            vacant: IdSet::new(),
            caching: IdSet::new(),
            shrinkable: IdSet::new(),
            due: IdSet::new(),
            stalled: IdSet::new(),
            listings: Moves::new(),
            metadata_bytes: Gauge::default(),
        }
    }

    /// Opens the root, with one handle. This comes before any other call.
    pub(crate) fn open_root(&self, owner: Owner, max_bytes: u64) -> Result<&Account, AllocError> {
        let root = self.vacant_record(owner)?;
        // SAFETY: the record is vacant, and a table's entries never move.
        unsafe { root.open(None, Kind::Root, max_bytes) };
        Ok(root)
    }

    /// Opens an account with one handle. For a quota or a minimum, the caller has charged `parent` already.
    pub(crate) fn open(
        &self,
        parent: &Account,
        kind: Kind,
        max_bytes: u64,
    ) -> Result<&Account, AllocError> {
        let account = self.vacant_record(parent.owner())?;
        // SAFETY: as in `open_root`.
        unsafe { account.open(Some(parent), kind, max_bytes) };
        self.count_metadata(account);
        Ok(account)
    }

    fn vacant_record(&self, owner: Owner) -> Result<&Account, AllocError> {
        if let Some(id) = self.vacant.take(|_| true) {
            return Ok(self.get(id));
        }
        self.records.add(|id| {
            self.vacant.reserve(id)?;
            self.caching.reserve(id)?;
            self.shrinkable.reserve(id)?;
            self.due.reserve(id)?;
            self.stalled.reserve(id)?;
            Ok(Account::new(id, owner))
        })
    }

    #[inline]
    pub(crate) fn root(&self) -> &Account {
        self.get(0)
    }

    /// For a caller that holds the record, or has a reference to an account below it.
    #[inline]
    pub(super) fn get(&self, id: u32) -> &Account {
        // SAFETY: the callers in this folder have a reference, or a waiter whose future has one. The root's
        // record is never vacant.
        unsafe { self.records.held(id) }
    }

    pub(crate) fn mark_due(&self, id: u32) {
        self.due.insert(id);
    }

    pub(super) fn has_due(&self) -> bool {
        self.due.iter().next().is_some()
    }

    pub(super) fn take_due(&self) -> Option<u32> {
        self.due.take(|_| true)
    }

    /// This comes before [`mark_due`](Self::mark_due), so that whoever takes that mark finds this one.
    pub(super) fn mark_stalled(&self, id: u32) {
        self.stalled.insert(id);
    }

    pub(super) fn take_stalled(&self, id: u32) -> bool {
        self.stalled.remove(id)
    }

    /// Ends an account, and those above it that nothing else keeps. A child's end is told to `tenant_ended`. Says
    /// whether the root has lost its last reference too.
    ///
    /// # Safety
    ///
    /// The caller has released the last reference to `account`.
    pub(crate) unsafe fn end(
        &self,
        account: NonNull<Account>,
        tenant_ended: impl Fn(Tenant),
    ) -> bool {
        // SAFETY: the record is the caller's until it is vacant.
        let mut account = unsafe { account.as_ref() };
        while let Some(parent) = account.parent() {
            if let Kind::Child { tenant, .. } = account.kind() {
                tenant_ended(*tenant);
            }
            self.metadata_bytes.subtract(account.counts().metadata_bytes.replace(0));
            // SAFETY: the last reference is gone, and the parent is borrowed from its own record.
            unsafe { account.end() };
            self.vacant.insert(account.id());
            self.offer_bookkeeping();
            // SAFETY: the account had this reference.
            if !unsafe { Account::release(parent.into()) } {
                return false;
            }
            account = parent;
        }
        true
    }

    /// Ends a reference, for a caller that has a handle to the pool, so that the root keeps one.
    ///
    /// # Safety
    ///
    /// The caller has the reference, which ends here.
    pub(crate) unsafe fn release(&self, account: NonNull<Account>, tenant_ended: impl Fn(Tenant)) {
        // SAFETY: the caller's promise.
        unsafe {
            if Account::release(account) {
                self.end(account, tenant_ended);
            }
        }
    }

    /// Calls `each` for the accounts that are alive. As for [`release`](Self::release), the caller has a handle.
    pub(crate) fn for_each(&self, each: impl FnMut(&Account), tenant_ended: impl Fn(Tenant)) {
        self.while_retained(self.records.read().iter(), each, tenant_ended);
    }

    /// Like [`for_each`](Self::for_each), for those that may have cached blocks.
    pub(crate) fn for_each_caching(
        &self,
        each: impl FnMut(&Account),
        tenant_ended: impl Fn(Tenant),
    ) {
        let records = self.records.read();
        self.while_retained(
            self.caching.iter().filter_map(|id| records.get(id)),
            each,
            tenant_ended,
        );
    }

    pub(crate) fn listings(&self) -> &Moves {
        &self.listings
    }

    fn while_retained<'a>(
        &self,
        accounts: impl Iterator<Item = &'a Account>,
        mut each: impl FnMut(&Account),
        tenant_ended: impl Fn(Tenant),
    ) {
        let _listing = self.listings.during();
        for account in accounts.filter(|account| account.try_retain()) {
            each(account);
            // SAFETY: `try_retain` made this reference.
            unsafe { self.release(account.into(), &tenant_ended) };
        }
    }

    /// Lets `account` cache a block of `class`, unless one of its limits has a hold. The caller has a handle
    /// to the account, so that the last handle's drop finds every such loan.
    /// Says whether this call made the change.
    pub(crate) fn start_caching(&self, account: &Account, class: usize) -> bool {
        let Some(blocks) = account.blocks() else { return false };
        if !blocks.is_disabled(class) || !account.start_loan() {
            return false;
        }
        let is_new = blocks.enable(class);
        if is_new {
            self.caching.insert(account.id());
        } else {
            account.end_loan();
        }
        is_new
    }

    /// Ends the loans of `account`, and passes each of its cached blocks to `free` first. Returns how many.
    pub(crate) fn stop_caching(&self, account: &Account, mut free: impl FnMut(Block)) -> u64 {
        let Some(blocks) = account.blocks() else { return 0 };
        let mut loans = 0;
        self.caching.remove(account.id());
        blocks.disable(|block| {
            if let Some(block) = block {
                free(block);
            }
            account.end_loan();
            loans += 1;
        });
        if loans > 0 && !account.is_open() {
            // Beyond a quota that has just closed, no limit knows of these loans, and so none waits for their end.
            account.notify_if_due();
        }
        loans
    }

    /// Forgets all that a request could wait for, and counts the cached blocks as loans again.
    ///
    /// # Safety
    ///
    /// The process has one thread.
    pub(crate) unsafe fn forget_other_threads(&self) {
        let ids = self.records.present_ids().filter(|&id| self.records.read().get(id).is_some());
        for account in ids.map(|id| self.get(id)).filter(|account| account.is_alive()) {
            if let Some(blocks) = account.blocks() {
                // SAFETY: the caller's promise.
                unsafe { blocks.slabs().forget_readers() };
            }
        }
        // SAFETY: as above.
        unsafe { self.records.forget_readers() };
        let records = self.records.read();
        self.listings.forget_other_threads();
        for account in records.iter() {
            account.limit().forget_other_threads();
            account.moves().forget_other_threads();
            account.counts().waiting_quotas.set(0);
        }
        for account in records.iter().filter(|account| account.is_alive()) {
            for _ in 0..account.blocks().map_or(0, Blocks::enabled_count) {
                account.start_loan();
                self.caching.insert(account.id());
            }
        }
    }

    /// Calls `each` for the quotas that have been granted and not closed. The caller has the queue's lock, which
    /// keeps them so.
    pub(super) fn for_each_in_the_ledger(&self, each: impl FnMut(&Account)) {
        self.records.read().iter().filter(|it| it.is_in_the_ledger().get() == 1).for_each(each);
    }

    /// Brings the sum up to date, after an account's bookkeeping has changed.
    pub(crate) fn count_metadata(&self, account: &Account) {
        let (bytes, counted) = (account.metadata_bytes(), &account.counts().metadata_bytes);
        if bytes != counted.get() {
            self.metadata_bytes.add(bytes.wrapping_sub(counted.replace(bytes)));
        }
    }

    /// Notes that `account` has retired a slab, whose record [`shrink`](Self::shrink) can free.
    pub(crate) fn mark_shrinkable(&self, account: &Account) {
        self.shrinkable.insert(account.id());
    }

    /// Tells the queue that some bookkeeping could be freed. A waiter may need what the root was charged for it.
    pub(crate) fn offer_bookkeeping(&self) {
        if self.root().limit().reclaimable_bytes() > 0 {
            // An empty refund either finds the watch, or lets the watcher's recall find that bookkeeping. A load
            // could do neither.
            self.root().refund(0);
        }
    }

    /// Frees the records of the slabs and the accounts that have ended, and says whether it could free all. It takes
    /// no time for the others, so the queue can afford it after every refund.
    pub(crate) fn shrink(&self, tenant_ended: impl Fn(Tenant)) -> bool {
        let mut has_freed_all = true;
        let shrink = |account: &Account| {
            let Some(blocks) = account.blocks() else { return };
            if !blocks.slabs().shrink() {
                has_freed_all = false;
                self.mark_shrinkable(account);
            }
            self.count_metadata(account);
        };
        let records = self.records.read();
        let ids = self.shrinkable.iter().filter(|&id| self.shrinkable.remove(id));
        self.while_retained(ids.filter_map(|id| records.get(id)), shrink, tenant_ended);
        drop(records);
        // SAFETY: a vacant record has no references, so nobody else holds it.
        has_freed_all &= unsafe { self.records.remove_all(&self.vacant, |_| ()) };
        has_freed_all
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        // Racing changes can run the sum below zero for a moment.
        let own_bytes = self.metadata_bytes.get().cast_signed().max(0).cast_unsigned();
        own_bytes + self.records.metadata_bytes() + 5 * self.records.id_set_bytes()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::pages::Address;

    const NO_POOL: Owner =
        Owner { pool: Address::NONE, on_due: |_| (), counts_whole_segments: false };

    fn child<'a>(accounts: &'a Accounts, parent: &Account, max_bytes: u64) -> &'a Account {
        let kind = Kind::Child { name: String::new(), tenant: Tenant::ROOT, min_bytes: 0 };
        accounts.open(parent, kind, max_bytes).unwrap()
    }

    fn refused_by(account: &Account, bytes: u64) -> Option<u32> {
        account.try_charge(bytes).err().map(Account::id)
    }

    #[test]
    fn a_charge_counts_against_every_limit_above_or_against_none() {
        let accounts = Accounts::new();
        let root = accounts.open_root(NO_POOL, 100).unwrap();
        let tenant = child(&accounts, root, 60);
        let request = child(&accounts, tenant, u64::MAX);
        let held = [request.try_charge(50).ok(), root.try_charge(45).ok()];
        assert_eq!(refused_by(request, 11), Some(tenant.id()));
        assert_eq!(refused_by(request, 6), Some(root.id()));
        drop(held);
        assert_eq!(refused_by(request, 60), None);
    }

    #[test]
    fn a_prepaid_account_charges_its_parent_only_for_its_overflow() {
        let accounts = Accounts::new();
        let root = accounts.open_root(NO_POOL, 100).unwrap();
        root.try_charge(30).ok().unwrap().keep(30);
        let kind = Kind::Child { name: String::new(), tenant: Tenant::ROOT, min_bytes: 30 };
        let tenant = accounts.open(root, kind, 50).unwrap();
        let request = child(&accounts, tenant, 200);
        assert_eq!(refused_by(request, 51), Some(tenant.id()));
        let held = [20, 25].map(|bytes| request.try_charge(bytes).ok());
        assert_eq!(root.limit().room_bytes(), 55);
        drop(held);
        let _greedy = root.try_charge(70).ok().unwrap();
        assert_eq!((refused_by(request, 30), refused_by(request, 31)), (None, Some(root.id())));
    }

    #[test]
    fn the_records_of_accounts_that_have_ended_are_freed() {
        let accounts = Accounts::new();
        let outer = child(&accounts, accounts.open_root(NO_POOL, 100).unwrap(), 100);
        for account in [outer, child(&accounts, outer, 100)] {
            accounts.shrink(|_| ());
            assert_eq!(accounts.records.count(), 3);
            // SAFETY: the reference of the account's handle.
            unsafe { accounts.release(account.into(), |_| ()) };
        }
        accounts.shrink(|_| ());
        assert_eq!(accounts.records.count(), 1);
    }
}
