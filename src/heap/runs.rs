//! The runs of one heap: lending them, and taking them back.
//!
//! A freed run first waits, uncoalesced, in a *quick list* for its exact size, since tensors come in
//! the same shapes again and again. A request that finds none there coalesces them all, so that it
//! is placed as if none had waited.

use super::{
    edges::scatter,
    index::Index,
    node::{Lent, NodeRef},
};
use crate::{
    pages::{Place, Run},
    policy::UNSTAGGERED_RUNS,
};

const QUICK_LISTS: usize = 64;

/// How requests become runs.
#[derive(Clone, Copy)]
pub(crate) struct RunShape {
    pub(crate) page_bytes: u64,
    /// Requests of this size or less are blocks.
    pub(crate) max_block_bytes: u64,
    pub(crate) max_bytes: u64,
    /// The unit in which buffers are staggered within their runs, as a power of two. `None` on a
    /// device, whose memory the processor does not cache.
    pub(crate) stagger_shift: Option<u32>,
    /// Whether a stagger may cost a page. Under a budget that could turn an exact fit into a refusal.
    pub(crate) pads: bool,
}

impl RunShape {
    /// The size of the run for a request, in a heap that has lent `lent_runs`.
    #[inline(always)]
    pub(crate) fn run_bytes(&self, requested_bytes: u64, lent_runs: u32) -> u64 {
        let pads = self.pads && lent_runs >= UNSTAGGERED_RUNS;
        let least_slack = if pads { self.page_bytes / 4 } else { 0 };
        ((requested_bytes + least_slack + self.page_bytes - 1) & !(self.page_bytes - 1))
            .min(self.max_bytes)
    }
}

pub(super) struct Runs {
    shape: RunShape,
    /// The runs that are not in the index.
    lent_runs: u32,
    /// Which quick lists may hold a run.
    filled: u64,
    quick: [Option<NodeRef>; QUICK_LISTS],
    pub(super) index: Index,
}

#[inline(always)]
fn quick_list(requested_bytes: u64) -> usize {
    (scatter(requested_bytes) >> (64 - QUICK_LISTS.ilog2())) as usize
}

impl Runs {
    pub(super) fn new(shape: RunShape) -> Self {
        let index = Index::new(shape.page_bytes);
        Self { shape, lent_runs: 0, filled: 0, quick: [None; QUICK_LISTS], index }
    }

    /// A run that was freed at this very size, if it `suits`.
    #[inline(always)]
    pub(super) fn take_quick(
        &mut self,
        bytes: u64,
        suits: impl Fn(NodeRef) -> bool,
    ) -> Option<Lent> {
        let list = &mut self.quick[quick_list(bytes)];
        let node = list.filter(|&node| node.requested_bytes() == bytes && suits(node))?;
        *list = node.next.get();
        Some(Lent(node))
    }

    /// A run by the placement rule. It may overlook one, and fails for want of a spare node.
    #[inline(always)]
    pub(super) fn take_fitting(&mut self, requested_bytes: u64) -> Option<Lent> {
        if requested_bytes <= self.shape.max_block_bytes || requested_bytes > self.shape.max_bytes {
            return None;
        }
        let bytes = self.run_bytes(requested_bytes);
        self.lend(self.index.find(bytes)?, bytes, requested_bytes)
    }

    /// Any run that will do, outside the segments in `avoid`.
    pub(super) fn take_apart(&mut self, requested_bytes: u64, avoid: &[u32]) -> Option<Lent> {
        let suits = |node: NodeRef| !avoid.contains(&node.end().segment());
        self.take_quick(requested_bytes, suits).or_else(|| {
            let bytes = self.run_bytes(requested_bytes);
            self.index.reserve().ok()?;
            self.lend(self.index.find_apart(bytes, avoid)?, bytes, requested_bytes)
        })
    }

    #[inline(always)]
    pub(super) fn put(&mut self, Lent(node): Lent) {
        let list = quick_list(node.requested_bytes());
        node.next.set(self.quick[list].replace(node));
        self.filled |= 1 << list;
    }

    /// Forgets a run whose pages its holder took.
    pub(super) fn forget(&mut self, Lent(node): Lent) {
        self.lent_runs -= 1;
        // With no memory for the edges it stays, as a lent run that never comes back.
        if self.index.reserve().is_ok() {
            self.index.remove(node);
        }
    }

    /// Coalesces the quick lists, and says how large a run for `requested_bytes` is then.
    #[inline(always)]
    pub(super) fn run_bytes(&mut self, requested_bytes: u64) -> u64 {
        self.flush();
        self.shape.run_bytes(requested_bytes, self.lent_runs)
    }

    pub(super) fn top(&self) -> Option<(Place, u64)> {
        self.index.top()
    }

    /// Adds free pages, or hands them back if there is no memory for their record.
    pub(super) fn add(&mut self, run: Run) -> Result<(), Run> {
        match self.index.reserve() {
            Ok(()) => Ok(self.index.add(run)),
            Err(_) => Err(run),
        }
    }

    /// Takes out a free run of at most `max_bytes`, a whole number of pages.
    pub(super) fn evict(&mut self, max_bytes: u64) -> Option<Run> {
        self.flush();
        self.index.evict(max_bytes)
    }

    pub(super) fn evict_unused(&mut self, each: impl FnMut(Run)) {
        self.flush();
        self.index.evict_unused(each);
    }

    /// Changes the size of a lent run without moving it. If that takes pages from beyond the heap's
    /// edge, the error says where and how many bytes.
    pub(super) fn resize(
        &mut self,
        Lent(node): &mut Lent,
        requested_bytes: u64,
    ) -> Result<(), Option<(Place, u64)>> {
        let bytes = (u64::from(node.skip_bytes.get()) + requested_bytes)
            .next_multiple_of(self.shape.page_bytes);
        if bytes > node.bytes() {
            self.flush();
            let (end, free_bytes, at_edge) = self.index.room_after(*node);
            if let Some(missing @ 1..) = bytes.checked_sub(node.bytes() + free_bytes) {
                return Err(at_edge.then_some((end, missing)));
            }
        }
        self.index.reserve().map_err(|_| None)?;
        self.index.resize(*node, bytes);
        node.requested_bytes.set(requested_bytes);
        Ok(())
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        self.index.metadata_bytes()
    }

    #[inline(always)]
    fn flush(&mut self) {
        while self.filled != 0 {
            let mut list = self.quick[self.filled.trailing_zeros() as usize % QUICK_LISTS].take();
            self.filled &= self.filled - 1;
            while let Some(node) = list {
                list = node.next.get();
                self.lent_runs -= 1;
                self.index.coalesce(node);
            }
        }
    }

    #[inline(always)]
    fn lend(&mut self, free: NodeRef, bytes: u64, requested_bytes: u64) -> Option<Lent> {
        let node = self.index.cut(free, bytes)?;
        self.lent_runs += 1;
        node.requested_bytes.set(requested_bytes);
        // Buffers that all began on a page would fight over the same few cache sets.
        let skip_bytes = self.shape.stagger_shift.map_or(0, |shift| {
            let starts = ((bytes - requested_bytes) >> shift) + 1;
            ((scatter(node.place.get().0) >> 40) * starts >> 24) << shift
        });
        node.skip_bytes.set(skip_bytes as u32);
        Some(Lent(node))
    }
}
