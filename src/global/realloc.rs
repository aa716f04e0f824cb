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
    pool::{move_to_own_segment, resize_in_place},
    storage::sparse,
};

impl Pooled {
    /// Gives an allocation the size of `layout`, and returns its address; or else changes nothing.
    pub(super) fn reallocate(&self, mut found: Found<'_>, layout: Layout) -> Option<*mut u8> {
        let (start, old_bytes) = (found.raw.address(), found.raw.requested_bytes());
        let bytes = layout.size() as u64;

        // 1. In place. A large vector that needs new pages is better off in a segment of its own, since
        //    it can then always move them.
        let is_small = old_bytes < REMAP_BYTES || found.raw.is_unowned();
        let source = if is_small { Source::New } else { Source::Idle };
        if resize_in_place(&mut found.raw, bytes, source).is_ok() {
            return Some(start);
        }

        // 2. A copy into idle memory, which spares faults.
        if (REMAP_BYTES..GIANT_BYTES).contains(&old_bytes)
            && layout.align() as u64 <= self.geometry().alignment
            && let Some(raw) = self.handle.idle_run(bytes)
        {
            return self.enter(raw).map(|moved| Self::copy(found, moved, bytes));
        }

        // 3. The same pages at another address.
        if old_bytes >= REMAP_BYTES && self.remap(&mut found, bytes) {
            return Some(found.raw.address());
        }

        // 4. In place after all, or a copy into new memory.
        // SAFETY: the bytes are the allocation's, which the caller has handed in.
        let is_full = bytes > old_bytes && unsafe { sparse::is_full(start, old_bytes) };
        if resize_in_place(&mut found.raw, bytes, Source::New).is_ok() {
            if is_full {
                found.raw.expect_writes();
            }
            return Some(start);
        }
        let (moved, _) = self.allocate(layout)?;
        // SAFETY: it was just allocated.
        if is_full && let Some(new) = unsafe { self.find(moved, layout) } {
            new.raw.expect_writes();
        }
        Some(Self::copy(found, moved, bytes))
    }

    fn remap(&self, found: &mut Found<'_>, bytes: u64) -> bool {
        let Some(spare) = Spare::new() else { return false };
        // The old address may be another allocation's as soon as the pages have moved.
        found.entry.clear();
        let has_moved = move_to_own_segment(&mut found.raw, bytes, None).is_ok();
        let entry = self.directory.make_with(found.raw.address(), spare);
        entry.expect("the system chose the address").set(found.raw.address(), found.raw.record());
        has_moved
    }

    /// Copies an allocation to `moved`, which has `bytes`, and frees it.
    fn copy(found: Found<'_>, moved: *mut u8, bytes: u64) -> *mut u8 {
        let (start, bytes) = (found.raw.address(), found.raw.requested_bytes().min(bytes) as usize);
        found.entry.clear();
        // SAFETY: two pooled allocations, each at least this long. The old is never freed after an error.
        if unsafe { sparse::move_bytes(start, moved, bytes) }.is_ok() {
            drop(ManuallyDrop::into_inner(found.raw));
        }
        moved
    }
}
