//! What a pool holds follows its use, and does not grow with time.

use std::{sync::mpsc, thread};

use tensorpool::Pool;
use testkit::{process::isolated, random::Random};

use crate::{KIB, MIB, Watch, mapping_count, written};

#[test]
fn a_loop_that_doubles_a_buffer_and_keeps_a_copy_adds_no_mappings() {
    isolated(|| {
        let (pool, mut kept, mut marks) = (Pool::new(), Vec::with_capacity(300), Vec::new());
        for round in 1..=300 {
            let mut buffer = pool.scratch_of::<u8>(40 * MIB).unwrap();
            buffer[..MIB].fill(1);
            kept.push(pool.copied(&buffer[..70_000]).unwrap());
            buffer.try_reserve(40 * MIB).unwrap();
            assert_eq!(buffer[MIB - 1], 1);
            drop(buffer);
            if round % 100 == 0 {
                marks.push((mapping_count(), pool.stats().metadata_bytes));
            }
        }
        let (first, last) = (marks[0], marks[2]);
        assert!(last.0 < first.0 + 20 && last.1 < first.1 + (200 << 10), "{marks:?}");
    });
}

/// Not under an emulator, which takes gigabytes to keep track of so much address space.
#[test]
fn refused_growth_leaves_no_bookkeeping() {
    isolated(|| {
        let (pool, mut kept) = (Pool::builder().max_bytes(1 << 50).build().unwrap(), Vec::new());
        let vast_bytes = usize::try_from(crate::refusals::beyond_the_machine());
        let (Ok(vast_bytes), true) = (vast_bytes, crate::refusals::refuses_vast_requests()) else {
            return testkit::process::skip("the system grants any request");
        };
        for _ in 0..10 {
            let mut buffer = written(&pool, 4 * MIB).unwrap();
            assert!(!buffer.try_reserve(vast_bytes).unwrap_err().can_retry());
            buffer.try_reserve(4 * MIB).unwrap();
            kept.push(buffer);
        }
        drop(kept);
        pool.trim();
        assert!(pool.stats().metadata_bytes < 512 << 10, "{}", pool.stats());
    });
}

#[test]
fn an_idle_cap_holds_for_small_buffers_that_are_freed_at_random() {
    for (cap_bytes, through_a_child) in
        [(1 << 20, false), (4 << 20, false), (16 << 20, false), (1 << 20, true)]
    {
        let (root, mut random) =
            (Pool::builder().max_idle_bytes(cap_bytes).build().unwrap(), Random(1));
        let child_count = if through_a_child { 100 } else { 0 };
        let mut pools: Vec<Pool> =
            (0..child_count).map(|_| root.child("child", u64::MAX).unwrap()).collect();
        pools.push(root.clone());
        let allocate = |pool: &Pool| pool.scratch_of::<u8>(64 + random.below(1984)).unwrap();
        let mut held: Vec<_> = pools.iter().cycle().take(200_000).map(allocate).collect();
        while !held.is_empty() {
            held.swap_remove(random.below(held.len()));
        }
        assert!(root.stats().idle_bytes <= cap_bytes, "{}", root.stats());
    }
}

#[test]
fn workers_that_take_turns_share_one_peak() {
    isolated(|| {
        let (pool, watch) = (Pool::new(), Watch::start());
        let (done, job_is_done) = mpsc::channel();
        let start_worker = |seed| {
            let (pool, done, (turn, turns)) = (pool.clone(), done.clone(), mpsc::channel());
            thread::spawn(move || {
                let mut random = Random(seed);
                for () in turns {
                    let job: Vec<_> =
                        (0..64).map(|_| written(&pool, 512 * KIB + random.below(MIB))).collect();
                    drop(job);
                    done.send(()).unwrap();
                }
            });
            turn
        };
        let workers: Vec<_> = (0..64).map(start_worker).collect();
        for worker in workers.iter().cycle().take(3 * 64) {
            worker.send(()).unwrap();
            job_is_done.recv().unwrap();
        }
        assert!(
            watch.peak.bytes().unwrap() < 100 << 20,
            "{:?}\n{}",
            watch.peak.bytes(),
            pool.stats()
        );
    });
}
