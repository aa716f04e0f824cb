//! Quotas that grow and shrink, and the buffers in them.

use std::{iter, thread, time::Duration};

use tensorpool::{AllocError, Pool, Quota};
use testkit::{task::Task, threads::without_hanging};

use crate::{KIB, MIB, assert_all_back, take, wait_for, warm, with_budget};

/// Sizes are in MiB.
fn growing(pool: &Pool, size: u64, max: u64) -> Quota {
    pool.growing_quota_blocking(size << 20, max << 20, Duration::ZERO).unwrap()
}

#[test]
fn only_the_greatest_need_is_held_back() {
    let pool = with_budget(16 * MIB);
    let jobs: Vec<_> = (0..10).map(|_| growing(&pool, 1, 7)).collect();
    assert_eq!((pool.stats().set_aside_bytes, pool.stats().held_back_bytes), (10 << 20, 6 << 20));
    let error = pool.scratch(1).unwrap_err().to_string();
    assert!(error.ends_with("6291456 are held back for growing quotas"), "{error}");
    for job in jobs {
        job.try_grow(6 << 20).unwrap();
        drop(take(&job, 7 * MIB));
    }
    assert_all_back(&pool, 16 * MIB);
}

#[test]
fn two_that_could_each_take_half_of_what_is_left_do_not() {
    let pool = with_budget(8 * MIB);
    let [first, second] = [(); 2].map(|()| growing(&pool, 1, 7));
    first.try_grow(3 << 20).unwrap();
    let mut growth = Task::pending(second.grow(1 << 20));
    assert_eq!([second.stats(), pool.stats()].map(|stats| stats.waiting_quotas), [1, 1]);
    assert!(pool.try_quota(1).is_err());
    first.try_grow(3 << 20).unwrap();
    drop(first);
    assert_eq!((growth.run(), second.size_bytes()), (Some(Ok(())), 2 << 20));
}

#[test]
fn an_old_job_that_is_idle_holds_up_no_other() {
    let pool = with_budget(8 * MIB);
    let (_idle, busy) = (growing(&pool, 1, 7), growing(&pool, 1, 7));
    busy.try_grow(6 << 20).unwrap();
}

#[test]
fn a_child_for_each_request_holds_back_no_more() {
    let pool = with_budget(16 * MIB);
    let request = |_| growing(&pool.child("request", 8 << 20).unwrap(), 1, 7);
    assert_eq!((0..10).map(request).collect::<Vec<_>>().len(), 10);
}

#[test]
fn growth_goes_before_an_earlier_request_for_a_new_quota() {
    let pool = with_budget(10 * MIB);
    let (first, second, fixed) = (growing(&pool, 1, 7), growing(&pool, 1, 7), growing(&pool, 2, 2));
    first.try_grow(2 << 20).unwrap();
    let (mut new, mut growth) = (wait_for(&pool, 2 * MIB), Task::pending(second.grow(1 << 20)));
    drop(fixed);
    assert!(growth.run().is_some() && new.run().is_none());
}

#[test]
fn what_a_job_leaves_behind_refills_the_reserve_before_any_buffer_can_take_it() {
    let pool = with_budget(8 * MIB);
    let [first, second] = [(); 2].map(|()| growing(&pool, 1, 7));
    first.try_grow(6 << 20).unwrap();
    let survivor = take(&first, 7 * MIB);
    drop((first, survivor));
    let greedy: Vec<_> = iter::from_fn(|| pool.scratch_of::<u8>(MIB).ok()).collect();
    assert_eq!((greedy.len(), second.try_grow(6 << 20)), (1, Ok(())));
}

#[test]
fn dropping_a_future_that_waits_to_grow_loses_nothing() {
    for is_granted in [false, true] {
        let pool = with_budget(8 * MIB);
        let [first, second] = [(); 2].map(|()| growing(&pool, 1, 7));
        first.try_grow(3 << 20).unwrap();
        let (growth, mut first) = (Task::pending(second.grow(6 << 20)), Some(first));
        first.take_if(|_| is_granted);
        assert_eq!(growth.is_woken(), is_granted);
        drop((growth, first));
        assert_eq!((second.size_bytes(), pool.stats().waiting_quotas), (1 << 20, 0));
        second.grow_blocking(6 << 20, Duration::ZERO).unwrap();
        drop(second);
        assert_all_back(&pool, 8 * MIB);
    }
}

#[test]
fn only_a_try_can_pass_the_maximum() {
    let pool = with_budget(10 * MIB);
    let (job, other) = (growing(&pool, 1, 7), growing(&pool, 1, 7));
    let is_too_large = |result| matches!(result, Err(AllocError::TooLarge { .. }));
    assert!(is_too_large(job.grow_blocking(7 << 20, Duration::MAX)));

    // What a clone waits for counts already.
    other.try_grow(4 << 20).unwrap();
    let growth = Task::pending(job.grow(4 << 20));
    assert!(is_too_large(job.grow_blocking(3 << 20, Duration::MAX)));
    assert!(job.grow_blocking(2 << 20, Duration::from_millis(1)).unwrap_err().can_retry());
    drop((growth, other));

    job.try_grow(9 << 20).unwrap();
    assert_eq!((job.size_bytes(), job.max_bytes()), (10 << 20, 10 << 20));
    assert!(!job.try_grow(1).unwrap_err().can_retry() && is_too_large(job.try_grow(u64::MAX)));
    assert_eq!((job.shrink(9 << 20), job.max_bytes()), (9 << 20, 7 << 20));
    assert_eq!(pool.stats().held_back_bytes, 6 << 20);
}

#[test]
fn a_maximum_that_could_never_be_reached_is_refused_at_once() {
    let pool = with_budget(8 * MIB);
    assert!(!pool.growing_quota_blocking(0, 9 << 20, Duration::MAX).unwrap_err().can_retry());
    let result = pool.growing_quota_blocking(2, 1, Duration::MAX);
    assert!(matches!(result, Err(AllocError::InvalidConfig(_))));
    let unlimited = Pool::new().growing_quota_blocking(0, u64::MAX, Duration::MAX).unwrap();
    let error = unlimited.scratch(1).unwrap_err().to_string();
    assert!(error.contains("must first grow"), "{error}");
    assert!(unlimited.try_grow(4096).is_ok() && unlimited.scratch(1).is_ok());
}

#[test]
fn shrinking_gives_waiters_what_is_not_in_use() {
    let pool = with_budget(4 * MIB);
    let quota = pool.try_quota(4 << 20).unwrap();
    let (_held, mut waiter) = (take(&quota, MIB), wait_for(&pool, 3 * MIB));
    warm(&quota, 64);
    assert_eq!((quota.shrink(1 << 20), quota.shrink(u64::MAX)), (1 << 20, 2 << 20));
    assert!(waiter.run().is_some() && quota.scratch(1).is_err());
    assert_eq!((quota.max_bytes(), pool.stats().held_back_bytes), (1 << 20, 0));
}

#[test]
fn growth_of_a_quota_lets_in_those_that_wait_inside_it() {
    let pool = with_budget(8 * MIB);
    let outer = growing(&pool, 4, 8);
    let (_held, mut inner) = (growing(&outer, 1, 3), wait_for(&outer, 4 * MIB));
    outer.try_grow(3 << 20).unwrap();
    assert!(inner.run().is_some());
}

#[test]
fn buffers_fill_their_quota_to_its_maximum_and_none_is_refused() {
    let pool = with_budget(8 * MIB);
    let quota = growing(&pool, 0, 6);
    let mut caches = [(); 3].map(|()| quota.growing_buffer::<u32>().unwrap());
    for step in 0..(2 * MIB / 64) as u32 {
        for cache in &mut caches {
            cache.extend_from_slice_blocking(&[step; 16]).unwrap();
        }
        let cost_bytes = 3 * pool.cost_of(u64::from(step + 1) * 64);
        assert!(quota.size_bytes() <= cost_bytes + cost_bytes / 16 + 8192);
    }
    assert_eq!((quota.size_bytes(), pool.stats().failures), (6 << 20, 0));
    assert!(caches[0].push_blocking(1).is_err());
    assert!(matches!(caches[0].reserve_blocking(2 * MIB), Err(AllocError::TooLarge { .. })));
    for cache in &caches {
        assert!(
            cache.len() == MIB / 2
                && (0..).zip(cache.chunks(16)).all(|(step, row)| row == [step; 16])
        );
    }
}

#[test]
fn a_buffer_keeps_its_elements_if_its_future_is_dropped() {
    let pool = with_budget(8 * MIB);
    let [first, second] = [(); 2].map(|()| growing(&pool, 1, 7));
    first.try_grow(1 << 20).unwrap();
    let mut cache = second.growing_buffer::<u8>().unwrap();
    assert_eq!(Task::new(cache.resize(MIB, 7)).run(), Some(Ok(())));
    drop(Task::pending(cache.push(8)));
    let mut push = Task::pending(cache.push(9));
    drop((first, second));
    assert_eq!(push.run(), Some(Ok(())));
    drop(push);
    let cache = cache.into_buffer();
    assert_eq!((&cache[MIB - 1..], pool.stats().set_aside_bytes), (&[7, 9][..], 0));
}

#[test]
fn threads_that_all_grow_to_their_maximums_all_finish() {
    without_hanging(|| {
        let pool = with_budget(3 * MIB);
        let tenants = [pool.child("a", 2 << 20), pool.child_with_minimum("b", 1 << 20, 3 << 20)];
        let tenants = tenants.map(Result::unwrap);
        let work = |tenant: &Pool| {
            for _ in 0..30 {
                let quota = tenant.growing_quota_blocking(0, 2 << 20, Duration::MAX).unwrap();
                // Two threads share the quota, and race for its last bytes.
                let fill = || {
                    let mut cache = quota.growing_buffer::<u8>().unwrap();
                    while cache.len() < MIB {
                        cache.extend_from_slice_blocking(&[1; 32 * KIB]).unwrap();
                    }
                    cache
                };
                thread::scope(|scope| drop((scope.spawn(fill), fill())));
            }
        };
        thread::scope(|scope| {
            for tenant in tenants.iter().cycle().take(6) {
                scope.spawn(move || work(tenant));
            }
        });
        drop(tenants);
        assert_all_back(&pool, 3 * MIB);
    });
}
