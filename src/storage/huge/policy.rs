//! Choosing which new pages are huge, and undoing that when pages go back.
//!
//! A frame is advised only while all of it is committed, so the resident memory stays within the
//! reserved. The exception is one frame in each segment, the *frame ahead*, in which the last request
//! ends. Without it, a pool that grows 1 MiB at a time would never commit a whole frame of 2 MiB at once,
//! and would get no huge pages.
//!
//! All ranges here are whole pages, as offsets in bytes from the start of the segment.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use super::{allowance::Allowance, frames::Frames, setting::HugePages};
use crate::{
    base::{
        settings::{
            DENSE_STEP_PAGES, LONG_PROBE_STRIDE_PAGES, LOW_ALLOWANCE_BYTES, PROBE_STRIDE_PAGES,
        },
        sync::AtomicU64,
    },
    storage::{HugePaging, Released},
};

/// What the policy needs from the page map, about one segment.
pub(crate) trait SegmentPages {
    /// Keeps other threads away from some pages until it is dropped.
    type Claim;

    /// Where the segment starts, on a scale on which no two of the pool's segments overlap.
    fn position(&self) -> u64;

    fn page_bytes(&self) -> u64;

    /// The reserved bytes of the whole pool.
    fn reserved_bytes(&self) -> u64;

    /// The stretches of `range` that do not count as committed.
    fn uncommitted(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>>;

    /// Claims `range`, if it has any pages and all are free and uncommitted.
    fn claim_uncommitted(&self, range: Range<u64>) -> Option<Self::Claim>;

    /// Makes claimed pages writable, and says whether it could. They still count as uncommitted.
    fn commit_uncounted(&self, range: Range<u64>) -> bool;

    /// Gives back whatever memory is behind claimed pages that count as uncommitted.
    fn decommit_uncounted(&self, range: Range<u64>);
}

/// Where a segment's frame ahead starts. It only steers.
pub(crate) struct FrameAhead(AtomicU64);

impl FrameAhead {
    const NONE: u64 = u64::MAX;

    pub(crate) fn new() -> Self {
        Self(AtomicU64::new(Self::NONE))
    }

    pub(crate) fn reset(&self) {
        self.0.store(Self::NONE, Relaxed);
    }

    fn get(&self) -> Option<u64> {
        let start = self.0.load(Relaxed);
        (start != Self::NONE).then_some(start)
    }

    fn replace(&self, start: Option<u64>) -> Option<u64> {
        let old = self.0.swap(start.unwrap_or(Self::NONE), Relaxed);
        (old != Self::NONE).then_some(old)
    }
}

/// The policy, applied to one segment. The caller holds the pages of each range that it passes in.
pub(crate) struct HugePagePolicy<'a, P> {
    pub(crate) setting: HugePages,
    /// That of the segment's arena.
    pub(crate) allowance: &'a Allowance,
    pub(crate) ahead: &'a FrameAhead,
    pub(crate) frames: Frames,
    pub(crate) system: &'a dyn HugePaging,
    pub(crate) pages: P,
}

impl<P: SegmentPages> HugePagePolicy<'_, P> {
    /// Makes as much of the newly committed `fresh` pages huge as the allowance covers, and offers the
    /// rest as a sample.
    pub(crate) fn after_commit(&self, mut fresh: Range<u64>) {
        let first_frame = self.frames.at(fresh.start);
        if self.ahead.get() == Some(first_frame.start) {
            // That frame is huge already.
            fresh.start = first_frame.end;
        }
        if fresh.is_empty() || self.setting == HugePages::Never {
            return;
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
            && last_frame.end - last_frame.start == frame_bytes
            && last_frame.end - huge.start + LOW_ALLOWANCE_BYTES <= allowed_bytes;
        // The claim lasts until the frame is advised, or another thread could unmap it first.
        let claim_ahead =
            if may_commit_ahead { self.commit_ahead(&last_frame, fresh.end) } else { None };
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
        let last_page = range.end - self.pages.page_bytes();
        let (first_frame, last_frame) = (self.frames.at(range.start), self.frames.at(last_page));
        let sticks_out = |frame: &Range<u64>| frame.start < range.start || range.end < frame.end;
        if sticks_out(&first_frame) {
            self.system.split(first_frame.clone(), range.start);
        }
        if last_frame != first_frame && sticks_out(&last_frame) {
            self.system.split(last_frame, last_page);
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
        // The frame ahead may have resident pages that do not count as committed.
        if outcome != Released::Lost
            && let Some(start) = self.ahead.get()
            && self.frames.covering(range).contains(&start)
            && self.ahead.replace(None).is_some()
        {
            let frame = self.frames.at(start);
            self.pages.decommit_uncounted(frame.start.max(range.start)..frame.end.min(range.end));
            self.take_back(frame);
        }
        outcome
    }

    /// Makes `frame` the frame ahead, and writable from `committed_end` on. Those pages stay free.
    fn commit_ahead(&self, frame: &Range<u64>, committed_end: u64) -> Option<P::Claim> {
        let claim = self.pages.claim_uncommitted(committed_end..frame.end)?;
        if !self.pages.commit_uncounted(committed_end..frame.end) {
            return None;
        }
        if let Some(older_start) = self.ahead.replace(Some(frame.start)) {
            self.take_back(self.frames.at(older_start));
        }
        Some(claim)
    }

    /// Gives back the pages that nobody has asked for in a former frame ahead.
    fn take_back(&self, frame: Range<u64>) {
        for stretch in self.pages.uncommitted(frame) {
            if let Some(_claim) = self.pages.claim_uncommitted(stretch.clone()) {
                self.before_decommit(&stretch);
                self.pages.decommit_uncounted(stretch);
            }
        }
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
        let full = self.frames.within(&(sample.start..dense_end));
        if !full.is_empty() && self.pages.uncommitted(full.clone()).next().is_none() {
            self.system.advise(full);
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
