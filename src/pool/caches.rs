//! Getting at the threads' caches, and emptying them into the slabs and the page map.

#![allow(unsafe_code)]

use super::{idle_cap::IdleCap, in_flight::InFlight};
use crate::{
    account::{Account, Accounts},
    base::sync::Gauge,
    front_end::{Block, LiveRun, ThreadCache, UnownedRuns},
    pages::{Arena, Pages, Run},
    storage::Storage,
    threads::{Notice, Reach, ThreadData, ThreadState, Threads},
};

/// The components of a pool that its caches work with. It borrows them for one operation.
pub(super) struct Caches<'a, S: Storage> {
    pub(super) pages: &'a Pages<S>,
    pub(super) accounts: &'a Accounts,
    pub(super) threads: &'a Threads,
    pub(super) unowned: &'a UnownedRuns,
    pub(super) idle_cap: &'a IdleCap,
    pub(super) in_flight: &'a InFlight,
    pub(super) metadata_peak: &'a Gauge,
    pub(super) has_soft_limits: bool,
    /// A buffer that outlives its pool's handles can still grow or be freed, and does so without caches.
    pub(super) is_open: bool,
}

/// The state of the thread whose cache a run belongs to, if any.
pub(super) fn owner_of<'a>(run: &LiveRun) -> Option<&'a ThreadState> {
    // SAFETY: a thread's state lives while any of its runs is live, and callers are done with it by then.
    unsafe { run.home().thread.0.cast::<ThreadState>().as_ref() }
}

/// The calling thread's cache.
impl<S: Storage> Caches<'_, S> {
    /// Runs `work` in a critical section, unless the thread has no cache or a flusher has it. The work must
    /// not call the storage, which may take long and may use the pool.
    #[inline]
    pub(super) fn with_own<R>(
        &self,
        work: impl FnOnce(&ThreadState, &mut ThreadData) -> R,
    ) -> Option<R> {
        if !self.is_open {
            return None;
        }
        let mut section = self.threads.enter()?;
        let thread = section.thread();
        Some(section.with(|data| {
            if !data.is_active {
                data.is_active = true;
                self.threads.activate(thread.id());
                data.cache.raise_limit(self.idle_cap.first_limit());
            }
            if !data.reservation.is_open() {
                data.reservation.open(self.accounts.root());
                if data.reservation.is_open() {
                    // This stands for all the frees during the loan, so that the quick paths need not set the mark.
                    thread.mark_shrinkable();
                }
            }
            work(thread, data)
        }))
    }

    /// Like [`with_own`](Self::with_own), for work that needs only the cache.
    #[inline]
    pub(super) fn with_own_cache<R>(&self, work: impl FnOnce(&mut ThreadCache) -> R) -> Option<R> {
        self.with_own(|_, data| work(&mut data.cache))
    }

    /// The arena in which the calling thread's runs lie.
    pub(super) fn own_arena(&self) -> Arena {
        Arena::of_thread(self.threads.own().map_or(0, ThreadState::id))
    }

    /// Takes back the runs that other threads have freed.
    pub(super) fn collect(&self, thread: &ThreadState, cache: &mut ThreadCache) {
        if !thread.remote_frees().is_empty() {
            self.collect_leaving(Notice::None, thread, cache);
        }
    }

    fn collect_leaving(&self, notice: Notice, thread: &ThreadState, cache: &mut ThreadCache) {
        let bytes = cache.put_remote_frees(thread.take_remote_frees(notice));
        // The runs came with a limit of their own, which the cache keeps as far as it needs it.
        if self.idle_cap.max_bytes().is_some() {
            cache.raise_limit(bytes);
            self.idle_cap.take_back(cache.lower_limit(bytes));
        }
    }
}

/// Freeing past the caches.
impl<S: Storage> Caches<'_, S> {
    /// Returns blocks of `account` to their slabs, and emptied slabs to the page map. Returns the bytes of
    /// those, for the caller to refund. The caller has a reference of its own to a child or a quota.
    #[must_use]
    pub(super) fn free_to_slabs(
        &self,
        account: &Account,
        blocks: impl IntoIterator<Item = Block>,
    ) -> u64 {
        let mut emptied_bytes = 0;
        account.blocks().expect("it has a block").slabs().free(blocks, |pages| {
            emptied_bytes += pages.bytes();
            if !account.is_root() {
                account.count_resize(0, pages.bytes().wrapping_neg());
                // SAFETY: the slab had this reference, and it is not the last.
                unsafe { Account::release(account.into()) };
            }
            self.pages.give_back(pages);
        });
        if emptied_bytes > 0 {
            self.accounts.mark_shrinkable(account);
        }
        emptied_bytes
    }

    /// Frees blocks that were in a thread's bins or an account's cache, while that loan lasts.
    pub(super) fn free_cached(&self, account: &Account, blocks: impl IntoIterator<Item = Block>) {
        let emptied_bytes = self.free_to_slabs(account, blocks);
        if emptied_bytes > 0 {
            account.refund_quietly(account.page_cost(emptied_bytes));
        }
    }

    /// Gives a run's pages to the page map.
    pub(super) fn free_to_map(&self, run: LiveRun) {
        if let Some(pages) = self.detach_pages(run) {
            self.pages.give_back(pages);
        }
    }

    /// Takes a run's pages, once its cache has been told. It must hear that before it can get them again.
    pub(super) fn detach_pages(&self, run: LiveRun) -> Option<Run> {
        let (pages, record) = run.into_pages();
        if record.is_unowned() {
            self.unowned.put(record);
        } else if self.is_open {
            self.send_to_owner(record);
        }
        pages
    }

    /// Puts a run on the remote-free list of its cache. The pool is open.
    pub(super) fn send_to_owner(&self, run: LiveRun) {
        let owner = owner_of(&run).expect("only a cache's runs are sent back");
        // Once the run is on the list, the state of an exited thread may be freed.
        let id = owner.id();
        match owner.remote_frees().push(run, Notice::Inactive) {
            Ok(true) => self.threads.activate(id),
            Ok(false) => {}
            Err(_) => unreachable!("the caller has a handle"),
        }
    }
}

/// Flushing.
impl<S: Storage> Caches<'_, S> {
    /// Empties the caches of other threads, and says whether there was any.
    pub(super) fn flush_others(&self, reach: Reach) -> bool {
        self.for_others(reach, |thread, data| self.deactivate(thread, data))
    }

    /// Says `false` if the cache was in use.
    pub(super) fn flush_own(&self) -> bool {
        if !self.is_open {
            return true;
        }
        let Some(mut section) = self.threads.enter() else { return self.threads.own().is_none() };
        let thread = section.thread();
        section.with(|data| self.deactivate(thread, data));
        true
    }

    /// Empties every cache that is not in use at this moment, and says whether that was all.
    pub(super) fn flush_all(&self) -> bool {
        let deactivate =
            |thread: &ThreadState, data: &mut ThreadData| self.deactivate(thread, data);
        let has_flushed_own = self.flush_own();
        (!self.is_open || self.threads.flush_every_other(deactivate)) && has_flushed_own
    }

    pub(super) fn for_others(
        &self,
        reach: Reach,
        work: impl FnMut(&ThreadState, &mut ThreadData),
    ) -> bool {
        self.is_open && self.threads.flush(reach, work)
    }

    /// Runs `work` for every active thread whose cache is not in use at this moment.
    pub(super) fn for_each(&self, mut work: impl FnMut(&ThreadState, &mut ThreadData)) {
        self.with_own(&mut work);
        self.for_others(Reach::All, work);
    }

    pub(super) fn drain_bins(&self, cache: &mut ThreadCache) {
        cache.drain_bins(|blocks| self.free_cached(self.accounts.root(), blocks));
    }

    /// Passes on all that a thread holds.
    pub(super) fn drain(&self, data: &mut ThreadData) {
        self.end_loan(data);
        data.cache.evict(u64::MAX, |pages| self.pages.give_back(pages));
        self.idle_cap.take_back(data.cache.lower_limit(u64::MAX));
    }

    /// Drains a thread, and lets later flushes pass it by.
    pub(super) fn deactivate(&self, thread: &ThreadState, data: &mut ThreadData) {
        // This comes before the notice, so that whoever finds the notice makes the thread active again.
        self.threads.deactivate(thread);
        self.collect_leaving(Notice::Inactive, thread, &mut data.cache);
        self.drain(data);
        // Only a want of memory for the cache's own records leaves a run in it.
        data.is_active = data.cache.free_run_bytes() > 0;
        if data.is_active {
            self.threads.activate(thread.id());
        }
    }

    pub(super) fn end_loan(&self, data: &mut ThreadData) {
        self.drain_bins(&mut data.cache);
        data.reservation.close(self.accounts.root());
    }
}
