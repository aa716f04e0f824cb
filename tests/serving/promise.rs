//! What fits a quota is never refused, and what does not is.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
    time::Duration,
};

use tensorpool::{AllocError, Buffer, Limit, Pool};
use testkit::{
    random::Random,
    storage::{Mock, Shape},
    threads::beside_sleepers,
};

use crate::{KIB, MIB, assert_all_back, limit_of, take, warm, with_budget};

#[test]
fn exactly_the_costs_fit_beside_a_full_pool() {
    for bytes in [1, 100, 5000, 33 * KIB, 64 * KIB, 64 * KIB + 1, 999_999] {
        let pool = with_budget(16 * MIB);
        let quota = pool.try_quota(10 * pool.cost_of(bytes as u64)).unwrap();
        warm(&quota, bytes);
        let rest: Vec<_> = std::iter::from_fn(|| pool.scratch(1024).ok()).collect();
        assert_eq!(rest.len() as u64 * 4096, (16 << 20) - pool.stats().set_aside_bytes);
        let mut held: Vec<_> = (0..10).map(|_| take(&quota, bytes)).collect();
        // Small buffers share pages, so more of those fit.
        let small_ones = std::iter::from_fn(|| quota.scratch_of::<u8>(bytes).ok());
        held.extend(small_ones);
        assert_eq!(held.len(), 10 * (pool.cost_of(1) as usize / bytes.next_multiple_of(64)).max(1));
        assert_eq!(limit_of(quota.scratch(1)), Limit::Quota);
        // What the quota frees stays its own.
        drop(held);
        assert_eq!(limit_of(pool.scratch(1024)), Limit::Budget);
        drop((quota, rest));
        assert_all_back(&pool, 16 * MIB);
    }
}

#[test]
fn scattered_small_survivors_leave_room_for_the_rest() {
    let pool = with_budget(4 * MIB);
    let (quota, mut kept) = (pool.try_quota(4 << 20).unwrap(), Vec::new());
    for _ in 0..256 {
        kept.extend((0..64).map(|_| take(&quota, 64)).collect::<Vec<_>>().pop());
    }
    drop(take(&quota, 3 * MIB));
    assert_eq!(pool.stats().failures, 0);
}

#[test]
fn a_dropped_quota_keeps_only_what_its_buffers_cost() {
    for bytes in [0, 10, 100_000] {
        let pool = with_budget(4 * MIB);
        let quota = pool.try_quota(3 << 20).unwrap();
        let (handle, buffer) = (Pool::clone(&quota), take(&quota, bytes));
        beside_sleepers(2, || warm(&handle, 10), || ());
        drop(quota);
        assert_eq!(limit_of(pool.try_quota(2 << 20)), Limit::Budget);
        drop(handle);
        let rest_bytes = (4 << 20) - pool.cost_of(bytes as u64);
        assert!(pool.try_quota(rest_bytes + 1).is_err() && pool.try_quota(rest_bytes).is_ok());
        thread::spawn(|| drop(buffer)).join().unwrap();
        assert_all_back(&pool, 4 * MIB);
    }
}

#[test]
fn a_buffer_that_outlives_its_quota_grows_at_the_parents_cost() {
    let pool = with_budget(8 * MIB);
    let tenant = pool.child("tenant", 4 << 20).unwrap();
    let mut survivor = take(&tenant.try_quota(4 << 20).unwrap(), MIB);
    let other = tenant.try_quota(2 << 20).unwrap();
    survivor.resize(2 * MIB, 1).unwrap();
    assert_eq!(limit_of(survivor.try_reserve(1)), Limit::Child("tenant".into()));
    drop((tenant, other, survivor));
    assert_all_back(&pool, 8 * MIB);
}

#[test]
fn a_quota_lasts_while_anything_made_from_it_has_a_handle() {
    let pool = with_budget(4 * MIB);
    let stage = pool.try_quota(4 << 20).unwrap().child("stage", u64::MAX).unwrap();
    assert!(pool.scratch(1).is_err() && stage.scratch(1 << 20).is_ok());
    drop(stage);
    assert_all_back(&pool, 4 * MIB);
}

#[test]
fn quotas_nest_only_so_deep() {
    let pool = with_budget(4 * MIB);
    let mut quota = pool.try_quota(1 << 20).unwrap();
    for _ in 1..256 {
        quota = quota.try_quota(1 << 20).unwrap();
    }
    assert!(matches!(quota.try_quota(1), Err(AllocError::InvalidConfig(_))));
    let mut survivor = take(&quota, 100_000);
    drop(quota);
    survivor.resize(MIB, 1).unwrap();
    drop(survivor);
    assert_all_back(&pool, 4 * MIB);
}

#[test]
fn quotas_and_children_nest_in_any_order() {
    let pool = with_budget(8 * MIB);
    let tenant = pool.child("tenant", 6 << 20).unwrap();
    let job = tenant.try_quota(4 << 20).unwrap();
    let stage = job.child("stage", 3 << 20).unwrap();
    let step = stage.try_quota(2 << 20).unwrap();
    let held = [take(&step, 2 * MIB), take(&stage, MIB), take(&job, MIB), take(&tenant, 2 * MIB)];
    let limits = [&*step, &stage, &job, &tenant].map(|pool| limit_of(pool.scratch(1)));
    let child = |name: &str| Limit::Child(name.into());
    assert_eq!(limits, [Limit::Quota, child("stage"), Limit::Quota, child("tenant")]);
    assert_eq!((tenant.stats().live_bytes, pool.stats().set_aside_bytes), (6 << 20, 4 << 20));
    drop((tenant, job, stage, step, held));
    assert_all_back(&pool, 8 * MIB);
}

#[test]
fn with_no_budget_any_quota_is_granted_and_still_limits() {
    let pool = Pool::new();
    let _vast = [(); 2].map(|()| pool.try_quota(u64::MAX).unwrap());
    assert_eq!(limit_of(pool.try_quota(4096).unwrap().scratch(2000)), Limit::Quota);
    assert_eq!([0, 1, u64::MAX].map(|bytes| pool.cost_of(bytes)), [0, pool.cost_of(64), u64::MAX]);
}

#[test]
fn the_promise_holds_whatever_other_threads_do() {
    const BUDGET: usize = 8 * MIB;
    let (pool, is_done) = (with_budget(BUDGET), AtomicBool::new(false));
    let greedy = |seed: u64| {
        let (mut random, mut held) = (Random(seed), Vec::new());
        while !is_done.load(Relaxed) {
            match pool.scratch_of::<u8>(random.log_uniform(64, MIB)) {
                Ok(buffer) if held.len() < 8 => held.push(buffer),
                _ if random.below(50) == 0 => _ = pool.trim(),
                _ => held.truncate(held.len() / 4),
            }
            thread::yield_now();
        }
    };
    let share = |quota: &Pool, seed: u64| {
        let (mut random, mut held, mut left) = (Random(seed), Vec::new(), 1 << 20);
        for _ in 0..100 {
            let bytes = random.log_uniform(1, MIB);
            while left < pool.cost_of(bytes as u64) {
                let buffer: tensorpool::Buffer<u8> = held.swap_remove(random.below(held.len()));
                left += pool.cost_of(buffer.len() as u64);
            }
            left -= pool.cost_of(bytes as u64);
            held.push(take(quota, bytes));
        }
    };
    let job = |seed: u64| {
        for round in 0..30 {
            let quota = pool.quota_blocking(2 << 20, Duration::from_secs(100)).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| share(&quota, 1000 * seed + round));
                share(&quota, 2000 * seed + round);
            });
        }
    };
    thread::scope(|scope| {
        (0..2).for_each(|seed| _ = scope.spawn(move || greedy(seed)));
        let jobs: Vec<_> = (1..=5).map(|seed| scope.spawn(move || job(seed))).collect();
        let outcomes: Vec<_> = jobs.into_iter().map(|job| job.join().is_ok()).collect();
        is_done.store(true, Relaxed);
        assert_eq!(outcomes, [true; 5]);
    });
    assert!(pool.stats().peak_reserved_bytes <= BUDGET as u64);
    assert_all_back(&pool, BUDGET);
}

#[test]
fn a_storage_that_keeps_its_pages_ends_the_wait_with_an_error() {
    let storage = Mock::<false>::new(Shape::LAZY);
    let pool = Pool::builder().max_bytes(4 << 20).build_offsets(storage.clone()).unwrap();
    let kept: Vec<_> = [(); 4].map(|()| pool.allocate(1 << 20)).into_iter().step_by(2).collect();
    storage.ledger().refuses_decommit = true;
    let quota = pool.try_quota(2 << 20).unwrap();
    assert_eq!(limit_of(quota.allocate_dedicated(2 << 20)), Limit::Budget);
    storage.ledger().refuses_decommit = false;
    assert!(quota.allocate_dedicated(2 << 20).is_ok() && kept.len() == 2);
}

#[test]
fn a_small_buffer_grows_to_all_of_a_quota_that_is_all_of_the_budget() {
    for (pages, neighbours) in [(1, 0), (1, 5), (2, 3), (256, 7)] {
        let bytes = pages * Pool::new().cost_of(1) as usize;
        let pool = with_budget(bytes);
        let quota = pool.try_quota(bytes as u64).unwrap();
        // The neighbours leave it in the middle of its slab.
        let earlier: Vec<_> = (0..neighbours).map(|_| take(&quota, 64)).collect();
        let mut buffer = quota.copied(&[1_u8, 2, 3]).unwrap();
        drop(earlier);
        let address = buffer.as_ptr();
        assert!(buffer.try_reserve(bytes).is_err() && buffer.as_ptr() == address);
        buffer.resize(bytes, 4).unwrap();
        assert!(buffer.starts_with(&[1, 2, 3, 4]));
        drop((buffer, quota));
        assert_all_back(&pool, bytes);
    }
}

#[test]
fn a_buffer_that_is_moving_costs_no_other_its_promise() {
    let pool = Pool::new();
    let quota = pool.try_quota(2 * pool.cost_of(2000)).unwrap();
    let grow_and_free = |first_bytes: usize| {
        for _ in 0..20_000 {
            let mut buffer = take(&quota, first_bytes);
            buffer.resize(4 * first_bytes, 1).unwrap();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| grow_and_free(64));
        grow_and_free(500);
    });
}

#[test]
fn neighbours_in_one_slab_grow_at_once_to_their_costs() {
    let pool = Pool::new();
    let (rounds, arrived) = (20_000, AtomicU32::new(0));
    let quotas: Vec<_> =
        (0..rounds).map(|_| pool.try_quota(2 * pool.cost_of(8192)).unwrap()).collect();
    let sides = [(); 2].map(|()| quotas.iter().map(|quota| take(quota, 64)).collect::<Vec<_>>());
    let grow_each = |buffers: Vec<Buffer<u8>>| {
        let mut refusals = 0;
        for (round, mut buffer) in (1..).zip(buffers) {
            arrived.fetch_add(1, Relaxed);
            while arrived.load(Relaxed) < 2 * round {
                thread::yield_now();
            }
            refusals += u32::from(buffer.try_reserve(8192 - 64).is_err());
        }
        refusals
    };
    let refusals = thread::scope(|scope| {
        sides.map(|side| scope.spawn(|| grow_each(side))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(refusals, [0, 0]);
}

#[test]
fn a_snapshot_does_not_keep_an_inner_quotas_bytes_from_the_outer() {
    let pool = with_budget(MIB);
    let (outer, is_done) = (pool.try_quota(1 << 20).unwrap(), AtomicBool::new(false));
    let refusals = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                pool.snapshot();
            }
        });
        let is_refused = |_: &u32| {
            drop(outer.quota_blocking(1 << 20, Duration::MAX));
            outer.scratch_of::<u8>(64 << 10).is_err()
        };
        let refusals = (0..50_000).filter(is_refused).count();
        is_done.store(true, Relaxed);
        refusals
    });
    assert_eq!(refusals, 0);
}
