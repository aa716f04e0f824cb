//! The twin of the shipped `sync` module.

pub(crate) mod atomics;
pub(crate) mod globals;
pub(crate) mod locals;
pub(crate) mod membarrier;

pub(crate) use loom::{
    cell::{Cell, UnsafeCell},
    sync::{Arc, atomic::fence},
};

pub(crate) use self::atomics::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
pub(crate) use self::locals::model_local as thread_local;

/// Stands still, so a heap is spared revocation for as long as a model runs.
pub(crate) struct Clock;

impl Clock {
    pub(crate) fn new() -> Self {
        Self
    }

    pub(crate) fn nanoseconds(&self) -> u64 {
        0
    }
}

/// Does nothing, so that a retry cannot count on another thread.
pub(crate) fn yield_now() {}

macro_rules! global {
    (static $name:ident: $type:ty = $value:expr) => {
        static $name: $crate::sync::globals::Global<$type> =
            $crate::sync::globals::Global(|| $value);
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
