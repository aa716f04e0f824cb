//! What a thread owes an account and has not yet reported. Plain single-threaded code.
//!
//! A free leaves its cost on the thread's *tab* as room, still charged, and the next request takes it
//! from there. So a pair writes nothing that other threads write.

use super::{ledger::Debit, record::AccountId};
use crate::base::settings::TABS;

/// No two fields that a hit writes are neighbours. The compiler would update them as one vector, and a wide
/// load of what was just stored narrowly stalls for longer than a whole hit takes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Tab {
    pub(super) hits: u64,
    pub(super) returns: u64,
    pub(crate) account: AccountId,
    pub(super) room: u64,
    /// What the thread has charged. A thread that only frees would otherwise gather room without end.
    pub(super) most_room: u64,
    /// It wraps.
    pub(super) live_bytes: u64,
}

impl Tab {
    /// With the root, it stands for no tab.
    pub(super) const fn new(account: AccountId) -> Self {
        Self { account, room: 0, most_room: 0, hits: 0, returns: 0, live_bytes: 0 }
    }

    #[inline(always)]
    pub(crate) fn lend(&mut self, debit: Debit) {
        self.room -= debit.cost_bytes;
        self.hits += 1;
        self.live_bytes = self.live_bytes.wrapping_add(debit.requested_bytes);
    }

    #[inline(always)]
    pub(crate) fn take_back(&mut self, debit: Debit) {
        self.room += debit.cost_bytes;
        self.returns += 1;
        self.live_bytes = self.live_bytes.wrapping_sub(debit.requested_bytes);
    }

    /// Lets the tab keep `bytes` more, which the thread has charged to the account itself.
    pub(crate) fn widen(&mut self, bytes: u64) {
        self.most_room += bytes;
    }

    /// Gives up `bytes` of room, if it has them, for a request that was no hit.
    pub(super) fn withdraw(&mut self, bytes: u64) -> Option<()> {
        self.room = self.room.checked_sub(bytes)?;
        self.most_room -= bytes;
        Some(())
    }

    /// Leaves the tab open, with nothing on it.
    pub(super) fn take(&mut self) -> Self {
        let rest = Self { most_room: self.most_room - self.room, ..Self::new(self.account) };
        std::mem::replace(self, rest)
    }
}

/// One thread's tabs, each in the slot that its account's number gives.
pub(crate) struct Tabs([Tab; TABS]);

impl Tabs {
    pub(crate) const EMPTY: Self = Self([Tab::new(AccountId::ROOT); TABS]);

    /// The tab with `account`, which is not the root.
    #[inline(always)]
    pub(crate) fn get(&mut self, account: AccountId) -> Option<&mut Tab> {
        Some(self.slot(account)).filter(|tab| tab.account == account)
    }

    /// The tab that can pay for a request.
    #[inline(always)]
    pub(crate) fn able_to_lend(&mut self, debit: Debit) -> Option<&mut Tab> {
        self.get(debit.account).filter(|tab| tab.room >= debit.cost_bytes)
    }

    /// The tab that can take a buffer back.
    #[inline(always)]
    pub(crate) fn able_to_take_back(&mut self, debit: Debit) -> Option<&mut Tab> {
        self.get(debit.account).filter(|tab| tab.room + debit.cost_bytes <= tab.most_room)
    }

    /// Returns the tab that was in its slot.
    pub(crate) fn insert(&mut self, tab: Tab) -> Option<Tab> {
        Some(std::mem::replace(self.slot(tab.account), tab)).filter(is_open)
    }

    /// Takes out the tabs whose account is `wanted`.
    pub(crate) fn drain(
        &mut self,
        wanted: impl Fn(AccountId) -> bool,
    ) -> impl Iterator<Item = Tab> {
        let open = self.0.iter_mut().filter(move |tab| is_open(tab) && wanted(tab.account));
        open.map(|tab| std::mem::replace(tab, Tab::new(AccountId::ROOT)))
    }

    /// The tab with `account`, for a caller that knows there is one.
    #[inline(always)]
    pub(crate) fn slot(&mut self, account: AccountId) -> &mut Tab {
        &mut self.0[account.0 as usize % TABS]
    }
}

fn is_open(tab: &Tab) -> bool {
    tab.account != AccountId::ROOT
}
