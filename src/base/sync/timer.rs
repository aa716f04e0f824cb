//! A thread that does some work again and again.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use portable_atomic::AtomicU64;

/// In place of a period.
const STOPPED: u64 = 0;

pub(crate) struct Timer {
    /// Waking the thread publishes a change.
    period_nanoseconds: Arc<AtomicU64>,
    thread: Thread,
}

fn nanoseconds(period: Duration) -> u64 {
    period.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Timer {
    /// Starts a thread that calls `work` each time a whole `period`, which is not zero, has passed since
    /// it last returned.
    pub(crate) fn start(
        period: Duration,
        mut work: impl FnMut() + Send + 'static,
    ) -> io::Result<Self> {
        let period_nanoseconds = Arc::new(AtomicU64::new(nanoseconds(period)));
        let shared = Arc::clone(&period_nanoseconds);
        let run = move || {
            let mut since = Instant::now();
            loop {
                let period = shared.load(Relaxed);
                if period == STOPPED {
                    return;
                }
                match Duration::from_nanos(period).checked_sub(since.elapsed()) {
                    Some(left) => thread::park_timeout(left),
                    None => {
                        work();
                        since = Instant::now();
                    }
                }
            }
        };
        let thread = thread::Builder::new().name("tensorpool".into()).spawn(run)?;
        Ok(Self { period_nanoseconds, thread: thread.thread().clone() })
    }

    pub(crate) fn set_period(&self, period: Duration) {
        self.set(nanoseconds(period));
    }

    /// Lets the thread end, without waiting for it.
    pub(crate) fn stop(&self) {
        self.set(STOPPED);
    }

    fn set(&self, period_nanoseconds: u64) {
        self.period_nanoseconds.store(period_nanoseconds, Relaxed);
        self.thread.unpark();
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.stop();
    }
}
