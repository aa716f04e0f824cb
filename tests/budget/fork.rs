//! The child of a `fork` can use its pools, whatever the parent's other threads were doing.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout},
    mem,
    pin::pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Waker},
    thread,
    time::{Duration, Instant},
};

use tensorpool::{HugePages, Pool, PoolAlloc};
use testkit::{
    process::{in_a_child, isolated},
    random::Random,
};

use crate::{KIB, MIB, largest_quota, with_budget, written};

static ALLOC: PoolAlloc = PoolAlloc::new();

const BUDGET_BYTES: u64 = 64 << 20;
/// Only one thread at a time can have this much. The threads that a fork stops keep what they have, and must leave
/// the child the room that it waits for.
const OVER_HALF_BYTES: u64 = BUDGET_BYTES / 2 + 1;
/// Less than a child gets in all, so that a wait which fails can say what was in its way.
const PATIENCE: Duration = Duration::from_secs(20);

fn use_everything(pool: &Pool, tenant: &Pool, random: &mut Random) {
    let start = Instant::now();
    let quota = tenant.quota_blocking(2 << 20, PATIENCE).unwrap();
    // At its timeout a waiter looks once more, which would hide a lost wake-up.
    assert!(start.elapsed() < PATIENCE, "{}", pool.stats());
    for pool in [pool, tenant, &quota] {
        if let Ok(mut buffer) = pool.scratch_of::<u8>(random.log_uniform(32, 256 * KIB)) {
            _ = buffer.try_reserve(random.log_uniform(32, 512 * KIB));
        }
    }
    // These meet a limit, and so recall what other threads keep.
    _ = (
        quota.scratch_of::<u8>(2 * MIB),
        pool.try_quota(OVER_HALF_BYTES),
        pool.scratch_of::<u8>(3 * MIB),
    );
    let layout = Layout::from_size_align(random.log_uniform(64 * KIB, MIB), 8).unwrap();
    // SAFETY: the layout is not empty, and is the allocation's.
    unsafe { ALLOC.dealloc(ALLOC.alloc(layout), layout) };
    match random.below(8) {
        0 => _ = (pool.trim(), ALLOC.trim()),
        1 => _ = (pool.snapshot(), ALLOC.snapshot()),
        _ => _ = (tenant.stats(), pool.stats()),
    }
}

/// This needs every page that can still be had.
fn fill_the_largest_quota(pool: &Pool) {
    let bytes = largest_quota(pool);
    if let Ok(quota) = pool.try_quota(bytes) {
        _ = quota.scratch_of::<u8>(bytes as usize);
    }
}

#[test]
fn no_call_hangs_beside_threads_that_were_busy() {
    isolated(|| {
        let pool =
            Pool::builder().max_bytes(BUDGET_BYTES).release_after(Duration::ZERO).build().unwrap();
        ALLOC.release_after(Duration::ZERO).unwrap();
        let (tenant, is_done) = (pool.child("tenant", 16 << 20).unwrap(), AtomicBool::new(false));
        let in_the_child = || {
            for seed in 0..8 {
                use_everything(&pool, &tenant, &mut Random(seed));
            }
            _ = (pool.snapshot(), ALLOC.snapshot());
            fill_the_largest_quota(&pool);
        };
        let failure = thread::scope(|scope| {
            for seed in 0..3 {
                let (pool, tenant, is_done) = (&pool, &tenant, &is_done);
                scope.spawn(move || {
                    let mut random = Random(seed);
                    while !is_done.load(Relaxed) {
                        use_everything(pool, tenant, &mut random);
                    }
                });
            }
            let failure = (0..300)
                .map(|_| in_a_child(in_the_child))
                .enumerate()
                .find(|(_, status)| *status != 0);
            is_done.store(true, Relaxed);
            failure
        });
        assert_eq!(failure, None);
    });
}

/// Forks all through one operation of another thread, since a random fork seldom lands between two system calls.
/// `TENSORPOOL_STRIDE=1` forks after every instruction.
#[cfg(target_arch = "x86_64")]
fn assert_no_child_hangs<Work: FnOnce()>(
    pool: &Pool,
    stride: usize,
    prepare: impl FnOnce() -> Work + Send,
) {
    let stride = std::env::var("TENSORPOOL_STRIDE").map_or(stride, |it| it.parse().unwrap());
    let tenant = pool.child("tenant", 16 << 20).unwrap();
    let in_the_child = || {
        fill_the_largest_quota(pool);
        use_everything(pool, &tenant, &mut Random(1));
    };
    let fork = || match in_a_child(in_the_child) {
        0 => Ok(()),
        status => Err(status),
    };
    let forks = testkit::freeze::step_through(stride, prepare, fork).unwrap();
    assert!(forks > 10, "{forks}");
}

#[cfg(not(target_arch = "x86_64"))]
fn assert_no_child_hangs<Work>(_: &Pool, _: usize, _: impl FnOnce() -> Work) {
    testkit::process::skip("stepping through a thread needs x86-64");
}

#[test]
fn no_call_hangs_wherever_one_thread_has_stopped() {
    isolated(|| {
        let pool = with_budget(BUDGET_BYTES as usize);
        let tenant = pool.child("other", 16 << 20).unwrap();
        let work = || use_everything(&pool, &tenant, &mut Random(1));
        assert_no_child_hangs(&pool, 3989, || work);
    });
}

/// No account is charged for the buffer's old place, or for the rest of the huge page in which it ends.
#[test]
fn no_quota_waits_for_the_pages_of_a_thread_that_was_growing_a_buffer() {
    isolated(|| {
        for has_a_neighbour in [false, true] {
            let builder = Pool::builder().max_bytes(BUDGET_BYTES).huge_pages(HugePages::Always);
            let pool = builder.build().unwrap();
            assert_no_child_hangs(&pool, 151, || {
                let mut buffer = written(&pool, 8 * MIB).unwrap();
                let neighbour = has_a_neighbour.then(|| written(&pool, MIB));
                move || {
                    buffer.try_reserve(MIB + 64 * KIB).unwrap();
                    mem::forget((buffer, neighbour));
                }
            });
        }
    });
}

/// The run is refunded before it is sent, and then has to go a longer way because its cache was flushed.
#[test]
fn no_quota_waits_for_a_run_that_was_on_its_way_to_another_thread() {
    isolated(|| {
        let pool = with_budget(BUDGET_BYTES as usize);
        let run = pool.scratch_of::<u8>(MIB).unwrap();
        pool.snapshot();
        assert_no_child_hangs(&pool, 13, || {
            // This gives the thread the loan that the shorter way needs.
            drop(pool.scratch(1));
            || drop(run)
        });
    });
}

#[test]
fn growing_quotas_from_before_the_fork_can_still_reach_their_maximums() {
    isolated(|| {
        let pool = with_budget(8 * MIB);
        let mut jobs = Vec::new();
        for _ in 0..2 {
            jobs.push(pool.growing_quota_blocking(1 << 20, 7 << 20, Duration::ZERO).unwrap());
        }
        let status = in_a_child(|| {
            for job in jobs {
                assert!(pool.try_quota(2 << 20).is_err());
                job.try_grow(6 << 20).unwrap();
            }
            assert!(pool.try_quota(8 << 20).is_ok());
        });
        assert_eq!(status, 0);
    });
}

#[test]
fn futures_from_before_the_fork_keep_their_bytes_or_wait_again() {
    isolated(|| {
        let pool = with_budget(8 * MIB);
        let context = &mut Context::from_waker(Waker::noop());
        let holder = pool.try_quota(8 << 20).unwrap();
        let (mut granted, mut waiting) = (pin!(pool.quota(8 << 20)), pin!(pool.quota(8 << 20)));
        assert!(
            granted.as_mut().poll(context).is_pending()
                && waiting.as_mut().poll(context).is_pending()
        );
        drop(holder);
        let status = in_a_child(|| {
            assert!(waiting.as_mut().poll(context).is_pending());
            assert!(granted.as_mut().poll(context).is_ready());
            assert!(waiting.as_mut().poll(context).is_ready());
            assert_eq!((pool.stats().set_aside_bytes, pool.stats().waiting_quotas), (0, 0));
        });
        assert_eq!(status, 0);
    });
}

#[test]
fn timed_release_goes_on_with_no_further_call() {
    isolated(|| {
        let period = Duration::from_millis(20);
        let pool = Pool::builder().release_after(period).build().unwrap();
        ALLOC.release_after(period).unwrap();
        drop(written(&pool, MIB));
        let status = in_a_child(|| {
            drop(written(&pool, MIB));
            ALLOC.release_after(period).unwrap();
            let layout = Layout::from_size_align(MIB, 8).unwrap();
            // SAFETY: the layout is not empty, and is the allocation's.
            unsafe { ALLOC.dealloc(ALLOC.alloc(layout), layout) };
            while pool.stats().reserved_bytes + ALLOC.stats().reserved_bytes > 0 {
                thread::sleep(period);
            }
        });
        assert_eq!(status, 0);
    });
}

#[test]
fn bookkeeping_that_another_thread_was_reading_can_be_freed() {
    isolated(|| {
        let (pool, is_done) = (with_budget(32 * MIB), AtomicBool::new(false));
        drop(std::iter::from_fn(|| written(&pool, 64)).collect::<Vec<_>>());
        let statuses = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    pool.snapshot();
                }
            });
            let free_it = || {
                pool.trim();
                assert!(pool.stats().metadata_bytes < 1 << 20, "{}", pool.stats());
            };
            let statuses = [(); 10].map(|()| in_a_child(free_it));
            is_done.store(true, Relaxed);
            statuses
        });
        assert_eq!(statuses, [0; 10]);
    });
}
