//! Keeping one tenant's bytes from another.
//!
//! In host memory, tenants share segments, and a page is cleared when it passes from one to another. A
//! tenant that reuses its own pages therefore pays for no clearing. The pool cannot clear other memory,
//! such as a device's, so there each segment serves one tenant only.

use std::ops::Range;

use super::{
    geometry::Geometry, request::Refusal, segment::Segment, segment_table::SegmentTable,
    tenants::Tenant,
};
use crate::{
    base::{
        error::{AllocError, StorageError},
        sanitizer,
        sync::Gauge,
    },
    storage::sparse,
};

/// Which segments may serve a request.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    /// Whom the memory is for.
    pub(crate) tenant: Tenant,
    /// The segments that it must not lie in.
    pub(crate) avoid: &'a [u32],
    /// Is asked before a segment of so many bytes is added, and again for a smaller one if that fails.
    pub(crate) pay_for_segment: Option<&'a dyn Fn(u64) -> Result<(), Refusal>>,
}

impl Scope<'_> {
    /// Any segment that `tenant` may use.
    pub(crate) const fn of(tenant: Tenant) -> Self {
        Self { tenant, avoid: &[], pay_for_segment: None }
    }
}

pub(super) struct Isolation {
    /// How many tenants there have been beside the root.
    tenants: Gauge,
    is_on_host: bool,
    commits_zeroed: bool,
    /// What it takes to remember who had each page.
    metadata_bytes: Gauge,
}

impl Isolation {
    pub(super) fn new(is_on_host: bool, commits_zeroed: bool) -> Self {
        Self {
            tenants: Gauge::default(),
            is_on_host,
            commits_zeroed,
            metadata_bytes: Gauge::default(),
        }
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        self.metadata_bytes.get()
    }

    pub(super) fn new_tenant(&self) -> Result<Tenant, AllocError> {
        let number = self.tenants.add(1);
        if number >= Tenant::ROOT_QUOTAS.0 {
            return Err(AllocError::InvalidConfig("the pool has had 2^48 children"));
        }
        Ok(Tenant(number))
    }

    #[inline(always)]
    pub(super) fn has_tenants(&self) -> bool {
        self.tenants.get() != 0
    }

    pub(super) fn end_tenant<T>(&self, segments: &SegmentTable<T>, tenant: Tenant) {
        if !self.is_on_host {
            for segment in segments.shared() {
                segment.abandon(tenant);
            }
        }
    }

    /// Whether the segment with this `id` is within `scope`.
    #[inline]
    pub(super) fn suits<T>(&self, segments: &SegmentTable<T>, id: u32, scope: Scope<'_>) -> bool {
        !scope.avoid.contains(&id) && (self.is_on_host || segments[id].tenant() == scope.tenant)
    }

    /// Whether every segment is within `scope`.
    pub(super) fn all_suit(&self, scope: Scope<'_>) -> bool {
        scope.avoid.is_empty() && (self.is_on_host || !self.has_tenants())
    }

    /// Makes room to remember the tenants of `pages`, so that handing them over never needs memory.
    pub(super) fn before_commit<T>(
        &self,
        segment: &Segment<T>,
        pages: Range<u32>,
    ) -> Result<(), AllocError> {
        if self.is_on_host {
            segment.last_tenants().reserve(pages, &self.metadata_bytes)?;
        }
        Ok(())
    }

    /// Notes that the storage has put memory behind `pages`, which the caller holds. Unless that memory
    /// is zero, the storage may have got it back from any tenant.
    pub(super) fn after_commit<T>(&self, segment: &Segment<T>, pages: Range<u32>) {
        if self.is_on_host && !self.commits_zeroed && self.has_tenants() {
            segment.last_tenants().assign(pages, Tenant::NOBODY, |_| ());
        }
    }

    /// Whether pages must go through a [`Handover`] before a tenant reads them.
    #[inline]
    pub(super) fn needs_clearing(&self) -> bool {
        self.has_tenants() && self.is_on_host
    }
}

/// Pages of host memory that are passing to a tenant.
pub(super) struct Handover<'a> {
    pub(super) pages: Range<u32>,
    /// The offset in the segment from which nothing needs clearing.
    pub(super) dirty_end: u64,
    /// Whether the memory is the operating system's. Most handovers clear nothing, and never ask.
    pub(super) is_paged: &'a dyn Fn() -> bool,
    pub(super) tenant: Tenant,
}

impl Handover<'_> {
    /// Records the new tenant, and clears the pages that another had last.
    ///
    /// # Safety
    ///
    /// The pages are committed host memory. The caller holds them, and nothing refers to their dirty part.
    #[allow(unsafe_code)]
    #[inline]
    pub(super) unsafe fn carry_out<T>(
        self,
        segment: &Segment<T>,
        geometry: &Geometry,
    ) -> Result<(), StorageError> {
        let Self { pages, dirty_end, is_paged, tenant } = self;
        let mut result = Ok(());
        segment.last_tenants().assign(pages, tenant, |foreign_pages| {
            let foreign = geometry.byte_range(foreign_pages);
            if foreign.start >= dirty_end || result.is_err() {
                return;
            }
            let start = segment.base().plus(foreign.start).0;
            let bytes = (foreign.end.min(dirty_end) - foreign.start) as usize;
            sanitizer::unpoison(start, bytes);
            // SAFETY: these bytes are within the dirty part of the caller's pages.
            result = unsafe { sparse::clear_any(start, bytes, is_paged()) };
            if result.is_ok() {
                sanitizer::poison(start, bytes);
            }
        });
        result
    }
}
