//! A target without virtual memory: every page is resident, and none can be given back.

use crate::storage::paging::Released;

pub(crate) fn page_bytes() -> usize {
    4096
}

pub(crate) fn machine_bytes() -> Option<u64> {
    None
}

pub(crate) fn address_limit() -> Option<u64> {
    None
}

pub(crate) fn find_resident(_start: *mut u8, _flags: &mut [u8]) -> bool {
    false
}

/// # Safety
///
/// As on the other systems.
pub(crate) unsafe fn discard(_start: *mut u8, _bytes: usize) -> Released {
    Released::No
}

pub(crate) fn keeping_last_error<R>(work: impl FnOnce() -> R) -> R {
    work()
}
