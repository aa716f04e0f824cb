//! Threads in a known state.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Barrier,
    thread,
};

/// Runs `each` on `count` threads, and then `meanwhile` while they are asleep and still alive.
pub fn beside_sleepers(count: usize, each: impl Fn() + Sync, meanwhile: impl FnOnce()) {
    let barrier = Barrier::new(count + 1);
    // A panic must not leave the others at the barrier.
    let finish = |outcome: thread::Result<()>| {
        barrier.wait();
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    };
    thread::scope(|scope| {
        for _ in 0..count {
            scope.spawn(|| finish((catch_unwind(AssertUnwindSafe(&each)), barrier.wait()).0));
        }
        barrier.wait();
        finish(catch_unwind(AssertUnwindSafe(meanwhile)));
    });
}
