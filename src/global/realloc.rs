//! Changing the size of a pooled allocation, without holding two copies of a large one.

#![allow(unsafe_code)]

use std::{alloc::Layout, mem::ManuallyDrop};

use super::{
    directory::Spare,
    pooled::{Found, Pooled},
};
use crate::{
    base::settings::{GIANT_BYTES, REMAP_BYTES},
    pages::Source,
    storage::sparse,
};

impl Pooled {
    /// Gives an allocation the size of `layout`, and returns its address; or else changes nothing.
    pub(super) fn reallocate(&self, mut found: Found<'_>, layout: Layout) -> Option<*mut u8> {
        let (start, old_bytes) = (found.lease.address(), found.lease.requested_bytes());
        let bytes = layout.size() as u64;

        // 1. In place. A large vector that needs new pages is better off in a segment of its own, since
        //    it can then always move them.
        let is_small = old_bytes < REMAP_BYTES || found.lease.is_loose();
        if self.engine.resize(
            &mut found.lease,
            bytes,
            if is_small { Source::New } else { Source::Idle },
        ) {
            return Some(start);
        }

        // 2. A copy into idle memory, which spares faults.
        if (REMAP_BYTES..GIANT_BYTES).contains(&old_bytes)
            && layout.align() as u64 <= self.engine.alignment()
            && let Some(lease) = self.engine.idle_run(bytes)
        {
            return self.enter(lease).map(|moved| Self::copy(found, moved, bytes));
        }

        // 3. The same pages at another address.
        if old_bytes >= REMAP_BYTES && self.remap(&mut found, bytes) {
            return Some(found.lease.address());
        }

        // 4. In place after all, or a copy into new memory.
        let is_full = bytes > old_bytes && sparse::is_full(start, old_bytes);
        if self.engine.resize(&mut found.lease, bytes, Source::New) {
            is_full.then(|| found.lease.expect_writes());
            return Some(start);
        }
        let (moved, _) = self.allocate(layout)?;
        // SAFETY: it was just allocated.
        is_full.then(|| unsafe { self.find(moved, layout) }.map(|new| new.lease.expect_writes()));
        Some(Self::copy(found, moved, bytes))
    }

    fn remap(&self, found: &mut Found<'_>, bytes: u64) -> bool {
        let Some(spare) = Spare::new() else { return false };
        // The old address may be another allocation's as soon as the pages have moved.
        found.entry.clear();
        let has_moved =
            self.engine.move_to_own_segment(&mut found.lease, (bytes, None), false).is_ok();
        let entry = self.directory.make_with(found.lease.address(), spare);
        entry
            .expect("the system chose the address")
            .set(found.lease.address(), found.lease.record());
        has_moved
    }

    /// Copies an allocation to `moved`, which has `bytes`, and frees it.
    fn copy(found: Found<'_>, moved: *mut u8, bytes: u64) -> *mut u8 {
        let (start, bytes) =
            (found.lease.address(), found.lease.requested_bytes().min(bytes) as usize);
        found.entry.clear();
        // SAFETY: two pooled allocations, each at least this long. The old is never freed after an error.
        if unsafe { sparse::move_bytes(start, moved, bytes) }.is_ok() {
            drop(ManuallyDrop::into_inner(found.lease));
        }
        moved
    }
}
