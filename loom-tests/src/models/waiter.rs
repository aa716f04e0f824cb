//! One request in the queue of a [`Tree`].

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{Flag, tree::Tree};
use crate::{
    account::{Account, Ask, Grant, Reservation, Ticket},
    base::sync::atomics,
    pages::Address,
};

/// It is polled only when it has been woken.
pub(super) struct Waiter {
    pub(super) tree: Rc<Tree>,
    account: Address,
    ask: Ask,
    ticket: RefCell<Option<Ticket>>,
    is_woken: Arc<Flag>,
    /// The quota that it has opened or grown.
    granted: Cell<Option<Address>>,
}

impl Waiter {
    pub(super) fn new(tree: &Rc<Tree>, account: &Account, ask: Ask) -> Rc<Self> {
        Rc::new(Self {
            tree: Rc::clone(tree),
            account: account.address(),
            ask,
            ticket: RefCell::new(None),
            is_woken: Arc::new(Flag(true.into())),
            granted: Cell::new(None),
        })
    }

    /// One that has its place already.
    pub(super) fn in_line(tree: &Rc<Tree>, account: &Account, ask: Ask) -> Rc<Self> {
        let waiter = Self::new(tree, account, ask);
        assert!(!waiter.poll(), "there was room");
        waiter
    }

    /// Says whether it has been granted.
    pub(super) fn poll(&self) -> bool {
        if self.granted.get().is_none() && self.is_woken.0.swap(false, Relaxed) {
            let (tree, waker) = (&*self.tree, Arc::clone(&self.is_woken).into());
            let (account, mut ticket) = (tree.at(self.account), self.ticket.borrow_mut());
            match tree.queue.poll(tree, &mut ticket, account, self.ask, &waker) {
                Some(Ok(Grant::Opened(quota))) => self.granted.set(Some(quota.address())),
                Some(Ok(Grant::Grown(_))) => self.granted.set(Some(self.account)),
                Some(Err(_)) => panic!("it was refused"),
                None => {}
            }
        }
        self.granted.get().is_some()
    }

    /// Returns what had been granted, if anything.
    pub(super) fn cancel(&self) -> Option<Grant<'_>> {
        self.tree.queue.cancel(&*self.tree, self.ticket.take().unwrap())
    }

    pub(super) fn quota(&self) -> &Account {
        self.tree.at(self.granted.get().expect("it has been granted"))
    }

    /// For the last waiter, once all threads are joined and there is room for it.
    pub(super) fn assert_served(&self) {
        atomics::allow_stale_loads(0);
        assert!(self.poll(), "the wake-up was lost");
        for account in self.ask.payer(self.tree.at(self.account)).all_limits() {
            let mut reservation = Reservation::CLOSED;
            reservation.open(account);
            assert!(reservation.is_open() && !account.limit().is_watched(), "it is still blocked");
            reservation.close(account);
        }
    }
}
