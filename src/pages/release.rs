//! Giving memory back to the storage.
//!
//! There are three ways. Idle pages are *decommitted*, and can be committed again. An empty segment is
//! *closed*. Pages whose addresses are gone are *retired*: they stay taken for good, since their
//! addresses may soon be anybody's. A segment with retired pages is unmapped piece by piece, and whoever
//! retires its last page closes it.
//!
//! A page's *age* is the number of frees into the map since the last free of a page in the same
//! word of the bitmap.

#![allow(unsafe_code)]

use super::{
    backend::{Backend, Refund},
    bitmap::Age,
    segment::{Claim, Segment},
    segment_table::SegmentTable,
    summary::Want,
    tenants::Tenant,
};
use crate::{
    base::{containers::least_age, settings::decommit_step_bytes, sync::catch_panic},
    storage::{Released, Storage},
};

/// Its methods return the bytes that they have released, unless they say otherwise.
pub(super) struct Releaser<'a, S: Storage> {
    backend: &'a Backend<S>,
    segments: &'a SegmentTable<S::Segment>,
}

impl<'a, S: Storage> Releaser<'a, S> {
    pub(super) fn new(backend: &'a Backend<S>, segments: &'a SegmentTable<S::Segment>) -> Self {
        Self { backend, segments }
    }

    /// Releases all idle pages of at least this age.
    pub(super) fn release_aged(&self, least: u32) -> u64 {
        let age = Age { now: self.segments.now(), least };
        // Closing the empty segments first spares decommitting their pages.
        let mut released_bytes = 0;
        for segment in self.segments.shared() {
            if segment.bitmap().is_all(age) {
                released_bytes += self.close_if_empty(segment);
            }
        }
        released_bytes + self.release_up_to(u64::MAX, age)
    }

    /// Releases `bytes` of idle memory if it can, the oldest first.
    pub(super) fn release_oldest(&self, bytes: u64) -> u64 {
        let now = self.segments.now();
        let cutoff = least_age(bytes, |least| self.idle_bytes(Age { now, least }));
        // All that is older than the cutoff goes, then what is just that old. If the storage refuses
        // some of those pages, younger ones make up for them.
        let mut released_bytes = 0;
        for least in [cutoff.saturating_add(1), cutoff, 0] {
            released_bytes +=
                self.release_up_to(bytes.saturating_sub(released_bytes), Age { now, least });
        }
        released_bytes
    }

    /// Releases `bytes` of idle memory of this age if it can, the lowest first.
    pub(super) fn release_up_to(&self, bytes: u64, age: Age) -> u64 {
        let mut released_bytes = 0;
        for segment in self.segments.shared() {
            if self.backend.geometry().commits_on_demand && released_bytes < bytes {
                released_bytes += self.decommit_up_to(segment, bytes - released_bytes, age);
            }
            if released_bytes >= bytes {
                break;
            }
            if segment.bitmap().is_all(age) {
                released_bytes += self.close_if_empty(segment);
            }
        }
        released_bytes
    }

    pub(super) fn close_empty_of(&self, tenant: Tenant) {
        for segment in self.segments.shared().filter(|segment| segment.tenant() == tenant) {
            self.close_if_empty(segment);
        }
    }

    /// Unmaps the free runs of at least `least_pages`, and says whether there was any.
    pub(super) fn unmap_free(&self, least_pages: u32) -> bool {
        let mut has_unmapped = false;
        for segment in self.segments.shared() {
            has_unmapped |= self.unmap_free_in(segment, least_pages).is_some();
        }
        has_unmapped
    }

    /// Gives up pages that the system has remapped to a new segment, which has their charge. If their addresses
    /// were always retired, a loop would use up one segment after another, and the process's mappings with them.
    pub(super) fn end_remapped(&self, claim: Claim<'_, S::Segment>) {
        let segment = claim.segment();
        if self.backend.map_again(&claim) {
            drop(claim);
            self.segments.summary().outdate();
        } else {
            self.retire(claim, Refund::No);
        }
        self.close_if_empty(segment);
    }

    /// Decommits pages whose contents were copied to a new segment, which has their charge.
    pub(super) fn end_copied(&self, mut claim: Claim<'_, S::Segment>) {
        let segment = claim.segment();
        let (_, outcome) = self.backend.decommit(&mut claim, Refund::No);
        if outcome == Released::No {
            // Nothing pays for these pages any more, so they cannot stay as idle ones.
            // SAFETY: the claim is retired next.
            unsafe { self.backend.unmap(&claim) };
        }
        if outcome == Released::Yes {
            drop(claim);
        } else {
            self.retire(claim, Refund::No);
        }
        self.segments.summary().outdate();
        self.close_if_empty(segment);
    }

    /// Closes every segment, even if the storage panics over some.
    ///
    /// # Safety
    ///
    /// Nothing uses the table or any of its pages again.
    pub(super) unsafe fn close_all(&self) {
        let mut first_panic = None;
        for segment in self.segments.records() {
            if segment.retired_pages() > 0 {
                self.unmap_free_in(segment, 0);
            }
            // SAFETY: nothing else can reach the pages, which is as good as holding them.
            if let Err(panic) = catch_panic(|| _ = unsafe { self.close(segment) }) {
                first_panic.get_or_insert(panic);
            }
        }
        // A second panic would abort.
        if let Some(panic) = first_panic
            && !std::thread::panicking()
        {
            std::panic::resume_unwind(panic);
        }
    }

    /// The bytes of the idle pages of this age.
    fn idle_bytes(&self, age: Age) -> u64 {
        let mut bytes = 0;
        for segment in self.segments.shared() {
            for pages in segment.bitmap().idle_runs(0..segment.pages(), age) {
                bytes += self.backend.geometry().bytes(pages.end - pages.start);
            }
        }
        bytes
    }

    fn decommit_up_to(&self, segment: &Segment<S::Segment>, bytes: u64, age: Age) -> u64 {
        let geometry = self.backend.geometry();
        let budget = self.backend.budget();
        let max_step_bytes = decommit_step_bytes(budget.max_bytes().min(budget.soft_max_bytes()));
        let mut released_bytes = 0;
        // Each page is visited once, so pages that the storage will not let go cannot stall this.
        let mut rest = 0..segment.pages();
        while released_bytes < bytes {
            let step_bytes = geometry.whole_pages((bytes - released_bytes).min(max_step_bytes));
            let step_pages = geometry.pages(step_bytes);
            let Some(pages) = segment.bitmap().next_idle(rest.clone(), step_pages, age) else {
                break;
            };
            let Some(mut claim) = segment.claim(pages) else { continue };
            rest.start = claim.pages().end;

            let (decommitted_bytes, outcome) = self.backend.decommit(&mut claim, Refund::Yes);
            released_bytes += decommitted_bytes;
            if outcome == Released::Lost {
                released_bytes += self.retire(claim, Refund::Yes);
            } else {
                drop(claim);
            }
            self.segments.summary().outdate();
        }
        released_bytes
    }

    /// Returns `None` if nothing was unmapped. Unmapping uncommitted pages releases zero bytes.
    fn unmap_free_in(&self, segment: &Segment<S::Segment>, least_pages: u32) -> Option<u64> {
        let mut released_bytes = None;
        for pages in segment.bitmap().free_runs(0..segment.pages(), Want::Free) {
            if pages.end - pages.start < least_pages {
                continue;
            }
            let Some(claim) = segment.claim(pages) else { continue };
            // SAFETY: the claim is retired next.
            if unsafe { self.backend.unmap(&claim) } {
                *released_bytes.get_or_insert(0) += self.retire(claim, Refund::Yes);
            }
        }
        released_bytes
    }

    /// Retires a claim whose addresses are gone.
    fn retire(&self, claim: Claim<'_, S::Segment>, refund: Refund) -> u64 {
        let segment = claim.segment();
        self.backend.disown(&claim);
        let bytes = self.backend.geometry().bytes(segment.bitmap().committed_pages(claim.pages()));
        let was_last = claim.retire();
        if was_last {
            // SAFETY: the thread that retires the last page counts as holding them all.
            unsafe { self.close(segment) };
        }
        if refund == Refund::Yes {
            self.backend.budget().refund(bytes);
        }
        bytes
    }

    fn close_if_empty(&self, segment: &Segment<S::Segment>) -> u64 {
        let retired_pages = segment.retired_pages();
        if retired_pages > 0 {
            let free_runs = segment.bitmap().free_runs(0..segment.pages(), Want::Free);
            let free_pages: u32 = free_runs.map(|pages| pages.end - pages.start).sum();
            if free_pages + retired_pages != segment.pages() {
                return 0;
            }
            return self.unmap_free_in(segment, 0).unwrap_or(0);
        }
        let Some(whole) = segment.claim_all(1..u32::MAX) else { return 0 };
        self.backend.end_sample(&whole);
        whole.leave_taken();
        // SAFETY: every page was just claimed.
        unsafe { self.close(segment) }
    }

    /// # Safety
    ///
    /// The caller holds every page of `segment`, and gives them up.
    unsafe fn close(&self, segment: &Segment<S::Segment>) -> u64 {
        let is_the_roots = segment.tenant() == Tenant::ROOT;
        // SAFETY: the caller holds every page, and gives them up.
        let closed = unsafe { self.segments.close(segment) };
        let Some((resource, committed_pages)) = closed else { return 0 };
        let bytes = self.backend.geometry().bytes(committed_pages);
        self.backend.release(resource, bytes);
        if is_the_roots && self.backend.limits().counts_whole_segments {
            self.backend.budget().add_released_root_bytes(bytes);
        }
        bytes
    }
}
