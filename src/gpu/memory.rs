//! The memory under a tensor, which returns to its pool when the last handle, bind group and encoder
//! let go of it.

use std::sync::{Arc, OnceLock, atomic::Ordering::Relaxed};

use super::{
    storage::{Buffer, Buffers},
    stream::StreamId,
};
use crate::{
    api::offset_pool::Allocation,
    base::sync::AtomicU64,
    block_pool::{BlockLayout, Claimed, FreeBlocks},
};

/// Its atomics publish nothing. An encoder writes them only for itself to read, and others come after
/// `submitted`.
#[derive(Default)]
pub(super) struct Memory {
    /// An intermediate's stays with its encoder's recycler for as long as its address is enough.
    pub(super) owner: OnceLock<Owner>,
    /// Zero for an intermediate that no command has written to.
    buffer: AtomicU64,
    offset: AtomicU64,
    /// The last encoder to take hold of it, which need not do so again.
    holder: AtomicU64,
    /// The index of an intermediate's piece in its recycler.
    piece: AtomicU64,
    /// The size of an intermediate, or zero.
    pub(super) temp_bytes: u64,
    /// Until then, an intermediate's encoder has earlier commands that are yet to use the same memory.
    pub(super) submitted: OnceLock<()>,
}

/// A place in a buffer, as numbers that are quick to compare.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Address {
    pub(super) buffer: u64,
    pub(super) offset: u64,
}

impl Address {
    #[inline]
    pub(super) fn plus(self, bytes: u64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

impl Memory {
    pub(super) fn new(owner: Owner) -> Self {
        let (address, memory) = (owner.address(), Self { owner: owner.into(), ..Self::default() });
        memory.set_address(address);
        memory
    }

    /// Makes a record that has no owner that of a new intermediate.
    #[inline]
    pub(super) fn make_temp(&mut self, encoder: StreamId, bytes: u64) {
        (*self.buffer.get_mut(), *self.holder.get_mut(), self.temp_bytes) =
            (0, encoder.get(), bytes);
    }

    #[inline]
    pub(super) fn address(&self) -> Address {
        Address { buffer: self.buffer.load(Relaxed), offset: self.offset.load(Relaxed) }
    }

    #[inline]
    fn set_address(&self, address: Address) {
        self.buffer.store(address.buffer, Relaxed);
        self.offset.store(address.offset, Relaxed);
    }

    #[inline]
    pub(super) fn piece(&self) -> usize {
        self.piece.load(Relaxed) as usize
    }

    #[inline]
    pub(super) fn place(&self, address: Address, piece: usize) {
        self.set_address(address);
        self.piece.store(piece as u64, Relaxed);
    }

    #[inline]
    pub(super) fn is_placed(&self) -> bool {
        self.address().buffer != 0
    }

    /// Whether it is an intermediate whose encoder has not been submitted.
    #[inline]
    pub(super) fn is_pending(&self) -> bool {
        self.temp_bytes > 0 && self.submitted.get().is_none()
    }

    /// It may say no to an encoder that does hold it, if another has taken hold since.
    #[inline]
    pub(super) fn is_held_by(&self, encoder: StreamId) -> bool {
        self.holder.load(Relaxed) == encoder.get()
    }

    #[inline]
    pub(super) fn set_holder(&self, encoder: StreamId) {
        self.holder.store(encoder.get(), Relaxed);
    }

    #[inline]
    pub(super) fn range(&self) -> Option<&Allocation<Buffers>> {
        self.owner.get()?.range()
    }

    /// Takes the range out, if this is the last handle to one.
    pub(super) fn take_range(self: &mut Arc<Self>) -> Option<Allocation<Buffers>> {
        if let Owner::Range(range) = Arc::get_mut(self)?.owner.take()? { Some(range) } else { None }
    }
}

/// `Share` copies its bits, so it must hold no `Box` and no cell.
pub(super) enum Owner {
    Range(Allocation<Buffers>),
    Block(Block),
    /// All of a block pool's buffer, with the blocks that are in use through it.
    Arena(Arc<Arena>, #[expect(dead_code, reason = "it only retains")] Arc<[Arc<Memory>]>),
}

/// The one buffer of a block pool, and its free blocks.
pub(super) struct Arena {
    pub(super) storage: Buffers,
    pub(super) buffer: Buffer,
    pub(super) layout: BlockLayout,
    pub(super) free: FreeBlocks,
}

impl Drop for Arena {
    /// A cached bind group would keep the memory.
    fn drop(&mut self) {
        self.buffer.raw.destroy();
    }
}

pub(super) struct Block {
    pub(super) arena: Arc<Arena>,
    pub(super) claimed: Claimed,
}

impl Drop for Block {
    #[inline]
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        // SAFETY: the block ends here, and its index with it.
        self.arena.free.put(unsafe { Claimed::from_held(self.claimed.index()) });
    }
}

/// Where an owner's memory is.
pub(super) struct Site<'a> {
    pub(super) storage: &'a Buffers,
    pub(super) buffer: &'a Buffer,
    pub(super) offset: u64,
    pub(super) capacity: u64,
}

impl Owner {
    pub(super) fn site(&self) -> Site<'_> {
        let (storage, buffer, offset, bytes, capacity) = match self {
            Self::Range(range) => {
                let (storage, buffer) = range.storage().zip(range.segment()).expect(NOT_EMPTY);
                (storage, buffer, range.offset(), range.len().next_multiple_of(4), range.capacity())
            }
            Self::Block(Block { arena, claimed }) => {
                let offset = arena.layout.offset(claimed.index());
                (&arena.storage, &arena.buffer, offset, 0, arena.layout.stride_bytes)
            }
            Self::Arena(arena, _) => {
                let bytes = arena.buffer.raw.size();
                (&arena.storage, &arena.buffer, 0, bytes, bytes)
            }
        };
        // A tensor that can be bound whole stays so.
        Site {
            storage,
            buffer,
            offset,
            capacity: capacity.min(storage.max_binding_bytes().max(bytes)),
        }
    }

    fn address(&self) -> Address {
        let Site { buffer, offset, .. } = self.site();
        Address { buffer: buffer.id, offset }
    }

    pub(super) fn range(&self) -> Option<&Allocation<Buffers>> {
        if let Self::Range(range) = self { Some(range) } else { None }
    }
}

impl Allocation<Buffers> {
    pub(super) fn address(&self) -> Address {
        Address { buffer: self.segment().expect(NOT_EMPTY).id, offset: self.offset() }
    }
}

const NOT_EMPTY: &str = "an empty tensor has no allocation";
