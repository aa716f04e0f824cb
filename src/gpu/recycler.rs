//! Memory for one encoder's intermediates, out of what its earlier commands have finished with.
//!
//! The recycler holds each tensor that a command has named. Once it is the last to, no later command can
//! name that tensor, and no other encoder has yet to be submitted with it.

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
        settings::{BLOCK_BYTES, LOOKS_FOR_REUSE},
    },
};

pub(super) struct Recycler {
    temps: Watched,
    /// Other tensors, if they are runs of the same pool.
    inputs: Watched,
    /// All that it has had from the pool for intermediates, and has not given back. Those that are not
    /// lent are reused whole.
    pieces: Vec<Piece>,
    spare: Vec<usize>,
    /// The indices of pieces that are gone.
    vacant: Vec<usize>,
    /// Inputs that the stream could not free. They may be charged to another child or quota.
    stranded: Vec<Allocation<Buffers>>,
    /// Records of dropped intermediates, which spare the next ones a call to the heap.
    pub(super) records: Vec<Arc<Memory>>,
    pub(super) stream: Stream<Buffers>,
}

struct Piece {
    /// `None` while its intermediate has it.
    range: Option<Allocation<Buffers>>,
    address: Address,
    capacity: u64,
}

/// Tensors that are looked at in turn, so that a look costs the same however many there are.
#[derive(Default)]
struct Watched {
    held: Vec<Arc<Memory>>,
    next: usize,
}

impl Recycler {
    pub(super) fn new(stream: Stream<Buffers>) -> Self {
        let (temps, inputs, pieces, spare, vacant, stranded, records) = Default::default();
        Self { temps, inputs, pieces, spare, vacant, stranded, records, stream }
    }

    /// Holds a tensor that is no intermediate of this encoder, or says that it could not be reused.
    #[inline]
    pub(super) fn watch(&mut self, memory: &Arc<Memory>) -> bool {
        let is_own_run = |it: &Allocation<_>| it.len() > BLOCK_BYTES && self.stream.pool.owns(it);
        let is_watched = memory.range().is_some_and(is_own_run);
        is_watched.then(|| self.inputs.held.push(Arc::clone(memory))).is_some()
    }

    /// Gives an intermediate its memory, in none of the buffers of `apart_from`.
    #[inline]
    pub(super) fn place(
        &mut self,
        memory: &Arc<Memory>,
        apart_from: &[&Memory],
    ) -> Result<(), AllocError> {
        let bytes = memory.temp_bytes;
        self.collect(LOOKS_FOR_REUSE, bytes > BLOCK_BYTES);
        let snug = bytes..bytes.max(self.stream.pool.alignment()).saturating_mul(2);
        let piece = match self.take_spare(LOOKS_FOR_REUSE, snug, apart_from) {
            Some(piece) => piece,
            None => self.allocate(bytes, apart_from)?,
        };
        memory.place(self.pieces[piece].address, piece);
        self.temps.held.push(Arc::clone(memory));
        Ok(())
    }

    /// Hands one of this encoder's intermediates its owner, for a use that needs more than its address.
    pub(super) fn settle(&mut self, memory: &Memory) {
        if memory.is_pending() && memory.is_placed() {
            self.pieces[memory.piece()].hand_to(memory);
        }
    }

    /// Lets anybody use the intermediates that are still alive.
    pub(super) fn mark_submitted(&mut self) {
        for memory in self.temps.held.iter().filter(|it| Arc::strong_count(it) > 1) {
            self.pieces[memory.piece()].hand_to(memory);
            _ = memory.submitted.set(());
        }
    }

    #[inline(never)]
    fn allocate(&mut self, bytes: u64, apart_from: &[&Memory]) -> Result<usize, AllocError> {
        apart_from.iter().for_each(|memory| self.settle(memory));
        let avoid = segments_of(&self.stream.pool, apart_from.iter().filter_map(|it| it.range()));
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
        let index = self.vacant.pop().unwrap_or(self.pieces.len());
        match self.pieces.get_mut(index) {
            Some(vacant) => *vacant = piece,
            None => self.pieces.push(piece),
        }
        Ok(index)
    }

    #[inline(always)]
    fn take_spare(
        &mut self,
        looks: usize,
        capacities: Range<u64>,
        apart_from: &[&Memory],
    ) -> Option<usize> {
        for index in (self.spare.len().saturating_sub(looks)..self.spare.len()).rev() {
            let Piece { address, capacity, .. } = &self.pieces[self.spare[index]];
            if capacities.contains(capacity)
                && apart_from.iter().all(|memory| memory.address().buffer != address.buffer)
            {
                return Some(self.spare.swap_remove(index));
            }
        }
        None
    }

    /// Looks at up to `looks` intermediates, and as many inputs `with_inputs`, and returns how many
    /// of them had been dropped.
    #[inline(always)]
    fn collect(&mut self, looks: usize, with_inputs: bool) -> usize {
        let mut dropped = self.temps.take_dropped(looks, |mut memory| {
            let index = memory.piece();
            let piece = &mut self.pieces[index];
            if piece.range.is_none() {
                piece.range = memory.take_range();
            }
            if memory.temp_bytes > BLOCK_BYTES {
                piece.range = piece.range.take().and_then(|range| self.stream.free(range).err());
            }
            if piece.range.is_some() { &mut self.spare } else { &mut self.vacant }.push(index);
            self.records.push(memory);
        });
        if with_inputs {
            dropped += self.inputs.take_dropped(looks, |mut memory| {
                let kept = memory.take_range().and_then(|range| self.stream.free(range).err());
                self.stranded.extend(kept);
            });
        }
        dropped
    }
}

impl Drop for Recycler {
    /// The pool hands out the block that was freed last. Freeing in one order lets a step that repeats
    /// get the same blocks, and so the same bind groups.
    fn drop(&mut self) {
        for memory in &mut self.temps.held {
            let range = &mut self.pieces[memory.piece()].range;
            *range = range.take().or_else(|| memory.take_range());
        }
        self.pieces.sort_unstable_by_key(|piece| Reverse(piece.address));
        self.pieces.clear();
    }
}

impl Piece {
    fn hand_to(&mut self, memory: &Memory) {
        self.range.take().map(|range| memory.owner.get_or_init(|| Owner::Range(range)));
    }
}

impl Watched {
    #[inline(always)]
    fn take_dropped(&mut self, looks: usize, mut each: impl FnMut(Arc<Memory>)) -> usize {
        let before = self.held.len();
        // Downwards, so that what `swap_remove` moves has had its turn.
        let end = if self.next == 0 || looks >= before { before } else { self.next.min(before) };
        self.next = end.saturating_sub(looks);
        for index in (self.next..end).rev() {
            if Arc::strong_count(&self.held[index]) == 1 {
                each(self.held.swap_remove(index));
            }
        }
        before - self.held.len()
    }
}
