//! Jobs whose quotas grow, on several threads, with timeouts and with buffers that outlive them.

use std::{thread, time::Duration};

use tensorpool::Pool;
use testkit::{process::isolated, random::Random};

use crate::{KIB, MIB, Watch, with_budget, written};

const BUDGET_BYTES: usize = 32 * MIB;

/// Runs one job, and says whether it was patient enough to start.
fn run_job(tenant: &Pool, random: &mut Random) -> bool {
    let max_bytes = random.log_uniform(64 * KIB, 12 * MIB) / (8 * KIB) * (8 * KIB);
    let patience = [Duration::from_micros(200), Duration::MAX][random.below(4).min(1)];
    let Ok(quota) = tenant.growing_quota_blocking(0, max_bytes as u64, patience) else {
        assert!(patience < Duration::MAX);
        return false;
    };
    let mut caches = [(); 2].map(|()| quota.growing_buffer::<u8>().unwrap());
    let step_bytes = random.log_uniform(3 * KIB, 256 * KIB);
    for len in (0..=max_bytes / 2).step_by(step_bytes) {
        for cache in &mut caches {
            cache.resize_blocking(len, 1).unwrap();
        }
        match random.below(20) {
            0 => _ = quota.grow_blocking(MIB as u64, Duration::from_micros(100)),
            1 => _ = quota.shrink(u64::MAX),
            2 => drop(written(tenant, step_bytes)),
            _ => {}
        }
    }
    let survivors = caches.map(|cache| cache.into_buffer());
    drop((quota, survivors));
    true
}

#[test]
fn every_job_finishes_within_the_budget() {
    isolated(|| {
        let (watch, pool) = (Watch::start(), with_budget(BUDGET_BYTES));
        let capped = pool.child("capped", 16 << 20).unwrap();
        let assured = pool.child_with_minimum("assured", 8 << 20, 24 << 20).unwrap();
        let nested = capped.child_with_minimum("nested", 2 << 20, u64::MAX).unwrap();
        let tenants = [&pool, &capped, &assured, &nested];
        let work = |seed: u64| {
            let mut random = Random(seed);
            (0..100).filter(|_| run_job(tenants[random.below(4)], &mut random)).count()
        };
        let finished: usize = thread::scope(|scope| {
            let workers: Vec<_> = (0..12).map(|seed| scope.spawn(move || work(seed))).collect();
            workers.into_iter().map(|worker| worker.join().unwrap()).sum()
        });
        let stats = pool.stats();
        assert!(finished > 800 && stats.waits > 0, "{finished}\n{stats}");
        assert_eq!((stats.set_aside_bytes, stats.held_back_bytes, stats.live_buffers), (0, 0, 0));
        watch.assert_peak_within(BUDGET_BYTES);
    });
}
