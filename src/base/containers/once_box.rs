//! A box that is filled once.

#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ptr::{self, NonNull},
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::array::{boxed, unbox};
use crate::base::{error::AllocError, sync::AtomicPtr};

/// Threads that race to fill it do not wait: the losers drop theirs.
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

    #[inline]
    pub(crate) fn get_or_fill(
        &self,
        make: impl FnOnce() -> Result<T, AllocError>,
    ) -> Result<&T, AllocError> {
        match self.get() {
            Some(value) => Ok(value),
            None => self.fill(make),
        }
    }

    #[cold]
    #[inline(never)]
    fn fill(&self, make: impl FnOnce() -> Result<T, AllocError>) -> Result<&T, AllocError> {
        Ok(self.put(boxed(make()?)?))
    }

    /// Fills the box with what `spare` has, unless it is full. This allocates nothing.
    pub(crate) fn get_or_take(&self, spare: Self) -> Option<&T> {
        if let Some(value) = self.get() {
            return Some(value);
        }
        let value = NonNull::new(spare.value.swap(ptr::null_mut(), Relaxed))?;
        Some(self.put(value))
    }

    /// Moves the value to a box of its own.
    ///
    /// # Safety
    ///
    /// The result is not dropped while any reference from this box is in use.
    pub(crate) unsafe fn take(&self) -> Self {
        // Acquire: pairs with the CAS that put it there.
        Self { value: AtomicPtr::new(self.value.swap(ptr::null_mut(), Acquire)), owns: PhantomData }
    }

    fn put(&self, value: NonNull<T>) -> &T {
        // Release: pairs with `get`, and publishes the value.
        if self.value.compare_exchange(ptr::null_mut(), value.as_ptr(), Release, Relaxed).is_err() {
            // SAFETY: nobody else has seen it.
            unsafe { unbox(value) };
        }
        self.get().expect("filled by this thread or the one that beat it")
    }
}

impl<T> Default for OnceBox<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Drop for OnceBox<T> {
    fn drop(&mut self) {
        if let Some(value) = NonNull::new(self.value.load(Relaxed)) {
            // SAFETY: the box is this value's own.
            unsafe { unbox(value) };
        }
    }
}
