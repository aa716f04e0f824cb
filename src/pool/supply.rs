//! Where a pool gets more memory, and when it gives memory back.

use super::{
    caches::Caches,
    in_flight::Flight,
    metadata,
    request::{Form, Request},
    retention::Retention,
    whole_segments,
};
use crate::{
    base::{
        settings::{REMOTE_FREE_FACTOR, RETRIES},
        sync::{wait_for, yield_now},
    },
    front_end::{SizeClasses, ThreadCache},
    pages::{Refusal, Source},
    storage::Storage,
    threads::{Reach, ThreadState},
};

pub(super) struct Supply<'a, S: Storage> {
    caches: Caches<'a, S>,
    classes: &'a SizeClasses,
    retention: &'a Retention,
}

/// What it would mean to serve a request with new memory.
struct Growth {
    /// What the pool would then need.
    needed_bytes: u64,
    /// The idle bytes for which the retention rule would have no room.
    excess_bytes: u64,
}

/// Getting memory.
impl<'a, S: Storage> Supply<'a, S> {
    pub(super) fn new(
        caches: Caches<'a, S>,
        classes: &'a SizeClasses,
        retention: &'a Retention,
    ) -> Self {
        Self { caches, classes, retention }
    }

    /// Serves a request that nothing cached could, by calling `attempt` with one source after another. Each
    /// step costs more than the one before.
    pub(super) fn serve<T>(
        &self,
        request: Request<'_>,
        attempt: impl Fn(Source) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let _flight = self.caches.in_flight.enter();
        self.note_past_need();

        // Workers that take turns pass their memory on when a job starts. That must not wait until the pool would
        // grow: a few idle pages could start the job, and in its middle the others' grace periods would hold.
        if matches!(request.form, Form::Run) && self.caches.threads.is_between_jobs() {
            self.caches.flush_others(Reach::Idle);
        }

        // 1. Idle pages in the page map.
        if let Ok(taken) = attempt(Source::Idle) {
            return Ok(taken);
        }

        // 2. The same, with what other threads can spare.
        if self.flush_before_growth(request.bytes)
            && let Ok(taken) = attempt(Source::Idle)
        {
            return Ok(taken);
        }

        // 3. The same, with the runs that the retention rule would release. They may do for a slab.
        let growth = self.plan_growth(request);
        if self.evict_for(growth.excess_bytes)
            && let Ok(taken) = attempt(Source::Idle)
        {
            return Ok(taken);
        }

        // 4. New memory. 5. At the budget, or when the storage has no more, every page that is not in use.
        self.grow(growth, || match attempt(Source::New) {
            Err(refusal) if refusal.is_shortage() => {
                self.at_a_limit(request, refusal, || attempt(Source::Any))
            }
            result => result,
        })
    }

    /// Like [`serve`](Self::serve), for a request that only new memory can serve. The caller starts the flight,
    /// because it still has uncharged pages after this returns.
    pub(super) fn serve_anew<T>(
        &self,
        _flight: &Flight<'_>,
        request: Request<'_>,
        attempt: impl Fn() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        self.note_past_need();
        let growth = self.plan_growth(request);
        self.evict_for(growth.excess_bytes);
        self.grow(growth, || match attempt() {
            Err(Refusal::Budget) => self.at_a_limit(request, Refusal::Budget, &attempt),
            result => result,
        })
    }

    /// Says how much the retention rule allows, before a run grows by `bytes` where it lies.
    pub(super) fn before_growth_in_place(&self, bytes: u64) {
        let pages = self.caches.pages;
        let free_bytes = self.caches.with_own_cache(|cache| cache.free_run_bytes()).unwrap_or(0);
        let needed_bytes = pages.taken_bytes().saturating_sub(free_bytes) + bytes;
        pages.commit_ahead_up_to(self.retention.most_bytes(needed_bytes));
    }

    /// Has `take` get new memory, in place of as much idle memory as the retention rule says.
    fn grow<T>(
        &self,
        growth: Growth,
        take: impl FnOnce() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        if growth.excess_bytes > 0 {
            self.caches.pages.release(growth.excess_bytes);
        }
        self.caches.pages.commit_ahead_up_to(self.retention.most_bytes(growth.needed_bytes));
        let taken = take()?;
        self.retention.note_need(growth.needed_bytes);
        Ok(taken)
    }

    /// Notes what the pool needed when the thread's cache was emptiest. That is known only until the thread
    /// takes more pages.
    fn note_past_need(&self) {
        let least_free_bytes =
            self.caches.with_own_cache(ThreadCache::take_least_free_bytes).unwrap_or(0);
        // What other threads keep counts as needed, or the pool would have taken it.
        self.retention.note_need(self.caches.pages.taken_bytes().saturating_sub(least_free_bytes));
    }

    /// Flushes the threads that are not busy, and says whether there was any.
    ///
    /// A thread that frees its own runs has a peak of its own, and settles there. One whose runs others free
    /// has none, so it flushes every thread, and their free memory coalesces. A fully committed storage
    /// would gain nothing by that, since it takes back only whole segments.
    ///
    /// So does a thread that would pass a soft budget, since the others' pages would then be released anyway.
    fn flush_before_growth(&self, bytes: u64) -> bool {
        let has_remote_frees =
            |cache: &mut ThreadCache| cache.spend_remote_frees(bytes / REMOTE_FREE_FACTOR);
        let budget = self.caches.pages.budget();
        if self.caches.pages.geometry().commits_on_demand
            && (self.caches.with_own_cache(has_remote_frees) == Some(true)
                || budget.reserved().saturating_add(bytes) > budget.soft_max_bytes())
        {
            self.caches.flush_all();
            return true;
        }
        self.caches.flush_others(Reach::Idle)
    }

    fn plan_growth(&self, request: Request<'_>) -> Growth {
        let pages = self.caches.pages;
        let is_barred =
            |segment| !pages.suits(segment, request.scope()) && !pages.is_abandoned(segment);
        let may_be_barred =
            !request.avoid.is_empty() || (pages.has_tenants() && !pages.is_on_host());
        let cache = self.caches.with_own_cache(|cache| {
            let barred_bytes =
                if may_be_barred { cache.fitting_bytes(request.bytes, is_barred) } else { 0 };
            (cache.free_run_bytes(), barred_bytes, cache.top())
        });
        let (free_bytes, barred_bytes, top) = cache.unwrap_or_default();

        let mut growth_bytes = request.bytes;
        if let (Form::Run, Some((end, top_bytes))) = (request.form, top) {
            let rest_bytes = request.bytes.saturating_sub(top_bytes);
            if pages.is_free(end, pages.geometry().whole_pages(rest_bytes)) {
                growth_bytes = rest_bytes;
            }
        }
        let needed_bytes = pages.taken_bytes().saturating_sub(free_bytes) + request.bytes;
        Growth {
            excess_bytes: self
                .retention
                .excess_bytes(pages.budget().reserved() + growth_bytes, needed_bytes),
            // From now on, runs that would have done but for their segments count as needed. Otherwise a model
            // whose outputs stay apart from their inputs would replace segments on every pass.
            needed_bytes: needed_bytes + barred_bytes,
        }
    }

    /// Moves free runs from the thread's cache to the page map, so that `bytes` can be released from there.
    /// Says whether it had to.
    ///
    /// The other free runs stay in the cache. Moving them too would let them coalesce with released pages, which
    /// helps when sizes keep rising. But the `minilm` trace then takes nearly three times as long to replay.
    fn evict_for(&self, bytes: u64) -> bool {
        let pages = self.caches.pages;
        if !pages.geometry().commits_on_demand {
            // Such a storage takes back only whole segments.
            if bytes > 0 {
                self.caches.with_own_cache(|cache| cache.evict_spans(|run| pages.give_back(run)));
            }
            return false;
        }
        let missing_bytes = pages.geometry().whole_pages(bytes.saturating_sub(pages.idle_bytes()));
        if missing_bytes > 0 {
            self.caches
                .with_own_cache(|cache| cache.evict(missing_bytes, |run| pages.give_back(run)));
        }
        missing_bytes > 0
    }

    /// Recovers memory for `attempt`, which has met `refusal`.
    fn at_a_limit<T>(
        &self,
        request: Request<'_>,
        refusal: Refusal,
        attempt: impl Fn() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let (pages, in_flight) = (self.caches.pages, self.caches.in_flight);
        pages.storage().flush();
        if is_storage_short(&refusal)
            && !pages.could_serve_after_a_trim(request.bytes, self.padded_bytes())
        {
            return Err(refusal);
        }
        let attempt_with_everything = || {
            let mut result = attempt();
            if result.as_ref().is_err_and(is_storage_short) && self.trim() > 0 {
                result = attempt();
            }
            if result.as_ref().is_err_and(is_storage_short) && pages.unmap_free(0) {
                result = attempt();
            }
            result
        };

        if !pages.geometry().commits_on_demand {
            // A cached block is charged, so on any other storage it cannot be in a charged request's way.
            self.caches.stop_caching_within(self.caches.accounts.root(), |_| true);
        }
        let can_keep_promise =
            pages.geometry().commits_on_demand || request.account.has_own_segments();
        if request.account.are_pages_promised() && can_keep_promise && in_flight.may_wait() {
            // The memory was promised. Others can only be holding it for a moment, unless the storage keeps it or
            // has lost it.
            let failed_decommits = pages.failed_decommits();
            let will_come_back =
                || pages.failed_decommits() == failed_decommits && !pages.has_lost_any();
            let result = wait_for(|| {
                self.caches.flush_all();
                match attempt_with_everything() {
                    Err(Refusal::Budget) if will_come_back() => None,
                    result => Some(result),
                }
            });
            // If the storage has kept or lost pages, the request still gets the few retries that any other does.
            if !matches!(result, Err(Refusal::Budget)) {
                return result;
            }
        }
        let is_contended = || in_flight.has_others() || self.caches.threads.has_others();
        let mut retries = 0;
        loop {
            self.caches.flush_all();
            let was_contended = is_contended();
            match attempt_with_everything() {
                Err(Refusal::Budget) if retries < RETRIES && (was_contended || is_contended()) => {
                    yield_now()
                }
                result => return result,
            }
            retries += 1;
        }
    }

    /// The bytes of the pool's live buffers, with their padding.
    pub(super) fn padded_bytes(&self) -> u64 {
        self.caches.threads.totals(self.classes.all()).padded_bytes.max(0) as u64
    }
}

fn is_storage_short(refusal: &Refusal) -> bool {
    matches!(refusal, Refusal::Failed(_)) && refusal.is_shortage()
}

/// Giving memory back, when the user or a timer asks for it. Each returns the bytes that went.
impl<S: Storage> Supply<'_, S> {
    /// Gives every idle page back to the storage.
    pub(super) fn trim(&self) -> u64 {
        self.releasing(|| {
            self.flush_everything();
            self.retention.forget_above(0);
            self.caches.pages.trim()
        })
    }

    /// Releases idle memory until `idle_bytes` are left, the longest unused first.
    pub(super) fn trim_to(&self, idle_bytes: u64) -> u64 {
        if idle_bytes == 0 {
            return self.trim();
        }
        let (caches, pages) = (&self.caches, self.caches.pages);
        let evict = |thread: &ThreadState, cache: &mut ThreadCache, bytes: u64| {
            caches.collect(thread, cache);
            cache.evict_oldest(pages.geometry().whole_pages(bytes), |run| pages.give_back(run));
        };
        // Each step is told how many bytes too many are idle, and moves some to the page map.
        let steps: [&dyn Fn(u64); 4] = [
            // 1. Pages that are there already.
            &|_| (),
            // 2. The runs of threads that have paused or exited.
            &|bytes| {
                caches.for_others(Reach::Paused, |thread, data| {
                    evict(thread, &mut data.cache, bytes.saturating_sub(pages.idle_bytes()));
                });
            },
            // 3. The same share of each thread's runs, so that none loses what it uses while another keeps more.
            &|bytes| {
                let share = bytes as f64 / (bytes + idle_bytes) as f64;
                caches.for_each(|thread, data| {
                    caches.collect(thread, &mut data.cache);
                    let own_bytes = (data.cache.free_run_bytes() as f64 * share) as u64;
                    evict(thread, &mut data.cache, own_bytes);
                });
            },
            // 4. Blocks too.
            &|_| self.flush_everything(),
        ];
        self.releasing(|| {
            let mut released_bytes = 0;
            for step in steps {
                let idle_now = pages.budget().reserved().saturating_sub(self.padded_bytes());
                let excess_bytes =
                    pages.geometry().whole_pages(idle_now.saturating_sub(idle_bytes));
                if excess_bytes > 0 {
                    step(excess_bytes);
                    released_bytes += pages.release_oldest(excess_bytes);
                }
            }
            released_bytes
        })
    }

    /// Releases the memory that no request has used since the last call.
    pub(super) fn decay(&self) -> u64 {
        let (caches, pages) = (&self.caches, self.caches.pages);
        self.releasing(|| {
            // The slabs of cached blocks then age in the page map, unless somebody takes them again.
            caches.stop_caching_within(caches.accounts.root(), |_| true);
            caches.for_each(|thread, data| {
                caches.collect(thread, &mut data.cache);
                caches.drain_bins(&mut data.cache);
                data.cache.evict_unused(|run| pages.give_back_unused(run));
                if data.cache.is_empty() {
                    caches.deactivate(thread, data);
                }
            });
            pages.release_unused()
        })
    }

    /// Releases the idle memory for which the budget has no room, since bookkeeping has taken some.
    pub(super) fn release_above_budget(&self) {
        self.release_above(self.caches.pages.budget().max_page_bytes());
    }

    /// Releases idle memory, from any thread's cache if need be, until `max_bytes` are reserved.
    pub(super) fn release_above(&self, max_bytes: u64) {
        let (pages, _flight) = (self.caches.pages, self.caches.in_flight.enter());
        let excess_bytes =
            pages.geometry().whole_pages(pages.budget().reserved().saturating_sub(max_bytes));
        if excess_bytes > pages.idle_bytes() {
            self.caches.flush_all();
        }
        if excess_bytes > 0 {
            pages.release(excess_bytes);
        }
    }

    /// Moves all that is cached to the page map.
    pub(super) fn flush_everything(&self) {
        self.caches.stop_caching_within(self.caches.accounts.root(), |_| true);
        self.caches.flush_all();
    }

    /// Runs `release`, which returns the bytes that went.
    fn releasing(&self, release: impl FnOnce() -> u64) -> u64 {
        let pages = self.caches.pages;
        let _flight = self.caches.in_flight.enter();
        // A device's callbacks may free buffers first, and it destroys released segments only afterwards.
        pages.storage().flush();
        let released_bytes = release();
        metadata::shrink(&self.caches);
        if released_bytes > 0 {
            self.retention.forget_above(pages.budget().reserved());
        }
        whole_segments::settle(&self.caches);
        pages.storage().flush();
        released_bytes
    }
}
