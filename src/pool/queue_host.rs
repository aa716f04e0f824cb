//! What the queue of waiters needs of its pool.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::{
    core::{Core, Reference},
    handle::Handle,
    metadata,
};
use crate::{
    account::{Account, Accounts, Host, Recalled},
    storage::Storage,
};

/// Grants the waiters for which a refund has made room, without waiting for any other thread.
///
/// # Safety
///
/// `account` is of a pool of this type. The caller has a reference to it or to one below it, so no waker can free it.
pub(super) unsafe fn on_due<S: Storage>(account: &Account) {
    // SAFETY: the caller's promise, and an account keeps its pool alive.
    let core = unsafe { Core::<S>::at(account.pool()) };
    if let Some(soft_limits) = core.soft_limits() {
        core.queue().note_due(core.accounts(), account);
        return soft_limits.wake_granter();
    }
    // Every waiter has a handle, so a closed pool has none.
    if let Some(handle) = Handle::upgrade(core) {
        core.queue().note_due(core.accounts(), account);
        core.queue().serve_due(&handle);
    }
}

impl<S: Storage> Host for Handle<S> {
    fn accounts(&self) -> &Accounts {
        self.core().accounts()
    }

    fn pay_for_bookkeeping(&self, is_prepaid: bool) -> Result<(), u64> {
        metadata::pay(&self.core().caches(), is_prepaid)
    }

    fn recall(&self, full: &Account, may_wait: bool) -> Recalled {
        self.core().caches().recall_for_waiters(full, may_wait)
    }

    unsafe fn release(&self, account: NonNull<Account>) {
        // SAFETY: the caller's promise.
        drop(unsafe { Reference::<S>::take_over(account.as_ref()) });
    }
}
