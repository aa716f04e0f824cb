//! Freeing: into the thread's cache if it has room, and otherwise past it.
//!
//! Memory is freed before its account is refunded. A quota that is granted those bytes then finds them.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use super::{
    caches::{Caches, owner_of},
    core::{Core, Reference},
    handle::KeepAlive,
    in_flight::Flight,
    metadata,
    raw::{Parts, RawAllocation, tag},
    request::Piece,
    room,
};
use crate::{
    account::{Account, Charge},
    front_end::{Block, CLASSES, LiveRun, RunRef},
    pages::Address,
    storage::Storage,
    threads::{CriticalSection, Notice, ThreadData, ThreadState},
};

/// Frees an allocation into the thread's bin, if it is a block of the root and the bin has room.
///
/// # Safety
///
/// If this says `true`, the allocation has ended.
#[inline(always)]
pub(super) unsafe fn keep_block(section: &mut CriticalSection<'_>, parts: Parts) -> bool {
    let class = usize::from(parts.tag);
    if class >= CLASSES {
        return false;
    }
    // SAFETY: the tag is a block's, and the caller's promise.
    let block = unsafe { parts.block() };
    let is_kept = section.with_quickly(|data| data.cache.bins().push(class, block)).is_ok();
    if is_kept {
        section.tally().block_freed(class, parts.detail.into());
    }
    is_kept
}

/// Frees a run of the root into the thread's cache, and its charge into the thread's reservation. The pool may
/// then be gone.
#[inline(always)]
pub(super) fn keep_root_run(mut section: CriticalSection<'_>, run: LiveRun) -> Result<(), LiveRun> {
    if !can_keep(&mut section, &run) || !section.with_quickly(|data| data.reservation.is_open()) {
        return Err(run);
    }
    let run_bytes = run.bytes();
    section.with_quickly(|data| data.reservation.add(run_bytes));
    section.tally().run_freed(run_bytes, run.requested_bytes());
    match section.with_quickly(|data| data.cache.put_last(run, run_bytes)) {
        Some(older) => coalesce_and_end(section, older),
        None => section.end_free(),
    }
    Ok(())
}

/// Apart, so that the quicker path does not pay for its registers.
#[inline(never)]
fn coalesce_and_end(mut section: CriticalSection<'_>, run: LiveRun) {
    section.with_quickly(|data| data.cache.coalesce(run));
    section.end_free();
}

/// Whether a run is of the thread's own cache, and that has room for it.
#[inline(always)]
fn can_keep(section: &mut CriticalSection<'_>, run: &LiveRun) -> bool {
    ptr::addr_eq(run.home().thread.0, section.thread())
        && section.with_quickly(|data| data.cache.has_room(run.bytes()))
}

/// Takes a run away from its child or quota, and returns that account. The caller takes over the run's
/// charge and its reference, which keeps the account and the pool alive.
///
/// # Safety
///
/// The run is of a child or a quota.
#[inline(always)]
unsafe fn leave_account<'a>(run: &LiveRun) -> &'a Account {
    // SAFETY: the run has a reference to its account.
    let account = unsafe { Account::at(run.account()) };
    run.clear_account();
    account
}

/// # Safety
///
/// `record` is that of a run of a child or a quota, which ends here. `thread` is in a critical section.
#[inline(never)]
pub(super) unsafe fn free_account_run<S: Storage>(
    thread: NonNull<ThreadState>,
    record: NonNull<()>,
) {
    // SAFETY: the caller's promises.
    let (mut section, run) = unsafe {
        (CriticalSection::from_raw(thread), LiveRun::from_raw(RunRef::from_ptr(record.cast())))
    };
    if !can_keep(&mut section, &run) {
        drop(section);
        // SAFETY: as above.
        return unsafe { free_account_run_slowly::<S>(run) };
    }
    let (run_bytes, requested_bytes) = (run.bytes(), run.requested_bytes());
    // SAFETY: as above.
    let account = unsafe { leave_account(&run) };
    section.tally().run_freed(run_bytes, requested_bytes);
    account.count_free(requested_bytes, Some(run_bytes));
    let older = section.with_quickly(|data| data.cache.put_last(run, run_bytes));
    // SAFETY: the run had the charge and a reference.
    drop(unsafe {
        // A free during a loan need not tell the queue: before a request waits for the root, the queue ends every loan
        // and flushes those caches anyway.
        if older.is_none() && section.with_quickly(|data| data.reservation.is_open()) {
            refund_run::<S>(section, account.into(), run_bytes)
        } else {
            refund_and_offer_records::<S>(section, older, account.into(), run_bytes)
        }
    });
}

/// Ends the free of a run that is in the thread's cache. Returns the run's reference to its account, for the caller to
/// drop: that may free the account, and the pool with the thread's state, which are all borrowed here. A panic drops it too,
/// which is why the account comes as a pointer.
///
/// # Safety
///
/// The caller has that reference and a charge of `run_bytes`, in a pool of this type.
#[inline(always)]
unsafe fn refund_run<S: Storage>(
    section: CriticalSection<'_>,
    account: NonNull<Account>,
    run_bytes: u64,
) -> Reference<S> {
    let flagged = section.leave_after_free();
    // SAFETY: the caller's promise. The thread owns the state that it has left.
    unsafe {
        let account = account.as_ref();
        account.refund(run_bytes);
        let reference = Reference::take_over(account);
        if let Some(thread) = flagged {
            ThreadState::empty_if_closed(thread);
        }
        reference
    }
}

/// Like [`refund_run`], where there is an `older` run to coalesce, or a waiter may need the cache's unused records.
///
/// # Safety
///
/// As for that function.
#[inline(never)]
unsafe fn refund_and_offer_records<S: Storage>(
    mut section: CriticalSection<'_>,
    older: Option<LiveRun>,
    account: NonNull<Account>,
    run_bytes: u64,
) -> Reference<S> {
    if let Some(older) = older {
        section.with_quickly(|data| data.cache.coalesce(older));
    }
    section.thread().mark_shrinkable();
    // SAFETY: the caller's promise, and the reference keeps the pool alive.
    unsafe {
        let reference = refund_run::<S>(section, account, run_bytes);
        let account = account.as_ref();
        offer_bookkeeping_of(Core::<S>::at(account.pool()), account);
        reference
    }
}

/// Tells the queue of a free that may have left records unused. The root pays for those, and hears nothing of a refund that
/// ends at a quota or a minimum.
#[inline(always)]
fn offer_bookkeeping_of<S: Storage>(core: &Core<S>, account: &Account) {
    if metadata::paid_bytes(core.root()) > 0 && account.limits().all(|it| !it.is_root()) {
        core.accounts().offer_bookkeeping();
    }
}

/// # Safety
///
/// The run is of a child or a quota, in a pool of this type.
#[cold]
#[inline(never)]
unsafe fn free_account_run_slowly<S: Storage>(run: LiveRun) {
    // SAFETY: the caller's promise.
    let (core, account) = unsafe { (Core::<S>::at(run.home().pool), leave_account(&run)) };
    account.count_free(run.requested_bytes(), Some(run.bytes()));
    // SAFETY: the run had this reference.
    let _reference = unsafe { Reference::<S>::take_over(account) };
    let charge = Charge::take_over(account, run.bytes());
    let keep_alive = keep_alive(core);
    free_run_slowly(core, run, charge);
    keep_alive.finish();
    offer_bookkeeping_of(core, account);
}

/// # Safety
///
/// These are the [`Parts`] of a block of a child or a quota, which ends here. `thread` is in a critical section.
#[inline(never)]
pub(super) unsafe fn free_account_block<S: Storage>(
    thread: NonNull<ThreadState>,
    record: NonNull<()>,
    address: Address,
    detail: u32,
    tag: u8,
) {
    let class = usize::from(tag % tag::ACCOUNT_BLOCK);
    // SAFETY: the caller's promises.
    unsafe {
        let section = CriticalSection::from_raw(thread);
        section.tally().block_freed(class, detail.into());
        // The block still keeps the pool alive.
        section.end_free();
        return_to_account::<S>(Block::from_raw(address, record), class, detail.into());
    }
}

/// Frees a block that the thread has counted into its account's cache, or else into its slab.
///
/// # Safety
///
/// The block is of a child or a quota, in a pool of this type.
#[inline(always)]
unsafe fn return_to_account<S: Storage>(block: Block, class: usize, requested_bytes: u64) {
    // SAFETY: the block keeps its account alive until it is freed.
    let account = unsafe { Account::at(block.account()) };
    account.count_free(requested_bytes, None);
    if let Err(block) = account.blocks().expect("it has a block").slot(class).cache(block) {
        // SAFETY: the caller's promise.
        unsafe { free_to_account_slab::<S>(block) };
    }
}

/// Frees a block into its slab, and refunds the slab if that empties it.
///
/// # Safety
///
/// As for [`return_to_account`].
#[inline(never)]
unsafe fn free_to_account_slab<S: Storage>(block: Block) {
    // SAFETY: the block keeps its account alive, and the account keeps its pool alive.
    let account = unsafe { Account::at(block.account()) };
    // SAFETY: as above, and the caller's promise.
    let core = unsafe { Core::<S>::at(account.pool()) };
    // Once the block is free, another thread may retire its slab and drop the slab's reference.
    let _reference = Reference::new(core, account);
    let emptied_bytes = core.caches().free_to_slabs(account, [block]);
    if emptied_bytes > 0 {
        account.refund(emptied_bytes);
        offer_bookkeeping_of(core, account);
        KeepAlive::new(core).finish();
    }
}

/// Frees any allocation that the quick paths could not.
///
/// # Safety
///
/// These are the [`Parts`] of an allocation, which ends here.
#[cold]
#[inline(never)]
pub(super) unsafe fn free_slowly<S: Storage>(
    record: NonNull<()>,
    address: Address,
    detail: u32,
    tag: u8,
) {
    let parts = Parts { record, address, detail, tag };
    // SAFETY: the caller's promise.
    let allocation = unsafe { RawAllocation::<S>::view(parts) };
    // SAFETY: the allocation keeps the pool alive until it is freed, and a `KeepAlive` after that.
    let Some((core, account)) = (unsafe { allocation.home() }) else { return };
    let Some(piece) = allocation.piece() else {
        // SAFETY: an empty allocation has this reference.
        return drop(unsafe { Reference::<S>::take_over(account) });
    };
    allocation.log_freed(core);

    match piece {
        Piece::Block { block, class } if !account.is_root() => {
            // As in `keep_alive`.
            core.threads().empty_own_if_closed();
            core.threads().tally().block_freed(class, detail.into());
            // SAFETY: the block is of a child or a quota.
            unsafe { return_to_account::<S>(block, class, detail.into()) };
        }
        // SAFETY: so is the run.
        Piece::Run(run) if !account.is_root() => unsafe { free_account_run_slowly::<S>(run) },
        // These two may be hits after all, for a thread that needs a real fence or has very many pools.
        Piece::Block { block, class } => {
            if let Some(mut section) = core.threads().enter()
                // SAFETY: the allocation ends here.
                && unsafe { keep_block(&mut section, parts) }
            {
                return section.end_free();
            }
            core.threads().tally().block_freed(class, detail.into());
            let keep_alive = keep_alive(core);
            free_root_block_slowly(core, block, class);
            keep_alive.finish();
        }
        Piece::Run(run) => {
            let result = match (core.threads().enter(), owner_of(&run)) {
                (Some(section), Some(owner)) if ptr::eq(owner, section.thread()) => {
                    keep_root_run(section, run).map_err(Unsent::Charged)
                }
                // SAFETY: the run is of this pool.
                (Some(section), Some(_)) => unsafe { send_root_run::<S>(section, run) },
                _ => Err(Unsent::Charged(run)),
            };
            let Err(unsent) = result else { return };
            let keep_alive = keep_alive(core);
            match unsent {
                Unsent::Charged(run) => {
                    let charge = Charge::take_over(account, account.page_cost(run.bytes()));
                    free_run_slowly(core, run, charge);
                }
                Unsent::Refunded(run, _flight) => {
                    free_run_slowly(core, run, Charge::take_over(account, 0));
                }
            }
            keep_alive.finish();
        }
    }
}

/// A run of the root that has yet to be freed.
enum Unsent<'a> {
    Charged(LiveRun),
    /// No account is charged for it any more, so the thread counts as in flight until it has been freed.
    Refunded(LiveRun, Flight<'a>),
}

/// Puts a run of the root on another thread's remote-free list, if that needs no handle. The pool may then be gone.
///
/// # Safety
///
/// The run is of a pool of this type, and belongs to a cache. If the error has a [`Flight`], the caller keeps the
/// pool alive until it has dropped that.
unsafe fn send_root_run<'a, S: Storage>(
    mut section: CriticalSection<'_>,
    run: LiveRun,
) -> Result<(), Unsent<'a>> {
    // SAFETY: the run keeps the pool alive until it is sent.
    let core = unsafe { Core::<S>::at(run.home().pool) };
    let has_loan = section.with_quickly(|data| data.reservation.is_open());
    if core.pages().limits().max_idle_bytes.is_some() || (core.root().is_limited() && !has_loan) {
        return Err(Unsent::Charged(run));
    }
    // The refund has to come first here, while there is still a pool. A quota that is granted these bytes
    // before the run has arrived waits for it.
    let (run_bytes, requested_bytes) = (run.bytes(), run.requested_bytes());
    section.with_quickly(|data| data.reservation.refund(core.root(), run_bytes));
    let list = owner_of(&run).expect("it belongs to a cache").remote_frees();
    if let Err(run) = list.push(run, Notice::None) {
        return Err(Unsent::Refunded(run, core.caches().in_flight.enter()));
    }
    section.tally().run_freed(run_bytes, requested_bytes);
    section.end_free();
    Ok(())
}

/// A piece that goes to its slab or to the page map, unless a cache takes it first. Making room for it can
/// call the storage, which may panic.
struct Unfreed<'a, S: Storage> {
    caches: &'a Caches<'a, S>,
    piece: Option<Piece>,
}

impl<S: Storage> Drop for Unfreed<'_, S> {
    fn drop(&mut self) {
        match self.piece.take() {
            Some(Piece::Block { block, .. }) => {
                let root = self.caches.accounts.root();
                let emptied_bytes = self.caches.free_to_slabs(root, [block]);
                drop(Charge::take_over(root, root.page_cost(emptied_bytes)));
            }
            Some(Piece::Run(run)) => self.caches.free_to_map(run),
            None => {}
        }
    }
}

/// Starts a slow free, which needs the pool to stay as it is. Dropping the result may free the pool, so it must not
/// be dropped in a function that has `&Core` as an argument.
fn keep_alive<S: Storage>(core: &Core<S>) -> KeepAlive<S> {
    // A closing pool may have seen the critical section that failed, and left the cache to this thread.
    core.threads().empty_own_if_closed();
    let keep_alive = KeepAlive::new(core);
    core.register();
    keep_alive
}

fn free_root_block_slowly<S: Storage>(core: &Core<S>, block: Block, class: usize) {
    let caches = &core.caches();
    let size = room::block_size(caches, core.classes(), class);
    let mut unfreed = Unfreed { caches, piece: Some(Piece::Block { block, class }) };
    room::make_room(caches, |cache| {
        cache.bins().growth_blocks(class, size.bytes, u64::MAX).min(1) * size.counted_bytes
    });
    caches.with_own(|_, data| {
        if data.cache.bins().is_full(class) && !room::grow_bin(caches, data, class, size) {
            data.cache.bins().shed(class, |blocks| caches.free_cached(core.root(), blocks));
        }
        if let Some(Piece::Block { block, .. }) = unfreed.piece.take() {
            unfreed.piece = data
                .cache
                .bins()
                .push(class, block)
                .err()
                .map(|block| Piece::Block { block, class });
        }
    });
}

/// Frees a run of any account into its cache or past it, and then refunds its `charge`.
#[cold]
fn free_run_slowly<S: Storage>(core: &Core<S>, run: LiveRun, charge: Charge<'_>) {
    let (caches, run_bytes, owner) = (&core.caches(), run.bytes(), owner_of(&run));
    core.threads().tally().run_freed(run_bytes, run.requested_bytes());
    // These drop in the opposite order: the memory, and then the charge.
    let _charge = charge;
    let mut unfreed = Unfreed { caches, piece: Some(Piece::Run(run)) };

    let Some(owner) = owner.filter(|_| caches.is_open) else { return };
    if core.threads().own().is_some_and(|own| ptr::eq(own, owner)) {
        room::make_room(caches, |_| run_bytes);
        caches.with_own(|thread, ThreadData { cache, .. }| {
            if let Some(Piece::Run(run)) = unfreed.piece.take_if(|_| cache.has_room(run_bytes)) {
                cache.put(run);
                thread.mark_shrinkable();
            }
        });
    } else if room::make_room_for_remote_free(caches, run_bytes)
        && let Some(Piece::Run(run)) = unfreed.piece.take()
    {
        caches.send_to_owner(run);
        if core.root().is_limited() {
            // This opens the thread's reservation, which lets its next such free take the quick path.
            caches.with_own(|_, _| ());
        }
    }
}
