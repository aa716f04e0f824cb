//! Limits that never refuse, for the pool behind a global allocator.
//!
//! A refusal there would abort the program. So a request that does not fit *overdraws* its account, and later quotas
//! wait for that. The budget still bounds idle pages, which are released after any growth that passes it.
//!
//! A free there can come from any code, such as a runtime that holds its scheduler's lock. So it never runs a waker
//! itself, and wakes a thread of the pool's instead.

use super::{caches::Caches, core::Core, handle::Handle, metadata, timer::no_thread};
use crate::{
    account::{Account, Charge, NO_BUDGET_YET},
    base::{
        containers::OnceBox,
        error::AllocError,
        settings::RETRIES,
        sync::{Worker, yield_now},
    },
    storage::Storage,
};

#[derive(Default)]
pub(super) struct SoftLimits {
    /// It grants the waiters for which a free has made room, and starts with the first wait.
    granter: OnceBox<Worker>,
}

impl SoftLimits {
    /// For a caller that has a handle, before it joins the queue.
    pub(super) fn start_granter<S: Storage>(&self, core: &Core<S>) -> Result<(), AllocError> {
        let start = || {
            // A handle would keep the pool open.
            let pin = core.pin();
            let grant = move || {
                if let Some(handle) = Handle::upgrade(pin.core()) {
                    pin.core().queue().serve_due(&handle);
                }
            };
            Worker::start(grant).map_err(|error| no_thread("grants quotas", &error))
        };
        self.granter.get_or_fill(start).map(drop)
    }

    pub(super) fn wake_granter(&self) {
        if let Some(granter) = self.granter.get() {
            granter.wake();
        }
    }

    pub(super) fn stop_granter(&self) {
        if let Some(granter) = self.granter.get() {
            granter.stop();
        }
    }

    /// For the child of a `fork`, in which the thread is gone.
    #[allow(unsafe_code)]
    pub(super) fn forget_granter(&self) {
        // SAFETY: it is never dropped.
        std::mem::forget(unsafe { self.granter.take() });
    }
}

/// Charges `account` for `bytes`, even if a limit has no room for them. It waits for no other thread.
pub(super) fn charge<'a, S: Storage>(
    caches: &Caches<'_, S>,
    account: &'a Account,
    bytes: u64,
) -> Charge<'a> {
    if bytes == 0 {
        return Charge::take_over(account, 0);
    }
    let full = match account.try_charge(bytes) {
        Ok(charge) => return charge,
        Err(full) => full,
    };
    // Loans are in use by nobody, so they must not be what overdraws an account.
    let _hold = full.limit().hold();
    caches.recall_loans(full, false);
    account.force_charge(bytes)
}

impl<S: Storage> Handle<S> {
    /// Changes the budget of a pool with soft limits.
    pub(crate) fn set_soft_budget(&self, bytes: u64) {
        let (core, root) = (self.core(), self.core().root());
        let _hold = root.limit().hold();
        // Threads have taken vast reservations while there was no budget.
        core.caches().recall_loans(root, true);
        core.queue().set_budget(self, bytes.min(NO_BUDGET_YET));
        core.pages().budget().set_soft_max_bytes(bytes);
        self.release_above_soft_budget();
    }

    /// Releases the idle pages for which the budget has no room. New pages take memory only once they are written,
    /// so it is soon enough to do this before they are handed out.
    pub(crate) fn release_above_soft_budget(&self) {
        let (caches, pages) = (self.core().caches(), self.pages());
        if pages.budget().soft_max_bytes() >= NO_BUDGET_YET {
            return;
        }
        let metadata_bytes = metadata::unpaid_bytes(&caches) + metadata::uncharged_bytes(&caches);
        let max_bytes = pages.budget().soft_max_bytes().saturating_sub(metadata_bytes);
        for _ in 0..RETRIES {
            if pages.budget().reserved() <= max_bytes {
                return;
            }
            self.core().supply().release_above(max_bytes);
            if pages.budget().reserved() <= max_bytes.max(self.padded_bytes()) {
                return;
            }
            // Idle pages are left, in the cache of a thread that was using it.
            yield_now();
        }
    }

    /// By how much the account is over its own limit.
    pub(super) fn overdraft_bytes(&self) -> u64 {
        let limit = self.account().limit();
        if limit.overdraft_bytes() > 0 && limit.has_loans() {
            let _hold = limit.hold();
            self.core().caches().recall_loans(self.account(), false);
        }
        limit.overdraft_bytes()
    }

    /// Whether a request through this account, or one below it, has ever overdrawn a limit.
    pub(crate) fn has_overdrawn(&self) -> bool {
        self.account().counts().overdrafts.get() > 0
    }

    /// The most that a child or a quota has been charged for buffers at once.
    pub(crate) fn peak_bytes(&self) -> u64 {
        self.account().counts().peak_page_bytes.get()
    }
}
