//! What one thread keeps of a pool: free blocks by class, and free runs. All plain data.

use super::runs::RunCache;
use crate::classes::{Block, SizeClasses};

/// The most blocks that a bin holds.
const BIN_BLOCKS: u64 = if cfg!(loom) { 2 } else { 128 };

/// How much one thread may keep.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheLimits {
    pub(crate) block_bytes: u64,
    pub(crate) run_bytes: u64,
}

/// The free blocks of one class, the most recently freed last.
pub(crate) struct Bin {
    /// Its capacity is the bin's limit, and stays zero until the bin is first needed.
    blocks: Vec<Block>,
    block_bytes: u64,
}

/// The default cache has no room for anything, and stands in when a thread cannot reach its own.
#[derive(Default)]
pub(crate) struct Cache {
    bins: Vec<Bin>,
    block_bytes: u64,
    max_block_bytes: u64,
    pub(crate) runs: RunCache,
}

impl Cache {
    /// Makes room, unless that is done already or there is no memory for it.
    pub(crate) fn equip(&mut self, sizes: &SizeClasses, limits: CacheLimits) {
        if self.bins.is_empty() && self.bins.try_reserve_exact(sizes.count()).is_ok() {
            let bin = |class| Bin { blocks: Vec::new(), block_bytes: sizes.block_bytes(class) };
            self.bins.extend((0..sizes.count()).map(bin));
            self.max_block_bytes = limits.block_bytes;
            self.runs = RunCache::new(limits.run_bytes);
        }
    }

    #[inline(always)]
    pub(crate) fn block_bytes(&self) -> u64 {
        self.block_bytes
    }

    /// The most recently freed block of `class`, and its size.
    #[inline(always)]
    pub(crate) fn pop(&mut self, class: usize) -> Option<(Block, u64)> {
        let bin = self.bins.get_mut(class)?;
        let block = bin.blocks.pop()?;
        self.block_bytes -= bin.block_bytes;
        Some((block, bin.block_bytes))
    }

    /// Keeps a block, or hands it back if there is no room.
    #[inline(always)]
    pub(crate) fn push(&mut self, block: Block) -> Result<(), Block> {
        let Some(bin) = self.bins.get_mut(block.id.class()) else { return Err(block) };
        let total = self.block_bytes + bin.block_bytes;
        if bin.blocks.len() == bin.blocks.capacity() || total > self.max_block_bytes {
            return Err(block);
        }
        bin.blocks.push(block);
        self.block_bytes = total;
        Ok(())
    }

    /// The most recently freed block of `class` that `suits`.
    pub(crate) fn pop_if(&mut self, class: usize, suits: impl Fn(&Block) -> bool) -> Option<Block> {
        let bin = self.bins.get_mut(class)?;
        let block = bin.blocks.remove(bin.blocks.iter().rposition(suits)?);
        self.block_bytes -= bin.block_bytes;
        Some(block)
    }

    /// Readies the bin of `class`, and returns how many blocks a refill should put in it.
    pub(crate) fn prepare(&mut self, class: usize) -> usize {
        let Some(bin) = self.bins.get_mut(class) else { return 0 };
        if bin.blocks.capacity() == 0 {
            let limit = (self.max_block_bytes / bin.block_bytes).min(BIN_BLOCKS);
            let _ = bin.blocks.try_reserve_exact(limit as usize);
        }
        // A refill is a guess, so it leaves most of the room to blocks that were really freed.
        let room = (self.max_block_bytes - self.block_bytes) / 4 / bin.block_bytes;
        ((bin.blocks.capacity() - bin.blocks.len()) / 2).min(room as usize)
    }

    /// Passes on the older half of the bin of `class` if that is full, or else of every bin if
    /// together they have no room for its block. Returns the bytes that left.
    pub(crate) fn make_room(
        &mut self,
        class: usize,
        mut flush: impl FnMut(Blocks<'_>, &mut RunCache),
    ) -> u64 {
        let Some(bin) = self.bins.get(class) else { return 0 };
        let classes = if bin.blocks.len() == bin.blocks.capacity() {
            class..class + 1
        } else if self.block_bytes + bin.block_bytes > self.max_block_bytes {
            0..self.bins.len()
        } else {
            return 0;
        };
        self.shed(classes, 2, &mut flush)
    }

    /// Passes on every block, and returns their bytes.
    pub(crate) fn drain_blocks(&mut self, mut flush: impl FnMut(Blocks<'_>, &mut RunCache)) -> u64 {
        self.shed(0..self.bins.len(), 1, &mut flush)
    }

    fn shed(
        &mut self,
        classes: std::ops::Range<usize>,
        divisor: usize,
        flush: &mut impl FnMut(Blocks<'_>, &mut RunCache),
    ) -> u64 {
        let before = self.block_bytes;
        for bin in self.bins[classes].iter_mut().filter(|bin| !bin.blocks.is_empty()) {
            let count = bin.blocks.len().div_ceil(divisor);
            self.block_bytes -= count as u64 * bin.block_bytes;
            flush(bin.blocks.drain(..count), &mut self.runs);
        }
        before - self.block_bytes
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        let slots: usize = self.bins.iter().map(|bin| bin.blocks.capacity()).sum();
        (size_of_val(&*self.bins) + slots * size_of::<Block>()) as u64 + self.runs.metadata_bytes()
    }
}

/// Blocks of one class on their way out of a cache.
pub(crate) type Blocks<'a> = std::vec::Drain<'a, Block>;
