//! Boxes and boxed slices.

#![allow(unsafe_code)]

use core::{
    alloc::{GlobalAlloc, Layout},
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
    slice,
};
#[cfg(feature = "std")]
use std::alloc::System;

use crate::base::error::AllocError;

/// Without `std` there is only the global allocator, and no pool that it could call back into.
#[cfg(not(feature = "std"))]
struct System;

#[cfg(not(feature = "std"))]
// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for System {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the global allocator asks for what the caller has promised.
        unsafe { alloc::alloc::alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the global allocator asks for what the caller has promised.
        unsafe { alloc::alloc::dealloc(start, layout) }
    }
}

/// What the system's allocator adds to each allocation, at most.
#[cfg(feature = "std")]
pub(crate) const HEADER_BYTES: u64 = 16;

/// Moves `value` to the heap, until [`unbox`] ends it.
#[cfg(feature = "std")]
pub(crate) fn boxed<T>(value: T) -> Result<NonNull<T>, AllocError> {
    let start = allocate::<T>(1)?;
    // SAFETY: there is room for one.
    unsafe { start.write(value) };
    Ok(start)
}

/// # Safety
///
/// `start` came from [`boxed`], and nothing uses it again.
#[cfg(feature = "std")]
pub(crate) unsafe fn unbox<T>(start: NonNull<T>) {
    drop(Array { start, len: 1 });
}

/// Room for `len` values. Once it holds one value, it is as if from `boxed`.
pub(crate) fn allocate<T>(len: usize) -> Result<NonNull<T>, AllocError> {
    assert!(len > 0 && size_of::<T>() > 0);
    let layout = Layout::array::<T>(len).map_err(|_| AllocError::NO_METADATA)?;
    // SAFETY: the layout is not empty.
    NonNull::new(unsafe { System.alloc(layout) }.cast()).ok_or(AllocError::NO_METADATA)
}

/// Has the system's allocator give its free memory back. Only glibc's keeps much of it unless it is asked.
#[cfg(feature = "std")]
pub(crate) fn release_free_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu", not(loom)))]
    // SAFETY: it changes no allocation.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// A boxed slice.
pub(crate) struct Array<T> {
    start: NonNull<T>,
    len: usize,
}

// SAFETY: it owns its elements as a `Box<[T]>` does.
unsafe impl<T: Send> Send for Array<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Array<T> {}

impl<T> Array<T> {
    pub(crate) const EMPTY: Self = Self { start: NonNull::dangling(), len: 0 };

    /// `len` is not zero.
    pub(crate) fn new(len: usize, mut element: impl FnMut(usize) -> T) -> Result<Self, AllocError> {
        let start = allocate::<T>(len)?;
        for index in 0..len {
            // SAFETY: within the allocation.
            unsafe { start.add(index).write(element(index)) };
        }
        Ok(Self { start, len })
    }

    /// The first element, for access that outlasts a borrow of the array.
    #[cfg(feature = "std")]
    pub(crate) fn start(&self) -> NonNull<T> {
        self.start
    }
}

impl<T> Default for Array<T> {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl<T> Deref for Array<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: `new` initialised `len` elements.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Array<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        /// Frees the memory even if an element's destructor panics.
        struct Memory(*mut u8, Layout);
        impl Drop for Memory {
            fn drop(&mut self) {
                // SAFETY: allocated with this layout.
                unsafe { System.dealloc(self.0, self.1) }
            }
        }
        if self.len > 0 {
            let _memory = Memory(self.start.as_ptr().cast(), Layout::for_value::<[T]>(self));
            // SAFETY: the elements are initialised and owned.
            unsafe { ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.len).drop_in_place() };
        }
    }
}
