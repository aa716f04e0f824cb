//! The only door to atomics, cells, thread-locals, fences, threads and time.
//!
//! `loom-tests` compiles every other module unchanged against a twin of this one.

#[cfg(feature = "std")]
mod clock;
#[cfg(feature = "std")]
mod gauge;
#[cfg(feature = "std")]
pub(crate) mod membarrier;
#[cfg(feature = "std")]
mod timer;
#[cfg(feature = "std")]
mod worker;

pub(crate) use alloc::sync::Arc;
pub(crate) use crossbeam_utils::Backoff;
pub(crate) use portable_atomic::{AtomicU32, AtomicU64};
#[cfg(feature = "std")]
pub(crate) use {
    clock::Clock,
    gauge::{Gauge, SmallGauge},
    portable_atomic::{AtomicBool, AtomicPtr, fence},
    std::{cell::Cell, sync::Mutex, thread::yield_now, thread_local},
    timer::Timer,
    worker::Worker,
};

/// A `static`. The models make theirs anew for each execution.
#[cfg(feature = "std")]
macro_rules! global {
    (static $name:ident: $type:ty = $value:expr) => {
        static $name: $type = $value;
    };
}
#[cfg(feature = "std")]
pub(crate) use global;

/// Runs clean-up that calls a user's storage or waker. The models let a panic through, as that is how they fail.
#[cfg(feature = "std")]
pub(crate) fn catch_panic(work: impl FnOnce()) -> std::thread::Result<()> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
}

/// Lets other threads run until `attempt` succeeds. Only quotas, minimums and snapshots wait like this.
#[cfg(feature = "std")]
pub(crate) fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    for round in 0_u64.. {
        match attempt() {
            Some(value) => return value,
            None if round < 100 => yield_now(),
            // A yield does nothing for a thread of lower priority.
            None => std::thread::sleep(std::time::Duration::from_micros(100)),
        }
    }
    unreachable!()
}

/// A cell with the closure interface through which loom sees each access.
#[cfg(feature = "std")]
pub(crate) struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

#[cfg(feature = "std")]
impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    #[inline(always)]
    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}
