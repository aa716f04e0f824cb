//! One thread's free memory: bins of blocks, and an index of runs. Plain single-threaded code.
//!
//! What a heap may keep is its *credit*: `credit = room + free runs + the bins at their limits`.
//! Charging a bin for its limit spares the quickest path from counting bytes.

mod bin;
mod edges;
mod index;
mod node;
mod runs;
mod sized;

use self::{
    bin::{Bin, Slots},
    runs::Runs,
};
pub(crate) use self::{
    node::{Home, Lent, Node, NodeRef},
    runs::RunShape,
};
use crate::{
    meta::Array,
    pages::{Place, Run},
    policy::{BIN_BLOCKS, BIN_BYTES},
    slab::{Block, CLASSES},
};

#[repr(C)]
pub(crate) struct Heap {
    /// Below zero while the heap holds more than its credit.
    room: i64,
    credit: u64,
    /// What the bins would hold at their limits.
    bin_bytes: u64,
    /// Whether the pool knows that the heap may hold something.
    pub(crate) active: bool,
    bins: [Bin; CLASSES],
    runs: Runs,
    slots: Array<Slots>,
    slot_count: usize,
}

/// Blocks, by size class.
impl Heap {
    /// The most recently freed block of `class`, and its size.
    #[inline(always)]
    pub(crate) fn pop(&mut self, class: usize) -> Option<(Block, u64)> {
        let bin = &mut self.bins[class];
        Some((bin.pop()?, bin.block_bytes))
    }

    /// Keeps a block of `class` and returns its size, or hands it back if the bin is full.
    #[inline(always)]
    pub(crate) fn push(&mut self, class: usize, block: Block) -> Result<u64, Block> {
        let bin = &mut self.bins[class];
        bin.push(block).map(|()| bin.block_bytes)
    }

    /// The most recently freed block of `class` that `suits`.
    pub(crate) fn pop_if(&mut self, class: usize, suits: impl Fn(&Block) -> bool) -> Option<Block> {
        let blocks = self.bins[class].blocks();
        let index = blocks.iter().rposition(suits)?;
        blocks[index..].rotate_left(1);
        self.bins[class].pop()
    }

    /// The room that [`widen`](Self::widen) would use. A bin's limit doubles whenever it runs full
    /// or dry, so that a class that is seldom used keeps little.
    pub(crate) fn widening_bytes(&self, class: usize, block_bytes: u64) -> u64 {
        let limit = self.bins[class].limit() as u64;
        ((2 * limit).clamp(1, (BIN_BYTES / block_bytes).clamp(1, BIN_BLOCKS)) - limit) * block_bytes
    }

    /// Raises a bin's limit, as far as there is room, and says whether it rose.
    #[allow(unsafe_code)]
    pub(crate) fn widen(&mut self, class: usize, block_bytes: u64) -> bool {
        let more =
            self.widening_bytes(class, block_bytes).min(self.room.max(0) as u64) / block_bytes;
        if more == 0 {
            return false;
        }
        if self.slots.is_empty() {
            let Ok(slots) = Array::new(CLASSES, |_| Slots::default()) else { return false };
            self.slots = slots;
        }
        let (bin, slots) = (&mut self.bins[class], &mut self.slots[class]);
        let before = slots.len();
        // SAFETY: the slots of a class are its bin's, and the heap has both.
        if unsafe { bin.set_limit(slots, bin.limit() + more as usize) }.is_err() {
            return false;
        }
        bin.block_bytes = block_bytes;
        self.slot_count += slots.len() - before;
        self.bin_bytes += more * block_bytes;
        self.room -= (more * block_bytes) as i64;
        true
    }

    pub(crate) fn is_full(&self, class: usize) -> bool {
        self.bins[class].len() == self.bins[class].limit()
    }

    /// How many blocks a refill should put in the bin of `class`.
    pub(crate) fn refill_count(&self, class: usize) -> usize {
        (self.bins[class].limit() - self.bins[class].len()) / 2
    }

    /// Makes the last `count` blocks of `class` come out in the order they went in, so that
    /// consecutive requests get consecutive blocks.
    pub(crate) fn reverse_newest(&mut self, class: usize, count: usize) {
        let blocks = self.bins[class].blocks();
        let older = blocks.len() - count;
        blocks[older..].reverse();
    }

    /// Passes on the older half of a bin.
    pub(crate) fn shed(
        &mut self,
        class: usize,
        mut flush: impl FnMut(&mut dyn Iterator<Item = Block>),
    ) {
        let bin = &mut self.bins[class];
        bin.shed(bin.limit() / 2, &mut flush);
    }

    /// Passes on every block, and lowers every limit to zero.
    #[allow(unsafe_code)]
    pub(crate) fn drain_blocks(&mut self, mut flush: impl FnMut(&mut dyn Iterator<Item = Block>)) {
        for (bin, slots) in self.bins.iter_mut().zip(self.slots.iter_mut()) {
            if bin.limit() > 0 {
                bin.shed(0, &mut flush);
                // SAFETY: as in `widen`.
                let _ = unsafe { bin.set_limit(slots, 0) };
            }
        }
        self.room += std::mem::take(&mut self.bin_bytes) as i64;
    }
}

/// Runs.
impl Heap {
    /// A run that was freed at this very size.
    #[inline(always)]
    pub(crate) fn take_quick(&mut self, requested_bytes: u64) -> Option<Lent> {
        let run = self.runs.take_quick(requested_bytes, |_| true)?;
        self.room += run.bytes() as i64;
        Some(run)
    }

    /// A run by the placement rule, if that takes no system call.
    #[inline(always)]
    pub(crate) fn take_fitting(&mut self, requested_bytes: u64) -> Option<Lent> {
        self.runs.take_fitting(requested_bytes).inspect(|run| self.room += run.bytes() as i64)
    }

    /// Any run that will do, outside the segments in `avoid`.
    pub(crate) fn take_apart(&mut self, requested_bytes: u64, avoid: &[u32]) -> Option<Lent> {
        self.runs.take_apart(requested_bytes, avoid).inspect(|run| self.room += run.bytes() as i64)
    }

    /// Keeps one of this heap's runs, or hands it back if there is no room.
    #[inline(always)]
    pub(crate) fn put(&mut self, run: Lent) -> Result<(), Lent> {
        match self.room - run.bytes() as i64 {
            ..0 => Err(run),
            room => {
                self.room = room;
                self.runs.put(run);
                Ok(())
            }
        }
    }

    /// Takes back runs that were freed elsewhere, room or not, and returns their bytes.
    pub(crate) fn collect(&mut self, runs: impl Iterator<Item = Lent>) -> u64 {
        let mut bytes = 0;
        for run in runs {
            if run.requested_bytes() == 0 {
                self.runs.forget(run);
            } else {
                bytes += run.bytes();
                self.runs.put(run);
            }
        }
        self.room -= bytes as i64;
        bytes
    }

    /// The size of the run that a request would get.
    pub(crate) fn run_bytes(&mut self, requested_bytes: u64) -> u64 {
        self.runs.run_bytes(requested_bytes)
    }

    /// Where the heap last grew, and the free bytes just below that.
    pub(crate) fn top(&self) -> Option<(Place, u64)> {
        self.runs.top()
    }

    /// Adds free pages, room or not, or hands them back if there is no memory for their record.
    pub(crate) fn add(&mut self, run: Run) -> Result<(), Run> {
        let bytes = run.bytes();
        self.runs.add(run).map(|()| self.room -= bytes as i64)
    }

    /// Passes on up to `bytes` of free runs, a whole number of pages, the least useful first.
    pub(crate) fn evict(&mut self, mut bytes: u64, mut each: impl FnMut(Run)) {
        while let Some(run) = (bytes > 0).then(|| self.runs.evict(bytes)).flatten() {
            bytes -= run.bytes();
            self.room += run.bytes() as i64;
            each(run);
        }
    }

    /// Changes the size of one of this heap's lent runs without moving it. If that takes pages from
    /// beyond the heap's edge, the error says where and how many bytes.
    pub(crate) fn resize(
        &mut self,
        run: &mut Lent,
        requested_bytes: u64,
    ) -> Result<(), Option<(Place, u64)>> {
        let before = run.bytes();
        self.runs.resize(run, requested_bytes)?;
        self.room += run.bytes() as i64 - before as i64;
        Ok(())
    }

    /// The bytes of free runs.
    #[inline(always)]
    pub(crate) fn free_run_bytes(&self) -> u64 {
        (self.credit - self.bin_bytes).wrapping_sub(self.room as u64)
    }

    /// Passes on the free pages that no request has used since the last call.
    pub(crate) fn evict_unused(&mut self, mut each: impl FnMut(Run)) {
        self.runs.evict_unused(|run| {
            self.room += run.bytes() as i64;
            each(run);
        });
    }
}

/// The heap as a whole.
impl Heap {
    /// A heap with no credit, which keeps nothing.
    pub(crate) fn new(shape: RunShape) -> Self {
        Self {
            room: 0,
            credit: 0,
            bin_bytes: 0,
            active: false,
            bins: [Bin::EMPTY; CLASSES],
            runs: Runs::new(shape),
            slots: Array::default(),
            slot_count: 0,
        }
    }

    /// Says where the heap's runs return to, before it has any.
    pub(crate) fn set_home(&mut self, home: Home) {
        self.runs.index.nodes.home = home;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.free_run_bytes() == 0 && self.bins.iter().all(|bin| bin.len() == 0)
    }

    /// How much more room the heap needs to keep another `bytes`.
    pub(crate) fn shortfall(&self, bytes: u64) -> u64 {
        (bytes as i64 - self.room).max(0) as u64
    }

    pub(crate) fn add_credit(&mut self, bytes: u64) {
        self.credit += bytes;
        self.room += bytes as i64;
    }

    /// Gives up `bytes` of credit, as far as it is unused, and returns how much.
    pub(crate) fn take_credit(&mut self, bytes: u64) -> u64 {
        let bytes = bytes.min(self.room.max(0) as u64);
        self.credit -= bytes;
        self.room -= bytes as i64;
        bytes
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        (size_of_val(&*self.slots) + self.slot_count * size_of::<Block>()) as u64
            + self.runs.metadata_bytes()
    }
}
