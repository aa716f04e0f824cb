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
    sync::{Arc, Mutex, MutexGuard, PoisonError},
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

    /// Waits for the calls before the end of `own`, gives the first of their errors, and takes those
    /// of `own`.
    pub(super) fn poll(&self, own: Range<u64>, waker: &Waker) -> Poll<Result<(), GpuError>> {
        let mut state = self.state();
        if state.answered < own.end {
            state.waiters.push(waker.clone());
            return Poll::Pending;
        }
        let first = state.standing.first().filter(|(call, _)| *call < own.end).cloned();
        state.standing.retain(|(call, _)| !own.contains(call));
        Poll::Ready(first.map_or(Ok(()), |(_, error)| Err(error)))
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
                state.standing.push((call, error));
            }
        }
        let waiters = mem::take(&mut state.waiters);
        drop(state);
        waiters.into_iter().for_each(Waker::wake);
    }
}
