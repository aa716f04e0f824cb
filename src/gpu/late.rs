//! A browser's errors, which come after the call that caused them has returned.
//!
//! Each is logged when it comes, and stands until somebody takes it: the read-back that it belongs to,
//! or a check of the pool. Meanwhile it fails every submit and read-back, since those could show memory
//! that the failed commands were meant to overwrite.

use std::{
    collections::VecDeque,
    mem,
    ops::Range,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    task::{Context, Poll, Wake, Waker},
};

use super::GpuError;

type Report = Pin<Box<dyn Future<Output = Option<GpuError>> + Send>>;

/// Calls are numbered in the order in which they were made.
#[derive(Default)]
pub(super) struct LateErrors(Mutex<State>);

#[derive(Default)]
struct State {
    answered: u64,
    unanswered: VecDeque<Report>,
    standing: Vec<(u64, GpuError)>,
    /// For each verdict with unanswered calls, where they end, and its first error.
    watchers: Vec<(u64, Arc<OnceLock<GpuError>>)>,
    waiters: Vec<Waker>,
}

impl LateErrors {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn expect(self: &Arc<Self>, report: Report) {
        self.state().unanswered.push_back(report);
        self.wake_by_ref();
    }

    /// The number that the next call gets.
    pub(super) fn next_call(&self) -> u64 {
        let state = self.state();
        state.answered + state.unanswered.len() as u64
    }

    /// Fails while an error stands.
    pub(super) fn check(&self) -> Result<(), GpuError> {
        self.state().standing.first().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    /// Starts to watch all calls so far. Those from `first_own` on are the caller's to take.
    pub(super) fn verdict(self: &Arc<Self>, first_own: u64) -> Verdict {
        let (own, first) = (first_own..self.next_call(), Arc::new(OnceLock::new()));
        _ = self.check().map_err(|error| first.set(error));
        let mut state = self.state();
        if state.answered < own.end {
            state.watchers.push((own.end, Arc::clone(&first)));
        }
        Verdict { errors: Arc::clone(self), own, first }
    }
}

/// The first error of some calls. It gets that even if somebody else takes it.
pub(super) struct Verdict {
    errors: Arc<LateErrors>,
    own: Range<u64>,
    first: Arc<OnceLock<GpuError>>,
}

impl Verdict {
    pub(super) fn poll(&self, waker: &Waker) -> Poll<Result<(), GpuError>> {
        let mut state = self.errors.state();
        if state.answered < self.own.end {
            state.waiters.push(waker.clone());
            return Poll::Pending;
        }
        state.standing.retain(|(call, _)| !self.own.contains(call));
        Poll::Ready(self.first.get().cloned().map_or(Ok(()), Err))
    }
}

/// Reports wake this and not a task, so they are collected whether or not anybody waits.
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
                state.watchers.iter().for_each(|(_, first)| _ = first.set(error.clone()));
                state.standing.push((call, error));
            }
            state.watchers.retain(|&(end, _)| call + 1 < end);
        }
        let waiters = mem::take(&mut state.waiters);
        drop(state);
        waiters.into_iter().for_each(Waker::wake);
    }
}
