//! Accounts that pass only their overflow on: a child with a minimum, and a quota that closes.

use std::{cell::Cell, rc::Rc};

use super::{
    Payload, check, race,
    tree::{CAP, Tree, assert_nothing_charged, charge, charged_bytes, fixed},
    waiter::Waiter,
};
use crate::{account::Host, pages::Address};

const MINIMUM: u64 = 4;

/// What the buffers of a child with a minimum and of the root take, beside what their accounts say.
struct Usage {
    tree: Rc<Tree>,
    child_bytes: Cell<u64>,
    root_bytes: Cell<u64>,
}

impl Usage {
    fn add(&self, used_bytes: &Cell<u64>, bytes: u64) {
        used_bytes.update(|used| used + bytes);
        let owed_bytes = self.child_bytes.get().max(MINIMUM) + self.root_bytes.get();
        assert!(owed_bytes <= CAP, "the root was charged too little");
    }

    fn take_in_child(&self, bytes: u64) {
        if charge(self.tree.below(), bytes) {
            self.add(&self.child_bytes, bytes);
        }
    }

    fn free_in_child(&self, bytes: u64) {
        self.child_bytes.update(|used| used - bytes);
        self.tree.below().refund(bytes);
    }

    /// Takes all the room that the root seems to have.
    fn fill_root(&self) {
        let bytes = self.tree.root().limit().room_bytes();
        if charge(self.tree.root(), bytes) {
            self.add(&self.root_bytes, bytes);
        }
    }
}

/// The child starts below its minimum or above it, so that charges and refunds cross it both ways.
#[test]
fn the_parent_is_never_charged_less_than_a_childs_overflow() {
    for first_bytes in [3, 6] {
        check(4, move || {
            let tree = Tree::with_a_minimum(CAP, MINIMUM);
            let usage = Rc::new(Usage { tree, child_bytes: 0.into(), root_bytes: 0.into() });
            usage.take_in_child(first_bytes);
            race(&usage, 2, |usage, index| {
                if index == 0 {
                    usage.take_in_child(3);
                } else {
                    usage.free_in_child(3);
                    usage.fill_root();
                    usage.take_in_child(2);
                }
            });
            let (tree, child_bytes) = (&usage.tree, usage.child_bytes.get());
            assert_eq!(charged_bytes(tree.below()), child_bytes);
            tree.root().refund(usage.root_bytes.get());
            assert_eq!(charged_bytes(tree.root()), child_bytes.max(MINIMUM));
            usage.free_in_child(child_bytes);
            tree.close(tree.below());
            assert_nothing_charged(tree.root());
        });
    }
}

#[test]
fn a_charge_within_the_minimum_is_served_while_an_overflow_is_refused() {
    check(4, || {
        let tree = Tree::with_a_minimum(MINIMUM + 1, MINIMUM);
        race(&tree, 2, |tree, index| match index {
            0 => assert!(tree.below().try_charge_quickly(MINIMUM + 2).is_err()),
            _ => (0..2).for_each(|_| assert!(tree.below().try_charge(MINIMUM).is_ok())),
        });
        assert_nothing_charged(tree.below());
        assert_eq!(charged_bytes(tree.root()), MINIMUM);
    });
}

/// The refund stays within the minimum, and so never reaches the root, at which the waiter is held up.
#[test]
fn a_refund_within_a_minimum_wakes_a_waiter_that_needs_the_parent_too() {
    check(2, || {
        let tree = Tree::with_a_minimum(MINIMUM + 1, MINIMUM);
        assert!(charge(tree.below(), 2));
        let waiter = Waiter::new(&tree, tree.below(), fixed(MINIMUM + 1));
        race(&waiter, 2, |waiter, index| match index {
            0 => _ = waiter.poll(),
            _ => waiter.tree.below().refund(2),
        });
        waiter.assert_served();
        assert_eq!(charged_bytes(tree.root()), MINIMUM + 1);
    });
}

const SURVIVOR: u64 = 4;

/// A quota that has the whole budget, and one buffer.
fn with_a_survivor() -> Rc<Tree> {
    let tree = Tree::with_a_quota();
    assert!(charge(tree.below(), SURVIVOR));
    tree.below().retain();
    tree
}

/// The buffer shrinks or goes, and the waiter needs all that is then left.
#[test]
fn a_quota_closes_while_its_survivor_is_freed() {
    for left_bytes in [0, 1] {
        check(3, move || {
            let tree = with_a_survivor();
            let waiter = Waiter::in_line(&tree, tree.root(), fixed(CAP - left_bytes));
            race(&tree, 2, move |tree, index| {
                if index == 0 {
                    return tree.close(tree.below());
                }
                tree.below().refund(SURVIVOR - left_bytes);
                if left_bytes == 0 {
                    tree.release(tree.below());
                }
            });
            waiter.assert_served();
            tree.close(waiter.quota());
            assert_eq!(charged_bytes(tree.root()), left_bytes);
        });
    }
}

/// loom cannot switch threads at a gauge, so it never stops between the two steps of `stop_prepaying`.
#[test]
fn a_quota_closes_while_its_survivor_grows() {
    check(3, || {
        let tree = with_a_survivor();
        let waiter = Waiter::in_line(&tree, tree.root(), fixed(CAP - SURVIVOR - 2));
        let has_grown = race(&tree, 2, |tree, index| {
            let quota = tree.below();
            if index == 0 {
                tree.close(quota);
                return false;
            }
            let mark = quota.moves().mark();
            let result = quota.try_charge(2).map(|charge| charge.keep(2));
            // A closed quota promises nothing of its parent's.
            assert!(result.err().is_none_or(|full| full.is_root() || full.moves().any_since(mark)));
            result.is_ok()
        });
        waiter.assert_served();
        tree.close(waiter.quota());
        let survivor_bytes = SURVIVOR + 2 * u64::from(has_grown[1]);
        assert_eq!([tree.below(), tree.root()].map(charged_bytes), [survivor_bytes; 2]);
        tree.below().refund(survivor_bytes);
        assert_nothing_charged(tree.root());
    });
}

/// A closed quota with a survivor. Its root has no limit, so only the quota's own count orders anything.
fn closed_under_no_limit() -> Rc<(Rc<Tree>, Address, Payload, Cell<bool>)> {
    let tree = Tree::new(u64::MAX);
    let quota = tree.try_quota(tree.root(), fixed(CAP)).unwrap();
    assert!(charge(quota, SURVIVOR));
    quota.retain();
    tree.close(quota);
    let quota = quota.address();
    Rc::new((tree, quota, Payload::new(), Cell::new(false)))
}

/// The payload stands for the parent's count, which must fall before it rises.
#[test]
fn an_overflow_is_refunded_only_after_it_was_paid_for() {
    check(1, || {
        race(&closed_under_no_limit(), 2, |(tree, quota, parent, has_grown), index| {
            if index == 0 {
                parent.touch();
                has_grown.set(charge(tree.at(*quota), 1));
            } else if has_grown.get() {
                tree.at(*quota).refund(SURVIVOR);
                parent.touch();
            }
        });
    });
}

/// The payload stands for the survivor's pages, here and in the next model.
#[test]
fn an_overflow_comes_after_the_refund_that_made_room_for_it() {
    check(2, || {
        race(&closed_under_no_limit(), 2, |(tree, quota, pages, _), index| {
            if index == 0 {
                pages.touch();
                tree.at(*quota).refund(SURVIVOR);
            } else if charge(tree.at(*quota), CAP) {
                pages.touch();
            }
        });
    });
}

/// A free before the close reaches the root only through the thread that closes.
#[test]
fn a_charge_comes_after_the_free_whose_bytes_a_closing_quota_gave_back() {
    check(2, || {
        race(
            &Rc::new((with_a_survivor(), Payload::new())),
            3,
            |(tree, pages), index| match index {
                0 => {
                    pages.touch();
                    tree.below().refund(SURVIVOR);
                }
                1 => tree.close(tree.below()),
                _ => _ = charge(tree.root(), CAP).then(|| pages.touch()),
            },
        );
    });
}
