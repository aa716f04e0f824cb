//! A pool whose runs are known by address and size alone, as `GlobalAlloc` knows them.
//!
//! Its pages are never shared with a `Pool`: they can come back uninitialised, and a pool's
//! `scratch` lets safe code read what it hands out.

#![allow(unsafe_code)]

use std::{alloc::Layout, mem::ManuallyDrop};

use super::{
    current,
    decay::Schedule,
    directory::{Directory, Entry},
    inner_bytes::InnerBytes,
};
use crate::{
    base::{
        error::AllocError,
        settings::{CHARGED_BYTES, GIANT_BYTES, POOLED_BYTES},
    },
    pages::{Geometry, HugePages, Limits, Pages},
    pool::{Handle, Placement, RawAllocation},
    storage::{SystemStorage, sparse},
};

/// A handle to the account that an allocation is charged to.
pub(super) type Payer = Handle<SystemStorage>;

/// A live allocation.
pub(super) struct Found<'a> {
    pub(super) entry: &'a Entry,
    pub(super) raw: ManuallyDrop<RawAllocation<SystemStorage>>,
}

pub(super) struct Pooled {
    pub(super) handle: Handle<SystemStorage>,
    pub(super) large: Directory<POOLED_BYTES>,
    /// The rest, which only accounts have. It stays empty in a program that uses none.
    small: Directory<CHARGED_BYTES>,
    pub(super) inner_bytes: InnerBytes,
    schedule: Schedule,
}

impl Pooled {
    pub(super) fn new(huge_pages: HugePages, max_events: Option<u64>) -> Result<Self, AllocError> {
        let limits = Limits { huge_pages, ..Limits::default() };
        let handle = Handle::with_soft_limits(Pages::on_host(SystemStorage, limits)?, max_events)?;
        Ok(Self {
            handle,
            large: Directory::default(),
            small: Directory::default(),
            inner_bytes: InnerBytes::default(),
            schedule: Schedule::new(),
        })
    }

    /// An allocation in the thread's current account, and the offset from which it is known to be zero.
    #[inline(always)]
    pub(super) fn allocate(&self, layout: Layout) -> Option<(*mut u8, usize)> {
        current::with(
            #[inline(always)]
            |account| {
                let payer = match account {
                    Some(account) if account.has_the_pool_of(&self.handle) => account,
                    _ if layout.size() >= POOLED_BYTES => &self.handle,
                    _ => return None,
                };
                self.allocate_in(payer, layout)
            },
        )
    }

    /// Like [`allocate`](Self::allocate), for any handle to this pool.
    #[inline(always)]
    pub(super) fn allocate_in(&self, payer: &Payer, layout: Layout) -> Option<(*mut u8, usize)> {
        let bytes = layout.size();
        if layout.align() as u64 <= self.geometry().alignment
            && let Some(raw) = payer.hit_run(bytes as u64)
        {
            return Some((self.enter(raw, bytes)?, bytes));
        }
        self.allocate_slowly(payer, layout)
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
    fn allocate_slowly(&self, payer: &Payer, layout: Layout) -> Option<(*mut u8, usize)> {
        let alignment = layout.align() as u64;
        let placement = if alignment <= self.geometry().alignment {
            Placement::Run
        } else if alignment <= self.geometry().page_bytes {
            Placement::Aligned { alignment, extra_bytes: 0 }
        } else {
            return None;
        };
        let (raw, dirty_bytes) = payer.miss(layout.size() as u64, placement).ok()?;
        self.handle.release_above_soft_budget();
        Some((self.enter(raw.unpacked(), layout.size())?, dirty_bytes as usize))
    }

    /// Puts an allocation of `bytes` in the directory, and returns its address.
    #[inline(always)]
    pub(super) fn enter(&self, raw: RawAllocation<SystemStorage>, bytes: usize) -> Option<*mut u8> {
        let raw = ManuallyDrop::new(raw);
        let start = raw.address();
        let Some(entry) = self.entry(start, bytes).or_else(|| self.make_entry(start, bytes)) else {
            drop(ManuallyDrop::into_inner(raw));
            return None;
        };
        entry.set(start, raw.record());
        Some(start)
    }

    #[inline(always)]
    pub(super) fn entry(&self, start: *mut u8, bytes: usize) -> Option<&Entry> {
        if bytes >= POOLED_BYTES { self.large.get(start) } else { self.small.get(start) }
    }

    #[cold]
    pub(super) fn make_entry(&self, start: *mut u8, bytes: usize) -> Option<&Entry> {
        if bytes >= POOLED_BYTES { self.large.make(start) } else { self.small.make(start) }
    }

    /// Whether any allocation below [`POOLED_BYTES`] has been pooled.
    #[inline(always)]
    pub(super) fn has_had_small(&self) -> bool {
        self.small.has_been_used()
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
        let entry = self.entry(start, layout.size())?;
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
