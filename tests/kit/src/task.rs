//! Futures that are polled by hand, and only when they have been woken, so that a lost wake-up shows.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake},
};

/// A waker that only notes that it was woken.
#[derive(Default)]
pub struct Flag(pub AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// A future with a waker of its own.
pub struct Task<'a, T> {
    future: Pin<Box<dyn Future<Output = T> + 'a>>,
    is_woken: Arc<Flag>,
}

impl<'a, T> Task<'a, T> {
    /// A task that has yet to be polled.
    pub fn new(future: impl Future<Output = T> + 'a) -> Self {
        Self { future: Box::pin(future), is_woken: Arc::new(Flag(true.into())) }
    }

    /// A task that has been polled, and has had to wait.
    #[track_caller]
    pub fn pending(future: impl Future<Output = T> + 'a) -> Self {
        let mut task = Self::new(future);
        assert!(task.run().is_none(), "it did not wait");
        task
    }

    /// Whether it is due to be polled.
    pub fn is_woken(&self) -> bool {
        self.is_woken.0.load(Relaxed)
    }

    /// Polls it once, if it has been woken.
    pub fn step(&mut self) -> Option<T> {
        if !self.is_woken.0.swap(false, Relaxed) {
            return None;
        }
        let waker = Arc::clone(&self.is_woken).into();
        match self.future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    /// Polls it until it ends or has to wait.
    pub fn run(&mut self) -> Option<T> {
        while self.is_woken() {
            if let Some(output) = self.step() {
                return Some(output);
            }
        }
        None
    }
}

/// Lets other tasks run.
pub async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
