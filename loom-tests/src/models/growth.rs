//! Growing quotas and their reserve, in the account tree alone.

use std::{cell::RefCell, rc::Rc};

use super::{
    check, race,
    tree::{Tree, assert_nothing_charged, charge, charged_bytes, fixed},
    waiter::Waiter,
};
use crate::{
    account::{Account, Ask, AtMaximum, Grant},
    base::sync::atomics,
    pages::Address,
};

/// How far each quota may grow, from one byte.
const NEED: u64 = 4;
const GROWING: Ask = Ask::Quota { bytes: 1, max_bytes: Some(1 + NEED) };

fn growth(bytes: u64) -> Ask {
    Ask::Growth { bytes, at_maximum: AtMaximum::Refuse }
}

/// Two growing quotas under `parent`. They and one reserve fill the root, so only one can reach its maximum at a time.
fn two_quotas(parent: fn(&Tree) -> &Account) -> (Rc<Tree>, [Address; 2]) {
    let tree = Tree::with_a_child(2 + NEED);
    let quotas = [(); 2].map(|()| tree.try_quota(parent(&tree), GROWING).unwrap().address());
    (tree, quotas)
}

fn grow_fully(tree: &Tree, quota: &Account) {
    assert!(tree.queue.try_now(tree, quota, growth(NEED)).is_ok());
}

/// One quota is open. The other has closed, and the reserve has one byte left until its survivor is freed.
fn with_a_debt(parent: fn(&Tree) -> &Account) -> (Rc<Tree>, [Address; 2]) {
    let (tree, [open, closed]) = two_quotas(parent);
    grow_fully(&tree, tree.at(closed));
    assert!(charge(tree.at(closed), NEED));
    tree.at(closed).retain();
    tree.close(tree.at(closed));
    assert_eq!(tree.root().reserve().left_bytes(), 1);
    (tree, [open, closed])
}

/// The free leaves one byte after the reserve is full, so a charge of two could only be the reserve's.
#[test]
fn a_survivor_repays_the_reserve_before_a_plain_charge_can_take_its_bytes() {
    for parent in [Tree::root, Tree::below] {
        check(2, move || {
            let (tree, [open, closed]) = with_a_debt(parent);
            let grower = Waiter::in_line(&tree, tree.at(open), growth(NEED));
            race(&tree, 2, move |tree, index| match index {
                0 => tree.at(closed).refund(NEED),
                _ => assert!(tree.root().try_charge_quickly(2).is_err()),
            });
            grower.assert_served();
            assert_eq!(charged_bytes(tree.root()), 1 + NEED);
        });
    }
}

/// The free goes wholly to the reserve, and leaves the count as it was.
#[test]
fn a_grower_sees_a_repayment_or_is_woken_by_it() {
    check(3, || {
        let (tree, [open, closed]) = with_a_debt(Tree::root);
        let grower = Waiter::new(&tree, tree.at(open), growth(NEED));
        race(&grower, 2, move |grower, index| match index {
            0 => _ = grower.poll(),
            _ => grower.tree.at(closed).refund(NEED - 1),
        });
        grower.assert_served();
        assert_eq!(charged_bytes(tree.root()), 2 + NEED);
    });
}

/// A new quota must pay the reserve's debt too, so a repayment lowers the count that it waits for.
#[test]
fn a_waiter_for_a_new_quota_sees_a_repayment_or_is_woken_by_it() {
    check(2, || {
        let (tree, [_, closed]) = with_a_debt(Tree::root);
        let waiter = Waiter::new(&tree, tree.root(), fixed(1));
        race(&waiter, 2, move |waiter, index| match index {
            0 => _ = waiter.poll(),
            _ => waiter.tree.at(closed).refund(NEED),
        });
        waiter.assert_served();
        assert_eq!(tree.root().reserve().left_bytes(), NEED);
    });
}

/// The reserve is the child's, and can be refilled only as overflow, out of what a plain free leaves at the root.
#[test]
fn a_grower_under_a_minimum_sees_room_at_the_root_or_is_woken_by_it() {
    check(2, || {
        let tree = Tree::with_a_minimum(2 + 2 * NEED, 2);
        let [first, second] = [(); 2].map(|()| tree.try_quota(tree.below(), GROWING).unwrap());
        assert!(charge(tree.root(), NEED));
        grow_fully(&tree, first);
        let grower = Waiter::new(&tree, second, growth(NEED));
        race(&grower, 2, |grower, index| match index {
            0 => _ = grower.poll(),
            _ => (0..2).for_each(|_| grower.tree.root().refund(NEED / 2)),
        });
        grower.assert_served();
        for account in [first, second, tree.below()] {
            tree.close(account);
        }
        assert_nothing_charged(tree.root());
    });
}

/// A quota that grows to its maximum in two steps, and then closes.
struct Job(RefCell<Vec<Rc<Waiter>>>);

impl Job {
    /// Goes on until it has to wait, and says whether it has finished.
    fn run(&self) -> bool {
        let mut steps = self.0.borrow_mut();
        while let Some(step) = steps.pop_if(|step| step.poll()) {
            if steps.is_empty() {
                assert_eq!(step.quota().limit().max_bytes(), 1 + NEED);
                step.tree.close(step.quota());
            }
        }
        steps.is_empty()
    }
}

/// If each got its first half, neither could have its second.
#[test]
fn two_quotas_that_grow_to_their_maximum_both_finish() {
    for parent in [Tree::root, Tree::below] {
        check(2, move || {
            let (tree, quotas) = two_quotas(parent);
            let step = |quota| Waiter::new(&tree, tree.at(quota), growth(NEED / 2));
            let jobs = Rc::new(quotas.map(|quota| Job(vec![step(quota), step(quota)].into())));
            let has_finished = race(&jobs, 2, |jobs, index| jobs[index].run());
            atomics::allow_stale_loads(0);
            assert!(has_finished.contains(&true), "both wait");
            assert!(jobs.iter().all(Job::run), "the wake-up was lost");
            assert_nothing_charged(parent(&tree));
        });
    }
}

#[test]
fn growth_that_is_cancelled_while_it_is_granted_loses_nothing() {
    check(3, || {
        let (tree, [open, closed]) = with_a_debt(Tree::root);
        let grower = Waiter::in_line(&tree, tree.at(open), growth(NEED));
        race(&grower, 2, move |grower, index| {
            let tree = &*grower.tree;
            if index == 0 {
                tree.at(closed).refund(NEED);
            } else if let Some(Grant::Grown(bytes)) = grower.cancel() {
                assert_eq!(tree.queue.shrink(tree, tree.at(open), bytes), NEED);
            }
        });
        assert_eq!(charged_bytes(tree.root()), 1 + NEED);
        assert_eq!(
            (tree.at(open).limit().max_bytes(), tree.root().reserve().left_bytes()),
            (1, NEED)
        );
        grow_fully(&tree, tree.at(open));
        tree.close(tree.at(open));
        assert_nothing_charged(tree.root());
    });
}
