//! A child's minimum is there for it, whatever its neighbours do.

use std::{
    iter,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use tensorpool::{AllocError, Limit};
use testkit::{random::Random, task::Task};

use crate::{KIB, MIB, assert_all_back, limit_of, take, wait_for, with_budget};

#[test]
fn a_request_within_the_minimum_does_not_wait_behind_another_tenant() {
    let pool = with_budget(512 * MIB);
    let a = pool.child("a", 512 << 20).unwrap();
    let b = pool.child_with_minimum("b", 128 << 20, 512 << 20).unwrap();
    let held = [a.try_quota(300 << 20).unwrap(), b.try_quota(100 << 20).unwrap()];
    let mut large = wait_for(&a, 150 * MIB);
    assert!(b.try_quota(2 << 20).is_ok());
    // Beyond the minimum it takes its turn, and it gets in as soon as the minimum has room.
    let mut beyond = wait_for(&b, 30 * MIB);
    let [of_a, of_b] = held;
    drop(of_b);
    assert!(beyond.run().is_some() && large.run().is_none());
    drop(of_a);
    assert!(large.run().is_some());
}

#[test]
fn a_buffer_that_is_freed_within_the_minimum_ends_a_wait() {
    let pool = with_budget(8 * MIB);
    let tenant = pool.child_with_minimum("tenant", 4 << 20, 8 << 20).unwrap();
    let (held, _rest) = (take(&tenant, 3 * MIB), take(&pool, 3 * MIB));
    let mut waiter = wait_for(&tenant, 5 * MIB);
    drop(held);
    assert!(waiter.run().is_some());
}

#[test]
fn minimums_that_cannot_all_be_met_are_refused() {
    let pool = with_budget(8 * MIB);
    let first = pool.child_with_minimum("first", 5 << 20, 6 << 20).unwrap();
    let error = pool.child_with_minimum("second", 4 << 20, 8 << 20).unwrap_err();
    assert!(error.to_string().ends_with("5242880 are set aside for minimums"), "{error}");
    assert_eq!(
        limit_of(first.child_with_minimum("below", 7 << 20, 7 << 20)),
        Limit::Child("first".into())
    );
    assert!(matches!(pool.child_with_minimum("third", 2, 1), Err(AllocError::InvalidConfig(_))));
    // A minimum ends with its last handle, though a buffer lives on.
    let survivor = take(&first, MIB);
    drop(first);
    drop((pool.child_with_minimum("second", 7 << 20, 8 << 20).unwrap(), survivor));
    assert_all_back(&pool, 8 * MIB);
}

#[test]
fn the_cap_still_holds_and_only_the_minimum_is_kept_from_others() {
    let pool = with_budget(8 * MIB);
    let tenant = pool.child_with_minimum("tenant", 2 << 20, 4 << 20).unwrap();
    let held: Vec<_> = iter::from_fn(|| tenant.scratch_of::<u8>(KIB).ok()).collect();
    assert_eq!((held.len(), limit_of(tenant.scratch(1000))), (4096, Limit::Child("tenant".into())));
    assert!(pool.try_quota(4 << 20).is_ok() && pool.try_quota(5 << 20).is_err());
    drop(held);
    assert!(pool.try_quota(6 << 20).is_ok() && pool.try_quota((6 << 20) + 1).is_err());
}

#[test]
fn a_growing_quota_within_the_minimum_needs_nothing_of_a_full_pool() {
    let pool = with_budget(16 * MIB);
    let tenant = pool.child_with_minimum("tenant", 8 << 20, 16 << 20).unwrap();
    let _greedy = take(&pool, 8 * MIB);
    let jobs = [(); 3].map(|()| tenant.growing_quota_blocking(1 << 20, 6 << 20, Duration::ZERO));
    for job in jobs {
        job.unwrap().try_grow(5 << 20).unwrap();
    }
}

#[test]
fn growth_beyond_the_minimum_goes_on_when_a_neighbour_makes_room() {
    let pool = with_budget(16 * MIB);
    let tenant = pool.child_with_minimum("tenant", 8 << 20, 16 << 20).unwrap();
    let greedy = take(&pool, 8 * MIB);
    let [idle, job] =
        [(); 2].map(|()| tenant.growing_quota_blocking(1 << 20, 7 << 20, Duration::ZERO).unwrap());
    idle.try_grow(5 << 20).unwrap();
    let mut growth = Task::pending(job.grow(6 << 20));
    drop(greedy);
    assert_eq!(growth.run(), Some(Ok(())));
}

#[test]
fn it_is_served_while_neighbours_take_all_that_they_can() {
    let pool = with_budget(32 * MIB);
    let modest = pool.child_with_minimum("modest", 4 << 20, 32 << 20).unwrap();
    let (greedy, is_done) = (pool.child("greedy", 32 << 20).unwrap(), AtomicBool::new(false));
    let refusals = thread::scope(|scope| {
        for seed in 0..3 {
            let (greedy, is_done) = (&greedy, &is_done);
            scope.spawn(move || {
                let mut random = Random(seed);
                while !is_done.load(Relaxed) {
                    let bytes = random.log_uniform(KIB, 4 * MIB);
                    drop(iter::from_fn(|| greedy.scratch_of::<u8>(bytes).ok()).collect::<Vec<_>>());
                }
            });
        }
        let mut random = Random(9);
        let is_refused = |round: &usize| {
            let bytes = random.log_uniform(64, 4 * MIB);
            match round % 2 {
                0 => modest.scratch_of::<u8>(bytes).is_err(),
                _ => modest.try_quota(4 << 20).and_then(|it| it.scratch_of::<u8>(bytes)).is_err(),
            }
        };
        let refusals: Vec<usize> = (0..20_000).filter(is_refused).collect();
        is_done.store(true, Relaxed);
        refusals
    });
    assert!(refusals.is_empty(), "{refusals:?}");
}
