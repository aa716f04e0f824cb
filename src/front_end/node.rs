//! The record of one run. It lies outside the run, which may be in a device's memory.
//!
//! The runs of a heap that lie side by side form a *span*: a chain through `left` and `right`, with
//! an *edge* node at each end, so that every run has two neighbours.
//!
//! | field | while the run is lent | otherwise |
//! | --- | --- | --- |
//! | `left`, `right`, `previous`, `state` | the heap's | the heap's |
//! | the others | the holder's to write, until it frees the run | the heap's |

#![allow(unsafe_code)]

use std::{ops::Deref, ptr::NonNull};

use crate::{
    account::{AccountId, Debit},
    base::{
        containers::{Array, boxed, unbox},
        error::AllocError,
        sync::{Cell, Gauge},
    },
    pages::{Address, Place, Run},
};

/// What a node is. A lower number is that of the bin in which a free run is listed.
pub(super) mod state {
    /// Free, at the top of the heap, and in no bin.
    pub(in super::super) const TOP: u16 = 0xFFFC;
    /// Lent, or freed and not yet coalesced.
    pub(in super::super) const LENT: u16 = 0xFFFD;
    /// The edge before a span.
    pub(in super::super) const START: u16 = 0xFFFE;
    /// The edge after a span.
    pub(in super::super) const END: u16 = 0xFFFF;
}

/// Where a run returns to. The layers above give the two addresses their meaning.
#[derive(Clone, Copy)]
pub(crate) struct Home {
    pub(crate) pool: Address,
    /// [`Address::NONE`] for a run that belongs to no heap.
    pub(crate) shard: Address,
}

#[repr(C)]
pub(crate) struct Node {
    pub(super) state: Cell<u16>,
    /// How far into the run its buffer starts.
    pub(super) skip_bytes: Cell<u32>,
    pub(super) start: Cell<Place>,
    pub(super) end: Cell<Place>,
    pub(super) left: Cell<NodeRef>,
    pub(super) right: Cell<NodeRef>,
    /// The next node in whichever list this one is on.
    pub(crate) next: Cell<Option<NodeRef>>,
    pub(super) previous: Cell<Option<NodeRef>>,
    /// The pages of a free run from here on have not been used since the last decay.
    pub(super) unused_from: Cell<Place>,
    /// When a part of a free run was last freed, by the index's count of frees.
    pub(super) freed_at: Cell<u32>,
    /// Whom a lent run is charged to, and for how much, if its lease says that it is.
    pub(crate) account: Cell<AccountId>,
    pub(crate) cost_bytes: Cell<u64>,
    /// The address that a place in this segment is added to.
    pub(super) origin: Cell<Address>,
    /// Zero once the holder has taken the pages for itself. A snapshot reads it at any time.
    pub(super) requested_bytes: Gauge,
    pub(crate) home: Home,
}

impl Node {
    pub(super) fn new(home: Home) -> Self {
        let unlinked = || Cell::new(NodeRef(NonNull::dangling()));
        Self {
            state: Cell::new(state::LENT),
            skip_bytes: Cell::new(0),
            start: Cell::new(Place(0)),
            end: Cell::new(Place(0)),
            left: unlinked(),
            right: unlinked(),
            next: Cell::new(None),
            previous: Cell::new(None),
            unused_from: Cell::new(Place(0)),
            freed_at: Cell::new(0),
            account: Cell::new(AccountId::ROOT),
            cost_bytes: Cell::new(0),
            origin: Cell::new(Address::NONE),
            requested_bytes: Gauge::default(),
            home,
        }
    }

    #[inline(always)]
    pub(crate) fn requested_bytes(&self) -> u64 {
        // SAFETY: only a snapshot looks at a node that is not its own, and it does not come here.
        unsafe { self.requested_bytes.get_own() }
    }

    #[inline(always)]
    pub(crate) fn debit(&self) -> Debit {
        Debit {
            account: self.account.get(),
            cost_bytes: self.cost_bytes.get(),
            requested_bytes: self.requested_bytes(),
        }
    }

    /// The size of the whole run.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> u64 {
        self.end().0 - self.start().0
    }

    /// How far into the run its buffer starts.
    pub(crate) fn skip_bytes(&self) -> u64 {
        self.skip_bytes.get().into()
    }

    /// Whether the run belongs to no heap.
    pub(crate) fn is_loose(&self) -> bool {
        self.home.shard.0.is_null()
    }

    /// The bytes from the buffer's start to the run's end.
    pub(crate) fn capacity(&self) -> u64 {
        self.bytes() - u64::from(self.skip_bytes.get())
    }

    #[inline(always)]
    pub(crate) fn buffer_address(&self) -> Address {
        self.origin.get().plus(self.buffer_place().0)
    }

    #[inline(always)]
    pub(crate) fn buffer_place(&self) -> Place {
        self.start().plus(self.skip_bytes.get().into())
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> Place {
        self.start.get()
    }

    #[inline(always)]
    pub(crate) fn end(&self) -> Place {
        self.end.get()
    }

    #[inline(always)]
    pub(super) fn is_free(&self) -> bool {
        self.state.get() <= state::TOP
    }

    pub(super) fn set_run(&self, run: Run) {
        self.start.set(run.place());
        self.end.set(run.end());
        self.origin.set(run.address().plus(run.place().0.wrapping_neg()));
    }

    /// # Safety
    ///
    /// The node stands for pages that the caller holds, and no longer will.
    pub(super) unsafe fn to_run(&self) -> Run {
        // SAFETY: the caller's promise.
        unsafe {
            Run::from_held(self.start(), self.origin.get().plus(self.start().0), self.bytes())
        }
    }
}

/// A pointer to a node. It is followed only while the heap that made the node lives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct NodeRef(NonNull<Node>);

impl NodeRef {
    #[inline(always)]
    pub(crate) fn as_ptr(self) -> NonNull<Node> {
        self.0
    }

    /// # Safety
    ///
    /// The pointer came from [`as_ptr`](Self::as_ptr).
    #[inline(always)]
    pub(crate) unsafe fn from_ptr(node: NonNull<Node>) -> Self {
        Self(node)
    }
}

impl Deref for NodeRef {
    type Target = Node;

    #[inline(always)]
    fn deref(&self) -> &Node {
        // SAFETY: a heap keeps its nodes to its end, and lives while any of its runs is lent. A
        // span's links are set before a node joins it, and those past its edges are never read.
        unsafe { self.0.as_ref() }
    }
}

/// A lent run, owned by whoever holds this value.
#[must_use]
pub(crate) struct Lent(pub(super) NodeRef);

impl Lent {
    /// Gives the record its pages, with a buffer `skip_bytes` into them.
    pub(crate) fn with_pages(self, run: Run, skip_bytes: u64, requested_bytes: u64) -> Self {
        self.set_run(run);
        self.skip_bytes.set(skip_bytes as u32);
        self.requested_bytes.set(requested_bytes);
        self
    }

    /// Makes a run that belongs to no heap end after `bytes`, with `more` if that is longer, and returns
    /// the pages that it no longer has.
    pub(crate) fn resize_loose(
        &mut self,
        (bytes, requested_bytes): (u64, u64),
        more: Option<Run>,
    ) -> Option<Run> {
        let (end, old_end) = (self.start().plus(bytes), more.map_or(self.end(), |more| more.end()));
        assert!(end <= old_end && self.is_loose());
        self.end.set(end);
        self.requested_bytes.set(requested_bytes);
        // SAFETY: this value held these pages, and no longer does.
        (end < old_end).then(|| unsafe {
            Run::from_held(end, self.origin.get().plus(end.0), old_end.0 - end.0)
        })
    }

    #[inline(always)]
    pub(crate) fn into_raw(self) -> NodeRef {
        self.0
    }

    /// # Safety
    ///
    /// The node came from [`into_raw`](Self::into_raw), and only one value made of it is freed.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(node: NodeRef) -> Self {
        Self(node)
    }

    /// Starts the buffer at the start of the run, which is aligned to a page.
    pub(crate) fn unstagger(&mut self) {
        self.skip_bytes.set(0);
    }

    /// Makes the buffer one of `requested_bytes`, at the run's first multiple of `alignment`.
    pub(crate) fn align(&mut self, alignment: u64, requested_bytes: u64) {
        self.unstagger();
        let skip_bytes = (self.buffer_address().0.addr() as u64).wrapping_neg() % alignment;
        assert!(skip_bytes + requested_bytes <= self.bytes());
        self.skip_bytes.set(skip_bytes as u32);
        self.requested_bytes.set(requested_bytes);
    }

    /// Takes the pages, if they are still there. The record must go back to where it came from.
    pub(crate) fn into_pages(self) -> (Option<Run>, Self) {
        let has_pages = self.requested_bytes() > 0;
        self.requested_bytes.set(0);
        // SAFETY: this value held the pages, and its heap will see that they are gone.
        (has_pages.then(|| unsafe { self.to_run() }), self)
    }
}

impl Deref for Lent {
    type Target = Node;

    #[inline(always)]
    fn deref(&self) -> &Node {
        &self.0
    }
}

/// The nodes of one heap, which never move.
pub(super) struct Nodes {
    pub(super) home: Home,
    spare: Option<NodeRef>,
    count: usize,
    chunks: Option<NonNull<Chunk>>,
    /// Giving up a run takes nodes too, and must work when the system has no memory for more.
    held_back: Option<NodeRef>,
}

struct Chunk {
    _nodes: Array<Node>,
    older: Option<NonNull<Chunk>>,
}

impl Nodes {
    pub(super) const EMPTY: Self = Self {
        home: Home { pool: Address::NONE, shard: Address::NONE },
        spare: None,
        count: 0,
        chunks: None,
        held_back: None,
    };

    /// Makes sure of `count` spare nodes, which is at most four.
    pub(super) fn reserve(&mut self, count: usize) -> Result<(), AllocError> {
        if std::iter::successors(self.spare, |node| node.next.get()).nth(count - 1).is_some() {
            return Ok(());
        }
        let len = (self.count / 2).max(8);
        let extra = if self.held_back.is_none() { count } else { 0 };
        let nodes = Array::new(len + extra, |_| Node::new(self.home))?;
        let first = nodes.start();
        self.chunks = Some(boxed(Chunk { _nodes: nodes, older: self.chunks })?);
        self.count += len;
        for index in (0..len + extra).rev() {
            // SAFETY: within the array.
            let node = NodeRef(unsafe { first.add(index) });
            let list = if index < len { &mut self.spare } else { &mut self.held_back };
            node.next.set(list.replace(node));
        }
        Ok(())
    }

    /// Lets one `reserve` succeed without memory.
    pub(super) fn spend_held_back(&mut self) {
        while let Some(node) = self.held_back {
            self.held_back = node.next.get();
            self.put(node);
            self.count += 1;
        }
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<NodeRef> {
        self.spare.inspect(|node| self.spare = node.next.get())
    }

    #[inline(always)]
    pub(super) fn put(&mut self, node: NodeRef) {
        node.next.set(self.spare.replace(node));
    }

    /// The most nodes that there have been at once, roughly.
    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        (self.count * size_of::<Node>()) as u64
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        while let Some(chunk) = self.chunks {
            // SAFETY: the chunks are this value's own, and their heap is ending.
            unsafe {
                self.chunks = chunk.as_ref().older;
                unbox(chunk);
            }
        }
    }
}
