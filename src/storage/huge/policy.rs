//! Choosing which new pages are huge, and undoing that when pages go back.
//!
//! A frame is advised only while all of it is committed, so the resident memory stays within the
//! reserved. A pool that grows 1 MiB at a time would then never get a huge page of 2 MiB, so the policy asks
//! the page map to commit the rest of the frame in which a request ends.
//!
//! All ranges here are whole pages, as offsets in bytes from the start of the segment.

use std::ops::Range;

use super::{allowance::Allowance, frames::Frames, setting::HugePages};
use crate::{
    base::settings::{
        DENSE_STEP_PAGES, LONG_PROBE_STRIDE_PAGES, LOW_ALLOWANCE_BYTES, PROBE_STRIDE_PAGES,
    },
    storage::{HugePaging, Released},
};

/// What the policy needs from the page map, about one segment.
pub(crate) trait SegmentPages {
    /// Where the segment starts, on a scale on which no two of the pool's segments overlap.
    fn position(&self) -> u64;

    fn page_bytes(&self) -> u64;

    /// The reserved bytes of the whole pool.
    fn reserved_bytes(&self) -> u64;

    /// The stretches of `range` that do not count as committed.
    fn uncommitted(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>>;
}

/// The policy, applied to one segment. The caller holds the pages of each range that it passes in.
pub(crate) struct HugePagePolicy<'a, P> {
    pub(crate) setting: HugePages,
    /// That of the segment's arena.
    pub(crate) allowance: &'a Allowance,
    pub(crate) frames: Frames,
    pub(crate) system: &'a dyn HugePaging,
    pub(crate) pages: P,
}

impl<P: SegmentPages> HugePagePolicy<'_, P> {
    /// Makes as much of the newly committed `fresh` pages huge as the allowance covers, and offers the
    /// rest as a sample.
    ///
    /// `commit_ahead` may commit the pages after them, and then returns a claim on those, which is passed on.
    pub(crate) fn after_commit<C>(
        &self,
        mut fresh: Range<u64>,
        commit_ahead: impl FnOnce(Range<u64>) -> Option<C>,
    ) -> Option<C> {
        if fresh.is_empty() || self.setting == HugePages::Never {
            return None;
        }
        self.judge_sample();
        let is_forced = self.setting == HugePages::Always;
        let allowed_bytes = if is_forced { u64::MAX } else { self.allowance.usable_bytes() };
        let frame_bytes = self.frames.frame_bytes();
        let mut huge = self.frames.within(&fresh);
        huge.end =
            huge.end.min(huge.start.saturating_add(allowed_bytes / frame_bytes * frame_bytes));

        // With little allowance left, the last pages stay small, so that there is a sample to renew it.
        let last_frame = self.frames.at(fresh.end - 1);
        let may_commit_ahead = huge.start <= last_frame.start
            && fresh.end < last_frame.end
            && last_frame.end - last_frame.start == frame_bytes
            && last_frame.end - huge.start + LOW_ALLOWANCE_BYTES <= allowed_bytes;
        // The claim lasts until the frame is advised, or another thread could unmap it first.
        let claim_ahead =
            if may_commit_ahead { commit_ahead(fresh.end..last_frame.end) } else { None };
        if claim_ahead.is_some() {
            huge.end = last_frame.end;
        }

        if !huge.is_empty() {
            self.allowance.spend(huge.end - huge.start);
            fresh.start = huge.end;
            self.system.advise(huge);
        }
        if !fresh.is_empty() && !is_forced {
            self.offer_sample(fresh);
        }
        claim_ahead
    }

    /// Gives the sample a last chance of a verdict, if it overlaps pages that are about to go.
    pub(crate) fn end_sample_in(&self, range: &Range<u64>) {
        if self.has_sample_in(range) {
            self.judge_sample();
            self.set_sample(0..0);
        }
    }

    /// Forgets the sample, if it overlaps pages that have gone.
    pub(crate) fn forget_sample_in(&self, range: &Range<u64>) {
        if self.has_sample_in(range) {
            self.set_sample(0..0);
        }
    }

    /// Splits the huge pages that `range` has only a part of. The system would not free that part otherwise.
    pub(crate) fn before_decommit(&self, range: &Range<u64>) {
        for frame in self.frames.cut_by(range) {
            self.system.keep_small(frame.clone());
            self.system.split(frame.start.max(range.start));
        }
    }

    /// Tidies up after an attempt to decommit `range` that had this `outcome`, and returns what has
    /// become of the range in the end.
    ///
    /// # Safety
    ///
    /// Nothing refers to the range.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn after_decommit(
        &self,
        range: &Range<u64>,
        mut outcome: Released,
    ) -> Released {
        let whole_frames = self.frames.within(range);
        if outcome == Released::Yes && !whole_frames.is_empty() {
            // SAFETY: the frames are within the range, which the caller says that nothing refers to.
            outcome = unsafe { self.system.reset(whole_frames) };
        }
        // Another thread's verdict may have advised these frames since they were split. See `advise_full`.
        if outcome != Released::Lost {
            for frame in self.frames.cut_by(range) {
                self.system.keep_small(frame);
            }
        }
        outcome
    }

    /// Makes new `small` pages the sample, unless the present one can still get a verdict.
    fn offer_sample(&self, small: Range<u64>) {
        let sample = self.sample();
        let sample_bytes = sample.end - sample.start;
        let frame_bytes = self.frames.frame_bytes();
        if sample.end == small.start && sample_bytes < frame_bytes {
            self.set_sample(sample.start..small.end);
        } else if sample_bytes < self.least_sample_bytes() {
            self.set_sample(small);
        } else if self.allowance.usable_bytes() < frame_bytes {
            // The allowance has run out, and the program has still not written the sample.
            self.allowance.found_sparse();
            self.set_sample(small);
        }
    }

    /// Renews the allowance, if the sample is in this segment and the program has written its start.
    fn judge_sample(&self) {
        let sample = self.sample();
        let least_bytes = self.least_sample_bytes();
        if sample.end - sample.start < least_bytes || sample.end > self.frames.segment_bytes() {
            return;
        }
        let Some((dense_end, probed_end)) = self.probe(&sample) else { return };
        // A probed page looks written from now on, so it can be no part of a later verdict.
        self.set_sample(probed_end..sample.end);
        let dense_bytes = dense_end - sample.start;
        if dense_bytes < least_bytes {
            return;
        }
        self.allowance.found_dense(dense_bytes, self.pages.reserved_bytes());

        // The sample has done its job. The kernel turns its full frames into huge pages in its own time.
        self.advise_full(self.frames.within(&(sample.start..dense_end)));
    }

    /// Advises whole `frames` that the caller does not hold, if they are committed.
    ///
    /// The kernel would fill a hole in an advised frame, and another thread may be making one. So this looks
    /// again after it has advised, and that thread withdraws the advice after it has marked the hole.
    fn advise_full(&self, frames: Range<u64>) {
        let has_holes = || self.pages.uncommitted(frames.clone()).next().is_some();
        if frames.is_empty() || has_holes() {
            return;
        }
        self.system.advise(frames.clone());
        if has_holes() {
            self.system.keep_small(frames);
        }
    }

    /// Asks about some pages of `sample` in turn, until one has not been written. Returns where the last
    /// written one ends and where the last of all ends, if the system tells.
    fn probe(&self, sample: &Range<u64>) -> Option<(u64, u64)> {
        let page_bytes = self.pages.page_bytes();
        let last_page = ((sample.end - sample.start) / page_bytes) as usize - 1;
        let first_step = (0..DENSE_STEP_PAGES - 1).step_by(PROBE_STRIDE_PAGES);
        let rest = (DENSE_STEP_PAGES - 1..last_page).step_by(LONG_PROBE_STRIDE_PAGES);
        let mut dense_end = sample.start;
        for page in first_step.chain(rest).chain([last_page]) {
            let offset = sample.start + page as u64 * page_bytes;
            if !self.system.was_written(offset)? {
                return Some((dense_end, offset + page_bytes));
            }
            dense_end = offset + page_bytes;
        }
        Some((dense_end, dense_end))
    }

    fn has_sample_in(&self, range: &Range<u64>) -> bool {
        let sample = self.sample();
        sample.start < range.end && range.start < sample.end
    }

    /// The arena's sample, or an empty range if it is in another segment.
    fn sample(&self) -> Range<u64> {
        let (sample, position) = (self.allowance.sample(), self.pages.position());
        if !(position..position + self.frames.segment_bytes()).contains(&sample.start) {
            return 0..0;
        }
        sample.start - position..sample.end - position
    }

    fn set_sample(&self, range: Range<u64>) {
        let position = self.pages.position();
        self.allowance.set_sample(position + range.start..position + range.end);
    }

    fn least_sample_bytes(&self) -> u64 {
        DENSE_STEP_PAGES as u64 * self.pages.page_bytes()
    }
}
