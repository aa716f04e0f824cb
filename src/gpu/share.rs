//! Shared ownership that costs nothing until it is shared.

#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    ptr,
    sync::{Arc, OnceLock},
};

use super::memory::{Memory, Owner};

/// Like an `Option<Arc<Memory>>`, but a new tensor has no `Arc` until one is needed, so that allocating
/// it does not call the heap.
#[derive(Default)]
pub(super) enum Share {
    /// There never were any bytes.
    #[default]
    None,
    First(First),
    Counted(Arc<Memory>),
}

pub(super) struct First {
    /// Once there is an `Arc`, that has a copy of these bits, and drops it.
    owner: ManuallyDrop<Owner>,
    counted: OnceLock<Arc<Memory>>,
}

impl Share {
    #[inline]
    pub(super) fn sole(owner: Owner) -> Self {
        Self::First(First { owner: ManuallyDrop::new(owner), counted: OnceLock::new() })
    }

    #[inline]
    pub(super) fn memory(&self) -> Option<&Arc<Memory>> {
        match self {
            Self::None => None,
            Self::First(First { owner, counted }) => Some(counted.get_or_init(|| {
                // SAFETY: an owner is numbers and shared pointers that never change, so its two copies
                // can be read side by side. The new one lives at least as long, and the old is not dropped.
                Arc::new(Memory::new(unsafe { ptr::read(&**owner) }))
            })),
            Self::Counted(memory) => Some(memory),
        }
    }

    /// `None` also for an intermediate whose encoder has the owner.
    #[inline]
    pub(super) fn owner(&self) -> Option<&Owner> {
        match self {
            Self::None => None,
            Self::First(first) => Some(&first.owner),
            Self::Counted(memory) => memory.owner.get(),
        }
    }

    /// The `Arc`, if it has been made.
    pub(super) fn counted(&self) -> Option<&Arc<Memory>> {
        if let Self::First(first) = self { first.counted.get() } else { self.memory() }
    }
}

impl Clone for Share {
    fn clone(&self) -> Self {
        self.memory().cloned().map_or(Self::None, Self::Counted)
    }
}

impl Drop for First {
    #[inline]
    fn drop(&mut self) {
        if self.counted.get_mut().is_none() {
            // SAFETY: there never was another copy.
            unsafe { ManuallyDrop::drop(&mut self.owner) };
        }
    }
}
