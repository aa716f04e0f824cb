//! Counting requests against children and quotas.

use super::{
    lease::Lease,
    state::{Engine, Handle, Serves},
    take::{Kind, Request},
};
use crate::{
    account::{AccountId, Counts, Debit, Terms},
    base::{
        error::AllocError,
        settings::{ALLOCATIONS_TO_A_TAB, RETRIES},
        sync::yield_now,
    },
    front_end::Heap,
    pages::Refusal,
    storage::Storage,
    threads::{Reach, Shard},
};

/// Bytes charged to an account ahead of the memory. They are refunded on drop, even in a panic.
pub(super) struct Payment<'a, S: Storage> {
    engine: &'a Engine<S>,
    account: AccountId,
    bytes: u64,
}

impl<S: Storage> Payment<'_, S> {
    /// Keeps the bytes charged, for the caller to account for.
    pub(super) fn keep(self) {
        std::mem::forget(self);
    }

    /// Makes them the cost of a new lease.
    pub(super) fn keep_for(self, lease: &mut Lease<S>, missed: bool) {
        let Self { engine, account, bytes: cost_bytes } = self;
        self.keep();
        if account == AccountId::ROOT {
            return;
        }
        let debit = Debit { account, cost_bytes, requested_bytes: lease.requested_bytes() };
        lease.set_debit(debit);
        engine.accounts.lent(debit, missed);
    }
}

impl<S: Storage> Drop for Payment<'_, S> {
    fn drop(&mut self) {
        self.engine.accounts.refund(self.account, self.bytes);
    }
}

impl<S: Storage> Handle<S> {
    pub(crate) fn child(&self, name: String, max_bytes: u64) -> Result<Self, AllocError> {
        let terms = Terms { parent: self.account, max_bytes, name: Some(name) };
        Ok(Self::of_new_account(self, self.accounts.open(terms)?))
    }

    /// Lets the thread's tab take a new buffer back, and opens one now and then. Only a handle does this,
    /// so no tab opens after its account has closed.
    pub(super) fn put_on_tab(&self, Debit { account, cost_bytes, .. }: Debit) {
        let Counts { hits, misses, .. } = &self.accounts.get(account).counts;
        let opens = (hits.get() + misses.get()).is_multiple_of(ALLOCATIONS_TO_A_TAB)
            && Lease::<S>::block_can_name(account, 1);
        self.with_heap(|_, heap| {
            if opens
                && heap.tabs.get(account).is_none()
                && let Some(tab) = self.accounts.open_tab(account)
            {
                heap.tabs.insert(tab).into_iter().for_each(|old| self.accounts.close_tab(old));
            }
            if let Some(tab) = heap.tabs.get(account) {
                tab.widen(cost_bytes);
                self.accounts.advance(tab, cost_bytes);
            }
        });
    }
}

impl<S: Storage> Engine<S> {
    /// The most that a request for `bytes` counts for: the pages that it can pin in a quota.
    pub(crate) fn cost_of(&self, bytes: u64) -> u64 {
        match bytes {
            1.. if bytes <= self.shape.max_block_bytes => {
                self.slabs.sizes.least_slab_bytes(self.slabs.sizes.class_of(bytes))
            }
            _ => self.cost(Request::new(bytes, Kind::Run)),
        }
    }

    pub(super) fn cost(&self, request: Request<'_>) -> u64 {
        match request.kind {
            Kind::Block(class) => self.block_costs[class].into(),
            _ => request.bytes.checked_next_multiple_of(self.page_bytes()).unwrap_or(u64::MAX),
        }
    }

    /// Charges `bytes` to an account, with the room in tabs if need be.
    pub(super) fn pay(&self, account: AccountId, bytes: u64) -> Result<Payment<'_, S>, Refusal> {
        let pay_from_tab = |_: &Shard, heap: &mut Heap| {
            heap.tabs.get(account).is_some_and(|tab| self.accounts.pay_from(tab, bytes))
        };
        if account != AccountId::ROOT && self.with_heap(pay_from_tab) != Some(true) {
            (self
                .accounts
                .charge(account, bytes)
                .or_else(|_| self.pay_without_tabs(account, bytes)))
            .map_err(|full| Refusal::Cap(full.0))?;
        }
        Ok(Payment { engine: self, account, bytes })
    }

    #[cold]
    fn pay_without_tabs(&self, account: AccountId, bytes: u64) -> Result<(), AccountId> {
        // A hold there reaches every tab that can have room in any of the limits.
        let top = self.accounts.limits(account).last().expect("the root is never charged here");
        let waits = self.serves == Serves::Quotas;
        for _ in 0..=RETRIES {
            let has_tabs = top.hold();
            if has_tabs {
                self.close_tabs(top.id, waits);
            }
            let result = self.accounts.charge(account, bytes);
            top.end_hold();
            if result.is_ok() || !has_tabs || waits {
                return result;
            }
            // A thread that was in the middle of an operation may still have one.
            yield_now();
        }
        self.accounts.charge(account, bytes)
    }

    /// Closes this engine's tabs with `top` and the accounts below it. Unless it `waits`, it leaves those
    /// of threads that are in the middle of an operation.
    pub(super) fn close_tabs(&self, top: AccountId, waits: bool) {
        let is_below = |id| self.accounts.ancestry(id).any(|account| account.id == top);
        let close = |_: &Shard, heap: &mut Heap| {
            heap.tabs.drain(is_below).for_each(|tab| self.accounts.close_tab(tab));
        };
        match (self.is_open(), waits) {
            (true, true) => self.shards.sweep(close),
            (true, false) => _ = self.shards.revoke(Reach::All, true, close),
            (false, _) => {}
        }
    }

    /// Ends the reference that an account's handles had. The caller has a handle to the root.
    pub(super) fn close_account(&self, id: AccountId) {
        let is_promised = self.serves == Serves::Quotas;
        // A tab that stayed would keep a quota's bytes from returning with its last buffer.
        if self.accounts.get(id).has_own_tabs() {
            self.close_tabs(id, is_promised);
        }
        self.accounts.release(id);
        if is_promised {
            self.grant_waiting_quotas();
        }
    }
}
