//! What only Linux has: transparent huge pages, and moving pages to another address.

use std::{
    ffi::{c_int, c_void},
    ops::Range,
    ptr::NonNull,
    sync::atomic::Ordering::Relaxed,
};

use libc::{MADV_DONTNEED, MADV_HUGEPAGE, MADV_NOHUGEPAGE, PROT_NONE};
use portable_atomic::AtomicU8;

use super::{Mapping, address_limit, faults, overcommit, page_bytes, replace};
use crate::{
    base::settings::SMALL_START_BYTES,
    storage::paging::{HugePaging, Released},
};

// The `libc` crate has these for some Linux targets only.
const MADV_COLD: c_int = 20;
const MADV_DONTNEED_LOCKED: c_int = 24;
const MREMAP_MAYMOVE: c_int = 1;
unsafe extern "C" {
    pub(super) fn mremap(
        start: *mut c_void,
        old: usize,
        new: usize,
        flags: c_int,
        ...
    ) -> *mut c_void;
}

/// What one page of 8-byte page-table entries covers: 2 MiB with pages of 4 KiB, 32 MiB with 16 KiB, and
/// 512 MiB with 64 KiB. POWER has smaller huge pages than that, and merely gets fewer.
fn frame_bytes() -> usize {
    page_bytes() / 8 * page_bytes()
}

/// How much more than `bytes` to map, so that the mapping can start where [`skip_bytes`] wants it.
/// A mapping that is too small for a huge page gets none, and nor does any while address space is limited.
pub(super) fn slack_bytes(bytes: usize) -> usize {
    if bytes > frame_bytes() && address_limit().is_none() {
        frame_bytes() - page_bytes()
    } else {
        0
    }
}

/// How far past `address` a mapping should start, so that [`SMALL_START_BYTES`] of small pages come before its
/// first whole frame.
pub(super) fn skip_bytes(address: usize) -> usize {
    address.wrapping_add(SMALL_START_BYTES as usize).wrapping_neg() % frame_bytes()
}

/// For advice that changes no contents, and that a kernel may not know.
pub(super) fn advise(start: *mut c_void, bytes: usize, advice: c_int) {
    // SAFETY: no caller's advice changes what any address holds.
    keeping_errno(|| unsafe { libc::madvise(start, bytes, advice) });
}

/// For calls that fail as a matter of course. Like `free`, a drop must leave `errno` as the program had it.
pub(super) fn keeping_errno<R>(call: impl FnOnce() -> R) -> R {
    #[cfg(target_os = "android")]
    use libc::__errno as errno_location;
    #[cfg(target_os = "linux")]
    use libc::__errno_location as errno_location;
    // SAFETY: the C library gives each thread an `errno` for as long as it runs.
    unsafe {
        let errno = errno_location().read();
        let result = call();
        errno_location().write(errno);
        result
    }
}

/// Releases pages, which then read as zero, and says whether it could. Linux before 5.18 keeps locked ones.
///
/// # Safety
///
/// They are whole pages of a [`Mapping`], and nothing else refers to them.
pub(super) unsafe fn release(start: *mut c_void, bytes: usize) -> bool {
    // SAFETY: nothing else refers to the pages, so their contents may go.
    let succeeds = |advice: c_int| unsafe { libc::madvise(start, bytes, advice) } == 0;
    keeping_errno(|| succeeds(MADV_DONTNEED) || succeeds(MADV_DONTNEED_LOCKED))
}

/// Tries `MADV_DONTNEED` once. Old versions of qemu report success for it, and do nothing.
pub(super) fn advice_clears() -> bool {
    const UNKNOWN: u8 = 0;
    const CLEARS: u8 = 1;
    const IGNORED: u8 = 2;
    static VERDICT: AtomicU8 = AtomicU8::new(UNKNOWN);
    let try_it = || {
        let page = Mapping::reserve(page_bytes()).ok()?;
        page.commit(0..page_bytes() as u64).ok()?;
        // SAFETY: the page is committed, and this function's own.
        unsafe {
            page.start().write_volatile(1);
            let is_refused = libc::madvise(page.start().as_ptr().cast(), 1, MADV_DONTNEED) != 0;
            Some(if is_refused || page.start().read_volatile() == 0 { CLEARS } else { IGNORED })
        }
    };
    if VERDICT.load(Relaxed) == UNKNOWN {
        // Only the first verdict counts, since a failed release is judged by how it was made.
        _ = VERDICT.compare_exchange(UNKNOWN, try_it().unwrap_or(CLEARS), Relaxed, Relaxed);
    }
    VERDICT.load(Relaxed) == CLEARS
}

/// Whether `mremap` would take memory for what it adds to the mapping at `start`, written or not.
fn is_growth_charged(start: *mut c_void) -> bool {
    // SAFETY: it changes nothing in anonymous memory, and fails if that is locked.
    let is_locked = unsafe { libc::msync(start, 1, libc::MS_INVALIDATE) } != 0;
    is_locked || overcommit::is_strict()
}

impl HugePaging for Mapping {
    fn frame_bytes(&self) -> u64 {
        frame_bytes() as u64
    }

    fn advise(&self, range: Range<u64>) {
        self.is_advised.store(true, Relaxed);
        let (start, bytes) = self.span(range);
        advise(start, bytes, MADV_HUGEPAGE);
    }

    fn keep_small(&self, range: Range<u64>) {
        if self.is_advised.load(Relaxed) {
            let (start, bytes) = self.span(range);
            advise(start, bytes, MADV_NOHUGEPAGE);
        }
    }

    fn split(&self, page_offset: u64) {
        if self.is_advised.load(Relaxed) {
            // The kernel splits a huge page that is given this advice in part.
            let (page, _) = self.span(page_offset..page_offset);
            advise(page, page_bytes(), MADV_COLD);
        }
    }

    fn was_written(&self, page_offset: u64) -> Option<bool> {
        faults::was_written(self.span(page_offset..page_offset).0.cast())
    }

    unsafe fn reset(&self, range: Range<u64>) -> Released {
        let (start, bytes) = self.span(range);
        // SAFETY: the range is whole pages of this mapping, and nothing refers to them.
        let released = unsafe { replace(start, bytes, PROT_NONE) };
        if released == Released::Yes {
            advise(start, bytes, MADV_NOHUGEPAGE);
        }
        released
    }
}

impl Mapping {
    /// `AsPaging::move_out`, by `mremap`.
    ///
    /// # Safety
    ///
    /// As for `AsPaging::move_out`.
    pub(crate) unsafe fn remap(
        &self,
        range: Range<u64>,
        rest: Range<u64>,
        huge: bool,
    ) -> Option<Self> {
        let (start, bytes) = self.span(range);
        let new_bytes = usize::try_from(rest.end).ok()?;
        if !rest.is_empty() && keeping_errno(|| is_growth_charged(start)) {
            return None;
        }
        // Only a range with the same advice throughout can grow.
        self.is_advised.fetch_or(huge, Relaxed);
        advise(start, bytes, if huge { MADV_HUGEPAGE } else { MADV_NOHUGEPAGE });
        // SAFETY: nothing refers to the old pages, and the kernel chooses the address, so nothing is replaced.
        let moved = keeping_errno(|| unsafe { mremap(start, bytes, new_bytes, MREMAP_MAYMOVE) });
        if moved == libc::MAP_FAILED {
            return None;
        }
        let mapping = Self::new(NonNull::new(moved.cast())?, new_bytes);
        mapping.is_advised.store(true, Relaxed);
        let (start, bytes) = mapping.span(rest);
        // SAFETY: within the new mapping, where nothing is in use. A failure only leaves it charged.
        unsafe { libc::mprotect(start, bytes, PROT_NONE) };
        Some(mapping)
    }
}
