//! One thread's free memory: bins of blocks, and an index of runs.
//!
//! What a cache may keep is its *limit*, and `limit = room + free runs + the capacity of the bins`.
//! Counting a bin at its capacity spares the quickest path from counting bytes.

use super::{
    bins::{Bins, BlockSize, Blocks},
    run_cache::{NoRoom, RunCache, RunShape},
    run_record::{Home, LiveRun, RunView},
};
use crate::pages::{Place, Run, Tenant};

#[repr(C)]
pub(crate) struct ThreadCache {
    /// Below zero while the cache holds more than its limit.
    room: i64,
    limit: u64,
    /// The fewest bytes of free runs that an allocation has left, since this was last read.
    least_free_bytes: u64,
    /// What other threads have freed of this cache's runs, less what has been set against it.
    remote_freed_bytes: u64,
    bins: Bins,
    runs: RunCache,
}

/// The cache as a whole.
impl ThreadCache {
    /// A cache with a limit of zero, which keeps nothing. It is a constant that is set up in place, since
    /// an unoptimised build would otherwise have a copy on the stack for each constructor.
    pub(crate) const EMPTY: Self = Self {
        room: 0,
        limit: 0,
        least_free_bytes: u64::MAX,
        remote_freed_bytes: 0,
        bins: Bins::EMPTY,
        runs: RunCache::EMPTY,
    };

    /// Says where the cache's runs return to and how they are cut, before it has any.
    pub(crate) fn set_up(&mut self, home: Home, shape: RunShape) {
        self.runs.set_up(home, shape);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.free_run_bytes() == 0 && self.bins.is_empty()
    }

    #[inline(always)]
    pub(crate) fn has_room(&self, bytes: u64) -> bool {
        self.room >= bytes as i64
    }

    /// How much higher the limit must be for the cache to keep another `bytes`.
    pub(crate) fn shortfall(&self, bytes: u64) -> u64 {
        (bytes as i64 - self.room).max(0) as u64
    }

    pub(crate) fn raise_limit(&mut self, bytes: u64) {
        self.limit += bytes;
        self.room += bytes as i64;
    }

    /// Lowers the limit by `bytes`, as far as it is unused, and returns by how much.
    pub(crate) fn lower_limit(&mut self, bytes: u64) -> u64 {
        let bytes = bytes.min(self.room.max(0) as u64);
        self.limit -= bytes;
        self.room -= bytes as i64;
        bytes
    }

    /// Whether it has no memory, and no live run will come back to it.
    pub(crate) fn is_unused(&mut self) -> bool {
        self.bins.is_empty() && self.runs.index().is_unused()
    }

    /// Frees the bookkeeping that is not in use.
    pub(crate) fn shrink_metadata(&mut self) {
        if self.bins.counted_bytes() == 0 {
            self.bins = Bins::EMPTY;
        }
        self.runs.index().shrink_metadata();
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        self.bins.metadata_bytes() + self.runs.metadata_bytes()
    }
}

/// Blocks.
impl ThreadCache {
    #[inline(always)]
    pub(crate) fn bins(&mut self) -> &mut Bins {
        &mut self.bins
    }

    /// Raises a bin's capacity by `blocks`, as far as there is room, and says whether it rose.
    pub(crate) fn grow_bin(&mut self, class: usize, size: BlockSize, blocks: u64) -> bool {
        let blocks = blocks.min(self.room.max(0) as u64 / size.counted_bytes);
        if blocks == 0 || !self.bins.grow(class, size, blocks) {
            return false;
        }
        self.room -= (blocks * size.counted_bytes) as i64;
        true
    }

    /// Passes on every block, and lowers the capacity of every bin to zero.
    pub(crate) fn drain_bins(&mut self, free: impl FnMut(Blocks<'_>)) {
        self.room += self.bins.drain(free) as i64;
    }
}

/// Allocating runs. Each run has at most `max_bytes`, which is a whole number of pages or `u64::MAX`.
impl ThreadCache {
    /// The run that was freed last and its bytes, if `tenant` had it at this very size.
    #[inline(always)]
    pub(crate) fn take_last(
        &mut self,
        requested_bytes: u64,
        max_bytes: u64,
        tenant: Tenant,
    ) -> Option<(LiveRun, u64)> {
        let run = self.runs.take_last(requested_bytes, max_bytes, tenant)?;
        let bytes = run.bytes();
        self.room += bytes as i64;
        Some((run, bytes))
    }

    /// A run by best fit and its bytes, if that needs no memory for the cache's own records. Another tenant
    /// may have had its pages.
    #[inline(always)]
    pub(crate) fn take_fitting(
        &mut self,
        requested_bytes: u64,
        max_bytes: u64,
        tenant: Tenant,
    ) -> Option<(LiveRun, u64)> {
        let run = self.runs.take_fitting(requested_bytes, max_bytes, tenant)?;
        let bytes = self.count_taken(&run);
        Some((run, bytes))
    }

    /// Any run that will do, in a segment that `suits`. Another tenant may have had its pages.
    pub(crate) fn take_where(
        &mut self,
        requested_bytes: u64,
        max_bytes: u64,
        tenant: Tenant,
        suits: impl Fn(u32) -> bool,
    ) -> Option<LiveRun> {
        let run = self.runs.take_where(requested_bytes, max_bytes, tenant, suits)?;
        self.count_taken(&run);
        Some(run)
    }

    #[inline(always)]
    fn count_taken(&mut self, run: &LiveRun) -> u64 {
        let bytes = run.bytes();
        self.room += bytes as i64;
        self.least_free_bytes = self.least_free_bytes.min(self.free_run_bytes());
        bytes
    }

    /// Makes one of this cache's live runs one of `bytes`, a whole number of pages, without moving it.
    pub(crate) fn resize(&mut self, run: &mut LiveRun, bytes: u64) -> Result<(), NoRoom> {
        let old_bytes = run.bytes();
        self.runs.resize(run, bytes)?;
        self.room += bytes as i64 - old_bytes as i64;
        Ok(())
    }
}

/// Taking runs in. None of these looks at the room.
impl ThreadCache {
    /// Keeps one of this cache's runs.
    pub(crate) fn put(&mut self, run: LiveRun) {
        let bytes = run.bytes();
        if let Some(older) = self.put_last(run, bytes) {
            self.coalesce(older);
        }
    }

    /// The first half of [`put`](Self::put), for a run of `bytes`. The result is for `coalesce`.
    #[inline(always)]
    #[must_use]
    pub(crate) fn put_last(&mut self, run: LiveRun, bytes: u64) -> Option<LiveRun> {
        self.room -= bytes as i64;
        self.runs.put_last(run)
    }

    #[inline(always)]
    pub(crate) fn coalesce(&mut self, older: LiveRun) {
        self.runs.coalesce(older);
    }

    /// Takes back runs that other threads have freed, or whose pages they took. Returns the bytes that it gains.
    pub(crate) fn put_remote_frees(&mut self, runs: impl Iterator<Item = LiveRun>) -> u64 {
        let mut bytes = 0;
        for run in runs {
            if run.requested_bytes() == 0 {
                self.runs.forget(run);
            } else {
                bytes += run.bytes();
                self.put(run);
            }
        }
        self.remote_freed_bytes = self.remote_freed_bytes.saturating_add(bytes);
        bytes
    }

    /// Adds free pages, or hands them back if there is no memory for their record.
    pub(crate) fn add(&mut self, pages: Run) -> Result<(), Run> {
        let bytes = pages.bytes();
        self.runs.add(pages)?;
        self.room -= bytes as i64;
        Ok(())
    }
}

/// Giving free runs up. Each passes them to `each`, and `bytes` is a whole number of pages.
impl ThreadCache {
    /// Up to `bytes`, the smallest runs first, since a larger one can serve all that a smaller one can.
    pub(crate) fn evict(&mut self, mut bytes: u64, mut each: impl FnMut(Run)) {
        while bytes > 0 {
            let Some(pages) = self.runs.index().evict(bytes) else { break };
            bytes -= pages.bytes();
            self.room += pages.bytes() as i64;
            each(pages);
        }
    }

    /// Up to `bytes`, those that were freed longest ago first.
    pub(crate) fn evict_oldest(&mut self, bytes: u64, each: impl FnMut(Run)) {
        self.runs.index().evict_oldest(bytes, adding_to(&mut self.room, each));
    }

    /// The runs that have no neighbour in the cache.
    pub(crate) fn evict_spans(&mut self, each: impl FnMut(Run)) {
        self.runs.index().evict_spans(adding_to(&mut self.room, each));
    }

    /// The pages that no request has used since the last call.
    pub(crate) fn evict_unused(&mut self, each: impl FnMut(Run)) {
        self.runs.index().evict_unused(adding_to(&mut self.room, each));
    }
}

fn adding_to(room: &mut i64, mut each: impl FnMut(Run)) -> impl FnMut(Run) {
    move |pages| {
        *room += pages.bytes() as i64;
        each(pages);
    }
}

/// What the pool asks before it grows, and for reports.
impl ThreadCache {
    #[inline(always)]
    pub(crate) fn free_run_bytes(&self) -> u64 {
        (self.limit - self.bins.counted_bytes()).wrapping_sub(self.room as u64)
    }

    /// The fewest bytes of free runs that the cache has had since the last call.
    pub(crate) fn take_least_free_bytes(&mut self) -> u64 {
        std::mem::replace(&mut self.least_free_bytes, u64::MAX).min(self.free_run_bytes())
    }

    /// Sets `bytes` against what other threads have freed, and says whether any of that was left.
    pub(crate) fn spend_remote_frees(&mut self, bytes: u64) -> bool {
        let had_some = self.remote_freed_bytes > 0;
        self.remote_freed_bytes = self.remote_freed_bytes.saturating_sub(bytes);
        had_some
    }

    /// The size of the run that a request would like.
    pub(crate) fn run_bytes(&self, requested_bytes: u64) -> u64 {
        self.runs.run_bytes(requested_bytes)
    }

    /// Where the cache last grew, and the free bytes just below that.
    pub(crate) fn top(&mut self) -> Option<(Place, u64)> {
        self.runs.index().top()
    }

    /// The bytes of the free runs that are large enough for a request, in the segments that `counts` selects.
    pub(crate) fn fitting_bytes(
        &mut self,
        requested_bytes: u64,
        counts: impl Fn(u32) -> bool,
    ) -> u64 {
        let bytes = self.run_bytes(requested_bytes);
        let runs = self.runs.index().free_runs(bytes);
        runs.filter(|run| counts(run.start().segment())).map(|run| run.bytes()).sum()
    }

    pub(crate) fn live_runs(&mut self) -> impl Iterator<Item = RunView> {
        self.runs.index().live_runs().filter_map(|run| run.view())
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::pages::Address;

    const PAGE: u64 = 4096;

    /// A cache with one free run of `pages`, whose address must never be followed.
    #[allow(unsafe_code)]
    fn cache(pages: u64) -> Box<ThreadCache> {
        let mut cache = Box::new(ThreadCache::EMPTY);
        let shape =
            RunShape { page_bytes: PAGE, max_bytes: 1 << 30, colour_bytes: 64, pads: false };
        cache.set_up(Home { pool: Address::NONE, thread: Address::NONE }, shape);
        // SAFETY: no memory is behind the run.
        cache.add(unsafe { Run::from_held(Place(0), Address::NONE, pages * PAGE) }).unwrap();
        cache
    }

    fn take(cache: &mut ThreadCache, pages: u64) -> LiveRun {
        cache.take_where(pages * PAGE, u64::MAX, Tenant::ROOT, |_| true).unwrap()
    }

    fn evicted(cache: &mut ThreadCache, pages: u64) -> Vec<(u64, u64)> {
        let mut runs = Vec::new();
        cache.evict(pages * PAGE, |run| runs.push((run.place().0 / PAGE, run.bytes() / PAGE)));
        runs
    }

    #[test]
    fn the_smallest_hole_that_fits_is_used_and_the_top_last() {
        let mut cache = cache(100);
        let [large, _kept, small, _also_kept] = [50, 1, 20, 1].map(|pages| take(&mut cache, pages));
        cache.put(large);
        cache.put(small);
        let starts = [19, 25, 26].map(|pages| take(&mut cache, pages).start().0 / PAGE);
        assert_eq!(starts, [51, 0, 72]);
    }

    #[test]
    fn neighbours_coalesce_and_the_smallest_run_is_evicted_first() {
        let mut cache = cache(100);
        let [a, b, _kept, c, _rest] = [10, 10, 1, 5, 74].map(|pages| take(&mut cache, pages));
        for run in [a, c, b] {
            cache.put(run);
        }
        assert_eq!(evicted(&mut cache, 8), [(21, 5), (17, 3)]);
        assert_eq!((cache.free_run_bytes(), cache.live_runs().count()), (17 * PAGE, 2));
    }

    #[test]
    fn the_last_run_serves_only_the_same_request_within_its_bound() {
        let mut cache = cache(10);
        let run = take(&mut cache, 2);
        cache.put(run);
        assert!(cache.take_last(PAGE, u64::MAX, Tenant::ROOT).is_none());
        assert!(cache.take_last(2 * PAGE, PAGE, Tenant::ROOT).is_none());
        assert!(cache.take_last(2 * PAGE, 2 * PAGE, Tenant::ROOT).is_some());
    }

    #[test]
    fn a_run_grows_into_free_pages_or_says_which_it_lacks() {
        let mut cache = cache(10);
        let [mut first, mut second] = [2, 2].map(|pages| take(&mut cache, pages));
        assert_eq!(cache.resize(&mut first, 3 * PAGE), Err(NoRoom::Blocked));
        assert_eq!(cache.resize(&mut second, 5 * PAGE), Ok(()));
        let needs = NoRoom::Needs { place: Place(10 * PAGE), bytes: PAGE };
        assert_eq!(cache.resize(&mut second, 9 * PAGE), Err(needs));
        assert_eq!(cache.free_run_bytes(), 3 * PAGE);
    }
}
