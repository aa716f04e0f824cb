//! The queue over the account tree alone: no wake-up is lost, and loans are recalled outside the lock.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::atomic::Ordering::Relaxed,
};

use super::{
    Payload, check,
    loans::{full_reservation, open_slab},
    race,
    tree::{CAP, Tree, assert_nothing_charged, charge, charged_bytes, fixed, named},
    waiter::Waiter,
};
use crate::{
    account::{Account, Ask, Host, Recalled, Reservation},
    base::sync::{AtomicBool, Mutex, atomics},
};

#[test]
fn a_waiter_sees_a_refund_or_is_woken_by_it() {
    for (parent, payer) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let [parent, payer] = [parent, payer].map(|index| [Tree::root, Tree::below][index]);
        check(3, move || {
            let tree = Tree::with_a_child(CAP);
            assert!(charge(payer(&tree), CAP));
            let waiter = Waiter::new(&tree, parent(&tree), fixed(CAP));
            race(&waiter, 2, move |waiter, index| match index {
                0 => payer(&waiter.tree).refund(CAP),
                _ => _ = waiter.poll() || waiter.poll(),
            });
            waiter.assert_served();
        });
    }
}

#[test]
fn a_waiter_sees_the_end_of_a_quota_or_is_woken_by_it() {
    check(3, || {
        let tree = Tree::with_a_quota();
        let waiter = Waiter::new(&tree, tree.root(), fixed(CAP));
        race(&waiter, 2, |waiter, index| match index {
            0 => waiter.tree.close(waiter.tree.below()),
            _ => _ = waiter.poll(),
        });
        waiter.assert_served();
    });
}

#[test]
fn of_two_refunds_that_make_room_together_one_wakes_the_waiter() {
    check(2, || {
        let tree = Tree::with_a_child(CAP);
        assert!(charge(tree.below(), CAP));
        let waiter = Waiter::new(&tree, tree.below(), fixed(CAP));
        race(&waiter, 3, |waiter, index| match index {
            0 => _ = waiter.poll() || waiter.poll(),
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
        assert!(Waiter::in_line(&tree, tree.root(), fixed(CAP)).cancel().is_none());
        let small = Waiter::new(&tree, tree.root(), fixed(1));
        race(&small, 2, |small, index| match index {
            0 => _ = small.poll(),
            _ => small.tree.root().refund(1),
        });
        small.assert_served();
    });
}

/// The charge of 4 passes the child and is refused at the root. Meanwhile it hides the refund's room.
#[test]
fn a_charge_that_is_undone_wakes_the_waiter_that_it_held_up() {
    check(3, || {
        let tree = Tree::with_a_child(9);
        assert!(charge(tree.below(), 6));
        let waiter = Waiter::in_line(&tree, tree.below(), fixed(8));
        race(&tree, 2, |tree, index| match index {
            0 => drop(tree.below().try_charge_quickly(4)),
            _ => tree.below().refund(6),
        });
        waiter.assert_served();
    });
}

/// The lock is taken for a request inside a quota, which does not look at the waiter's limit. The child's id is
/// past the first word of the set of due limits.
#[test]
fn a_refund_that_finds_the_lock_taken_is_not_lost() {
    for full in [Tree::root, Tree::below] {
        check(3, move || {
            let tree = Tree::new(CAP + 1);
            let quota = tree.try_quota(tree.root(), fixed(1)).unwrap().address();
            tree.open_below(named("child"));
            assert!(charge(full(&tree), CAP));
            let waiter = Waiter::in_line(&tree, full(&tree), fixed(CAP));
            race(&tree, 2, move |tree, index| match index {
                0 => assert!(tree.try_quota(tree.at(quota), fixed(2)).is_none()),
                _ => full(tree).refund(CAP),
            });
            waiter.assert_served();
        });
    }
}

#[test]
fn the_second_waiter_is_granted_though_the_first_is_never_polled_again() {
    check(2, || {
        let tree = Tree::new(CAP);
        assert!(charge(tree.root(), CAP));
        let first = Waiter::in_line(&tree, tree.root(), fixed(CAP / 2));
        let second = Waiter::new(&tree, tree.root(), fixed(CAP / 2));
        race(&second, 2, |second, index| match index {
            0 => _ = second.poll(),
            _ => (0..2).for_each(|_| second.tree.root().refund(CAP / 2)),
        });
        second.assert_served();
        assert!(first.cancel().is_some());
    });
}

/// Each large request fits the child, and only the root refuses it: for its size, or for its reserve.
#[test]
fn a_request_that_fails_at_once_never_makes_another_fail() {
    for large in [fixed(8), Ask::Quota { bytes: 1, max_bytes: Some(8) }] {
        check(3, move || {
            let tree = Tree::with_a_child(7);
            race(&tree, 2, move |tree, index| match index {
                0 => assert!(tree.try_quota(tree.below(), large).is_none()),
                _ => {
                    assert!(charge(tree.below(), 4));
                    assert!(tree.try_quota(tree.below(), fixed(3)).is_some());
                }
            });
            assert_eq!([tree.below(), tree.root()].map(charged_bytes), [7, 7]);
        });
    }
}

/// Lends all of the root to a reservation. A recall that may not wait gives up while that is in use.
fn lend_the_root(tree: &Tree) -> Rc<Mutex<Reservation>> {
    let reservation = Rc::new(Mutex::new(full_reservation(tree.root())));
    let lent = Rc::clone(&reservation);
    tree.on_recall(move |_, full, may_wait| {
        let reached = if may_wait { lent.lock().ok() } else { lent.try_lock().ok() };
        let Some(mut reservation) = reached else { return Recalled::NotYet };
        reservation.close(full);
        Recalled::All
    });
    reservation
}

/// Closing a reservation wakes nobody, so the waiter must find those bytes by itself.
#[test]
fn a_waiter_gets_the_bytes_of_a_loan_that_ends_as_it_arrives() {
    check(3, || {
        let tree = Tree::new(CAP);
        let shared = Rc::new((Waiter::new(&tree, tree.root(), fixed(CAP)), lend_the_root(&tree)));
        race(&shared, 2, |(waiter, reservation), index| match index {
            0 => reservation.lock().unwrap().close(waiter.tree.root()),
            _ => assert!(waiter.poll()),
        });
        shared.0.assert_served();
    });
}

/// The borrower frees while its loan is out of reach, so it must wait neither for the lock nor for a recall.
#[test]
fn a_recall_may_wait_for_a_borrower_that_uses_the_queue() {
    check(2, || {
        let tree = Tree::new(CAP);
        let shared = Rc::new((Waiter::new(&tree, tree.root(), fixed(CAP)), lend_the_root(&tree)));
        race(&shared, 2, |(waiter, reservation), index| {
            if index == 0 {
                waiter.poll();
            } else {
                let _in_use = reservation.lock().unwrap();
                waiter.tree.root().notify();
            }
        });
        shared.0.assert_served();
    });
}

#[test]
fn two_waiters_recall_one_loan_and_are_served_in_turn() {
    check(2, || {
        let tree = Tree::new(CAP);
        lend_the_root(&tree);
        let waiters = Rc::new([(); 2].map(|()| Waiter::new(&tree, tree.root(), fixed(CAP))));
        race(&waiters, 2, |waiters, index| waiters[index].poll());
        atomics::allow_stale_loads(0);
        let is_granted = [0, 1].map(|index| waiters[index].poll());
        assert_ne!(is_granted[0], is_granted[1]);
        let [first, second] = [1, 0].map(|index| &waiters[usize::from(is_granted[index])]);
        tree.close(first.quota());
        second.assert_served();
        tree.close(second.quota());
        assert_nothing_charged(tree.root());
    });
}

#[test]
fn a_blocked_account_outlives_a_recall_that_its_waiter_does_not() {
    check(2, || {
        let tree = Tree::with_a_child(2 * CAP);
        tree.on_recall(|_, full, _| {
            assert!(*full.kind() == named("child"), "the record has passed to another account");
            Recalled::AllThatCanBe
        });
        let reservation = RefCell::new(full_reservation(tree.below()));
        let waiter = Waiter::in_line(&tree, tree.below(), fixed(CAP));
        // The mark outlasts its free, and with it that free's reference.
        tree.accounts.mark_due(tree.below().id());
        race(&Rc::new((waiter, reservation)), 2, |(waiter, reservation), index| {
            let tree = &*waiter.tree;
            if index == 0 {
                assert!(waiter.cancel().is_none());
                reservation.borrow_mut().close(tree.below());
                tree.release(tree.below());
                tree.accounts.open(tree.root(), named("next"), CAP).unwrap();
            } else {
                tree.root().notify();
            }
        });
        assert_eq!(tree.ended_children.get(), 1);
    });
}

fn charge_for_bookkeeping(tree: &Tree) {
    assert!(charge(tree.root(), 2));
    tree.root().limit().add_reclaimable(2);
}

fn refund_bookkeeping(root: &Account) {
    root.refund(root.limit().lower_reclaimable_to(0));
}

/// A root that is charged for its child's record, until a recall has freed that.
fn with_bookkeeping() -> Rc<Tree> {
    let [tree, unshrunk] = [(); 2].map(|()| Tree::with_a_child(CAP));
    unshrunk.release(unshrunk.below());
    charge_until_below(&tree, unshrunk.accounts.metadata_bytes());
    tree
}

fn charge_until_below(tree: &Tree, unshrunk_bytes: u64) {
    charge_for_bookkeeping(tree);
    tree.on_recall(move |tree, root, _| {
        let has_freed_all = tree.shrink();
        if tree.accounts.metadata_bytes() < unshrunk_bytes {
            refund_bookkeeping(root);
        }
        if has_freed_all { Recalled::AllThatCanBe } else { Recalled::NotYet }
    });
}

/// The refund alone is too little for the waiter.
#[test]
fn a_refund_has_bookkeeping_recalled_if_that_would_let_a_waiter_in() {
    check(2, || {
        let tree = with_bookkeeping();
        tree.release(tree.below());
        assert!(charge(tree.root(), 1));
        let waiter = Waiter::new(&tree, tree.root(), fixed(CAP));
        race(&waiter, 2, |waiter, index| match index {
            0 => _ = waiter.poll(),
            _ => waiter.tree.root().refund(1),
        });
        waiter.assert_served();
    });
}

/// The waiter's own recall may come just too early.
#[test]
fn the_end_of_an_account_has_its_bookkeeping_recalled_for_a_waiter() {
    check(2, || {
        let tree = with_bookkeeping();
        let waiter = Waiter::new(&tree, tree.root(), fixed(CAP));
        race(&waiter, 2, |waiter, index| match index {
            0 => _ = waiter.poll(),
            _ => waiter.tree.release(waiter.tree.below()),
        });
        waiter.assert_served();
    });
}

/// A trim takes the record off the list, meets the waiter's recall as a reader, and puts the record back too late for it.
#[test]
fn a_trim_that_cannot_free_a_record_has_it_recalled_for_a_waiter() {
    check(3, || {
        let tree = with_bookkeeping();
        tree.release(tree.below());
        let waiter = Waiter::new(&tree, tree.root(), fixed(CAP));
        race(&waiter, 2, |waiter, index| {
            if index == 0 {
                _ = waiter.poll();
            } else if waiter.tree.shrink() {
                refund_bookkeeping(waiter.tree.root());
            } else {
                waiter.tree.accounts.offer_bookkeeping();
            }
        });
        waiter.assert_served();
    });
}

/// No refund reaches the root, as when the slab is a quota's.
#[test]
fn the_end_of_a_slab_has_its_record_recalled_for_a_waiter() {
    check(2, || {
        let (tree, block) = (Tree::with_a_child(CAP), Cell::new(None));
        open_slab(tree.below(), 1, |only| block.set(Some(only)));
        tree.accounts.count_metadata(tree.below());
        charge_until_below(&tree, tree.accounts.metadata_bytes());
        let shared = Rc::new((Waiter::new(&tree, tree.root(), fixed(CAP)), block));
        race(&shared, 2, |(waiter, block), index| {
            if index == 0 {
                _ = waiter.poll();
                return;
            }
            let (accounts, child) = (&waiter.tree.accounts, waiter.tree.below());
            child.blocks().unwrap().slabs().free(block.take(), |_| ());
            accounts.mark_shrinkable(child);
            accounts.offer_bookkeeping();
        });
        shared.0.assert_served();
    });
}

/// The flag stands for whatever has become free to recall, and orders nothing.
#[test]
fn a_recall_that_has_counted_a_notice_sees_what_it_was_about() {
    check(3, || {
        let (tree, is_unused) = (Tree::new(CAP), Rc::new(AtomicBool::new(false)));
        charge_for_bookkeeping(&tree);
        let can_free = Rc::clone(&is_unused);
        tree.on_recall(move |_, root, _| {
            if can_free.load(Relaxed) {
                refund_bookkeeping(root);
            }
            Recalled::AllThatCanBe
        });
        let shared = Rc::new((Waiter::new(&tree, tree.root(), fixed(CAP)), is_unused));
        race(&shared, 2, |(waiter, is_unused), index| {
            if index == 0 {
                waiter.poll();
            } else {
                is_unused.store(true, Relaxed);
                waiter.tree.root().refund(0);
            }
        });
        shared.0.assert_served();
    });
}

/// The end finds no watch, and so tells nobody. The payload stands for the record, which the recall must find vacant.
#[test]
fn a_recall_for_a_later_waiter_comes_after_the_end_of_an_account() {
    check(1, || {
        let (tree, record) = (Tree::with_a_child(CAP), Rc::new(Payload::new()));
        charge_for_bookkeeping(&tree);
        let recalled = Rc::clone(&record);
        tree.on_recall(move |_, root, _| {
            recalled.touch();
            refund_bookkeeping(root);
            Recalled::All
        });
        let waiter = Waiter::new(&tree, tree.root(), fixed(CAP));
        race(
            &Rc::new((waiter, record, Cell::new(false))),
            2,
            |(waiter, record, has_ended), index| {
                if index == 0 {
                    record.touch();
                    waiter.tree.release(waiter.tree.below());
                    has_ended.set(true);
                } else if has_ended.get() {
                    assert!(waiter.poll());
                }
            },
        );
    });
}

/// A free and a poll both recall. The one whose recall has not stalled may take the other's mark.
#[test]
fn a_recall_that_cannot_finish_leaves_a_waiter_awake() {
    use Recalled::{All, AllThatCanBe, NotYet};
    for raced in [[NotYet, NotYet], [NotYet, AllThatCanBe], [AllThatCanBe, NotYet]] {
        check(3, move || {
            let (tree, has_stalled) = (Tree::new(CAP), Rc::new(Cell::new(false)));
            charge_for_bookkeeping(&tree);
            // For a recall that may not wait, and for one that may.
            let outcomes = Rc::new(Cell::new(raced));
            let (next, stalled) = (Rc::clone(&outcomes), Rc::clone(&has_stalled));
            tree.on_recall(move |_, root, may_wait| {
                let outcome = next.get()[usize::from(may_wait)];
                match outcome {
                    All => refund_bookkeeping(root),
                    NotYet => stalled.set(true),
                    AllThatCanBe => {}
                }
                outcome
            });
            let waiter = Waiter::new(&tree, tree.root(), fixed(CAP));
            race(&waiter, 2, |waiter, index| match index {
                0 => waiter.tree.root().notify(),
                _ => assert!(!waiter.poll()),
            });
            outcomes.set([All; 2]);
            if has_stalled.get() {
                waiter.assert_served();
            }
        });
    }
}
