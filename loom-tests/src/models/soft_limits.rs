//! Limits that never refuse, and the thread that grants quotas under them.

use super::{
    check,
    memory::{Memory, PAGE},
    quotas::Task,
    spawn,
    user::RUN,
};
use crate::{
    base::sync::{Timer, atomics},
    pages::{Limits, Pages},
    pool::{Handle, Placement, RawAllocation, Waiting},
};

fn start() -> Handle<Memory> {
    let pages = Pages::on_host(Memory::new(true, 12, 64), Limits::default()).unwrap();
    Handle::with_soft_limits(pages, None).unwrap()
}

fn allocate(account: &Handle<Memory>) -> RawAllocation<Memory> {
    account.miss(RUN, Placement::Run).expect("no limit refuses").0.unpacked()
}

#[test]
fn the_end_of_an_overdraft_wakes_a_waiter() {
    check(1, || {
        let child = start().child("child".into(), 0, PAGE).unwrap();
        let held = allocate(&child);
        assert!(child.has_overdrawn());
        let mut task = Task::of(Waiting::fixed(&child, PAGE));
        let free = spawn(move || drop(held));
        let early = task.poll_if_woken();
        free.join().unwrap();
        Timer::join_all();
        early.is_none().then(|| task.finish([]));
    });
}

#[test]
fn a_budget_that_is_set_during_an_allocation_counts_it() {
    check(2, || {
        let pool = start();
        drop(allocate(&pool));
        let other = pool.clone();
        let setter = spawn(move || other.set_soft_budget(PAGE));
        let held = allocate(&pool);
        setter.join().unwrap();
        atomics::allow_stale_loads(0);
        assert!(pool.stats().overdraft_bytes >= RUN - PAGE);
        drop(held);
        Waiting::fixed(&pool, PAGE).give_up().expect("all has been refunded");
        assert!(Waiting::fixed(&pool, 2 * PAGE).give_up().is_err());
    });
}
