//! Making room at a limit that is full, by taking back what is charged there although no buffer needs it.
//!
//! That is the *loans* (threads' reservations, and cached blocks) and the *reclaimable* bytes (unused bookkeeping, or
//! a device's empty segments). Free runs stay where they are, since they are charged to nobody.

use super::{caches::Caches, metadata, whole_segments};
use crate::{
    account::{Account, Recalled},
    base::{
        settings::RETRIES,
        sync::{membarrier, wait_for, yield_now},
    },
    pages::Refusal,
    storage::Storage,
};

/// Calls `try_charge`, and again after recalling the loans under each limit that it finds full.
pub(super) fn with_recall<'a, S: Storage, T>(
    caches: &Caches<'_, S>,
    try_charge: impl Fn() -> Result<T, &'a Account>,
) -> Result<T, Refusal> {
    let mut full = match try_charge() {
        Ok(charged) => return Ok(charged),
        Err(full) => full,
    };
    // A device's callbacks may be holding buffers that they have finished with.
    caches.pages.storage().flush();
    loop {
        // A quota has promised its room, so a request there waits for the threads that are in its way. For a minimum the
        // full limit may be any above it, so `with_recall_for_request` waits instead.
        let waits = full.is_in_a_quota();
        let (_hold, mut retries) = (full.limit().hold(), 0);
        let result = wait_for(|| {
            let mark = full.moves().mark();
            // Such a thread may have been charged for a slab that will have blocks to spare.
            let was_contended = caches.in_flight.has_others();
            caches.recall(full, waits);
            let listings = caches.accounts.listings();
            let listings_mark = listings.mark();
            let result = try_charge();
            let may_fit_soon = || {
                if waits {
                    full.moves().any_since(mark)
                        || (full.has_had_children() && listings.any_since(listings_mark))
                } else {
                    retries < RETRIES && (was_contended || caches.in_flight.has_others())
                }
            };
            if result.is_ok() || !may_fit_soon() {
                return Some(result);
            }
            retries = retries.saturating_add(1);
            None
        });
        match result {
            Ok(charged) => return Ok(charged),
            Err(other) if other.id() == full.id() => return Err(Refusal::Cap(full.id())),
            Err(other) => full = other,
        }
    }
}

/// Like [`with_recall`], for a request of `account` that needs `bytes`. If a minimum has promised those, it also waits for
/// any thread that is in the middle of freeing that child's cached blocks.
pub(super) fn with_recall_for_request<'a, S: Storage, T>(
    caches: &Caches<'_, S>,
    account: &Account,
    bytes: u64,
    try_charge: impl Fn() -> Result<T, &'a Account>,
) -> Result<T, Refusal> {
    let refusal = match with_recall(caches, &try_charge) {
        Ok(charged) => return Ok(charged),
        Err(refusal) => refusal,
    };
    let Some(child) = account.minimum_with_room_for(bytes) else { return Err(refusal) };
    let _hold = child.limit().hold();
    caches.recall_loans(child, true);
    try_charge().map_err(|full| Refusal::Cap(full.id()))
}

impl<S: Storage> Caches<'_, S> {
    /// Recalls the loans under a limit that has a hold, and frees the reclaimable bytes that are not in use.
    pub(super) fn recall(&self, full: &Account, waits: bool) {
        self.recall_loans(full, waits);
        if full.limit().reclaimable_bytes() == 0 {
            return;
        }
        if full.pays_for_segments() {
            whole_segments::recall(self);
        } else {
            // Free runs have records too.
            self.flush_all();
            metadata::shrink(self);
        }
    }

    /// Like [`recall`](Self::recall), for the queue, which needs to know whether to come back.
    pub(super) fn recall_for_waiters(&self, full: &Account, may_wait: bool) -> Recalled {
        // The watch may have ended since the queue's lock was given up, and its hold with it.
        let _hold = full.limit().hold();
        if !self.recall_loans(full, may_wait) {
            // A thread that is out of reach offers its loan when it next takes a slow path.
            let is_out_of_reach = self.is_out_of_reach(full);
            return if is_out_of_reach { Recalled::AllThatCanBe } else { Recalled::NotYet };
        }
        if full.limit().reclaimable_bytes() == 0 {
            return Recalled::All;
        }
        let has_freed_all = if full.pays_for_segments() {
            whole_segments::recall(self)
        } else {
            metadata::shrink_for_waiters(self)
        };
        if !has_freed_all {
            yield_now();
            return Recalled::NotYet;
        }
        Recalled::AllThatCanBe
    }

    /// Says whether all loans have ended. If it meets some in use, it either `waits` for them or tries a few times.
    pub(super) fn recall_loans(&self, full: &Account, waits: bool) -> bool {
        let has_ended = || !self.is_open || !full.limit().has_loans();
        let mut tries = 0;
        let mut attempt = || {
            if !has_ended() {
                self.recall_once(full);
            }
            tries += 1;
            let gives_up = self.is_out_of_reach(full) || (!waits && tries > RETRIES);
            if has_ended() { Some(true) } else { gives_up.then_some(false) }
        };
        if waits {
            return wait_for(attempt);
        }
        loop {
            match attempt() {
                Some(has_ended) => return has_ended,
                None => yield_now(),
            }
        }
    }

    /// Whether a loan under `full` may be in a cache that only its own thread can flush.
    fn is_out_of_reach(&self, full: &Account) -> bool {
        full.is_root() && self.threads.has_unreachable()
    }

    fn recall_once(&self, full: &Account) {
        if full.is_root() {
            self.for_each(|_, data| self.end_loan(data));
        }
        let counts_against_it =
            |account: &Account| account.all_limits().any(|above| above.id() == full.id());
        self.stop_caching_within(full, counts_against_it);
    }

    /// Frees the cached blocks of `top`, and of the accounts below it that are `wanted`.
    pub(super) fn stop_caching_within(&self, top: &Account, wanted: impl Fn(&Account) -> bool) {
        if !top.is_root() {
            self.stop_caching(top);
        }
        if self.is_open && top.has_children() {
            let stop = |account: &Account| {
                if account.is_within(top) && wanted(account) {
                    self.stop_caching(account);
                }
            };
            self.accounts.for_each_caching(stop, |tenant| self.pages.end_tenant(tenant));
        }
    }

    pub(super) fn stop_caching(&self, account: &Account) {
        let slots = self.accounts.stop_caching(account, |block| self.free_cached(account, [block]));
        self.idle_cap.take_back(slots * self.pages.geometry().page_bytes);
    }

    /// Has the queue recall the calling thread's loan, if that may have been out of other threads' reach until now.
    pub(super) fn offer_own_loan(&self) {
        let root = self.accounts.root();
        if root.limit().is_watched() && root.limit().has_loans() && !membarrier::is_available() {
            root.notify();
        }
    }
}
