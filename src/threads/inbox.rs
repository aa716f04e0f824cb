//! The runs of a heap that were freed by other threads, on their way back to their neighbours.
//!
//! It is a stack that any thread pushes to and that is only ever taken whole, so it has no ABA
//! problem. An empty inbox can carry a notice for the next thread that posts.

#![allow(unsafe_code)]

use std::{
    iter, ptr,
    ptr::NonNull,
    sync::atomic::Ordering::{AcqRel, Relaxed},
};

use crate::{
    base::sync::AtomicPtr,
    front_end::{Lent, Node, NodeRef},
};

/// What an empty inbox says. No node has so low an address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Notice {
    None = 0,
    /// Nobody will look at the heap, unless whoever posts next tells the pool.
    Inactive = 1,
    /// The pool has closed, and nothing can be posted.
    Closed = 2,
}

pub(crate) struct Inbox(AtomicPtr<Node>);

fn node(top: *mut Node) -> Option<NodeRef> {
    // SAFETY: all but a notice was posted as a node.
    (top.addr() > Notice::Closed as usize)
        .then(|| unsafe { NodeRef::from_ptr(NonNull::new_unchecked(top)) })
}

impl Inbox {
    pub(super) fn new() -> Self {
        Self(AtomicPtr::new(ptr::without_provenance_mut(Notice::Inactive as usize)))
    }

    /// Posts a run, unless the inbox has a notice above `accepted`. Says whether it replaced one.
    ///
    /// The run may have been all that kept the pool alive, and the inbox with it.
    #[inline]
    pub(crate) fn post(&self, run: Lent, accepted: Notice) -> Result<bool, Lent> {
        let new = run.into_raw();
        let push = |top: *mut Node| {
            new.next.set(node(top));
            (node(top).is_some() || top.addr() <= accepted as usize)
                .then_some(new.as_ptr().as_ptr())
        };
        // Release: publishes the run to `take`. Acquire: pairs with the `take` that left a notice.
        match self.0.fetch_update(AcqRel, Relaxed, push) {
            Ok(top) => Ok(top.addr() == Notice::Inactive as usize),
            // SAFETY: it was not posted.
            Err(_) => Err(unsafe { Lent::from_raw(new) }),
        }
    }

    /// Takes every run, and leaves `notice`. Only the pool's closing may follow `Closed`.
    pub(crate) fn take(&self, notice: Notice) -> impl Iterator<Item = Lent> + use<> {
        let is_needless = notice == Notice::None && node(self.0.load(Relaxed)).is_none();
        let empty = ptr::without_provenance_mut(notice as usize);
        let mut next = if is_needless { None } else { node(self.0.swap(empty, AcqRel)) };
        iter::from_fn(move || {
            // The link is read first, since the heap will use it for lists of its own.
            let node = next.inspect(|node| next = node.next.get())?;
            // SAFETY: it was posted as a lent run.
            Some(unsafe { Lent::from_raw(node) })
        })
    }
}
