//! The account tree alone: charges, moves and the life of a record. In a whole pool, the fences of one
//! protocol hide what another lacks, since loom orders more at a fence than a processor does.

use std::rc::Rc;

use super::{
    Payload, check, race,
    tree::{CAP, Tree, assert_nothing_charged, charge, named},
};
use crate::{
    account::{Host, Moving},
    base::sync::atomics,
};

/// The child has room for one of its two charges, and the root for that or for its own. So a charge can pass
/// the child, be refused at the root, and have to be undone.
#[test]
fn charges_through_two_limits_never_pass_either() {
    for root_bytes in [0, 7] {
        check(3, move || {
            let tree = Tree::with_a_child(12);
            let is_kept = race(&tree, 3, move |tree, index| match index {
                0 => charge(tree.below(), 6),
                1 => tree.below().try_charge_quickly(6).map(|charge| charge.keep(6)).is_ok(),
                _ => charge(tree.root(), root_bytes),
            });
            let child_bytes = 6 * (u64::from(is_kept[0]) + u64::from(is_kept[1]));
            let root_bytes = root_bytes * u64::from(is_kept[2]);
            assert!(child_bytes <= CAP && child_bytes + root_bytes <= 12);
            assert!(child_bytes + root_bytes > 0, "all were refused");
            tree.below().refund(child_bytes);
            tree.root().refund(root_bytes);
            assert_nothing_charged(tree.below());
        });
    }
}

#[test]
fn refunds_race_charges_through_two_limits() {
    check(4, || {
        let tree = Tree::with_a_child(CAP);
        let is_kept = race(&tree, 2, |tree, index| {
            let account = [tree.below(), tree.root()][index];
            drop(account.try_charge(6));
            charge(account, 6)
        });
        assert!(!(is_kept[0] && is_kept[1]));
        tree.below().refund(6 * u64::from(is_kept[0]));
        tree.root().refund(6 * u64::from(is_kept[1]));
        assert_nothing_charged(tree.below());
    });
}

#[test]
fn a_request_that_a_move_refuses_is_told_to_try_again() {
    for (threads, upsets) in [(2, 4), (3, 2)] {
        check(upsets, move || {
            let tree = Tree::with_a_quota();
            race(&tree, threads, |tree, index| {
                let quota = tree.below();
                if index == 1 {
                    let mark = quota.moves().mark();
                    assert!(quota.try_charge(CAP).is_ok() || quota.moves().any_since(mark));
                } else {
                    let _moving = Moving::start(quota);
                    drop(quota.try_charge(1));
                }
            });
            let moves = tree.below().moves();
            assert!(!moves.any_since(moves.mark()), "a request that is too large would never end");
        });
    }
}

#[test]
fn two_threads_that_are_moving_do_not_wait_for_each_other() {
    check(2, || {
        race(&Tree::with_a_quota(), 2, |tree, _| {
            let mark = tree.below().moves().mark();
            let _moving = Moving::start(tree.below());
            assert!(!tree.below().moves().any_since(mark));
        });
    });
}

#[test]
fn the_last_handle_comes_after_what_the_other_did() {
    check(3, || {
        let tree = Tree::with_a_child(CAP);
        tree.below().add_handle();
        let shared = Rc::new((tree, [Payload::new(), Payload::new()]));
        let was_last = race(&shared, 2, |(tree, work), index| {
            work[index].touch();
            tree.below().drop_handle().then(|| work[1 - index].touch()).is_some()
        });
        assert_ne!(was_last[0], was_last[1]);
    });
}

/// The account's terms are the payload, here and in the next model.
#[test]
fn an_account_ends_once_and_after_its_last_reader() {
    check(3, || {
        let tree = Tree::with_a_child(CAP);
        tree.below().retain();
        race(&tree, 2, |tree, _| {
            assert!(*tree.below().kind() == named("child"));
            tree.release(tree.below());
        });
        assert_eq!(tree.ended_children.get(), 1);
        assert!(!tree.root().has_other_references());
    });
}

#[test]
fn a_listing_sees_an_account_whole_while_its_record_is_used_again() {
    check(4, || {
        let tree = Tree::with_a_child(CAP);
        race(&tree, 2, |tree, index| {
            if index == 0 {
                tree.release(tree.below());
                tree.accounts.open(tree.root(), named("next"), 1).unwrap();
                return;
            }
            tree.for_each(|account| {
                let name = if account.limit().max_bytes() == CAP { "child" } else { "next" };
                assert!(account.is_root() || *account.kind() == named(name));
            });
        });
        atomics::allow_stale_loads(0);
        assert_eq!((tree.ended_children.get(), tree.count_open()), (1, 2));
    });
}

/// The listing may be the one that ends the account, and so make its record vacant.
#[test]
fn a_record_is_freed_only_after_the_listing_that_met_it() {
    check(4, || {
        let tree = Tree::with_a_child(CAP);
        race(&tree, 2, |tree, index| {
            if index == 0 {
                tree.release(tree.below());
                tree.shrink();
            } else {
                tree.for_each(|it| assert!(it.is_root() || *it.kind() == named("child")));
            }
        });
        atomics::allow_stale_loads(0);
        tree.shrink();
        assert_eq!((tree.ended_children.get(), tree.count_open()), (1, 1));
        let unshrunk = Tree::with_a_child(CAP);
        unshrunk.release(unshrunk.below());
        assert!(tree.accounts.metadata_bytes() < unshrunk.accounts.metadata_bytes());
    });
}

#[test]
fn a_vacant_record_is_either_freed_or_used_again() {
    check(4, || {
        let tree = Tree::with_a_child(CAP);
        tree.release(tree.below());
        race(&tree, 2, |tree, index| match index {
            0 => _ = tree.shrink(),
            _ => _ = tree.accounts.open(tree.root(), named("next"), 1).unwrap(),
        });
        atomics::allow_stale_loads(0);
        assert_eq!(tree.count_open(), 2);
    });
}
