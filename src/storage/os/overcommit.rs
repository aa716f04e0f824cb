//! Finding out whether Linux refuses to overcommit, without opening a file in `/proc`.
//!
//! Under strict overcommit, and only there, the kernel ignores `MAP_NORESERVE`. A page with that flag then
//! joins the mapping around it, and `mremap` shows whether it has, since it grows no range that spans two.

use std::{ffi::c_int, io, ptr, sync::atomic::Ordering::Relaxed};

use libc::{MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE};
use portable_atomic::AtomicU8;

use super::{linux::mremap, page_bytes};

/// Whether every writable page counts against the system's limit, written or not. It also says so of a
/// system that only imitates Linux and has no use for the flag, which merely costs a copy.
pub(super) fn is_strict() -> bool {
    const UNKNOWN: u8 = 0;
    const STRICT: u8 = 1;
    const LENIENT: u8 = 2;
    static VERDICT: AtomicU8 = AtomicU8::new(UNKNOWN);
    if VERDICT.load(Relaxed) == UNKNOWN
        && let Some(is_ignored) = is_ignored(MAP_NORESERVE)
    {
        VERDICT.store(if is_ignored { STRICT } else { LENIENT }, Relaxed);
    }
    VERDICT.load(Relaxed) != LENIENT
}

/// Whether a page that is mapped with `flag` joins neighbours that are not. `None` if nothing can be mapped.
fn is_ignored(flag: c_int) -> Option<bool> {
    let (page_bytes, plain) = (page_bytes(), MAP_PRIVATE | MAP_ANON);
    // SAFETY: the kernel chooses where the three pages lie, and the other calls change only those. The
    // third is in the way of the first two, which may not move, so `mremap` always fails.
    unsafe {
        let first = libc::mmap(ptr::null_mut(), 3 * page_bytes, PROT_NONE, plain, -1, 0);
        if first == MAP_FAILED {
            return None;
        }
        let second = first.byte_add(page_bytes);
        let flags = plain | MAP_FIXED | flag;
        if libc::mmap(second, page_bytes, PROT_NONE, flags, -1, 0) == MAP_FAILED {
            // The failure may have unmapped the second page, which could be somebody else's by now.
            libc::munmap(first, page_bytes);
            libc::munmap(second.byte_add(page_bytes), page_bytes);
            return None;
        }
        mremap(first, 2 * page_bytes, 3 * page_bytes, 0);
        let spans_two = io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT);
        libc::munmap(first, 3 * page_bytes);
        Some(!spans_two)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verdict_agrees_with_the_kernel_s_setting() {
        if std::env::var_os("TENSORPOOL_NOT_NATIVE").is_some() {
            return;
        }
        let mode = std::fs::read_to_string("/proc/sys/vm/overcommit_memory").unwrap();
        assert_eq!(is_strict(), mode.trim() == "2");
        // This is all that strict overcommit leaves of the flag.
        assert_eq!(is_ignored(0), Some(true));
    }
}
