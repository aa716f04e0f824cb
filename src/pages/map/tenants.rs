//! Starting and ending tenants, and passing pages from one to another.

use super::Pages;
use crate::{
    base::error::{AllocError, StorageError},
    pages::{
        isolation::{Handover, Scope},
        run::Place,
        tenants::Tenant,
    },
    storage::Storage,
};

impl<S: Storage> Pages<S> {
    pub(crate) fn new_tenant(&self) -> Result<Tenant, AllocError> {
        self.isolation.new_tenant()
    }

    /// Whether the pool has ever had a tenant beside the root. A thread that holds a page which such a
    /// tenant once had is sure to be told `true`.
    #[inline(always)]
    pub(crate) fn has_tenants(&self) -> bool {
        self.isolation.has_tenants()
    }

    /// Notes that `tenant` will make no more requests.
    pub(crate) fn end_tenant(&self, tenant: Tenant) {
        self.isolation.end_tenant(&self.segments, tenant);
    }

    /// Whether a segment was kept for a tenant that has ended, and so can serve nobody.
    pub(crate) fn is_abandoned(&self, segment: u32) -> bool {
        self.segments[segment].tenant() == Tenant::NOBODY
    }

    /// Whether a segment is within `scope`. The answer is exact for a caller that holds one of its pages.
    #[inline]
    pub(crate) fn suits(&self, segment: u32, scope: Scope<'_>) -> bool {
        self.isolation.suits(&self.segments, segment, scope)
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
    pub(crate) unsafe fn hand_over(
        &self,
        place: Place,
        bytes: u64,
        dirty_bytes: u64,
        tenant: Tenant,
    ) -> Result<(), StorageError> {
        // SAFETY: the caller's promises.
        let result = unsafe {
            self.hand_over_with(place, bytes, dirty_bytes, tenant, &|| self.is_paged(place))
        };
        if result.is_err() {
            self.losses.add(1);
        }
        result
    }

    /// Whether [`hand_over`](Self::hand_over) has ever failed. Those pages take room under the budget for good, although
    /// no account is charged for them.
    pub(crate) fn has_lost_any(&self) -> bool {
        self.losses.get() > 0
    }

    /// Like [`hand_over`](Self::hand_over), for pages that are about to be written anyway. It clears them with
    /// plain writes, and so cannot fail.
    ///
    /// # Safety
    ///
    /// As there.
    pub(crate) unsafe fn hand_over_by_writing(
        &self,
        place: Place,
        bytes: u64,
        dirty_bytes: u64,
        tenant: Tenant,
    ) {
        // SAFETY: the caller's promises.
        let result = unsafe { self.hand_over_with(place, bytes, dirty_bytes, tenant, &|| false) };
        result.expect("plain writes lose no page");
    }

    /// # Safety
    ///
    /// As for [`hand_over`](Self::hand_over).
    #[inline]
    unsafe fn hand_over_with(
        &self,
        place: Place,
        bytes: u64,
        dirty_bytes: u64,
        tenant: Tenant,
        is_paged: &dyn Fn() -> bool,
    ) -> Result<(), StorageError> {
        if !self.isolation.needs_clearing() {
            return Ok(());
        }
        let pages = self.page_range(place, bytes);
        let dirty_end = place.offset() + dirty_bytes.min(bytes);
        let handover = Handover { pages, dirty_end, is_paged, tenant };
        // SAFETY: only host memory needs clearing, and the caller vouches for the pages.
        unsafe { handover.carry_out(&self.segments[place.segment()], self.geometry()) }
    }
}
