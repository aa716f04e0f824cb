//! Tenants in a whole `Pool`: their bytes, their loans, their quotas and their end.

use std::{cell::Cell, rc::Rc};

use super::{
    check, check_on,
    memory::PAGE,
    race, spawn,
    user::{BLOCK, RUN, User, WORKING},
};
use crate::base::sync::atomics;

/// The budget has room for one buffer, so each gets the pages of the one before.
#[test]
fn no_tenant_sees_the_bytes_of_another() {
    for (bytes, pages) in [(BLOCK, 1), (RUN, 5)] {
        check(2, move || {
            let root = User::new(pages);
            let tenants = Rc::new([(); 2].map(|()| root.child(RUN)));
            tenants[0].take_marked(bytes, 1).unwrap();
            race(&tenants, 2, move |tenants, index| {
                // The thread whose cache has the first tenant's bytes works for the second.
                tenants[1 - index].take_marked(bytes, 2 - index as u8);
            });
            atomics::allow_stale_loads(0);
            root.take_marked(bytes, 3).expect("a quiet pool refuses nothing that fits");
            drop(tenants);
            root.assert_settled();
        });
    }
}

#[test]
fn a_remote_free_passes_no_bytes_to_the_next_tenant() {
    check(2, || {
        let root = User::new(5);
        let [first, second] = [(); 2].map(|()| root.child(RUN));
        let held = first.take_marked(RUN, 1);
        let freer = spawn(move || drop(held));
        let early = second.take_marked(RUN, 2);
        freer.join().unwrap();
        atomics::allow_stale_loads(0);
        early.or_else(|| second.take_marked(RUN, 2)).expect("the pages are free");
    });
}

#[test]
fn a_quotas_promise_is_kept_while_another_tenant_takes_all_it_can() {
    for (promised, taken) in [(RUN, BLOCK), (BLOCK, RUN)] {
        check(1, move || {
            let root = User::new(6);
            let rival = root.child(6 * PAGE);
            // This leaves the whole budget's pages in the thread cache that the rival will use.
            rival.cycle(6 * PAGE);
            let quota = root.child(RUN).quota(root.pool.cost_of(promised));
            let users = Rc::new([rival, quota]);
            race(&users, 2, move |[rival, quota], index| match index {
                0 => assert!(rival.take(taken).zip(rival.take(2 * PAGE)).is_none()),
                _ => quota.cycle(promised),
            });
            drop(users);
            root.assert_settled();
        });
    }
}

/// While the block is copied to a run, it takes both of the quota's pages.
#[test]
fn a_quotas_promise_is_kept_while_one_of_its_buffers_moves() {
    check(2, || {
        let root = User::new(6);
        let quota = root.quota(2 * PAGE);
        let mut buffer = quota.pool.zeroed_of::<u8>(BLOCK as usize).unwrap();
        let other = spawn(move || quota.take(PAGE).expect("it was promised"));
        buffer.try_reserve((PAGE - BLOCK) as usize).expect("it was promised");
        drop((other.join().unwrap(), buffer));
        root.assert_settled();
    });
}

#[test]
fn a_reservation_is_spent_or_recalled_but_never_both() {
    for system in WORKING {
        check_on(system, 2, || {
            let user = User::new(5);
            user.cycle(RUN);
            let pool = user.pool.clone();
            let rival = spawn(move || pool.try_quota(RUN).ok());
            let (held, quota) = (user.take(RUN), rival.join().unwrap());
            assert!(held.is_none() || quota.is_none());
            drop((held, quota));
            user.assert_settled();
        });
    }
}

#[test]
fn a_quota_that_fits_is_granted_out_of_a_reservation_in_use() {
    for system in WORKING {
        check_on(system, 2, || {
            let user = User::new(10);
            drop([user.take(RUN), user.take(RUN)]);
            let (held, rival) = (user.take(RUN), user.clone());
            let rival = spawn(move || rival.quota(RUN));
            drop(held);
            let quota = rival.join().unwrap();
            atomics::allow_stale_loads(0);
            let held = user.take(RUN).expect("the other half is free");
            assert!(user.take(BLOCK).is_none());
            drop((held, quota));
            user.assert_settled();
        });
    }
}

/// The quota has two pages, and a cached block keeps one of them charged until it is recalled.
#[test]
fn a_cached_block_is_recalled_while_it_is_taken_and_freed() {
    check(2, || {
        let root = User::new(6);
        let quota = Rc::new(root.quota(2 * PAGE));
        quota.cycle(BLOCK);
        let held = race(&quota, 2, |quota, index| quota.take([BLOCK, 2 * PAGE][index]));
        assert_eq!(held.iter().flatten().count(), 1);
        drop((held, quota));
        root.assert_settled();
    });
}

/// A trim would recall a block that was left behind, so the check comes before any.
#[test]
fn a_block_is_freed_while_the_last_handle_of_its_account_drops() {
    for open in [User::child, User::quota] {
        check(3, move || {
            let root = User::new(6);
            let account = open(&root, RUN);
            let held = account.take(BLOCK);
            let closer = spawn(move || drop(account));
            drop(held);
            closer.join().unwrap();
            atomics::allow_stale_loads(0);
            assert!(root.pool.snapshot().children.is_empty());
            assert_eq!(root.pool.stats().set_aside_bytes, 0);
            root.assert_settled();
        });
    }
}

#[test]
fn the_pool_is_freed_once_by_the_last_of_two_tenants() {
    for (bytes, handles_go_first) in [(BLOCK, true), (BLOCK, false), (RUN, true), (RUN, false)] {
        // With the handles, each thread runs through the closing as well.
        check(if handles_go_first { 2 } else { 1 }, move || {
            let root = User::new(12);
            let ends = [root.child(RUN), root.quota(RUN)].map(|tenant| {
                let held = tenant.take(bytes).unwrap();
                Cell::new(Some((held, (!handles_go_first).then_some(tenant))))
            });
            let memory = root.memory.clone();
            drop(root);
            race(&Rc::new(ends), 2, |ends, index| drop(ends[index].take()));
            memory.assert_pool_freed();
        });
    }
}

#[test]
fn a_tenants_last_buffer_is_freed_while_its_handle_closes_the_pool() {
    for bytes in [BLOCK, RUN] {
        check(2, move || {
            let tenant = User::new(6).child(RUN);
            let (held, memory) = (tenant.take(bytes), tenant.memory.clone());
            let closer = spawn(move || drop(tenant));
            drop(held);
            closer.join().unwrap();
            memory.assert_pool_freed();
        });
    }
}
