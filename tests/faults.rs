//! After each kind of fault, the pool works and its accounts balance.

use std::{
    iter,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{Arc, Barrier, Mutex},
    thread,
    time::Duration,
};

use tensorpool::{AllocError, Buffer, Pool, StorageErrorKind};
use testkit::{
    balance::assert_empty,
    process::{self, Rule, isolated_on_linux, skip},
    random::Random,
    storage::{INJECTED, Mock, Shape},
    task::Task,
    threads::{beside_sleepers, without_hanging},
};

const MIB: usize = 1 << 20;

fn assert_whole(pool: &Pool) {
    for len in [10, 3000, 100_000] {
        assert!(pool.zeroed(len).unwrap().iter().all(|&value| value == 0.0));
    }
    assert_empty(pool);
    assert_eq!(pool.snapshot().children, []);
}

/// Makes every kind of storage call, and goes on past errors and panics.
fn exercise(pool: &Pool) {
    let (mut held, mut random) = (Vec::<Buffer<u8>>::new(), Random(7));
    let child = pool.child("child", 2 << 20).unwrap();
    let faces = [pool.clone(), Pool::clone(&child.try_quota(1 << 20).unwrap()), child];
    for step in 0..90_u8 {
        let pool = &faces[random.below(3)];
        let outcome = catch_unwind(AssertUnwindSafe(|| match random.below(12) {
            0 => _ = pool.trim(),
            8 => _ = pool.trim_to(100_000),
            9 | 10 => _ = held.last_mut().map(|last| last.try_reserve(last.len())),
            11 => {
                _ = held
                    .last_mut()
                    .map(|last| (last.truncate(1 + last.len() / 3), last.shrink_to_fit()))
            }
            1 => _ = pool.preallocate(&[100, 50_000]),
            2 | 3 => held.truncate(held.len() / 2),
            _ => held.extend(pool.copied(&vec![step; random.log_uniform(64, MIB)])),
        }));
        assert!(outcome.is_ok() || outcome.unwrap_err().downcast_ref() == Some(&INJECTED));
        assert!(held.iter().all(|buffer| buffer[1..] == buffer[..buffer.len() - 1]));
    }
    while let Some(buffer) = held.pop() {
        let _ = catch_unwind(|| drop(buffer));
    }
    // Closing an account frees its cached blocks, for which an idle cap may have no room.
    for face in faces {
        let _ = catch_unwind(|| drop(face));
    }
}

#[test]
fn the_storage_fails_or_panics_at_each_call_in_turn() {
    let budget = Pool::builder().max_bytes(3 << 20);
    for shape in [Shape::EAGER, Shape::LAZY] {
        for (builder, panics) in [false, true].into_iter().flat_map(|panics| {
            let capped = |bytes| budget.clone().max_idle_bytes(bytes);
            [budget.clone(), capped(0), capped(600_000)].map(|builder| (builder, panics))
        }) {
            let faults_at = |call: u64| {
                let storage = Mock::<true>::new(Shape { max_segment_bytes: 2 << 20, ..shape });
                let pool = builder.clone().build_on(storage.clone()).unwrap();
                storage.ledger().panics = panics;
                storage.ledger().failing.insert(call);
                exercise(&pool);
                storage.ledger().failing.clear();
                assert_eq!(pool.stats().reserved_bytes, storage.ledger().held_bytes);
                assert_whole(&pool);
                drop(pool.try_quota(3 << 20).unwrap());
                let ledger = storage.ledger();
                assert!(ledger.segments.is_empty() && ledger.peak_bytes <= 3 << 20);
                ledger.faults
            };
            assert!((0..).take_while(|&call| faults_at(call) == 1).count() > 15);
        }
    }
}

#[test]
fn a_storage_that_always_fails_gives_its_error_and_keeps_nothing() {
    for (shape, first_failure) in [(Shape::EAGER, 0), (Shape::LAZY, 0), (Shape::LAZY, 1)] {
        let storage = Mock::<true>::new(Shape { max_segment_bytes: 2 << 20, ..shape });
        let pool = Pool::builder().build_on(storage.clone()).unwrap();
        storage.ledger().failing.extend(first_failure..1000);
        assert!(pool.scratch(100_000).unwrap_err().to_string().contains(INJECTED));
        assert!(storage.ledger().segments.is_empty());
        storage.ledger().failing.clear();
        assert_whole(&pool);
    }
}

fn panic_from_now_on(storage: &Mock<true>) {
    let mut ledger = storage.ledger();
    ledger.panics = true;
    ledger.failing.extend(0..1000);
}

#[test]
fn a_panic_in_the_storage_as_a_thread_exits_does_not_abort() {
    isolated_on_linux(|| {
        let storage = Mock::<true>::new(Shape { max_segment_bytes: 8 << 20, ..Shape::LAZY });
        let (pool, step) =
            (Pool::builder().build_on(storage.clone()).unwrap(), Arc::new(Barrier::new(2)));
        let (handle, other_step) = (pool.clone(), Arc::clone(&step));
        let worker = thread::spawn(move || {
            drop(handle.scratch(MIB));
            drop(handle);
            other_step.wait();
            other_step.wait();
        });
        step.wait();
        // Without `membarrier` the closing pool leaves the worker's thread cache for its exit to release.
        let forbidden = process::sandbox(Rule::NoMembarrier);
        drop(pool);
        panic_from_now_on(&storage);
        step.wait();
        worker.join().unwrap();
        if !forbidden {
            return skip("seccomp is not allowed");
        }
        let ledger = storage.ledger();
        assert_eq!((ledger.faults, ledger.held_bytes), (1, 0));
    });
}

#[test]
fn a_pool_releases_every_segment_even_if_each_release_panics() {
    let storage = Mock::<true>::new(Shape { max_segment_bytes: 1 << 20, ..Shape::EAGER });
    let pool = Pool::builder().build_on(storage.clone()).unwrap();
    drop([(); 3].map(|()| pool.scratch(MIB / 4).unwrap()));
    panic_from_now_on(&storage);
    assert!(catch_unwind(|| drop(pool)).is_err());
    let ledger = storage.ledger();
    assert_eq!((ledger.faults, ledger.held_bytes), (3, 0));
}

#[test]
fn a_worker_that_panics_returns_its_buffers() {
    let pool = Pool::new();
    let handle = pool.clone();
    let work = move || {
        let _held = [handle.zeroed(10), handle.zeroed(MIB)];
        resume_unwind(Box::new(INJECTED));
    };
    assert!(thread::spawn(work).join().is_err());
    assert_whole(&pool);
}

#[test]
fn a_forgotten_buffer_stays_counted_and_valid() {
    let pool = Pool::builder().max_bytes(2 << 20).build().unwrap();
    let leaked = Box::leak(Box::new(pool.copied(&[5_u8; MIB]).unwrap()));
    std::mem::forget(pool.scratch_of::<u8>(MIB / 2).unwrap());
    assert!(pool.scratch_of::<u8>(MIB).is_err() && pool.scratch_of::<u8>(MIB / 2).is_ok());
    pool.trim();
    assert_eq!((pool.stats().live_buffers, pool.stats().reserved_bytes), (2, 3 << 19));
    drop(pool);
    assert!(*leaked == [5; MIB]);
}

#[test]
fn many_threads_at_the_edge_of_the_budget() {
    let storage = Mock::<true>::new(Shape::LAZY);
    let pool = Pool::builder().max_bytes(1 << 20).build_on(storage.clone()).unwrap();
    let work = |seed: u8| {
        let mut random = Random(seed.into());
        for _ in 0..100 {
            let held = [(); 8].map(|()| pool.copied(&vec![seed; random.log_uniform(64, MIB / 2)]));
            thread::yield_now();
            for result in held {
                match result {
                    Ok(buffer) => assert!(buffer == vec![seed; buffer.len()]),
                    Err(error) => assert!(matches!(error, AllocError::BudgetExhausted { .. })),
                }
            }
        }
    };
    thread::scope(|scope| {
        for seed in 0..32 {
            scope.spawn(move || work(seed));
        }
    });
    let stats = pool.stats();
    assert!(stats.failures > 0 && stats.allocations + stats.failures == 32 * 800, "{stats}");
    assert!(storage.ledger().peak_bytes <= 1 << 20 && pool.scratch_of::<u8>(MIB).is_ok());
    assert_whole(&pool);
}

#[test]
fn a_small_address_space_serves_what_fits() {
    isolated_on_linux(|| {
        process::cap_address_space(100 << 20);
        let (pool, mut held) = (Pool::new(), Vec::with_capacity(100));
        let error = (0..100).find_map(|_| pool.zeroed(MIB).map(|buffer| held.push(buffer)).err());
        let Some(AllocError::Storage(cause)) = error else { panic!("{error:?}") };
        assert!(
            cause.kind() == StorageErrorKind::OutOfMemory && held.len() >= 15,
            "{}",
            held.len()
        );
        drop(held);
        assert_eq!(pool.zeroed(20 * MIB).unwrap().len(), 20 * MIB);
        assert_whole(&pool);
    });
}

#[test]
fn without_membarrier_sleeping_caches_are_still_flushed() {
    isolated_on_linux(|| {
        if !process::sandbox(Rule::NoMembarrier) {
            return skip("seccomp is not allowed");
        }
        let pool = Pool::new();
        beside_sleepers(4, || drop([pool.scratch(10), pool.scratch(MIB)]), || assert_whole(&pool));
    });
}

#[test]
fn if_membarrier_stops_working_a_cache_is_stranded_only_until_its_thread_ends() {
    isolated_on_linux(|| {
        let (pool, mut forbidden) = (Pool::new(), false);
        let meanwhile = || {
            forbidden = process::sandbox(Rule::NoMembarrier);
            pool.trim();
        };
        beside_sleepers(1, || drop(pool.scratch(MIB)), meanwhile);
        if !forbidden {
            return skip("seccomp is not allowed");
        }
        assert_eq!(pool.stats().reserved_bytes, 4 << 20);
        // A scope ends before its threads' destructors have run.
        let trim_after_a_pause = || {
            thread::sleep(Duration::from_millis(1));
            pool.trim()
        };
        assert!((0..5000).any(|_| trim_after_a_pause() > 0));
        // New threads use real fences.
        beside_sleepers(2, || drop(pool.scratch(MIB)), || assert_whole(&pool));
    });
}

#[test]
fn a_waiter_sleeps_although_some_bookkeeping_is_out_of_reach() {
    isolated_on_linux(|| {
        let pool = Pool::builder().max_bytes(64 << 20).build().unwrap();
        let kept = Mutex::new(Vec::new());
        let fill =
            || kept.lock().unwrap().extend((0..400).map(|_| pool.scratch(20 << 10).unwrap()));
        beside_sleepers(1, fill, || {
            // The sleeper's cache is then inactive, but has many records.
            pool.trim();
            if !process::sandbox(Rule::NoMembarrier) {
                return skip("seccomp is not allowed");
            }
            let _quotas = Vec::from_iter(iter::from_fn(|| pool.try_quota(8 << 10).ok()));
            let mut waiter = Task::new(pool.quota(256 << 10));
            assert!((0..100).all(|_| waiter.step().is_none()));
            assert!(!waiter.is_woken(), "it keeps waking itself");
        });
    });
}

#[test]
fn a_promised_request_does_not_wait_for_pages_that_the_system_has_lost() {
    isolated_on_linux(|| {
        // The pool then clears sparse memory by mapping new pages over it.
        if !process::sandbox(Rule::IgnoreMadvise) {
            return skip("seccomp is not allowed");
        }
        without_hanging(|| {
            let pool = Pool::builder().max_bytes(64 << 20).build().unwrap();
            let [first, second] =
                ["first", "second"].map(|name| pool.child(name, 64 << 20).unwrap());
            drop(first.scratch(8 * MIB).unwrap());
            assert!(process::sandbox(Rule::NoFixedMappings));
            // This loses the first tenant's 32 MiB, and takes the rest of the budget instead.
            drop(second.scratch(8 * MIB).unwrap());

            assert!(pool.try_quota(48 << 20).unwrap().scratch(12 * MIB).is_err());
            let third = pool.child_with_minimum("third", 48 << 20, 48 << 20).unwrap();
            assert!(third.scratch(12 * MIB).is_err());
        });
    });
}

#[test]
fn locked_pages_are_released_and_errno_stays_as_it_was() {
    isolated_on_linux(|| {
        let pool = Pool::new();
        let _keeps_the_segment = pool.scratch(32 << 10).unwrap();
        let buffer = pool.copied(&[9_u8; 128 << 10]).unwrap();
        if !process::set_locked(buffer.as_ptr_range(), true) {
            return skip("mlock is not allowed");
        }
        let error = std::fs::File::open("").unwrap_err();
        drop(buffer);
        let released_bytes = pool.trim();
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), error.raw_os_error());
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        if release.split('.').map_while(|part| part.parse::<u32>().ok()).lt([5, 18]) {
            return skip("Linux before 5.18 keeps locked pages");
        }
        assert_eq!(released_bytes, 128 << 10);
        assert!(pool.zeroed_of::<u8>(128 << 10).unwrap() == [0; 128 << 10]);
    });
}

#[test]
fn pages_that_the_kernel_will_not_release_stay_counted_and_dirty() {
    isolated_on_linux(|| {
        let pool = Pool::new();
        let _keeps_the_segment = pool.scratch(32 << 10).unwrap();
        let buffer = pool.copied(&[9_u8; 128 << 10]).unwrap();
        let pages = buffer.as_ptr_range();
        if !process::set_locked(pages.clone(), true) || !process::sandbox(Rule::NoLockedRelease) {
            return skip("mlock or seccomp is not allowed");
        }
        drop(buffer);
        assert_eq!((pool.trim(), pool.stats().reserved_bytes), (0, 256 << 10));
        assert!(pool.zeroed_of::<u8>(128 << 10).unwrap() == [0; 128 << 10]);
        assert!(process::set_locked(pages, false));
        assert_eq!(pool.trim(), 128 << 10);
    });
}
