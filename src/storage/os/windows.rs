//! Address space and pages through `VirtualAlloc`.

use std::{
    ffi::c_void,
    ops::Range,
    ptr::{self, NonNull},
};

use windows_sys::Win32::{
    Foundation::{GetLastError, SetLastError},
    System::{
        Memory::{
            MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, PAGE_READWRITE,
            VirtualAlloc, VirtualFree,
        },
        ProcessStatus::K32QueryWorkingSetEx,
        Threading::GetCurrentProcess,
    },
};

use crate::{
    base::error::{StorageError, StorageErrorKind},
    storage::paging::{HugePaging, Paging, Released},
};

/// The same on every architecture that Windows runs on.
pub(crate) fn page_bytes() -> usize {
    4096
}

pub(crate) fn machine_bytes() -> Option<u64> {
    None
}

pub(crate) fn address_limit() -> Option<u64> {
    None
}

/// Sets the lowest bit of a flag for each resident page from `start` on, and says whether it could.
pub(crate) fn find_resident(start: *mut u8, flags: &mut [u8]) -> bool {
    const BATCH: usize = 64;
    for (batch, flags) in flags.chunks_mut(BATCH).enumerate() {
        // Each is a `PSAPI_WORKING_SET_EX_INFORMATION`: an address, and its attributes.
        let mut pages: [[usize; 2]; BATCH] =
            std::array::from_fn(|page| [start.addr() + (batch * BATCH + page) * page_bytes(), 0]);
        let bytes = size_of_val(&pages[..flags.len()]) as u32;
        // SAFETY: it writes within `bytes`, and does not access the pages.
        let done =
            unsafe { K32QueryWorkingSetEx(GetCurrentProcess(), pages.as_mut_ptr().cast(), bytes) };
        if done == 0 {
            return false;
        }
        for (flag, [_, attributes]) in flags.iter_mut().zip(pages) {
            *flag = attributes as u8;
        }
    }
    true
}

/// Gives pages back. They stay committed, and read as zero.
///
/// # Safety
///
/// They are whole committed pages of a [`Mapping`], and nothing else refers to them.
pub(crate) unsafe fn discard(start: *mut u8, bytes: usize) -> Released {
    // SAFETY: these are whole pages of a mapping, and nothing refers to them.
    unsafe {
        if VirtualFree(start.cast(), bytes, MEM_DECOMMIT) == 0 {
            Released::No
        } else if VirtualAlloc(start.cast(), bytes, MEM_COMMIT, PAGE_READWRITE).is_null() {
            Released::Lost
        } else {
            Released::Yes
        }
    }
}

/// Programs allocate between a call that failed and asking why, and on windows-gnu even reading a
/// thread-local clears the answer.
#[inline(always)]
pub(crate) fn keeping_last_error<R>(work: impl FnOnce() -> R) -> R {
    // SAFETY: it only reads a number of the calling thread.
    let error = unsafe { GetLastError() };
    let result = work();
    // SAFETY: it only writes that number.
    unsafe { SetLastError(error) };
    result
}

/// A reservation of address space.
pub(crate) struct Mapping(NonNull<u8>);

// SAFETY: a mapping belongs to the process, and this value never accesses its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

fn allocated(address: *mut c_void) -> Result<NonNull<u8>, StorageError> {
    NonNull::new(address.cast())
        .ok_or(StorageError::fixed(StorageErrorKind::OutOfMemory, "VirtualAlloc failed"))
}

impl Mapping {
    pub(crate) fn reserve(bytes: usize) -> Result<Self, StorageError> {
        // SAFETY: the system chooses the address, so nothing is replaced.
        allocated(unsafe { VirtualAlloc(ptr::null(), bytes, MEM_RESERVE, PAGE_NOACCESS) }).map(Self)
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.0
    }

    pub(crate) fn commit(&self, range: Range<u64>) -> Result<(), StorageError> {
        let (start, bytes) = self.span(range);
        // SAFETY: within the reservation, and committing changes no page that is in use.
        allocated(unsafe { VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE) })?;
        Ok(())
    }

    /// # Safety
    ///
    /// `range` is whole pages of this mapping, and nothing refers to them.
    pub(crate) unsafe fn decommit(&self, range: Range<u64>) -> bool {
        let (start, bytes) = self.span(range);
        // SAFETY: these are whole pages of a mapping, and nothing refers to them.
        unsafe { VirtualFree(start, bytes, MEM_DECOMMIT) != 0 }
    }

    /// Ranges lie within the mapping, whose size fitted a `usize`.
    fn span(&self, range: Range<u64>) -> (*mut c_void, usize) {
        let start = self.0.as_ptr().wrapping_add(range.start as usize);
        (start.cast(), (range.end - range.start) as usize)
    }
}

/// A reservation is released whole or not at all, so it is never disowned.
impl Paging for Mapping {
    fn failed_decommit(&self) -> Released {
        Released::No
    }

    unsafe fn unmap(&self, _: Range<u64>) -> bool {
        false
    }

    fn disown(&self) {}

    fn huge_pages(&self) -> Option<&dyn HugePaging> {
        None
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and is released only when nothing in it is live.
        unsafe { VirtualFree(self.0.as_ptr().cast(), 0, MEM_RELEASE) };
    }
}
