//! An engine whose runs are known by address and size alone, as `GlobalAlloc` knows them.
//!
//! Its pages are never shared with a `Pool`: they can come back uninitialised, and a pool's
//! `scratch` lets safe code read what it hands out.

#![allow(unsafe_code)]

use std::{alloc::Layout, mem::ManuallyDrop};

use super::{
    decay::Timer,
    directory::{Directory, Entry},
};
use crate::{
    engine::{Handle, Lease, Placement, Serves},
    error::AllocError,
    pages::{Limits, Pages},
    storage::SystemStorage,
};

/// A live allocation.
pub(super) struct Found<'a> {
    entry: &'a Entry,
    lease: ManuallyDrop<Lease<SystemStorage>>,
}

pub(super) struct Pooled {
    pub(super) engine: Handle<SystemStorage>,
    directory: Directory,
    timer: Timer,
}

impl Pooled {
    pub(super) fn new() -> Result<Self, AllocError> {
        let engine = Handle::new(Pages::on_host(SystemStorage, Limits::default())?, Serves::Runs)?;
        Ok(Self { engine, directory: Directory::default(), timer: Timer::new() })
    }

    /// An allocation, and the offset from which it is known to be zero.
    #[inline]
    pub(super) fn allocate(&self, layout: Layout) -> Option<(*mut u8, usize)> {
        let (bytes, alignment) = (layout.size() as u64, layout.align() as u64);
        match (alignment <= self.engine.alignment()).then(|| self.engine.hit_run(bytes)).flatten() {
            Some(lease) => Some((self.enter(lease)?, layout.size())),
            None => self.allocate_slowly(bytes, alignment),
        }
    }

    #[inline(never)]
    fn allocate_slowly(&self, bytes: u64, alignment: u64) -> Option<(*mut u8, usize)> {
        if alignment > self.engine.page_bytes() {
            return None;
        }
        let (mut lease, dirty_bytes) = self.engine.miss(bytes, Placement::Apart(&[])).ok()?;
        let staggered = lease.address().addr();
        if alignment > self.engine.alignment() {
            lease.unstagger();
        }
        let dirty_bytes = dirty_bytes as usize + (staggered - lease.address().addr());
        Some((self.enter(lease)?, dirty_bytes.min(bytes as usize)))
    }

    /// Puts a lease in the directory, and returns its address.
    #[inline(always)]
    fn enter(&self, lease: Lease<SystemStorage>) -> Option<*mut u8> {
        let (start, record) = (lease.address(), lease.into_record());
        let Some(entry) = self.directory.get(start).or_else(|| self.directory.make(start)) else {
            // SAFETY: it is the lease from above.
            drop(unsafe { Lease::<SystemStorage>::from_record(record, self.engine.slot) });
            return None;
        };
        entry.set(start, record);
        Some(start)
    }

    /// The pooled allocation that the caller holds, unless it holds one of the inner allocator's.
    ///
    /// That one may have cut its memory from a pooled allocation, even from the very start of one, so
    /// the address alone does not tell.
    ///
    /// # Safety
    ///
    /// `start` is a live allocation of `layout`.
    #[inline]
    pub(super) unsafe fn find(&self, start: *mut u8, layout: Layout) -> Option<Found<'_>> {
        let entry = self.directory.get(start)?;
        // SAFETY: the caller holds all or a part of the run, so it is lent. Only `free` drops a lease.
        let lease = ManuallyDrop::new(unsafe {
            Lease::from_record(entry.record(start)?, self.engine.slot)
        });
        let is_pooled = lease.requested_bytes() == layout.size() as u64
            && layout.align() as u64 <= self.engine.page_bytes();
        is_pooled.then_some(Found { entry, lease })
    }

    #[inline]
    pub(super) fn free(found: Found<'_>) {
        found.entry.clear();
        drop(ManuallyDrop::into_inner(found.lease));
    }

    /// Changes the size of an allocation without moving it, if the pages after it allow.
    pub(super) fn resize(&self, mut found: Found<'_>, bytes: usize) -> bool {
        self.engine.resize(&mut found.lease, bytes as u64)
    }

    pub(super) fn decay_if_due(&self) {
        if self.timer.is_due() {
            self.engine.decay();
        }
    }
}
