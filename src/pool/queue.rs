//! Granting quotas in the order in which they were asked for.
//!
//! The first waiter that does not fit *blocks* the limit that is full. Later ones that count against a
//! blocked limit stay behind it, and the others go ahead, so a tenant at its cap delays no other.
//!
//! Only waiters and closing quotas take the lock. A free wakes the first waiter through the limit's
//! watch, and that waiter grants what now fits. So that no free goes unnoticed, a blocked child or quota
//! has no tabs, and the plain engine is observed while its memory could make the difference at the root.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    pin::Pin,
    sync::{PoisonError, atomic::Ordering::SeqCst},
    task::{Context, Poll, Waker},
};

use super::state::{Engine, Handle};
use crate::{
    account::{Account, AccountId, Terms, wake},
    base::{
        error::AllocError,
        sync::{Mutex, fence},
    },
    storage::Storage,
};

pub(super) struct Queue(Mutex<Line>);

impl Queue {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Line::default()))
    }
}

#[derive(Default)]
struct Line {
    next_ticket: u64,
    /// By ticket. One that is granted leaves, and owns its bytes from then on.
    waiters: BTreeMap<u64, Waiter>,
    /// Each has a hold and a watch.
    blocked: BTreeSet<AccountId>,
}

struct Waiter {
    parent: AccountId,
    bytes: u64,
    waker: Waker,
}

/// Waking or dropping a waker runs code that may use the pool, so both wait until the lock is free.
#[derive(Default)]
struct Wakers {
    due: Vec<Waker>,
    stale: Vec<Waker>,
}

impl<S: Storage> Engine<S> {
    fn with_line<R>(&self, work: impl FnOnce(&mut Line, &mut Wakers) -> R) -> R {
        let mut wakers = Wakers::default();
        let mut line = self.queue.0.lock().unwrap_or_else(PoisonError::into_inner);
        let result = work(&mut line, &mut wakers);
        drop(line);
        wakers.due.into_iter().for_each(wake);
        result
    }

    pub(super) fn grant_waiting_quotas(&self) {
        self.with_line(|line, wakers| self.grant(line, wakers, None));
    }

    /// Grants what fits, and wakes those waiters but for the one with the `caller`'s ticket.
    fn grant(&self, line: &mut Line, wakers: &mut Wakers, caller: Option<u64>) {
        let (mut held, mut granted) = (mem::take(&mut line.blocked), Vec::new());
        for (&ticket, waiter) in &line.waiters {
            if self.blocked_limit(line, waiter.parent).is_none() {
                match self.set_aside(waiter, &mut held, wakers) {
                    Ok(()) => granted.push(ticket),
                    Err(full) => _ = line.blocked.insert(full),
                }
            }
        }
        for (ticket, waiter) in
            granted.iter().filter_map(|ticket| line.waiters.remove_entry(ticket))
        {
            self.count_waiter(waiter.parent, -1);
            if Some(ticket) == caller { &mut wakers.stale } else { &mut wakers.due }
                .push(waiter.waker);
        }
        for limit in held.difference(&line.blocked).map(|&id| self.accounts.get(id)) {
            wakers.stale.extend(limit.watch.stop());
            limit.end_hold();
            if limit.id == AccountId::ROOT {
                self.plain().shards.observe(false);
            }
        }
    }

    fn count_waiter(&self, parent: AccountId, change: i64) {
        let limits = self.accounts.quota_limits(parent);
        limits.for_each(|limit| _ = limit.counts.waiting_quotas.add(change as u64));
    }

    fn blocked_limit(&self, line: &Line, parent: AccountId) -> Option<&Account> {
        self.accounts.quota_limits(parent).find(|limit| line.blocked.contains(&limit.id))
    }

    /// Charges for a waiter's quota, or watches the limit that is full and says which. `held` has the
    /// limits with a hold.
    fn set_aside(
        &self,
        waiter: &Waiter,
        held: &mut BTreeSet<AccountId>,
        wakers: &mut Wakers,
    ) -> Result<(), AccountId> {
        let mut watched = Vec::new();
        while let Err(full) = self.accounts.set_aside(waiter.parent, waiter.bytes) {
            let limit = self.accounts.get(full);
            if watched.contains(&full) {
                // A free that came meanwhile may have looked before the heaps were emptied.
                fence(SeqCst);
                if limit.watch.is_due(|| limit.used_bytes()) {
                    wakers.due.push(waiter.waker.clone());
                }
                return Err(full);
            }
            watched.push(full);
            wakers.stale.extend(limit.watch.start(limit.max_bytes() - waiter.bytes, &waiter.waker));
            if held.insert(full) && limit.hold() {
                self.engine_of(limit).close_tabs(full, true);
            }
            if full == AccountId::ROOT {
                self.recover_plain_pages(waiter.bytes);
            }
        }
        Ok(())
    }

    fn engine_of(&self, account: &Account) -> &Self {
        let is_promised = self.accounts.limits(account.id).any(Account::is_quota);
        self.promised.get().filter(|_| is_promised).unwrap_or(self.plain())
    }

    /// Observes the plain engine and empties its heaps, unless that cannot make room for `bytes`.
    fn recover_plain_pages(&self, bytes: u64) {
        let (root, plain) = (&self.accounts.root, self.plain());
        let could_help = root.counts.set_aside_bytes.get() <= root.max_bytes() - bytes;
        let was_observed = plain.shards.observe(could_help);
        if !could_help {
            root.watch.forget_cached();
        } else if !was_observed || root.watch.is_due(|| root.used_bytes()) {
            if !was_observed {
                // A free that began unobserved may yet post to a heap that the sweep has passed.
                plain.shards.sweep(|_, _| ());
            }
            root.watch.forget_cached();
            plain.shards.sweep(|shard, heap| plain.deactivate(shard, heap));
        }
    }
}

/// A request for a quota. It takes its place in the queue when it is first polled.
pub(crate) struct Waiting<S: Storage> {
    parent: Handle<S>,
    bytes: u64,
    ticket: Option<u64>,
}

impl<S: Storage> Handle<S> {
    pub(crate) fn quota(&self, bytes: u64) -> Waiting<S> {
        Waiting { parent: self.clone(), bytes, ticket: None }
    }
}

impl<S: Storage> Waiting<S> {
    /// Stops waiting. The error says what was in the way.
    pub(crate) fn give_up(mut self) -> Result<Handle<S>, AllocError> {
        let (parent, ticket) = (&self.parent, self.ticket.expect("it is waiting"));
        let obstacle = parent.with_line(|line, _| {
            line.waiters.get(&ticket)?;
            let limit = parent.blocked_limit(line, parent.account).unwrap_or(&parent.accounts.root);
            let counts = |waiter: &&Waiter| {
                parent.accounts.quota_limits(waiter.parent).any(|other| other.id == limit.id)
            };
            Some((
                limit,
                line.waiters.range(..ticket).map(|(_, waiter)| waiter).filter(counts).count(),
            ))
        });
        let Some((limit, earlier)) = obstacle else { return self.open() };
        parent.count_failure(parent.account);
        Err(parent.exhausted(limit, (self.bytes, self.bytes), earlier as u64))
    }

    /// Turns the bytes that were granted into a quota. After an error they return on drop.
    fn open(&mut self) -> Result<Handle<S>, AllocError> {
        let (parent, engine) = (&self.parent, self.parent.promised()?);
        let terms = Terms { parent: parent.account, max_bytes: self.bytes, name: None };
        let account = parent.accounts.open(terms)?;
        self.ticket = None;
        Ok(Handle::of_new_account(engine, account))
    }
}

impl<S: Storage> Future for Waiting<S> {
    type Output = Result<Handle<S>, AllocError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let Self { parent, bytes, ticket } = this;
        if let Some(limit) = parent.too_small(parent.account, *bytes) {
            parent.count_failure(parent.account);
            return Poll::Ready(Err(parent.exhausted(limit, (*bytes, *bytes), 0)));
        }
        let waiter =
            Waiter { parent: parent.account, bytes: *bytes, waker: context.waker().clone() };
        let is_granted = parent.with_line(|line, wakers| {
            let is_new = ticket.is_none();
            let ticket = *ticket.get_or_insert(line.next_ticket);
            line.next_ticket += u64::from(is_new);
            parent.count_waiter(parent.account, is_new.into());
            if !is_new && !line.waiters.contains_key(&ticket) {
                wakers.stale.push(waiter.waker);
                return true;
            }
            wakers.stale.extend(line.waiters.insert(ticket, waiter).map(|old| old.waker));
            // One that joins behind a blocked limit changes nothing, unless a free has come first.
            let is_due = |limit: &Account| limit.watch.is_due(|| limit.used_bytes());
            if !is_new || parent.blocked_limit(line, parent.account).is_none_or(is_due) {
                parent.grant(line, wakers, Some(ticket));
            }
            !line.waiters.contains_key(&ticket)
        });
        if is_granted { Poll::Ready(this.open()) } else { Poll::Pending }
    }
}

impl<S: Storage> Drop for Waiting<S> {
    fn drop(&mut self) {
        let (parent, Some(ticket)) = (&self.parent, self.ticket) else { return };
        parent.with_line(|line, wakers| {
            match line.waiters.remove(&ticket) {
                Some(waiter) => {
                    parent.count_waiter(parent.account, -1);
                    wakers.stale.push(waiter.waker);
                }
                None => parent.accounts.end_set_aside(parent.account, self.bytes),
            }
            parent.grant(line, wakers, None);
        });
    }
}
