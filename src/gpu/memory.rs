//! The memory under a tensor, which returns to its pool when the last handle and encoder let go of it.

use std::sync::{Arc, OnceLock, atomic::Ordering::Relaxed};

use super::{
    order::Uses,
    storage::{Buffer, Buffers},
    stream::StreamId,
};
use crate::{
    api::offset_pool::Allocation,
    base::sync::AtomicU64,
    block_pool::{BlockLayout, Claimed, FreeBlocks},
};

/// The record that all handles to one allocation share.
///
/// The atomics publish no other data, so they are `Relaxed`. An encoder writes them for its own later
/// reads. Other threads use an intermediate only after they have seen `submitted` set.
#[derive(Default)]
pub(super) struct Memory {
    /// Unset for an intermediate while commands need only its address. The encoder's recycler holds the
    /// allocation until then.
    pub(super) owner: OnceLock<Owner>,
    /// The buffer's id, or zero for an intermediate that no command has written to.
    buffer: AtomicU64,
    offset: AtomicU64,
    /// The id of an intermediate's encoder.
    encoder: u64,
    /// The index of an intermediate's piece in its recycler.
    piece: AtomicU64,
    /// The size of an intermediate, or zero for any other tensor.
    pub(super) temp_bytes: u64,
    /// Set when an intermediate's encoder is submitted. Before that, earlier commands of the encoder may
    /// still use the same memory for other tensors.
    pub(super) submitted: OnceLock<()>,
    /// It leaves out an intermediate's own encoder.
    pub(super) uses: Uses,
    /// Set for a shader pool's. Threads own different blocks of that, so one's commands hold up no other's calls.
    pub(super) is_shared_by_threads: OnceLock<()>,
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
        let address = owner.address();
        let memory = Self { owner: owner.into(), ..Self::default() };
        memory.set_address(address);
        memory
    }

    /// Resets this record, which must have no owner, for a new intermediate of `encoder`.
    #[inline]
    pub(super) fn make_temp(&mut self, encoder: StreamId, bytes: u64) {
        *self.buffer.get_mut() = 0;
        self.encoder = encoder.get();
        self.temp_bytes = bytes;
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

    /// Whether it is an intermediate of `encoder`.
    #[inline]
    pub(super) fn is_temp_of(&self, encoder: StreamId) -> bool {
        self.encoder == encoder.get()
    }

    /// The blocks that commands reach through it, if it is a block pool's whole buffer.
    #[inline]
    pub(super) fn blocks_in_use(&self) -> &[Arc<Self>] {
        match self.owner.get() {
            Some(Owner::AllBlocks { in_use, .. }) => in_use,
            _ => &[],
        }
    }

    #[inline]
    pub(super) fn range(&self) -> Option<&Allocation<Buffers>> {
        self.owner.get()?.range()
    }

    /// Takes the pool allocation out, if there is one and this is the last handle to it.
    pub(super) fn take_range(self: &mut Arc<Self>) -> Option<Allocation<Buffers>> {
        let memory = Arc::get_mut(self)?;
        match memory.owner.take()? {
            Owner::Range(range) => Some(range),
            _ => None,
        }
    }
}

/// An allocation, which is freed when it is dropped.
///
/// `Share` makes a bitwise copy of an owner and reads both copies. So it must hold no `Box` and no cell.
pub(super) enum Owner {
    /// An allocation from a `GpuPool`.
    Range(Allocation<Buffers>),
    /// One block of a `GpuBlockPool`.
    Block(Block),
    /// A block pool's whole buffer. It retains the blocks that commands reach through it.
    AllBlocks { store: Arc<BlockStore>, in_use: Arc<[Arc<Memory>]> },
}

/// The one buffer of a block pool, and its free blocks.
pub(super) struct BlockStore {
    pub(super) storage: Buffers,
    pub(super) buffer: Buffer,
    pub(super) layout: BlockLayout,
    pub(super) free: FreeBlocks,
}

impl Drop for BlockStore {
    /// Destroys the buffer, because a cached bind group would otherwise keep its memory alive.
    fn drop(&mut self) {
        self.buffer.raw.destroy();
    }
}

pub(super) struct Block {
    pub(super) store: Arc<BlockStore>,
    pub(super) claimed: Claimed,
}

impl Drop for Block {
    #[inline]
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        // SAFETY: this block holds the index, and `self.claimed` is not used again after this drop.
        self.store.free.put(unsafe { Claimed::from_held(self.claimed.index()) });
    }
}

/// Where an owner's memory is.
pub(super) struct Location<'a> {
    pub(super) storage: &'a Buffers,
    pub(super) buffer: &'a Buffer,
    pub(super) offset: u64,
}

impl Owner {
    pub(super) fn location(&self) -> Location<'_> {
        match self {
            Self::Range(range) => {
                let storage = range.storage().expect(NOT_EMPTY);
                let buffer = range.segment().expect(NOT_EMPTY);
                Location { storage, buffer, offset: range.offset() }
            }
            Self::Block(Block { store, claimed }) => Location {
                storage: &store.storage,
                buffer: &store.buffer,
                offset: store.layout.offset(claimed.index()),
            },
            Self::AllBlocks { store, .. } => {
                Location { storage: &store.storage, buffer: &store.buffer, offset: 0 }
            }
        }
    }

    fn address(&self) -> Address {
        let Location { buffer, offset, .. } = self.location();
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
