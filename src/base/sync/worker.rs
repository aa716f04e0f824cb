//! A thread that does some work whenever it is woken.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread::{self, Thread},
};

use portable_atomic::AtomicBool;

pub(crate) struct Worker {
    /// Waking the thread publishes a change.
    is_stopped: Arc<AtomicBool>,
    thread: Thread,
}

impl Worker {
    /// Starts a thread that calls `work` after each [`wake`](Self::wake), or once for several.
    pub(crate) fn start(work: impl Fn() + Send + 'static) -> io::Result<Self> {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let shared = Arc::clone(&is_stopped);
        let run = move || {
            while !shared.load(Relaxed) {
                thread::park();
                work();
            }
        };
        let thread = thread::Builder::new().name("tensorpool".into()).spawn(run)?;
        Ok(Self { is_stopped, thread: thread.thread().clone() })
    }

    /// This allocates nothing and takes no lock.
    pub(crate) fn wake(&self) {
        self.thread.unpark();
    }

    /// Lets the thread end, without waiting for it.
    pub(crate) fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
        self.wake();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}
