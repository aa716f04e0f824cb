//! Making a pool fit for use in the child of a `fork`, where all other threads have stopped for ever.
//!
//! The lock-free parts need nothing. What a stopped thread was holding stays lost, but nobody may wait for it.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::core::Core;
use crate::{pages::Address, storage::Storage, threads::ThreadData};

/// # Safety
///
/// `pool` is a `Core<S>`, and the process has one thread.
pub(super) unsafe fn repair<S: Storage>(pool: NonNull<()>) {
    // SAFETY: the caller's promise.
    let core = unsafe { Core::<S>::at(Address(pool.as_ptr().cast())) };
    let caches = core.caches();
    // Nothing in a closed pool waits.
    if !caches.is_open {
        return;
    }
    core.timer().forget_thread();
    if let Some(soft_limits) = core.soft_limits() {
        soft_limits.forget_granter();
    }
    // SAFETY: there is no other thread.
    let has_lost_a_cache = unsafe {
        caches.unowned.forget_readers();
        caches.accounts.forget_other_threads();
        core.queue().forget_waiters();
        caches.threads.forget_owners(
            |whole: &mut ThreadData| whole.reservation.count_again(core.root()),
            |lost: &ThreadData| lost.reservation.refund_if_vast(core.root()),
        )
    };
    caches.in_flight.forget_other_threads(has_lost_a_cache);
}
