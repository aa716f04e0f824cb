//! Telling the caller which limit refused a request, and where that limit's memory is.

use super::{core::Core, metadata, report};
use crate::{
    account::{Account, Kind},
    base::error::{AllocError, Limit, Shortage},
    pages::Refusal,
    storage::{Storage, os},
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
        Refusal::Failed(error) => {
            return beyond_the_system(core, requested_bytes, &error).unwrap_or(error);
        }
        Refusal::Budget | Refusal::NotFound => core.root(),
        Refusal::Cap(id) => {
            account.ancestry().find(|above| above.id() == id).expect("it is one of the limits")
        }
    };
    exhausted(core, too_small(account, cost_bytes).unwrap_or(full), requested_bytes, cost_bytes, 0)
}

/// The true cause, if the system has refused more than it could ever give.
fn beyond_the_system<S: Storage>(
    core: &Core<S>,
    requested_bytes: u64,
    error: &AllocError,
) -> Option<AllocError> {
    let pages = core.pages();
    if !error.can_retry() || !pages.is_on_host() || !pages.geometry().commits_on_demand {
        return None;
    }
    let limits = [
        ("the process's limit on address space", pages.address_limit()),
        ("the machine's memory and swap", os::machine_bytes()),
    ];
    for (limit, limit_bytes) in limits {
        if let Some(limit_bytes) = limit_bytes.filter(|&bytes| bytes < requested_bytes) {
            return Some(AllocError::TooLarge { requested_bytes, limit, limit_bytes });
        }
    }
    None
}

/// A limit of `account` that could never hold `cost_bytes`.
pub(super) fn too_small(account: &Account, cost_bytes: u64) -> Option<&Account> {
    account.all_limits().find(|above| above.limit().max_bytes() < cost_bytes)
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
    let free_bytes = held_bytes.saturating_sub(readings.padded_bytes);
    let unreachable_bytes =
        if full.is_root() && core.threads().has_unreachable() { free_bytes } else { 0 };
    let shortage = Box::new(Shortage {
        limit: match full.kind() {
            Kind::Root => Limit::Budget,
            Kind::Child { name, .. } => Limit::Child(name.clone()),
            Kind::Quota { .. } => Limit::Quota,
        },
        cost_bytes,
        padding_bytes: readings.padded_bytes.saturating_sub(readings.live_bytes),
        pinned_bytes: free_bytes - unreachable_bytes,
        unreachable_bytes,
        metadata_bytes: metadata::paid_bytes(full),
        set_aside_bytes: readings.set_aside_bytes,
        held_back_bytes: readings.held_back_bytes,
        minimum_bytes: full.counts().minimum_bytes.get(),
        growth_bytes: if full.is_open() { full.need_bytes() } else { 0 },
        waiting_quotas,
    });
    let (live_bytes, max_bytes) = (readings.live_bytes, full.limit().max_bytes());
    AllocError::BudgetExhausted { requested_bytes, live_bytes, max_bytes, shortage }
}
