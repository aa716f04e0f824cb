//! Waiting for a quota, with futures that are polled by hand.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Wake},
    thread,
    time::{Duration, Instant},
};

use tensorpool::{Limit, Pool};
use testkit::{random::Random, task::Flag, threads::beside_sleepers};

use crate::{KIB, MIB, assert_all_back, limit_of, take, wait_for, warm, with_budget};

#[test]
fn a_large_quota_is_not_overtaken_by_later_small_ones() {
    let pool = with_budget(8 * MIB);
    let [first, second] = [(); 2].map(|()| pool.try_quota(3 << 20).unwrap());
    let (mut large, mut small) = (wait_for(&pool, 7 * MIB), wait_for(&pool, MIB));
    let error = pool.try_quota(4096).unwrap_err();
    assert!(error.can_retry() && error.to_string().ends_with("2 other quota(s) wait"), "{error}");
    drop(first);
    assert!(small.run().is_none() && large.run().is_none());
    drop(second);
    assert!(small.run().is_some() && large.run().is_some());
}

#[test]
fn a_tenant_at_its_cap_delays_only_its_own() {
    let pool = with_budget(8 * MIB);
    let [a, b] = ["a", "b"].map(|name| pool.child(name, 4 << 20).unwrap());
    let [held_a, held_b] = [&a, &b].map(|tenant| tenant.try_quota(3 << 20).unwrap());
    let (mut in_a, mut in_b) = (wait_for(&a, 2 * MIB), wait_for(&b, 2 * MIB));
    assert!(a.try_quota(4096).is_err() && pool.try_quota(1 << 20).is_ok());
    let waiting = || [&pool, &a, &b].map(|pool| pool.stats().waiting_quotas);
    assert_eq!(waiting(), [2, 1, 1]);
    drop(held_b);
    assert!(in_b.run().is_some() && in_a.run().is_none());
    assert_eq!(waiting(), [1, 1, 0]);
    drop(held_a);
    assert!(in_a.run().is_some());
}

#[test]
fn any_free_on_any_thread_ends_the_wait() {
    for (bytes, is_child, is_remote) in [64, 4 * KIB, MIB].into_iter().flat_map(|bytes| {
        [(false, false), (false, true), (true, false), (true, true)].map(|(a, b)| (bytes, a, b))
    }) {
        let root = with_budget(if is_child { 64 * MIB } else { 4 * MIB });
        let pool = if is_child { root.child("tenant", 4 << 20).unwrap() } else { root };
        warm(&pool, bytes);
        let (earlier, buffer) = (take(&pool, bytes), take(&pool, bytes));
        let mut waiter = wait_for(&pool, 4 * MIB);
        // The cache fills again, so that these frees could be hits.
        warm(&pool, bytes);
        drop(earlier);
        assert!(waiter.run().is_none());
        let buffer = std::sync::Mutex::new(Some(buffer));
        let free = || drop(buffer.lock().unwrap().take());
        (!is_remote).then(free);
        beside_sleepers(1, free, || assert!(waiter.run().is_some(), "{bytes} {is_child}"));
    }
}

#[test]
fn so_does_shrinking_and_the_last_buffer_of_a_quota() {
    let pool = with_budget(4 * MIB);
    let (mut plain, outlives) = (take(&pool, 2 * MIB), take(&pool.try_quota(2 << 20).unwrap(), 1));
    let mut waiter = wait_for(&pool, 3 * MIB);
    drop(outlives);
    assert!(waiter.run().is_none());
    plain.truncate(MIB);
    plain.shrink_to_fit();
    assert!(waiter.run().is_some());
}

#[test]
fn a_free_grants_a_waiter_although_the_one_before_it_is_never_polled() {
    let pool = with_budget(8 * MIB);
    let held = [(); 8].map(|()| take(&pool, MIB));
    let (_never_polled, mut second) = (wait_for(&pool, MIB), wait_for(&pool, MIB));
    drop(held);
    assert!(second.run().is_some());
}

#[test]
fn one_that_cannot_fit_beside_the_weights_lets_later_ones_go_ahead() {
    for case in ["the pool", "a tenant", "a dropped quota"] {
        let pool = with_budget(256 * MIB);
        let from =
            if case == "a tenant" { pool.child("a", 200 << 20).unwrap() } else { pool.clone() };
        let weights = match case {
            "a dropped quota" => take(&pool.try_quota(256 << 20).unwrap(), 181 * MIB),
            _ => take(&pool, 181 * MIB),
        };
        let mut large = wait_for(&from, 98 * MIB);
        let mut running: Vec<_> = (0..7).map(|_| from.try_quota(10 << 20).unwrap()).collect();
        for mut small in [(); 13].map(|()| wait_for(&from, 10 * MIB)) {
            running.pop();
            running.push(small.run().expect(case));
        }
        // It has kept its place.
        let mut later = wait_for(&from, 130 * MIB);
        drop(weights);
        let large = large.run().expect(case);
        drop((running, large));
        assert!(later.run().is_some(), "{case}");
    }
}

#[test]
fn one_that_is_passed_over_does_not_let_small_ones_starve_the_next() {
    let pool = with_budget(16 * MIB);
    let (_weights, running) = (take(&pool, 8 * MIB), pool.try_quota(4 << 20).unwrap());
    let (_never, mut medium) = (wait_for(&pool, 12 * MIB), wait_for(&pool, 6 * MIB));
    assert!(pool.try_quota(1 << 20).is_err());
    drop(running);
    assert!(medium.run().is_some());
}

#[test]
fn tenants_take_turns_at_the_budget() {
    let pool = with_budget(MIB);
    let [a, b] = ["a", "b"].map(|name| pool.child(name, u64::MAX).unwrap());
    let held = pool.try_quota(1 << 20).unwrap();
    let mut backlogs = [&pool, &a].map(|from| [(); 100].map(|()| wait_for(from, MIB)));
    let mut late = wait_for(&b, MIB);
    drop(held);
    for backlog in &mut backlogs {
        assert!(late.run().is_none() && backlog[0].run().is_some());
    }
    assert!(late.run().is_some() && backlogs[0][1].run().is_some());
}

#[test]
fn a_try_that_fails_makes_no_other_fail() {
    let pool = with_budget(64 * MIB);
    let [a, b] = ["a", "b"].map(|name| pool.child(name, 64 << 20).unwrap());
    let (_live, is_done) = (pool.try_quota(16 << 20).unwrap(), AtomicBool::new(false));
    let refusals = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                assert!(a.try_quota(60 << 20).is_err());
            }
        });
        let refusals = (0..20_000).filter(|_| b.try_quota(1 << 20).is_err()).count();
        is_done.store(true, Relaxed);
        refusals
    });
    assert_eq!(refusals, 0);
}

#[test]
fn an_operator_sees_what_is_granted_and_used_and_who_waits() {
    let pool = with_budget(8 * MIB);
    let tenant = pool.child_with_minimum("a", 1 << 20, 8 << 20).unwrap();
    let quota = tenant.growing_quota_blocking(2 << 20, 7 << 20, Duration::ZERO).unwrap();
    let (_used, waiter, pause) =
        (take(&quota, MIB), wait_for(&tenant, 4 * MIB), Duration::from_millis(5));
    thread::sleep(pause);
    let snapshot = pool.snapshot();
    let (child, job) = (&snapshot.children[0], &snapshot.quotas[0]);
    assert_eq!((job.tenant.as_str(), job.size_bytes, job.max_bytes), ("a", 2 << 20, 7 << 20));
    assert_eq!((job.stats.reserved_bytes, job.stats.waiting_quotas), (1 << 20, 0));
    assert_eq!((child.min_bytes, child.stats.held_back_bytes), (1 << 20, 5 << 20));
    for stats in [child.stats, pool.stats()] {
        assert_eq!((stats.set_aside_bytes, stats.waiting_quotas, stats.waits), (2 << 20, 1, 0));
        assert!(stats.longest_wait >= pause);
    }
    assert!(snapshot.to_string().contains("2.0 MiB    7.0 MiB    1.0 MiB"), "{snapshot}");
    drop(waiter);
    let stats = tenant.stats();
    assert_eq!((stats.waiting_quotas, stats.longest_wait, stats.waits), (0, Duration::ZERO, 1));
    assert!(stats.total_wait >= pause && stats.to_string().contains("1 ended"), "{stats}");
}

#[test]
fn cancelling_passes_on_the_turn_or_the_bytes() {
    let pool = with_budget(4 * MIB);
    let held = pool.try_quota(2 << 20).unwrap();
    let (first, mut second) = (wait_for(&pool, 3 * MIB), wait_for(&pool, MIB));
    drop(first);
    assert!(second.run().is_some());

    let (granted, mut next) = (wait_for(&pool, 4 * MIB), wait_for(&pool, MIB));
    drop(held);
    assert!(next.run().is_none());
    drop(granted);
    assert!(next.run().is_some());
    drop((second, next));
    assert_all_back(&pool, 4 * MIB);
}

#[test]
fn one_that_could_never_fit_fails_at_once() {
    let pool = with_budget(4 * MIB);
    let [small, vast] = [1, 100].map(|mib| pool.child("tenant", mib << 20).unwrap());
    assert!(!pollster::block_on(small.quota(2 << 20)).unwrap_err().can_retry());
    assert_eq!(limit_of(vast.quota_blocking(5 << 20, Duration::MAX)), Limit::Budget);
}

#[test]
fn a_blocking_wait_times_out_and_leaves_the_queue() {
    let pool = with_budget(4 * MIB);
    let (held, start, timeout) = (take(&pool, MIB), Instant::now(), Duration::from_millis(30));
    assert!(pool.quota_blocking(4 << 20, timeout).unwrap_err().can_retry());
    assert!(start.elapsed() >= timeout && pool.try_quota(3 << 20).is_ok());
    thread::scope(|scope| {
        scope.spawn(move || (thread::sleep(timeout), drop(held)));
        assert!(pool.quota_blocking(4 << 20, Duration::MAX).is_ok());
    });
}

#[test]
fn a_waker_may_use_the_pool() {
    struct Reenter(Pool, AtomicBool);
    impl Wake for Reenter {
        fn wake(self: Arc<Self>) {
            if !self.1.swap(true, Relaxed) {
                drop((self.0.scratch(10), self.0.try_quota(0), self.0.snapshot()));
            }
        }
    }
    let pool = with_budget(4 * MIB);
    let held = (take(&pool, MIB), pool.try_quota(1 << 20));
    let (mut waiting, waker) =
        (Box::pin(pool.quota(4 << 20)), Arc::new(Reenter(pool, false.into())));
    let mut poll = || waiting.as_mut().poll(&mut Context::from_waker(&Arc::clone(&waker).into()));
    assert!(poll().is_pending());
    drop(held);
    assert!(waker.1.load(Relaxed) && poll().is_ready());
}

#[test]
fn no_wake_up_is_lost_among_many_threads() {
    let pool = with_budget(4 * MIB);
    let tenants = ["a", "b"].map(|name| pool.child(name, 3 << 20).unwrap());
    let work = |seed: u64| {
        let mut random = Random(seed);
        for _ in 0..2000 {
            let from = [&pool, &tenants[0], &tenants[1]][random.below(3)];
            let bytes = random.log_uniform(64, 3 * MIB);
            let patience = Duration::from_secs(60);
            match random.below(4) {
                0 => drop(take(
                    &from.quota_blocking(pool.cost_of(bytes as u64), patience).unwrap(),
                    bytes,
                )),
                1 => drop(from.quota_blocking(bytes as u64, Duration::from_micros(10))),
                _ => drop((from.scratch_of::<u8>(bytes), thread::yield_now())),
            }
        }
    };
    thread::scope(|scope| (0..8).for_each(|seed| _ = scope.spawn(move || work(seed))));
    drop(tenants);
    assert_all_back(&pool, 4 * MIB);
}

#[test]
fn a_waker_that_panics_loses_no_bytes_and_strands_no_other_waiter() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("a faulty waker");
        }
    }
    let pool = with_budget(8 * MIB);
    let holder = pool.try_quota(8 << 20).unwrap();
    let (buffer, mut first) = (take(&holder, MIB), Box::pin(pool.quota(1 << 20)));
    let waker = Arc::new(Panics).into();
    assert!(first.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    let mut second = wait_for(&pool, MIB);
    drop((buffer, holder));
    assert!(second.run().is_some());
    drop((first, second));
    assert_all_back(&pool, 8 * MIB);
}

#[test]
fn a_waker_may_use_the_queue_while_frees_race_the_waiter() {
    struct Asks(Pool, Flag);
    impl Wake for Asks {
        fn wake(self: Arc<Self>) {
            _ = self.0.try_quota(4096);
            self.1.0.store(true, Relaxed);
        }
    }
    let tenant = Pool::new().child("tenant", 1 << 20).unwrap();
    let asks = Arc::new(Asks(tenant.clone(), Flag::default()));
    let (waker, is_done) = (Arc::clone(&asks).into(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                _ = tenant.scratch(100_000);
            }
        });
        for _ in 0..20_000 {
            let mut waiting = Box::pin(tenant.quota(1 << 20));
            while waiting.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {}
        }
        is_done.store(true, Relaxed);
    });
    assert_eq!(tenant.stats().set_aside_bytes, 0);
}

#[test]
fn a_waker_whose_destructor_panics_strands_no_other_waiter() {
    struct Panics(AtomicBool);
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }
    impl Drop for Panics {
        fn drop(&mut self) {
            panic!("a faulty waker");
        }
    }
    let pool = with_budget(8 * MIB);
    let (holder, mut first) = (pool.try_quota(4 << 20).unwrap(), Box::pin(pool.quota(8 << 20)));
    let waker = Arc::new(Panics(false.into())).into();
    assert!(first.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);
    let mut second = wait_for(&pool, MIB);
    drop(first);
    assert!(second.run().is_some());
    drop((holder, second));
    assert_all_back(&pool, 8 * MIB);
}
