//! The twin of the shipped `sync` module.

pub(crate) mod atomics;
mod canary;
#[path = "../../../src/base/sync/gauge.rs"]
mod gauge;
pub(crate) mod globals;
pub(crate) mod locals;
pub(crate) mod membarrier;
mod mutex;

use std::{cell::RefCell, io, rc::Rc, time::Duration};

use loom::thread::JoinHandle;
pub(crate) use loom::{
    cell::Cell,
    sync::{Arc, atomic::fence},
};

pub(crate) use self::atomics::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
use self::canary::Canary;
pub(crate) use self::gauge::{Gauge, SmallGauge};
pub(crate) use self::locals::model_local as thread_local;
pub(crate) use self::mutex::Mutex;

/// loom's cell, except that dropping it counts as a write. So loom checks that the drop follows every use.
pub(crate) struct UnsafeCell<T>(loom::cell::UnsafeCell<T>, Canary);

impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::cell::UnsafeCell::new(value), Canary::new())
    }
}

impl<T> std::ops::Deref for UnsafeCell<T> {
    type Target = loom::cell::UnsafeCell<T>;

    fn deref(&self) -> &Self::Target {
        self.1.check();
        &self.0
    }
}

impl<T> Drop for UnsafeCell<T> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.with_mut(|_| ());
        }
    }
}

/// This clock never advances, so no thread cache is flushed for being idle while a model runs.
pub(crate) struct Clock;

impl Clock {
    pub(crate) fn new() -> Self {
        Self
    }

    pub(crate) fn nanoseconds(&self) -> u64 {
        0
    }

    pub(crate) fn coarse_nanoseconds(&self) -> u64 {
        0
    }
}

/// Does its work once, at any moment, on a thread that the model joins when it ends.
pub(crate) struct Timer(#[expect(dead_code, reason = "a box cannot be empty")] Duration);

std::thread_local! {
    static TIMERS: RefCell<Vec<JoinHandle<()>>> = const { RefCell::new(Vec::new()) };
}

impl Timer {
    pub(crate) fn start(period: Duration, work: impl FnMut() + 'static) -> io::Result<Self> {
        in_the_background(work);
        Ok(Self(period))
    }

    pub(crate) fn is_running(&self) -> bool {
        true
    }

    pub(crate) fn set_period(&self, _: Duration) {}

    pub(crate) fn stop(&self) {}

    pub(crate) fn join_all() {
        while let Some(thread) = TIMERS.with_borrow_mut(Vec::pop) {
            thread.join().unwrap();
        }
    }
}

/// Does its work after each wake, on a new thread that the model joins when it ends.
pub(crate) struct Worker(RefCell<Option<Rc<dyn Fn()>>>);

// SAFETY: loom runs all of a model's threads on one of the system's.
#[allow(unsafe_code)]
unsafe impl Sync for Worker {}
// SAFETY: as above.
#[allow(unsafe_code)]
unsafe impl Send for Worker {}

impl Worker {
    pub(crate) fn start(work: impl Fn() + 'static) -> io::Result<Self> {
        Ok(Self(RefCell::new(Some(Rc::new(work)))))
    }

    pub(crate) fn wake(&self) {
        let work = self.0.borrow().clone();
        if let Some(work) = work {
            in_the_background(move || work());
        }
    }

    pub(crate) fn stop(&self) {
        drop(self.0.take());
    }
}

fn in_the_background(mut work: impl FnMut() + 'static) {
    let thread = loom::thread::spawn(move || {
        work();
        drop(work);
        locals::destroy();
    });
    TIMERS.with_borrow_mut(|timers| timers.push(thread));
}

/// Does nothing, so that a retry cannot count on another thread.
pub(crate) fn yield_now() {}

/// Unlike a retry, a wait counts on other threads.
pub(crate) fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => loom::thread::yield_now(),
        }
    }
}

macro_rules! global {
    (static $name:ident: $type:ty = $value:expr) => {
        static $name: $crate::base::sync::globals::Global<$type> =
            $crate::base::sync::globals::Global(|| $value);
    };
}
pub(crate) use global;

/// Does not yield, so a loop that needed another thread to go on would fail its model.
pub(crate) struct Backoff;

impl Backoff {
    pub(crate) fn new() -> Self {
        Self
    }

    pub(crate) fn spin(&self) {}
}

pub(crate) fn catch_panic(work: impl FnOnce()) -> std::thread::Result<()> {
    work();
    Ok(())
}
