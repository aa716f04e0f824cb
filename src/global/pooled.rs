//! A pool whose runs are known by address and size alone, as `GlobalAlloc` knows them.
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
    pages::{Geometry, HugePages, Limits, Pages},
    pool::{Handle, Placement, RawAllocation},
    storage::{SystemStorage, sparse},
};

/// A live allocation.
pub(super) struct Found<'a> {
    pub(super) entry: &'a Entry,
    pub(super) raw: ManuallyDrop<RawAllocation<SystemStorage>>,
}

pub(super) struct Pooled {
    pub(super) handle: Handle<SystemStorage>,
    pub(super) directory: Directory,
    pub(super) inner_bytes: InnerBytes,
    schedule: Schedule,
}

impl Pooled {
    pub(super) fn new(huge_pages: HugePages, max_events: Option<u64>) -> Result<Self, AllocError> {
        let limits = Limits { huge_pages, ..Limits::default() };
        let handle = Handle::new(Pages::on_host(SystemStorage, limits)?, max_events)?;
        Ok(Self {
            handle,
            directory: Directory::default(),
            inner_bytes: InnerBytes::default(),
            schedule: Schedule::new(),
        })
    }

    /// An allocation, and the offset from which it is known to be zero.
    #[inline]
    pub(super) fn allocate(&self, layout: Layout) -> Option<(*mut u8, usize)> {
        let (bytes, alignment) = (layout.size() as u64, layout.align() as u64);
        if alignment <= self.geometry().alignment
            && let Some(raw) = self.handle.hit_run(bytes)
        {
            return Some((self.enter(raw)?, layout.size()));
        }
        self.allocate_slowly(bytes, alignment)
    }

    #[inline(always)]
    pub(super) fn geometry(&self) -> &Geometry {
        self.handle.pages().geometry()
    }

    /// A zeroed allocation.
    #[inline]
    pub(super) fn allocate_zeroed(&self, layout: Layout) -> Option<*mut u8> {
        let (start, dirty_bytes) = self.allocate(layout)?;
        // SAFETY: the dirty bytes are within the new allocation, which is never freed after an error.
        unsafe { sparse::clear(start, dirty_bytes) }.ok()?;
        Some(start)
    }

    #[inline(never)]
    fn allocate_slowly(&self, bytes: u64, alignment: u64) -> Option<(*mut u8, usize)> {
        let placement = if alignment <= self.geometry().alignment {
            Placement::Run
        } else if alignment <= self.geometry().page_bytes {
            Placement::Aligned { alignment, extra_bytes: 0 }
        } else {
            return None;
        };
        let (raw, dirty_bytes) = self.handle.miss(bytes, placement).ok()?;
        Some((self.enter(raw.unpacked())?, dirty_bytes as usize))
    }

    /// Puts an allocation in the directory, and returns its address.
    #[inline(always)]
    pub(super) fn enter(&self, raw: RawAllocation<SystemStorage>) -> Option<*mut u8> {
        let raw = ManuallyDrop::new(raw);
        let start = raw.address();
        let Some(entry) = self.directory.get(start).or_else(|| self.directory.make(start)) else {
            drop(ManuallyDrop::into_inner(raw));
            return None;
        };
        entry.set(start, raw.record());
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
        // SAFETY: the caller holds all or a part of the run, so it is live. Only `free` drops an allocation.
        let raw = ManuallyDrop::new(unsafe {
            RawAllocation::from_record(entry.record(start)?, self.handle.slot())
        });
        let is_pooled = raw.requested_bytes() == layout.size() as u64
            && layout.align() as u64 <= self.geometry().page_bytes;
        is_pooled.then_some(Found { entry, raw })
    }

    #[inline]
    pub(super) fn free(found: Found<'_>) {
        found.entry.clear();
        let bytes = found.raw.requested_bytes();
        // A table that is sparse in other places each time would end up resident all over.
        // SAFETY: the bytes are the allocation's, which is never freed after an error.
        let thin = || unsafe { sparse::thin(found.raw.address(), bytes as usize) };
        if bytes < GIANT_BYTES || thin().is_ok() {
            drop(ManuallyDrop::into_inner(found.raw));
        }
    }

    pub(super) fn decay_if_due(&self) {
        if self.schedule.is_due() {
            if !self.handle.has_timer() {
                self.handle.decay();
            }
            self.inner_bytes.forget_peak(&self.handle);
        }
    }
}
