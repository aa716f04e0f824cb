//! A counted pointer to a pool and one of its accounts. While there is any, the pool is open.

#![allow(unsafe_code)]

use std::{mem::ManuallyDrop, ptr::NonNull};

use super::{
    core::{Core, Pin, Reference},
    metadata,
    raw::RawAllocation,
    recall::with_recall,
    refusal::refuse,
    room, whole_segments,
};
use crate::{
    account::{Account, Charge, Kind},
    base::{error::AllocError, settings::MAX_PREPAID_DEPTH},
    pages::{Pages, Tenant},
    storage::Storage,
    threads::QuickSlot,
};

pub(crate) struct Handle<S: Storage> {
    core: NonNull<Core<S>>,
    account: NonNull<Account>,
    /// The pool's index in each thread's table of states. It is `NONE` for a child or a quota, so the inlined
    /// hits always fail for them.
    slot: QuickSlot,
    /// The same index, for the hits of a child or a quota. It is `NONE` for the root, and for an account that
    /// takes whole segments and so nothing from a thread's cache.
    account_slot: QuickSlot,
}

// SAFETY: a pool is shared through atomics and the protocols of its layers, and a storage and its segments
// are `Send + Sync`.
unsafe impl<S: Storage> Send for Handle<S> {}
// SAFETY: as above.
unsafe impl<S: Storage> Sync for Handle<S> {}

impl<S: Storage> Handle<S> {
    /// The first handle to a new pool, which records its first `max_events` if there is such a number.
    pub(crate) fn new(pages: Pages<S>, max_events: Option<u64>) -> Result<Self, AllocError> {
        Ok(Self::first(Core::new(pages, max_events, false)?))
    }

    /// The same, for a pool with [soft limits](super::soft).
    pub(crate) fn with_soft_limits(
        pages: Pages<S>,
        max_events: Option<u64>,
    ) -> Result<Self, AllocError> {
        Ok(Self::first(Core::new(pages, max_events, true)?))
    }

    fn first(core: NonNull<Core<S>>) -> Self {
        // SAFETY: the pool was made with this handle.
        Self::to_root(unsafe { core.as_ref() })
    }

    /// A handle to the root, unless the pool has closed.
    pub(super) fn upgrade(core: &Core<S>) -> Option<Self> {
        core.try_add_handle().then(|| Self::to_root(core))
    }

    /// For a caller that has counted the handle.
    fn to_root(core: &Core<S>) -> Self {
        Self {
            core: core.as_ptr(),
            account: core.root().into(),
            slot: core.quick_slot(),
            account_slot: QuickSlot::NONE,
        }
    }

    pub(crate) fn child(
        &self,
        name: String,
        min_bytes: u64,
        max_bytes: u64,
    ) -> Result<Self, AllocError> {
        let (core, parent) = (self.core(), self.account());
        if min_bytes > max_bytes {
            return Err(AllocError::InvalidConfig("a child's minimum is above its cap"));
        }
        let refuse = |refusal| refuse(core, parent, min_bytes, min_bytes, refusal);
        metadata::settle(core, parent).map_err(refuse)?;
        let mut charge = Charge::take_over(parent, 0);
        if min_bytes > 0 {
            self.check_nesting()?;
            charge =
                with_recall(&core.caches(), || parent.try_charge(min_bytes)).map_err(refuse)?;
        }
        // Safe code cannot read what a global allocator hands out, so its tenants need no clearing.
        let tenant =
            if core.soft_limits().is_some() { Tenant::ROOT } else { self.pages().new_tenant()? };
        let kind = Kind::Child { name, tenant, min_bytes };
        let child = self.adopt(core.accounts().open(parent, kind, max_bytes)?);
        charge.keep(min_bytes);
        Ok(child)
    }

    /// Whether one more quota or minimum may be made below this account.
    pub(super) fn check_nesting(&self) -> Result<(), AllocError> {
        if self.account().prepaid_depth() >= MAX_PREPAID_DEPTH {
            return Err(AllocError::InvalidConfig("quotas and minimums nest at most 256 deep"));
        }
        Ok(())
    }

    /// The handle that an account of this pool was opened with.
    pub(super) fn adopt(&self, account: &Account) -> Self {
        self.core().add_handle();
        self.uncounted(account)
    }

    /// Runs `work` with a handle to the child or quota that `raw` is charged to, or else with this one. It is a
    /// handle to the root of the same pool.
    pub(crate) fn with_payer<R>(&self, raw: &RawAllocation<S>, work: impl FnOnce(&Self) -> R) -> R {
        match raw.account().filter(|account| !account.is_root()) {
            // The allocation keeps the account alive, though it may have closed.
            Some(account) => work(&ManuallyDrop::new(self.uncounted(account))),
            None => work(self),
        }
    }

    #[inline(always)]
    pub(crate) fn is_root(&self) -> bool {
        self.account().is_root()
    }

    #[inline(always)]
    pub(crate) fn has_the_pool_of(&self, other: &Self) -> bool {
        self.core == other.core
    }

    /// For a child or a quota of this pool.
    fn uncounted(&self, account: &Account) -> Self {
        Self {
            core: self.core,
            account: account.into(),
            slot: QuickSlot::NONE,
            account_slot: if account.has_own_segments() {
                QuickSlot::NONE
            } else {
                self.core().quick_slot()
            },
        }
    }

    #[inline(always)]
    pub(super) fn core(&self) -> &Core<S> {
        // SAFETY: a pool lives while it has a handle.
        unsafe { self.core.as_ref() }
    }

    #[inline(always)]
    pub(super) fn account(&self) -> &Account {
        // SAFETY: an account's handles have a reference to it.
        unsafe { self.account.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn slot(&self) -> QuickSlot {
        self.slot
    }

    #[inline(always)]
    pub(super) fn account_slot(&self) -> QuickSlot {
        self.account_slot
    }

    #[inline(always)]
    pub(crate) fn pages(&self) -> &Pages<S> {
        self.core().pages()
    }

    /// The size of the segment that the calling thread's runs would get next, unless one needs more.
    #[cfg_attr(not(any(feature = "wgpu-30", feature = "wgpu-31", loom)), allow(dead_code))]
    pub(crate) fn next_segment_bytes(&self) -> u64 {
        self.pages().segment_bytes(self.core().caches().own_arena(), self.account().tenant())
    }

    /// Closes an account whose last handle has gone, and those above it that it alone kept open. `self` is
    /// another handle to the pool. The account may be freed here, which is why it comes as a pointer.
    ///
    /// # Safety
    ///
    /// The caller has dropped that last handle.
    unsafe fn close_accounts(&self, first: NonNull<Account>) {
        // SAFETY: the reference that its handles had keeps it alive.
        let mut account = unsafe { first.as_ref() };
        loop {
            // SAFETY: the account's handles had this reference.
            let reference = unsafe { Reference::<S>::take_over(account) };
            // A cached block would keep the account alive for ever.
            self.core().caches().stop_caching(account);
            if account.is_prepaid() {
                self.core().queue().close(self, account);
            }
            account = account.parent().expect("it is not the root");
            // The parent still counts a handle for it, and so outlives this.
            drop(reference);
            if account.is_root() || !account.drop_handle() {
                return self.release_above_cap();
            }
        }
    }
}

impl<S: Storage> Clone for Handle<S> {
    fn clone(&self) -> Self {
        self.core().add_handle();
        self.account().add_handle();
        Self { ..*self }
    }
}

impl<S: Storage> Drop for Handle<S> {
    fn drop(&mut self) {
        if self.account().is_root() {
            // SAFETY: the handle ends here.
            return unsafe { Core::drop_handle(self.core) };
        }
        // What is left drops as a handle to the root, even if the storage panics.
        let rest = Self::to_root(self.core());
        if self.account().drop_handle() {
            // SAFETY: that was the last handle.
            unsafe { rest.close_accounts(self.account) };
        }
    }
}

/// Giving memory back. These act on the whole pool, whichever account the handle is to.
impl<S: Storage> Handle<S> {
    /// Gives every idle page back to the storage, and returns their bytes.
    pub(crate) fn trim(&self) -> u64 {
        self.core().supply().trim()
    }

    /// Releases idle memory until `idle_bytes` are left, and returns how much went.
    pub(crate) fn trim_to(&self, idle_bytes: u64) -> u64 {
        self.core().supply().trim_to(idle_bytes)
    }

    /// Releases the memory that no request has used since the last call.
    pub(crate) fn decay(&self) {
        self.core().supply().decay();
    }

    /// Releases the idle pages for which the idle cap has no room.
    pub(crate) fn release_above_cap(&self) {
        let caches = self.core().caches();
        room::release_above_cap(&caches);
        whole_segments::settle(&caches);
    }

    /// Releases the idle pages for which the budget has no room, after its overhead has risen.
    #[cfg(any(feature = "wgpu-30", feature = "wgpu-31"))]
    pub(crate) fn release_above_budget(&self) {
        self.core().supply().release_above_budget();
        whole_segments::settle(&self.core().caches());
    }

    /// Gives back all idle memory and free address space, if that could let the system serve somebody
    /// else's request for `bytes`. Says whether any went.
    pub(crate) fn make_way_for(&self, bytes: u64) -> bool {
        let pages = self.pages();
        if bytes > pages.geometry().max_segment_bytes
            || !pages.could_serve_after_a_trim(bytes, self.padded_bytes())
        {
            return false;
        }
        let has_released = self.trim() > 0;
        let _flight = self.core().caches().in_flight.enter();
        pages.unmap_free(0) || has_released
    }

    /// The bytes of the pool's live buffers, with their padding.
    pub(crate) fn padded_bytes(&self) -> u64 {
        self.core().supply().padded_bytes()
    }

    /// The bytes that the whole pool has reserved for no live buffer.
    #[cfg(any(feature = "wgpu-30", feature = "wgpu-31"))]
    pub(crate) fn idle_bytes(&self) -> u64 {
        self.pages().budget().reserved().saturating_sub(self.padded_bytes())
    }

    /// The most that the pool has needed lately.
    pub(crate) fn peak_need_bytes(&self) -> u64 {
        self.core().retention().peak_need_bytes()
    }
}

/// Keeps a pool as it is, open or closed, during a slow path that began without a handle.
pub(super) enum KeepAlive<S: Storage> {
    Open(Handle<S>),
    Closed(Pin<S>),
}

impl<S: Storage> KeepAlive<S> {
    /// For a caller that keeps the pool alive until this returns.
    pub(super) fn new(core: &Core<S>) -> Self {
        match Handle::upgrade(core) {
            Some(handle) => Self::Open(handle),
            None => Self::Closed(core.pin()),
        }
    }

    /// Ends a slow path that may have left pages idle. That may free the pool.
    pub(super) fn finish(self) {
        match self {
            Self::Open(handle) => {
                handle.core().caches().offer_own_loan();
                handle.release_above_cap();
            }
            Self::Closed(pin) => _ = pin.core().pages().trim(),
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use crate::Pool;

    /// Without the timer, whose hold on the cache can turn a request at that moment into a miss.
    #[test]
    fn what_is_needed_between_all_decays_stays() {
        let pool = Pool::new();
        drop(pool.scratch(100 << 18));
        for _ in 0..5 {
            drop([1, 2, 3].map(|mib| pool.scratch(mib << 18).unwrap()));
            pool.0.decay();
        }
        assert_eq!((pool.stats().reserved_bytes, pool.stats().misses), (6 << 20, 1));
    }
}
