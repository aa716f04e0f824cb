//! How a quota's promise is kept: requests outside quotas get only what the quotas leave.
//!
//! The root account is charged for every quota in full, and for every page that the plain engine takes,
//! whether that is lent or lies in a heap. The other engine takes pages freely. Its live buffers pin no
//! more than they count for, so a request that fits its quota fits the budget once all heaps are empty.

use super::state::{Engine, Serves};
use crate::{
    account::{Account, AccountId},
    pages::{Arena, Grant, Place, Refusal, Run, Scope, Source, Tenant},
    storage::Storage,
};

/// Bytes that are refunded on drop, even in a panic.
struct Charged<'a>(&'a Account, u64);

impl Drop for Charged<'_> {
    fn drop(&mut self) {
        self.0.refund(self.1);
    }
}

/// Wakes the waiters for an account if the storage panics, since what unwinding frees is reported nowhere else.
pub(super) struct WakeOnPanic<'a, S: Storage>(pub(super) &'a Engine<S>, pub(super) AccountId);

impl<S: Storage> Drop for WakeOnPanic<'_, S> {
    fn drop(&mut self) {
        if let (Self(engine, account), true) = (self, std::thread::panicking()) {
            engine.accounts.wake(*account);
            engine.report_freed(engine.pages.budget().reserved());
        }
    }
}

impl<S: Storage> Engine<S> {
    /// The account that this engine's pages are charged to, if any.
    pub(super) fn share(&self) -> Option<&Account> {
        let root = &self.accounts.root;
        (self.serves != Serves::Quotas && self.accounts.has_cap(root)).then_some(root)
    }

    /// Has `take` get `bytes` of pages, if the share has room for them.
    pub(super) fn within_share<T>(
        &self,
        bytes: u64,
        take: impl FnOnce() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let Some(share) = self.share() else { return take() };
        let charged = share.charge(bytes).then(|| Charged(share, bytes)).ok_or(Refusal::Budget)?;
        take().inspect(|_| std::mem::forget(charged))
    }

    pub(super) fn take_pages(
        &self,
        bytes: u64,
        place: (Arena, &[u32]),
        source: Source,
    ) -> Result<Grant, Refusal> {
        self.within_share(bytes, || {
            self.pages.take(bytes, place.0, Scope { tenant: Tenant::ROOT, avoid: place.1 }, source)
        })
    }

    pub(super) fn take_pages_at(
        &self,
        place: Place,
        bytes: u64,
        source: Source,
    ) -> Result<Grant, Refusal> {
        self.within_share(bytes, || {
            self.pages.take_at(place, bytes, Scope::of(Tenant::ROOT), source)
        })
    }

    pub(super) fn take_segment(&self, bytes: u64, source: Source) -> Result<Grant, Refusal> {
        let is_exact =
            self.pages.geometry().commits_on_demand && self.pages.limits().max_bytes.is_some();
        let most_bytes = if is_exact { bytes } else { bytes + bytes / 4 };
        let grant = self.within_share(bytes, || {
            self.pages.take_segment(bytes, most_bytes, Tenant::ROOT, source)
        })?;
        // Only an eager storage's can be larger, and there nothing is promised.
        self.share().inspect(|share| share.overdraw(grant.memory.bytes() - bytes));
        Ok(grant)
    }

    pub(super) fn give_back(&self, run: Run) {
        self.share().inspect(|share| share.refund(run.bytes()));
        self.pages.give_back(run);
    }

    pub(super) fn give_back_unused(&self, run: Run) {
        self.share().inspect(|share| share.refund(run.bytes()));
        self.pages.give_back_unused(run);
    }

    /// Ends a slow path that may have freed up to `bytes` of the share, to the map or to a heap.
    pub(super) fn report_freed(&self, bytes: u64) {
        if let Some(share) = self.share() {
            self.accounts.wake(AccountId::ROOT);
            // That has fenced, so either this sees the observer, or its sweep sees the free.
            if self.shards.follow_observer() && bytes > 0 {
                share.watch.add_cached(bytes);
                self.accounts.wake(AccountId::ROOT);
            }
        }
    }
}
