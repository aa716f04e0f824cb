//! Changing the size of a pooled allocation, without holding two copies of a large one.

#![allow(unsafe_code)]

use std::{alloc::Layout, mem::ManuallyDrop};

use super::{
    directory::Spare,
    pooled::{Found, Payer, Pooled},
};
use crate::{
    base::settings::{CHARGED_BYTES, GIANT_BYTES, POOLED_BYTES, REMAP_BYTES},
    pages::Source,
    pool::{move_to_own_segment, resize_in_place, shrink_in_place},
    storage::sparse,
};

impl Pooled {
    /// Gives an allocation the size of `layout` in the account that it is in, and returns its address; or else
    /// changes nothing.
    #[inline(never)]
    pub(super) fn reallocate(&self, mut found: Found<'_>, layout: Layout) -> Option<*mut u8> {
        let (start, old_bytes) = (found.raw.address(), found.raw.requested_bytes());
        let bytes = layout.size() as u64;
        let is_in_no_account = self.handle.with_payer(&found.raw, Payer::is_root);
        if layout.size() < if is_in_no_account { POOLED_BYTES } else { CHARGED_BYTES } {
            return None;
        }

        // 1. In place. A large vector that needs new pages is better off in a segment of its own, since
        //    it can then always move them.
        let is_small = old_bytes < REMAP_BYTES || found.raw.is_unowned();
        let source = if is_small { Source::New } else { Source::Idle };
        if self.resize_in_place(&mut found, layout.size(), source) {
            return Some(start);
        }

        // 2. A copy into idle memory, which spares faults. An account would be charged for both.
        if (REMAP_BYTES..GIANT_BYTES).contains(&old_bytes)
            && layout.align() as u64 <= self.geometry().alignment
            && is_in_no_account
            && let Some(raw) = self.handle.idle_run(bytes)
        {
            return self.enter(raw, layout.size()).map(|moved| Self::copy(found, moved, bytes));
        }

        // 3. The same pages at another address.
        if old_bytes >= REMAP_BYTES && self.remap(&mut found, bytes) {
            self.handle.release_above_soft_budget();
            return Some(found.raw.address());
        }

        // 4. In place after all, or a copy into new memory.
        // SAFETY: the bytes are the allocation's, which the caller has handed in.
        let is_full = bytes > old_bytes && unsafe { sparse::is_full(start, old_bytes) };
        if self.resize_in_place(&mut found, layout.size(), Source::New) {
            if is_full {
                found.raw.expect_writes();
            }
            return Some(start);
        }
        let (moved, _) =
            self.handle.with_payer(&found.raw, |payer| self.allocate_in(payer, layout))?;
        // SAFETY: it was just allocated.
        if is_full && let Some(new) = unsafe { self.find(moved, layout) } {
            new.raw.expect_writes();
        }
        Some(Self::copy(found, moved, bytes))
    }

    fn resize_in_place(&self, found: &mut Found<'_>, bytes: usize, source: Source) -> bool {
        // The new size may belong in the other directory.
        let start = found.raw.address();
        let Some(entry) = self.entry(start, bytes).or_else(|| self.make_entry(start, bytes)) else {
            return false;
        };
        // The pages that it gives up may be another allocation's at once, and start in the same window.
        found.entry.clear();
        let is_resized = if (bytes as u64) < found.raw.requested_bytes() {
            shrink_in_place(&mut found.raw, bytes as u64).is_ok()
        } else {
            resize_in_place(&mut found.raw, bytes as u64, source).is_ok()
        };
        if is_resized {
            entry.set(start, found.raw.record());
            self.handle.release_above_soft_budget();
        } else {
            found.entry.set(start, found.raw.record());
        }
        is_resized
    }

    fn remap(&self, found: &mut Found<'_>, bytes: u64) -> bool {
        let Some(spare) = Spare::new() else { return false };
        // The old address may be another allocation's as soon as the pages have moved.
        found.entry.clear();
        let has_moved = move_to_own_segment(&mut found.raw, bytes, None).is_ok();
        let entry = self.large.make_with(found.raw.address(), spare);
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
