//! Address space and pages through `VirtualAlloc`.

use std::{
    ffi::c_void,
    ops::Range,
    ptr::{self, NonNull},
};

use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, PAGE_READWRITE,
    VirtualAlloc, VirtualFree,
};

use crate::error::{StorageError, StorageErrorKind};

/// The same on every architecture that Windows runs on.
pub(super) fn page_bytes() -> usize {
    4096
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
    pub(super) fn reserve(bytes: usize) -> Result<Self, StorageError> {
        // SAFETY: the system chooses the address, so nothing is replaced.
        allocated(unsafe { VirtualAlloc(ptr::null(), bytes, MEM_RESERVE, PAGE_NOACCESS) }).map(Self)
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.0
    }

    pub(super) fn commit(&self, range: Range<usize>) -> Result<(), StorageError> {
        let start = self.at(range.start);
        // SAFETY: within the reservation, and committing changes no page that is in use.
        allocated(unsafe { VirtualAlloc(start, range.len(), MEM_COMMIT, PAGE_READWRITE) }).map(drop)
    }

    /// # Safety
    ///
    /// `range` is whole pages of this mapping, and nothing refers to them.
    pub(super) unsafe fn decommit(&self, range: Range<usize>) -> Result<(), StorageError> {
        // SAFETY: the caller's promise.
        match unsafe { VirtualFree(self.at(range.start), range.len(), MEM_DECOMMIT) } {
            0 => Err(StorageError::fixed(StorageErrorKind::Other, "VirtualFree failed")),
            _ => Ok(()),
        }
    }

    fn at(&self, offset: usize) -> *mut c_void {
        self.0.as_ptr().wrapping_add(offset).cast()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and is released only when nothing in it is live.
        unsafe { VirtualFree(self.at(0), 0, MEM_RELEASE) };
    }
}
