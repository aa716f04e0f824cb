//! Telling the caller which limit refused a request, and where the memory is.

use super::state::Engine;
use crate::{
    account::{Account, AccountId},
    base::error::{AllocError, Limit, Shortage},
    pages::Refusal,
    storage::Storage,
};

impl<S: Storage> Engine<S> {
    /// Counts a failure of a request to `account`, and words it.
    #[cold]
    pub(super) fn refuse(
        &self,
        account: AccountId,
        (requested_bytes, cost_bytes): (u64, u64),
        refusal: Refusal,
    ) -> AllocError {
        self.count_failure(account);
        // What the request held for a moment may have been in a waiter's way.
        self.accounts.wake(account);
        let full = match refusal {
            Refusal::Failed(error) => return error,
            Refusal::Budget | Refusal::NotFound => AccountId::ROOT,
            Refusal::Cap(full) => AccountId(full),
        };
        let limit = self.too_small(account, cost_bytes).unwrap_or(self.accounts.get(full));
        self.exhausted(limit, (requested_bytes, cost_bytes), 0)
    }

    pub(super) fn count_failure(&self, account: AccountId) {
        self.shared.failures.add(1);
        self.accounts.ancestry(account).for_each(|account| _ = account.counts.failures.add(1));
    }

    /// A limit of `account` that could never hold `cost_bytes`.
    pub(super) fn too_small(&self, account: AccountId, cost_bytes: u64) -> Option<&Account> {
        self.accounts.quota_limits(account).find(|limit| limit.max_bytes() < cost_bytes)
    }

    /// The caller has a reference to `limit` or to an account below it.
    #[allow(unsafe_code)]
    pub(super) fn exhausted(
        &self,
        limit: &Account,
        (requested_bytes, cost_bytes): (u64, u64),
        waiting_quotas: u64,
    ) -> AllocError {
        let is_root = limit.id == AccountId::ROOT;
        let readings = if is_root { self.readings() } else { self.account_readings(limit) };
        let held_bytes = match (is_root, self.pages.geometry().commits_on_demand) {
            (true, true) => self.pages.taken_bytes(),
            _ => readings.reserved_bytes,
        };
        let shortage = Box::new(Shortage {
            limit: match (is_root, limit.is_quota()) {
                (true, _) => Limit::Budget,
                (false, true) => Limit::Quota,
                // SAFETY: the caller has that reference.
                (false, false) => Limit::Child(unsafe { limit.name() }),
            },
            cost_bytes,
            padding_bytes: readings.lent_bytes.saturating_sub(readings.live_bytes),
            pinned_bytes: held_bytes.saturating_sub(readings.lent_bytes),
            set_aside_bytes: readings.set_aside_bytes,
            waiting_quotas,
        });
        let (live_bytes, max_bytes) = (readings.live_bytes, limit.max_bytes());
        AllocError::BudgetExhausted { requested_bytes, live_bytes, max_bytes, shortage }
    }
}
