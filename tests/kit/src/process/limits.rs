//! Restricting this process, as a shell, a container or a sandbox would. Only Linux allows it all.

#![allow(unsafe_code)]

use std::ops::Range;

use super::status_bytes;

/// Lets the process map only `bytes` more than it has now, like `ulimit -v`.
pub fn cap_address_space(bytes: u64) {
    set_limit(Limit::AddressSpace, status_bytes("VmSize").expect("Linux") + bytes);
}

/// Lets the process make only `bytes` more writable than it has now, like `ulimit -d`.
pub fn cap_data(bytes: u64) {
    set_limit(Limit::Data, status_bytes("VmData").expect("Linux") + bytes);
}

#[derive(Clone, Copy, Debug)]
enum Limit {
    AddressSpace,
    Data,
    Locked,
}

fn set_limit(limit: Limit, bytes: u64) {
    #[cfg(target_os = "linux")]
    {
        let resource = [libc::RLIMIT_AS, libc::RLIMIT_DATA, libc::RLIMIT_MEMLOCK][limit as usize];
        let mut values = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: they only write and read `values`.
        unsafe {
            libc::getrlimit(resource, &mut values);
            values.rlim_cur = values.rlim_max.min(bytes as libc::rlim_t);
            assert_eq!(libc::setrlimit(resource, &values), 0);
        }
    }
    #[cfg(not(target_os = "linux"))]
    unimplemented!("{limit:?} of {bytes} bytes");
}

/// Locks every later mapping, up to `bytes` in all. False if the system does not allow as many.
pub fn lock_future_memory(bytes: u64) -> bool {
    set_limit(Limit::Locked, bytes);
    #[cfg(target_os = "linux")]
    // SAFETY: they only write `values`, and change what the process may do.
    return unsafe {
        const NOBODY: libc::uid_t = 65_534;
        let mut values = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut values);
        // The limit does not hold for root.
        values.rlim_cur == bytes as libc::rlim_t
            && (libc::geteuid() != 0 || libc::setuid(NOBODY) == 0)
            && libc::mlockall(libc::MCL_FUTURE) == 0
    };
    #[cfg(not(target_os = "linux"))]
    false
}

/// Has the system end the process, so that a test which hangs fails. A thread for that would show in
/// the tests that count them.
pub fn end_after(seconds: u32) {
    #[cfg(unix)]
    // SAFETY: it only sets a timer.
    unsafe {
        libc::alarm(seconds)
    };
    #[cfg(not(unix))]
    let _ = seconds;
}

/// Locks or unlocks the pages under `bytes`. The kernel refuses to release locked pages.
pub fn set_locked(bytes: Range<*const u8>, locked: bool) -> bool {
    let len = bytes.end.addr() - bytes.start.addr();
    #[cfg(unix)]
    // SAFETY: neither call reads or changes the memory.
    return unsafe { [libc::munlock, libc::mlock][usize::from(locked)](bytes.start.cast(), len) }
        == 0;
    #[cfg(not(unix))]
    unimplemented!("setting {len} bytes to {locked}")
}
