//! A fence in two unequal halves: free for the thread that runs it on every operation, and a
//! system call for the thread that needs it once in a while.

use core::sync::atomic::{
    Ordering::{Relaxed, SeqCst},
    compiler_fence,
};

use portable_atomic::AtomicU8;

const UNKNOWN: u8 = 0;
const AVAILABLE: u8 = 1;
const MISSING: u8 = 2;

/// Only a forecast: every call to `heavy` reports for itself.
static STATE: AtomicU8 = AtomicU8::new(UNKNOWN);

/// Acts as a `SeqCst` fence towards any thread whose [`heavy`] succeeds.
#[inline(always)]
pub(crate) fn light() {
    compiler_fence(SeqCst);
}

/// Asks the system, once, for the call. That is instant while the process has one thread, and can
/// take some 10 ms later on, so it is done when a pool is made and not in a request.
pub(crate) fn prepare() {
    if STATE.load(Relaxed) == UNKNOWN {
        STATE.fetch_max(if os::register() { AVAILABLE } else { MISSING }, Relaxed);
    }
}

#[inline]
pub(crate) fn is_available() -> bool {
    STATE.load(Relaxed) == AVAILABLE
}

/// Makes every running thread of the process pass a full fence. False if that failed.
pub(crate) fn heavy() -> bool {
    let done = os::barrier() || (os::register() && os::barrier());
    if !done {
        STATE.store(MISSING, Relaxed);
    }
    done
}

#[cfg(any(target_os = "linux", target_os = "android"))]
mod os {
    use rustix::thread::{MembarrierCommand, membarrier};

    pub(super) fn register() -> bool {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    }

    pub(super) fn barrier() -> bool {
        membarrier(MembarrierCommand::PrivateExpedited).is_ok()
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod os {
    /// A target with one thread has nobody to fence against.
    const ONE_THREAD: bool = cfg!(all(target_family = "wasm", not(target_feature = "atomics")));

    pub(super) fn register() -> bool {
        ONE_THREAD
    }

    pub(super) fn barrier() -> bool {
        ONE_THREAD
    }
}
