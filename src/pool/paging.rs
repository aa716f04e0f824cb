//! What a lease of the operating system's memory can be told.

#![allow(unsafe_code)]

use super::lease::Lease;
use crate::storage::Storage;

impl<S: Storage> Lease<S> {
    /// Whether the memory is the operating system's.
    pub(crate) fn is_paged(&self) -> bool {
        // SAFETY: the lease holds that page.
        self.engine()
            .zip(self.place())
            .is_some_and(|(engine, place)| unsafe { engine.pages.is_paged(place) })
    }

    /// Says that all of it is about to be written, and so needs no evidence for huge pages.
    #[cold]
    pub(crate) fn expect_writes(&self) {
        if let Some((engine, place)) = self.engine().zip(self.place()) {
            // SAFETY: the lease holds these pages.
            unsafe { engine.pages.expect_writes(place, self.capacity()) };
        }
    }
}
