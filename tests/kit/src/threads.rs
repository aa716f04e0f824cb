//! Threads in a known state.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Barrier,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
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
            scope.spawn(|| {
                let outcome = catch_unwind(AssertUnwindSafe(&each));
                barrier.wait();
                finish(outcome)
            });
        }
        barrier.wait();
        finish(catch_unwind(AssertUnwindSafe(meanwhile)));
    });
}

/// Runs `body` on a thread of its own, and fails if that is still going after a minute.
pub fn without_hanging(body: impl FnOnce() + Send + 'static) {
    let (alive, ended) = mpsc::channel::<()>();
    let worker = thread::spawn(move || {
        body();
        drop(alive);
    });
    assert_ne!(ended.recv_timeout(Duration::from_secs(60)), Err(RecvTimeoutError::Timeout));
    worker.join().unwrap_or_else(|panic| resume_unwind(panic));
}
