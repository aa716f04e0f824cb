//! What one thread keeps of a pool: free blocks by class, and free runs. All plain data.
//!
//! Each bin has a limit, and the limits together stay within the cache's. A bin's limit doubles
//! whenever it runs full or dry, at the others' cost if need be, so the hit path counts no bytes.

use super::runs::RunCache;
use crate::classes::{Block, SizeClasses};

/// The most blocks that a bin holds.
const BIN_BLOCKS: usize = if cfg!(loom) { 2 } else { 256 };

/// How much one thread may keep.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CacheLimits {
    pub(crate) block_bytes: u64,
    pub(crate) run_bytes: u64,
}

/// The free blocks of one class, the most recently freed last.
struct Bin {
    blocks: Vec<Block>,
    /// At most the capacity of `blocks`.
    limit: u32,
    block_bytes: u32,
}

/// The default cache has no room for anything, and stands in when a thread cannot reach its own.
#[derive(Default)]
pub(crate) struct Cache {
    bins: Vec<Bin>,
    /// What the bins would hold at their limits.
    granted_bytes: u64,
    max_block_bytes: u64,
    /// The bins' capacities together.
    slots: usize,
    pub(crate) runs: RunCache,
}

/// Blocks of one class on their way out of a cache.
pub(crate) type Blocks<'a> = std::vec::Drain<'a, Block>;

impl Cache {
    /// Makes room, unless that is done already or there is no memory for it.
    pub(crate) fn equip(&mut self, sizes: &SizeClasses, limits: CacheLimits) {
        if self.bins.is_empty() && self.bins.try_reserve_exact(sizes.count()).is_ok() {
            self.bins.extend((0..sizes.count()).map(|class| Bin {
                blocks: Vec::new(),
                limit: 0,
                block_bytes: sizes.block_bytes(class).try_into().unwrap_or(u32::MAX),
            }));
            self.runs = RunCache::new(limits.run_bytes);
        }
        self.max_block_bytes = limits.block_bytes.max(self.granted_bytes);
    }

    /// Whether any bin may hold a block.
    pub(super) fn may_hold_blocks(&self) -> bool {
        self.granted_bytes > 0
    }

    pub(super) fn is_empty(&self) -> bool {
        self.runs.bytes() == 0 && self.bins.iter().all(|bin| bin.blocks.is_empty())
    }

    /// The most recently freed block of `class`, and its size.
    #[inline(always)]
    pub(crate) fn pop(&mut self, class: usize) -> Option<(Block, u64)> {
        let bin = self.bins.get_mut(class)?;
        Some((bin.blocks.pop()?, bin.block_bytes.into()))
    }

    /// Keeps a block of `class` and returns its size, or hands it back if there is no room.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) fn push(&mut self, class: usize, block: Block) -> Result<u64, Block> {
        match self.bins.get_mut(class) {
            Some(bin) if bin.blocks.len() < bin.limit as usize => {
                // SAFETY: `widen` raises a limit only after the capacity.
                unsafe { std::hint::assert_unchecked(bin.blocks.len() < bin.blocks.capacity()) };
                bin.blocks.push(block);
                Ok(bin.block_bytes.into())
            }
            _ => Err(block),
        }
    }

    /// The most recently freed block of `class` that `suits`.
    pub(crate) fn pop_if(&mut self, class: usize, suits: impl Fn(&Block) -> bool) -> Option<Block> {
        let blocks = &mut self.bins.get_mut(class)?.blocks;
        Some(blocks.remove(blocks.iter().rposition(suits)?))
    }

    /// How many blocks a refill should put in the bin of `class`.
    pub(crate) fn refill_count(&mut self, class: usize) -> usize {
        self.widen(class);
        self.bins.get(class).map_or(0, |bin| (bin.limit as usize - bin.blocks.len()) / 2)
    }

    /// Makes the last `count` blocks of `class` come out in the order they went in, so that
    /// consecutive requests get consecutive blocks.
    pub(crate) fn reverse_newest(&mut self, class: usize, count: usize) {
        if let Some(Bin { blocks, .. }) = self.bins.get_mut(class) {
            let older = blocks.len() - count;
            blocks[older..].reverse();
        }
    }

    /// Makes room for a block of `class`, if it can. Returns the bytes passed to `flush`.
    pub(crate) fn make_room(&mut self, class: usize, mut flush: impl FnMut(Blocks<'_>)) -> u64 {
        let Some(bin) = self.bins.get(class) else { return 0 };
        let (limit, block_bytes) = (bin.limit as usize, u64::from(bin.block_bytes));
        if bin.blocks.len() < limit || block_bytes > self.max_block_bytes || self.widen(class) {
            0
        } else if limit == BIN_BLOCKS || limit as u64 * block_bytes >= self.max_block_bytes / 8 {
            // The bin has its share already, so the older half goes.
            self.bins[class].shed(limit / 2, &mut flush)
        } else {
            let shed = self.narrow(|limit| limit - limit.div_ceil(4), flush);
            self.widen(class);
            shed
        }
    }

    /// Passes on every block, and returns their bytes.
    pub(crate) fn drain_blocks(&mut self, flush: impl FnMut(Blocks<'_>)) -> u64 {
        if self.may_hold_blocks() { self.narrow(|_| 0, flush) } else { 0 }
    }

    /// Doubles a bin's limit, as far as there is room. No bin gets more than a quarter of it.
    fn widen(&mut self, class: usize) -> bool {
        let Some(bin) = self.bins.get_mut(class) else { return false };
        let (limit, block_bytes) = (bin.limit as usize, u64::from(bin.block_bytes));
        let spare = ((self.max_block_bytes - self.granted_bytes) / block_bytes) as usize;
        let most = ((self.max_block_bytes / 4 / block_bytes) as usize).clamp(1, BIN_BLOCKS);
        let more = limit.max(1).min(most.saturating_sub(limit)).min(spare);
        let capacity = bin.blocks.capacity();
        if more == 0 || bin.blocks.try_reserve(limit + more - bin.blocks.len()).is_err() {
            return false;
        }
        self.slots += bin.blocks.capacity() - capacity;
        self.granted_bytes += more as u64 * block_bytes;
        bin.limit += more as u32;
        true
    }

    /// Lowers every bin's limit, and passes on the oldest blocks above it.
    fn narrow(&mut self, lower: impl Fn(u32) -> u32, mut flush: impl FnMut(Blocks<'_>)) -> u64 {
        let mut shed = 0;
        for bin in &mut self.bins {
            let limit = lower(bin.limit);
            self.granted_bytes -= u64::from(bin.limit - limit) * u64::from(bin.block_bytes);
            bin.limit = limit;
            shed += bin.shed(limit as usize, &mut flush);
        }
        shed
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        (size_of_val(&*self.bins) + self.slots * size_of::<Block>()) as u64
            + self.runs.metadata_bytes()
    }
}

impl Bin {
    /// Passes on all but the newest `kept` blocks, and returns their bytes.
    fn shed(&mut self, kept: usize, flush: &mut impl FnMut(Blocks<'_>)) -> u64 {
        let count = self.blocks.len().saturating_sub(kept);
        if count > 0 {
            flush(self.blocks.drain(..count));
        }
        count as u64 * u64::from(self.block_bytes)
    }
}
