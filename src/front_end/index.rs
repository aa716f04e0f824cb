//! The index of free runs, and the placement rule: best fit, with the run at the top used last.
//!
//! The *top* is where the heap last grew. The free run there can grow in place, so it is the one
//! worth keeping whole. No two free runs are neighbours.

#![allow(unsafe_code)]

use super::{
    edges::Edges,
    node::{Home, NodeRef, Nodes, state},
    sized::BySize,
};
use crate::{
    base::{containers::least_age, error::AllocError},
    pages::{Place, Run},
};

#[repr(C)]
pub(super) struct Index {
    /// The edge at the top.
    top: Option<NodeRef>,
    pub(super) nodes: Nodes,
    edges: Edges,
    page_bytes: u64,
    /// A count of the runs coalesced, which wraps.
    frees: u32,
    by_size: BySize,
}

#[inline(always)]
fn link(left: NodeRef, right: NodeRef) {
    left.right.set(right);
    right.left.set(left);
}

impl Index {
    pub(super) const EMPTY: Self = Self {
        top: None,
        nodes: Nodes::EMPTY,
        edges: Edges::EMPTY,
        page_bytes: 0,
        frees: 0,
        by_size: BySize::EMPTY,
    };

    pub(super) fn set_up(&mut self, home: Home, page_bytes: u64) {
        (self.nodes.home, self.page_bytes) = (home, page_bytes);
        self.by_size.set_page_bytes(page_bytes);
    }

    /// The free run that `bytes` should be cut from.
    #[inline(always)]
    pub(super) fn find(&self, bytes: u64) -> Option<NodeRef> {
        self.by_size.best_fit(bytes).or_else(|| self.top_run().filter(|run| run.bytes() >= bytes))
    }

    /// Like [`find`](Self::find), outside the segments in `avoid`, and overlooking no run.
    pub(super) fn find_apart(&self, bytes: u64, avoid: &[u32]) -> Option<NodeRef> {
        let suits = |run: &NodeRef| run.bytes() >= bytes && !avoid.contains(&run.end().segment());
        let best = self.by_size.best_fit(bytes).into_iter();
        best.chain(self.by_size.from(bytes)).chain(self.top_run()).find(suits)
    }

    /// The free runs in `segments` that have at least `bytes`.
    pub(super) fn fitting_in(&self, bytes: u64, segments: &[u32]) -> impl Iterator<Item = NodeRef> {
        let suits =
            move |run: &NodeRef| run.bytes() >= bytes && segments.contains(&run.end().segment());
        self.by_size.from(bytes).chain(self.top_run()).filter(suits)
    }

    /// Lends the first `bytes` of a free run. It fails only for want of a spare node.
    #[inline(always)]
    pub(super) fn cut(&mut self, free: NodeRef, bytes: u64) -> Option<NodeRef> {
        let (start, end) = (free.start(), free.start().plus(bytes));
        let node = if end == free.end() {
            self.unlist(free);
            free
        } else {
            let node = self.nodes.take()?;
            node.origin.set(free.origin.get());
            node.start.set(start);
            node.end.set(end);
            link(free.left.get(), node);
            link(node, free);
            free.unused_from.set(free.unused_from.get().max(end));
            self.move_start(free, end);
            node
        };
        node.state.set(state::LENT);
        Some(node)
    }

    /// Makes a lent run free, as one with its free neighbours.
    #[inline(always)]
    pub(super) fn coalesce(&mut self, node: NodeRef) {
        let (mut left, right, mut start) = (node.left.get(), node.right.get(), node.start());
        self.frees = self.frees.wrapping_add(1);
        if left.is_free() {
            self.unlist(left);
            self.nodes.put(left);
            (start, left) = (left.start(), left.left.get());
        }
        if right.is_free() {
            self.nodes.put(node);
            link(left, right);
            right.freed_at.set(self.frees);
            self.move_start(right, start);
        } else {
            link(left, node);
            node.start.set(start);
            node.unused_from.set(node.end());
            node.freed_at.set(self.frees);
            self.list(node);
        }
    }

    /// Moves the end of a lent run, into or out of the free run after it. It needs a spare node.
    pub(super) fn resize(&mut self, node: NodeRef, bytes: u64) {
        if let Some(more @ 1..) = bytes.checked_sub(node.bytes()) {
            let gained = self.cut(node.right.get(), more).expect(RESERVED);
            link(node, gained.right.get());
            self.nodes.put(gained);
            node.end.set(gained.end());
        } else if bytes < node.bytes() {
            let tail = self.split(node, bytes);
            self.coalesce(tail);
        }
    }

    /// Where the free pages after a lent run end, how many bytes they have, and whether the heap
    /// ends there.
    pub(super) fn room_after(&self, node: NodeRef) -> (Place, u64, bool) {
        let last = Some(node.right.get()).filter(|right| right.is_free()).unwrap_or(node);
        (last.end(), last.end().0 - node.end().0, last.right.get().state.get() == state::END)
    }

    /// Where the top is, and the free bytes just below it.
    pub(super) fn top(&self) -> Option<(Place, u64)> {
        Some((self.top?.start(), self.top_run().map_or(0, |run| run.bytes())))
    }

    /// Makes sure that the next call of another method has the memory it needs.
    pub(super) fn reserve(&mut self) -> Result<(), AllocError> {
        self.edges.reserve()?;
        self.nodes.reserve(4)
    }

    /// Adds free pages. Their end becomes the top, unless the heap goes on there.
    pub(super) fn add(&mut self, run: Run) {
        let (start, end) = (run.place(), run.end());
        let node = self.nodes.take().expect(RESERVED);
        node.set_run(run);
        node.state.set(state::LENT);
        let before = self.edges.find(start, state::END);
        let after = self.edges.find(end, state::START);
        let right = match after {
            Some(edge) => self.end_edge(edge).right.get(),
            None => self.new_edge(end, state::END),
        };
        if after.is_none() || before == self.top {
            self.move_top(after.is_none().then_some(right));
        }
        let left = match before {
            Some(edge) => self.end_edge(edge).left.get(),
            None => self.new_edge(start, state::START),
        };
        link(left, node);
        link(node, right);
        self.coalesce(node);
    }

    /// Takes out the least useful free run, or its last `max_bytes`. That is the smallest, since a
    /// larger one can serve all that it can.
    pub(super) fn evict(&mut self, max_bytes: u64) -> Option<Run> {
        let node = if self.reserve().is_ok() {
            self.by_size.from(self.page_bytes).next().or(self.top_run())?
        } else {
            // With nodes for one run only, the largest does most to end the shortage.
            let free = self.by_size.from(self.page_bytes).chain(self.top_run());
            free.max_by_key(|node| node.bytes()).inspect(|_| self.nodes.spend_held_back())?
        };
        self.take_tail(node, max_bytes)
    }

    /// Takes out the free runs that are spans by themselves, and so may be whole segments.
    pub(super) fn evict_spans(&mut self, mut each: impl FnMut(Run)) {
        self.for_each_free(|index, node| {
            if node.left.get().state.get() == state::START
                && node.right.get().state.get() == state::END
            {
                index.take_tail(node, u64::MAX).map(&mut each);
            }
        });
    }

    /// Takes out the free pages that no request has used since the last call.
    ///
    /// Requests are cut from the front of a free run, so those pages are at its end.
    pub(super) fn evict_unused(&mut self, mut each: impl FnMut(Run)) {
        self.for_each_free(|index, node| {
            let unused_bytes =
                node.end().0.saturating_sub(node.unused_from.replace(node.start()).0);
            if unused_bytes > 0 {
                index.take_tail(node, unused_bytes).map(&mut each);
            }
        });
    }

    /// Takes out `bytes` of free runs, a whole number of pages, those that were freed longest ago first.
    pub(super) fn evict_oldest(&mut self, mut bytes: u64, mut each: impl FnMut(Run)) {
        let now = self.frees;
        let age = |node: NodeRef| now.wrapping_sub(node.freed_at.get());
        let least = least_age(bytes, |least| {
            let free = self.by_size.from(self.page_bytes).chain(self.top_run());
            free.filter(|&node| age(node) >= least).map(|node| node.bytes()).sum()
        });
        for least in [least.saturating_add(1), least] {
            self.for_each_free(|index, node| {
                let run = (bytes > 0 && age(node) >= least).then(|| index.take_tail(node, bytes));
                run.flatten().inspect(|run| bytes -= run.bytes()).map(&mut each);
            });
        }
    }

    /// Calls `evict` on each free run, of which it may take a part or all.
    fn for_each_free(&mut self, mut evict: impl FnMut(&mut Self, NodeRef)) {
        let (top, mut next) = (self.top_run(), self.by_size.from(self.page_bytes).next());
        while let Some(node) = next {
            // What is left of it goes to the head of this bin or of an earlier one.
            next = self.by_size.after(node);
            evict(self, node);
        }
        top.into_iter().for_each(|node| evict(self, node));
    }

    /// Takes out a free run, or its last `max_bytes`.
    fn take_tail(&mut self, mut node: NodeRef, max_bytes: u64) -> Option<Run> {
        self.reserve().ok()?;
        self.unlist(node);
        node.state.set(state::LENT);
        if node.bytes() > max_bytes {
            let kept = node;
            node = self.split(kept, kept.bytes() - max_bytes);
            self.list(kept);
        }
        // SAFETY: the index held these pages, and forgets them.
        let run = unsafe { node.to_run() };
        self.remove(node);
        Some(run)
    }

    /// Forgets a run that is not free, which ends its span or cuts it in two.
    pub(super) fn remove(&mut self, node: NodeRef) {
        let (left, right) = (node.left.get(), node.right.get());
        let new_end = (left.state.get() != state::START).then(|| {
            let edge = self.new_edge(node.start(), state::END);
            link(left, edge);
            edge
        });
        if Some(right) == self.top {
            self.move_top(new_end);
        }
        if right.state.get() == state::END {
            self.end_edge(right);
        } else {
            link(self.new_edge(node.end(), state::START), right);
        }
        if new_end.is_none() {
            self.end_edge(left);
        }
        self.nodes.put(node);
    }

    pub(super) fn lent(&self) -> impl Iterator<Item = NodeRef> {
        let next = |node: &NodeRef| (node.state.get() != state::END).then(|| node.right.get());
        let starts = self.edges.iter().filter(|edge| edge.state.get() == state::START);
        let nodes = starts.flat_map(move |edge| std::iter::successors(Some(edge), next));
        nodes.filter(|node| node.state.get() == state::LENT)
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        self.nodes.metadata_bytes() + self.edges.metadata_bytes()
    }

    #[inline(always)]
    fn top_run(&self) -> Option<NodeRef> {
        Some(self.top?.left.get()).filter(|run| run.is_free())
    }

    /// The new top's run, if it has one yet, is in a bin or not free.
    fn move_top(&mut self, top: Option<NodeRef>) {
        let old = self.top.map(|edge| edge.left.get()).filter(|run| run.state.get() == state::TOP);
        self.top = top;
        if let Some(old) = old {
            self.by_size.insert(old, self.by_size.bin(old.bytes()));
        }
        if let Some(new) = self.top_run() {
            self.unlist(new);
            self.list(new);
        }
    }

    #[inline(always)]
    fn list(&mut self, node: NodeRef) {
        match Some(node.right.get()) == self.top {
            true => node.state.set(state::TOP),
            false => self.by_size.insert(node, self.by_size.bin(node.bytes())),
        }
    }

    #[inline(always)]
    fn unlist(&mut self, node: NodeRef) {
        if node.state.get() != state::TOP {
            self.by_size.remove(node);
        }
    }

    /// Changes the size of a free run, which may move it to another bin.
    #[inline(always)]
    fn move_start(&mut self, free: NodeRef, start: Place) {
        free.start.set(start);
        if free.state.get() != state::TOP {
            let bin = self.by_size.bin(free.end().0 - start.0);
            if bin != usize::from(free.state.get()) {
                self.by_size.remove(free);
                self.by_size.insert(free, bin);
            }
        }
    }

    /// Leaves `bytes` to a run that is in no bin, and returns the rest as a lent run.
    fn split(&mut self, node: NodeRef, bytes: u64) -> NodeRef {
        let tail = self.nodes.take().expect(RESERVED);
        tail.state.set(state::LENT);
        tail.origin.set(node.origin.get());
        tail.start.set(node.start().plus(bytes));
        tail.end.set(node.end.replace(tail.start()));
        link(tail, node.right.get());
        link(node, tail);
        tail
    }

    /// An edge that is its own neighbour until it is linked.
    fn new_edge(&mut self, place: Place, state: u16) -> NodeRef {
        let edge = self.nodes.take().expect(RESERVED);
        edge.start.set(place);
        edge.state.set(state);
        link(edge, edge);
        self.edges.insert(edge);
        edge
    }

    /// Makes an edge spare. Its links stay readable until the next node is taken.
    fn end_edge(&mut self, edge: NodeRef) -> NodeRef {
        self.edges.remove(edge);
        self.nodes.put(edge);
        edge
    }
}

const RESERVED: &str = "the caller reserved nodes";
