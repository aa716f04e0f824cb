//! What the queue knows of one account. It has a node while any quota below it is open or waits.

use std::collections::{BTreeMap, BTreeSet};

use super::line::Line;

#[derive(Default)]
pub(super) struct Node {
    /// The requests for new quotas, by ticket. Their size is the quota's maximum.
    pub(super) admissions: Lane,
    /// The quotas that wait to grow, by account. Their size is the quota's need.
    pub(super) growths: Lane,
    /// The tickets of this quota's own waits to grow.
    pub(super) own_growths: BTreeSet<u64>,
    /// What those ask for together, apart from the ones that stop at the maximum.
    pub(super) promised_bytes: u64,
    /// When each wait here or below began, by ticket.
    pub(super) wait_starts: BTreeMap<u64, u64>,

    /// How many quotas are open below.
    pub(super) open_quotas: u64,
    /// What would come back to this limit if they all ended, apart from its own reserve.
    pub(super) quota_bytes: i128,
    /// This node's part in its parent's `quota_bytes`.
    pub(super) counted_bytes: i128,
    /// How many of the quotas that grow out of this limit's reserve have each need.
    pub(super) needs: BTreeMap<u64, u64>,

    /// If no admission can pass this limit, the count at which one might.
    pub(super) admission_wants: Option<i64>,
    /// What the reserve was owed when the waiters here were last reconsidered. Until the next time it can only fall.
    pub(super) owed_bytes: u64,
    /// Whether a request that will fit waits here, so that later ones must too.
    pub(super) holds_back_later: bool,
    /// Whether the reserve has too little left for any of the quotas that wait to grow.
    pub(super) is_reserve_short: bool,
    /// The children with a minimum that need room here, to refill a reserve that is short.
    pub(super) refills: BTreeSet<u32>,
    /// The limit whose `refills` has this account.
    pub(super) refills_from: Option<u32>,
    /// What the limit's watch wants, if it has one. A watched limit has a hold too.
    pub(super) watch: Option<i64>,
    /// Whether the limit had loans when its watch was last looked at.
    pub(super) had_loans: bool,
}

impl Node {
    pub(super) fn is_unused(&self) -> bool {
        self.open_quotas == 0 && self.wait_starts.is_empty()
    }

    /// Counts a quota's need as `new_bytes` instead of `old_bytes`, and returns the greatest need.
    pub(super) fn replace_need(&mut self, old_bytes: u64, new_bytes: u64) -> u64 {
        if let Some(count) = self.needs.get_mut(&old_bytes) {
            *count -= 1;
            if *count == 0 {
                self.needs.remove(&old_bytes);
            }
        }
        if new_bytes > 0 {
            *self.needs.entry(new_bytes).or_default() += 1;
        }
        self.needs.last_key_value().map_or(0, |(&bytes, _)| bytes)
    }
}

/// The waiters of one kind at an account and below it. The account and its children take turns, so that none
/// waits behind all of another's backlog.
#[derive(Default)]
pub(super) struct Lane {
    own: Line,
    /// The ids of the children that have waiters, and [`OWN_TURN`]. Each has the size of its smallest waiter.
    turns: Line,
}

/// No account has this id.
const OWN_TURN: u64 = u64::MAX;

pub(super) enum Turn {
    Own(u64),
    Child(u32),
}

impl Lane {
    pub(super) fn least_bytes(&self) -> Option<u64> {
        self.turns.least_bytes()
    }

    /// Whose turn it is, among those with a waiter of at most `bytes`.
    pub(super) fn first_up_to(&self, bytes: u64) -> Option<Turn> {
        match self.turns.first_up_to(bytes)? {
            OWN_TURN => self.own.first_up_to(bytes).map(Turn::Own),
            id => Some(Turn::Child(id as u32)),
        }
    }

    /// `None` takes the waiter out.
    pub(super) fn set_own(&mut self, key: u64, bytes: Option<u64>) {
        self.own.set(key, bytes);
        self.turns.set(OWN_TURN, self.own.least_bytes());
    }

    /// `None` takes the child out, so that it is at the back when it is next set.
    pub(super) fn set_child(&mut self, id: u32, bytes: Option<u64>) {
        self.turns.set(id.into(), bytes);
    }

    /// Sends the account's own waiters to the back.
    pub(super) fn end_own_turn(&mut self) {
        self.turns.set(OWN_TURN, None);
        self.turns.set(OWN_TURN, self.own.least_bytes());
    }
}
