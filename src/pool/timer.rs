//! The thread that releases unused memory, if the user has asked for one.

use std::{io, time::Duration};

use super::{
    core::{Core, Pin},
    handle::Handle,
};
use crate::{
    base::{
        containers::OnceBox,
        error::{AllocError, StorageError, StorageErrorKind},
        settings::LEAST_PERIOD,
        sync::{Gauge, Timer, catch_panic},
    },
    storage::Storage,
};

#[derive(Default)]
pub(super) struct DecayTimer {
    timer: OnceBox<Timer>,
    /// The period in nanoseconds, if the child of a `fork` should start a thread of its own, or else zero.
    inherited_period: Gauge,
    /// The same, in a child that has yet to do so.
    pending_period: Gauge,
}

impl DecayTimer {
    fn start<S: Storage>(&self, core: &Core<S>, period: Duration) -> Result<(), AllocError> {
        let period = period.max(LEAST_PERIOD);
        let start = || {
            // A handle would keep the pool open.
            let pin = core.pin();
            Timer::start(period, move || decay_if_open(&pin))
                .map_err(|error| no_thread("releases memory", &error))
        };
        self.timer.get_or_fill(start)?.set_period(period);
        Ok(())
    }

    pub(super) fn stop(&self) {
        if let Some(timer) = self.timer.get() {
            timer.stop();
        }
    }

    /// For the child of a `fork`, in which the thread is gone. A new one starts only when the pool is used,
    /// since many children go on to `exec`.
    #[allow(unsafe_code)]
    pub(super) fn forget_thread(&self) {
        // SAFETY: it is never dropped.
        std::mem::forget(unsafe { self.timer.take() });
        self.pending_period.set(self.inherited_period.get());
    }

    /// For a caller that has a handle.
    pub(super) fn restart_after_fork<S: Storage>(&self, core: &Core<S>) {
        if self.pending_period.get() != 0
            && let nanoseconds @ 1.. = self.pending_period.replace(0)
        {
            // The request that got here can still be served, and has no use for this error.
            _ = self.start(core, Duration::from_nanos(nanoseconds));
        }
    }
}

impl<S: Storage> Handle<S> {
    /// Has the pool's one thread call [`decay`](Self::decay) once in each `period`, until the pool closes or the
    /// process forks.
    pub(crate) fn decay_every(&self, period: Duration) -> Result<(), AllocError> {
        self.core().timer().start(self.core(), period)
    }

    /// The same, and the child of a `fork` starts such a thread too. That is not for a global allocator, which
    /// may be called where no thread can be started.
    pub(crate) fn decay_in_every_process(&self, period: Duration) -> Result<(), AllocError> {
        let nanoseconds = period.max(LEAST_PERIOD).as_nanos().try_into().unwrap_or(u64::MAX);
        self.core().timer().inherited_period.set(nanoseconds);
        self.decay_every(period)
    }

    pub(crate) fn has_timer(&self) -> bool {
        self.core().timer().timer.get().is_some()
    }
}

/// The error for a thread that could not be started to do a `job`.
pub(super) fn no_thread(job: &str, error: &io::Error) -> AllocError {
    let message = format!("could not start the thread that {job}: {error}");
    StorageError::new(StorageErrorKind::Other, message).into()
}

fn decay_if_open<S: Storage>(pin: &Pin<S>) {
    // A panic in the storage leaves the pool whole, and has gone to the panic hook.
    _ = catch_panic(|| {
        if let Some(handle) = Handle::upgrade(pin.core()) {
            handle.decay();
        }
    });
}
