//! Giving memory back to the storage.

use std::sync::atomic::Ordering::Relaxed;

use super::{Claim, Pages, segment::Segment};
use crate::{
    storage::Storage,
    sync::{AtomicU64, catch_panic},
};

/// The most that one thread claims at a time in order to decommit it, and so keeps from the others.
const DECOMMIT_STEP_BYTES: u64 = 32 << 20;

/// How far the reserved bytes may exceed the most that was ever needed.
///
/// When idle pages are too scattered for a request, releasing them keeps the pool small, but a
/// workload that repeats would then fault them back in on every round. So each such release
/// raises the allowance by its own size, up to a third of the need. Both numbers only steer.
pub(super) struct Tolerance {
    most_needed: AtomicU64,
    allowance: AtomicU64,
}

/// The bytes in use once a request is served. `None` for one that other idle pages could not have served.
pub(super) type Need = Option<u64>;

impl Tolerance {
    pub(super) fn new() -> Self {
        Self { most_needed: AtomicU64::new(0), allowance: AtomicU64::new(0) }
    }
}

impl<S: Storage> Pages<S> {
    /// Releases every idle page that it can, and returns their bytes.
    pub(crate) fn trim(&self) -> u64 {
        self.forget_peak();
        self.release_empty_segments() + self.decommit(u64::MAX)
    }

    /// Stops letting a past peak justify idle pages.
    pub(crate) fn forget_peak(&self) {
        self.tolerance.most_needed.store(0, Relaxed);
        self.tolerance.allowance.store(0, Relaxed);
    }

    /// Releases `bytes` of idle memory if it can, and returns how much went.
    pub(crate) fn release(&self, bytes: u64) -> u64 {
        let mut released = self.decommit(bytes);
        for (_, segment) in self.segments.iter() {
            if released >= bytes {
                break;
            }
            released += self.release_if_empty(segment);
        }
        released
    }

    /// Decommits `bytes` of idle pages if it can, and returns how much went.
    fn decommit(&self, bytes: u64) -> u64 {
        if !self.geometry.lazy {
            return 0;
        }
        let max_step = DECOMMIT_STEP_BYTES.min(self.budget.max_bytes() / 16).max(1);
        let mut released = 0;
        // Each page is visited once, so pages that the storage will not let go cannot stall this.
        for (id, segment) in self.segments.iter() {
            let mut rest = 0..segment.pages();
            while released < bytes {
                let step = self.geometry.whole_pages((bytes - released).min(max_step));
                let Some(pages) = segment.bitmap.next_idle(rest.clone(), self.geometry.pages(step))
                else {
                    break;
                };
                if segment.bitmap.claim(pages.clone()) {
                    rest.start = pages.end;
                    released += self.decommit_claim(&Claim { id, segment, pages });
                }
            }
        }
        released
    }

    fn decommit_claim(&self, claim: &Claim<'_, S::Segment>) -> u64 {
        let bitmap = &claim.segment.bitmap;
        let mut released = 0;
        for pages in bitmap.stretches(claim.pages.clone(), true) {
            let range = self.byte_range(&pages);
            let bytes = range.end - range.start;
            if self.storage.decommit(claim.resource(), range).is_ok() {
                bitmap.set_backed(pages, false);
                self.budget.refund(bytes);
                released += bytes;
            }
        }
        released
    }

    /// Notes what was needed, once the pool has grown for it. A refused request is no measure.
    pub(super) fn note_need(&self, need: Need) {
        self.tolerance.most_needed.fetch_max(need.unwrap_or(0), Relaxed);
    }

    /// Called before `fresh` bytes are committed.
    pub(super) fn release_instead_of_growing(&self, need: Need, fresh: u64) {
        let Some(needed) = need else { return };
        let Tolerance { most_needed, allowance } = &self.tolerance;
        let needed = most_needed.load(Relaxed).max(needed);
        let excess = (self.budget.reserved() + fresh).saturating_sub(needed);
        // Releasing in many small pieces would cost more in page faults than it saves.
        let least = if fresh >= needed / 32 { needed / 16 } else { needed / 3 };
        if excess > allowance.load(Relaxed).clamp(least, needed / 3) {
            allowance.fetch_add(self.decommit(excess.min(fresh)), Relaxed);
        }
    }

    pub(super) fn release_empty_segments(&self) -> u64 {
        self.segments.iter().map(|(_, segment)| self.release_if_empty(segment)).sum()
    }

    #[allow(unsafe_code)]
    fn release_if_empty(&self, segment: &Segment<S::Segment>) -> u64 {
        if self.keeps_segments || segment.claim_all(1..u32::MAX).is_none() {
            return 0;
        }
        // SAFETY: every page was just claimed.
        unsafe { self.close(segment) }
    }

    /// # Safety
    ///
    /// The caller holds every page of `segment`.
    #[allow(unsafe_code)]
    unsafe fn close(&self, segment: &Segment<S::Segment>) -> u64 {
        // SAFETY: the caller's promise.
        let Some((resource, backed)) = (unsafe { segment.close() }) else { return 0 };
        let bytes = self.geometry.bytes(backed);
        let _refund = self.budget.reopen(bytes);
        self.storage.release(resource);
        bytes
    }
}

impl<S: Storage> Drop for Pages<S> {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        let mut outcome = Ok(());
        for (_, segment) in self.segments.iter() {
            // SAFETY: nobody else can reach the pages any more.
            outcome = outcome.and(catch_panic(|| _ = unsafe { self.close(segment) }));
        }
        // A second panic would abort.
        if let (Err(panic), false) = (outcome, std::thread::panicking()) {
            std::panic::resume_unwind(panic);
        }
    }
}
