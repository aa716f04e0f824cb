//! The free blocks that a thread keeps: a stack for each size class, the most recently freed on top.
//!
//! A bin's limit doubles whenever it runs full or dry, so a class that is seldom used keeps little.
//! When all together have reached their allowance, they take turns at being halved.

#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr};

use crate::{
    base::{
        containers::Array,
        settings::{BIN_BLOCKS, BIN_BYTES},
    },
    front_end::{Block, CLASSES, SizeClasses},
};

/// Blocks of one class on their way out of a bin.
pub(crate) type Blocks<'a> = &'a mut dyn Iterator<Item = Block>;

/// For each class, `bottom <= top <= limit` point into its `slots`, or are all null. The slots below
/// `top` hold blocks. An array for each field lets one instruction index it by class.
pub(crate) struct Bins {
    top: [*mut Block; CLASSES],
    bottom: [*mut Block; CLASSES],
    limit: [*mut Block; CLASSES],
    slots: Array<Array<MaybeUninit<Block>>>,
    slot_count: usize,
    /// What the bins would hold at their limits.
    bytes_at_limits: u64,
    /// The class that was last halved.
    hand: usize,
}

impl Bins {
    pub(super) const EMPTY: Self = {
        let [top, bottom, limit] = [[ptr::null_mut(); CLASSES]; 3];
        Self { top, bottom, limit, slots: Array::EMPTY, slot_count: 0, bytes_at_limits: 0, hand: 0 }
    };

    /// The most recently freed block of `class`.
    #[inline(always)]
    pub(crate) fn pop(&mut self, class: usize) -> Option<Block> {
        if self.top[class] == self.bottom[class] {
            return None;
        }
        // SAFETY: the slot below `top` holds a block, which lowering `top` moves out.
        unsafe {
            self.top[class] = self.top[class].sub(1);
            Some(Block::read_from(self.top[class]))
        }
    }

    /// Keeps a block of `class`, or hands it back if the bin is full.
    #[inline(always)]
    pub(crate) fn push(&mut self, class: usize, block: Block) -> Result<(), Block> {
        let top = self.top[class];
        if self.is_full(class) {
            return Err(block);
        }
        // SAFETY: `top` is below `limit`, so its slot exists.
        unsafe {
            block.write_to(top);
            self.top[class] = top.add(1);
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn is_full(&self, class: usize) -> bool {
        self.top[class] == self.limit[class]
    }

    /// The most recently freed block of `class` that `suits`.
    pub(crate) fn pop_if(&mut self, class: usize, suits: impl Fn(&Block) -> bool) -> Option<Block> {
        let blocks = self.blocks(class);
        let index = blocks.iter().rposition(suits)?;
        blocks[index..].rotate_left(1);
        self.pop(class)
    }

    /// How many blocks a refill should put in the bin of `class`.
    pub(crate) fn refill_count(&self, class: usize) -> usize {
        (self.capacity(class) - self.len(class)) / 2
    }

    /// Makes the last `count` blocks of `class` come out in the order they went in, so that
    /// consecutive requests get consecutive blocks.
    pub(crate) fn reverse_newest(&mut self, class: usize, count: usize) {
        let older = self.len(class) - count;
        self.blocks(class)[older..].reverse();
    }

    /// Passes on the oldest blocks of a bin, until it is at most half full.
    pub(crate) fn shed(&mut self, class: usize, flush: impl FnOnce(Blocks<'_>)) {
        if let count @ 1.. = self.len(class).saturating_sub(self.capacity(class) / 2) {
            self.blocks(class).rotate_left(count);
            flush(&mut (0..count).map_while(|_| self.pop(class)));
        }
    }

    /// Halves the limit of the bin whose turn it is, unless that is `spared` or keeps one block at most.
    /// Returns the bytes that the limit has lost.
    pub(super) fn halve_next(
        &mut self,
        spared: usize,
        sizes: &SizeClasses,
        flush: impl FnOnce(Blocks<'_>),
    ) -> u64 {
        self.hand = (self.hand + 1) % CLASSES;
        let (class, capacity) = (self.hand, self.capacity(self.hand));
        if class == spared || capacity < 2 {
            return 0;
        }
        self.shed(class, flush);
        self.limit[class] = self.bottom[class].wrapping_add(capacity / 2);
        let bytes = capacity.div_ceil(2) as u64 * sizes.block_bytes(class);
        self.bytes_at_limits -= bytes;
        bytes
    }

    /// The bytes that the next doubling would add to a bin's limit.
    pub(crate) fn widening_bytes(&self, class: usize, block_bytes: u64) -> u64 {
        let capacity_bytes = self.capacity(class) as u64 * block_bytes;
        let most_bytes = BIN_BYTES.min(BIN_BLOCKS * block_bytes).max(block_bytes);
        let bytes = capacity_bytes.max(block_bytes).min(most_bytes - capacity_bytes);
        if bytes < block_bytes { 0 } else { bytes }
    }

    /// How many of `bytes` more a bin may have. Its first block does not count against the allowance.
    pub(crate) fn allowed_bytes(&self, class: usize, bytes: u64, allowance_bytes: u64) -> u64 {
        match self.capacity(class) {
            0 => bytes,
            _ => bytes.min(allowance_bytes.saturating_sub(self.bytes_at_limits)),
        }
    }

    /// Raises a bin's limit by the blocks in `bytes`, and returns their bytes.
    pub(super) fn widen(&mut self, class: usize, block_bytes: u64, bytes: u64) -> Option<u64> {
        let more = Some(bytes / block_bytes).filter(|&more| more > 0)?;
        let (len, capacity) = (self.len(class), self.capacity(class) + more as usize);
        if self.slots.is_empty() {
            self.slots = Array::new(CLASSES, |_| Array::default()).ok()?;
        }
        if capacity > self.slots[class].len() {
            let slots = Array::new(capacity.next_power_of_two(), |_| MaybeUninit::uninit()).ok()?;
            let bottom = slots.start().as_ptr().cast::<Block>();
            // SAFETY: the new slots are more than the old, and take over their blocks.
            unsafe { bottom.copy_from_nonoverlapping(self.blocks(class).as_ptr(), len) };
            self.slot_count += slots.len() - self.slots[class].len();
            (self.bottom[class], self.top[class]) = (bottom, bottom.wrapping_add(len));
            self.slots[class] = slots;
        }
        self.limit[class] = self.bottom[class].wrapping_add(capacity);
        self.bytes_at_limits += more * block_bytes;
        Some(more * block_bytes)
    }

    /// Passes on every block, lowers every limit to zero, and returns the bytes of the old limits.
    pub(super) fn drain(&mut self, mut flush: impl FnMut(Blocks<'_>)) -> u64 {
        if self.bytes_at_limits > 0 {
            for class in 0..CLASSES {
                if self.len(class) > 0 {
                    flush(&mut std::iter::from_fn(|| self.pop(class)));
                }
                self.limit[class] = self.top[class];
            }
        }
        std::mem::take(&mut self.bytes_at_limits)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.top == self.bottom
    }

    pub(crate) fn bytes_at_limits(&self) -> u64 {
        self.bytes_at_limits
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        (size_of_val(&*self.slots) + self.slot_count * size_of::<Block>()) as u64
    }

    fn len(&self, class: usize) -> usize {
        (self.top[class].addr() - self.bottom[class].addr()) / size_of::<Block>()
    }

    fn capacity(&self, class: usize) -> usize {
        (self.limit[class].addr() - self.bottom[class].addr()) / size_of::<Block>()
    }

    /// The oldest first.
    fn blocks(&mut self, class: usize) -> &mut [Block] {
        match self.len(class) {
            0 => &mut [],
            // SAFETY: these slots hold blocks, and `self` is borrowed uniquely.
            len => unsafe { std::slice::from_raw_parts_mut(self.bottom[class], len) },
        }
    }
}
