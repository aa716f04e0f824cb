//! Shared ownership that costs nothing until it is shared.

#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    ops::Deref,
    ptr,
    sync::{Arc, OnceLock},
};

use super::owner::Owner;

/// Like an `Arc<Owner>` whose count is made by the first clone, so that allocating a tensor does not
/// call the heap. Each clone has a copy of the owner's bits, and the last drops its copy.
pub(super) struct Share {
    owner: ManuallyDrop<Owner>,
    count: OnceLock<Arc<()>>,
}

impl Share {
    #[inline]
    pub(super) fn new(owner: Owner) -> Self {
        Self { owner: ManuallyDrop::new(owner), count: OnceLock::new() }
    }

    pub(super) fn is_shared(&self) -> bool {
        self.count.get().is_some_and(|count| Arc::strong_count(count) > 1)
    }
}

impl Clone for Share {
    fn clone(&self) -> Self {
        let count = Arc::clone(self.count.get_or_init(Arc::default)).into();
        // SAFETY: an owner is numbers and shared pointers that never change, so its copies can be
        // read side by side, and the count lets only one of them drop.
        Self { owner: unsafe { ptr::read(&self.owner) }, count }
    }
}

impl Deref for Share {
    type Target = Owner;

    fn deref(&self) -> &Owner {
        &self.owner
    }
}

impl Drop for Share {
    #[inline]
    fn drop(&mut self) {
        if self.count.take().is_none_or(|count| Arc::into_inner(count).is_some()) {
            // SAFETY: there never was another copy, or all the others are gone.
            unsafe { ManuallyDrop::drop(&mut self.owner) };
        }
    }
}
