//! What a pool says about its memory.

use std::{
    alloc::{GlobalAlloc, Layout},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use tensorpool::{AllocError, Pool, PoolAlloc, Snapshot, Stats};
use testkit::{random::Random, threads::beside_sleepers};

use crate::{KIB, MIB, take, with_budget};

fn largest(snapshot: &Snapshot) -> (u64, u64) {
    (snapshot.large[0].buffer_bytes, snapshot.large[0].live_buffers)
}

#[test]
fn a_leak_stands_out_by_size_and_by_child() {
    let pool = Pool::new();
    let tenant = pool.child("tenant-a", 1 << 30).unwrap();
    let request = tenant.try_quota(500 << 20).unwrap().child("decode", u64::MAX).unwrap();
    let mut grown = take(&pool, 5 * MIB);
    let _others: Vec<_> = (1..30).map(|index| take(&pool, index * 100 * KIB)).collect();
    grown.try_reserve(20 * MIB).unwrap();
    let leak = || (0..475).for_each(|_| std::mem::forget(take(&request, 196 * KIB)));
    beside_sleepers(2, leak, || {
        let snapshot = pool.snapshot();
        assert_eq!(largest(&snapshot), (196 << 10, 950));
        let listed = snapshot.large.iter().map(|size| size.buffer_bytes * size.live_buffers);
        assert_eq!(listed.sum::<u64>(), pool.stats().live_bytes);
        let children =
            snapshot.children.iter().map(|child| (&*child.name, child.stats.live_buffers));
        assert!(children.eq([("tenant-a", 950), ("tenant-a/decode", 950)]), "{snapshot}");
        assert!(snapshot.to_string().contains(" 196.0 KiB        950  181.8 MiB\n"), "{snapshot}");
    });
}

#[test]
#[allow(unsafe_code)]
fn the_global_allocator_has_a_snapshot_too() {
    let (allocator, layout) = (PoolAlloc::new(), Layout::new::<[u8; 100_000]>());
    assert_eq!(allocator.snapshot().large, []);
    // SAFETY: the layout is not empty, and each is freed once.
    unsafe {
        let starts = [(); 3].map(|()| allocator.alloc(layout));
        assert_eq!(largest(&allocator.snapshot()), (100_000, 3));
        starts.into_iter().for_each(|start| allocator.dealloc(start, layout));
    }
    assert!(allocator.stats().peak_live_bytes >= 300_000);
    allocator.reset_peaks();
    assert_eq!(allocator.stats().peak_live_bytes, 0);
}

#[test]
fn a_refusal_says_where_the_rest_is() {
    let (pool, mut random) = (with_budget(64 * MIB), Random(1));
    let mut held: Vec<_> = std::iter::from_fn(|| pool.scratch_of::<u8>(1000).ok()).collect();
    held.retain(|_| random.below(10) == 0);
    let error = pool.scratch_of::<u8>(16 * MIB).unwrap_err();
    let AllocError::BudgetExhausted { live_bytes, ref shortage, .. } = error else {
        panic!("{error}")
    };
    let (padding_bytes, pinned_bytes) = (shortage.padding_bytes, shortage.pinned_bytes);
    assert!(pinned_bytes > 48 << 20 && live_bytes + padding_bytes + pinned_bytes <= 64 << 20);
    assert!(
        error
            .to_string()
            .ends_with(&format!("{pinned_bytes} are free but pinned by live buffers beside them"))
    );

    drop(held);
    let _quota = pool.try_quota(60 << 20).unwrap();
    let message = pool.scratch_of::<u8>(16 * MIB).unwrap_err().to_string();
    assert!(message.ends_with("62914560 are set aside for quotas"), "{message}");
    let message = pool.child("tenant-a", 4096).unwrap().scratch(2000).unwrap_err().to_string();
    assert!(message.ends_with("on the child \"tenant-a\"; it counts for 8192, and can never fit"));
}

#[test]
fn peaks_follow_the_live_bytes_and_can_be_reset() {
    let root = Pool::new();
    for pool in [&root, &root.child("tenant", u64::MAX).unwrap()] {
        let _kept = take(pool, MIB);
        for mib in [30, 10] {
            pool.reset_peaks();
            assert_eq!(pool.stats().peak_live_bytes, 1 << 20);
            (0..40).for_each(|_| drop([(); 2].map(|()| take(pool, mib * MIB))));
            assert_eq!(pool.stats().peak_live_bytes >> 20, 2 * mib as u64 + 1);
        }
    }
    root.trim();
    root.reset_peaks();
    assert_eq!(root.stats().peak_reserved_bytes, 0);
}

#[test]
fn counters_only_rise_and_gauges_stay_plausible_while_threads_work() {
    let (root, is_done) =
        (Pool::builder().max_idle_bytes(1 << 20).build().unwrap(), AtomicBool::new(false));
    let child = root.child("tenant", u64::MAX).unwrap();
    let _kept: Vec<_> = (0..1000).map(|_| take(&child, 100)).collect();
    let work = |pool: &Pool, max_bytes: usize| {
        let mut random = Random(max_bytes as u64);
        while !is_done.load(Relaxed) {
            drop(take(pool, random.log_uniform(64, max_bytes)));
        }
    };
    let counters = |stats: &Stats| [stats.allocations, stats.hits, stats.misses, stats.returns];
    let poll = || {
        let mut last = [root.stats(), child.stats()];
        (0..20_000).all(|_| {
            [&root, &child].into_iter().zip(&mut last).all(|(pool, last)| {
                let (before, now) = (std::mem::replace(last, pool.stats()), *last);
                counters(&before).iter().zip(counters(&now)).all(|(&before, now)| before <= now)
                    && now.live_buffers.abs_diff(1000) < 100
                    || (println!("{before:?}\n{now:?}"), false).1
            })
        })
    };
    thread::scope(|scope| {
        for (pool, max_bytes) in [(&root, 64), (&root, 4 * MIB), (&child, 64), (&child, 4 * MIB)] {
            scope.spawn(move || work(pool, max_bytes));
        }
        assert!((poll(), is_done.store(true, Relaxed)).0);
    });
}
