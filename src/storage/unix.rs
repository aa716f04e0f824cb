//! Address space and pages through `mmap`.

use std::{
    ffi::c_void,
    ops::Range,
    ptr::{self, NonNull},
};

use portable_atomic::{
    AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::{
    error::{StorageError, StorageErrorKind},
    policy,
};

const HUGE_PAGE: usize = 2 << 20;

pub(super) fn page_bytes() -> usize {
    rustix::param::page_size()
}

/// A reservation that becomes writable from its start onwards, so that strict overcommit and
/// `mlockall` see only what has been used.
pub(crate) struct Mapping {
    mapped: NonNull<u8>,
    mapped_bytes: usize,
    /// Aligned to a huge page.
    start: NonNull<u8>,
    bytes: usize,
    writable_bytes: AtomicUsize,
    /// Nothing past this offset is committed. Only a guide for huge pages.
    frontier: AtomicUsize,
}

// SAFETY: a mapping belongs to the process, and this value never accesses its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

fn out_of_memory(message: &'static str) -> StorageError {
    StorageError::fixed(StorageErrorKind::OutOfMemory, message)
}

impl Mapping {
    pub(super) fn reserve(bytes: usize) -> Result<Self, StorageError> {
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { page_bytes() };
        let mapped_bytes = bytes + (alignment - page_bytes());
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let mapped = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), mapped_bytes, ProtFlags::empty(), MapFlags::PRIVATE)
        };
        let mapped = (mapped.ok().and_then(|mapped| NonNull::new(mapped.cast::<u8>())))
            .ok_or(out_of_memory("mmap found no address space"))?;
        // SAFETY: a page-aligned address is at most the extra bytes short of `alignment`.
        let start = unsafe { mapped.add(mapped.addr().get().wrapping_neg() & (alignment - 1)) };
        let (writable_bytes, frontier) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let mapping = Self { mapped, mapped_bytes, start, bytes, writable_bytes, frontier };
        // Where huge pages are the default, they would make a tiny pool cost megabytes.
        mapping.advise_huge(0..HUGE_PAGE, false);
        Ok(mapping)
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(super) fn commit(&self, range: Range<usize>) -> Result<(), StorageError> {
        let outer_end = range.end.next_multiple_of(HUGE_PAGE).min(self.bytes);
        // Acquire and Release: whoever reads the new size comes after the call that made it so.
        let writable = self.writable_bytes.load(Acquire);
        if writable < range.end {
            let flags = MprotectFlags::READ | MprotectFlags::WRITE;
            // SAFETY: within the mapping, and access only widens.
            unsafe { mm::mprotect(self.at(writable), outer_end - writable, flags) }
                .map_err(|_| out_of_memory("mprotect could not commit memory"))?;
            self.writable_bytes.fetch_max(outer_end, Release);
        }
        // A huge page may back what the range covers whole. In a large mapping it may also run
        // ahead of the frontier, which never refills a trimmed hole.
        let advances = self.frontier.fetch_max(range.end, Relaxed) < range.end;
        let end = match advances && range.end > policy::HUGE_PAGES_BEFORE_RUNNING_AHEAD * HUGE_PAGE
        {
            true => outer_end,
            false => range.end / HUGE_PAGE * HUGE_PAGE,
        };
        self.advise_huge(range.start.next_multiple_of(HUGE_PAGE)..end, true);
        Ok(())
    }

    /// # Safety
    ///
    /// `range` is whole pages of this mapping, and nothing refers to them.
    pub(super) unsafe fn decommit(&self, range: Range<usize>) -> Result<(), StorageError> {
        // Otherwise the kernel would fill the hole again to make a huge page.
        let outer = range.start / HUGE_PAGE * HUGE_PAGE..range.end.next_multiple_of(HUGE_PAGE);
        self.advise_huge(outer, false);
        // SAFETY: the caller's promise.
        unsafe { discard(self.at(range.start), range.len()) }.map_err(|_| {
            StorageError::fixed(StorageErrorKind::Other, "the kernel refused to release pages")
        })?;
        let _ = self.frontier.compare_exchange(range.end, range.start, Relaxed, Relaxed);
        Ok(())
    }

    fn at(&self, offset: usize) -> *mut c_void {
        self.start.as_ptr().wrapping_add(offset).cast()
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    fn advise_huge(&self, range: Range<usize>, huge: bool) {
        let range = range.start..range.end.min(self.bytes);
        let advice = if huge { mm::Advice::LinuxHugepage } else { mm::Advice::LinuxNoHugepage };
        if !range.is_empty() {
            // SAFETY: within the mapping, and contents do not change. It is only advice.
            let _ = unsafe { mm::madvise(self.at(range.start), range.len(), advice) };
        }
    }

    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    fn advise_huge(&self, _range: Range<usize>, _huge: bool) {}
}

/// Gives pages back so that they read as zero.
///
/// # Safety
///
/// They are whole pages of a [`Mapping`], and nothing refers to them.
unsafe fn discard(start: *mut c_void, bytes: usize) -> rustix::io::Result<()> {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    // SAFETY: the caller's promise.
    return unsafe { mm::madvise(start, bytes, mm::Advice::LinuxDontNeed) };
    // Elsewhere `MADV_DONTNEED` does not clear, so new pages are mapped over the old.
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: the caller's promise.
        unsafe { mm::mmap_anonymous(start, bytes, access, flags) }.map(drop)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let writable = self.writable_bytes.load(Relaxed);
        // SAFETY: the mapping is this value's own, and is released only when nothing in it is live.
        unsafe {
            // At the limit on mappings `munmap` can fail. Then only addresses are lost.
            if mm::munmap(self.mapped.as_ptr().cast(), self.mapped_bytes).is_err() {
                let _ = discard(self.at(0), writable);
            }
        }
    }
}
