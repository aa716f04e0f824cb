//! An engine whose runs are known by address and size alone, as `GlobalAlloc` knows them.
//!
//! Its pages are never shared with a `Pool`: they can come back uninitialised, and a pool's
//! `scratch` lets safe code read what it hands out.

#![allow(unsafe_code)]

use std::{alloc::Layout, mem::ManuallyDrop};

use super::{
    decay::Schedule,
    directory::{Directory, Entry},
    inner_bytes::InnerBytes,
};
use crate::{
    base::{error::AllocError, settings::GIANT_BYTES},
    pages::{HugePages, Limits, Pages},
    pool::{Handle, Lease, Placement, Serves},
    storage::{SystemStorage, sparse},
};

/// A live allocation.
pub(super) struct Found<'a> {
    pub(super) entry: &'a Entry,
    pub(super) lease: ManuallyDrop<Lease<SystemStorage>>,
}

pub(super) struct Pooled {
    pub(super) engine: Handle<SystemStorage>,
    pub(super) directory: Directory,
    pub(super) inner_bytes: InnerBytes,
    schedule: Schedule,
}

impl Pooled {
    pub(super) fn new(huge_pages: HugePages, max_events: Option<u64>) -> Result<Self, AllocError> {
        let limits = Limits { huge_pages, ..Limits::default() };
        let engine = Handle::new(Pages::on_host(SystemStorage, limits)?, Serves::Runs, max_events)?;
        let (directory, inner_bytes) = Default::default();
        Ok(Self { engine, directory, inner_bytes, schedule: Schedule::new() })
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

    /// A zeroed allocation.
    #[inline]
    pub(super) fn allocate_zeroed(&self, layout: Layout) -> Option<*mut u8> {
        let (start, dirty_bytes) = self.allocate(layout)?;
        // SAFETY: the dirty bytes are within the new allocation, which is never freed after an error.
        unsafe { sparse::clear(start, dirty_bytes) }.ok().map(|()| start)
    }

    #[inline(never)]
    fn allocate_slowly(&self, bytes: u64, alignment: u64) -> Option<(*mut u8, usize)> {
        if alignment > self.engine.page_bytes() {
            return None;
        }
        let (lease, dirty_bytes) = self.engine.miss(bytes, Placement::Apart(&[])).ok()?;
        let mut lease = lease.unpacked();
        let staggered = lease.address().addr();
        if alignment > self.engine.alignment() {
            lease.unstagger();
        }
        let dirty_bytes = dirty_bytes as usize + (staggered - lease.address().addr());
        Some((self.enter(lease)?, dirty_bytes.min(bytes as usize)))
    }

    /// Puts a lease in the directory, and returns its address.
    #[inline(always)]
    pub(super) fn enter(&self, lease: Lease<SystemStorage>) -> Option<*mut u8> {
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
        let bytes = found.lease.requested_bytes();
        // A table that is sparse in other places each time would end up resident all over.
        // SAFETY: the bytes are the lease's, which is never freed after an error.
        let thin = || unsafe { sparse::thin(found.lease.address(), bytes as usize) };
        if bytes < GIANT_BYTES || thin().is_ok() {
            drop(ManuallyDrop::into_inner(found.lease));
        }
    }

    pub(super) fn decay_if_due(&self) {
        if self.schedule.is_due() {
            if !self.engine.has_timer() {
                self.engine.decay();
            }
            self.inner_bytes.forget_peak(&self.engine);
        }
    }
}
