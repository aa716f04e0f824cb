//! Allocates an encoder's intermediates, reusing memory that its earlier commands have finished with.
//!
//! The recycler keeps an `Arc` to each reusable tensor that a command has used. When that `Arc` is the
//! last one, the user has dropped the tensor, so no later command can use it. No other unsubmitted
//! encoder uses it either, since that encoder would hold an `Arc` too. The memory can then be reused:
//!
//! - Memory above `BLOCK_BYTES` is freed into the pool through the `Stream`, where it can coalesce.
//! - A smaller intermediate's memory stays here as a spare piece, for a later intermediate that fits.

use std::{cmp::Reverse, ops::Range, sync::Arc};

use super::{
    memory::{Address, Memory, Owner},
    placed::segments_of,
    storage::Buffers,
    stream::Stream,
};
use crate::{
    api::offset_pool::Allocation,
    base::{
        error::AllocError,
        settings::{BLOCK_BYTES, POLLS_FOR_REUSE},
    },
};

pub(super) struct Recycler {
    /// This encoder's intermediates that have memory.
    temps: Watched,
    /// Other tensors that its commands use, if they are runs of pages from the same pool.
    inputs: Watched,
    /// The allocations made for intermediates. A piece is reused whole, and never split.
    pieces: Vec<Piece>,
    /// The indices of pieces that no intermediate is using.
    spare: Vec<usize>,
    /// The indices of pieces that went back to the pool. New pieces take these slots.
    vacant: Vec<usize>,
    /// Dropped inputs that the stream could not free. They do not become spare pieces, because they may be
    /// charged to another child or quota.
    stranded: Vec<Allocation<Buffers>>,
    /// The records of dropped intermediates, which new ones reuse to avoid a heap allocation.
    pub(super) records: Vec<Arc<Memory>>,
    pub(super) stream: Stream<Buffers>,
}

/// One allocation from the pool, which serves one intermediate at a time.
struct Piece {
    /// `None` while the intermediate's `Memory` owns the allocation, or if the piece is vacant.
    range: Option<Allocation<Buffers>>,
    address: Address,
    capacity: u64,
}

/// Tensors that are polled to see whether they have been dropped. Each poll checks a bounded number and
/// resumes where the last one stopped, so its cost does not grow with the number of tensors.
#[derive(Default)]
struct Watched {
    held: Vec<Arc<Memory>>,
    /// The next poll checks the indices below this one. Zero starts again from the end.
    next: usize,
}

impl Recycler {
    pub(super) fn new(stream: Stream<Buffers>) -> Self {
        Self {
            temps: Watched::default(),
            inputs: Watched::default(),
            pieces: Vec::new(),
            spare: Vec::new(),
            vacant: Vec::new(),
            stranded: Vec::new(),
            records: Vec::new(),
            stream,
        }
    }

    /// Retains a tensor that is not one of this encoder's intermediates, to reuse its memory once it is
    /// dropped. Returns `false`, and retains nothing, if that memory is too small or from another pool.
    #[inline]
    pub(super) fn watch(&mut self, memory: &Arc<Memory>) -> bool {
        let Some(range) = memory.range() else { return false };
        if range.len() <= BLOCK_BYTES || !self.stream.pool.owns(range) {
            return false;
        }
        self.inputs.held.push(Arc::clone(memory));
        true
    }

    /// The tensors that [`watch`](Self::watch) has retained, and that have not been found dropped.
    pub(super) fn inputs(&self) -> &[Arc<Memory>] {
        &self.inputs.held
    }

    /// Gives an intermediate its memory, in none of the buffers of `apart_from`.
    #[inline]
    pub(super) fn place(
        &mut self,
        memory: &Arc<Memory>,
        apart_from: &[&Memory],
    ) -> Result<(), AllocError> {
        let bytes = memory.temp_bytes;
        self.collect(POLLS_FOR_REUSE, bytes > BLOCK_BYTES);
        // A spare piece is taken only if the intermediate, aligned, fills more than half of it.
        let capacities = bytes..bytes.max(self.stream.pool.alignment()).saturating_mul(2);
        let piece = match self.take_spare(POLLS_FOR_REUSE, capacities, apart_from) {
            Some(piece) => piece,
            None => self.allocate(bytes, apart_from)?,
        };
        memory.place(self.pieces[piece].address, piece);
        self.temps.held.push(Arc::clone(memory));
        Ok(())
    }

    /// Moves an intermediate's allocation from its piece into its `Memory`, for a use that needs more than
    /// the address. It does nothing for other tensors.
    pub(super) fn attach_owner(&mut self, memory: &Memory) {
        if memory.is_pending() && memory.is_placed() {
            self.pieces[memory.piece()].hand_to(memory);
        }
    }

    /// Lets anybody use the intermediates that are still alive.
    pub(super) fn mark_submitted(&mut self) {
        for memory in &self.temps.held {
            if Arc::strong_count(memory) > 1 {
                self.pieces[memory.piece()].hand_to(memory);
                _ = memory.submitted.set(());
            }
        }
    }

    /// Allocates a new piece from the pool, and returns its index. If the pool refuses, this collects
    /// every dropped tensor, and then takes any spare piece that is large enough or asks again.
    #[inline(never)]
    fn allocate(&mut self, bytes: u64, apart_from: &[&Memory]) -> Result<usize, AllocError> {
        for memory in apart_from {
            self.attach_owner(memory);
        }
        let ranges = apart_from.iter().filter_map(|memory| memory.range());
        let avoid = segments_of(&self.stream.pool, ranges);
        let range = match self.stream.allocate(bytes, &avoid) {
            Ok(range) => range,
            Err(error) => {
                let has_freed = self.collect(usize::MAX, true) > 0;
                match self.take_spare(usize::MAX, bytes..u64::MAX, apart_from) {
                    Some(piece) => return Ok(piece),
                    None if has_freed => self.stream.allocate(bytes, &avoid)?,
                    None => return Err(error),
                }
            }
        };
        let piece =
            Piece { address: range.address(), capacity: range.capacity(), range: Some(range) };
        if let Some(index) = self.vacant.pop() {
            self.pieces[index] = piece;
            return Ok(index);
        }
        self.pieces.push(piece);
        Ok(self.pieces.len() - 1)
    }

    /// Takes a spare piece whose capacity is in `capacities`, outside the buffers of `apart_from`. Only the
    /// last `max_checks` spare pieces are considered.
    #[inline(always)]
    fn take_spare(
        &mut self,
        max_checks: usize,
        capacities: Range<u64>,
        apart_from: &[&Memory],
    ) -> Option<usize> {
        for index in (self.spare.len().saturating_sub(max_checks)..self.spare.len()).rev() {
            let Piece { address, capacity, .. } = &self.pieces[self.spare[index]];
            if capacities.contains(capacity)
                && apart_from.iter().all(|memory| memory.address().buffer != address.buffer)
            {
                return Some(self.spare.swap_remove(index));
            }
        }
        None
    }

    /// Reclaims the memory of dropped tensors, and returns how many it found. It checks up to `max_checks`
    /// intermediates and, if `with_inputs` is set, as many inputs.
    #[inline(always)]
    fn collect(&mut self, max_checks: usize, with_inputs: bool) -> usize {
        let mut dropped = self.temps.take_dropped(max_checks, |mut memory| {
            let index = memory.piece();
            let piece = &mut self.pieces[index];
            if piece.range.is_none() {
                piece.range = memory.take_range();
            }
            if memory.temp_bytes > BLOCK_BYTES
                && let Some(range) = piece.range.take()
                && let Err(range) = self.stream.free(range)
            {
                piece.range = Some(range);
            }
            if piece.range.is_some() {
                self.spare.push(index);
            } else {
                self.vacant.push(index);
            }
            self.records.push(memory);
        });
        if with_inputs {
            dropped += self.inputs.take_dropped(max_checks, |mut memory| {
                if let Some(range) = memory.take_range()
                    && let Err(range) = self.stream.free(range)
                {
                    self.stranded.push(range);
                }
            });
        }
        dropped
    }
}

impl Drop for Recycler {
    /// Frees the pieces in descending order of address. The pool hands out the block that was freed last,
    /// so a fixed order gives a repeated step the same blocks, and therefore the same bind groups.
    fn drop(&mut self) {
        for memory in &mut self.temps.held {
            let piece = &mut self.pieces[memory.piece()];
            if piece.range.is_none() {
                piece.range = memory.take_range();
            }
        }
        self.pieces.sort_unstable_by_key(|piece| Reverse(piece.address));
        self.pieces.clear();
    }
}

impl Piece {
    fn hand_to(&mut self, memory: &Memory) {
        if let Some(range) = self.range.take() {
            memory.owner.get_or_init(|| Owner::Range(range));
        }
    }
}

impl Watched {
    /// Checks up to `max_checks` tensors, passes each dropped one to `each`, and returns their number.
    #[inline(always)]
    fn take_dropped(&mut self, max_checks: usize, mut each: impl FnMut(Arc<Memory>)) -> usize {
        let before = self.held.len();
        // Go downwards, so that the element that `swap_remove` moves has been checked already.
        let end =
            if self.next == 0 || max_checks >= before { before } else { self.next.min(before) };
        self.next = end.saturating_sub(max_checks);
        for index in (self.next..end).rev() {
            if Arc::strong_count(&self.held[index]) == 1 {
                each(self.held.swap_remove(index));
            }
        }
        before - self.held.len()
    }
}
