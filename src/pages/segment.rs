//! The record of one segment, and claims on its pages.
//!
//! A record outlives its segment, because a paused search may still be reading the bitmap, and is used
//! again for a later segment. The bitmap guards the rest of the record:
//!
//! - A thread that holds any page may use the resource, and reads exact values from the record.
//! - A thread that holds every page may replace the resource and those values.
//! - Any other thread may read the values as a hint, and checks them again once it holds a page.
//!
//! A vacant record has every page taken. So have the pages past a segment's end.

#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    num::NonZeroU64,
    ops::Range,
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release},
};

use super::{
    ahead::PagesAhead,
    arena::Arena,
    bitmap::Bitmap,
    run::Address,
    summary::Want,
    tenants::{LastTenants, Tenant},
};
use crate::{
    base::{
        error::AllocError,
        sync::{AtomicPtr, AtomicU32, AtomicU64, UnsafeCell},
    },
    storage::huge::Allowance,
};

/// A segment that is about to get a record.
pub(super) struct Contents<T> {
    /// What the storage calls the segment.
    pub(super) resource: T,
    pub(super) base: Address,
    pub(super) pages: u32,
    pub(super) arena: Arena,
    pub(super) tenant: Tenant,
}

pub(super) struct Segment<T> {
    id: u32,
    bitmap: Bitmap,
    resource: UnsafeCell<Option<T>>,
    base: AtomicPtr<u8>,
    /// Zero while the record is vacant.
    pages: AtomicU32,
    retired_pages: AtomicU32,
    arena: AtomicU32,
    /// The user that has reserved the segment, or zero.
    reserved_by: AtomicU64,
    /// Outside host memory, the only tenant that the segment serves.
    tenant: AtomicU64,
    /// In host memory, who had each page last.
    last_tenants: LastTenants,
    ahead: PagesAhead,
    /// Used only by a dedicated segment, which holds a buffer that grows. If such buffers shared one
    /// allowance, each would replace the others' sample, and none would get a verdict.
    own_allowance: Allowance,
}

// SAFETY: threads share the resource and hand it over as the module describes.
unsafe impl<T: Send + Sync> Sync for Segment<T> {}

impl<T> Segment<T> {
    /// A vacant record with room for `pages` or somewhat more. The caller holds all of them.
    pub(super) fn new(id: u32, pages: u32) -> Result<Self, AllocError> {
        // With few distinct sizes, few records are ever needed.
        let bitmap = Bitmap::new(pages.next_power_of_two())?;
        Ok(Self {
            id,
            last_tenants: LastTenants::new(bitmap.capacity())?,
            bitmap,
            resource: UnsafeCell::new(None),
            base: AtomicPtr::new(Address::NONE.0),
            pages: AtomicU32::new(0),
            retired_pages: AtomicU32::new(0),
            arena: AtomicU32::new(Arena::DEDICATED.0),
            reserved_by: AtomicU64::new(0),
            tenant: AtomicU64::new(Tenant::NOBODY.0),
            ahead: PagesAhead::new(),
            own_allowance: Allowance::new(),
        })
    }

    pub(super) fn id(&self) -> u32 {
        self.id
    }

    pub(super) fn bitmap(&self) -> &Bitmap {
        &self.bitmap
    }

    pub(super) fn base(&self) -> Address {
        Address(self.base.load(Relaxed))
    }

    pub(super) fn pages(&self) -> u32 {
        self.pages.load(Relaxed)
    }

    pub(super) fn retired_pages(&self) -> u32 {
        self.retired_pages.load(Relaxed)
    }

    pub(super) fn arena(&self) -> Arena {
        Arena(self.arena.load(Relaxed))
    }

    pub(super) fn tenant(&self) -> Tenant {
        Tenant(self.tenant.load(Relaxed))
    }

    pub(super) fn last_tenants(&self) -> &LastTenants {
        &self.last_tenants
    }

    pub(super) fn ahead(&self) -> &PagesAhead {
        &self.ahead
    }

    pub(super) fn own_allowance(&self) -> &Allowance {
        &self.own_allowance
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        self.bitmap.metadata_bytes() + self.last_tenants.metadata_bytes()
    }

    /// Leaves the segment to nobody, if it serves `tenant`.
    pub(super) fn abandon(&self, tenant: Tenant) {
        _ = self.tenant.compare_exchange(tenant.0, Tenant::NOBODY.0, Relaxed, Relaxed);
    }

    /// Reserves the segment for `user`, and says whether it was free to reserve.
    pub(super) fn reserve(&self, user: NonZeroU64) -> bool {
        // A later load of this mark still pairs with the last `unreserve`, through its release sequence.
        self.reserved_by.compare_exchange(0, user.get(), Relaxed, Relaxed).is_ok()
    }

    pub(super) fn reserved_by(&self) -> Option<NonZeroU64> {
        // Acquire: pairs with `unreserve`, so the last user's work comes before the next one's.
        NonZeroU64::new(self.reserved_by.load(Acquire))
    }

    pub(super) fn unreserve(&self) {
        // Release: pairs with `reserved_by`, and publishes this user's work.
        self.reserved_by.store(0, Release);
    }

    /// Whether `pages` are within the segment, and all as wanted. It is a hint: only a claim decides.
    pub(super) fn seems(&self, want: Want, pages: Range<u32>) -> bool {
        pages.end <= self.pages() && self.bitmap.are_all(want, pages)
    }

    /// Claims exactly `pages`, if there are any and all are free.
    pub(super) fn claim(&self, pages: Range<u32>) -> Option<Claim<'_, T>> {
        if pages.is_empty() || !self.bitmap.claim(pages.clone()) {
            return None;
        }
        Some(Claim { segment: self, pages })
    }

    /// Like [`claim`](Self::claim), if none of the pages is committed.
    pub(super) fn claim_uncommitted(&self, pages: Range<u32>) -> Option<Claim<'_, T>> {
        let is_uncommitted = || self.bitmap.committed_pages(pages.clone()) == 0;
        if !is_uncommitted() {
            return None;
        }
        let claim = self.claim(pages.clone())?;
        // Another thread may have committed and freed them since the first look.
        is_uncommitted().then_some(claim)
    }

    /// Claims the lowest run of wanted pages that is `pages` long.
    pub(super) fn claim_first(&self, want: Want, pages: u32) -> Option<Claim<'_, T>> {
        let pages = self.bitmap.claim_first(want, pages)?;
        Some(Claim { segment: self, pages })
    }

    /// Claims every page, if all are free, their number is within `page_counts`, and nobody has
    /// reserved the segment.
    pub(super) fn claim_all(&self, page_counts: Range<u32>) -> Option<Claim<'_, T>> {
        let pages = self.pages();
        // Looking first spares segments in use a claim that would be rolled back.
        if !page_counts.contains(&pages)
            || !self.bitmap.are_all(Want::Free, 0..pages)
            || self.reserved_by().is_some()
        {
            return None;
        }
        let claim = self.claim(0..pages)?;
        // Since the look, the record may have passed to a larger segment, or been reserved.
        (self.pages() == pages && self.reserved_by().is_none()).then_some(claim)
    }

    /// Installs a segment, and claims all of it.
    ///
    /// # Safety
    ///
    /// The record is vacant, and the caller holds every page of it.
    pub(super) unsafe fn open(&self, contents: Contents<T>) -> Claim<'_, T> {
        let Contents { resource, base, pages, arena, tenant } = contents;
        // SAFETY: the caller holds every page, so no other thread uses the resource.
        self.resource.with_mut(|slot| unsafe { *slot = Some(resource) });
        self.own_allowance.reset();
        self.tenant.store(tenant.0, Relaxed);
        self.base.store(base.0, Relaxed);
        self.arena.store(arena.0, Relaxed);
        self.pages.store(pages, Relaxed);
        Claim { segment: self, pages: 0..pages }
    }

    /// Makes the record vacant. Returns the resource, if it had one, and the number of committed pages.
    ///
    /// # Safety
    ///
    /// The caller holds every page.
    pub(super) unsafe fn close(&self) -> Option<(T, u32)> {
        let pages = 0..self.pages();
        let committed_pages = self.bitmap.committed_pages(pages.clone());
        self.bitmap.mark_uncommitted(pages);
        self.pages.store(0, Relaxed);
        self.retired_pages.store(0, Relaxed);
        self.ahead.set(0..0);
        // SAFETY: the caller holds every page, so no other thread uses the resource.
        let resource = self.resource.with_mut(|slot| unsafe { (*slot).take() })?;
        Some((resource, committed_pages))
    }

    /// # Safety
    ///
    /// The caller holds a page for as long as it uses the reference.
    pub(super) unsafe fn resource(&self) -> &T {
        // SAFETY: only a thread that holds every page writes the resource, and the caller holds one.
        let resource = self.resource.with(|slot| unsafe { (*slot).as_ref() });
        resource.expect("a segment with pages is open")
    }
}

/// One or more consecutive pages that this thread has taken in a bitmap. They are freed on drop, even
/// in a panic.
pub(super) struct Claim<'a, T> {
    segment: &'a Segment<T>,
    pages: Range<u32>,
}

impl<'a, T> Claim<'a, T> {
    /// Undoes [`leave_taken`](Self::leave_taken).
    ///
    /// # Safety
    ///
    /// The caller holds these pages in another form, and gives that up.
    pub(super) unsafe fn from_held(segment: &'a Segment<T>, pages: Range<u32>) -> Self {
        Self { segment, pages }
    }

    pub(super) fn segment(&self) -> &'a Segment<T> {
        self.segment
    }

    pub(super) fn pages(&self) -> Range<u32> {
        self.pages.clone()
    }

    pub(super) fn page_count(&self) -> u32 {
        self.pages.end - self.pages.start
    }

    pub(super) fn resource(&self) -> &T {
        // SAFETY: a claim holds at least one page, and the reference borrows the claim.
        unsafe { self.segment.resource() }
    }

    pub(super) fn is_committed(&self) -> bool {
        self.segment.bitmap.uncommitted_runs(self.pages()).next().is_none()
    }

    /// Adds the pages just before or after the claim, if all of them are free and uncommitted.
    pub(super) fn extend_over_uncommitted(&mut self, neighbours: Range<u32>) {
        if let Some(claim) = self.segment.claim_uncommitted(neighbours) {
            let added = claim.leave_taken();
            self.pages = self.pages.start.min(added.start)..self.pages.end.max(added.end);
        }
    }

    /// Frees all but the first `pages`.
    pub(super) fn keep_first(&mut self, pages: u32) {
        let rest = self.pages.start + pages..self.pages.end;
        self.pages.end = rest.start;
        self.segment.bitmap.free(rest);
    }

    /// Ends the claim without freeing its pages, and returns them.
    pub(super) fn leave_taken(self) -> Range<u32> {
        ManuallyDrop::new(self).pages()
    }

    /// Leaves the pages taken for good, and says whether all of the segment is now retired. One thread is
    /// told so, and it counts as holding every page.
    pub(super) fn retire(self) -> bool {
        let (segment, count) = (self.segment, self.page_count());
        segment.bitmap.mark_uncommitted(self.leave_taken());
        // Read first, since another thread may close the segment as soon as these pages are counted.
        let segment_pages = segment.pages();
        // Release: publishes this thread's use of the resource to the last `retire`, whose Acquire puts
        // every use before the closing.
        segment.retired_pages.fetch_add(count, AcqRel) + count == segment_pages
    }
}

impl<T> Drop for Claim<'_, T> {
    fn drop(&mut self) {
        self.segment.bitmap.free(self.pages());
    }
}
