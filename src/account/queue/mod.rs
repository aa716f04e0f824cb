//! Granting quotas, and their growth, to those who wait.
//!
//! | file | job |
//! | --- | --- |
//! | [`admit`] | which request for a new quota comes next, and charging for it |
//! | [`grow`] | growing, shrinking and closing |
//! | [`ticket`] | joining and leaving |
//! | [`watch`] | hearing of the refunds that matter |
//! | [`ledger`], [`node`], [`line`](mod@line) | the state, for the tree and for each account |
//!
//! One mutex guards the ledger. Asking for a quota, resizing one and dropping one wait for it. **A free never
//! does.** If it makes room for a waiter, it marks the limit as *due*, and grants what fits only if the lock is
//! free. Otherwise the thread that has the lock does so, since it looks for due limits after unlocking.

mod admit;
mod grow;
mod ledger;
mod line;
mod node;
mod ticket;
mod watch;

use std::{
    collections::BTreeMap,
    ops::DerefMut,
    ptr::NonNull,
    sync::{
        Arc, PoisonError, TryLockError,
        atomic::Ordering::{Acquire, Release, SeqCst},
    },
    task::Waker,
};

pub(crate) use self::ticket::{Ask, AtMaximum, NoBookkeeping, Ticket};
use self::{
    admit::Standing,
    ledger::{Clerk, Deferred, Ledger},
    ticket::Outcome,
};
use super::{record::Account, tree::Accounts};
use crate::base::sync::{AtomicU64, Clock, Gauge, Mutex, UnsafeCell, catch_panic, fence};

/// What the queue needs of its pool, which stays open during each call.
pub(crate) trait Host {
    fn accounts(&self) -> &Accounts;

    /// Charges the root for the pool's bookkeeping, before a quota adds to that. The error has the bytes for which
    /// there was no room. A quota that `is_prepaid` by a minimum or another quota may leave more unpaid. This runs
    /// under the lock.
    fn pay_for_bookkeeping(&self, is_prepaid: bool) -> Result<(), u64>;

    /// Recalls the loans under a limit that has a watch.
    fn recall(&self, full: &Account, may_wait: bool) -> Recalled;

    /// Ends a reference that the queue has made. That may free the account, which is why it comes as a pointer.
    ///
    /// # Safety
    ///
    /// The caller has the reference.
    #[allow(unsafe_code)]
    unsafe fn release(&self, account: NonNull<Account>);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Recalled {
    All,
    /// Something is left, which another recall would not get either.
    AllThatCanBe,
    /// Another thread was in the way.
    NotYet,
}

pub(crate) enum Grant<'a> {
    /// A new quota, whose handle is the caller's.
    Opened(&'a Account),
    /// By how many bytes.
    Grown(u64),
}

/// Why a request was not granted at once.
#[derive(Clone, Copy)]
pub(crate) enum Denial<'a> {
    /// This limit is full, or earlier requests wait for it.
    NoRoom(&'a Account),
    /// A quota would pass its maximum, with the growth that it waits for already.
    AboveMaximum {
        allowed_bytes: u64,
    },
    Failed(NoBookkeeping),
}

pub(crate) struct Queue {
    ledger: UnsafeCell<Mutex<Ledger>>,
    tickets: Gauge,
    /// How often the queue has been told of a limit. Each time there may be more to recall.
    notices: AtomicU64,
    clock: Clock,
}

/// Requests.
impl Queue {
    pub(crate) fn new() -> Self {
        Self {
            ledger: UnsafeCell::new(Mutex::new(Ledger::default())),
            tickets: Gauge::default(),
            notices: AtomicU64::new(0),
            clock: Clock::new(),
        }
    }

    /// Grants a request to `account` now, or leaves no trace of it.
    pub(crate) fn try_now<'a>(
        &self,
        host: &'a impl Host,
        account: &'a Account,
        ask: Ask,
    ) -> Result<Grant<'a>, Denial<'a>> {
        let outcome = self.update(host, |clerk| {
            // Those who wait have the first claim on any room.
            clerk.serve(ask.payer(account));
            let result = match ask {
                Ask::Quota { bytes, max_bytes } => {
                    clerk.try_admit(account, bytes, max_bytes, Standing::Newcomer)
                }
                Ask::Growth { bytes, at_maximum } => {
                    let bytes = allowed_growth(clerk, account, bytes, at_maximum)?;
                    clerk.try_grow(account, bytes).map(|()| Outcome::Grown(bytes))
                }
            };
            if result.is_ok() {
                clerk.to_serve.push(ask.payer(account).id());
            }
            result.map_err(|obstacle| Denial::NoRoom(obstacle.full))
        })?;
        granted(host, outcome)
    }

    /// Waits in line. The first call fills `ticket`. With `None`, `waker` is woken when it is time to ask again.
    pub(crate) fn poll<'a>(
        &self,
        host: &'a impl Host,
        ticket: &mut Option<Ticket>,
        account: &'a Account,
        ask: Ask,
        waker: &Waker,
    ) -> Option<Result<Grant<'a>, Denial<'a>>> {
        let mut waker = Some(Arc::new(waker.clone()));
        let new = || Ticket { number: self.tickets.add(1), answer: Arc::default() };
        let place = &*ticket.get_or_insert_with(new);
        let joined = self.update(host, |clerk| {
            if place.answer.get().is_some() {
                return Ok(());
            }
            if let Ask::Growth { bytes, at_maximum } = ask
                && !clerk.ledger.waiters.contains_key(&place.number)
            {
                allowed_growth(clerk, account, bytes, at_maximum)?;
            }
            clerk.join(place, account, ask, waker.take().expect("it is taken once"));
            Ok(())
        });
        if let Some(unused) = waker {
            discard(unused);
        }
        // A second look, since the recalls after the first may have made room.
        let result = match joined {
            Ok(()) => granted(host, self.update(host, |_| place.answer.get())?),
            Err(denial) => Err(denial),
        };
        *ticket = None;
        Some(result)
    }

    /// Leaves the line. Returns what had been granted, if anything.
    pub(crate) fn cancel<'a>(&self, host: &'a impl Host, ticket: Ticket) -> Option<Grant<'a>> {
        let outcome = self.update(host, |clerk| {
            clerk.leave(ticket.number, None);
            ticket.answer.get()
        });
        granted(host, outcome?).ok()
    }

    /// Takes up to `bytes` that are not in use off a quota, and returns how many.
    pub(crate) fn shrink(&self, host: &impl Host, quota: &Account, bytes: u64) -> u64 {
        self.update(host, |clerk| clerk.shrink(quota, bytes))
    }

    /// Gives back what a prepaid account does not use, once its last handle has gone.
    pub(crate) fn close(&self, host: &impl Host, account: &Account) {
        self.update(host, |clerk| clerk.close(account));
    }

    /// Changes the root's limit. What is charged already may then overdraw it.
    pub(crate) fn set_budget(&self, host: &impl Host, bytes: u64) {
        self.update(host, |clerk| {
            let root = clerk.accounts.root();
            let old_bytes = root.limit().max_bytes();
            root.limit().set_max_bytes(bytes);
            root.limit().force_charge(old_bytes.saturating_sub(bytes));
            root.limit().refund(bytes.saturating_sub(old_bytes));
            clerk.to_serve.push(root.id());
        });
    }

    /// For how long the oldest of an account's waiters has waited.
    pub(crate) fn longest_wait_nanoseconds(&self, account: &Account) -> u64 {
        if account.counts().waiting_quotas.get() == 0 {
            return 0;
        }
        self.clock.nanoseconds().saturating_sub(account.counts().oldest_wait_start.get())
    }
}

fn allowed_growth<'a>(
    clerk: &Clerk<'_>,
    quota: &Account,
    bytes: u64,
    at_maximum: AtMaximum,
) -> Result<u64, Denial<'a>> {
    let allowed = clerk.allowed_growth(quota, bytes, at_maximum);
    allowed.map_err(|allowed_bytes| Denial::AboveMaximum { allowed_bytes })
}

fn granted<'a>(host: &'a impl Host, outcome: Outcome) -> Result<Grant<'a>, Denial<'a>> {
    match outcome {
        Outcome::Opened(id) => Ok(Grant::Opened(host.accounts().get(id))),
        Outcome::Grown(bytes) => Ok(Grant::Grown(bytes)),
        Outcome::Failed(lack) => Err(Denial::Failed(lack)),
    }
}

/// The lock.
impl Queue {
    /// Marks the limit of `account` as due. The caller sees to it that [`serve_due`](Self::serve_due) follows.
    pub(crate) fn note_due(&self, accounts: &Accounts, account: &Account) {
        // Before the mark, so that whoever takes that sees the notice. Release: pairs with `finish`, for what the
        // caller has left to recall.
        self.notices.fetch_add(1, Release);
        accounts.mark_due(account.id());
    }

    /// Grants what fits at the limits that are due, unless another thread has the lock and so will. It never waits.
    pub(crate) fn serve_due(&self, host: &impl Host) {
        self.finish(host, Deferred::default(), false);
    }

    /// Makes a `change` under the lock, and grants what then fits.
    fn update<R>(&self, host: &impl Host, change: impl FnOnce(&mut Clerk<'_>) -> R) -> R {
        let ledger = self.mutex().lock().unwrap_or_else(PoisonError::into_inner);
        let (result, deferred) = self.work(ledger, host, change);
        self.finish(host, deferred, true);
        result
    }

    fn work<R>(
        &self,
        mut ledger: impl DerefMut<Target = Ledger>,
        host: &impl Host,
        change: impl FnOnce(&mut Clerk<'_>) -> R,
    ) -> (R, Deferred) {
        ledger.recount_after_fork(host.accounts());
        let mut clerk = Clerk {
            ledger: &mut ledger,
            accounts: host.accounts(),
            host,
            clock: &self.clock,
            deferred: Deferred::default(),
            to_serve: Vec::new(),
            changed: Vec::new(),
        };
        let result = change(&mut clerk);
        clerk.settle();
        (result, clerk.deferred)
    }

    /// Does what was put off under the lock, and then serves the limits that are due, until none is.
    #[allow(unsafe_code)]
    fn finish(&self, host: &impl Host, mut deferred: Deferred, may_wait: bool) {
        let accounts = host.accounts();
        // The limits at which this call has nothing more to recall, unless the count of notices changes.
        let mut exhausted: BTreeMap<u32, u64> = BTreeMap::new();
        loop {
            deferred.drop.into_iter().for_each(discard);
            deferred.wake.into_iter().for_each(wake);
            for id in deferred.recall {
                let full = accounts.get(id);
                // Acquire: pairs with `note_due`.
                let notices = self.notices.load(Acquire);
                if exhausted.get(&id) != Some(&notices) {
                    let recalled = host.recall(full, may_wait);
                    if recalled != Recalled::All {
                        exhausted.insert(id, notices);
                    }
                    if recalled == Recalled::NotYet {
                        accounts.mark_stalled(id);
                    }
                    accounts.mark_due(id);
                }
                // SAFETY: a limit that is put off for a recall comes with a reference.
                unsafe { host.release(full.into()) };
            }
            // Pairs with the same fence in another thread: either this one sees the limit that the other has
            // marked, or the other sees that the lock is free.
            fence(SeqCst);
            if !accounts.has_due() {
                return;
            }
            // `has_due` can hide another thread's mark for a moment while it tidies the set. That counts as making
            // the mark, and so needs the same fence.
            fence(SeqCst);
            let ledger = match self.mutex().try_lock() {
                Ok(ledger) => ledger,
                Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
                Err(TryLockError::WouldBlock) => return,
            };
            ((), deferred) = self.work(ledger, host, |_| ());
        }
    }

    #[allow(unsafe_code)]
    fn mutex(&self) -> &Mutex<Ledger> {
        // SAFETY: only `forget_waiters` writes the cell.
        self.ledger.with(|ledger| unsafe { &*ledger })
    }

    /// Starts a new ledger with a new lock. A waiter that is polled again takes a place again. This allocates nothing,
    /// since a fork handler must not call the global allocator.
    ///
    /// # Safety
    ///
    /// The process has one thread, which does not have the lock.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn forget_waiters(&self) {
        let ledger = Ledger::after_fork();
        // SAFETY: nobody will use the old ledger. It may be half changed, so it is not dropped.
        self.ledger.with_mut(|old| unsafe { old.write(Mutex::new(ledger)) });
    }
}

/// A waker's panic is no fault of the caller's, which has accounts to settle and others to wake.
fn wake(waker: Arc<Waker>) {
    _ = catch_panic(|| waker.wake_by_ref());
    discard(waker);
}

/// A waker's destructor can panic too.
fn discard(waker: Arc<Waker>) {
    _ = catch_panic(|| drop(waker));
}
