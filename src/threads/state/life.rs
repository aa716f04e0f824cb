//! How a thread state is made, passes from one thread to the next, and ends.
//!
//! It lives until both its thread and its pool are done with it. A thread that frees the pool is done with it too.

use std::{
    ptr::NonNull,
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release},
};

use crossbeam_utils::CachePadded;

use super::{CLOSED, FENCED, LOCKED, ORPHANED, REQUESTS, ThreadData, ThreadState, VACANT};
use crate::{
    account::Reservation,
    base::{
        containers::{allocate, unbox},
        error::AllocError,
        sync::{AtomicBool, AtomicU32, Gauge, UnsafeCell, membarrier},
    },
    front_end::{Home, RunShape, ThreadCache},
    pages::Address,
    threads::{activity::Activity, counters::Counters, remote_frees::RemoteFrees},
};

/// What every thread state of a pool is made from.
#[derive(Clone, Copy)]
pub(crate) struct Template {
    pub(crate) pool: Address,
    pub(crate) shape: RunShape,
    /// Empties the cache of a closed pool, for the thread that owns the state. It may free the state.
    pub(crate) empty_closed: unsafe fn(NonNull<ThreadState>),
}

impl ThreadState {
    /// A state that the calling thread owns.
    pub(in crate::threads) fn new(
        id: u32,
        template: Template,
        pool_metadata_bytes: NonNull<Gauge>,
    ) -> Result<NonNull<Self>, AllocError> {
        const NO_DATA: ThreadData = ThreadData {
            reservation: Reservation::CLOSED,
            is_active: false,
            cache: ThreadCache::EMPTY,
        };
        let Template { pool, shape, empty_closed } = template;
        let this = allocate::<Self>(1)?;
        let state = this.as_ptr();
        let flags = if membarrier::is_available() { 0 } else { FENCED };
        // SAFETY: nobody else has the state yet, and every field is written. That is done one by one
        // because a new thread's stack may be too small for copies of the whole.
        unsafe {
            (&raw mut (*state).busy).write(AtomicBool::new(false));
            (&raw mut (*state).flags).write(AtomicU32::new(flags));
            (&raw mut (*state).counters).write(Counters::new());
            (&raw mut (*state).data).write(UnsafeCell::new(NO_DATA));
            (&raw mut (*state).id).write(id);
            (&raw mut (*state).pool).write(pool);
            (&raw mut (*state).empty_closed).write(empty_closed);
            (&raw mut (*state).activity).write(Activity::default());
            (&raw mut (*state).is_marked_shrinkable).write(AtomicBool::new(false));
            (&raw mut (*state).cache_metadata_bytes).write(Gauge::default());
            (&raw mut (*state).pool_metadata_bytes).write(pool_metadata_bytes);
            (&raw mut (*state).remote_frees).write(CachePadded::new(RemoteFrees::new()));
            let home = Home { pool, thread: Address(state.cast()) };
            this.as_ref().with_data(|data| data.cache.set_up(home, shape));
        }
        Ok(this)
    }

    /// Makes the calling thread the owner of a vacant state.
    pub(in crate::threads) fn adopt(&self) -> bool {
        // Acquire: pairs with `disown`, for the last owner's counters and data.
        self.is_vacant() && self.flags.fetch_and(!VACANT, Acquire) & VACANT != 0
    }

    /// Leaves the state vacant. In an open pool the cache stays in it, where a flusher or the next new thread
    /// finds it. Emptying it here could escape a trim, since `thread::scope` returns before its threads
    /// have got this far.
    ///
    /// # Safety
    ///
    /// The calling thread owns the state, can no longer find it, and is in no critical section.
    pub(in crate::threads) unsafe fn disown(this: NonNull<Self>) {
        /// Gives up a closed state, even if the storage panics.
        struct Vacate(NonNull<ThreadState>);
        impl Drop for Vacate {
            fn drop(&mut self) {
                // SAFETY: the thread is done with the state.
                unsafe { ThreadState::let_go(self.0, VACANT) }
            }
        }
        // SAFETY: the thread keeps the state alive until it is vacant.
        let (flags, empty_closed) = unsafe { (&this.as_ref().flags, this.as_ref().empty_closed) };
        let vacate = |flags| (flags & CLOSED == 0).then_some(flags | VACANT);
        // Release: pairs with `adopt` and with a flusher's fence, for the data and the counters.
        if flags.fetch_update(Release, Relaxed, vacate).is_err() {
            let _vacate = Vacate(this);
            // SAFETY: the pool has closed, and the state is this thread's.
            unsafe { empty_closed(this) };
        }
    }

    /// Makes the state vacant, unless its data is in use and may be half changed. Says whether it did.
    ///
    /// # Safety
    ///
    /// The process has one thread, which has no entry for the state.
    pub(in crate::threads) unsafe fn vacate_after_fork(&self) -> bool {
        let flags = self.flags.load(Relaxed);
        let is_whole = self.is_quiet() && flags & LOCKED == 0;
        if is_whole {
            self.flags.store(flags & !REQUESTS | VACANT, Relaxed);
        }
        is_whole
    }

    /// Shows `work` data that may be half changed. It may read plain numbers only.
    ///
    /// # Safety
    ///
    /// The process has one thread, which is in no critical section.
    pub(in crate::threads) unsafe fn read_after_fork(&self, work: impl FnOnce(&ThreadData)) {
        // SAFETY: whoever was using the data will never run again.
        self.data.with(|data| work(unsafe { &*data }));
    }

    /// # Safety
    ///
    /// The pool has closed, and is done with the state.
    pub(in crate::threads) unsafe fn orphan(this: NonNull<Self>) {
        // SAFETY: the caller's promise.
        unsafe { Self::let_go(this, ORPHANED) }
    }

    /// # Safety
    ///
    /// The party that `flag` stands for is done with the state.
    unsafe fn let_go(this: NonNull<Self>, flag: u32) {
        // SAFETY: that party keeps the state alive up to the change.
        let flags = unsafe { &this.as_ref().flags };
        // Pairs with the other party's call, so that every use of the state comes before its end.
        if flags.fetch_or(flag, AcqRel) & (VACANT | ORPHANED) != 0 {
            // SAFETY: the other party was done already.
            unsafe { unbox(this) };
        }
    }
}
