//! Collections in a pool, through allocator-api2.
//!
//! An allocation is a buffer of bytes that keeps its own handle in a trailer. A collection may leave
//! bytes uninitialised, which `scratch` must never show, so they are cleared before the pool has them back.

#![allow(unsafe_code)]

use std::{
    alloc::Layout,
    mem::ManuallyDrop,
    ops::{Deref, Range},
    ptr::NonNull,
};

use allocator_api2::alloc::{AllocError, Allocator};

use super::{buffer::Buffer, pool::Pool, quota::Quota};
use crate::{pool::RawAllocation, storage::AnyHost};

type Trailer = RawAllocation<AnyHost>;
type Allocated = Result<NonNull<[u8]>, AllocError>;

/// Leaves the buffer in its own trailer, after `bytes`.
fn hand_out(buffer: Buffer<u8>, bytes: usize) -> NonNull<[u8]> {
    let raw = buffer.into_raw();
    assert!(bytes + size_of::<Trailer>() <= raw.capacity() as usize);
    let start = NonNull::new(raw.address()).expect("it has memory");
    // SAFETY: within the allocation.
    unsafe { start.add(bytes).cast::<Trailer>().write_unaligned(raw) };
    NonNull::slice_from_raw_parts(start, bytes)
}

/// The buffer of an allocation, as long as that with its trailer. It must not be read, nor be dropped
/// except by [`clear_and_free`].
///
/// # Safety
///
/// [`hand_out`] gave these bytes. The result is their one owner, unless it is forgotten.
unsafe fn take_back(start: NonNull<u8>, bytes: usize) -> ManuallyDrop<Buffer<u8>> {
    // SAFETY: the caller's promise.
    ManuallyDrop::new(unsafe {
        Buffer::from_raw(
            start.add(bytes).cast::<Trailer>().read_unaligned(),
            bytes + size_of::<Trailer>(),
        )
    })
}

/// Clears some of a buffer's bytes, which may be uninitialised. If that fails it must never be freed.
fn clear(buffer: &ManuallyDrop<Buffer<u8>>, bytes: Range<usize>) -> bool {
    assert!(bytes.start <= bytes.end && bytes.end <= buffer.capacity());
    // SAFETY: within the buffer, which nothing borrows as a slice.
    buffer.raw.pages().is_none_or(|pages| unsafe {
        pages.storage().clear(buffer.raw.address().add(bytes.start), bytes.len())
    })
}

/// Frees a buffer whose first `bytes` may be uninitialised.
fn clear_and_free(buffer: Buffer<u8>, bytes: usize) {
    let buffer = ManuallyDrop::new(buffer);
    if clear(&buffer, 0..bytes) {
        drop(ManuallyDrop::into_inner(buffer));
    }
}

/// Each allocation takes 24 bytes more than its size, which count against limits, and is cleared when it is
/// freed. A refusal is the collection's to handle, so use its `try_` methods.
///
/// ```
/// let pool = tensorpool::Pool::builder().max_bytes(1 << 20).build()?;
/// let mut names = hashbrown::HashMap::new_in(&pool);
/// names.insert(7, "seven");
/// let mut ids = allocator_api2::vec::Vec::<u64, _>::new_in(pool.clone());
/// assert!(ids.try_reserve(1000).is_ok() && ids.try_reserve(1 << 20).is_err());
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
// SAFETY: an allocation is a buffer's memory, which is its own and outlives every handle. The slice has
// exactly the layout's size, so a layout that fits it says where the trailer is.
unsafe impl Allocator for Pool {
    fn allocate(&self, layout: Layout) -> Allocated {
        if layout.size() == 0 {
            let start = NonNull::new(std::ptr::without_provenance_mut(layout.align()));
            return start.map(|start| NonNull::slice_from_raw_parts(start, 0)).ok_or(AllocError);
        }
        let bytes = layout.size() + size_of::<Trailer>();
        let (buffer, _) =
            Buffer::aligned(&self.0, bytes, layout.align()).map_err(|_| AllocError)?;
        Ok(hand_out(buffer, layout.size()))
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        if layout.size() > 0 {
            // SAFETY: the caller's promise.
            let buffer = ManuallyDrop::into_inner(unsafe { take_back(start, layout.size()) });
            clear_and_free(buffer, layout.size() + size_of::<Trailer>());
        }
    }

    unsafe fn grow(&self, start: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: the caller's promise.
        unsafe { resize(self, start, old, new) }
    }

    unsafe fn grow_zeroed(&self, start: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: the caller's promise, and the new allocation is no smaller.
        unsafe {
            let grown = resize(self, start, old, new)?;
            grown.cast::<u8>().add(old.size()).write_bytes(0, new.size() - old.size());
            Ok(grown)
        }
    }

    unsafe fn shrink(&self, start: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: the caller's promise.
        unsafe { resize(self, start, old, new) }
    }
}

/// Grows or shrinks an allocation as a buffer does, so that it needs no room for two copies.
///
/// # Safety
///
/// The allocation is `pool`'s, and has the `old` layout.
unsafe fn resize(pool: &Pool, start: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
    let common_bytes = old.size().min(new.size());
    if common_bytes == 0 || new.align() > old.align() {
        let moved = pool.allocate(new)?;
        // SAFETY: the caller's promise, and both are at least this long.
        unsafe {
            start.copy_to_nonoverlapping(moved.cast(), common_bytes);
            pool.deallocate(start, old);
        }
        return Ok(moved);
    }
    /// A panic may leave the trailer naming memory that has moved, and the collection would free that.
    struct Abort;
    impl Drop for Abort {
        fn drop(&mut self) {
            std::process::abort();
        }
    }
    // SAFETY: the caller's promise.
    let mut buffer = unsafe { take_back(start, old.size()) };
    let abort = Abort;
    let (old_bytes, bytes) = (buffer.len, new.size() + size_of::<Trailer>());
    let free_old = |old| clear_and_free(Buffer::holding(old), old_bytes.min(bytes));
    let mut result = Ok(());
    if bytes < old_bytes {
        let is_clear = clear(&buffer, bytes..old_bytes);
        assert!(is_clear, "the system would not clear a collection's memory");
        buffer.len = bytes;
        buffer.shrink(&free_old);
    } else if bytes > buffer.capacity() {
        result = buffer.grow(bytes - old_bytes, &free_old);
    }
    std::mem::forget(abort);
    // After an error the memory has not moved, but its record may be another. So it needs a new trailer too.
    let resized = hand_out(
        ManuallyDrop::into_inner(buffer),
        if result.is_ok() { new.size() } else { old.size() },
    );
    result.map(|()| resized).map_err(|_| AllocError)
}

// SAFETY: it passes every call on, with its caller's promise.
unsafe impl Allocator for Quota {
    fn allocate(&self, layout: Layout) -> Allocated {
        self.deref().allocate(layout)
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        // SAFETY: as above.
        unsafe { self.deref().deallocate(start, layout) }
    }

    unsafe fn grow(&self, start: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: as above.
        unsafe { self.deref().grow(start, old, new) }
    }

    unsafe fn grow_zeroed(&self, start: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: as above.
        unsafe { self.deref().grow_zeroed(start, old, new) }
    }

    unsafe fn shrink(&self, start: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
        // SAFETY: as above.
        unsafe { self.deref().shrink(start, old, new) }
    }
}
