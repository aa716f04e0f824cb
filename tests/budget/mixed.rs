//! Every operation at random, on several threads. `TENSORPOOL_SEEDS` says how many programs to try.

use std::{env, thread};

use tensorpool::{Buffer, Pool};
use testkit::{process::isolated, random::Random};

use crate::{KIB, MIB, Watch, mapping_count, resident_vector, with_budget, written};

const BUDGET_BYTES: usize = 48 * MIB;
const THREADS: u64 = 3;
const MAX_HELD: usize = 400_000;
const MAX_POOLS: usize = 2000;

/// What one thread holds. Its vectors never grow, so all that becomes resident is the pool's.
struct Worker {
    held: Vec<Buffer<u8>>,
    pools: Vec<Pool>,
}

impl Worker {
    fn run(&mut self, root: &Pool, random: &mut Random) {
        self.pools.push(root.clone());
        for _ in 0..150 {
            self.step(random);
        }
        self.pools.clear();
    }

    fn step(&mut self, random: &mut Random) {
        // Half of all steps are on the root.
        let pool = self.pools[random.below(2) * random.below(self.pools.len())].clone();
        let (bytes, count) = (random.log_uniform(16, 8 * MIB), random.log_uniform(1, 100_000));
        let new_buffers = count.min(MAX_HELD - self.held.len());
        let new_pools = (count / 100 + 1).min(MAX_POOLS - self.pools.len());
        match random.below(10) {
            0 | 1 => self.held.extend((0..new_buffers).map_while(|_| written(&pool, bytes))),
            2 => self.held.extend(
                (0..new_buffers.min(20)).map_while(|_| pool.zeroed_aligned(bytes, 4096).ok()),
            ),
            3 => self.grow_some(count.min(100), random),
            4 => {
                let one_in = random.log_uniform(2, 100);
                self.held.retain(|_| random.below(one_in) == 0);
            }
            5 => self
                .pools
                .extend((0..new_pools).map_while(|_| pool.child("child", 4 * bytes as u64).ok())),
            6 => {
                let quota =
                    || pool.try_quota(2 * bytes as u64).ok().map(|quota| Pool::clone(&quota));
                self.pools.extend((0..new_pools).map_while(|_| quota()));
            }
            7 => self.pools.truncate(1 + random.below(self.pools.len())),
            8 => {
                for buffer in self.held.iter_mut().rev().take(count.min(100)) {
                    buffer.truncate(buffer.len() / 2);
                    buffer.shrink_to_fit();
                }
            }
            _ => match random.below(4) {
                0 => _ = pool.trim(),
                1 => _ = pool.trim_to(bytes as u64),
                2 => _ = pool.preallocate(&[bytes / 4; 3]),
                _ => self.held.clear(),
            },
        }
    }

    /// Grows the newest buffers side by side.
    fn grow_some(&mut self, count: usize, random: &mut Random) {
        let step_bytes = random.log_uniform(64, 512 * KIB);
        for _ in 0..random.log_uniform(1, 100) {
            for buffer in self.held.iter_mut().rev().take(count) {
                if buffer.resize(buffer.len() + step_bytes, 1).is_err() {
                    return;
                }
            }
        }
    }
}

#[test]
fn any_mix_of_operations_stays_within_the_budget() {
    isolated(|| {
        let seeds: u64 = env::var("TENSORPOOL_SEEDS").map_or(8, |seeds| seeds.parse().unwrap());
        let new_worker =
            |_| Worker { held: resident_vector(MAX_HELD), pools: resident_vector(MAX_POOLS) };
        let mut workers: Vec<Worker> = (0..THREADS).map(new_worker).collect();
        let (watch, start_mappings) = (Watch::start(), mapping_count());
        let pool = with_budget(BUDGET_BYTES);
        for seed in 0..seeds {
            thread::scope(|scope| {
                for (worker, index) in workers.iter_mut().zip(0..) {
                    let pool = &pool;
                    scope.spawn(move || worker.run(pool, &mut Random(seed * THREADS + index)));
                }
            });
            println!("seed {seed}");
            watch.assert_peak_within(BUDGET_BYTES);
            assert!(mapping_count() < start_mappings + 2000, "{}", mapping_count());
            // The survivors of one thread are freed by another.
            workers.rotate_left(1);
        }
        for worker in &mut workers {
            worker.held.clear();
        }
        pool.trim();
        assert_eq!((pool.stats().reserved_bytes, pool.stats().live_buffers), (0, 0));
        assert!(watch.grown_bytes() < 4 << 20, "{}\n{}", watch.grown_bytes(), pool.stats());
        assert!(mapping_count() < start_mappings + 40, "{}", mapping_count());
    });
}
