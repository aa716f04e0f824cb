//! Host memory from the global allocator, where there is no virtual memory to manage.

#![allow(unsafe_code)]

use std::{ops::Range, ptr::NonNull};

use super::{
    paging::AsPaging,
    traits::{HostStorage, Storage},
    zeroed_bytes::ZeroedBytes,
};
use crate::base::error::{StorageError, StorageErrorKind};

/// A storage whose segments are heap allocations, and so are fully committed.
pub(crate) struct HeapStorage;

impl AsPaging for ZeroedBytes {}

impl Storage for HeapStorage {
    type Segment = ZeroedBytes;
    type Resource<'a> = ();

    fn alignment(&self) -> u64 {
        64
    }

    fn allocate(&self, bytes: u64) -> Result<ZeroedBytes, StorageError> {
        ZeroedBytes::new(bytes, self.alignment()).map_err(|_| {
            StorageError::fixed(StorageErrorKind::OutOfMemory, "the heap is exhausted")
        })
    }

    fn release(&self, _segment: ZeroedBytes) {}

    fn resource(&self, _: &ZeroedBytes, _: Range<u64>) {}
}

// SAFETY: a segment is zeroed, aligned as asked, and lives until it is released.
unsafe impl HostStorage for HeapStorage {
    fn base(&self, segment: &ZeroedBytes) -> NonNull<u8> {
        segment.start()
    }
}
