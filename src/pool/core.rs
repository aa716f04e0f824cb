//! The components that a pool is made of, and how long they live.
//!
//! A pool *closes* with its last handle: the caches are emptied, and later frees go straight to the storage.
//! Every slow path in an open pool holds a handle, so none of them races the closing.
//!
//! A pool *ends* when no page is taken and nothing has a [`Pin`]. A buffer's pages stay taken while it sits in
//! a cache, so a hit counts no references, and whoever holds a block or a run can rely on the pool. All the
//! references to the root account share one pin.

#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    mem,
    ptr::NonNull,
    sync::atomic::Ordering::{AcqRel, Relaxed},
};

use crossbeam_utils::CachePadded;

use super::{
    caches::Caches, fork, idle_cap::IdleCap, in_flight::InFlight, metadata, queue_host,
    recording::Recording, retention::Retention, soft::SoftLimits, supply::Supply,
    timer::DecayTimer,
};
use crate::{
    account::{Account, Accounts, NO_BUDGET_YET, Owner, Queue},
    base::{
        containers::{boxed, unbox},
        error::AllocError,
        fork::AfterFork,
        settings::max_thread_caches,
        sync::{AtomicU64, Gauge},
    },
    front_end::{ClassTable, RunShape, SizeClasses, UnownedRuns},
    pages::{Address, Pages},
    storage::Storage,
    threads::{Notice, QuickSlot, Template, ThreadState, Threads},
};

pub(super) struct Core<S: Storage> {
    /// First, so that no fork finds the pool half dropped.
    after_fork: Option<AfterFork>,
    class_table: ClassTable,
    classes: SizeClasses,
    pages: Pages<S>,
    accounts: Accounts,
    queue: Queue,
    unowned: UnownedRuns,
    busy: CachePadded<Busy>,
    timer: DecayTimer,
    soft_limits: Option<SoftLimits>,
    recording: Option<Recording>,
    root: NonNull<Account>,
    /// With the right to free the pool.
    this: NonNull<Self>,
    /// Last, since it ends the pool's hold on a thread-local slot.
    threads: Threads,
}

/// What the slow paths write, kept off the cache lines that hits read.
struct Busy {
    handles: AtomicU64,
    in_flight: InFlight,
    idle_cap: IdleCap,
    retention: Retention,
    /// The most bookkeeping since the heap was last told to release what is free. The heap may keep that much.
    metadata_peak: Gauge,
    peak_live_bytes: Gauge,
}

// A panic in the storage leaves the pool whole.
impl<S: Storage> std::panic::RefUnwindSafe for Core<S> {}

/// The components.
impl<S: Storage> Core<S> {
    #[inline(always)]
    pub(super) fn class_table(&self) -> &ClassTable {
        &self.class_table
    }

    #[inline(always)]
    pub(super) fn classes(&self) -> &SizeClasses {
        &self.classes
    }

    #[inline(always)]
    pub(super) fn pages(&self) -> &Pages<S> {
        &self.pages
    }

    #[inline(always)]
    pub(super) fn threads(&self) -> &Threads {
        &self.threads
    }

    pub(super) fn accounts(&self) -> &Accounts {
        &self.accounts
    }

    #[inline(always)]
    pub(super) fn root(&self) -> &Account {
        // SAFETY: it is one of `accounts`, whose records never move.
        unsafe { self.root.as_ref() }
    }

    pub(super) fn queue(&self) -> &Queue {
        &self.queue
    }

    pub(super) fn retention(&self) -> &Retention {
        &self.busy.retention
    }

    pub(super) fn peak_live_bytes(&self) -> &Gauge {
        &self.busy.peak_live_bytes
    }

    pub(super) fn timer(&self) -> &DecayTimer {
        &self.timer
    }

    /// `Some` if its limits never refuse.
    pub(super) fn soft_limits(&self) -> Option<&SoftLimits> {
        self.soft_limits.as_ref()
    }

    #[inline(always)]
    pub(super) fn recording(&self) -> Option<&Recording> {
        self.recording.as_ref()
    }

    /// For a caller that has a handle, or has just failed to get one, so that the pool cannot close meanwhile.
    #[inline]
    pub(super) fn caches(&self) -> Caches<'_, S> {
        Caches {
            pages: &self.pages,
            accounts: &self.accounts,
            threads: &self.threads,
            unowned: &self.unowned,
            idle_cap: &self.busy.idle_cap,
            in_flight: &self.busy.in_flight,
            metadata_peak: &self.busy.metadata_peak,
            has_soft_limits: self.soft_limits.is_some(),
            is_open: self.busy.handles.load(Relaxed) > 0,
        }
    }

    /// For the same callers as [`caches`](Self::caches).
    pub(super) fn supply(&self) -> Supply<'_, S> {
        Supply::new(self.caches(), &self.classes, self.retention())
    }

    /// The slot for the inlined hits. There is none if every request is to be recorded.
    pub(super) fn quick_slot(&self) -> QuickSlot {
        if self.recording.is_some() { QuickSlot::NONE } else { self.threads.quick_slot() }
    }

    pub(super) fn run_shape(&self) -> RunShape {
        let (geometry, is_on_host) = (self.pages.geometry(), self.pages.is_on_host());
        RunShape {
            page_bytes: geometry.page_bytes,
            max_bytes: geometry.max_segment_bytes,
            colour_bytes: if is_on_host { geometry.alignment } else { 0 },
            pads: is_on_host && self.pages.limits().max_bytes.is_none(),
        }
    }

    /// Until more pages are taken, no hit can raise the live bytes above those that are taken now.
    pub(super) fn note_peak(&self) {
        self.peak_live_bytes().raise_to(self.pages.taken_bytes());
    }
}

/// The pool's life.
impl<S: Storage> Core<S> {
    /// A pool with one handle, which the caller has. It is a function of its own, and boxes the pool at once,
    /// so that a small stack holds few copies of it.
    #[inline(never)]
    pub(super) fn new(
        pages: Pages<S>,
        max_events: Option<u64>,
        has_soft_limits: bool,
    ) -> Result<NonNull<Self>, AllocError> {
        let busy = Busy {
            handles: AtomicU64::new(1),
            in_flight: InFlight::new(),
            idle_cap: IdleCap::new(pages.limits().max_idle_bytes),
            retention: Retention::default(),
            metadata_peak: Gauge::default(),
            peak_live_bytes: Gauge::default(),
        };
        let mut this = boxed(Self {
            after_fork: None,
            class_table: ClassTable::EMPTY,
            classes: SizeClasses::new(pages.geometry()),
            pages,
            accounts: Accounts::new(),
            queue: Queue::new(),
            unowned: UnownedRuns::new(),
            busy: CachePadded::new(busy),
            timer: DecayTimer::default(),
            soft_limits: has_soft_limits.then(SoftLimits::default),
            recording: max_events.map(Recording::new),
            root: NonNull::dangling(),
            this: NonNull::dangling(),
            threads: Threads::new()?,
        })?;
        // The page map was made with this pin. It becomes the root account's, or else frees the pool.
        let pin = Pin(this);
        // SAFETY: nobody else has the pool yet.
        let core = unsafe { this.as_mut() };
        core.this = this;
        core.class_table.fill(&core.classes);
        let owner = Owner {
            pool: Address(this.as_ptr().cast()),
            on_due: queue_host::on_due::<S>,
            counts_whole_segments: core.pages.limits().counts_whole_segments,
        };
        let max_bytes =
            if has_soft_limits { NO_BUDGET_YET } else { core.pages.budget().max_bytes() };
        core.root = core.accounts.open_root(owner, max_bytes)?.into();
        // SAFETY: the pool is whole, and drops this first.
        core.after_fork = Some(unsafe { AfterFork::new(this.cast(), fork::repair::<S>) }?);
        mem::forget(pin);
        Ok(this)
    }

    /// # Safety
    ///
    /// `pool` is the address that this pool's accounts, runs and thread states have, and it lives for `'a`.
    #[inline(always)]
    pub(super) unsafe fn at<'a>(pool: Address) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*pool.0.cast() }
    }

    pub(super) fn as_ptr(&self) -> NonNull<Self> {
        self.this
    }

    /// Counts one more handle, for a caller that has one.
    pub(super) fn add_handle(&self) {
        self.busy.handles.fetch_add(1, Relaxed);
    }

    /// Counts one more handle, unless the pool has closed.
    pub(super) fn try_add_handle(&self) -> bool {
        let one_more = |handles| (handles > 0).then_some(handles + 1);
        self.busy.handles.fetch_update(Relaxed, Relaxed, one_more).is_ok()
    }

    /// Ends a handle, and closes the pool if it was the last. That may free the pool.
    ///
    /// # Safety
    ///
    /// The caller has a handle, which ends here.
    pub(super) unsafe fn drop_handle(this: NonNull<Self>) {
        // SAFETY: the handle keeps the pool alive up to the change, and the last one for as long as `root`.
        unsafe {
            // Pairs with the other handles' drops, so that every use of a handle comes before the closing.
            if this.as_ref().busy.handles.fetch_sub(1, AcqRel) == 1 {
                let _root = Reference::<S>::take_over(this.as_ref().root());
                this.as_ref().close();
            }
        }
    }

    fn close(&self) {
        let caches = self.caches();
        self.threads.close(|data| caches.drain(data));
        for thread in self.threads.read().iter() {
            for run in thread.remote_frees().take(Notice::Closed) {
                caches.free_to_map(run);
            }
        }
        self.timer.stop();
        if let Some(soft_limits) = self.soft_limits() {
            soft_limits.stop_granter();
        }
        // Buffers or the timer may keep the pool for a while, and nobody can use its idle memory again.
        if self.pages.is_held_by_others() || self.root().has_other_references() {
            self.pages.trim();
        }
    }

    /// For a caller that keeps the pool alive until this returns.
    pub(super) fn pin(&self) -> Pin<S> {
        self.pages.pin();
        Pin(self.this)
    }

    /// Gives the calling thread a state in this pool, if it has none.
    pub(super) fn register(&self) {
        let caches = self.caches();
        if !caches.is_open {
            return;
        }
        self.timer.restart_after_fork(self);
        let template = || Template {
            pool: self.root().pool(),
            shape: self.run_shape(),
            empty_closed: Self::empty_closed,
        };
        let max_count = metadata::budget_bytes(&caches).map_or(u64::MAX, max_thread_caches);
        if self.threads.register(max_count, template) {
            // A dead thread's runs can serve any size, but its blocks may be of no use to this one.
            caches.with_own_cache(|cache| caches.drain_bins(cache));
        }
    }

    /// Empties the cache of a thread that was in a critical section when the pool closed.
    ///
    /// # Safety
    ///
    /// The calling thread owns `thread` and is in no critical section. Its pool is of this type, and closed.
    unsafe fn empty_closed(thread: NonNull<ThreadState>) {
        // SAFETY: the state lives at least until its pool ends, which the pin puts off. A cache that holds
        // something keeps that pool alive.
        let pin = unsafe {
            let thread = thread.as_ref();
            thread.try_flush(|data| {
                if data.cache.is_empty() {
                    return None;
                }
                let core = Self::at(thread.pool());
                let pin = core.pin();
                core.caches().drain(data);
                Some(pin)
            })
        };
        if let Some(pin) = pin.flatten() {
            pin.core().pages.trim();
        }
    }
}

/// Keeps a pool alive as a taken page does, and frees it if nothing else is left.
pub(super) struct Pin<S: Storage>(NonNull<Core<S>>);

// SAFETY: a pool is shared through atomics and the protocols of its layers, and a storage and its segments
// are `Send + Sync`.
unsafe impl<S: Storage> Send for Pin<S> {}

impl<S: Storage> Pin<S> {
    pub(super) fn core(&self) -> &Core<S> {
        // SAFETY: the pin keeps the pool alive.
        unsafe { self.0.as_ref() }
    }
}

impl<S: Storage> Drop for Pin<S> {
    fn drop(&mut self) {
        // SAFETY: the pin keeps the pool alive until it ends.
        if Pages::<S>::unpin(unsafe { self.0.as_ref() }.pages.pins()) {
            // SAFETY: nothing else is left, and the core was boxed.
            unsafe { unbox(self.0) };
        }
    }
}

/// One of an account's references. It keeps the accounts above alive too, and the pool.
pub(super) struct Reference<S: Storage> {
    account: NonNull<Account>,
    pool: PhantomData<Pin<S>>,
}

impl<S: Storage> Reference<S> {
    /// For a caller that keeps `account`, which is of a pool of this type, alive until this returns.
    pub(super) fn new(core: &Core<S>, account: &Account) -> Self {
        if account.retain() {
            mem::forget(core.pin());
        }
        // SAFETY: it was just counted.
        unsafe { Self::take_over(account) }
    }

    /// # Safety
    ///
    /// The caller has a reference to `account`, which is of a pool of this type, and gives it up.
    #[inline(always)]
    pub(super) unsafe fn take_over(account: &Account) -> Self {
        Self { account: account.into(), pool: PhantomData }
    }

    /// # Safety
    ///
    /// The caller has released the last reference to `account`.
    #[cold]
    unsafe fn end(account: NonNull<Account>) {
        // SAFETY: the account's reference to its parent, or the root's pin, keeps the pool alive for now.
        let pin = unsafe { Core::<S>::at(account.as_ref().pool()) }.pin();
        let core = pin.core();
        // SAFETY: the caller's promise.
        if unsafe { core.accounts.end(account, |tenant| core.pages.end_tenant(tenant)) } {
            drop(Pin(core.this));
        }
    }
}

impl<S: Storage> Drop for Reference<S> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this value is the reference.
        unsafe {
            if Account::release(self.account) {
                Self::end(self.account);
            }
        }
    }
}
