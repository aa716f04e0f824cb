//! The paths that matter most: a request that cached memory serves, and a free that only caches it again.
//!
//! For the pool itself, neither makes an atomic read-modify-write or writes what another thread writes. A
//! block's path is inlined. A run's is one call, so that the inlined code stays small.
//!
//! For a child or a quota, a run takes the same path between a few atomic adds on the account. A block comes
//! from the account's own slabs.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::{
    core::Core,
    free::{self, keep_block, keep_root_run},
    handle::Handle,
    raw::{Packed, Parts, RawAllocation, tag},
};
use crate::{
    base::{error::AllocError, settings::BLOCK_BYTES},
    front_end::LiveRun,
    pages::{Address, Scope, Tenant},
    storage::Storage,
    threads::{CriticalSection, QuickSlot, ThreadData, ThreadState},
};

impl<S: Storage> Handle<S> {
    /// `len` elements of `element_bytes` from the thread's cache, if this is a handle to the root. A request
    /// that is empty or too large always fails here, so the caller need check the size only after a miss.
    #[inline(always)]
    pub(crate) fn hit(&self, len: u64, element_bytes: u64) -> Option<RawAllocation<S>> {
        self.hit_in(
            len,
            element_bytes,
            self.slot(),
            #[inline(always)]
            || self.slot().enter(),
        )
    }

    /// A run of `bytes`, which is not zero, from the thread's cache, for a handle to any account.
    #[inline(always)]
    pub(crate) fn hit_run(&self, bytes: u64) -> Option<RawAllocation<S>> {
        let Some(section) = self.slot().enter() else { return self.account_run(bytes) };
        Some(RawAllocation::of_run(take_run(section, bytes, self.core(), Root)?, self.slot()))
    }

    /// A hit for the root, in the critical section that `enter` starts.
    #[inline(always)]
    pub(super) fn hit_in<'a>(
        &self,
        len: u64,
        element_bytes: u64,
        slot: QuickSlot,
        enter: impl FnOnce() -> Option<CriticalSection<'a>>,
    ) -> Option<RawAllocation<S>> {
        // Zero wraps, and so is no block.
        if len.wrapping_sub(1) < BLOCK_BYTES.checked_div(element_bytes)? {
            let (bytes, mut section) = (len * element_bytes, enter()?);
            let class =
                self.core().class_table().class((len - 1) * element_bytes + (element_bytes - 1));
            let block = section.with_quickly(|data| data.cache.bins().pop(class))?;
            section.tally().block_hit(class, bytes);
            Some(RawAllocation::of_block(block, class, bytes, slot))
        } else {
            let bytes = len.checked_mul(element_bytes)?;
            Some(RawAllocation::of_run(take_root_run(enter()?, bytes, self.core())?, slot))
        }
    }

    /// Serves a request of `bytes`, which is not zero, that [`hit`](Self::hit) could not. Says from which offset on
    /// the memory is known to be zero.
    #[inline(always)]
    pub(crate) fn account_hit_or_miss(&self, bytes: u64) -> Result<(Packed<S>, u64), AllocError> {
        let is_small = bytes <= self.core().classes().max_packed_bytes();
        match if is_small { self.account_block(bytes) } else { self.account_run(bytes) } {
            Some(raw) => Ok((raw.packed(), bytes)),
            None => self.miss_anywhere(bytes),
        }
    }

    /// A block of an open slab, if this is a handle to a child or a quota.
    #[inline(always)]
    fn account_block(&self, bytes: u64) -> Option<RawAllocation<S>> {
        // The critical section is only for the thread's counters.
        let (section, account) = (self.account_slot().enter()?, self.account());
        let class = self.core().classes().class_of(bytes);
        let block = account.blocks()?.take(class)?;
        section.tally().block_hit(class, bytes);
        account.count_allocation(bytes, None, false);
        Some(RawAllocation::of_account_block(block, class, bytes, self.account_slot()))
    }

    /// A run from the thread's cache, if this is a handle to a child or a quota.
    #[inline(always)]
    fn account_run(&self, bytes: u64) -> Option<RawAllocation<S>> {
        let (core, account, slot) = (self.core(), self.account(), self.account_slot());
        if slot == QuickSlot::NONE {
            return None;
        }
        // Rounds up to whole pages. On overflow this gives zero, and `take_run` then finds nothing.
        let run_bytes = ((bytes - 1) | (core.pages().geometry().page_bytes - 1)).wrapping_add(1);
        let charge = account.try_charge_quickly(run_bytes).ok()?;
        let mut run =
            take_run(slot.enter()?, bytes, core, Charged { run_bytes, tenant: account.tenant() })?;
        charge.keep(run_bytes);
        // In a quota, an offset could cost the buffer a page more than was promised, if it grows.
        if account.is_in_a_quota() {
            run.remove_offset();
        }
        account.retain();
        account.count_allocation(bytes, Some(run_bytes), false);
        Some(RawAllocation::of_account_run(run, account, slot))
    }
}

/// Who pays for a run from the thread's cache.
trait Payer: Copy {
    fn tenant(self) -> Tenant;
    /// The largest run that it can pay for.
    fn max_bytes(self, data: &ThreadData) -> u64;
    fn pay(self, data: &mut ThreadData, run_bytes: u64);
}

/// The root pays out of the thread's reservation.
#[derive(Clone, Copy)]
struct Root;

impl Payer for Root {
    #[inline(always)]
    fn tenant(self) -> Tenant {
        Tenant::ROOT
    }

    #[inline(always)]
    fn max_bytes(self, data: &ThreadData) -> u64 {
        data.reservation.bytes()
    }

    #[inline(always)]
    fn pay(self, data: &mut ThreadData, run_bytes: u64) {
        data.reservation.spend(run_bytes);
    }
}

/// A child or a quota has been charged already.
#[derive(Clone, Copy)]
struct Charged {
    run_bytes: u64,
    tenant: Tenant,
}

impl Payer for Charged {
    #[inline(always)]
    fn tenant(self) -> Tenant {
        self.tenant
    }

    #[inline(always)]
    fn max_bytes(self, _: &ThreadData) -> u64 {
        self.run_bytes
    }

    #[inline(always)]
    fn pay(self, _: &mut ThreadData, _: u64) {}
}

#[inline(never)]
fn take_root_run<S: Storage>(
    section: CriticalSection<'_>,
    bytes: u64,
    core: &Core<S>,
) -> Option<LiveRun> {
    take_run(section, bytes, core, Root)
}

/// A run from the thread's cache, which holds no bytes of another tenant.
#[inline(always)]
fn take_run<S: Storage>(
    mut section: CriticalSection<'_>,
    bytes: u64,
    core: &Core<S>,
    payer: impl Payer,
) -> Option<LiveRun> {
    let last = section
        .with_quickly(|data| data.cache.take_last(bytes, payer.max_bytes(data), payer.tenant()));
    match last {
        Some((run, run_bytes)) => {
            pay_and_count(&mut section, payer, run_bytes, bytes);
            Some(run)
        }
        None if core.pages().has_tenants() => search_among_tenants(section, bytes, core, payer),
        None => search(section, bytes, payer),
    }
}

/// Apart, so that the quicker path does not pay for its registers.
#[inline(never)]
fn search(mut section: CriticalSection<'_>, bytes: u64, payer: impl Payer) -> Option<LiveRun> {
    let (run, run_bytes) = section.with_quickly(|data| {
        data.cache.take_fitting(bytes, payer.max_bytes(data), payer.tenant())
    })?;
    pay_and_count(&mut section, payer, run_bytes, bytes);
    Some(run)
}

/// Like [`search`], where another tenant may have had the pages.
#[inline(never)]
fn search_among_tenants<S: Storage>(
    mut section: CriticalSection<'_>,
    bytes: u64,
    core: &Core<S>,
    payer: impl Payer,
) -> Option<LiveRun> {
    let (pages, tenant) = (core.pages(), payer.tenant());
    if !pages.is_on_host() {
        let suits = |segment| pages.suits(segment, Scope::of(tenant));
        let run = section
            .with(|data| data.cache.take_where(bytes, payer.max_bytes(data), tenant, suits))?;
        pay_and_count(&mut section, payer, run.bytes(), bytes);
        return Some(run);
    }
    // `search` ends the critical section, so clearing the pages does not hold up a flusher.
    let run = search(section, bytes, payer)?;
    // SAFETY: the run is this thread's. After an error it is never freed.
    unsafe { pages.hand_over(run.start(), run.bytes(), u64::MAX, tenant) }.ok()?;
    Some(run)
}

#[inline(always)]
fn pay_and_count(
    section: &mut CriticalSection<'_>,
    payer: impl Payer,
    run_bytes: u64,
    requested_bytes: u64,
) {
    section.with_quickly(|data| payer.pay(data, run_bytes));
    section.tally().run_hit(run_bytes, requested_bytes);
}

impl<S: Storage> Drop for RawAllocation<S> {
    /// It makes one call at most, or the compiler would not inline it into the code that drops a buffer.
    #[inline(always)]
    fn drop(&mut self) {
        let (mut parts, mut thread) = (self.parts(), None);
        if let Some(mut section) = self.slot().enter() {
            // SAFETY: the allocation ends here.
            if !unsafe { keep_block(&mut section, parts) } {
                thread = Some(section.into_raw());
            } else if let Some(flagged) = section.leave_after_free() {
                parts.tag = tag::DETACHED;
                thread = Some(flagged);
            } else {
                return;
            }
        }
        let Parts { record, address, detail, tag } = parts;
        // SAFETY: the allocation ends here, and `thread` is what that function asks for.
        unsafe { finish_drop::<S>(thread, record, address, detail, tag) };
    }
}

/// The rest of a drop. The allocation's [`Parts`] come one by one, so that they stay in registers.
///
/// # Safety
///
/// The allocation ends here. `thread` is the calling thread's state, or `None` if `drop` could not enter a
/// critical section. With `Some`, that section is still open, unless the tag is `DETACHED`. Then `drop` has freed
/// a block, and asks only for [`ThreadState::empty_if_closed`].
#[inline(never)]
unsafe fn finish_drop<S: Storage>(
    thread: Option<NonNull<ThreadState>>,
    record: NonNull<()>,
    address: Address,
    detail: u32,
    tag: u8,
) {
    // SAFETY: the caller's promises.
    unsafe {
        match thread {
            Some(thread) if tag == tag::RUN => {
                let run = Parts { record, address, detail, tag }.run();
                if keep_root_run(CriticalSection::from_raw(thread), run).is_err() {
                    free::free_slowly::<S>(record, address, detail, tag);
                }
            }
            Some(thread) => finish_other_drop::<S>(thread, record, address, detail, tag),
            None => free::free_slowly::<S>(record, address, detail, tag),
        }
    }
}

/// Apart, so that a run of the root pays for neither its choices nor its registers.
///
/// # Safety
///
/// As for [`finish_drop`].
#[inline(never)]
unsafe fn finish_other_drop<S: Storage>(
    thread: NonNull<ThreadState>,
    record: NonNull<()>,
    address: Address,
    detail: u32,
    tag: u8,
) {
    // SAFETY: the caller's promises.
    unsafe {
        if tag == tag::ACCOUNT_RUN {
            free::free_account_run::<S>(thread, record);
        } else if tag == tag::DETACHED {
            ThreadState::empty_if_closed(thread);
        } else if tag >= tag::ACCOUNT_BLOCK {
            free::free_account_block::<S>(thread, record, address, detail, tag);
        } else {
            drop(CriticalSection::from_raw(thread));
            free::free_slowly::<S>(record, address, detail, tag);
        }
    }
}
