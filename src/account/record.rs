//! The record of one account. It outlives the account, and is used again for a later one.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::watch::Watch;
use crate::base::sync::{AtomicU64, Gauge, UnsafeCell};

/// An account's number in its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AccountId(pub(crate) u32);

impl AccountId {
    /// The pool itself.
    pub(crate) const ROOT: Self = Self(0);
}

/// What an account is opened with.
pub(crate) struct Terms {
    pub(crate) parent: AccountId,
    pub(crate) max_bytes: u64,
    /// A quota has none.
    pub(crate) name: Option<String>,
}

/// Totals over an account and all below it. They lag by what is on tabs.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) hits: Gauge,
    pub(crate) misses: Gauge,
    pub(crate) returns: Gauge,
    pub(crate) failures: Gauge,
    /// Apart from the counts above, which a reader could catch between two large steps.
    pub(crate) live_buffers: Gauge,
    pub(crate) live_bytes: Gauge,
    /// What the live buffers count for, and the room in tabs.
    pub(crate) cost_bytes: Gauge,
    pub(crate) peak_cost_bytes: Gauge,
    /// For the quotas that count against this account.
    pub(crate) set_aside_bytes: Gauge,
    pub(crate) waiting_quotas: Gauge,
    pub(super) tabs: Gauge,
}

/// One hold, above any number of tabs.
const HOLD: u64 = 1 << 32;
/// What a tab adds to the references: more than the buffers that it may have lent and not reported.
pub(super) const TAB_REFERENCES: u64 = 1 << 40;

pub(crate) struct Account {
    pub(crate) id: AccountId,
    parent: Gauge,
    max_bytes: Gauge,
    is_quota: Gauge,
    name: UnsafeCell<String>,
    used: AtomicU64,
    handles: AtomicU64,
    /// One for all handles, one for each buffer and each account below, and those of tabs.
    references: AtomicU64,
    /// The tabs whose room counts against this account, and the holds that keep new ones from opening.
    tabs: AtomicU64,
    pub(crate) counts: Counts,
    pub(crate) watch: Watch,
}

// SAFETY: the name is written only while the record has no reference, and read only with one.
unsafe impl Sync for Account {}

/// The account's life.
impl Account {
    pub(super) fn new(id: AccountId, max_bytes: u64) -> Self {
        let [used, handles, references, tabs] = [0; 4].map(AtomicU64::new);
        let (parent, cap, is_quota, counts) = Default::default();
        let (name, watch) = (UnsafeCell::new(String::new()), Watch::new());
        let account = Self {
            id,
            parent,
            max_bytes: cap,
            is_quota,
            name,
            used,
            handles,
            references,
            tabs,
            counts,
            watch,
        };
        account.max_bytes.set(max_bytes);
        account
    }

    /// Starts an account with one handle.
    ///
    /// # Safety
    ///
    /// The caller made this record or took it as vacant.
    pub(super) unsafe fn open(&self, terms: Terms) {
        self.parent.set(terms.parent.0.into());
        self.max_bytes.set(terms.max_bytes);
        self.is_quota.set(terms.name.is_none().into());
        // SAFETY: nobody has a reference.
        self.name.with_mut(|name| unsafe { *name = terms.name.unwrap_or_default() });
        let Counts { hits, misses, returns, failures, peak_cost_bytes, .. } = &self.counts;
        [hits, misses, returns, failures, peak_cost_bytes].iter().for_each(|count| count.set(0));
        self.handles.store(1, Relaxed);
        // Release: pairs with `try_retain`, for the terms.
        self.references.store(1, Release);
    }

    pub(crate) fn add_handle(&self) {
        self.handles.fetch_add(1, Relaxed);
    }

    /// Says whether it was the last.
    pub(crate) fn drop_handle(&self) -> bool {
        // Every tab that a handle opened comes before the closing.
        self.handles.fetch_sub(1, AcqRel) == 1
    }

    /// Adds references, for a caller that has one. A tab's count wraps, and its own references cover that.
    pub(crate) fn retain(&self, count: u64) {
        self.references.fetch_add(count, Relaxed);
    }

    /// Adds a reference, unless the account has ended.
    pub(super) fn try_retain(&self) -> bool {
        let one_more = |count| (count > 0).then_some(count + 1);
        self.references.fetch_update(Acquire, Relaxed, one_more).is_ok()
    }

    /// Says whether they were the last.
    pub(super) fn release(&self, count: u64) -> bool {
        // Every use of the account comes before its end.
        self.references.fetch_sub(count, AcqRel) == count
    }

    pub(crate) fn parent(&self) -> AccountId {
        AccountId(self.parent.get() as u32)
    }

    pub(crate) fn max_bytes(&self) -> u64 {
        self.max_bytes.get()
    }

    pub(crate) fn is_quota(&self) -> bool {
        self.is_quota.get() != 0
    }

    /// # Safety
    ///
    /// The caller has a reference to this account or to one below it.
    pub(crate) unsafe fn name(&self) -> String {
        // SAFETY: the caller's promise.
        self.name.with(|name| unsafe { (*name).clone() })
    }
}

/// The cap.
impl Account {
    pub(crate) fn used_bytes(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub(crate) fn charge(&self, bytes: u64) -> bool {
        let add = |used: u64| used.checked_add(bytes).filter(|&sum| sum <= self.max_bytes());
        self.used.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    /// Charges past the cap, if need be.
    pub(crate) fn overdraw(&self, bytes: u64) {
        self.used.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn refund(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
    }
}

/// Tabs and holds share a word, so a tab either sees a hold or is counted by it.
impl Account {
    /// Keeps new tabs from opening, and says whether any is open.
    pub(crate) fn hold(&self) -> bool {
        // Acquire: pairs with `add_tab`, for the shard, and with `remove_tab`, for the refund.
        !self.tabs.fetch_add(HOLD, Acquire).is_multiple_of(HOLD)
    }

    pub(crate) fn end_hold(&self) {
        self.tabs.fetch_sub(HOLD, Relaxed);
    }

    /// Counts a tab, and says whether it may stay.
    pub(super) fn add_tab(&self) -> bool {
        self.tabs.fetch_add(1, Release) < HOLD
    }

    pub(super) fn remove_tab(&self) {
        self.tabs.fetch_sub(1, Release);
    }

    /// Whether a thread has a tab with this very account.
    pub(crate) fn has_own_tabs(&self) -> bool {
        self.references.load(Relaxed) >= TAB_REFERENCES / 2
    }

    /// Whether one has with this account or with any below.
    pub(crate) fn has_tabs(&self) -> bool {
        self.counts.tabs.get() > 0
    }
}
