//! Programs in which the pool's bookkeeping is large beside its pages.

use std::{
    iter,
    sync::{
        Barrier,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use tensorpool::{AllocError, Buffer, Pool, Quota};
use testkit::{process::isolated, random::Random, task::Task};

use crate::{KIB, MIB, Watch, largest_quota, resident_vector, with_budget, written};

/// Only a waiter that is never woken waits for this long.
const PATIENCE: Duration = Duration::from_secs(120);

#[test]
fn tiny_buffers_and_then_large_ones_stay_within_the_budget() {
    isolated(|| {
        let (mut held, watch) = (resident_vector(MIB), Watch::start());
        let pool = with_budget(64 * MIB);
        let child = pool.child("child", 64 << 20).unwrap();
        for (pool, bytes, least_bytes) in
            [(&pool, 64, 55 * MIB), (&child, 128, 58 * MIB), (&pool, MIB, 63 * MIB)]
        {
            held.extend(iter::from_fn(|| written(pool, bytes)));
            assert!(held.len() * bytes >= least_bytes, "{} of {bytes}", held.len());
            held.clear();
        }
        watch.assert_peak_within(64 * MIB);
        assert!(pool.try_quota(64 << 20).is_ok());
    });
}

#[test]
fn a_refusal_names_the_bookkeeping_and_the_statistics_count_it() {
    isolated(|| {
        let (mut held, watch) = (resident_vector(MIB), Watch::start());
        let pool = with_budget(64 * MIB);
        held.extend(iter::from_fn(|| written(&pool, 64)));
        let error = pool.scratch(1 << 18).unwrap_err();
        let AllocError::BudgetExhausted { ref shortage, .. } = error else { panic!("{error}") };
        assert!(
            shortage.metadata_bytes > 4 << 20 && error.to_string().contains("bookkeeping"),
            "{error}"
        );
        watch.assert_agrees_with(&pool);
        assert!(
            watch.grown_bytes() + (2 << 20)
                > pool.stats().reserved_bytes + pool.stats().metadata_bytes
        );
        held.clear();
        pool.trim();
        assert!(watch.grown_bytes() < 2 << 20, "{}", watch.grown_bytes());
    });
}

#[test]
fn a_quota_of_the_whole_budget_holds_a_buffer_in_every_page() {
    isolated(|| {
        let (mut held, watch) = (resident_vector(128 * KIB), Watch::start());
        let pool = with_budget(512 * MIB);
        let quota = pool.try_quota(512 << 20).unwrap();
        held.extend(iter::from_fn(|| written(&quota, 4 * KIB)));
        assert_eq!(held.len() as u64, (512 << 20) / pool.cost_of(4096));
        held.clear();
        pool.trim();
        watch.assert_peak_within(512 * MIB);
        assert!(watch.grown_bytes() < 2 << 20, "{}", watch.grown_bytes());
        assert!(pool.stats().metadata_bytes < 1 << 20, "{}", pool.stats());
    });
}

#[test]
fn a_flood_of_tiny_buffers_costs_no_quota_its_promise() {
    let pool = with_budget(64 * MIB);
    let [flooded, other] = [(); 2].map(|()| pool.try_quota(32 << 20).unwrap());
    let flood: Vec<_> = iter::from_fn(|| written(&flooded, 64)).collect();
    let pages: Vec<_> = iter::from_fn(|| written(&other, 4 * KIB)).collect();
    assert!(flood.len() > 100_000, "{}", flood.len());
    assert_eq!(pages.len() as u64, (32 << 20) / pool.cost_of(4096));
}

#[test]
fn children_without_number_stay_within_the_budget_and_leave_nothing() {
    isolated(|| {
        let (mut held, watch) = (resident_vector(100_000), Watch::start());
        let pool = with_budget(64 * MIB);
        let tenant = || {
            let child = pool.child("tenant", 64 << 10).ok()?;
            Some((written(&child, 64)?, child))
        };
        held.extend(iter::from_fn(tenant));
        assert!(held.len() > 8000, "{}", held.len());
        watch.assert_peak_within(64 * MIB);
        watch.assert_agrees_with(&pool);
        held.clear();
        pool.trim();
        assert!(pool.stats().metadata_bytes < 1 << 20, "{}", pool.stats());
        assert!(watch.grown_bytes() < 2 << 20, "{}", watch.grown_bytes());
    });
}

fn use_a_block_and_a_run(pool: &Pool) {
    drop([64, 100 * KIB].map(|bytes| pool.scratch_of::<u8>(bytes)));
}

/// Has `count` threads do a `job`, and returns what `meanwhile` finds while all are still alive.
fn with_threads<T>(count: usize, job: impl Fn() + Sync, meanwhile: impl FnOnce() -> T) -> T {
    let barrier = Barrier::new(count + 1);
    let work = || {
        job();
        barrier.wait();
        barrier.wait();
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(work)).collect();
        barrier.wait();
        let found = meanwhile();
        barrier.wait();
        // Unlike the scope's end, a join waits for a thread's destructors.
        for thread in threads {
            thread.join().unwrap();
        }
        found
    })
}

#[test]
fn a_thousand_threads_do_not_take_up_a_small_budget() {
    let pool = with_budget(4 * MIB);
    let request = || (written(&pool, 4 * MIB - 512 * KIB).is_some(), pool.stats());
    let (is_served, stats) = with_threads(1000, || use_a_block_and_a_run(&pool), request);
    assert!(is_served && stats.metadata_bytes < 3 << 20, "{stats}");
}

#[test]
fn threads_that_have_exited_leave_their_counts_and_no_bookkeeping() {
    let pool = Pool::new();
    let while_alive = with_threads(1000, || use_a_block_and_a_run(&pool), || pool.stats());
    assert!(while_alive.metadata_bytes > 4 << 20, "{while_alive}");
    let stats = pool.stats();
    assert_eq!((stats.allocations, stats.returns, stats.live_bytes), (2000, 2000, 0));
    pool.trim();
    assert!(pool.stats().metadata_bytes < 1 << 20, "{}", pool.stats());
}

#[test]
fn thousands_of_small_quotas_keep_their_promise_and_the_bound() {
    isolated(|| {
        let (mut quotas, mut held) = (resident_vector(5000), resident_vector(5000));
        let (watch, pool) = (Watch::start(), with_budget(64 * MIB));
        quotas.extend(iter::from_fn(|| pool.try_quota(16 << 10).ok()));
        assert!(quotas.len() > 3500, "{}", quotas.len());
        held.extend(
            quotas.iter().map(|quota| [64, 12 * KIB].map(|bytes| written(quota, bytes).unwrap())),
        );
        watch.assert_peak_within(64 * MIB);
    });
}

#[test]
fn thousands_of_tiny_quotas_that_are_granted_at_once_stay_within_the_budget() {
    isolated(|| {
        let pool = with_budget(64 * MIB);
        let holder = pool.try_quota(64 << 20).unwrap();
        let mut waiters: Vec<_> = (0..16_384).map(|_| Task::pending(pool.quota(4096))).collect();
        let (mut held, watch) = (resident_vector(waiters.len()), Watch::start());
        drop(holder);
        let use_quota = |quota: Quota| (written(&quota, 64).unwrap(), quota);
        held.extend(waiters.iter_mut().map_while(|it| it.run()).flatten().map(use_quota));
        assert!(held.len() > 10_000, "{}", held.len());
        watch.assert_peak_within(64 * MIB);
        // The others have only had to wait.
        let granted = held.len();
        held.clear();
        assert!(waiters[granted..].iter_mut().all(|waiter| waiter.run().unwrap().is_ok()));
    });
}

/// Waits for all of a budget of 16 MiB, and does `meanwhile` once the wait has begun.
fn wait_for_the_budget(pool: &Pool, meanwhile: impl FnOnce()) {
    thread::scope(|scope| {
        let waiter = scope.spawn(|| {
            let start = Instant::now();
            // At its timeout a waiter looks once more, which would hide a lost wake-up.
            pool.quota_blocking(16 << 20, PATIENCE).is_ok() && start.elapsed() < PATIENCE
        });
        while pool.stats().waiting_quotas == 0 {
            thread::yield_now();
        }
        meanwhile();
        assert!(waiter.join().unwrap());
    });
}

#[test]
fn a_waiter_is_woken_by_the_end_of_children_that_held_only_bookkeeping() {
    for (staying, session_bytes) in [(0, 0), (500, 0), (600, 1 << 20), (700, 1 << 20)] {
        let pool = with_budget(16 * MIB);
        let _session = pool.try_quota(session_bytes).unwrap();
        let child = |_| pool.child("child", 1 << 20).unwrap();
        let _staying: Vec<_> = (0..staying).map(child).collect();
        let children: Vec<_> = (0..2000).map(child).collect();
        for child in &children {
            drop(written(child, 64));
        }
        let mut waiter = Task::pending(pool.quota((16 << 20) - session_bytes));
        drop(children);
        assert!(waiter.run().is_some_and(|quota| quota.is_ok()), "{}", pool.stats());
    }
}

#[test]
fn a_waiter_is_woken_by_the_last_job_to_end_among_many_idle_accounts() {
    // Under a smaller budget, the job's records would fit in the allowance and cost the waiter nothing.
    let pool = with_budget(256 * MIB);
    let _tenants: Vec<_> = (0..500).map(|_| pool.child("tenant", 1 << 20).unwrap()).collect();
    let _session = pool.try_quota(1 << 20).unwrap();
    let job = pool.try_quota(240 << 20).unwrap();
    let held: Vec<_> = iter::from_fn(|| written(&job, 4 * KIB)).collect();
    let mut waiter = Task::pending(pool.quota(255 << 20));
    drop((held, job));
    assert!(waiter.run().is_some_and(|quota| quota.is_ok()), "{}", pool.stats());
}

#[test]
fn a_waiter_is_woken_when_a_quota_that_stays_open_frees_its_buffers() {
    for (session_bytes, buffer_bytes) in [(32 * MIB, 64), (128 * MIB, 4 * KIB)] {
        let pool = with_budget(2 * session_bytes);
        let session = pool.try_quota(session_bytes as u64).unwrap();
        let mut held: Vec<_> = iter::from_fn(|| written(&session, buffer_bytes)).collect();
        let mut waiter = Task::pending(pool.quota(session_bytes as u64));
        // This gives the thread its cache back, after the waiter's recall.
        held.pop();
        held.extend(written(&session, buffer_bytes));
        let mut random = Random(1);
        while !held.is_empty() {
            held.swap_remove(random.below(held.len()));
        }
        assert!(waiter.run().is_some_and(|quota| quota.is_ok()), "{}", pool.stats());
    }
}

#[test]
fn a_waiter_is_woken_by_the_end_of_a_small_job_beside_many_lasting_buffers() {
    for job_starts_first in [true, false] {
        let pool = with_budget(512 * MIB);
        let lasting = pool.try_quota(400 << 20).unwrap();
        let _lasting_buffers: Vec<_> = iter::from_fn(|| lasting.scratch(KIB).ok()).collect();
        let room_bytes = largest_quota(&pool);

        // A later round takes exactly as many records as the one before.
        for _ in 0..3 {
            let job = pool.try_quota(32 << 20).unwrap();
            let fill = || Vec::from_iter(iter::from_fn(|| job.scratch(KIB).ok()));
            let early = job_starts_first.then(fill);
            let mut waiter = Task::pending(pool.quota(room_bytes - (256 << 10)));
            drop(early.unwrap_or_else(fill));
            drop(job);
            assert!(waiter.run().is_some_and(|quota| quota.is_ok()), "{}", pool.stats());
        }
    }
}

/// A pool in which each of a few survivors keeps a chunk of run records in use, and so charged.
struct AfterABurst {
    pool: Pool,
    session: Quota,
    survivors: Vec<Buffer>,
    _lasting: Vec<Buffer>,
}

impl AfterABurst {
    fn new() -> Self {
        let pool = with_budget(512 * MIB);
        let [lasting, session] = [128, 256].map(|mib| pool.try_quota(mib << 20).unwrap());
        let _lasting = Vec::from_iter(iter::from_fn(|| lasting.scratch(KIB).ok()));
        let burst = Vec::from_iter(iter::from_fn(|| session.scratch(2 * KIB).ok()));
        let survivors = Vec::from_iter(burst.into_iter().step_by(1000));
        Self { pool, session, survivors, _lasting }
    }

    /// Has a waiter ask for `bytes` more than there is room for, which `change` must let it have.
    fn assert_frees(&mut self, bytes: u64, change: impl FnOnce(&mut Self)) {
        let mut waiter = Task::pending(self.pool.quota(largest_quota(&self.pool) + bytes));
        change(self);
        assert!(waiter.run().is_some_and(|quota| quota.is_ok()), "{}", self.pool.stats());
    }

    fn replacements(&self) -> Vec<Buffer> {
        self.survivors.iter().map(|_| self.session.scratch(2 * KIB).unwrap()).collect()
    }
}

#[test]
fn a_waiter_is_woken_when_the_survivors_of_a_burst_are_replaced() {
    AfterABurst::new().assert_frees(1 << 20, |it| it.survivors = it.replacements());
}

#[test]
fn a_waiter_is_woken_when_another_thread_frees_or_shrinks_the_survivors() {
    let shrink_all = |survivors: &mut Vec<Buffer>| {
        for buffer in survivors {
            buffer.truncate(KIB);
            buffer.shrink_to_fit();
        }
    };
    for change in [Vec::clear, shrink_all] {
        AfterABurst::new().assert_frees(1 << 20, |it| {
            thread::scope(|scope| _ = scope.spawn(|| change(&mut it.survivors)));
        });
    }
}

/// A cache keeps the run that was freed last apart from the others, on a quicker path.
#[test]
fn a_waiter_is_woken_by_a_single_free_after_an_allocation() {
    let AfterABurst { pool, session, survivors, _lasting } = AfterABurst::new();
    let (mut waiter, mut held) =
        (Task::pending(pool.quota(largest_quota(&pool) + (1 << 20))), vec![]);
    for survivor in survivors {
        held.push(session.scratch(KIB).unwrap());
        drop(survivor);
        if waiter.run().is_some() {
            return;
        }
        pool.trim();
        assert!(waiter.run().is_none(), "only the trim has let it in");
    }
    panic!("{}", pool.stats());
}

#[test]
fn idle_threads_give_up_their_few_records_for_the_whole_budget() {
    let pool = with_budget(256 * MIB);
    let job = || {
        let quota = pool.try_quota(256 << 10).unwrap();
        drop([(); 60].map(|()| quota.scratch(KIB).unwrap()));
    };
    drop(with_threads(400, job, || pool.try_quota(256 << 20)).unwrap());
}

#[test]
fn a_waiter_is_woken_although_a_snapshot_was_reading_the_bookkeeping() {
    let pool = with_budget(16 * MIB);
    let held: Vec<_> = iter::from_fn(|| written(&pool, 64)).collect();
    wait_for_the_budget(&pool, || {
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    pool.snapshot();
                }
            });
            drop(held);
            is_done.store(true, Relaxed);
        });
    });
}

#[test]
fn the_whole_budget_comes_back_after_very_many_children() {
    let pool = with_budget(128 * MIB);
    let children: Vec<_> = iter::from_fn(|| pool.child("", 0).ok()).collect();
    assert!(children.len() > 250_000, "{}", children.len());
    drop(children);
    assert!(pool.try_quota(128 << 20).is_ok());
}
