//! The protocols under children and quotas, each alone. In a whole pool, the fences of one hide what
//! another lacks, since loom orders more at a fence than a processor does.

use std::{
    ptr,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use super::{Flag, Payload, check, race};
use crate::{
    account::{AccountId, Accounts, Debit, Terms},
    base::sync::AtomicBool,
    front_end::RunShape,
    pages::Address,
    threads::{Shards, Template},
};

const CAP: u64 = 10;

fn open(accounts: &Accounts, name: Option<&str>) -> AccountId {
    let terms = Terms { parent: AccountId::ROOT, max_bytes: CAP, name: name.map(String::from) };
    accounts.open(terms).unwrap()
}

fn with_a_child() -> (Accounts, AccountId) {
    let accounts = Accounts::new(CAP);
    let child = open(&accounts, Some("child"));
    (accounts, child)
}

#[test]
fn a_waiter_sees_a_refund_or_the_end_of_a_quota_or_else_is_woken() {
    for is_quota in [false, true] {
        check(3, move || {
            let accounts = Accounts::new(CAP);
            accounts.root.overdraw(CAP);
            let quota = open(&accounts, None);
            let shared = Rc::new((accounts, Arc::new(Flag(false.into()))));
            let fits = race(&shared, 2, move |(accounts, flag), index| {
                match (index, is_quota) {
                    (0, true) => accounts.release(quota),
                    (0, false) => (accounts.root.refund(CAP), accounts.wake(AccountId::ROOT)).1,
                    _ => _ = accounts.root.watch.start(0, &Arc::clone(flag).into()),
                }
                accounts.root.used_bytes() == 0
            });
            assert!(fits[1] || shared.1.0.load(Relaxed), "the wake-up was lost");
        });
    }
}

#[test]
fn a_free_whose_bytes_are_forgotten_is_seen_by_the_sweep() {
    check(3, || {
        let shared = Rc::new((Accounts::new(CAP), AtomicBool::new(false)));
        let watch = &shared.0.root.watch;
        watch.start(0, std::task::Waker::noop());
        let is_seen = race(&shared, 2, |(accounts, is_freed), index| {
            match index {
                0 => (is_freed.store(true, Relaxed), accounts.root.watch.add_cached(CAP)).1,
                _ => accounts.root.watch.forget_cached(),
            }
            is_freed.load(Relaxed)
        });
        assert!(is_seen[1] || watch.is_due(|| CAP));
    });
}

#[test]
fn the_last_handle_comes_after_what_the_other_did() {
    check(3, || {
        let (accounts, child) = with_a_child();
        accounts.get(child).add_handle();
        let shared = Rc::new((accounts, [Payload::new(), Payload::new()]));
        race(&shared, 2, move |(accounts, tabs), index| {
            tabs[index].touch();
            accounts.get(child).drop_handle().then(|| tabs[1 - index].touch())
        });
    });
}

#[test]
#[allow(unsafe_code)]
fn a_record_is_used_again_only_after_its_last_reader() {
    check(3, || {
        let (accounts, child) = with_a_child();
        accounts.retain(child);
        race(&Rc::new(accounts), 2, move |accounts, index| {
            // SAFETY: each thread has a reference.
            assert_eq!(unsafe { accounts.get(child).name() }, "child");
            accounts.release(child);
            (index == 0).then(|| open(accounts, Some("next")))
        });
    });
}

#[test]
fn a_hold_that_counts_a_tab_sees_its_shard() {
    check(3, || {
        let (accounts, child) = with_a_child();
        race(
            &Rc::new((accounts, Payload::new())),
            2,
            move |(accounts, shard), index| match index {
                0 => (shard.touch(), _ = accounts.open_tab(child)).1,
                _ if accounts.get(child).hold() => shard.touch(),
                _ => {}
            },
        );
    });
}

#[test]
fn a_hold_that_counts_no_tab_sees_its_room_refunded() {
    check(3, || {
        let (accounts, account) = with_a_child();
        let debit = Debit { account, cost_bytes: CAP, requested_bytes: CAP };
        accounts.charge(account, CAP).unwrap();
        accounts.lent(debit, false);
        let mut tab = accounts.open_tab(account).unwrap();
        tab.widen(CAP);
        tab.take_back(debit);
        race(&Rc::new(accounts), 2, move |accounts, index| match index {
            0 => accounts.close_tab(tab),
            _ => assert!(accounts.get(account).hold() || accounts.charge(account, CAP).is_ok()),
        });
    });
}

#[test]
fn an_observer_reaches_a_shard_that_is_new_or_is_dropping_its_flag() {
    for is_new in [true, false] {
        check(3, move || {
            let shards = Rc::new(Shards::new().unwrap());
            let template = || Template {
                pool: Address(ptr::null_mut()),
                shape: RunShape {
                    page_bytes: 128,
                    max_block_bytes: 64,
                    max_bytes: 1 << 20,
                    stagger_bytes: 0,
                    pads: false,
                },
                take_back: |_| (),
            };
            if !is_new {
                shards.register(template);
                [true, false].into_iter().for_each(|is_observed| _ = shards.observe(is_observed));
            }
            race(&shards, 2, move |shards, index| match index {
                0 if is_new => shards.register(template),
                0 => shards.follow_observer(),
                _ => shards.observe(true),
            });
            assert!(shards.iter().all(|shard| shard.is_observed()));
        });
    }
}
