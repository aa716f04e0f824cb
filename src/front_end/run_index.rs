//! The index of free runs, and the placement rule: best fit, with the run at the top used last.
//!
//! The *top* is where the cache last grew. The free run there can grow in place, so it is the one
//! worth keeping whole. No two free runs are neighbours.

#![allow(unsafe_code)]

use super::{
    by_size::BySize,
    record_store::RecordStore,
    run_record::{Home, RunRef, state},
    sentinels::Sentinels,
};
use crate::{
    base::{containers::least_age, error::AllocError},
    pages::{Place, Run},
};

#[repr(C)]
pub(super) struct RunIndex {
    /// The sentinel at the top.
    top: Option<RunRef>,
    records: RecordStore,
    sentinels: Sentinels,
    page_bytes: u64,
    /// A count of the runs coalesced, which wraps.
    frees: u32,
    by_size: BySize,
}

#[inline(always)]
fn link(left: RunRef, right: RunRef) {
    left.right.set(right);
    right.left.set(left);
}

impl RunIndex {
    pub(super) const EMPTY: Self = Self {
        top: None,
        records: RecordStore::EMPTY,
        sentinels: Sentinels::EMPTY,
        page_bytes: 0,
        frees: 0,
        by_size: BySize::EMPTY,
    };

    pub(super) fn set_up(&mut self, home: Home, page_bytes: u64) {
        self.records.set_home(home);
        self.page_bytes = page_bytes;
        self.by_size.set_page_bytes(page_bytes);
    }

    /// The free run that `bytes` should be cut from.
    #[inline(always)]
    pub(super) fn find(&self, bytes: u64) -> Option<RunRef> {
        self.by_size.best_fit(bytes).or_else(|| self.top_run().filter(|run| run.bytes() >= bytes))
    }

    /// Like [`find`](Self::find), in a segment that `suits`, and overlooking no run.
    pub(super) fn find_where(&self, bytes: u64, suits: impl Fn(u32) -> bool) -> Option<RunRef> {
        let mut runs = self.by_size.best_fit(bytes).into_iter().chain(self.free_runs(bytes));
        runs.find(|run| suits(run.start().segment()))
    }

    /// The free runs that have at least `bytes`: roughly the smallest first, and the top one last.
    pub(super) fn free_runs(&self, bytes: u64) -> impl Iterator<Item = RunRef> {
        self.by_size.at_least(bytes).chain(self.top_run()).filter(move |run| run.bytes() >= bytes)
    }

    /// Allocates the first `bytes` of a free run. It fails only for want of a spare record.
    #[inline(always)]
    pub(super) fn cut(&mut self, free: RunRef, bytes: u64) -> Option<RunRef> {
        let (start, end) = (free.start(), free.start().plus(bytes));
        let run = if end == free.end() {
            self.unlist(free);
            free
        } else {
            let run = self.records.take()?;
            run.origin.set(free.origin.get());
            run.start.set(start);
            run.end.set(end);
            link(free.left.get(), run);
            link(run, free);
            free.unused_from.set(free.unused_from.get().max(end));
            self.move_start(free, end);
            run
        };
        run.state.set(state::LIVE);
        Some(run)
    }

    /// Frees a live run, and merges it with its free neighbours.
    #[inline(always)]
    pub(super) fn coalesce(&mut self, run: RunRef) {
        let (mut left, right, mut start) = (run.left.get(), run.right.get(), run.start());
        self.frees = self.frees.wrapping_add(1);
        if left.is_free() {
            self.unlist(left);
            self.records.put(left);
            (start, left) = (left.start(), left.left.get());
        }
        if right.is_free() {
            self.records.put(run);
            link(left, right);
            right.freed_at.set(self.frees);
            self.move_start(right, start);
        } else {
            link(left, run);
            run.start.set(start);
            run.unused_from.set(run.end());
            run.freed_at.set(self.frees);
            self.list(run);
        }
    }

    /// Moves the end of a live run, into or out of the free run after it. It needs a spare record.
    pub(super) fn resize(&mut self, run: RunRef, bytes: u64) {
        if let Some(more @ 1..) = bytes.checked_sub(run.bytes()) {
            let gained = self.cut(run.right.get(), more).expect(RESERVED);
            link(run, gained.right.get());
            self.records.put(gained);
            run.end.set(gained.end());
        } else if bytes < run.bytes() {
            let tail = self.split(run, bytes);
            self.coalesce(tail);
        }
    }

    /// The free run after a live one, or else that run itself.
    pub(super) fn last_free_after(&self, run: RunRef) -> RunRef {
        let right = run.right.get();
        if right.is_free() { right } else { run }
    }

    /// Where the top is, and the free bytes just below it.
    pub(super) fn top(&self) -> Option<(Place, u64)> {
        Some((self.top?.start(), self.top_run().map_or(0, |run| run.bytes())))
    }

    /// Makes sure that the next call of another method has the memory it needs.
    pub(super) fn reserve(&mut self) -> Result<(), AllocError> {
        self.sentinels.reserve()?;
        self.records.reserve()
    }

    /// Adds free pages. Their end becomes the top, unless one of the cache's spans starts there.
    pub(super) fn add(&mut self, pages: Run) {
        let (start, end) = (pages.place(), pages.end());
        let run = self.records.take().expect(RESERVED);
        run.set_pages(pages);
        run.state.set(state::LIVE);
        let before = self.sentinels.find(start, state::END);
        let after = self.sentinels.find(end, state::START);
        let right = match after {
            Some(sentinel) => self.remove_sentinel(sentinel).right.get(),
            None => self.new_sentinel(end, state::END),
        };
        if after.is_none() || before == self.top {
            self.move_top(after.is_none().then_some(right));
        }
        let left = match before {
            Some(sentinel) => self.remove_sentinel(sentinel).left.get(),
            None => self.new_sentinel(start, state::START),
        };
        link(left, run);
        link(run, right);
        self.coalesce(run);
    }

    /// Takes out the smallest free run, or only its last `max_bytes`. The smallest is the least useful, since
    /// a larger run can serve the same requests.
    pub(super) fn evict(&mut self, max_bytes: u64) -> Option<Run> {
        let run = if self.reserve().is_ok() {
            self.free_runs(self.page_bytes).next()?
        } else {
            // The records that were held back are enough to evict only one run. The largest frees the most.
            let largest = self.free_runs(self.page_bytes).max_by_key(|run| run.bytes())?;
            self.records.spend_held_back();
            largest
        };
        self.take_tail(run, max_bytes)
    }

    /// Takes out the free runs that are spans by themselves, and so may be whole segments.
    pub(super) fn evict_spans(&mut self, mut each: impl FnMut(Run)) {
        self.for_each_free(|index, run| {
            if run.left.get().state.get() == state::START
                && run.right.get().state.get() == state::END
                && let Some(pages) = index.take_tail(run, u64::MAX)
            {
                each(pages);
            }
        });
    }

    /// Takes out the free pages that no request has used since the last call.
    ///
    /// Requests are cut from the front of a free run, so those pages are at its end.
    pub(super) fn evict_unused(&mut self, mut each: impl FnMut(Run)) {
        self.for_each_free(|index, run| {
            let unused_from = run.unused_from.replace(run.start());
            let unused_bytes = run.end().0.saturating_sub(unused_from.0);
            if unused_bytes > 0
                && let Some(pages) = index.take_tail(run, unused_bytes)
            {
                each(pages);
            }
        });
    }

    /// Takes out up to `bytes` of free runs, starting with those freed longest ago. `bytes` is whole pages.
    pub(super) fn evict_oldest(&mut self, mut bytes: u64, mut each: impl FnMut(Run)) {
        let now = self.frees;
        let age = |run: RunRef| now.wrapping_sub(run.freed_at.get());
        let bytes_of_age = |least| {
            let old_enough = self.free_runs(self.page_bytes).filter(|&run| age(run) >= least);
            old_enough.map(|run| run.bytes()).sum()
        };
        // All that is older than this goes, and then as much of exactly this age as is needed.
        let last_age = least_age(bytes, bytes_of_age);
        for least in [last_age.saturating_add(1), last_age] {
            self.for_each_free(|index, run| {
                if bytes > 0
                    && age(run) >= least
                    && let Some(pages) = index.take_tail(run, bytes)
                {
                    bytes -= pages.bytes();
                    each(pages);
                }
            });
        }
    }

    /// Calls `evict` on each free run, of which it may take a part or all.
    fn for_each_free(&mut self, mut evict: impl FnMut(&mut Self, RunRef)) {
        let (top, mut next) = (self.top_run(), self.by_size.at_least(self.page_bytes).next());
        while let Some(run) = next {
            // What `evict` leaves of this run moves to the head of this list or an earlier one, so it is
            // not visited twice.
            next = self.by_size.after(run);
            evict(self, run);
        }
        if let Some(run) = top {
            evict(self, run);
        }
    }

    /// Takes out a free run, or its last `max_bytes`.
    fn take_tail(&mut self, mut run: RunRef, max_bytes: u64) -> Option<Run> {
        self.reserve().ok()?;
        self.unlist(run);
        run.state.set(state::LIVE);
        if run.bytes() > max_bytes {
            let kept = run;
            run = self.split(kept, kept.bytes() - max_bytes);
            self.list(kept);
        }
        // SAFETY: the index held these pages, and forgets them.
        let pages = unsafe { run.pages_from(run.start()) };
        self.remove(run);
        Some(pages)
    }

    /// Forgets a run that is not free, which ends its span or cuts it in two.
    pub(super) fn remove(&mut self, run: RunRef) {
        let (left, right) = (run.left.get(), run.right.get());
        let mut new_end = None;
        if left.state.get() != state::START {
            let sentinel = self.new_sentinel(run.start(), state::END);
            link(left, sentinel);
            new_end = Some(sentinel);
        }
        if Some(right) == self.top {
            self.move_top(new_end);
        }
        if right.state.get() == state::END {
            self.remove_sentinel(right);
        } else {
            link(self.new_sentinel(run.end(), state::START), right);
        }
        if new_end.is_none() {
            self.remove_sentinel(left);
        }
        self.records.put(run);
    }

    /// Roughly the most runs that the index has had at once.
    pub(super) fn peak_len(&self) -> usize {
        self.records.len()
    }

    pub(super) fn live_runs(&self) -> impl Iterator<Item = RunRef> {
        let next = |run: &RunRef| (run.state.get() != state::END).then(|| run.right.get());
        let starts = self.sentinels.iter().filter(|sentinel| sentinel.state.get() == state::START);
        let records = starts.flat_map(move |sentinel| std::iter::successors(Some(sentinel), next));
        records.filter(|run| run.state.get() == state::LIVE)
    }

    /// Whether it has no run at all, live or free.
    pub(super) fn is_unused(&self) -> bool {
        self.sentinels.is_empty()
    }

    pub(super) fn shrink_metadata(&mut self) {
        self.records.shrink();
        self.sentinels.shrink();
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        self.records.metadata_bytes() + self.sentinels.metadata_bytes()
    }

    #[inline(always)]
    fn top_run(&self) -> Option<RunRef> {
        Some(self.top?.left.get()).filter(|run| run.is_free())
    }

    /// Makes another sentinel the top. The run before it, if it has one yet, is on a list or is live.
    fn move_top(&mut self, top: Option<RunRef>) {
        let old = self
            .top
            .map(|sentinel| sentinel.left.get())
            .filter(|run| run.state.get() == state::TOP);
        self.top = top;
        if let Some(old) = old {
            self.by_size.insert(old, self.by_size.list_for(old.bytes()));
        }
        if let Some(new) = self.top_run() {
            self.unlist(new);
            self.list(new);
        }
    }

    #[inline(always)]
    fn list(&mut self, run: RunRef) {
        if Some(run.right.get()) == self.top {
            run.state.set(state::TOP);
        } else {
            self.by_size.insert(run, self.by_size.list_for(run.bytes()));
        }
    }

    #[inline(always)]
    fn unlist(&mut self, run: RunRef) {
        if run.state.get() != state::TOP {
            self.by_size.remove(run);
        }
    }

    /// Changes the size of a free run, which may move it to another list.
    #[inline(always)]
    fn move_start(&mut self, free: RunRef, start: Place) {
        free.start.set(start);
        if free.state.get() != state::TOP {
            let list = self.by_size.list_for(free.end().0 - start.0);
            if list != usize::from(free.state.get()) {
                self.by_size.remove(free);
                self.by_size.insert(free, list);
            }
        }
    }

    /// Shortens `run`, which is on no list, to `bytes`. Returns the rest as a live run.
    fn split(&mut self, run: RunRef, bytes: u64) -> RunRef {
        // Two runs that shared a page could each give it to the page map, or neither.
        assert!(bytes & (self.page_bytes - 1) == 0, "a run is whole pages");
        let tail = self.records.take().expect(RESERVED);
        tail.state.set(state::LIVE);
        tail.origin.set(run.origin.get());
        tail.start.set(run.start().plus(bytes));
        tail.end.set(run.end.replace(tail.start()));
        link(tail, run.right.get());
        link(run, tail);
        tail
    }

    /// A sentinel that is its own neighbour until it is linked.
    fn new_sentinel(&mut self, place: Place, state: u16) -> RunRef {
        let sentinel = self.records.take().expect(RESERVED);
        sentinel.start.set(place);
        sentinel.state.set(state);
        link(sentinel, sentinel);
        self.sentinels.insert(sentinel);
        sentinel
    }

    /// Removes a sentinel and recycles its record. Its links stay readable until the next record is taken.
    fn remove_sentinel(&mut self, sentinel: RunRef) -> RunRef {
        self.sentinels.remove(sentinel);
        self.records.put(sentinel);
        sentinel
    }
}

const RESERVED: &str = "the caller reserved records";
