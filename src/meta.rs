//! Lock-free containers for bookkeeping.
//!
//! They take memory from `System` and never from the global allocator, which may be the very pool
//! that they belong to, and they report failure instead of aborting.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    marker::PhantomData,
    ops::Deref,
    ptr::{self, NonNull},
    slice,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use crate::{
    error::AllocError,
    sync::{AtomicPtr, AtomicU32},
};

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
    pub(crate) fn new(len: usize, mut element: impl FnMut() -> T) -> Result<Self, AllocError> {
        assert!(len > 0 && size_of::<T>() > 0);
        let layout = Layout::array::<T>(len).map_err(|_| AllocError::NO_METADATA)?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { System.alloc(layout) }.cast::<T>())
            .ok_or(AllocError::NO_METADATA)?;
        for index in 0..len {
            // SAFETY: within the allocation.
            unsafe { start.add(index).write(element()) };
        }
        Ok(Self { start, len })
    }

    fn into_raw(self) -> *mut T {
        std::mem::ManuallyDrop::new(self).start.as_ptr()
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

impl<T> Drop for Array<T> {
    fn drop(&mut self) {
        let layout = Layout::for_value::<[T]>(self);
        // SAFETY: the elements are initialised and owned, and `new` allocated with this layout.
        unsafe {
            ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.len).drop_in_place();
            System.dealloc(self.start.as_ptr().cast(), layout);
        }
    }
}

/// A box that is filled once. Threads that race to fill it do not wait: the losers drop theirs.
pub(crate) struct OnceBox<T> {
    value: AtomicPtr<T>,
    owns: PhantomData<*mut T>,
}

// SAFETY: it owns a `T`.
unsafe impl<T: Send> Send for OnceBox<T> {}
// SAFETY: one thread may put a `T` in for others to share and for yet another to drop.
unsafe impl<T: Send + Sync> Sync for OnceBox<T> {}

impl<T> OnceBox<T> {
    #[cfg(not(loom))]
    pub(crate) const fn new() -> Self {
        Self { value: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }

    #[cfg(loom)]
    pub(crate) fn new() -> Self {
        Self { value: AtomicPtr::new(ptr::null_mut()), owns: PhantomData }
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: a value stays until `self` drops. Acquire: pairs with the CAS that put it there.
        unsafe { self.value.load(Acquire).as_ref() }
    }

    pub(crate) fn get_or_fill(
        &self,
        make: impl FnOnce() -> Result<T, AllocError>,
    ) -> Result<&T, AllocError> {
        if let Some(value) = self.get() {
            return Ok(value);
        }
        let mut value = Some(make()?);
        let boxed = Array::new(1, || value.take().expect("called once"))?;
        let raw = boxed.start.as_ptr();
        if self.value.compare_exchange(ptr::null_mut(), raw, Release, Relaxed).is_ok() {
            boxed.into_raw();
        }
        Ok(self.get().expect("filled by this thread or the one that beat it"))
    }
}

impl<T> Drop for OnceBox<T> {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(self.value.load(Relaxed)) {
            drop(Array { start, len: 1 });
        }
    }
}

/// A list that only grows. Its entries never move, so a paused thread can keep a reference.
pub(crate) struct Table<T> {
    /// Chunk `n` has `FIRST_CHUNK << n` entries.
    chunks: [OnceBox<Array<OnceBox<T>>>; CHUNKS],
    len: AtomicU32,
}

const FIRST_CHUNK: u32 = if cfg!(loom) { 2 } else { 16 };
const CHUNKS: usize = if cfg!(loom) { 3 } else { 27 };

impl<T> Table<T> {
    pub(crate) fn new() -> Self {
        Self { chunks: std::array::from_fn(|_| OnceBox::new()), len: AtomicU32::new(0) }
    }

    /// Adds an entry, and returns it with its id.
    pub(crate) fn push(&self, value: T) -> Result<(u32, &T), AllocError> {
        let id = self.len.fetch_add(1, Relaxed);
        let (chunk, index) = Self::locate(id);
        let entries = (self.chunks.get(chunk).ok_or(AllocError::NO_METADATA)?)
            .get_or_fill(|| Array::new((FIRST_CHUNK as usize) << chunk, OnceBox::new))?;
        Ok((id, entries[index].get_or_fill(|| Ok(value))?))
    }

    /// An upper bound on the number of entries.
    pub(crate) fn len(&self) -> u32 {
        self.len.load(Relaxed)
    }

    /// The entries with their ids, but for those that are still being added.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..self.len()).filter_map(|id| Some((id, self.get(id)?)))
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        u64::from(self.len()) * (size_of::<T>() + size_of::<OnceBox<T>>()) as u64
    }

    #[inline]
    pub(crate) fn get(&self, id: u32) -> Option<&T> {
        let (chunk, index) = Self::locate(id);
        self.chunks.get(chunk)?.get()?[index].get()
    }

    #[inline]
    fn locate(id: u32) -> (usize, usize) {
        let chunk = (id / FIRST_CHUNK + 1).ilog2();
        (chunk as usize, (id - FIRST_CHUNK * ((1 << chunk) - 1)) as usize)
    }
}

impl<T> std::ops::Index<u32> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: u32) -> &T {
        self.get(id).expect("ids come from `push`")
    }
}
