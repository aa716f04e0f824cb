//! Bytes that the root has been charged for, and that one thread may spend on runs of the pool itself.
//!
//! Freeing such a run adds its bytes to the thread's reservation instead of refunding them, and the next
//! allocation takes them from there. So the pair writes nothing that other threads write.
//!
//! An open reservation is a loan from the root. It also covers the thread's bins, whose blocks keep slabs
//! open. A thread whose reservation is closed keeps nothing that is charged.

use super::{
    limit::{NO_BUDGET_YET, UNLIMITED},
    record::Account,
};

/// What a thread reserves at a time while there is no budget yet, so that it hardly ever has to ask again.
const VAST_BYTES: u64 = 1 << 40;

#[repr(C)]
pub(crate) struct Reservation {
    /// A whole number of pages.
    bytes: u64,
    is_open: bool,
}

impl Reservation {
    pub(crate) const CLOSED: Self = Self { bytes: 0, is_open: false };

    #[inline(always)]
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    /// Pays for a run, out of at least as many bytes.
    #[inline(always)]
    pub(crate) fn spend(&mut self, bytes: u64) {
        self.bytes -= bytes;
    }

    /// Takes over the charge for a run that is freed. The reservation is open.
    #[inline(always)]
    pub(crate) fn add(&mut self, bytes: u64) {
        self.bytes = self.bytes.wrapping_add(bytes);
    }

    /// Ends the charge for a run that goes to another thread's cache. With any limit, the reservation is open.
    pub(crate) fn refund(&mut self, root: &Account, bytes: u64) {
        if root.limit().max_bytes() == NO_BUDGET_YET {
            // Nobody is short of them, and this spares a write that all threads share.
            self.add(bytes);
        } else {
            root.refund_quietly(root.page_cost(bytes));
        }
    }

    /// Opens a closed reservation, unless the root has a hold. If pages cost nothing, it starts full.
    pub(crate) fn open(&mut self, root: &Account) {
        self.is_open = root.start_loan();
        if self.is_open && pages_cost_nothing(root) {
            self.bytes = UNLIMITED;
        }
    }

    /// Counts an open reservation as a loan again, after the root has forgotten them all.
    pub(crate) fn count_again(&self, root: &Account) {
        if self.is_open {
            root.start_loan();
        }
    }

    /// For the reservation of a thread that a `fork` has stopped in a critical section. What the thread had is lost, but a
    /// budget that is set later must not count the vast rest.
    pub(crate) fn refund_if_vast(&self, root: &Account) {
        if root.limit().max_bytes() == NO_BUDGET_YET {
            root.refund_quietly(self.bytes);
        }
    }

    /// Gives up as much of `bytes` as there is, for the caller to spend or refund.
    pub(crate) fn withdraw(&mut self, root: &Account, bytes: u64) -> u64 {
        if pages_cost_nothing(root) {
            // Runs that other threads free would otherwise use it up in the end.
            self.bytes = if self.is_open { UNLIMITED } else { 0 };
            return bytes;
        }
        let is_unbounded = root.limit().max_bytes() == NO_BUDGET_YET;
        if self.bytes < bytes && self.is_open && is_unbounded && root.limit().try_charge(VAST_BYTES)
        {
            self.bytes += VAST_BYTES;
        }
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        bytes
    }

    /// Ends the loan, for a thread whose bins are empty.
    pub(crate) fn close(&mut self, root: &Account) {
        if self.is_open {
            root.refund_quietly(root.page_cost(self.bytes));
            root.end_loan();
            *self = Self::CLOSED;
        }
    }
}

/// Whether the root's pages count against no limit.
fn pages_cost_nothing(root: &Account) -> bool {
    !root.is_limited() || root.pays_for_segments()
}
