//! The runs of one heap: lending them, and taking them back.
//!
//! The run that was freed last waits uncoalesced, in case the next request is for the same size. Any
//! other operation coalesces it first. Keeping more than one would save little time, and let old
//! placements stand in the way of better ones.

use super::{
    index::Index,
    node::{Home, Lent, NodeRef},
};
use crate::{
    base::settings::UNSTAGGERED_RUNS,
    pages::{Place, Run},
};

/// How requests become runs.
#[derive(Clone, Copy)]
pub(crate) struct RunShape {
    pub(crate) page_bytes: u64,
    /// Requests of this size or less are blocks.
    pub(crate) max_block_bytes: u64,
    pub(crate) max_bytes: u64,
    /// The unit in which buffers are staggered within their runs. Zero on a device, whose memory
    /// the processor does not cache.
    pub(crate) stagger_bytes: u64,
    /// Whether a stagger may cost a page. Under a budget that could turn an exact fit into a refusal.
    pub(crate) pads: bool,
}

impl RunShape {
    /// The largest run that a request can get.
    pub(crate) fn most_run_bytes(&self, requested_bytes: u64) -> u64 {
        (requested_bytes + self.least_slack()).next_multiple_of(self.page_bytes).min(self.max_bytes)
    }

    /// Enough for sixteen different starts.
    fn least_slack(&self) -> u64 {
        if self.pads { self.page_bytes / 4 } else { 0 }
    }
}

#[repr(C)]
pub(super) struct Runs {
    last_freed: Option<NodeRef>,
    /// The slack that a run gets if its hole can spare it.
    wanted_slack: u64,
    /// How far into its slack the last buffer started, as a fraction of 2^32.
    stagger: u32,
    shape: RunShape,
    pub(super) index: Index,
}

impl Runs {
    pub(super) const EMPTY: Self = {
        let shape = RunShape {
            page_bytes: 0,
            max_block_bytes: 0,
            max_bytes: 0,
            stagger_bytes: 0,
            pads: false,
        };
        Self { last_freed: None, wanted_slack: 0, stagger: 0, shape, index: Index::EMPTY }
    };

    pub(super) fn set_up(&mut self, home: Home, shape: RunShape) {
        self.shape = shape;
        self.index.set_up(home, shape.page_bytes);
    }

    /// The run that was freed last, if it was lent at this very size.
    #[inline(always)]
    pub(super) fn take_last(&mut self, requested_bytes: u64) -> Option<Lent> {
        self.last_freed.take_if(|node| node.requested_bytes() == requested_bytes).map(Lent)
    }

    /// A run by the placement rule. It may overlook one, and fails for want of a spare node.
    #[inline(always)]
    pub(super) fn take_fitting(&mut self, requested_bytes: u64) -> Option<Lent> {
        if requested_bytes <= self.shape.max_block_bytes || requested_bytes > self.shape.max_bytes {
            return None;
        }
        let bytes = self.whole_pages(requested_bytes);
        let free = self.index().find(bytes)?;
        self.lend(free, requested_bytes)
    }

    /// Any run that will do, outside the segments in `avoid`.
    pub(super) fn take_apart(&mut self, requested_bytes: u64, avoid: &[u32]) -> Option<Lent> {
        self.index.reserve().ok()?;
        if self.index.nodes.len() > UNSTAGGERED_RUNS {
            self.wanted_slack = self.shape.least_slack();
        }
        let bytes = self.whole_pages(requested_bytes);
        let free = self.index().find_apart(bytes, avoid)?;
        self.lend(free, requested_bytes)
    }

    #[inline(always)]
    pub(super) fn put_last(&mut self, Lent(node): Lent) -> Option<Lent> {
        self.last_freed.replace(node).map(Lent)
    }

    /// Forgets a run whose pages its holder took.
    pub(super) fn forget(&mut self, Lent(node): Lent) {
        // With no memory for the edges it stays, as a lent run that never comes back.
        if self.index.reserve().is_ok() {
            self.index.remove(node);
        }
    }

    /// The size of the run that a request would like.
    pub(super) fn run_bytes(&self, requested_bytes: u64) -> u64 {
        self.whole_pages(requested_bytes + self.wanted_slack).min(self.shape.max_bytes)
    }

    /// Adds free pages, or hands them back if there is no memory for their record.
    pub(super) fn add(&mut self, run: Run) -> Result<(), Run> {
        if self.index.reserve().is_err() {
            return Err(run);
        }
        self.index.add(run);
        Ok(())
    }

    /// Changes the size of a lent run without moving it. If that takes pages from beyond the heap's
    /// edge, the error says where and how many bytes.
    pub(super) fn resize(
        &mut self,
        Lent(node): &mut Lent,
        requested_bytes: u64,
    ) -> Result<(), Option<(Place, u64)>> {
        let bytes = self.whole_pages(u64::from(node.skip_bytes.get()) + requested_bytes);
        let (end, free_bytes, at_edge) = self.index().room_after(*node);
        if let Some(missing @ 1..) = bytes.checked_sub(node.bytes() + free_bytes) {
            return Err(at_edge.then_some((end, missing)));
        }
        self.index.reserve().map_err(|_| None)?;
        self.index.resize(*node, bytes);
        node.requested_bytes.set(requested_bytes);
        Ok(())
    }

    /// The index, with every free run in it.
    #[inline(always)]
    pub(super) fn index(&mut self) -> &mut Index {
        if let Some(node) = self.last_freed.take() {
            self.index.coalesce(node);
        }
        &mut self.index
    }

    #[inline(always)]
    fn lend(&mut self, free: NodeRef, requested_bytes: u64) -> Option<Lent> {
        let bytes = self.whole_pages(requested_bytes + self.wanted_slack).min(free.bytes());
        let node = self.index.cut(free, bytes)?;
        node.requested_bytes.set(requested_bytes);
        // Buffers that all began on a page would fight over the same few cache sets. Steps of the
        // golden ratio spread their starts evenly.
        self.stagger = self.stagger.wrapping_add(0x9E37_79B9);
        let skip_bytes = (u64::from(self.stagger) * (bytes - requested_bytes)) >> 32;
        node.skip_bytes.set((skip_bytes & self.shape.stagger_bytes.wrapping_neg()) as u32);
        Some(Lent(node))
    }

    #[inline(always)]
    fn whole_pages(&self, bytes: u64) -> u64 {
        ((bytes - 1) | (self.shape.page_bytes - 1)) + 1
    }
}
