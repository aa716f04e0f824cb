//! Threads come and go with encoders that reuse intermediates, while others upload and trim.
//! `TENSORPOOL_SOAK_SECONDS` makes it longer.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use testkit::random::Random;

use super::*;

const THREADS: u64 = 16;
const PHASES: u32 = 5;

/// Passes an upload through a chain of intermediates, with other uploads before the submit.
fn job(pool: &GpuPool, seed: u64) {
    let mut random = Random(seed);
    let values = vec![seed as u32; random.log_uniform(1, 100_000)];
    let mut encoder = pool.encoder();
    let mut last = encoder.temp_of::<u32>(values.len());
    encoder.copy(&pool.copied(&values).unwrap(), &last).unwrap();
    for _ in 0..random.below(6) {
        let next = encoder.temp_of(values.len());
        encoder.copy(&std::mem::replace(&mut last, next), &last).unwrap();
        drop(pool.copied(&vec![u32::MAX; values.len()]).unwrap());
    }
    match random.below(20) {
        0 => _ = pool.trim(),
        1 => return,
        _ => {}
    }
    assert!(encoder.commit_and_read(&last).wait().unwrap() == values, "job {seed}");
}

#[test]
fn results_stay_right_and_metadata_flat() {
    let seconds = env::var("TENSORPOOL_SOAK_SECONDS").map_or(1, |seconds| seconds.parse().unwrap());
    let ((_device, pool), mut seeds) = (noop_pool(256), (0..).step_by(10));
    let tenant = pool.child("tenant", 1 << 30).unwrap();
    let phase = |_| {
        let end = Instant::now() + Duration::from_secs(seconds) / PHASES;
        while Instant::now() < end {
            thread::scope(|scope| {
                for (thread, first) in (0..THREADS).zip(&mut seeds) {
                    let pool = if thread % 2 == 0 { &pool } else { &tenant };
                    scope.spawn(move || {
                        for seed in first..first + 10 {
                            job(pool, seed);
                        }
                    });
                }
            });
        }
        pool.trim();
        assert_eq!((pool.stats().reserved_bytes, tenant.stats().live_buffers), (0, 0));
        pool.stats().metadata_bytes
    };
    let metadata_bytes: Vec<u64> = (0..PHASES).map(phase).collect();
    assert!(metadata_bytes[4] <= metadata_bytes[1] + MIB as u64, "{metadata_bytes:?}");
}
