//! Zeroed, aligned memory from the global allocator.

#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use core::ptr::NonNull;

use crate::base::{
    error::{AllocError, StorageError, StorageErrorKind},
    sanitizer,
};

/// An allocation that its owner reaches only through [`start`](Self::start).
pub(crate) struct ZeroedBytes {
    allocation: NonNull<u8>,
    layout: Layout,
    start: NonNull<u8>,
}

// SAFETY: these are plain bytes, owned by this value and never accessed by it.
unsafe impl Send for ZeroedBytes {}
// SAFETY: as above.
unsafe impl Sync for ZeroedBytes {}

impl ZeroedBytes {
    /// `alignment` is a power of two.
    pub(crate) fn new(bytes: u64, alignment: u64) -> Result<Self, AllocError> {
        // Aligning by hand keeps this a plain `calloc`, which leaves fresh pages untouched.
        let padded_bytes = bytes.checked_add(alignment).ok_or(AllocError::Overflow)?;
        let padded_bytes = usize::try_from(padded_bytes).map_err(|_| AllocError::Overflow)?;
        let layout = Layout::array::<u8>(padded_bytes).map_err(|_| AllocError::Overflow)?;
        // SAFETY: the layout has at least `alignment` bytes, so it is not empty.
        let allocation = NonNull::new(unsafe { alloc_zeroed(layout) })
            .ok_or(StorageError::fixed(StorageErrorKind::OutOfMemory, "the heap is exhausted"))?;
        let padding = allocation.addr().get().wrapping_neg() & (alignment as usize - 1);
        // SAFETY: `padding` is less than the `alignment` extra bytes.
        let start = unsafe { allocation.add(padding) };
        sanitizer::poison(allocation.as_ptr(), layout.size());
        Ok(Self { allocation, layout, start })
    }

    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for ZeroedBytes {
    fn drop(&mut self) {
        sanitizer::unpoison(self.allocation.as_ptr(), self.layout.size());
        // SAFETY: allocated in `new` with this layout.
        unsafe { dealloc(self.allocation.as_ptr(), self.layout) }
    }
}
