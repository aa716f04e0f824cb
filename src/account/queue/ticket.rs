//! One waiter: what it asks for, how it joins and leaves, and how it hears that it has been granted.

use std::{sync::Arc, task::Waker};

use super::ledger::{Clerk, Waiter, to_bytes};
use crate::{account::record::Account, base::sync::Gauge};

#[derive(Clone, Copy)]
pub(crate) enum Ask {
    /// A new quota, which can grow to `max_bytes` if it has any.
    Quota { bytes: u64, max_bytes: Option<u64> },
    /// More bytes for a quota.
    Growth { bytes: u64, at_maximum: AtMaximum },
}

/// What becomes of a growth that would take its quota past the maximum.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AtMaximum {
    Refuse,
    /// It gets what is left, which may be nothing.
    Stop,
    /// It is granted if there is room now. It must not wait.
    Pass,
}

/// A waiter's place in the queue.
pub(crate) struct Ticket {
    pub(super) number: u64,
    /// The ledger cannot keep it, since a `fork` empties that.
    pub(super) answer: Arc<Answer>,
}

/// How a wait has ended.
#[derive(Clone, Copy)]
pub(super) enum Outcome {
    /// The id of the new quota.
    Opened(u32),
    /// By how many bytes.
    Grown(u64),
    Failed(NoBookkeeping),
}

/// What the bookkeeping of a new quota lacked.
#[derive(Clone, Copy)]
pub(crate) enum NoBookkeeping {
    Heap,
    /// The budget had no room for it, and the quota could not wait there, since it counts against other limits.
    Budget,
}

/// An [`Outcome`], once there is one. Only a thread that has the queue's lock reads or writes it.
#[derive(Default)]
pub(super) struct Answer {
    kind: Gauge,
    number: Gauge,
}

impl Answer {
    pub(super) fn get(&self) -> Option<Outcome> {
        match self.kind.get() {
            0 => None,
            1 => Some(Outcome::Opened(self.number.get() as u32)),
            2 => Some(Outcome::Grown(self.number.get())),
            3 => Some(Outcome::Failed(NoBookkeeping::Heap)),
            _ => Some(Outcome::Failed(NoBookkeeping::Budget)),
        }
    }

    fn set(&self, outcome: Outcome) {
        let (kind, number) = match outcome {
            Outcome::Opened(id) => (1, id.into()),
            Outcome::Grown(bytes) => (2, bytes),
            Outcome::Failed(NoBookkeeping::Heap) => (3, 0),
            Outcome::Failed(NoBookkeeping::Budget) => (4, 0),
        };
        self.number.set(number);
        self.kind.set(kind);
    }
}

impl Ask {
    /// The account whose limits the request counts against, if it is made to `account`.
    pub(crate) fn payer(self, account: &Account) -> &Account {
        match self {
            Self::Quota { .. } => account,
            Self::Growth { .. } => account.parent().expect("a quota has a parent"),
        }
    }

    /// The part of its quota's need that a growth is sure of, once it waits.
    fn promised_bytes(self) -> u64 {
        match self {
            Self::Growth { bytes, at_maximum: AtMaximum::Refuse } => bytes,
            _ => 0,
        }
    }

    /// The accounts whose statistics show the wait.
    fn shown_by(self, account: &Account) -> impl Iterator<Item = &Account> {
        let quota = matches!(self, Self::Growth { .. }).then_some(account);
        quota.into_iter().chain(self.payer(account).payers())
    }
}

impl Clerk<'_> {
    /// Puts a waiter in line, or gives one that is there a new waker.
    pub(super) fn join(&mut self, ticket: &Ticket, account: &Account, ask: Ask, waker: Arc<Waker>) {
        let answer = Arc::clone(&ticket.answer);
        let waiter = Waiter { account: account.id(), ask, waker, answer };
        self.to_serve.push(ask.payer(account).id());
        self.changed.push(account.id());
        if let Some(old) = self.ledger.waiters.insert(ticket.number, waiter) {
            return self.deferred.drop.push(old.waker);
        }
        let now = self.clock.nanoseconds();
        for above in ask.shown_by(account) {
            self.ledger.node(above).wait_starts.insert(ticket.number, now);
            self.show_waiters(above);
        }
        match ask {
            Ask::Quota { bytes, max_bytes } => {
                let most_bytes = to_bytes(max_bytes.unwrap_or(bytes).into());
                self.ledger.node(account).admissions.set_own(ticket.number, Some(most_bytes));
            }
            Ask::Growth { .. } => {
                let node = self.ledger.node(account);
                node.own_growths.insert(ticket.number);
                node.promised_bytes += ask.promised_bytes();
                self.place_growth(account);
            }
        }
    }

    /// Takes a waiter out of the line, if it is there. With an `outcome` it is told that, and woken.
    pub(super) fn leave(&mut self, number: u64, outcome: Option<Outcome>) {
        let Some(Waiter { account, ask, waker, answer }) = self.ledger.waiters.remove(&number)
        else {
            return;
        };
        let (account, now) = (self.accounts.get(account), self.clock.nanoseconds());
        for above in ask.shown_by(account) {
            let start = self.ledger.node(above).wait_starts.remove(&number);
            above.counts().waits.add(1);
            above.counts().waited_nanoseconds.add(now.saturating_sub(start.unwrap_or(now)));
            self.show_waiters(above);
            self.changed.push(above.id());
        }
        match ask {
            Ask::Quota { .. } => self.ledger.node(account).admissions.set_own(number, None),
            Ask::Growth { .. } => {
                let node = self.ledger.node(account);
                node.own_growths.remove(&number);
                node.promised_bytes -= ask.promised_bytes();
                self.place_growth(account);
            }
        }
        self.reconsider(ask.payer(account));
        self.to_serve.push(ask.payer(account).id());
        match outcome {
            Some(outcome) => {
                answer.set(outcome);
                self.deferred.wake.push(waker);
            }
            None => self.deferred.drop.push(waker),
        }
    }

    /// Wakes the oldest waiter below an account, if there is one, so that it tries a recall itself.
    pub(super) fn wake_oldest(&mut self, id: u32) {
        if let Some((number, _)) =
            self.ledger.get(id).and_then(|it| it.wait_starts.first_key_value())
        {
            self.deferred.wake.push(Arc::clone(&self.ledger.waiters[number].waker));
        }
    }

    fn show_waiters(&mut self, account: &Account) {
        let starts = &self.ledger.node(account).wait_starts;
        account.counts().waiting_quotas.set(starts.len() as u64);
        if let Some((_, &start)) = starts.first_key_value() {
            account.counts().oldest_wait_start.set(start);
        }
    }
}
