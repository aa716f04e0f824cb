//! Caches that must be flushed, threads that exit, and pools that go first.

use std::{
    cell::RefCell,
    sync::{Barrier, mpsc},
    thread,
};

use tensorpool::{Buffer, Pool};
use testkit::{
    process::isolated,
    storage::{Mock, Shape},
    threads::beside_sleepers,
};

#[test]
fn a_request_recovers_the_caches_of_sleeping_threads() {
    let pool = Pool::builder().max_bytes(64 * 16384).build().unwrap();
    let take = |count| (0..count).map(|_| pool.scratch(4096).unwrap()).collect::<Vec<_>>();
    beside_sleepers(8, || drop(take(8)), || assert_eq!(take(64).len(), 64));
}

#[test]
fn trim_recovers_the_caches_of_sleeping_threads() {
    let pool = Pool::new();
    // More threads than one flush flags at a time.
    beside_sleepers(
        100,
        || drop((pool.scratch(10), pool.scratch(100_000))),
        || {
            assert_eq!((pool.stats().allocations, pool.stats().live_buffers), (200, 0));
            pool.trim();
            assert_eq!(pool.stats().reserved_bytes, 0);
        },
    );
}

#[test]
fn a_sleeping_threads_runs_are_reused_before_the_pool_grows() {
    let pool = Pool::new();
    let take = || drop(pool.scratch(16 << 20).unwrap());
    beside_sleepers(1, take, take);
    assert_eq!(pool.stats().peak_reserved_bytes, 64 << 20);
}

#[test]
fn a_thread_that_only_frees_hoards_little() {
    let (pool, (sender, receiver)) = (Pool::new(), mpsc::sync_channel::<Buffer>(1));
    let consumer = thread::spawn(|| receiver.into_iter().count());
    for _ in 0..2000 {
        sender.send(pool.scratch(1 << 18).unwrap()).unwrap();
    }
    drop(sender);
    assert_eq!(consumer.join().unwrap(), 2000);
    assert!(pool.stats().peak_reserved_bytes <= 16 << 20, "{}", pool.stats());
}

#[test]
fn thousands_of_threads_hold_a_buffer_each() {
    // Wine needs several files for each thread.
    const THREADS: usize = if cfg!(windows) { 200 } else { 5000 };
    isolated(|| {
        let (pool, all) = (Pool::new(), Barrier::new(THREADS + 1));
        thread::scope(|scope| {
            for _ in 0..THREADS {
                let hold = || {
                    let buffer = pool.zeroed(16);
                    all.wait();
                    all.wait();
                    buffer.unwrap()
                };
                thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, hold).unwrap();
            }
            all.wait();
            let live = pool.stats().live_buffers;
            all.wait();
            assert_eq!(live, THREADS as u64);
        });
    });
}

#[test]
fn buffers_and_pools_in_a_users_thread_local_come_back() {
    struct Late(Pool, Vec<Buffer>);
    impl Drop for Late {
        fn drop(&mut self) {
            self.1.push(self.0.zeroed(100).unwrap());
        }
    }
    thread_local!(static KEPT: RefCell<Option<Late>> = const { RefCell::new(None) });

    for users_first in [true, false] {
        let pool = Pool::new();
        let handle = pool.clone();
        let work = move || {
            if users_first {
                KEPT.set(None);
            }
            let buffers = vec![handle.zeroed(100).unwrap(), handle.zeroed(100_000).unwrap()];
            KEPT.set(Some(Late(handle, buffers)));
        };
        thread::spawn(work).join().unwrap();
        pool.trim();
        assert_eq!((pool.stats().returns, pool.stats().reserved_bytes), (3, 0));
    }
}

#[test]
fn buffers_outlive_the_pool_and_the_last_releases_everything() {
    let storage = Mock::<true>::new(Shape { max_segment_bytes: 8 << 20, ..Shape::LAZY });
    let pool = Pool::builder().build_on(storage.clone()).unwrap();
    let (step, done) = (&Barrier::new(4), &Barrier::new(4));
    thread::scope(|scope| {
        for len in [10, 5000, 500_000] {
            let handle = pool.clone();
            scope.spawn(move || {
                let kept = handle.copied(&vec![len; len]).unwrap();
                drop((handle.scratch(len), handle));
                step.wait();
                step.wait();
                let intact = kept.iter().all(|&value| value == len);
                drop(kept);
                done.wait();
                done.wait();
                assert!(intact);
            });
        }
        step.wait();
        drop(pool);
        let while_live = storage.ledger().held_bytes;
        step.wait();
        done.wait();
        let afterwards = storage.ledger().segments.len();
        done.wait();
        assert!(while_live > 0 && while_live < 500_000 * size_of::<usize>() as u64 + 100_000);
        assert_eq!(afterwards, 0);
    });
}

#[test]
fn one_thread_uses_many_pools_in_turn() {
    // More threads than the fast paths have slots for.
    let pools: Vec<Pool> = (0..300).map(|_| Pool::new()).collect();
    for round in 0..20_u8 {
        let held: Vec<_> = pools.iter().map(|pool| pool.copied(&[round; 100]).unwrap()).collect();
        assert!(held.iter().all(|buffer| *buffer == [round; 100]));
    }
    assert!(pools.iter().all(|pool| (pool.stats().returns, pool.stats().misses) == (20, 1)));
}

/// `scope` returns while its threads are still running their destructors.
#[test]
fn a_trim_right_after_a_scope_is_exact() {
    let pool = Pool::new();
    for _ in 0..500 {
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| drop([pool.scratch(100), pool.scratch(100_000)]));
            }
        });
        pool.trim();
        assert_eq!(pool.stats().reserved_bytes, 0);
    }
}

#[test]
fn a_dead_threads_blocks_are_reused_before_the_pool_grows() {
    let pool = Pool::builder().max_bytes(32 << 20).build().unwrap();
    let handle = pool.clone();
    thread::spawn(move || drop([(); 16].map(|()| handle.scratch(4096)))).join().unwrap();
    let reserved = pool.stats().reserved_bytes;
    let _all = pool.scratch_of::<u8>(reserved as usize).unwrap();
    assert_eq!(pool.stats().peak_reserved_bytes, reserved);
}

#[test]
fn two_threads_that_start_at_once_are_both_served_by_a_tiny_budget() {
    for _ in 0..500 {
        let pool = Pool::builder().max_bytes(16 << 10).build().unwrap();
        let arrived = std::sync::atomic::AtomicU32::new(0);
        let request = || {
            arrived.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            while arrived.load(std::sync::atomic::Ordering::Relaxed) < 2 {
                thread::yield_now();
            }
            pool.scratch(64).map(drop)
        };
        let results = thread::scope(|scope| {
            [(); 2].map(|()| scope.spawn(request)).map(|thread| thread.join().unwrap())
        });
        assert!(results.iter().all(Result::is_ok), "{results:?}");
    }
}
