//! The twin of the shipped `sync` module.

pub(crate) mod atomics;
pub(crate) mod locals;
pub(crate) mod membarrier;

pub(crate) use loom::{
    cell::UnsafeCell,
    sync::{Arc, atomic::fence},
};

pub(crate) use self::atomics::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
pub(crate) use self::locals::model_local as thread_local;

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
