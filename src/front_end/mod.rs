//! One thread's free memory: bins of blocks, and an index of runs. Plain single-threaded code.
//!
//! What a heap may keep is its *credit*: `credit = room + free runs + the bins at their limits`.
//! Charging a bin for its limit spares the quickest path from counting bytes.

mod bins;
mod edges;
mod index;
mod loose;
mod node;
mod runs;
mod size_class;
mod sized;
mod slabs;

use self::{
    bins::{Bins, Blocks},
    runs::Runs,
};
pub(crate) use self::{
    loose::LooseRuns,
    node::{Home, Lent, Node, NodeRef},
    runs::RunShape,
    size_class::{CLASSES, ClassTable, SizeClasses},
    slabs::{Block, SlabView, Slabs},
};
use crate::{
    account::Tabs,
    pages::{Place, Run},
};

#[repr(C)]
pub(crate) struct Heap {
    /// Below zero while the heap holds more than its credit.
    room: i64,
    credit: u64,
    /// The fewest bytes of free runs that a placement has left, since the last look.
    least_free_bytes: u64,
    /// Whether the pool knows that the heap may hold something.
    pub(crate) active: bool,
    pub(crate) bins: Bins,
    runs: Runs,
    pub(crate) tabs: Tabs,
    /// What other threads have sent back, less what has been set against it.
    posted_bytes: u64,
}

/// Blocks, where they bear on the room.
impl Heap {
    /// Raises a bin's limit by `bytes`, as far as there is room, and says whether it rose.
    pub(crate) fn widen(&mut self, class: usize, block_bytes: u64, bytes: u64) -> bool {
        let bytes = bytes.min(self.room.max(0) as u64);
        self.bins.widen(class, block_bytes, bytes).map(|bytes| self.room -= bytes as i64).is_some()
    }

    /// Makes way for the bin of `class`, at the cost of another.
    pub(crate) fn narrow_another(
        &mut self,
        class: usize,
        sizes: &SizeClasses,
        flush: impl FnOnce(Blocks<'_>),
    ) {
        self.room += self.bins.halve_next(class, sizes, flush) as i64;
    }

    /// Passes on every block, and lowers every limit to zero.
    pub(crate) fn drain_blocks(&mut self, flush: impl FnMut(Blocks<'_>)) {
        self.room += self.bins.drain(flush) as i64;
    }
}

/// Runs.
impl Heap {
    /// The run that was freed last, if it was lent at this very size, and its bytes.
    #[inline(always)]
    pub(crate) fn take_last(&mut self, requested_bytes: u64) -> Option<(Lent, u64)> {
        self.runs.take_last(requested_bytes).map(|run| self.lend(run))
    }

    /// A run by the placement rule and its bytes, if that needs no memory for the heap's own records.
    #[inline(always)]
    pub(crate) fn take_fitting(&mut self, requested_bytes: u64) -> Option<(Lent, u64)> {
        self.runs.take_fitting(requested_bytes).map(|run| self.lend_placed(run))
    }

    /// Any run that will do, outside the segments in `avoid`.
    pub(crate) fn take_apart(&mut self, requested_bytes: u64, avoid: &[u32]) -> Option<Lent> {
        self.runs.take_apart(requested_bytes, avoid).map(|run| self.lend_placed(run).0)
    }

    /// The fewest bytes of free runs that the heap has had since the last call.
    pub(crate) fn take_least_free_bytes(&mut self) -> u64 {
        std::mem::replace(&mut self.least_free_bytes, u64::MAX).min(self.free_run_bytes())
    }

    #[inline(always)]
    fn lend_placed(&mut self, run: Lent) -> (Lent, u64) {
        let lent = self.lend(run);
        self.least_free_bytes = self.least_free_bytes.min(self.free_run_bytes());
        lent
    }

    #[inline(always)]
    fn lend(&mut self, run: Lent) -> (Lent, u64) {
        let bytes = run.bytes();
        self.room += bytes as i64;
        (run, bytes)
    }

    #[inline(always)]
    pub(crate) fn has_room(&self, bytes: u64) -> bool {
        self.room >= bytes as i64
    }

    /// Keeps one of this heap's runs, room or not.
    pub(crate) fn put(&mut self, run: Lent) {
        let bytes = run.bytes();
        self.put_last(run, bytes).into_iter().for_each(|older| self.coalesce(older));
    }

    /// The first half of [`put`](Self::put), for a run of `bytes`. The result is for `coalesce`.
    #[inline(always)]
    #[must_use]
    pub(crate) fn put_last(&mut self, run: Lent, bytes: u64) -> Option<Lent> {
        self.room -= bytes as i64;
        self.runs.put_last(run)
    }

    #[inline(always)]
    pub(crate) fn coalesce(&mut self, older: Lent) {
        self.runs.index.coalesce(older.into_raw());
    }

    /// Takes back runs that were freed elsewhere, room or not, and returns their bytes.
    pub(crate) fn collect(&mut self, runs: impl Iterator<Item = Lent>) -> u64 {
        let mut bytes = 0;
        for run in runs {
            if run.requested_bytes() == 0 {
                self.runs.forget(run);
            } else {
                bytes += run.bytes();
                self.put(run);
            }
        }
        self.posted_bytes = self.posted_bytes.saturating_add(bytes);
        bytes
    }

    /// Sets `bytes` against what other threads have sent back, and says whether any of that was left.
    pub(crate) fn offset_posts(&mut self, bytes: u64) -> bool {
        let had_posts = self.posted_bytes > 0;
        self.posted_bytes = self.posted_bytes.saturating_sub(bytes);
        had_posts
    }

    /// The size of the run that a request would get.
    pub(crate) fn run_bytes(&self, requested_bytes: u64) -> u64 {
        self.runs.run_bytes(requested_bytes)
    }

    /// Where the heap last grew, and the free bytes just below that.
    pub(crate) fn top(&mut self) -> Option<(Place, u64)> {
        self.runs.index().top()
    }

    /// Adds free pages, room or not, or hands them back if there is no memory for their record.
    pub(crate) fn add(&mut self, run: Run) -> Result<(), Run> {
        let bytes = run.bytes();
        self.runs.add(run).map(|()| self.room -= bytes as i64)
    }

    /// Passes on up to `bytes` of free runs, a whole number of pages, the least useful first.
    pub(crate) fn evict(&mut self, mut bytes: u64, mut each: impl FnMut(Run)) {
        while let Some(run) = (bytes > 0).then(|| self.runs.index().evict(bytes)).flatten() {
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

    /// What the lent runs were asked for. Those whose pages have been taken show as zero.
    pub(crate) fn lent_sizes(&mut self) -> impl Iterator<Item = u64> {
        self.runs.index().lent().map(|node| node.requested_bytes.get())
    }

    /// The bytes of free runs.
    #[inline(always)]
    pub(crate) fn free_run_bytes(&self) -> u64 {
        (self.credit - self.bins.bytes_at_limits()).wrapping_sub(self.room as u64)
    }

    /// The bytes of the free runs that would serve a request, if it did not have to `avoid` their segments.
    pub(crate) fn barred_bytes(&mut self, requested_bytes: u64, avoid: &[u32]) -> u64 {
        if avoid.is_empty() {
            return 0;
        }
        let bytes = self.run_bytes(requested_bytes);
        self.runs.index().fitting_in(bytes, avoid).map(|run| run.bytes()).sum()
    }

    /// Passes on the free runs that have no neighbour in the heap.
    pub(crate) fn evict_spans(&mut self, mut each: impl FnMut(Run)) {
        self.runs.index().evict_spans(|run| {
            self.room += run.bytes() as i64;
            each(run);
        });
    }

    /// Passes on up to `bytes` of free runs, a whole number of pages, the longest unused first.
    pub(crate) fn evict_oldest(&mut self, bytes: u64, mut each: impl FnMut(Run)) {
        self.runs.index().evict_oldest(bytes, |run| {
            self.room += run.bytes() as i64;
            each(run);
        });
    }

    /// Passes on the free pages that no request has used since the last call.
    pub(crate) fn evict_unused(&mut self, mut each: impl FnMut(Run)) {
        self.runs.index().evict_unused(|run| {
            self.room += run.bytes() as i64;
            each(run);
        });
    }
}

/// The heap as a whole.
impl Heap {
    /// A heap with no credit, which keeps nothing. It is a constant that is set up in place, since
    /// an unoptimised build would otherwise have a copy on the stack for each constructor.
    pub(crate) const EMPTY: Self = Self {
        room: 0,
        credit: 0,
        least_free_bytes: u64::MAX,
        active: false,
        bins: Bins::EMPTY,
        runs: Runs::EMPTY,
        tabs: Tabs::EMPTY,
        posted_bytes: 0,
    };

    /// Says where the heap's runs return to and how they are cut, before it has any.
    pub(crate) fn set_up(&mut self, home: Home, shape: RunShape) {
        self.runs.set_up(home, shape);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.free_run_bytes() == 0 && self.bins.is_empty()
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
        self.bins.metadata_bytes() + self.runs.index.metadata_bytes()
    }
}
