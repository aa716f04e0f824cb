//! The free blocks that a thread keeps: a stack for each size class, the most recently freed on top.
//!
//! A bin's capacity doubles whenever it runs full or dry, so a class that is seldom used keeps little.

#![allow(unsafe_code)]

use std::{iter, mem::MaybeUninit, ptr};

use super::{size_class::CLASSES, slab::Block};
use crate::base::{
    containers::Array,
    settings::{BIN_BLOCKS, BIN_BYTES},
};

/// Blocks of one class on their way out of a bin.
pub(crate) type Blocks<'a> = &'a mut dyn Iterator<Item = Block>;

/// The size of a class's blocks.
#[derive(Clone, Copy)]
pub(crate) struct BlockSize {
    pub(crate) bytes: u64,
    /// What a place in a bin counts for against the cache's limit.
    pub(crate) counted_bytes: u64,
}

/// For each class, `bottom <= top <= limit` point into its `slots`, or are all null. The slots below
/// `top` hold blocks. Each pointer has an array of its own, so that one instruction can index it by class.
pub(crate) struct Bins {
    top: [*mut Block; CLASSES],
    bottom: [*mut Block; CLASSES],
    limit: [*mut Block; CLASSES],
    slots: Array<Array<MaybeUninit<Block>>>,
    slot_count: usize,
    /// What the bins would hold if all were full.
    capacity_bytes: u64,
    /// What those blocks count for against the cache's limit.
    counted_bytes: u64,
}

impl Bins {
    pub(super) const EMPTY: Self = Self {
        top: [ptr::null_mut(); CLASSES],
        bottom: [ptr::null_mut(); CLASSES],
        limit: [ptr::null_mut(); CLASSES],
        slots: Array::EMPTY,
        slot_count: 0,
        capacity_bytes: 0,
        counted_bytes: 0,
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
    pub(crate) fn shed(&mut self, class: usize, free: impl FnOnce(Blocks<'_>)) {
        let count = self.len(class).saturating_sub(self.capacity(class) / 2);
        if count > 0 {
            self.blocks(class).rotate_left(count);
            free(&mut (0..count).map_while(|_| self.pop(class)));
        }
    }

    /// The blocks that the next doubling would add to a bin's capacity, if all bins together may have
    /// `allowance_bytes`. A bin's first block is allowed in any case.
    pub(crate) fn growth_blocks(
        &self,
        class: usize,
        block_bytes: u64,
        allowance_bytes: u64,
    ) -> u64 {
        let blocks = self.capacity(class) as u64;
        if blocks == 0 {
            return 1;
        }
        let most_blocks = (BIN_BYTES / block_bytes).clamp(1, BIN_BLOCKS);
        let allowed_blocks = allowance_bytes.saturating_sub(self.capacity_bytes) / block_bytes;
        blocks.min(most_blocks - blocks).min(allowed_blocks)
    }

    /// Raises a bin's capacity by `blocks`, and says whether there was memory for that.
    pub(super) fn grow(&mut self, class: usize, size: BlockSize, blocks: u64) -> bool {
        let (len, capacity) = (self.len(class), self.capacity(class) + blocks as usize);
        if self.slots.is_empty() {
            let Ok(slots) = Array::new(CLASSES, |_| Array::default()) else { return false };
            self.slots = slots;
        }
        if capacity > self.slots[class].len() {
            let Ok(slots) = Array::new(capacity.next_power_of_two(), |_| MaybeUninit::uninit())
            else {
                return false;
            };
            let bottom = slots.start().as_ptr().cast::<Block>();
            // SAFETY: the new slots are more than the old, and take over their blocks.
            unsafe { bottom.copy_from_nonoverlapping(self.blocks(class).as_ptr(), len) };
            self.slot_count += slots.len() - self.slots[class].len();
            self.bottom[class] = bottom;
            self.top[class] = bottom.wrapping_add(len);
            self.slots[class] = slots;
        }
        self.limit[class] = self.bottom[class].wrapping_add(capacity);
        self.capacity_bytes += blocks * size.bytes;
        self.counted_bytes += blocks * size.counted_bytes;
        true
    }

    /// Passes on every block, lowers every capacity to zero, and returns what the old capacities counted for.
    pub(super) fn drain(&mut self, mut free: impl FnMut(Blocks<'_>)) -> u64 {
        if self.capacity_bytes > 0 {
            for class in 0..CLASSES {
                if self.len(class) > 0 {
                    free(&mut iter::from_fn(|| self.pop(class)));
                }
                self.limit[class] = self.top[class];
            }
        }
        self.capacity_bytes = 0;
        std::mem::take(&mut self.counted_bytes)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.top == self.bottom
    }

    pub(crate) fn counted_bytes(&self) -> u64 {
        self.counted_bytes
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

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{
        front_end::{SizeClasses, Slabs},
        pages::Address,
    };

    const SIZE: BlockSize = BlockSize { bytes: 64, counted_bytes: 64 };

    #[test]
    fn the_newest_block_comes_out_first_and_the_oldest_are_shed() {
        let slabs = Slabs::new(Address::NONE, &SizeClasses::usual(), 1).unwrap();
        let mut bins = Bins::EMPTY;
        assert!(bins.is_full(0) && bins.grow(0, SIZE, 4));
        assert!(slabs.four_blocks(0).into_iter().all(|block| bins.push(0, block).is_ok()));
        assert!(bins.push(0, slabs.four_blocks(1).remove(0)).is_err());
        let mut shed = Vec::new();
        bins.shed(0, |blocks| shed.extend(blocks.map(|block| block.offset())));
        assert_eq!(shed, [64, 0]);
        assert_eq!(bins.pop(0).map(|block| block.offset()), Some(192));
        assert_eq!(bins.drain(|blocks| assert_eq!(blocks.count(), 1)), 256);
        assert!(bins.is_empty() && bins.is_full(0));
    }

    #[test]
    fn a_capacity_doubles_within_the_allowance() {
        let (mut bins, mut steps) = (Bins::EMPTY, Vec::new());
        while let blocks @ 1.. = bins.growth_blocks(0, 64, 11 * 64) {
            assert!(bins.grow(0, SIZE, blocks));
            steps.push(blocks);
        }
        assert_eq!(steps, [1, 1, 2, 4, 3]);
        assert_eq!(bins.growth_blocks(1, 128, 11 * 64), 1);
    }
}
