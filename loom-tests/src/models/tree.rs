//! An account tree and its queue, with no pool around them.

#![allow(unsafe_code)]

use std::{
    cell::{Cell, OnceCell},
    ptr::NonNull,
    rc::Rc,
};

use crate::{
    account::{Account, Accounts, Ask, Grant, Host, Kind, Owner, Queue, Recalled},
    base::sync::atomics,
    pages::{Address, Tenant},
};

pub(super) const CAP: u64 = 10;

/// Its arguments are those of [`Host::recall`].
type Recall = dyn Fn(&Tree, &Account, bool) -> Recalled;

/// A root, and mostly one account below it with a limit of [`CAP`].
pub(super) struct Tree {
    pub(super) accounts: Accounts,
    pub(super) queue: Queue,
    below: Cell<Address>,
    pub(super) ended_children: Cell<u32>,
    recall: OnceCell<Box<Recall>>,
}

pub(super) fn named(name: &str) -> Kind {
    Kind::Child { name: name.into(), tenant: Tenant::ROOT, min_bytes: 0 }
}

pub(super) fn fixed(bytes: u64) -> Ask {
    Ask::Quota { bytes, max_bytes: None }
}

/// Making one.
impl Tree {
    pub(super) fn new(root_bytes: u64) -> Rc<Self> {
        let tree = Rc::new(Self {
            accounts: Accounts::new(),
            queue: Queue::new(),
            below: Cell::new(Address::NONE),
            ended_children: Cell::new(0),
            recall: OnceCell::new(),
        });
        let owner = Owner {
            pool: Address(Rc::as_ptr(&tree).cast_mut().cast()),
            on_due,
            counts_whole_segments: false,
        };
        tree.accounts.open_root(owner, root_bytes).unwrap();
        tree
    }

    pub(super) fn with_a_child(root_bytes: u64) -> Rc<Self> {
        let tree = Self::new(root_bytes);
        tree.open_below(named("child"));
        tree
    }

    pub(super) fn with_a_minimum(root_bytes: u64, min_bytes: u64) -> Rc<Self> {
        let tree = Self::new(root_bytes);
        assert!(charge(tree.root(), min_bytes));
        tree.open_below(Kind::Child { name: String::new(), tenant: Tenant::ROOT, min_bytes });
        tree
    }

    /// The quota has the whole budget.
    pub(super) fn with_a_quota() -> Rc<Self> {
        let tree = Self::new(CAP);
        tree.below.set(tree.try_quota(tree.root(), fixed(CAP)).unwrap().address());
        tree
    }

    pub(super) fn open_below(&self, kind: Kind) {
        self.below.set(self.accounts.open(self.root(), kind, CAP).unwrap().address());
    }

    /// Without this, a recall fails the model.
    pub(super) fn on_recall(&self, recall: impl Fn(&Self, &Account, bool) -> Recalled + 'static) {
        assert!(self.recall.set(Box::new(recall)).is_ok());
    }
}

/// Using it.
impl Tree {
    pub(super) fn root(&self) -> &Account {
        self.accounts.root()
    }

    pub(super) fn below(&self) -> &Account {
        self.at(self.below.get())
    }

    pub(super) fn at(&self, address: Address) -> &Account {
        // SAFETY: no model calls this once the record may be freed, and loom checks each use of an account that
        // has ended.
        unsafe { Account::at(address) }
    }

    pub(super) fn try_quota<'a>(&'a self, parent: &'a Account, ask: Ask) -> Option<&'a Account> {
        match self.queue.try_now(self, parent, ask).ok()? {
            Grant::Opened(quota) => Some(quota),
            Grant::Grown(_) => panic!("it asked for a quota"),
        }
    }

    /// Drops the only handle of a prepaid account, whose parent stays open.
    pub(super) fn close(&self, account: &Account) {
        let parent = account.parent().unwrap();
        assert!(account.drop_handle());
        self.queue.close(self, account);
        self.release(account);
        assert!(parent.is_root() || !parent.drop_handle());
    }

    /// For a caller that has a reference.
    pub(super) fn release(&self, account: &Account) {
        // SAFETY: the models drop each reference once.
        unsafe { Host::release(self, account.into()) };
    }

    pub(super) fn for_each(&self, each: impl FnMut(&Account)) {
        self.accounts.for_each(each, |_| self.count_end());
    }

    /// Says whether it freed all the vacant records.
    pub(super) fn shrink(&self) -> bool {
        self.accounts.shrink(|_| self.count_end())
    }

    pub(super) fn count_open(&self) -> usize {
        let mut count = 0;
        self.for_each(|_| count += 1);
        count
    }

    fn count_end(&self) {
        self.ended_children.update(|ended| ended + 1);
    }
}

impl Host for Tree {
    fn accounts(&self) -> &Accounts {
        &self.accounts
    }

    fn pay_for_bookkeeping(&self, _: bool) -> Result<(), u64> {
        Ok(())
    }

    fn recall(&self, full: &Account, may_wait: bool) -> Recalled {
        self.recall.get().expect("there is nothing to recall")(self, full, may_wait)
    }

    unsafe fn release(&self, account: NonNull<Account>) {
        // SAFETY: the caller's promise.
        unsafe { self.accounts.release(account, |_| self.count_end()) };
    }
}

fn on_due(account: &Account) {
    // SAFETY: a tree is the pool of its accounts, and owns their records.
    let tree = unsafe { &*account.pool().0.cast::<Tree>() };
    tree.queue.note_due(tree.accounts(), account);
    tree.queue.serve_due(tree);
}

/// Leaves `bytes` charged, and says whether they fitted.
pub(super) fn charge(account: &Account, bytes: u64) -> bool {
    account.try_charge(bytes).map(|charge| charge.keep(bytes)).is_ok()
}

/// For a model whose threads are all joined.
pub(super) fn charged_bytes(account: &Account) -> u64 {
    atomics::allow_stale_loads(0);
    let limit = account.limit();
    limit.max_bytes().checked_sub(limit.room_bytes()).expect("a charge was refunded twice")
}

/// For a model whose threads are all joined. Each limit must have exactly its maximum available.
pub(super) fn assert_nothing_charged(account: &Account) {
    for above in account.limits() {
        assert_eq!(charged_bytes(above), 0, "a charge was never refunded");
    }
}
