//! The queue over the account tree alone: no wake-up is lost, and loans are recalled outside the lock.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{
    Flag,
    accounts::{CAP, Tree, assert_nothing_charged, charge, named},
    check,
    loans::full_reservation,
    race,
};
use crate::{
    account::{Account, Reservation, Ticket},
    base::sync::{Mutex, atomics},
};

/// It is polled only when it has been woken.
struct Waiter {
    tree: Rc<Tree>,
    parent: fn(&Tree) -> &Account,
    bytes: u64,
    ticket: RefCell<Option<Ticket>>,
    is_woken: Arc<Flag>,
    is_granted: Cell<bool>,
}

fn no_loans(_: &Account) -> bool {
    panic!("there is no loan to recall")
}

impl Waiter {
    fn new(tree: &Rc<Tree>, parent: fn(&Tree) -> &Account, bytes: u64) -> Rc<Self> {
        Rc::new(Self {
            tree: Rc::clone(tree),
            parent,
            bytes,
            ticket: RefCell::new(None),
            is_woken: Arc::new(Flag(true.into())),
            is_granted: Cell::new(false),
        })
    }

    /// Says whether it has been granted.
    fn poll(&self, recall: impl Fn(&Account) -> bool) -> bool {
        if !self.is_granted.get() && self.is_woken.0.swap(false, Relaxed) {
            let Tree { accounts, queue, .. } = &*self.tree;
            let (parent, waker) = ((self.parent)(&self.tree), Arc::clone(&self.is_woken).into());
            let mut ticket = self.ticket.take();
            self.is_granted.set(queue.poll(
                accounts,
                &mut ticket,
                parent,
                self.bytes,
                &waker,
                recall,
            ));
            self.ticket.replace(ticket);
        }
        self.is_granted.get()
    }

    fn cancel(&self, recall: impl Fn(&Account) -> bool) {
        let Tree { accounts, queue, .. } = &*self.tree;
        let parent = (self.parent)(&self.tree);
        queue.cancel(accounts, &self.ticket.take().unwrap(), parent, self.bytes, recall);
    }

    /// `None` once it has been granted.
    fn waiters_ahead(&self) -> Option<u64> {
        let Tree { accounts, queue, .. } = &*self.tree;
        let (ticket, parent) = (self.ticket.borrow(), (self.parent)(&self.tree));
        queue.obstacle(accounts, ticket.as_ref().unwrap(), parent).map(|(_, ahead)| ahead)
    }

    /// For the last waiter, once all threads are joined and there is room for it.
    fn assert_served(&self) {
        atomics::allow_stale_loads(0);
        assert!(self.poll(no_loans), "the wake-up was lost");
        for account in (self.parent)(&self.tree).limits() {
            let mut reservation = Reservation::CLOSED;
            reservation.open(account);
            assert!(reservation.is_open() && !account.limit().is_watched(), "it is still blocked");
            reservation.close(account);
        }
    }
}

#[test]
fn a_waiter_sees_a_refund_or_is_woken_by_it() {
    for (parent, payer) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let [parent, payer] = [parent, payer].map(|index| [Tree::root, Tree::below][index]);
        check(4, move || {
            let tree = Tree::with_a_child(CAP);
            assert!(charge(payer(&tree), CAP));
            let waiter = Waiter::new(&tree, parent, CAP);
            race(&waiter, 2, move |waiter, index| match index {
                0 => payer(&waiter.tree).refund(CAP),
                _ => _ = waiter.poll(no_loans) || waiter.poll(no_loans),
            });
            waiter.assert_served();
        });
    }
}

#[test]
fn a_waiter_sees_the_end_of_a_quota_or_is_woken_by_it() {
    check(4, || {
        let waiter = Waiter::new(&Tree::with_a_quota(), Tree::root, CAP);
        race(&waiter, 2, |waiter, index| match index {
            0 => waiter.tree.release(waiter.tree.below()),
            _ => _ = waiter.poll(no_loans),
        });
        waiter.assert_served();
    });
}

#[test]
fn of_two_refunds_that_make_room_together_one_wakes_the_waiter() {
    check(3, || {
        let tree = Tree::with_a_child(CAP);
        assert!(charge(tree.below(), CAP));
        let waiter = Waiter::new(&tree, Tree::below, CAP);
        race(&waiter, 3, |waiter, index| match index {
            0 => _ = waiter.poll(no_loans) || waiter.poll(no_loans),
            _ => waiter.tree.below().refund(CAP / 2),
        });
        waiter.assert_served();
    });
}

/// The refund is too little for the waiter that has left, so it must not go by that one's size.
#[test]
fn a_refund_that_sees_a_watch_sees_what_the_waiter_needs() {
    check(3, || {
        let tree = Tree::with_a_child(CAP);
        assert!(charge(tree.root(), CAP));
        let [large, small] = [CAP, 1].map(|bytes| Waiter::new(&tree, Tree::root, bytes));
        assert!(!large.poll(no_loans));
        large.cancel(no_loans);
        race(&small, 2, |small, index| match index {
            0 => _ = small.poll(no_loans),
            _ => small.tree.root().refund(1),
        });
        small.assert_served();
    });
}

/// The charge of 4 passes the child and is refused at the root. Meanwhile it hides the refund's room.
#[test]
fn a_charge_that_is_undone_wakes_the_waiter_that_it_held_up() {
    check(4, || {
        let tree = Tree::with_a_child(9);
        assert!(charge(tree.below(), 6));
        let waiter = Waiter::new(&tree, Tree::below, 8);
        assert!(!waiter.poll(no_loans));
        race(&tree, 2, |tree, index| match index {
            0 => drop(tree.below().try_charge_quickly(4)),
            _ => tree.below().refund(6),
        });
        waiter.assert_served();
    });
}

/// Recalls a reservation, and ends the queue's reference to its account.
fn recall(tree: &Tree, reservation: &Mutex<Reservation>, full: &Account) -> bool {
    reservation.lock().unwrap().close(full);
    tree.release(full);
    true
}

/// Closing a reservation wakes nobody, so the waiter must find those bytes by itself.
#[test]
fn a_waiter_gets_the_bytes_of_a_loan_that_ends_as_it_arrives() {
    check(4, || {
        let tree = Tree::with_a_child(CAP);
        let reservation = Mutex::new(full_reservation(tree.root()));
        let shared = Rc::new((Waiter::new(&tree, Tree::root, CAP), reservation));
        race(&shared, 2, |(waiter, reservation), index| match index {
            0 => reservation.lock().unwrap().close(waiter.tree.root()),
            _ => assert!(waiter.poll(|full| recall(&waiter.tree, reservation, full))),
        });
        shared.0.assert_served();
    });
}

/// The borrower uses the queue while its loan is out of reach, so a recall under the lock would deadlock.
#[test]
fn a_recall_may_wait_for_a_borrower_that_uses_the_queue() {
    check(3, || {
        let tree = Tree::with_a_child(CAP);
        let reservation = Mutex::new(full_reservation(tree.root()));
        let shared = Rc::new((Waiter::new(&tree, Tree::root, CAP), reservation));
        race(&shared, 2, |(waiter, reservation), index| {
            let tree = &waiter.tree;
            if index == 0 {
                assert!(waiter.poll(|full| recall(tree, reservation, full)));
            } else {
                let _in_use = reservation.lock().unwrap();
                tree.queue.grant(&tree.accounts, |full| give_up(tree, full));
            }
        });
        shared.0.assert_served();
    });
}

/// A recall that cannot reach the loan.
fn give_up(tree: &Tree, full: &Account) -> bool {
    assert!(*full.kind() != named("next"), "the record has passed to another account");
    tree.release(full);
    false
}

#[test]
fn two_waiters_recall_one_loan_and_are_served_in_turn() {
    check(3, || {
        let tree = Tree::with_a_child(CAP);
        let reservation = Mutex::new(full_reservation(tree.root()));
        let waiters = [(); 2].map(|()| Waiter::new(&tree, Tree::root, CAP));
        let shared = Rc::new((waiters, reservation));
        race(&shared, 2, |(waiters, reservation), index| {
            waiters[index].poll(|full| recall(&waiters[index].tree, reservation, full));
        });
        atomics::allow_stale_loads(0);
        let mut waiters = shared.0.clone();
        waiters.sort_by_key(|waiter| waiter.waiters_ahead());
        let [first, second] = waiters;
        assert!(first.poll(no_loans) && !second.poll(no_loans));
        first.cancel(no_loans);
        second.assert_served();
        second.cancel(no_loans);
        assert_nothing_charged(tree.root());
    });
}

#[test]
fn a_blocked_account_outlives_a_recall_that_its_waiter_does_not() {
    check(3, || {
        let tree = Tree::with_a_child(2 * CAP);
        let reservation = RefCell::new(full_reservation(tree.below()));
        let waiter = Waiter::new(&tree, Tree::below, CAP);
        assert!(!waiter.poll(|full| give_up(&tree, full)));
        race(&Rc::new((waiter, reservation)), 2, |(waiter, reservation), index| {
            let tree = &waiter.tree;
            if index == 0 {
                waiter.cancel(no_loans);
                reservation.borrow_mut().close(tree.below());
                tree.release(tree.below());
                tree.accounts.open(tree.root(), named("next"), CAP).unwrap();
            } else {
                tree.queue.grant(&tree.accounts, |full| give_up(tree, full));
            }
        });
        assert_eq!(tree.ended_children.get(), 1);
    });
}
