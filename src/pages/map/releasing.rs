//! Releasing idle memory to the storage. Each method that returns a number returns the bytes that went.

use super::Pages;
use crate::{
    base::settings::MIN_UNMAP_BYTES,
    pages::{bitmap::Age, release::Releaser, tenants::Tenant},
    storage::Storage,
};

impl<S: Storage> Pages<S> {
    /// Releases every idle page that it can.
    pub(crate) fn trim(&self) -> u64 {
        self.release_aged(0)
    }

    /// Releases the pages that have been idle since the last call.
    pub(crate) fn release_unused(&self) -> u64 {
        self.release_aged(self.segments.restart_decay())
    }

    /// Releases `bytes` of idle memory if it can, the oldest first.
    pub(crate) fn release_oldest(&self, bytes: u64) -> u64 {
        self.releaser().release_oldest(bytes)
    }

    /// Releases `bytes` of idle memory if it can, the lowest first.
    pub(crate) fn release(&self, bytes: u64) -> u64 {
        self.releaser().release_up_to(bytes, Age::ANY)
    }

    /// Releases the empty segments of the root's tenant.
    pub(crate) fn release_root_segments(&self) {
        self.releaser().close_empty_of(Tenant::ROOT);
    }

    /// The bytes of the segments of the root's tenant that have been released since the last call.
    pub(crate) fn take_released_root_bytes(&self) -> u64 {
        self.backend.budget().take_released_root_bytes()
    }

    /// Unmaps the free runs of at least `least_bytes`, and says whether there was any.
    pub(crate) fn unmap_free(&self, least_bytes: u64) -> bool {
        self.releaser().unmap_free(self.geometry().pages(least_bytes))
    }

    fn release_aged(&self, least_age: u32) -> u64 {
        let released_bytes = self.releaser().release_aged(least_age);
        // Under a limit on address space, the rest of the process may need the addresses too.
        if self.idle_bytes() == 0 && self.address_limit().is_some() {
            self.unmap_free(MIN_UNMAP_BYTES);
        }
        released_bytes
    }

    pub(super) fn releaser(&self) -> Releaser<'_, S> {
        Releaser::new(&self.backend, &self.segments)
    }
}
