//! The budget, trimming, and what the process really holds.

use std::thread;

use tensorpool::{BlockPool, Buffer, Pool};
use testkit::{
    process::{ResidentPeak, isolated, isolated_on_linux, page_faults, resident_bytes, skip},
    trace::{RECORDED, Trace},
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn with_budget(bytes: usize) -> Pool {
    Pool::builder().max_bytes(bytes as u64).build().unwrap()
}

fn take(pool: &Pool, bytes: usize) -> Buffer<u8> {
    pool.scratch_of(bytes).unwrap_or_else(|error| panic!("{error}\n{}", pool.snapshot()))
}

fn written(pool: &Pool, bytes: usize) -> Buffer<u8> {
    let mut buffer = take(pool, bytes);
    buffer.fill(1);
    buffer
}

fn peak_mib(pool: &Pool) -> usize {
    (pool.stats().peak_reserved_bytes as usize).div_ceil(MIB)
}

/// Ninety buffers of 1 MiB, of which every other one is freed.
fn comb(pool: &Pool) -> Vec<Buffer<u8>> {
    let all: Vec<_> = (0..90).map(|_| take(pool, MIB)).collect();
    all.into_iter().step_by(2).collect()
}

#[test]
fn small_survivors_do_not_block_large_requests() {
    let pool = with_budget(100 * MIB);
    let _kept: Vec<_> = (0..10).map(|_| (drop(take(&pool, 60 * MIB)), take(&pool, MIB))).collect();
    assert!(peak_mib(&pool) <= 100);
}

#[test]
fn memory_moves_from_small_blocks_to_a_large_run_and_back() {
    let pool = with_budget(64 * MIB);
    for _ in 0..2 {
        let small: Vec<_> = std::iter::from_fn(|| pool.scratch(1024).ok()).collect();
        assert_eq!(small.len(), 64 * MIB / (4 * KIB));
        drop(small);
        drop(take(&pool, 63 * MIB));
    }
    assert_eq!(peak_mib(&pool), 64);
}

#[test]
fn scattered_free_pages_serve_one_large_request() {
    let pool = with_budget(100 * MIB);
    let _held = (comb(&pool), take(&pool, 40 * MIB), take(&pool, 15 * MIB));
    assert_eq!(peak_mib(&pool), 100);
}

#[test]
fn with_no_budget_holes_are_released_before_the_pool_exceeds_its_peak_by_a_third() {
    let pool = Pool::new();
    let _held = (comb(&pool), take(&pool, 40 * MIB));
    assert_eq!(peak_mib(&pool), 120 + 1);
}

#[test]
fn ever_larger_requests_reuse_the_same_pages() {
    let pool = Pool::new();
    (1..=100).for_each(|mib| drop(take(&pool, mib * MIB)));
    // On 32 bits they outgrow a segment, and only the retention rule applies.
    let most = if usize::BITS < 64 { 133 } else { 100 };
    assert!((100..=most).contains(&peak_mib(&pool)), "{}", pool.stats());
}

#[test]
fn the_last_page_of_a_budget_holds_a_smaller_slab() {
    let pool = with_budget(MIB);
    let _held = (take(&pool, MIB - 4 * KIB), take(&pool, 2 * KIB), take(&pool, 2 * KIB));
    assert!(pool.scratch(1).is_err());
}

#[test]
fn a_cap_releases_idle_pages_as_they_are_freed() {
    let pool = Pool::builder().max_idle_bytes(8 << 20).build().unwrap();
    for buffer in (0..40).map(|_| take(&pool, MIB)).collect::<Vec<_>>() {
        thread::spawn(|| drop(buffer)).join().unwrap();
        assert!(pool.stats().idle_bytes <= 8 << 20);
    }
    assert_eq!(pool.stats().reserved_bytes, 8 << 20);
    drop((0..10_000).map(|_| take(&pool, 4 * KIB)).collect::<Vec<_>>());
    assert!(pool.stats().idle_bytes <= 9 << 20, "{}", pool.stats());
}

#[test]
fn preallocated_memory_takes_no_page_fault() {
    isolated_on_linux(|| {
        let (pool, lens) = (Pool::new(), [1024, 1024, 100_000, 300_000]);
        pool.preallocate(&lens).unwrap();
        let mut buffers = lens.map(|len| pool.scratch(len).unwrap());
        // The first readings take faults of their own, as the C library's heap settles.
        let before = [(); 8].map(|()| page_faults())[7];
        buffers.iter_mut().for_each(|buffer| buffer.fill(1.0));
        assert_eq!(page_faults(), before);
    });
}

#[test]
fn trim_lowers_the_resident_size() {
    isolated(|| {
        let (pool, start) = (Pool::new(), resident_bytes().unwrap());
        let grown = || resident_bytes().unwrap().saturating_sub(start) as usize / MIB;
        let mut buffers: Vec<_> = (0..256).map(|_| written(&pool, 4 * MIB)).collect();
        assert!(grown() >= 1020);
        let survivor = buffers.remove(100);
        thread::scope(|scope| {
            buffers.into_iter().for_each(|buffer| drop(scope.spawn(|| drop(buffer)).join()))
        });
        let released_mib = pool.trim() >> 20;
        assert!(released_mib >= 1020 && pool.stats().reserved_bytes >> 20 == 4);
        // Most have a page more, for cache colouring, and the rest of each segment's last huge page is idle. With 32
        // bits there are many segments.
        assert!(released_mib <= 1022 || usize::BITS < 64, "{released_mib} MiB");
        assert!(grown() <= 8 && survivor.iter().all(|&byte| byte == 1), "{} MiB", grown());
        drop(survivor);
        assert_eq!((pool.trim() >> 20, pool.stats().reserved_bytes), (4, 0));
    });
}

#[test]
fn a_block_pool_touches_only_the_blocks_that_it_has_needed() {
    isolated(|| {
        let (pool, peak) = (BlockPool::new(MIB, 512).unwrap(), ResidentPeak::start());
        (0..2000).for_each(|_| pool.claim().unwrap().fill(1));
        assert!(peak.bytes().unwrap() < 4 << 20, "{:?}", peak.bytes());
    });
}

#[test]
fn tiny_pools_and_fresh_zeros_cost_few_pages() {
    isolated(|| {
        let peak = ResidentPeak::start();
        let _tiny: Vec<_> = (0..100)
            .map(|_| Pool::new())
            .map(|pool| (written(&pool, 100), written(&pool, 70_000), pool))
            .collect();
        let zeros = Pool::new().zeroed(64 * MIB).unwrap();
        assert!(
            zeros[zeros.len() / 2] == 0.0 && peak.bytes().unwrap() < 20 << 20,
            "{:?}",
            peak.bytes()
        );
    });
}

#[test]
fn the_resident_size_stays_near_the_budget() {
    isolated(|| {
        let (pool, peak) = (with_budget(32 * MIB), ResidentPeak::start());
        let mut random = testkit::random::Random(1);
        let mut held = Vec::new();
        for _ in 0..2000 {
            match pool.scratch_of::<u8>(random.log_uniform(KIB, 12 * MIB)) {
                Ok(mut buffer) => {
                    held.push((buffer.iter_mut().step_by(4096).for_each(|byte| *byte = 1), buffer))
                }
                Err(_) => drop(held.swap_remove(random.below(held.len()))),
            }
        }
        assert!(peak.bytes().unwrap() <= 37 << 20, "{:?}", peak.bytes());
    });
}

#[test]
fn dropped_pools_and_dead_threads_leave_nothing_behind() {
    isolated(|| {
        let lasting = Pool::new();
        let round = || {
            let pool = Pool::new();
            let outlives = written(&pool, 100 * KIB);
            thread::scope(|scope| {
                scope.spawn(|| drop((written(&pool, 64), written(&lasting, 64)))).join().unwrap()
            });
            drop((pool, outlives));
        };
        (0..100).for_each(|_| round());
        let (start, metadata) = (resident_bytes().unwrap(), lasting.stats().metadata_bytes);
        (0..5000).for_each(|_| round());
        assert!(resident_bytes().unwrap() < start + (1 << 20));
        assert_eq!(lasting.stats().metadata_bytes, metadata);
    });
}

#[test]
fn the_recorded_traces_reserve_little_more_than_they_use() {
    for name in RECORDED {
        let (trace, pool) = (Trace::recorded(name), Pool::new());
        if trace.peak_live_bytes > usize::MAX as u64 / 8 {
            skip(&format!("{name} needs more address space"));
            continue;
        }
        let [early, ratio] = [2, 18].map(|passes| {
            (0..passes).for_each(|_| trace.replay(|bytes| take(&pool, bytes), drop));
            pool.stats().peak_reserved_bytes as f64 / trace.peak_live_bytes as f64
        });
        assert!(
            ratio <= 1.36 && ratio < early + 0.02 && pool.stats().hit_rate() > 0.99,
            "{name}: {early:.2}, then {ratio:.2}\n{}",
            pool.stats()
        );
    }
}
