//! Workloads that would be far slower or larger than under `malloc` without a rule in `settings.rs`.

use std::{
    cell::OnceCell,
    sync::{Barrier, Mutex},
    thread,
};

use tensorpool::{Allocation, OffsetPool, Pool, PoolBuilder};
use testkit::{
    random::Random,
    storage::{Mock, Shape},
};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

fn counting(builder: PoolBuilder) -> OffsetPool<Mock> {
    builder.build_offsets(Mock::new(Shape::LAZY)).unwrap()
}

fn batch(pool: &OffsetPool<Mock>, all_bytes: u64, bytes: u64) -> Vec<Allocation<Mock>> {
    (0..all_bytes / bytes).map(|_| pool.allocate(bytes).unwrap()).collect()
}

/// Runs `work` for each round on `threads` threads, which end each round together.
fn in_step(threads: u64, rounds: u64, work: impl Fn(u64, u64) + Sync) {
    let (barrier, work) = (&Barrier::new(threads as usize), &work);
    thread::scope(|scope| {
        for thread in 0..threads {
            scope.spawn(move || {
                (0..rounds).for_each(|round| (work(thread, round), barrier.wait()).0)
            });
        }
    });
}

#[test]
fn growing_in_small_buffers_commits_many_slabs_at_a_time() {
    let pool = counting(Pool::builder());
    let _held = batch(&pool, 64 * MIB, 4 * KIB);
    let calls = pool.storage().ledger().calls;
    assert!(calls < 500, "{calls} calls for 2,048 slabs");
}

#[test]
fn small_buffers_take_over_the_pages_of_large_ones() {
    let pool = counting(Pool::builder());
    let calls = [2, 4].map(|rounds| {
        for bytes in [MIB, 4 * KIB].repeat(rounds) {
            batch(&pool, 32 * MIB, bytes);
        }
        pool.storage().ledger().calls
    });
    assert!(calls[1] - calls[0] < 100, "{calls:?}");
}

#[test]
fn small_buffers_after_large_ones_stay_within_the_retention_rule() {
    let pool = counting(Pool::builder());
    batch(&pool, 64 * MIB, MIB);
    batch(&pool, 64 * MIB, 4 * KIB);
    assert!(pool.stats().peak_reserved_bytes < 87 * MIB, "{}", pool.stats());
}

#[test]
fn many_threads_share_one_allowance_for_their_bins() {
    let pool = counting(Pool::builder());
    in_step(16, 40, |_, round| drop(batch(&pool, 256 * KIB, 1000 + 400 * round)));
    assert!(pool.stats().peak_reserved_bytes < 32 * MIB, "{}", pool.stats());
}

#[test]
fn busy_threads_whose_buffers_others_free_do_not_all_keep_their_peaks() {
    let (pool, passed) = (counting(Pool::builder()), Mutex::new(Vec::new()));
    // One at a time has a peak, and all stay in the middle of a job.
    thread_local!(static KEPT: OnceCell<Allocation<Mock>> = const { OnceCell::new() });
    in_step(8, 32, |thread, round| {
        KEPT.with(|kept| _ = kept.get_or_init(|| pool.allocate(MIB).unwrap()));
        (0..300).for_each(|_| drop(pool.allocate(100)));
        if round % 8 == thread {
            let mut passed = passed.lock().unwrap();
            passed.clear();
            *passed = batch(&pool, (1 + 8 * (round / 8)).min(16) * 4 * MIB, MIB);
        }
    });
    assert!(pool.stats().peak_reserved_bytes < 256 * MIB, "{}", pool.stats());
}

#[test]
fn a_cache_limit_that_is_not_in_use_keeps_no_slab_from_the_map() {
    let pool = counting(Pool::builder().max_idle_bytes(8 * MIB));
    drop(batch(&pool, 7 * MIB, MIB));
    let _live_again = batch(&pool, 7 * MIB, MIB);
    let calls = [2, 8].map(|rounds| {
        (0..rounds).for_each(|_| drop(batch(&pool, 4 * MIB, 4 * KIB)));
        pool.storage().ledger().calls
    });
    assert_eq!(calls[0], calls[1]);
}

#[test]
fn the_peak_need_does_not_creep_up_as_sizes_change() {
    let (pool, mut random) = (counting(Pool::builder()), Random(1));
    for _ in 0..40 {
        batch(&pool, 16 * MIB, random.log_uniform(1 << 10, 1 << 20) as u64);
    }
    assert!(pool.stats().peak_reserved_bytes < 32 * MIB, "{}", pool.stats());
}
