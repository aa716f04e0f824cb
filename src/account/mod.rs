//! The accounts of children and quotas: a tree of caps, with the pool's budget at its root.
//!
//! A buffer counts against its account and each ancestor, up to the nearest quota or else to the last
//! child. A quota counts in full against the same *limits* of its parent, and then the root. What a
//! buffer outside any quota takes from the root is not its size but pages, which the engine charges.
//!
//! `used = what live buffers and quotas count for + the room in tabs`, and it never exceeds the cap.

mod ledger;
mod record;
mod tab;
mod watch;

pub(crate) use self::{
    ledger::{Accounts, Debit},
    record::{Account, AccountId, Counts, Terms},
    tab::Tabs,
    watch::wake,
};
