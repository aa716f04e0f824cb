//! Decay without any call from the program.

use std::time::Duration;

use super::state::Handle;
use crate::{
    base::{
        error::{AllocError, StorageError, StorageErrorKind},
        settings::LEAST_PERIOD,
        sync::{Timer, catch_panic},
    },
    storage::Storage,
};

impl<S: Storage> Handle<S> {
    /// Has the pool's one thread decay it once in each `period`, until it closes.
    pub(crate) fn decay_every(&self, period: Duration) -> Result<(), AllocError> {
        let period = period.max(LEAST_PERIOD);
        let start = || {
            // A handle would keep the pool open.
            let pin = self.pin();
            // A panic in the storage leaves the pool whole, and has gone to the panic hook.
            let decay = move || {
                _ = catch_panic(|| {
                    pin.core().plain().upgrade().into_iter().for_each(|pool| pool.decay())
                })
            };
            Timer::start(period, decay).map_err(|error| {
                let message = format!("could not start the thread that releases memory: {error}");
                StorageError::new(StorageErrorKind::Other, message).into()
            })
        };
        self.timer.get_or_fill(start).map(|timer| timer.set_period(period))
    }

    pub(crate) fn has_timer(&self) -> bool {
        self.timer.get().is_some_and(Timer::is_running)
    }
}
