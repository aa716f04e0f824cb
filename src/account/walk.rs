//! Walking up the tree of accounts.
//!
//! There are four iterators. From a child `c` of a quota, in a child `m` with a minimum, they give:
//!
//! | iterator | stops at | gives |
//! | --- | --- | --- |
//! | `ancestry` | the root | `c`, the quota, `m`, the root |
//! | `payers`, and `all_limits` for those with a limit | a quota | `c`, the quota; and from `m`: `m`, the root |
//! | `limits` | any prepaid account | `c`, the quota; and from `m`: only `m` |

use std::iter;

use super::record::Account;

impl Account {
    /// This account and those above it, up to the root.
    pub(crate) fn ancestry(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |account| account.parent())
    }

    /// Whether this account is `top` or is below it.
    pub(crate) fn is_within(&self, top: &Self) -> bool {
        self.ancestry().any(|account| account.id() == top.id())
    }

    /// This account and those above it, up to the nearest quota or else the root.
    pub(super) fn payers(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |account| account.parent().filter(|_| !account.is_quota()))
    }

    /// The [`payers`](Self::payers) that have a limit.
    pub(crate) fn all_limits(&self) -> impl Iterator<Item = &Self> {
        iter::successors(self.first_limit(), |account| {
            account.parent().filter(|_| !account.is_quota())?.first_limit()
        })
    }

    /// The limits that every charge counts against: those up to the nearest prepaid account.
    pub(crate) fn limits(&self) -> impl Iterator<Item = &Self> {
        iter::successors(self.first_limit(), |account| account.next_limit())
    }
}
