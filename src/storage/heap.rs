//! Host memory from the global allocator, where there is no virtual memory to manage.

#![allow(unsafe_code)]

use std::{ops::Range, ptr::NonNull};

use super::{
    arena::Arena,
    paging::AsPaging,
    traits::{HostStorage, Storage},
};
use crate::error::{StorageError, StorageErrorKind};

/// An eager storage whose segments are heap allocations.
pub(crate) struct HeapStorage;

impl AsPaging for Arena {}

impl Storage for HeapStorage {
    type Segment = Arena;
    type Resource<'a> = ();

    fn alignment(&self) -> u64 {
        64
    }

    fn allocate(&self, bytes: u64) -> Result<Arena, StorageError> {
        Arena::new(bytes, self.alignment()).map_err(|_| {
            StorageError::fixed(StorageErrorKind::OutOfMemory, "the heap is exhausted")
        })
    }

    fn release(&self, _segment: Arena) {}

    fn resource(&self, _: &Arena, _: Range<u64>) {}
}

// SAFETY: an arena is zeroed, aligned as asked, and lives until it is released.
unsafe impl HostStorage for HeapStorage {
    fn base(&self, segment: &Arena) -> NonNull<u8> {
        segment.start()
    }
}
