//! Keeping a host pool's bookkeeping within its budget.
//!
//! Bookkeeping lies on the system's heap, and can be large: a page of 64-byte blocks takes 660 bytes more.
//! A pool may have some beside its budget, which is its *allowance*. What it has beyond that is charged to the
//! root, and lowers the number of pages that it may commit.
//!
//! No single allocation of bookkeeping is refused. Instead each slow path first settles what is owed so far,
//! and one operation adds little.

use super::{caches::Caches, core::Core, recall::with_recall};
use crate::{
    account::{Account, Charge},
    base::{
        containers::release_free_heap,
        settings::{METADATA_STEP_BYTES, metadata_allowance_bytes, promised_allowance_bytes},
    },
    pages::Refusal,
    storage::Storage,
};

/// The bookkeeping that follows the buffers and the accounts, and so can be charged and refunded.
pub(super) fn bytes<S: Storage>(caches: &Caches<'_, S>) -> u64 {
    caches.accounts.metadata_bytes()
        + caches.threads.cache_metadata_bytes()
        + caches.unowned.metadata_bytes()
}

/// The rest, which a request could not free. A setting bounds the threads' states, and the segments' records are a
/// small share of their pages.
pub(super) fn uncharged_bytes<S: Storage>(caches: &Caches<'_, S>) -> u64 {
    size_of::<Core<S>>() as u64 + caches.pages.metadata_bytes() + caches.threads.state_bytes()
}

/// The budget that the bookkeeping counts against, if there is one. A device's budget is for other memory.
pub(super) fn budget_bytes<S: Storage>(caches: &Caches<'_, S>) -> Option<u64> {
    caches.pages.limits().max_bytes.filter(|_| caches.pages.is_on_host())
}

/// Whether a cache may have more bookkeeping that it can do without. This charges nothing, so a free can ask.
pub(super) fn has_room<S: Storage>(caches: &Caches<'_, S>) -> bool {
    budget_bytes(caches).is_none_or(|budget_bytes| {
        unpaid_bytes(caches) <= metadata_allowance_bytes(budget_bytes) + METADATA_STEP_BYTES
    })
}

/// Charges the root for the bookkeeping beyond the allowance, before a request of `account` adds any more. A request
/// that a quota or a minimum has promised to serve goes on even if the root has no room.
pub(super) fn settle<S: Storage>(core: &Core<S>, account: &Account) -> Result<(), Refusal> {
    let caches = core.caches();
    if owed_bytes(&caches, false) == 0 {
        return Ok(());
    }
    if account.is_one_more_buffer_promised(caches.pages.geometry().page_bytes) {
        _ = pay(&caches, true);
    } else {
        // A recall may free bookkeeping, so each attempt works out anew what is owed. A quota is not among the
        // root's payers, so the refusal must not name the root as one of its limits.
        with_recall(&caches, || pay(&caches, false).map_err(|_| core.root()))
            .map_err(|_| Refusal::Budget)?;
    }
    core.supply().release_above_budget();
    Ok(())
}

/// Charges the root for what is owed. The error has the bytes for which it had no room. The budget may then have
/// too many idle pages.
pub(super) fn pay<S: Storage>(caches: &Caches<'_, S>, is_promised: bool) -> Result<(), u64> {
    let (root, bytes) = (caches.accounts.root(), owed_bytes(caches, is_promised));
    if bytes > 0 {
        root.try_charge(bytes).map_err(|_| bytes)?.keep(bytes);
        caches.pages.budget().add_overhead(bytes);
        root.limit().add_reclaimable(bytes);
        // A refund since the charge has not seen that these bytes could be reclaimed for a waiter.
        root.refund(0);
    }
    Ok(())
}

/// The unpaid bookkeeping beyond the allowance, in whole steps.
fn owed_bytes<S: Storage>(caches: &Caches<'_, S>, is_promised: bool) -> u64 {
    // This also notes the peak, by which a trim knows whether the heap has anything to release.
    let unpaid_bytes = unpaid_bytes(caches);
    let allowance_bytes = match budget_bytes(caches) {
        Some(budget_bytes) if is_promised => promised_allowance_bytes(budget_bytes),
        Some(budget_bytes) => metadata_allowance_bytes(budget_bytes),
        None => u64::MAX,
    };
    unpaid_bytes.saturating_sub(allowance_bytes).next_multiple_of(METADATA_STEP_BYTES)
}

/// Frees the bookkeeping that is not in use, and refunds what was charged for it.
pub(super) fn shrink<S: Storage>(caches: &Caches<'_, S>) {
    if caches.is_open && !try_shrink(caches, || caches.threads.shrink()) {
        // While this thread tried to free a record, the queue's recall could not find it. So the queue must look again.
        caches.accounts.offer_bookkeeping();
    }
}

/// Like [`shrink`], for the queue, which can ask after every free. Free runs have records too, so it empties caches,
/// but only those that may have had a free since the last time. That is usually the calling thread's alone.
///
/// Says `false` if it met a thread that was using some of the bookkeeping.
pub(super) fn shrink_for_waiters<S: Storage>(caches: &Caches<'_, S>) -> bool {
    let threads = caches.threads;
    try_shrink(caches, || {
        let has_shrunk_caches = threads.flush_shrinkable(|thread, data| {
            caches.deactivate(thread, data);
            data.cache.shrink_metadata();
        });
        if threads.has_exited() {
            threads.remove_exited();
        }
        has_shrunk_caches
    })
}

/// Frees unused bookkeeping and refunds it. Says `false` if another thread was using some, which is worth another try.
/// `shrink_threads` does the part that lies in the threads' states, and answers in the same way.
fn try_shrink<S: Storage>(caches: &Caches<'_, S>, shrink_threads: impl FnOnce() -> bool) -> bool {
    caches.metadata_peak.raise_to(bytes(caches));
    let state_bytes = caches.threads.state_bytes();
    let has_shrunk_threads = shrink_threads();
    let freed_state_bytes = state_bytes.saturating_sub(caches.threads.state_bytes());
    let has_freed_accounts = caches.accounts.shrink(|tenant| caches.pages.end_tenant(tenant));
    let has_freed_runs = caches.unowned.shrink();
    refund_freed(caches, freed_state_bytes);
    has_shrunk_threads && has_freed_accounts && has_freed_runs
}

/// Has the heap release what has been freed, if that is worth a call, and refunds it.
fn refund_freed<S: Storage>(caches: &Caches<'_, S>, freed_state_bytes: u64) {
    let left_bytes = bytes(caches);
    let freed_bytes = caches.metadata_peak.get().saturating_sub(left_bytes) + freed_state_bytes;
    if freed_bytes >= METADATA_STEP_BYTES {
        release_free_heap();
        caches.metadata_peak.set(left_bytes);
    }
    let allowance_bytes = budget_bytes(caches).map_or(u64::MAX, metadata_allowance_bytes);
    let owed_bytes =
        left_bytes.saturating_sub(allowance_bytes).next_multiple_of(METADATA_STEP_BYTES);
    let root = caches.accounts.root();
    if owed_bytes >= paid_bytes(root) {
        return;
    }
    let refund_bytes = root.limit().lower_reclaimable_to(owed_bytes);
    caches.pages.budget().remove_overhead(refund_bytes);
    drop(Charge::take_over(root, refund_bytes));
}

/// What the heap may hold for the pool, less what the root has been charged for that. Up to a step of what has been
/// freed is left out, since [`refund_freed`] refunds that much without a call to the heap.
pub(super) fn unpaid_bytes<S: Storage>(caches: &Caches<'_, S>) -> u64 {
    let (peak, bytes) = (caches.metadata_peak, bytes(caches));
    peak.raise_to(bytes);
    let held_bytes = peak.get().saturating_sub(METADATA_STEP_BYTES).max(bytes);
    held_bytes.saturating_sub(paid_bytes(caches.accounts.root()))
}

/// What `account` has been charged for bookkeeping.
pub(super) fn paid_bytes(account: &Account) -> u64 {
    if account.pays_for_segments() { 0 } else { account.limit().reclaimable_bytes() }
}
