//! Telling the caller which limit refused a request, and where that limit's memory is.

use super::{core::Core, report};
use crate::{
    account::{Account, Kind},
    base::error::{AllocError, Limit, Shortage},
    pages::Refusal,
    storage::Storage,
};

/// Counts a failure of a request to `account`, and words it. The request would have counted for `cost_bytes`.
#[cold]
pub(super) fn refuse<S: Storage>(
    core: &Core<S>,
    account: &Account,
    requested_bytes: u64,
    cost_bytes: u64,
    refusal: Refusal,
) -> AllocError {
    account.count_failure();
    let full = match refusal {
        Refusal::Failed(error) => return error,
        Refusal::Budget | Refusal::NotFound => core.root(),
        Refusal::Cap(id) => {
            account.limits().find(|above| above.id() == id).expect("it is one of the limits")
        }
    };
    exhausted(core, too_small(account, cost_bytes).unwrap_or(full), requested_bytes, cost_bytes, 0)
}

/// A limit of `account` that could never hold `cost_bytes`.
pub(super) fn too_small(account: &Account, cost_bytes: u64) -> Option<&Account> {
    account.limits().find(|above| above.limit().max_bytes() < cost_bytes)
}

/// The error for a request that `full` has no room for.
pub(super) fn exhausted<S: Storage>(
    core: &Core<S>,
    full: &Account,
    requested_bytes: u64,
    cost_bytes: u64,
    waiting_quotas: u64,
) -> AllocError {
    let readings = report::read(core, full);
    // Idle pages are in nobody's way, if the storage can take them back one by one.
    let can_release_idle = full.is_root() && core.pages().geometry().commits_on_demand;
    let held_bytes =
        if can_release_idle { core.pages().taken_bytes() } else { readings.reserved_bytes };
    let shortage = Box::new(Shortage {
        limit: match full.kind() {
            Kind::Root => Limit::Budget,
            Kind::Child { name, .. } => Limit::Child(name.clone()),
            Kind::Quota => Limit::Quota,
        },
        cost_bytes,
        padding_bytes: readings.padded_bytes.saturating_sub(readings.live_bytes),
        pinned_bytes: held_bytes.saturating_sub(readings.padded_bytes),
        set_aside_bytes: readings.set_aside_bytes,
        waiting_quotas,
    });
    let (live_bytes, max_bytes) = (readings.live_bytes, full.limit().max_bytes());
    AllocError::BudgetExhausted { requested_bytes, live_bytes, max_bytes, shortage }
}
