//! A fence in two unequal halves: free for the thread that runs it on every operation, and a
//! system call for the thread that needs it once in a while.

use core::sync::atomic::{Ordering::SeqCst, compiler_fence};

pub(crate) use os::{heavy, is_available, prepare};

/// Acts as a `SeqCst` fence towards any thread whose [`heavy`] succeeds.
#[inline(always)]
pub(crate) fn light() {
    if cfg!(target_os = "linux") { compiler_fence(SeqCst) } else { super::fence(SeqCst) }
}

#[cfg(target_os = "linux")]
mod os {
    use portable_atomic::{AtomicU8, Ordering::Relaxed};
    use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

    const UNKNOWN: u8 = 0;
    const AVAILABLE: u8 = 1;
    const MISSING: u8 = 2;

    /// Only a forecast: every call to `heavy` reports for itself.
    static STATE: AtomicU8 = AtomicU8::new(UNKNOWN);

    /// Asks the kernel, once, whether it has the call.
    pub(crate) fn prepare() {
        if STATE.load(Relaxed) != UNKNOWN {
            return;
        }
        let offered = membarrier_query().contains_command(MembarrierCommand::PrivateExpedited);
        // Registering is instant while the process has one thread, and takes some 10 ms later
        // on, when it is left to the first `heavy`. The folder has two links and one a thread.
        let alone = || rustix::fs::stat(c"/proc/self/task").is_ok_and(|task| task.st_nlink == 3);
        let works = offered && (!alone() || register());
        STATE.fetch_max(if works { AVAILABLE } else { MISSING }, Relaxed);
    }

    pub(crate) fn is_available() -> bool {
        STATE.load(Relaxed) == AVAILABLE
    }

    /// Makes every running thread of the process pass a full fence. False if that failed.
    pub(crate) fn heavy() -> bool {
        let run = || membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        let done = run() || (register() && run());
        if !done {
            STATE.store(MISSING, Relaxed);
        }
        done
    }

    fn register() -> bool {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    }
}

/// With no such call, the light half is a real fence, and the caller's own completes the pair.
#[cfg(not(target_os = "linux"))]
mod os {
    pub(crate) fn prepare() {}

    pub(crate) fn is_available() -> bool {
        true
    }

    pub(crate) fn heavy() -> bool {
        true
    }
}
