//! The account that a thread's allocations are charged to.

#![allow(unsafe_code)]

use std::{cell::Cell, ptr::NonNull};

use crate::{base::sync::thread_local, pool::Handle, storage::SystemStorage};

type Entered = Option<NonNull<Handle<SystemStorage>>>;

// With no destructor, it never calls the global allocator, and works while the thread is torn down.
thread_local!(static CURRENT: Cell<Entered> = const { Cell::new(None) });

/// Runs `work` with `account` as the thread's current one. The one before comes back afterwards, even in a panic,
/// since a thread that steals work starts one job inside another.
pub(super) fn enter<R>(account: Option<&Handle<SystemStorage>>, work: impl FnOnce() -> R) -> R {
    struct Restore(Entered);
    impl Drop for Restore {
        fn drop(&mut self) {
            _ = CURRENT.try_with(|current| current.set(self.0));
        }
    }
    let replace = |current: &Cell<Entered>| current.replace(account.map(NonNull::from));
    let _restore = Restore(CURRENT.try_with(replace).unwrap_or(None));
    work()
}

#[inline(always)]
pub(super) fn is_entered() -> bool {
    CURRENT.try_with(Cell::get).is_ok_and(|entered| entered.is_some())
}

#[inline(always)]
pub(super) fn with<R>(work: impl FnOnce(Option<&Handle<SystemStorage>>) -> R) -> R {
    let entered = CURRENT.try_with(Cell::get).unwrap_or(None);
    // SAFETY: the call to `enter` that borrowed the handle is further up this thread's stack.
    work(entered.map(|handle| unsafe { handle.as_ref() }))
}
