//! A browser's errors, which come after the call that caused them has returned.
//!
//! An error is logged when it arrives, and kept until it is taken, either by the read-back that it
//! belongs to or by the pool's `check`. Until then every submit and read-back fails, because they could
//! expose memory that the failed commands were meant to overwrite.

use std::{
    collections::VecDeque,
    mem,
    ops::Range,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    task::{Context, Poll, Wake, Waker},
};

use super::GpuError;

/// The browser's answer for one call: its error, or `None` if it succeeded.
type Report = Pin<Box<dyn Future<Output = Option<GpuError>> + Send>>;

/// The outcomes of a device's guarded calls, which are numbered in the order in which they were made.
#[derive(Default)]
pub(super) struct LateErrors(Mutex<State>);

#[derive(Default)]
struct State {
    /// How many calls have been answered, which is also the number of the first in `unanswered`.
    answered: u64,
    unanswered: VecDeque<Report>,
    untaken: Vec<CallError>,
    watchers: Vec<Watcher>,
    waiters: Vec<Waker>,
}

struct CallError {
    call: u64,
    error: GpuError,
}

/// Where to record an error for an `ErrorWatch` that still has unanswered calls.
struct Watcher {
    /// The number after that of the last watched call.
    end_call: u64,
    first_error: Arc<OnceLock<GpuError>>,
}

impl LateErrors {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Registers the report of the call that was just made.
    pub(super) fn expect(self: &Arc<Self>, report: Report) {
        self.state().unanswered.push_back(report);
        self.wake_by_ref();
    }

    /// The number that the next call gets.
    pub(super) fn next_call(&self) -> u64 {
        let state = self.state();
        state.answered + state.unanswered.len() as u64
    }

    /// Fails with the oldest error that has not been taken.
    pub(super) fn check(&self) -> Result<(), GpuError> {
        match self.state().untaken.first() {
            Some(oldest) => Err(oldest.error.clone()),
            None => Ok(()),
        }
    }

    /// Watches all calls made so far. The watch takes the errors of calls from `first_own_call` on, and
    /// only reports those of earlier calls.
    pub(super) fn watch(self: &Arc<Self>, first_own_call: u64) -> ErrorWatch {
        let own_calls = first_own_call..self.next_call();
        let first_error = Arc::new(OnceLock::new());
        if let Err(error) = self.check() {
            _ = first_error.set(error);
        }
        let mut state = self.state();
        if state.answered < own_calls.end {
            state
                .watchers
                .push(Watcher { end_call: own_calls.end, first_error: Arc::clone(&first_error) });
        }
        ErrorWatch { errors: Arc::clone(self), own_calls, first_error }
    }
}

/// Waits for a set of calls to be answered, and yields their first error. It sees that error even if
/// another watch takes it.
pub(super) struct ErrorWatch {
    errors: Arc<LateErrors>,
    own_calls: Range<u64>,
    first_error: Arc<OnceLock<GpuError>>,
}

impl ErrorWatch {
    pub(super) fn poll(&self, waker: &Waker) -> Poll<Result<(), GpuError>> {
        let mut state = self.errors.state();
        if state.answered < self.own_calls.end {
            state.waiters.push(waker.clone());
            return Poll::Pending;
        }
        state.untaken.retain(|untaken| !self.own_calls.contains(&untaken.call));
        match self.first_error.get() {
            Some(error) => Poll::Ready(Err(error.clone())),
            None => Poll::Ready(Ok(())),
        }
    }
}

/// `LateErrors` is itself the waker of its reports, so they are collected even when no task awaits them.
impl Wake for LateErrors {
    fn wake(self: Arc<Self>) {
        let waker = Waker::from(Arc::clone(&self));
        let mut state = self.state();
        while let Some(report) = state.unanswered.front_mut()
            && let Poll::Ready(error) = report.as_mut().poll(&mut Context::from_waker(&waker))
        {
            let call = state.answered;
            state.unanswered.pop_front();
            state.answered += 1;
            if let Some(error) = error {
                log::error!("{error}");
                for watcher in &state.watchers {
                    _ = watcher.first_error.set(error.clone());
                }
                state.untaken.push(CallError { call, error });
            }
            state.watchers.retain(|watcher| call + 1 < watcher.end_call);
        }
        let waiters = mem::take(&mut state.waiters);
        drop(state);
        for waiter in waiters {
            waiter.wake();
        }
    }
}
