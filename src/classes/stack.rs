//! A lock-free stack of ids, linked through the records that they name.
//!
//! Records are never freed, so a stale link can always be read. The top carries a count of changes,
//! so a CAS on a stale top fails unless a thread sleeps through exactly 2^32 of them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sync::{AtomicU32, AtomicU64};

const END: u32 = u32::MAX;

/// A record's link to the one below it.
pub(super) struct Link(AtomicU32);

impl Link {
    pub(super) fn new() -> Self {
        Self(AtomicU32::new(END))
    }

    pub(super) fn next(&self) -> Option<u32> {
        Some(self.0.load(Relaxed)).filter(|&id| id != END)
    }
}

/// The top of a stack at one moment.
#[derive(Clone, Copy)]
pub(super) struct Top(u64);

impl Top {
    pub(super) fn id(self) -> u32 {
        self.0 as u32
    }

    fn replaced_by(self, id: u32) -> u64 {
        (self.0 | u64::from(u32::MAX)).wrapping_add(1) | u64::from(id)
    }
}

pub(super) struct Stack(AtomicU64);

impl Stack {
    pub(super) fn new() -> Self {
        Self(AtomicU64::new(END.into()))
    }

    pub(super) fn top(&self) -> Option<Top> {
        // Acquire: pairs with `push`, for the link and all else in the record.
        Some(Top(self.0.load(Acquire))).filter(|top| top.id() != END)
    }

    /// Adds a record that is not on the stack.
    pub(super) fn push(&self, id: u32, link: &Link) {
        let _ = self.0.fetch_update(Release, Relaxed, |top| {
            link.0.store(Top(top).id(), Relaxed);
            Some(Top(top).replaced_by(id))
        });
    }

    /// Removes `top`, whose link is `link`, unless the stack has changed.
    pub(super) fn remove(&self, top: Top, link: &Link) -> bool {
        let below = top.replaced_by(link.0.load(Relaxed));
        self.0.compare_exchange(top.0, below, Relaxed, Relaxed).is_ok()
    }
}
