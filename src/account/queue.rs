//! Granting quotas in the order in which they were asked for.
//!
//! The first waiter that does not fit *blocks* the limit that is full. Later ones that count against a
//! blocked limit stay behind it, and the others go ahead, so a tenant at its cap delays no other.
//!
//! Only waiters and closing quotas take the lock. A free wakes the first waiter through the limit's watch,
//! and that waiter grants what now fits. A blocked limit has a hold, and its loans are recalled, so that
//! every free under it reaches its count.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::DerefMut,
    sync::{Arc, PoisonError},
    task::Waker,
};

use super::{
    limit::{discard, wake},
    record::Account,
    tree::Accounts,
};
use crate::base::sync::{Gauge, Mutex, UnsafeCell};

/// A waiter's place in the queue.
pub(crate) struct Ticket {
    number: u64,
    /// One once its bytes have been charged. The lock orders it. The line cannot tell, since a `fork` empties that.
    is_granted: Arc<Gauge>,
}

pub(crate) struct Queue {
    line: UnsafeCell<Mutex<Line>>,
    tickets: Gauge,
}

#[derive(Default)]
struct Line {
    /// By the number of their tickets. One that is granted leaves.
    waiters: BTreeMap<u64, Waiter>,
    /// The ids of the accounts whose limits are blocked. Each has a hold and a watch.
    blocked: BTreeSet<u32>,
}

/// Its future keeps the parent alive.
struct Waiter {
    parent: u32,
    bytes: u64,
    waker: Arc<Waker>,
    is_granted: Arc<Gauge>,
}

/// What must wait until the lock is free. Waking or dropping a waker runs code that may use the pool.
#[derive(Default)]
struct Deferred {
    wake: Vec<Arc<Waker>>,
    drop: Vec<Arc<Waker>>,
    /// The blocked limits that had loans, each with a reference.
    recall: Vec<u32>,
}

/// Each call takes a `recall` function. It gets a blocked limit with a reference to release, recalls the
/// loans under it, and says whether nothing is left to recall.
impl Queue {
    pub(crate) fn new() -> Self {
        Self { line: UnsafeCell::new(Mutex::new(Line::default())), tickets: Gauge::default() }
    }

    /// Starts an empty line with a new lock. A waiter whose future is polled again takes its place again.
    ///
    /// # Safety
    ///
    /// The process has one thread, which does not have the lock.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn forget_waiters(&self) {
        // SAFETY: nobody will use the old line. It may be half changed, so it is not dropped.
        self.line.with_mut(|line| unsafe { line.write(Mutex::new(Line::default())) });
    }

    #[allow(unsafe_code)]
    fn lock(&self) -> impl DerefMut<Target = Line> {
        // SAFETY: only `forget_waiters` writes the cell.
        self.line.with(|line| unsafe { &*line }).lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asks for `bytes` from `parent`, which could fit all its limits. The first call fills `ticket`. Says
    /// whether `parent` has now been charged; if not, `waker` is woken when it is time to ask again.
    pub(crate) fn poll(
        &self,
        accounts: &Accounts,
        ticket: &mut Option<Ticket>,
        parent: &Account,
        bytes: u64,
        waker: &Waker,
        recall: impl Fn(&Account) -> bool,
    ) -> bool {
        let ticket = ticket.get_or_insert_with(|| Ticket {
            number: self.tickets.add(1),
            is_granted: Arc::default(),
        });
        let (waker, is_granted) = (Arc::new(waker.clone()), Arc::clone(&ticket.is_granted));
        let waiter = Waiter { parent: parent.id(), bytes, waker, is_granted };
        let join = |line: &mut Line, deferred: &mut Deferred| {
            if ticket.is_granted.get() == 1 {
                deferred.drop.push(waiter.waker);
                return false;
            }
            if let Some(old) = line.waiters.insert(ticket.number, waiter) {
                deferred.drop.push(old.waker);
                return true;
            }
            parent.count_waiters(1);
            // Joining behind a blocked limit changes nothing, unless that is about to have room.
            let may_open = |full: &Account| full.limit().is_due() || full.limit().has_loans();
            line.blocked_limit(parent).is_none_or(may_open)
        };
        self.update(accounts, ticket.number, join, recall)
    }

    /// Leaves the queue, or refunds the bytes if they have been granted.
    pub(crate) fn cancel(
        &self,
        accounts: &Accounts,
        ticket: &Ticket,
        parent: &Account,
        bytes: u64,
        recall: impl Fn(&Account) -> bool,
    ) {
        let leave = |line: &mut Line, deferred: &mut Deferred| {
            if let Some(waiter) = line.waiters.remove(&ticket.number) {
                parent.count_waiters(-1);
                deferred.drop.push(waiter.waker);
            } else if ticket.is_granted.get() == 1 {
                parent.count_set_aside(bytes.wrapping_neg());
                // The waiters are looked at next.
                parent.refund_quietly(bytes);
            }
            true
        };
        self.update(accounts, ticket.number, leave, recall);
    }

    /// Grants what fits now.
    pub(crate) fn grant(&self, accounts: &Accounts, recall: impl Fn(&Account) -> bool) {
        self.update(accounts, u64::MAX, |_, _| true, recall);
    }

    /// The limit that a waiter is behind, and how many earlier waiters count against it. `None` if it has
    /// been granted.
    pub(crate) fn obstacle<'a>(
        &self,
        accounts: &Accounts,
        ticket: &Ticket,
        parent: &'a Account,
    ) -> Option<(&'a Account, u64)> {
        let line = self.lock();
        line.waiters.get(&ticket.number)?;
        let full = line.blocked_limit(parent).expect("only a blocked limit keeps a waiter");
        let counts_against_it = |(_, waiter): &(_, &Waiter)| {
            accounts.get(waiter.parent).limits().any(|account| account.id() == full.id())
        };
        Some((full, line.waiters.range(..ticket.number).filter(counts_against_it).count() as u64))
    }

    /// Makes a `change`, which says whether any waiter may now fit. Then grants, and
    /// recalls loans, until nothing more fits. Says whether the `caller`'s ticket has left the queue.
    fn update(
        &self,
        accounts: &Accounts,
        caller: u64,
        change: impl FnOnce(&mut Line, &mut Deferred) -> bool,
        recall: impl Fn(&Account) -> bool,
    ) -> bool {
        let mut deferred = Deferred::default();
        let mut line = self.lock();
        let mut may_fit = change(&mut line, &mut deferred);
        let mut is_last_round = false;
        loop {
            if may_fit {
                line.grant(accounts, caller, &mut deferred);
            }
            let has_left = !line.waiters.contains_key(&caller);
            drop(line);
            for waker in deferred.drop.drain(..) {
                discard(waker);
            }
            for waker in deferred.wake.drain(..) {
                wake(waker);
            }
            let is_done = deferred.recall.is_empty() || is_last_round;
            for id in deferred.recall.drain(..) {
                // A thread that is out of reach wakes the waiter when it next takes a slow path.
                is_last_round |= !recall(accounts.get(id));
            }
            if is_done {
                return has_left;
            }
            may_fit = true;
            line = self.lock();
        }
    }
}

impl Line {
    fn blocked_limit<'a>(&self, parent: &'a Account) -> Option<&'a Account> {
        parent.limits().find(|account| self.blocked.contains(&account.id()))
    }

    /// Grants what fits, and wakes those waiters, except for the `caller`.
    fn grant(&mut self, accounts: &Accounts, caller: u64, deferred: &mut Deferred) {
        let mut held = mem::take(&mut self.blocked);
        let mut granted = Vec::new();
        for (&ticket, waiter) in &self.waiters {
            let parent = accounts.get(waiter.parent);
            if self.blocked_limit(parent).is_none() {
                match charge_or_watch(parent, waiter, &mut held, deferred) {
                    Ok(()) => granted.push(ticket),
                    Err(full) => _ = self.blocked.insert(full.id()),
                }
            }
        }
        for ticket in granted {
            let waiter = self.waiters.remove(&ticket).expect("it was waiting");
            let parent = accounts.get(waiter.parent);
            parent.count_waiters(-1);
            parent.count_set_aside(waiter.bytes);
            waiter.is_granted.set(1);
            let wakers = if ticket == caller { &mut deferred.drop } else { &mut deferred.wake };
            wakers.push(waiter.waker);
        }
        for &id in held.difference(&self.blocked) {
            let limit = accounts.get(id).limit();
            deferred.drop.extend(limit.stop_watching());
            limit.end_hold();
        }
    }
}

/// Charges `parent` for a waiter's quota, or watches the limit that is full. `held` has the limits with a hold.
fn charge_or_watch<'a>(
    parent: &'a Account,
    waiter: &Waiter,
    held: &mut BTreeSet<u32>,
    deferred: &mut Deferred,
) -> Result<(), &'a Account> {
    // The limit that was last watched, and whether a recall could have helped then.
    let mut watched: Option<(u32, bool)> = None;
    // No earlier waiter watches these limits, and later ones are yet to look, so nobody needs waking.
    while let Err(full) =
        parent.check_room(waiter.bytes).and_then(|()| parent.charge_each(waiter.bytes, |_| ()))
    {
        if let Some((id, needs_recall)) = watched
            && id == full.id()
        {
            if needs_recall {
                full.retain();
                deferred.recall.push(id);
            }
            return Err(full);
        }
        if held.insert(full.id()) {
            full.limit().start_hold();
        }
        deferred.drop.extend(full.limit().watch(waiter.bytes, &waiter.waker));
        // A refund may have come just before the watch, so the charge is tried once more.
        watched = Some((full.id(), full.limit().is_worth_a_recall()));
    }
    Ok(())
}
