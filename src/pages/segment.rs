//! The record of one segment.
//!
//! A record outlives its segment, because a paused search may still be reading the bitmap, and is
//! used again for a later one. The bitmap guards everything else in it: a thread that holds any
//! page may read the resource, and one that holds them all may replace it. A vacant record has
//! every page taken, and so have the pages past a segment's end.

#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    num::NonZeroU64,
    ops::Range,
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release},
};

use super::{
    bitmap::Bitmap,
    run::Address,
    summary::Want,
    tenants::{LastTenants, Tenant},
    trust::Trust,
};
use crate::base::{
    error::AllocError,
    settings::ARENAS,
    sync::{AtomicPtr, AtomicU32, AtomicU64, UnsafeCell},
};

/// Whom a segment was made for. Each arena grows in segments of its own, so that its free pages lie
/// side by side. Among large runs, every long-lived slab would split the free space in two.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Arena(u32);

impl Arena {
    pub(crate) const SLABS: Self = Self(ARENAS);
    pub(super) const DEDICATED: Self = Self(ARENAS + 1);

    /// Without the dedicated.
    pub(super) const COUNT: usize = ARENAS as usize + 1;

    pub(super) fn index(self) -> usize {
        self.0 as usize
    }

    /// The arena for the runs of the thread with this number.
    pub(crate) fn of_thread(number: u32) -> Self {
        Self(number % ARENAS)
    }
}

pub(super) struct Segment<T> {
    pub(super) bitmap: Bitmap,
    pub(super) id: u32,
    arena: AtomicU32,
    /// Zero while there is no resource.
    pages: AtomicU32,
    retired_pages: AtomicU32,
    /// The first page of the chunk that has run ahead. It only steers.
    ahead: AtomicU32,
    /// In a dedicated segment, which holds a buffer that grows. Buffers side by side would take turns at
    /// one probe for their arena, and none would get a verdict.
    pub(super) trust: Trust,
    /// The user that has reserved the segment, or zero.
    pub(super) reserved_by: AtomicU64,
    /// Outside host memory, the only tenant that the segment serves.
    tenant: AtomicU64,
    /// In host memory, who had each page last.
    pub(super) last_tenants: LastTenants,
    base: AtomicPtr<u8>,
    resource: UnsafeCell<Option<T>>,
}

const NO_PAGE: u32 = u32::MAX;

/// Pages that this thread has set in a bitmap. They are freed on drop, even in a panic.
pub(super) struct Claim<'a, T> {
    pub(super) segment: &'a Segment<T>,
    pub(super) pages: Range<u32>,
}

impl<T> Claim<'_, T> {
    pub(super) fn resource(&self) -> &T {
        // SAFETY: a claim holds at least one page, and the reference borrows it.
        unsafe { self.segment.resource() }
    }

    pub(super) fn is_committed(&self) -> bool {
        self.segment.bitmap.stretches(self.pages.clone(), false).next().is_none()
    }

    /// Takes over a claim on the pages just before or after.
    pub(super) fn join(&mut self, neighbour: Self) {
        let Range { start, end } = ManuallyDrop::new(neighbour).pages;
        self.pages = self.pages.start.min(start)..self.pages.end.max(end);
    }

    /// Frees all but the first `len` pages.
    pub(super) fn keep_first(&mut self, len: u32) {
        let end = self.pages.start + len;
        self.segment.bitmap.free(end..std::mem::replace(&mut self.pages.end, end));
    }
}

impl<T> Drop for Claim<'_, T> {
    fn drop(&mut self) {
        self.segment.bitmap.free(self.pages.clone());
    }
}

// SAFETY: threads share the resource and hand it over as the module describes.
unsafe impl<T: Send + Sync> Sync for Segment<T> {}

impl<T> Segment<T> {
    /// A record that the caller occupies, with room for `pages` or somewhat more.
    pub(super) fn new(id: u32, pages: u32) -> Result<Self, AllocError> {
        Ok(Self {
            // Few distinct sizes, so that few records are ever needed.
            bitmap: Bitmap::new(pages.next_power_of_two())?,
            id,
            arena: AtomicU32::new(Arena::DEDICATED.0),
            pages: AtomicU32::new(0),
            retired_pages: AtomicU32::new(0),
            ahead: AtomicU32::new(NO_PAGE),
            trust: Trust::new(),
            reserved_by: AtomicU64::new(0),
            tenant: AtomicU64::new(Tenant::NOBODY.0),
            last_tenants: LastTenants::new(pages.next_power_of_two().max(64))?,
            base: AtomicPtr::new(Address::NONE.0),
            resource: UnsafeCell::new(None),
        })
    }

    /// Exact for a thread that holds a page.
    pub(super) fn pages(&self) -> u32 {
        self.pages.load(Relaxed)
    }

    /// Exact for a thread that holds a page.
    pub(super) fn base(&self) -> Address {
        Address(self.base.load(Relaxed))
    }

    pub(super) fn arena(&self) -> Arena {
        Arena(self.arena.load(Relaxed))
    }

    /// Exact for a thread that holds a page.
    pub(super) fn tenant(&self) -> Tenant {
        Tenant(self.tenant.load(Relaxed))
    }

    /// Leaves the segment to nobody, if it serves `tenant`.
    pub(super) fn abandon(&self, tenant: Tenant) {
        _ = self.tenant.compare_exchange(tenant.0, Tenant::NOBODY.0, Relaxed, Relaxed);
    }

    pub(super) fn reserved_by(&self) -> Option<NonZeroU64> {
        // Acquire: pairs with `unreserve`, so the last user's work comes before the next one's.
        NonZeroU64::new(self.reserved_by.load(Acquire))
    }

    pub(super) fn unreserve(&self) {
        self.reserved_by.store(0, Release);
    }

    pub(super) fn retired_pages(&self) -> u32 {
        self.retired_pages.load(Relaxed)
    }

    /// Gives up `len` held pages for good, and says whether they were the last.
    pub(super) fn retire(&self, len: u32) -> bool {
        let pages = self.pages();
        // Every use of the resource comes before its end.
        self.retired_pages.fetch_add(len, AcqRel) + len == pages
    }

    pub(super) fn ahead(&self) -> Option<u32> {
        Some(self.ahead.load(Relaxed)).filter(|&page| page != NO_PAGE)
    }

    pub(super) fn replace_ahead(&self, page: Option<u32>) -> Option<u32> {
        Some(self.ahead.swap(page.unwrap_or(NO_PAGE), Relaxed)).filter(|&page| page != NO_PAGE)
    }

    /// Takes exactly `pages`, if there are any and all are free.
    pub(super) fn claim(&self, pages: Range<u32>) -> Option<Claim<'_, T>> {
        (!pages.is_empty() && self.bitmap.claim(pages.clone()))
            .then(|| Claim { segment: self, pages })
    }

    /// The same, if none of them is committed.
    pub(super) fn claim_uncommitted(&self, pages: Range<u32>) -> Option<Claim<'_, T>> {
        let is_uncommitted = || self.bitmap.committed_pages(pages.clone()) == 0;
        is_uncommitted().then(|| self.claim(pages.clone()))?.filter(|_| is_uncommitted())
    }

    /// Installs a resource. The caller keeps every page.
    ///
    /// # Safety
    ///
    /// The caller made this record or took it as vacant, and has not opened it since.
    pub(super) unsafe fn open(
        &self,
        resource: T,
        base: Address,
        pages: u32,
        arena: Arena,
        tenant: Tenant,
    ) {
        // SAFETY: the caller holds every page.
        self.resource.with_mut(|slot| unsafe { *slot = Some(resource) });
        self.trust.reset();
        self.tenant.store(tenant.0, Relaxed);
        self.base.store(base.0, Relaxed);
        self.arena.store(arena.0, Relaxed);
        self.pages.store(pages, Relaxed);
    }

    /// Takes every page, if all are free, their number is within `sizes`, and nobody has reserved the segment.
    pub(super) fn claim_all(&self, sizes: Range<u32>) -> Option<u32> {
        let pages = self.pages();
        // Looking first spares live segments a claim that would be rolled back.
        let all_free = || self.bitmap.free_runs(0..pages, Want::Free).next() == Some(0..pages);
        let is_unused = || all_free() && self.reserved_by().is_none();
        if !(sizes.contains(&pages) && is_unused() && self.bitmap.claim(0..pages)) {
            return None;
        }
        // The record may have passed to a larger segment since `pages` was read, or been reserved.
        if self.pages() != pages || self.reserved_by().is_some() {
            self.bitmap.free(0..pages);
            return None;
        }
        Some(pages)
    }

    /// Takes the resource out, with the number of its committed pages.
    ///
    /// # Safety
    ///
    /// The caller holds every page.
    pub(super) unsafe fn close(&self) -> Option<(T, u32)> {
        let pages = 0..self.pages();
        let committed = self.bitmap.committed_pages(pages.clone());
        self.bitmap.set_committed(pages, false);
        self.pages.store(0, Relaxed);
        self.retired_pages.store(0, Relaxed);
        self.ahead.store(NO_PAGE, Relaxed);
        // SAFETY: the caller holds every page.
        let resource = self.resource.with_mut(|slot| unsafe { (*slot).take() });
        Some((resource?, committed))
    }

    /// # Safety
    ///
    /// The caller holds a page for as long as it uses the reference.
    pub(super) unsafe fn resource(&self) -> &T {
        // SAFETY: nobody can hold every page meanwhile.
        self.resource
            .with(|slot| unsafe { (*slot).as_ref() })
            .expect("a segment with pages is open")
    }
}
