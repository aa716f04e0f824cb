//! 64 threads come and go, free each other's buffers, wait for quotas, trim and read statistics, while
//! memory stays flat. `TENSORPOOL_SOAK_SECONDS` makes it longer.

use std::{
    collections::VecDeque,
    env,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use tensorpool::{AllocAccount, Buffer, Pool, PoolAlloc};
use testkit::{balance::assert_empty, process::resident_bytes, random::Random};

const THREADS: usize = 64;
const PHASES: u32 = 10;
const MIB: u64 = 1 << 20;
const MAX_LEN: usize = 200_000;
const BUDGET: u64 = 128 * MIB;
const PATIENCE: Duration = Duration::from_secs(60);

#[global_allocator]
static ALLOC: PoolAlloc = PoolAlloc::new();

type Exchange = [Mutex<Option<Buffer<u32>>>; 256];

fn check(buffer: Option<Buffer<u32>>) {
    assert!(buffer.is_none_or(|buffer| buffer[1..] == buffer[..buffer.len() - 1]), "corrupted");
}

/// Passes buffers of `pool` to other threads. Under a limit some are refused.
fn trade(pool: &Pool, exchange: &Exchange, seed: u32) {
    let (mut random, mut own) = (Random(seed.into()), [const { None }; 8]);
    for step in 0..random.below(400) as u32 {
        let len = random.log_uniform(2, MAX_LEN);
        let buffer = match step % 8 {
            0 | 4 => pool.zeroed_of(len),
            1 => pool.copied(&vec![step; len]),
            _ => pool.scratch_of(len),
        };
        let Ok(mut buffer) = buffer.inspect_err(|error| assert!(error.can_retry())) else {
            continue;
        };
        assert!(step % 4 != 0 || (buffer[0] == 0 && buffer[1..] == buffer[..len - 1]));
        buffer.fill(seed << 9 | step);
        check(match random.below(2) {
            0 => own[random.below(8)].replace(buffer),
            _ => exchange[random.below(256)].lock().unwrap().replace(buffer),
        });
        match random.below(1000) {
            0 => _ = pool.trim(),
            1 => _ = pool.trim_to(8 * MIB),
            2 => _ = pool.snapshot(),
            3..20 => assert!(pool.stats().live_bytes < 1024 * MIB),
            _ => {}
        }
    }
    for buffer in own {
        check(buffer);
    }
}

/// Waits for a quota, and grows two caches in it. Nothing may be refused.
fn serve(pool: &Pool, seed: u32) {
    let steps = Random(seed.into()).log_uniform(2, 300);
    let cost = 2 * pool.cost_of(steps as u64 * 4000);
    let quota = pool.quota_blocking(cost, PATIENCE).unwrap();
    let mut caches = [(); 2].map(|()| quota.with_capacity(1000).unwrap());
    for step in 0..2 * steps {
        caches[step % 2].try_extend([seed; 1000]).unwrap();
    }
    for cache in caches {
        check(Some(cache));
    }
}

/// Starts small, and grows a cache in steps that may wait.
fn serve_growing(pool: &Pool, seed: u32) {
    let steps = Random(seed.into()).log_uniform(2, 600);
    let quota =
        pool.growing_quota_blocking(0, pool.cost_of(steps as u64 * 4000), PATIENCE).unwrap();
    let mut cache = quota.growing_buffer().unwrap();
    for _ in 0..steps {
        cache.extend_from_slice_blocking(&[seed; 1000]).unwrap();
    }
    check(Some(cache.into_buffer()));
}

/// Waits for a quota of the global allocator, and at times overdraws it.
fn serve_vectors(tenant: &AllocAccount, seed: u32) {
    let mut random = Random(seed.into());
    let quota = tenant.quota_blocking(2 * MIB, PATIENCE).unwrap();
    let mut values = quota.run(|| vec![seed; random.log_uniform(2000, MAX_LEN)]);
    values.resize(random.log_uniform(2000, 4 * MAX_LEN), seed);
    assert!(values.iter().all(|&value| value == seed));
}

fn is_trimmed(pool: &Pool) -> bool {
    thread::sleep(Duration::from_millis(1));
    pool.trim();
    pool.stats().reserved_bytes == 0
}

/// A pool with no limit, one with all of them, and a child of that one; and a child of the global allocator.
struct Pools([Pool; 3], AllocAccount);

impl Pools {
    fn new() -> Self {
        let limits = Pool::builder().max_bytes(BUDGET).max_idle_bytes(BUDGET / 4);
        let limited = limits.release_after(Duration::from_millis(50)).build().unwrap();
        let tenant = limited.child_with_minimum("tenant", MIB, BUDGET / 16).unwrap();
        Self([Pool::new(), tenant, limited], ALLOC.child("vectors", 8 * MIB).unwrap())
    }

    fn work(&self, exchange: &Exchange, seed: u32) {
        match seed as usize % 6 {
            3 => serve(&self.0[2], seed),
            4 => serve_growing(&self.0[2], seed),
            5 => serve_vectors(&self.1, seed),
            index => trade(&self.0[index], exchange, seed),
        }
    }
}

#[test]
fn memory_stays_flat() {
    let seconds = env::var("TENSORPOOL_SOAK_SECONDS").map_or(3, |seconds| seconds.parse().unwrap());
    let (pools, exchange) = (&Pools::new(), &[const { Mutex::new(None) }; 256]);
    let (Pools([pool, tenant, limited], vectors), mut seeds) = (pools, 0..);
    let mut phase = |number: u32| {
        let (end, mut peak) = (Instant::now() + Duration::from_secs(seconds) / PHASES, 0);
        thread::scope(|scope| {
            let mut start =
                || seeds.next().map(|seed| scope.spawn(move || pools.work(exchange, seed)));
            let mut threads: VecDeque<_> = (0..THREADS).filter_map(|_| start()).collect();
            while let Some(oldest) = threads.pop_front() {
                oldest.join().unwrap();
                peak = resident_bytes().unwrap_or(0).max(peak);
                if Instant::now() < end {
                    threads.extend(start());
                }
            }
        });
        for slot in exchange.iter() {
            check(slot.lock().unwrap().take());
        }
        assert_empty(pool);
        // The timer's thread may be holding some pages.
        assert!(
            (0..1000).any(|_| is_trimmed(limited)),
            "{}\n{}",
            limited.stats(),
            limited.snapshot()
        );
        assert_eq!((limited.stats().set_aside_bytes, tenant.stats().reserved_bytes), (0, 0));
        assert_eq!((limited.stats().held_back_bytes, vectors.stats().live_bytes), (0, 0));
        ALLOC.trim();
        let (stats, resting) = (pool.stats(), resident_bytes().unwrap_or(0));
        let metadata_bytes = stats.metadata_bytes + limited.stats().metadata_bytes;
        println!(
            "phase {number}: {} allocations; resident {} MiB at the peak, {} MiB at rest; metadata {} KiB",
            stats.allocations,
            peak / MIB,
            resting / MIB,
            metadata_bytes >> 10
        );
        (resting, metadata_bytes)
    };
    let phases: Vec<(u64, u64)> = (0..PHASES).map(&mut phase).collect();
    let (early, late) = (phases[2], phases[PHASES as usize - 1]);
    assert!(late.1 <= early.1 + 2 * MIB, "metadata grew: {phases:?}");
    assert!(pool.stats().peak_reserved_bytes <= 256 * MIB, "{}", pool.stats());
    assert!(limited.stats().peak_reserved_bytes <= BUDGET && ALLOC.stats().allocations > 0);
    // An emulator or a sanitizer has memory of its own.
    if env::var_os("TENSORPOOL_NOT_NATIVE").is_none() {
        assert!(late.0 <= early.0 + 8 * MIB, "the resident size grew: {phases:?}");
    }
}
