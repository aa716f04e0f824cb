//! Asking for a quota or for more of one: at once, or as a future.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use super::{
    handle::Handle,
    metadata,
    refusal::{exhausted, too_small},
};
use crate::{
    account::{Ask, AtMaximum, Denial, Grant, NoBookkeeping, Ticket, UNLIMITED},
    base::error::AllocError,
    storage::Storage,
};

/// A request that takes its place in the queue when it is first polled, and gives that up when it drops. It ends
/// with a handle to the quota that it has opened or grown.
pub(crate) struct Waiting<S: Storage> {
    /// To the parent of the new quota, or to the quota that is to grow.
    handle: Handle<S>,
    ask: Ask,
    /// `Some` while it waits.
    ticket: Option<Ticket>,
}

struct Granted<S: Storage> {
    quota: Handle<S>,
    /// Zero for a new quota.
    growth_bytes: u64,
}

impl<S: Storage> Waiting<S> {
    pub(crate) fn fixed(parent: &Handle<S>, bytes: u64) -> Self {
        Self::new(parent, Ask::Quota { bytes, max_bytes: None })
    }

    pub(crate) fn growing(parent: &Handle<S>, bytes: u64, max_bytes: u64) -> Self {
        Self::new(parent, Ask::Quota { bytes, max_bytes: Some(max_bytes) })
    }

    pub(crate) fn growth(quota: &Handle<S>, bytes: u64) -> Self {
        Self::new(quota, Ask::Growth { bytes, at_maximum: AtMaximum::Refuse })
    }

    /// Growth that gets less than `bytes` if the quota's maximum allows no more.
    pub(crate) fn growth_up_to(quota: &Handle<S>, bytes: u64) -> Self {
        Self::new(quota, Ask::Growth { bytes, at_maximum: AtMaximum::Stop })
    }

    fn new(handle: &Handle<S>, ask: Ask) -> Self {
        Self { handle: handle.clone(), ask, ticket: None }
    }

    /// For a storage that frees memory only when it is flushed.
    pub(crate) fn flush_storage(&self) {
        self.handle.pages().storage().flush();
    }

    /// Stops waiting, and asks one last time. The error says what was in the way.
    pub(crate) fn give_up(mut self) -> Result<Handle<S>, AllocError> {
        match self.cancel() {
            Some(Granted { quota, .. }) => Ok(quota),
            None => self.last_attempt(),
        }
    }

    /// Asks without taking a place in line, and again after a recall at each limit that is in the way.
    fn last_attempt(&self) -> Result<Handle<S>, AllocError> {
        if let Some(result) = self.answer_without_the_queue() {
            return result;
        }
        let (core, account) = (self.handle.core(), self.handle.account());
        let mut holds = Vec::new();
        loop {
            match core.queue().try_now(&self.handle, account, self.ask) {
                Err(Denial::NoRoom(full)) if !holds.iter().any(|&(id, _)| id == full.id()) => {
                    holds.push((full.id(), full.limit().hold()));
                    // A device's callbacks may be holding buffers that they have finished with.
                    self.flush_storage();
                    core.caches().recall(full, true);
                }
                result => return self.finish(result),
            }
        }
    }

    /// The answer to a request that could never be granted, or that changes nothing.
    fn answer_without_the_queue(&self) -> Option<Result<Handle<S>, AllocError>> {
        let (core, account) = (self.handle.core(), self.handle.account());
        let (bytes, max_bytes) = match self.ask {
            Ask::Quota { bytes, max_bytes } => (bytes, max_bytes.unwrap_or(bytes)),
            Ask::Growth { bytes, .. } if bytes == 0 || !account.has_limit() => {
                return Some(Ok(self.handle.clone()));
            }
            Ask::Growth { .. } => return None,
        };
        if bytes > max_bytes {
            return Some(Err(AllocError::InvalidConfig("a quota's size is above its maximum")));
        }
        if let Some(small) = too_small(account, max_bytes) {
            account.count_failure();
            return Some(Err(exhausted(core, small, max_bytes, max_bytes, 0)));
        }
        // The queue pays for bookkeeping too, but cannot free any under its lock.
        _ = metadata::settle(core, account);
        self.handle.check_nesting().err().map(Err)
    }

    /// Leaves the queue. Returns what had been granted, if anything.
    fn cancel(&mut self) -> Option<Granted<S>> {
        let grant = self.handle.core().queue().cancel(&self.handle, self.ticket.take()?)?;
        Some(self.collect(grant))
    }

    fn collect(&self, grant: Grant<'_>) -> Granted<S> {
        match grant {
            Grant::Opened(quota) => Granted { quota: self.handle.adopt(quota), growth_bytes: 0 },
            Grant::Grown(bytes) => Granted { quota: self.handle.clone(), growth_bytes: bytes },
        }
    }

    fn finish(&self, result: Result<Grant<'_>, Denial<'_>>) -> Result<Handle<S>, AllocError> {
        let core = self.handle.core();
        let Granted { quota, .. } = self.collect(result.map_err(|denial| self.refuse(denial))?);
        if metadata::paid_bytes(core.root()) > 0 {
            // The queue may have charged for bookkeeping, which leaves less room for idle pages.
            core.supply().release_above_budget();
        }
        Ok(quota)
    }

    #[cold]
    fn refuse(&self, denial: Denial<'_>) -> AllocError {
        let (core, account) = (self.handle.core(), self.handle.account());
        account.count_failure();
        let (Ask::Quota { bytes, .. } | Ask::Growth { bytes, .. }) = self.ask;
        match denial {
            Denial::NoRoom(full) => {
                let cost_bytes = match self.ask {
                    Ask::Quota { .. } => bytes,
                    Ask::Growth { .. } => bytes.saturating_add(account.limit().max_bytes()),
                };
                let full = too_small(self.ask.payer(account), cost_bytes).unwrap_or(full);
                exhausted(core, full, bytes, cost_bytes, full.counts().waiting_quotas.get())
            }
            Denial::AboveMaximum { allowed_bytes } => AllocError::TooLarge {
                requested_bytes: bytes,
                limit: "the growth that the quota's maximum still allows",
                limit_bytes: allowed_bytes,
            },
            Denial::Failed(NoBookkeeping::Heap) => AllocError::NO_METADATA,
            Denial::Failed(NoBookkeeping::Budget) => exhausted(core, core.root(), bytes, bytes, 0),
        }
    }
}

impl<S: Storage> Future for Waiting<S> {
    type Output = Result<Handle<S>, AllocError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let (queue, account) = (this.handle.core().queue(), this.handle.account());
        if this.ticket.is_none() {
            if let Some(result) = this.answer_without_the_queue() {
                return Poll::Ready(result);
            }
            match queue.try_now(&this.handle, account, this.ask) {
                Err(Denial::NoRoom(_)) => {}
                result => return Poll::Ready(this.finish(result)),
            }
        }
        if let Some(soft_limits) = this.handle.core().soft_limits() {
            soft_limits.start_granter(this.handle.core())?;
        }
        match queue.poll(&this.handle, &mut this.ticket, account, this.ask, context.waker()) {
            Some(result) => Poll::Ready(this.finish(result)),
            None => Poll::Pending,
        }
    }
}

impl<S: Storage> Drop for Waiting<S> {
    /// Gives back what was granted and never collected.
    fn drop(&mut self) {
        if let Some(Granted { quota, growth_bytes: bytes @ 1.. }) = self.cancel() {
            quota.shrink_quota(bytes);
        }
    }
}

/// For a handle to a quota.
impl<S: Storage> Handle<S> {
    pub(crate) fn quota_bytes(&self) -> u64 {
        self.account().limit().max_bytes()
    }

    /// The size that it can grow to by waiting.
    pub(crate) fn quota_max_bytes(&self) -> u64 {
        self.account().declared_max_bytes().max(self.quota_bytes())
    }

    /// The part of its size that nothing is charged for.
    pub(crate) fn quota_unused_bytes(&self) -> u64 {
        if self.account().has_limit() { self.account().limit().room_bytes() } else { UNLIMITED }
    }

    /// Grows by `bytes` if it need not wait, even beyond the maximum.
    pub(crate) fn try_grow_quota(&self, bytes: u64) -> Result<(), AllocError> {
        Waiting::new(self, Ask::Growth { bytes, at_maximum: AtMaximum::Pass }).give_up().map(drop)
    }

    /// The error for a buffer that would count for more than the maximum.
    pub(crate) fn above_quota_maximum(&self, requested_bytes: u64) -> AllocError {
        self.account().count_failure();
        let (limit, limit_bytes) = ("the quota's maximum", self.quota_max_bytes());
        AllocError::TooLarge { requested_bytes, limit, limit_bytes }
    }

    /// Gives up to `bytes` that are not in use back, and returns how many.
    pub(crate) fn shrink_quota(&self, bytes: u64) -> u64 {
        let (core, quota) = (self.core(), self.account());
        if !quota.has_limit() {
            return 0;
        }
        let _hold = quota.limit().hold();
        if quota.limit().room_bytes() < bytes {
            core.caches().recall(quota, true);
        }
        core.queue().shrink(self, quota, bytes)
    }
}
