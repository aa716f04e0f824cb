//! A mutex that is one atomic word, as std's is.
//!
//! loom's own hides what the queue must survive. It blocks a thread that is about to `try_lock` when another
//! takes the lock, it never switches threads at an unlock, and its `try_lock` never finds an outdated value.

use std::{
    mem,
    ops::{Deref, DerefMut},
    sync::{
        self, LockResult, TryLockError, TryLockResult,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
};

use loom::thread::{self, Thread};

use super::AtomicU32;

const FREE: u32 = 0;
const TAKEN: u32 = 1;

/// std's mutexes are invisible to loom, and never contended. They only make this `Sync`.
pub(crate) struct Mutex<T> {
    word: AtomicU32,
    sleepers: sync::Mutex<Vec<Thread>>,
    value: sync::Mutex<T>,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { word: AtomicU32::new(FREE), sleepers: Vec::new().into(), value: value.into() }
    }

    pub(crate) fn lock(&self) -> LockResult<Guard<'_, T>> {
        while self.word.compare_exchange(FREE, TAKEN, Acquire, Relaxed).is_err() {
            // loom switches threads only as an operation starts, so no unlock comes before this sleep.
            self.sleepers.lock().unwrap().push(thread::current());
            thread::park();
        }
        Ok(self.guard())
    }

    /// It fails for the thread that has the lock, as for any other.
    pub(crate) fn try_lock(&self) -> TryLockResult<Guard<'_, T>> {
        match self.word.fetch_update(Acquire, Relaxed, |word| (word == FREE).then_some(TAKEN)) {
            Ok(_) => Ok(self.guard()),
            Err(_) => Err(TryLockError::WouldBlock),
        }
    }

    fn guard(&self) -> Guard<'_, T> {
        Guard { value: self.value.try_lock().expect("two owners"), _unlock: Unlock(self) }
    }
}

pub(crate) struct Guard<'a, T> {
    value: sync::MutexGuard<'a, T>,
    /// Last, so that the value is free before another thread can run.
    _unlock: Unlock<'a, T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

struct Unlock<'a, T>(&'a Mutex<T>);

impl<T> Drop for Unlock<'_, T> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.word.swap(FREE, Release);
            mem::take(&mut *self.0.sleepers.lock().unwrap()).iter().for_each(Thread::unpark);
        }
    }
}
