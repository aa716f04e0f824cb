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
    /// An empty tensor, which has no allocation.
    #[default]
    None,
    /// The handle that the allocation returned.
    First(First),
    /// A clone, a slice or an intermediate.
    Counted(Arc<Memory>),
}

pub(super) struct First {
    /// Once `counted` is set, it holds a bitwise copy of this owner, and only that copy is dropped.
    owner: ManuallyDrop<Owner>,
    counted: OnceLock<Arc<Memory>>,
}

impl Share {
    #[inline]
    pub(super) fn sole(owner: Owner) -> Self {
        Self::First(First { owner: ManuallyDrop::new(owner), counted: OnceLock::new() })
    }

    /// The shared record, which the first call creates. `None` for an empty tensor.
    #[inline]
    pub(super) fn memory(&self) -> Option<&Arc<Memory>> {
        match self {
            Self::None => None,
            Self::First(First { owner, counted }) => Some(counted.get_or_init(|| {
                // SAFETY: an owner consists of numbers and shared pointers that never change, so both
                // copies can be read at once. The new copy lives at least as long as the original,
                // because `counted` holds it. `First::drop` does not drop the original.
                Arc::new(Memory::new(unsafe { ptr::read(&**owner) }))
            })),
            Self::Counted(memory) => Some(memory),
        }
    }

    /// `None` for an empty tensor, and for an intermediate whose recycler holds the allocation.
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
        match self {
            Self::None => None,
            Self::First(first) => first.counted.get(),
            Self::Counted(memory) => Some(memory),
        }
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
            // SAFETY: `counted` was never set, so this is the only copy of the owner.
            unsafe { ManuallyDrop::drop(&mut self.owner) };
        }
    }
}
