//! Flushing, among the threads of a pool that has no memory.

#![allow(unsafe_code)]

use testkit::threads::beside_sleepers;

use super::*;
use crate::{front_end::RunShape, pages::Address};

/// The threads of a pool that has no memory.
struct NoPool(Threads);

// SAFETY: as for a pool, whose threads share their states by the protocol in `state`.
unsafe impl Sync for NoPool {}

impl NoPool {
    fn new() -> Self {
        Self(Threads::new().unwrap())
    }

    /// Makes the calling thread active, and in the middle of a job.
    fn start_a_job(&self) {
        let shape = RunShape { page_bytes: 4096, max_bytes: 4096, colour_bytes: 0, pads: false };
        self.0.register(u64::MAX, || Template { pool: Address::NONE, shape, empty_closed: |_| () });
        self.0.activate(self.0.own().unwrap().id());
        self.0.tally().run_hit(4096, 4096);
    }

    fn count_flushed(&self, reach: Reach) -> usize {
        let mut count = 0;
        self.0.flush(reach, |_, _| count += 1);
        count
    }
}

impl Drop for NoPool {
    fn drop(&mut self) {
        self.0.close(|_| ());
    }
}

#[test]
fn a_flusher_that_stalls_keeps_only_one_thread_from_others() {
    let (pool, mut reached) = (NoPool::new(), Vec::new());
    let flush_twice = || {
        pool.0.flush(Reach::All, |_, _| reached.push(pool.count_flushed(Reach::All)));
    };
    beside_sleepers(4, || pool.start_a_job(), flush_twice);
    assert_eq!(reached, [3; 4]);
}

#[test]
fn a_busy_thread_is_flushed_only_at_a_limit() {
    let pool = NoPool::new();
    let poll = || {
        assert_eq!(pool.count_flushed(Reach::Idle), 1, "the first poll knows nothing");
        // As if the thread had done a quarter of an hour's worth of work since.
        let states = pool.0.read();
        let tally = states.others().next().unwrap().counters().shared_tally();
        for _ in 0..1_000_000 {
            tally.run_hit(4096, 4096);
        }
        assert_eq!(pool.count_flushed(Reach::Idle), 0);
        assert_eq!(pool.count_flushed(Reach::All), 1);
    };
    beside_sleepers(1, || pool.start_a_job(), poll);
}
