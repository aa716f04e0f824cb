//! The runs of one thread cache: allocating them, and taking them back.
//!
//! The run that was freed last waits uncoalesced, in case the next request is for the same size. Any
//! other operation coalesces it first. Keeping more than one would save little time, and let old
//! placements stand in the way of better ones.

use super::{
    run_index::RunIndex,
    run_record::{Home, LiveRun, RunRef, state},
};
use crate::{
    base::settings::UNPADDED_RUNS,
    pages::{Place, Run, Tenant},
};

/// How requests become runs.
///
/// Buffers that all began on a page would compete for the same few sets of the processor's cache. So each
/// starts at a different offset within the slack of its run, which is known as *cache colouring*.
#[derive(Clone, Copy)]
pub(crate) struct RunShape {
    pub(crate) page_bytes: u64,
    pub(crate) max_bytes: u64,
    /// What a buffer's offset is a multiple of. Zero on a device, whose memory the processor does not cache.
    pub(crate) colour_bytes: u64,
    /// Whether a buffer with no slack may get another page. Under a budget that could turn an exact fit
    /// into a refusal.
    pub(crate) pads: bool,
}

impl RunShape {
    /// The largest run that a request can get.
    pub(crate) fn most_run_bytes(&self, requested_bytes: u64) -> u64 {
        (requested_bytes + self.least_slack()).next_multiple_of(self.page_bytes).min(self.max_bytes)
    }

    /// Enough for sixteen different offsets.
    fn least_slack(&self) -> u64 {
        if self.pads { self.page_bytes / 4 } else { 0 }
    }
}

/// Why a run cannot be resized where it lies.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum NoRoom {
    /// It could be, if the cache had the `bytes` at `place`.
    Needs { place: Place, bytes: u64 },
    /// A live run is in the way, or there is no memory for a record.
    Blocked,
}

#[repr(C)]
pub(super) struct RunCache {
    last_freed: Option<RunRef>,
    /// The slack that a run gets if its hole can spare it.
    wanted_slack: u64,
    /// How far into its slack the last buffer started, as a fraction of 2^32.
    colour: u32,
    shape: RunShape,
    index: RunIndex,
}

impl RunCache {
    pub(super) const EMPTY: Self = Self {
        last_freed: None,
        wanted_slack: 0,
        colour: 0,
        shape: RunShape { page_bytes: 0, max_bytes: 0, colour_bytes: 0, pads: false },
        index: RunIndex::EMPTY,
    };

    pub(super) fn set_up(&mut self, home: Home, shape: RunShape) {
        self.shape = shape;
        self.index.set_up(home, shape.page_bytes);
    }

    /// The run that was freed last, if `tenant` had it at this very size, and it has at most `max_bytes`.
    #[inline(always)]
    pub(super) fn take_last(
        &mut self,
        requested_bytes: u64,
        max_bytes: u64,
        tenant: Tenant,
    ) -> Option<LiveRun> {
        let run = self.last_freed?;
        if run.requested_bytes() != requested_bytes
            || run.tenant.get() != tenant
            || run.bytes() > max_bytes
        {
            return None;
        }
        self.last_freed = None;
        Some(LiveRun(run))
    }

    /// A run of at most `max_bytes`, by best fit. It may overlook one, and fails for want of a spare record.
    #[inline(always)]
    pub(super) fn take_fitting(
        &mut self,
        requested_bytes: u64,
        max_bytes: u64,
        tenant: Tenant,
    ) -> Option<LiveRun> {
        if !self.may_hold(requested_bytes, max_bytes) {
            return None;
        }
        let bytes = self.whole_pages(requested_bytes);
        let free = self.index().find(bytes)?;
        self.cut(free, requested_bytes, max_bytes, tenant)
    }

    /// Like [`take_fitting`](Self::take_fitting), in a segment that `suits`, and overlooking none.
    pub(super) fn take_where(
        &mut self,
        requested_bytes: u64,
        max_bytes: u64,
        tenant: Tenant,
        suits: impl Fn(u32) -> bool,
    ) -> Option<LiveRun> {
        if !self.may_hold(requested_bytes, max_bytes) {
            return None;
        }
        self.index.reserve().ok()?;
        if self.index.peak_len() > UNPADDED_RUNS {
            self.wanted_slack = self.shape.least_slack();
        }
        let bytes = self.whole_pages(requested_bytes);
        let free = self.index().find_where(bytes, suits)?;
        self.cut(free, requested_bytes, max_bytes, tenant)
    }

    /// Keeps a run as the last that was freed, and returns the one before it for [`coalesce`](Self::coalesce).
    #[inline(always)]
    pub(super) fn put_last(&mut self, run: LiveRun) -> Option<LiveRun> {
        self.last_freed.replace(run.0).map(LiveRun)
    }

    #[inline(always)]
    pub(super) fn coalesce(&mut self, run: LiveRun) {
        self.index.coalesce(run.0);
    }

    /// Forgets a run whose pages its holder took.
    pub(super) fn forget(&mut self, run: LiveRun) {
        // With no memory for new sentinels the record stays, as a live run that never comes back.
        if self.index.reserve().is_ok() {
            self.index.remove(run.0);
        }
    }

    /// The size of the run that a request would like.
    pub(super) fn run_bytes(&self, requested_bytes: u64) -> u64 {
        self.whole_pages(requested_bytes + self.wanted_slack).min(self.shape.max_bytes)
    }

    /// Adds free pages, or hands them back if there is no memory for their record.
    pub(super) fn add(&mut self, pages: Run) -> Result<(), Run> {
        if self.index.reserve().is_err() {
            return Err(pages);
        }
        self.index.add(pages);
        Ok(())
    }

    /// Makes a live run one of `bytes`, a whole number of pages, without moving it.
    pub(super) fn resize(&mut self, run: &mut LiveRun, bytes: u64) -> Result<(), NoRoom> {
        let last = self.index().last_free_after(run.0);
        let missing_bytes = bytes.saturating_sub(last.end().0 - run.start().0);
        if missing_bytes > 0 && last.right.get().state.get() == state::END {
            return Err(NoRoom::Needs { place: last.end(), bytes: missing_bytes });
        }
        if missing_bytes > 0 || self.index.reserve().is_err() {
            return Err(NoRoom::Blocked);
        }
        self.index.resize(run.0, bytes);
        Ok(())
    }

    /// The index, with every free run in it.
    #[inline(always)]
    pub(super) fn index(&mut self) -> &mut RunIndex {
        if let Some(run) = self.last_freed.take() {
            self.index.coalesce(run);
        }
        &mut self.index
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        self.index.metadata_bytes()
    }

    #[inline(always)]
    fn may_hold(&self, requested_bytes: u64, max_bytes: u64) -> bool {
        // Zero wraps, and so is refused too.
        requested_bytes.wrapping_sub(1) < max_bytes.min(self.shape.max_bytes)
    }

    /// `max_bytes` is a whole number of pages that holds the request.
    #[inline(always)]
    fn cut(
        &mut self,
        free: RunRef,
        requested_bytes: u64,
        max_bytes: u64,
        tenant: Tenant,
    ) -> Option<LiveRun> {
        let wanted_bytes = self.whole_pages(requested_bytes + self.wanted_slack);
        let bytes = wanted_bytes.min(free.bytes()).min(max_bytes);
        let run = self.index.cut(free, bytes)?;
        run.requested_bytes.set(requested_bytes);
        run.tenant.set(tenant);
        // Steps of the golden ratio spread the offsets evenly.
        self.colour = self.colour.wrapping_add(0x9E37_79B9);
        let skip_bytes = (u64::from(self.colour) * (bytes - requested_bytes)) >> 32;
        run.skip_bytes.set((skip_bytes & self.shape.colour_bytes.wrapping_neg()) as u32);
        Some(LiveRun(run))
    }

    #[inline(always)]
    fn whole_pages(&self, bytes: u64) -> u64 {
        ((bytes - 1) | (self.shape.page_bytes - 1)) + 1
    }
}
