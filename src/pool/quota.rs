//! A request for a quota, as a future.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use super::{
    handle::Handle,
    metadata,
    refusal::{exhausted, refuse, too_small},
};
use crate::{
    account::{Kind, Ticket},
    base::error::AllocError,
    storage::Storage,
};

/// It takes its place in the queue when it is first polled, and gives that up when it drops.
pub(crate) struct Waiting<S: Storage> {
    parent: Handle<S>,
    bytes: u64,
    /// `None` before the first poll, and once the quota has been opened.
    ticket: Option<Ticket>,
}

impl<S: Storage> Waiting<S> {
    pub(crate) fn new(parent: &Handle<S>, bytes: u64) -> Self {
        Self { parent: parent.clone(), bytes, ticket: None }
    }

    /// Stops waiting. The error says what was in the way.
    pub(crate) fn give_up(mut self) -> Result<Handle<S>, AllocError> {
        let (core, parent) = (self.parent.core(), self.parent.account());
        let ticket = self.ticket.as_ref().expect("it is waiting");
        let Some((full, earlier_waiters)) = core.queue().obstacle(core.accounts(), ticket, parent)
        else {
            return self.open();
        };
        parent.count_failure();
        Err(exhausted(core, full, self.bytes, self.bytes, earlier_waiters))
    }

    /// Turns the bytes that were granted into a quota. After an error they are refunded on drop.
    fn open(&mut self) -> Result<Handle<S>, AllocError> {
        let quota = self.parent.open(Kind::Quota, self.bytes)?;
        self.ticket = None;
        Ok(quota)
    }
}

impl<S: Storage> Future for Waiting<S> {
    type Output = Result<Handle<S>, AllocError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let (core, parent, bytes) = (this.parent.core(), this.parent.account(), this.bytes);
        if let Some(small) = too_small(parent, bytes) {
            parent.count_failure();
            return Poll::Ready(Err(exhausted(core, small, bytes, bytes, 0)));
        }
        // Bookkeeping gets its bytes before a new quota can. If there are none, the quota will wait too, unless it is
        // too small to need any.
        if this.ticket.is_none()
            && let Err(refusal) = metadata::settle(core, parent)
            && bytes < core.pages().geometry().page_bytes
        {
            return Poll::Ready(Err(refuse(core, parent, bytes, bytes, refusal)));
        }
        let recall = |full: &_| this.parent.recall_for_waiter(full);
        if core.queue().poll(
            core.accounts(),
            &mut this.ticket,
            parent,
            bytes,
            context.waker(),
            recall,
        ) {
            Poll::Ready(this.open())
        } else {
            Poll::Pending
        }
    }
}

impl<S: Storage> Drop for Waiting<S> {
    fn drop(&mut self) {
        if let Some(ticket) = &self.ticket {
            let (core, parent) = (self.parent.core(), self.parent.account());
            let recall = |full: &_| self.parent.recall_for_waiter(full);
            core.queue().cancel(core.accounts(), ticket, parent, self.bytes, recall);
        }
    }
}
