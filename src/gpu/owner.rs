//! The memory under a tensor: a range from a pool, or a block from an arena.

use std::sync::Arc;

use super::storage::Buffers;
use crate::{
    api::offset_pool::Allocation,
    slab::{BlockLayout, Claimed, FreeBlocks},
};

/// The one buffer of a block pool, and its free blocks.
pub(super) struct Arena {
    pub(super) storage: Buffers,
    pub(super) buffer: wgpu::Buffer,
    pub(super) layout: BlockLayout,
    pub(super) free: FreeBlocks,
}

/// Memory that returns to its pool when the last tensor, bind group and encoder let go of it.
/// `Share` copies its bits, so it must hold no `Box` and no cell.
pub(super) enum Owner {
    Range(Allocation<Buffers>),
    Block(Arc<Arena>, Claimed),
}

impl Drop for Owner {
    #[inline]
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        if let Self::Block(arena, claimed) = self {
            // SAFETY: the owner ends here, and its index with it.
            arena.free.put(unsafe { Claimed::from_held(claimed.index()) });
        }
    }
}

/// Where an owner's memory is.
pub(super) struct Site<'a> {
    pub(super) storage: &'a Buffers,
    pub(super) buffer: &'a wgpu::Buffer,
    pub(super) offset: u64,
    pub(super) capacity: u64,
}

impl Owner {
    pub(super) fn site(&self) -> Option<Site<'_>> {
        let (storage, buffer, offset, capacity) = match self {
            Self::Range(range) => {
                (range.storage()?, range.segment()?, range.offset(), range.capacity())
            }
            Self::Block(arena, claimed) => {
                let offset = arena.layout.offset(claimed.index());
                (&arena.storage, &arena.buffer, offset, arena.layout.stride_bytes)
            }
        };
        Some(Site { storage, buffer, offset, capacity: capacity.min(storage.max_tensor_bytes()) })
    }
}
