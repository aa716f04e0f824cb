//! Host memory from the operating system: address space first, pages on demand.

#![allow(unsafe_code)]

use std::{ops::Range, ptr::NonNull};

use super::{
    os,
    paging::{AsPaging, Paging},
    traits::{HostStorage, Storage},
};
use crate::base::error::{StorageError, StorageErrorKind};

/// A storage that commits on demand. Its segments are reservations of address space.
pub(crate) struct VirtualMemory;

impl AsPaging for os::Mapping {
    fn paging(&self) -> Option<&dyn Paging> {
        Some(self)
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    unsafe fn move_out(&self, range: Range<u64>, rest: Range<u64>, huge: bool) -> Option<Self> {
        // SAFETY: `remap` asks for what the caller has promised.
        unsafe { self.remap(range, rest, huge) }
    }
}

impl Storage for VirtualMemory {
    type Segment = os::Mapping;
    type Resource<'a> = ();

    fn alignment(&self) -> u64 {
        64
    }

    fn max_segment_bytes(&self) -> u64 {
        isize::MAX as u64
    }

    fn commit_granularity(&self) -> Option<u64> {
        Some(os::page_bytes() as u64)
    }

    fn allocate(&self, bytes: u64) -> Result<os::Mapping, StorageError> {
        os::Mapping::reserve(bytes as usize)
    }

    fn release(&self, _segment: os::Mapping) {}

    fn commit(&self, segment: &os::Mapping, range: Range<u64>) -> Result<(), StorageError> {
        segment.commit(range)
    }

    fn decommit(&self, segment: &os::Mapping, range: Range<u64>) -> Result<(), StorageError> {
        // SAFETY: this type is private to the crate, and the pool decommits only whole pages of the
        // segment that it has claimed, so nothing refers to them.
        if unsafe { segment.decommit(range) } {
            return Ok(());
        }
        Err(StorageError::fixed(StorageErrorKind::Other, "the system refused to release pages"))
    }

    fn resource(&self, _: &os::Mapping, _: Range<u64>) {}
}

// SAFETY: a mapping is private, page-aligned memory that stays until it is dropped. Its pages are
// zero at first, and again after each successful decommit. Where a failed one may unmap its range,
// `Paging::failed_decommit` tells the pool so.
unsafe impl HostStorage for VirtualMemory {
    fn base(&self, segment: &os::Mapping) -> NonNull<u8> {
        segment.start()
    }

    fn commits_zeroed(&self) -> bool {
        true
    }
}
