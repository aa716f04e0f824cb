//! Keeping limits and quotas true on a device, which takes back only whole segments.
//!
//! One small tensor can pin a large segment there, so a count of pages says too little. In such a pool:
//!
//! - A child or a quota has a segment for each run and each slab. It pins exactly the pages that it is charged for.
//! - The root's own tensors share segments. It is charged for each of those whole, and for none of their pages.
//!
//! So what cannot be released never adds up to more than the budget, as on the host. The root's segments count
//! as *reclaimable*: a request that finds the budget full releases those that are empty.

use std::cell::Cell;

use super::{caches::Caches, recall::with_recall, request::Request};
use crate::{
    account::Charge,
    pages::{Grant, Refusal, Scope},
    storage::Storage,
};

/// Has `take` get `bytes` of pages for `request`, and charges the root for a segment that this adds.
pub(super) fn take_and_pay<S: Storage>(
    caches: &Caches<'_, S>,
    request: Request<'_>,
    bytes: u64,
    take: impl FnOnce(Scope<'_>) -> Result<Grant, Refusal>,
) -> Result<Grant, Refusal> {
    let root = request.account;
    if !root.pays_for_segments() {
        return take(request.scope());
    }
    let paid: Cell<Option<Charge<'_>>> = Cell::new(None);
    let pay = |segment_bytes: u64| {
        // An earlier call was for a larger segment, which could not be had.
        drop(paid.take());
        // Room to spare is not worth releasing other segments for.
        let charge = if segment_bytes > bytes {
            root.try_charge(segment_bytes).ok()
        } else {
            with_recall(caches, || root.try_charge(segment_bytes)).ok()
        };
        paid.set(Some(charge.ok_or(Refusal::Budget)?));
        Ok(())
    };
    let grant = take(Scope { pay_for_segment: Some(&pay), ..request.scope() })?;
    if let Some(charge) = paid.take() {
        let segment_bytes = charge.bytes();
        charge.keep(segment_bytes);
        root.limit().add_reclaimable(segment_bytes);
    }
    Ok(grant)
}

/// Releases the root's empty segments, for a request that finds the budget full. Says `false` if a thread's cache was in
/// use, and may hold one more.
pub(super) fn recall<S: Storage>(caches: &Caches<'_, S>) -> bool {
    let has_flushed_all = caches.flush_all();
    caches.pages.release_root_segments();
    let bytes = take_released_bytes(caches);
    drop(Charge::take_over(caches.accounts.root(), bytes));
    has_flushed_all
}

/// For the end of a slow path. It refunds the segments that have been released, and tells any waiter to look for empty ones.
pub(super) fn settle<S: Storage>(caches: &Caches<'_, S>) {
    let root = caches.accounts.root();
    if root.pays_for_segments() {
        // Even a refund of nothing either comes before a watch or sees it.
        root.refund(take_released_bytes(caches));
    }
}

fn take_released_bytes<S: Storage>(caches: &Caches<'_, S>) -> u64 {
    let bytes = caches.pages.take_released_root_bytes();
    caches.accounts.root().limit().remove_reclaimable(bytes);
    bytes
}
