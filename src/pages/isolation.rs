//! Keeping one user's memory from another: tenants, and segments that a user has reserved.

use std::{num::NonZeroU64, ops::Range, sync::atomic::Ordering::Relaxed};

use super::{
    map::Pages,
    run::Place,
    segment::{Arena, Claim, Segment},
    tenants::Tenant,
};
use crate::{
    base::{
        error::{AllocError, StorageError},
        sanitizer,
        settings::BLOCK_BYTES,
    },
    storage::{Storage, sparse},
};

/// Which segments may serve a request.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    /// Whom the memory is for.
    pub(crate) tenant: Tenant,
    /// The segments that it must not lie in.
    pub(crate) avoid: &'a [u32],
}

impl Scope<'_> {
    /// Any segment that `tenant` may use.
    pub(crate) const fn of(tenant: Tenant) -> Self {
        Self { tenant, avoid: &[] }
    }
}

/// Tenants.
impl<S: Storage> Pages<S> {
    pub(crate) fn new_tenant(&self) -> Result<Tenant, AllocError> {
        let tenant = Tenant(self.tenants.add(1));
        if tenant.0 >= Tenant::NOBODY.0 {
            return Err(AllocError::InvalidConfig("the pool has had 2^48 children"));
        }
        Ok(tenant)
    }

    /// Whether the pool has ever had a tenant beside the root. A thread that holds a page which such a
    /// tenant once had is sure to be told `true`.
    #[inline(always)]
    pub(crate) fn has_tenants(&self) -> bool {
        self.tenants.get() != 0
    }

    /// Notes that `tenant` will make no more requests.
    pub(crate) fn end_tenant(&self, tenant: Tenant) {
        if !self.is_on_host() {
            for segment in self.shared_segments() {
                segment.abandon(tenant);
            }
        }
    }

    /// Whether a segment was kept for a tenant that has ended, and so can serve nobody.
    pub(crate) fn is_abandoned(&self, segment: u32) -> bool {
        self.segments[segment].tenant() == Tenant::NOBODY
    }

    /// Whether a segment is within `scope`. The answer is exact for a caller that holds one of its pages.
    #[inline]
    pub(crate) fn suits(&self, segment: u32, scope: Scope<'_>) -> bool {
        !scope.avoid.contains(&segment)
            && (self.is_on_host() || self.segments[segment].tenant() == scope.tenant)
    }

    /// Makes the `bytes` of pages at `place` fit for `tenant` to read, by clearing those that another
    /// tenant had last. Only the first `dirty_bytes` may hold anything that needs clearing.
    ///
    /// # Errors
    ///
    /// The system lost some of the pages, which must never be used or given back.
    ///
    /// # Safety
    ///
    /// The caller holds these pages, and nothing refers to their first `dirty_bytes`.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn hand_over(
        &self,
        place: Place,
        bytes: u64,
        dirty_bytes: u64,
        tenant: Tenant,
    ) -> Result<(), StorageError> {
        if !self.has_tenants() || !self.is_on_host() {
            return Ok(());
        }
        let segment = &self.segments[place.segment()];
        let first = self.geometry.pages(place.offset());
        let dirty_end = place.offset() + dirty_bytes.min(bytes);
        let mut result = Ok(());
        segment.last_tenants.assign(first..first + self.geometry.pages(bytes), tenant, |pages| {
            let Range { start, end } = self.byte_range(&pages);
            if start < dirty_end && result.is_ok() {
                // SAFETY: the caller's promise.
                result = unsafe { self.clear(segment, start..end.min(dirty_end)) };
            }
        });
        result
    }

    /// # Safety
    ///
    /// The caller holds these bytes of host memory, and nothing refers to them.
    #[allow(unsafe_code)]
    unsafe fn clear(
        &self,
        segment: &Segment<S::Segment>,
        offsets: Range<u64>,
    ) -> Result<(), StorageError> {
        let (start, bytes) = (segment.base().plus(offsets.start).0, offsets.end - offsets.start);
        sanitizer::unpoison(start, bytes as usize);
        // SAFETY: the caller's promise.
        unsafe {
            if bytes > BLOCK_BYTES && (self.paging_of)(segment.resource()).is_some() {
                sparse::clear(start, bytes as usize)?;
            } else {
                start.write_bytes(0, bytes as usize);
            }
        }
        sanitizer::poison(start, bytes as usize);
        Ok(())
    }

    /// Notes that the storage has just put memory behind `pages` of a claim. Unless that is zero, it may
    /// be memory that the storage got back from any tenant.
    pub(super) fn forget_tenants(&self, claim: &Claim<'_, S::Segment>, pages: Range<u32>) {
        if self.is_on_host() && !self.commits_zeroed && self.has_tenants() {
            claim.segment.last_tenants.assign(pages, Tenant::NOBODY, |_| ());
        }
    }
}

/// Reserving a segment. A reserved segment is neither released nor given out whole. Its free pages are
/// still given out, so users of a pool with reservations must ask who has the segment of what they get.
#[cfg_attr(not(any(feature = "wgpu-30", feature = "wgpu-31", loom)), allow(dead_code))]
impl<S: Storage> Pages<S> {
    /// Reserves a segment in which `user` holds a page, unless another user has it. Every thread takes
    /// blocks from the segments for slabs, so those cannot be reserved.
    pub(crate) fn reserve_segment(&self, segment: u32, user: NonZeroU64) -> bool {
        let segment = &self.segments[segment];
        // A later load of this mark still pairs with the last `unreserve`, through its release sequence.
        segment.arena() != Arena::SLABS
            && segment.reserved_by.compare_exchange(0, user.get(), Relaxed, Relaxed).is_ok()
    }

    pub(crate) fn unreserve_segment(&self, segment: u32) {
        self.segments[segment].unreserve();
    }

    #[inline]
    pub(crate) fn reserved_by(&self, segment: u32) -> Option<NonZeroU64> {
        self.segments[segment].reserved_by()
    }

    /// The number and the bytes of each segment that requests can share.
    pub(crate) fn segment_sizes(&self) -> impl Iterator<Item = (u32, u64)> {
        self.shared_segments().map(|segment| (segment.id, self.geometry.bytes(segment.pages())))
    }
}
