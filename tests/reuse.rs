//! Memory that is free must serve the next request, whatever the limits and whichever thread has it.

use std::{
    sync::{Barrier, Mutex, mpsc},
    thread,
};

use tensorpool::{
    AllocError, Allocation, Buffer, HugePages, OffsetPool, Pool, PoolBuilder, StorageErrorKind,
};
use testkit::{
    random::Random,
    storage::{Mock, Shape},
    threads::beside_sleepers,
    trace::{RECORDED, Trace},
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn take(pool: &Pool, bytes: usize) -> Buffer<u8> {
    pool.scratch_of(bytes).unwrap_or_else(|error| panic!("{error}\n{}", pool.snapshot()))
}

fn counting(builder: PoolBuilder, shape: Shape) -> OffsetPool<Mock> {
    builder.build_offsets(Mock::new(shape)).unwrap()
}

/// Replaces random buffers by others of random sizes, with at most `max_live_bytes` live.
fn churn<B>(
    steps: usize,
    seed: u64,
    max_live_bytes: usize,
    sizes: [usize; 2],
    allocate: impl Fn(usize) -> Option<B>,
) {
    let (mut random, mut held, mut live_bytes) = (Random(seed), Vec::<(B, usize)>::new(), 0);
    for _ in 0..steps {
        let bytes = random.log_uniform(sizes[0], sizes[1]);
        while live_bytes + bytes > max_live_bytes {
            let (_buffer, freed_bytes) = held.swap_remove(random.below(held.len()));
            live_bytes -= freed_bytes;
        }
        if let Some(buffer) = allocate(bytes) {
            live_bytes += bytes;
            held.push((buffer, bytes));
        }
    }
}

#[test]
fn under_a_limit_of_twice_their_peak_the_traces_stop_calling_the_storage() {
    for name in RECORDED {
        let trace = Trace::recorded(name);
        let (builder, limit) = (Pool::builder(), 2 * trace.peak_live_bytes);
        for builder in
            [builder.clone(), builder.clone().max_bytes(limit), builder.max_idle_bytes(limit)]
        {
            let pool = counting(builder, Shape::LAZY);
            let calls = [6, 4].map(|passes| {
                for _ in 0..passes {
                    trace.replay(|bytes| pool.allocate(bytes as u64).unwrap(), drop);
                }
                pool.storage().ledger().calls
            });
            assert!(calls[1] <= calls[0] + 4, "{name}: {calls:?}");
        }
    }
}

#[test]
fn useless_holes_make_way_under_a_cap() {
    let pool = Pool::builder().max_idle_bytes(64 << 20).build().unwrap();
    let all: Vec<_> = (0..800).map(|_| take(&pool, 256 * KIB)).collect();
    let _kept: Vec<_> = all.into_iter().skip(100).step_by(2).collect();
    let before = pool.stats().misses;
    for _ in 0..2000 {
        drop(take(&pool, MIB));
    }
    assert!(
        pool.stats().misses <= before + 2 && pool.stats().idle_bytes <= 64 << 20,
        "{}",
        pool.stats()
    );
}

#[test]
fn a_sleeping_threads_idle_memory_makes_way_under_a_cap() {
    let pool = Pool::builder().max_idle_bytes(8 << 20).build().unwrap();
    let cycle = |bytes| drop(take(&pool, bytes));
    // This thread allocates blocks, because a request for a run would take over the sleeper's pages.
    let meanwhile = || {
        for _ in 0..1000 {
            cycle(60 * KIB);
        }
    };
    beside_sleepers(1, || cycle(8 * MIB), meanwhile);
    assert!(pool.stats().misses <= 3 && pool.stats().idle_bytes <= 8 << 20, "{}", pool.stats());
}

#[test]
fn runs_freed_on_another_thread_are_reused_under_a_cap() {
    let pool = Pool::builder().max_idle_bytes(8 << 20).build().unwrap();
    let (sender, receiver) = mpsc::sync_channel::<Buffer<u8>>(1);
    let consumer = thread::spawn(|| receiver.into_iter().count());
    for _ in 0..2000 {
        sender.send(take(&pool, MIB)).unwrap();
    }
    drop(sender);
    assert_eq!(consumer.join().unwrap(), 2000);
    assert!(pool.stats().misses <= 20 && pool.stats().idle_bytes <= 8 << 20, "{}", pool.stats());
}

#[test]
fn a_cap_gives_back_the_empty_segments_of_a_fully_committed_storage() {
    let pool = counting(Pool::builder().max_idle_bytes(8 << 20), Shape::EAGER);
    drop((0..100).map(|_| pool.allocate(700_000).unwrap()).collect::<Vec<_>>());
    assert!(pool.storage().ledger().held_bytes <= 8 << 20, "{}", pool.snapshot());
    let created = pool.storage().ledger().created;
    for _ in 0..1000 {
        drop([100, 700_000].map(|bytes| pool.allocate(bytes).unwrap()));
    }
    assert!(pool.storage().ledger().created <= created + 2);
}

#[test]
fn two_large_requests_at_once_both_get_the_memory_of_sleeping_threads() {
    let (pool, start) = (Pool::builder().max_bytes(256 << 20).build().unwrap(), Barrier::new(2));
    let all_hold = Barrier::new(16);
    for _ in 0..200 {
        let ask = || {
            start.wait();
            let result = pool.scratch_of::<u8>(64 * MIB);
            start.wait();
            result.map(drop)
        };
        let meanwhile = || {
            let results =
                thread::scope(|scope| [scope.spawn(ask), scope.spawn(ask)].map(|ask| ask.join()));
            assert_eq!(results.map(Result::unwrap), [Ok(()), Ok(())]);
        };
        // The sleepers leave less spare than one preempted thread can strand, so they may need to retry.
        let fill = || (0..10_000).find_map(|_| pool.scratch_of::<u8>(14 * MIB).ok());
        let fill_and_hold = || {
            let buffer = fill();
            all_hold.wait();
            assert!(buffer.is_some());
        };
        beside_sleepers(16, fill_and_hold, meanwhile);
    }
}

#[test]
fn threads_that_keep_to_their_share_of_a_budget_are_served() {
    for (threads, percent, most_refused) in [(32, 75, 0), (8, 90, 9)] {
        let pool = &Pool::builder().max_bytes(256 << 20).build().unwrap();
        let share = 256 * MIB / 100 * percent / threads;
        thread::scope(|scope| {
            for seed in 0..threads as u64 {
                scope.spawn(move || {
                    churn(1_000_000 / threads, seed, share, [256, 2 * MIB], |bytes| {
                        pool.scratch_of::<u8>(bytes).ok()
                    })
                });
            }
        });
        assert!(pool.stats().failures <= most_refused, "{}", pool.stats());
    }
}

#[test]
fn a_fully_committed_storage_at_four_fifths_of_its_budget_refuses_nothing() {
    let pool = counting(Pool::builder().max_bytes(4 << 30), Shape::EAGER);
    churn(200_000, 1, ((4_u64 << 30) / 5 * 4) as usize, [65 * KIB, 4 * MIB], |bytes| {
        pool.allocate(bytes as u64).ok()
    });
    assert_eq!(pool.stats().failures, 0);
}

#[test]
fn preallocated_requests_are_hits_in_any_order_and_on_any_thread() {
    let large = vec![MIB / 4, 100 * MIB / 4, 254 * MIB / 4];
    let mixed = vec![7, 1 << 20, 70_000, 7, 12_000, 1 << 20];
    for lens in [vec![1024; 4], mixed, vec![3000; 2000], vec![65_536; 200], large] {
        for order in [lens.clone(), lens.iter().rev().copied().collect()] {
            let pool = Pool::new();
            pool.preallocate(&lens).unwrap();
            assert_eq!(pool.stats().allocations, 0);
            let take_all =
                || order.iter().map(|&len| pool.scratch(len).unwrap()).collect::<Vec<_>>();
            thread::scope(|scope| drop(scope.spawn(take_all)));
            assert_eq!((pool.stats().hits, pool.stats().misses), (lens.len() as u64, 0));
        }
    }
}

#[test]
fn preallocated_requests_are_hits_on_a_thread_each() {
    for len in [4 * KIB, 256 * KIB] {
        let (pool, all_hold) = (Mutex::new(Pool::new()), Barrier::new(16));
        pool.lock().unwrap().preallocate(&[len; 16]).unwrap();
        // In turn, since a thread that is preempted in mid-request can hide pages from the next.
        let take = || pool.lock().unwrap().scratch(len).unwrap();
        beside_sleepers(16, || drop((take(), all_hold.wait())), || ());
        let pool = pool.into_inner().unwrap();
        assert_eq!((pool.stats().hits, pool.stats().misses), (16, 0));
    }
}

#[test]
fn workers_that_take_turns_pass_one_thread_cache_along() {
    // An emulator's own page faults can earn the pool a huge page, and all of that would count.
    let pool = &Pool::builder().huge_pages(HugePages::Never).build().unwrap();
    thread::scope(|scope| {
        let workers = [(); 8].map(|()| {
            let ((start, started), (finish, finished)) = (mpsc::channel::<()>(), mpsc::channel());
            let job = move |()| {
                for _ in 0..500 {
                    drop([take(pool, 8 * MIB), take(pool, 24 * MIB)]);
                }
                finish.send(()).unwrap();
            };
            scope.spawn(move || started.into_iter().for_each(job));
            (start, finished)
        });
        for (start, finished) in workers.iter().cycle().take(40) {
            start.send(()).unwrap();
            finished.recv().unwrap();
        }
    });
    assert_eq!(pool.stats().peak_reserved_bytes, 32 << 20);
}

#[test]
fn slab_records_serve_every_size_class() {
    // So small that its bookkeeping is never charged, and so no refusal frees any.
    let pool = Pool::builder().max_bytes(8 << 20).build().unwrap();
    let mut metadata_bytes = Vec::new();
    for bytes in (6..16).flat_map(|log| (4..8).map(move |quarters| quarters << log >> 2)) {
        drop(std::iter::from_fn(|| pool.scratch_of::<u8>(bytes).ok()).collect::<Vec<_>>());
        metadata_bytes.push(pool.stats().metadata_bytes);
    }
    assert!(metadata_bytes.last().unwrap() < &(metadata_bytes[0] * 9 / 8), "{metadata_bytes:?}");
}

#[test]
fn dedicated_segments_of_two_sizes_are_used_again() {
    for shape in [Shape::EAGER, Shape::LAZY] {
        let pool = counting(Pool::builder(), shape);
        let _live: Vec<Allocation<Mock>> =
            (0..3).map(|_| pool.allocate_dedicated(4096).unwrap()).collect();
        for turn in 0..100 {
            drop(pool.allocate_dedicated(1 << 20 << (turn % 2 * 2)).unwrap());
        }
        assert_eq!(pool.storage().ledger().created, 5);
    }
}

#[test]
fn a_lost_device_is_reported_at_whichever_call_meets_it() {
    for (shape, bytes) in
        [Shape::EAGER, Shape::LAZY].into_iter().flat_map(|shape| [(shape, 100), (shape, 100_000)])
    {
        for call in 0.. {
            let pool = counting(Pool::builder(), shape);
            pool.storage().ledger().kind = Some(StorageErrorKind::DeviceLost);
            pool.storage().ledger().failing.insert(call);
            let results = [(); 2].map(|()| pool.allocate(bytes));
            if pool.storage().ledger().faults == 0 {
                assert!(call > 0);
                break;
            }
            let is_lost = |result: &Result<_, _>| matches!(result, Err(AllocError::Storage(error)) if error.kind() == StorageErrorKind::DeviceLost);
            assert!(results.iter().any(is_lost));
        }
    }
}

#[test]
fn the_pool_is_trimmed_only_for_a_request_that_a_trim_can_serve() {
    for shape in [Shape::EAGER, Shape::LAZY] {
        let pool = counting(Pool::builder(), Shape { max_segment_bytes: 1 << 40, ..shape });
        pool.storage().ledger().capacity_bytes = Some(100 << 20);
        drop([(); 8].map(|()| pool.allocate_dedicated(10 << 20).unwrap()));
        assert!(matches!(pool.allocate(100 << 30), Err(AllocError::Storage(_))));
        assert_eq!(pool.stats().reserved_bytes, 80 << 20);
        assert_eq!(pool.allocate(99 << 20).unwrap().len(), 99 << 20);
    }
}
