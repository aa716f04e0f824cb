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

#[cfg(any(target_os = "linux", target_os = "android", target_os = "freebsd"))]
#[allow(unsafe_code)]
mod os {
    use core::ffi::c_int;

    // FreeBSD took over Linux's commands.
    const PRIVATE_EXPEDITED: c_int = 1 << 3;
    const REGISTER_PRIVATE_EXPEDITED: c_int = 1 << 4;

    #[cfg(target_os = "linux")]
    fn is_allowed() -> bool {
        true
    }

    /// Before Android 10 the call would kill an app.
    #[cfg(target_os = "android")]
    fn is_allowed() -> bool {
        let mut level = [0; libc::PROP_VALUE_MAX as usize];
        // SAFETY: it writes a string of at most that length, with its end.
        unsafe {
            libc::__system_property_get(c"ro.build.version.sdk".as_ptr(), level.as_mut_ptr());
            libc::atoi(level.as_ptr()) >= 29
        }
    }

    /// Before FreeBSD 14.1 the call would raise a signal.
    #[cfg(target_os = "freebsd")]
    fn is_allowed() -> bool {
        unsafe extern "C" {
            safe fn getosreldate() -> c_int;
        }
        getosreldate() >= 1_401_000
    }

    fn membarrier(command: c_int) -> bool {
        #[cfg(not(target_os = "freebsd"))]
        let number = libc::SYS_membarrier;
        #[cfg(target_os = "freebsd")]
        let number = 584;
        // SAFETY: the call accesses no memory.
        is_allowed() && unsafe { libc::syscall(number, command, 0, 0) == 0 }
    }

    pub(super) fn register() -> bool {
        membarrier(REGISTER_PRIVATE_EXPEDITED)
    }

    pub(super) fn barrier() -> bool {
        membarrier(PRIVATE_EXPEDITED)
    }
}

#[cfg(windows)]
#[allow(unsafe_code)]
mod os {
    use windows_sys::Win32::System::{
        LibraryLoader::{GetModuleHandleA, GetProcAddress},
        Threading::FlushProcessWriteBuffers,
    };

    /// Most versions of Wine have only a stub for the call.
    pub(super) fn register() -> bool {
        // SAFETY: both names end in a zero, and every process has that library.
        unsafe {
            let library = GetModuleHandleA(c"ntdll.dll".as_ptr().cast());
            GetProcAddress(library, c"wine_get_version".as_ptr().cast()).is_none()
        }
    }

    pub(super) fn barrier() -> bool {
        // SAFETY: the call accesses no memory.
        unsafe { FlushProcessWriteBuffers() };
        true
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android", target_os = "freebsd", windows)))]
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
