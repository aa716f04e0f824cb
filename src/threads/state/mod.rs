//! One thread's state in one pool, and the protocol by which another thread may flush its cache.
//!
//! The [`ThreadData`] belongs to one of two parties at a time, and neither ever waits for the other:
//!
//! - The **owner** sets `busy`, fences, and goes on only if `flags` has neither a flush request nor
//!   `CLOSED`. Otherwise it does without its cache.
//! - A **flusher** adds a flush request or sets `CLOSED`, fences, and goes on only if `busy` is clear and it
//!   is the one who then sets `LOCKED`. Otherwise it leaves the cache alone.
//!
//! The fences make at least one of them see the other. The owner's fence costs nothing when the flusher's
//! is a `membarrier` call. Where there is no such call, the state is `FENCED`, and its owner pays for a real one.
//!
//! A flusher makes many requests so that they share one fence, but locks one state at a time. If it is
//! preempted, other flushers still reach the rest.
//!
//! A closed pool has no flusher to come back later. So after a critical section that frees, the owner looks at
//! `flags` again, and empties the cache itself if the pool has closed. The pool may be gone by then, but
//! the state is still alive, as [`life`] explains.

#![allow(unsafe_code)]

mod life;

use std::{
    marker::PhantomData,
    mem::ManuallyDrop,
    ptr::NonNull,
    sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst},
};

use crossbeam_utils::CachePadded;

pub(crate) use self::life::Template;
use super::{
    activity::Activity,
    counters::{Counters, Tally},
    remote_frees::{Notice, RemoteFrees},
};
use crate::{
    account::Reservation,
    base::sync::{AtomicBool, AtomicU32, Gauge, UnsafeCell, fence, membarrier},
    front_end::{LiveRun, ThreadCache},
    pages::Address,
};

/// A flusher, or the owner of a closed state, has the data.
const LOCKED: u32 = 1;
/// The pool's last handle is gone. Never cleared.
const CLOSED: u32 = 2;
/// The owner uses a real fence. Never cleared.
const FENCED: u32 = 4;
/// No thread owns the state, and the next new one may.
const VACANT: u32 = 8;
/// The pool is gone. Never cleared.
const ORPHANED: u32 = 16;
/// The remaining bits count the flush requests, which keep the owner out.
const ONE_REQUEST: u32 = 32;
const REQUESTS: u32 = !(ONE_REQUEST - 1);

/// What only the owner or one flusher may touch.
#[repr(C)]
pub(crate) struct ThreadData {
    pub(crate) reservation: Reservation,
    /// Whether the pool knows that the thread may have something to flush.
    pub(crate) is_active: bool,
    pub(crate) cache: ThreadCache,
}

/// [`ThreadState::new`] must write every field.
#[repr(C)]
pub(crate) struct ThreadState {
    busy: AtomicBool,
    flags: AtomicU32,
    counters: Counters,
    data: UnsafeCell<ThreadData>,
    id: u32,
    pool: Address,
    empty_closed: unsafe fn(NonNull<ThreadState>),
    activity: Activity,
    /// Whether the cache may have gained unused records since it was last emptied for a waiter.
    is_marked_shrinkable: AtomicBool,
    cache_metadata_bytes: Gauge,
    /// The sum of that over all threads. A cache's bookkeeping changes only while its pool lives.
    pool_metadata_bytes: NonNull<Gauge>,
    /// The padding also keeps two threads' states off one cache line.
    remote_frees: CachePadded<RemoteFrees>,
}

/// What a flusher must do between setting a flag and trusting `busy`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Barrier {
    Fence,
    Membarrier,
}

impl Barrier {
    fn needed_for(flags: u32) -> Self {
        if flags & (FENCED | VACANT) == 0 { Self::Membarrier } else { Self::Fence }
    }
}

impl ThreadState {
    /// # Safety
    ///
    /// The caller has the sole right to the data.
    unsafe fn with_data<R>(&self, work: impl FnOnce(&mut ThreadData) -> R) -> R {
        self.data.with_mut(|data| {
            // SAFETY: the caller's promise.
            let data = unsafe { &mut *data };
            let result = work(data);
            let (old_bytes, bytes) = (self.cache_metadata_bytes(), data.cache.metadata_bytes());
            if bytes > old_bytes {
                // A new chunk of records may be wholly unused.
                self.mark_shrinkable();
            }
            if bytes != old_bytes {
                self.cache_metadata_bytes.set(bytes);
                // SAFETY: the bookkeeping has changed, so the pool is alive.
                unsafe { self.pool_metadata_bytes.as_ref() }.add(bytes.wrapping_sub(old_bytes));
            }
            result
        })
    }
}

/// What any thread may read.
impl ThreadState {
    /// The state's number in its pool.
    pub(crate) fn id(&self) -> u32 {
        self.id
    }

    #[inline(always)]
    pub(crate) fn pool(&self) -> Address {
        self.pool
    }

    #[inline(always)]
    pub(crate) fn remote_frees(&self) -> &RemoteFrees {
        &self.remote_frees
    }

    #[inline(always)]
    pub(super) fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(super) fn is_in_grace_period(&self, now_nanoseconds: u64) -> bool {
        self.activity.is_busy(self.counters.cache_operations(), now_nanoseconds)
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.flags.load(Relaxed) & VACANT != 0
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.flags.load(Relaxed) & CLOSED != 0
    }

    pub(super) fn cache_metadata_bytes(&self) -> u64 {
        self.cache_metadata_bytes.get()
    }
}

/// Which caches may have unused records, whose share of the budget a waiter could get.
impl ThreadState {
    /// For a caller that has the data.
    pub(crate) fn mark_shrinkable(&self) {
        self.is_marked_shrinkable.store(true, Relaxed);
    }

    /// For a caller that has the data, and has emptied the cache and ended its loan.
    pub(super) fn mark_shrunk(&self) {
        self.is_marked_shrinkable.store(false, Relaxed);
    }

    /// For a caller that has the data, and puts the runs into it.
    pub(crate) fn take_remote_frees(
        &self,
        notice: Notice,
    ) -> impl Iterator<Item = LiveRun> + use<> {
        // The mark comes first, so that `is_shrinkable` finds the runs in one place or the other.
        self.mark_shrinkable();
        self.remote_frees.take(notice)
    }

    pub(super) fn is_shrinkable(&self) -> bool {
        !self.remote_frees.is_empty() || self.is_marked_shrinkable.load(Relaxed)
    }
}

/// The owner's side.
impl ThreadState {
    /// Starts a critical section, unless the state has any flag.
    ///
    /// # Safety
    ///
    /// The calling thread owns the state, and is in no critical section of it.
    #[inline(always)]
    pub(super) unsafe fn enter_quickly<'a>(this: NonNull<Self>) -> Option<CriticalSection<'a>> {
        let section = CriticalSection(this, PhantomData);
        section.thread().busy.store(true, Relaxed);
        membarrier::light();
        // Acquire: pairs with `Lock::drop`, for what a flusher did to the data.
        (section.thread().flags.load(Acquire) == 0).then_some(section)
    }

    /// Starts a critical section, unless a flusher wants the data or the pool has closed.
    ///
    /// # Safety
    ///
    /// As for `enter_quickly`.
    #[inline]
    pub(super) unsafe fn enter<'a>(this: NonNull<Self>) -> Option<CriticalSection<'a>> {
        // SAFETY: the thread keeps its state alive.
        let state = unsafe { this.as_ref() };
        if state.flags.load(Relaxed) & FENCED == 0 {
            if membarrier::is_available() {
                // SAFETY: the caller's promise.
                return unsafe { Self::enter_quickly(this) };
            }
            // Release: pairs with a flusher's fence. That flusher then skips the `membarrier` which would
            // have shown it the critical sections so far.
            state.flags.fetch_or(FENCED, Release);
        }
        let section = CriticalSection(this, PhantomData);
        state.busy.store(true, Relaxed);
        fence(SeqCst);
        // Acquire: as in `enter_quickly`.
        (state.flags.load(Acquire) & (REQUESTS | CLOSED) == 0).then_some(section)
    }

    /// For an owner that has left a critical section: whether it must call
    /// [`empty_if_closed`](Self::empty_if_closed).
    #[inline(always)]
    pub(super) fn is_flagged(&self) -> bool {
        membarrier::light();
        self.flags.load(Relaxed) != 0
    }

    /// Empties the cache if the pool has closed. That may free the pool and the state.
    ///
    /// # Safety
    ///
    /// The calling thread owns the state, and is in no critical section of it.
    #[cold]
    #[inline(never)]
    pub(crate) unsafe fn empty_if_closed(this: NonNull<Self>) {
        fence(SeqCst);
        // SAFETY: the caller's promise.
        unsafe {
            if this.as_ref().is_closed() {
                (this.as_ref().empty_closed)(this);
            }
        }
    }
}

/// The flusher's side.
impl ThreadState {
    /// Keeps the owner from starting new critical sections. The caller's fence afterwards is the acquire
    /// that pairs with `disown` and `enter`.
    pub(super) fn request_flush(&self) -> (FlushRequest<'_>, Barrier) {
        let flags = self.flags.fetch_add(ONE_REQUEST, Relaxed);
        (FlushRequest(self), Barrier::needed_for(flags))
    }

    pub(super) fn barrier(&self) -> Barrier {
        Barrier::needed_for(self.flags.load(Relaxed))
    }

    /// Like `request_flush`, for good.
    pub(super) fn close(&self) -> Barrier {
        Barrier::needed_for(self.flags.fetch_or(CLOSED, Relaxed))
    }

    /// For a flusher that has set a flag and fenced: whether the owner is out and will stay out.
    pub(super) fn is_quiet(&self) -> bool {
        // Acquire: pairs with `CriticalSection::drop`, for what the owner did to the data.
        !self.busy.load(Acquire)
    }

    /// Runs `work` on the data, unless another flusher is doing so.
    ///
    /// # Safety
    ///
    /// The owner is in no critical section, and before it starts one will see `CLOSED` or a flush request
    /// of the caller's.
    pub(crate) unsafe fn try_flush<R>(&self, work: impl FnOnce(&mut ThreadData) -> R) -> Option<R> {
        // Acquire: pairs with `Lock::drop`, for what the last flusher did to the data.
        if self.flags.fetch_or(LOCKED, Acquire) & LOCKED != 0 {
            return None;
        }
        let _lock = Lock(self);
        // SAFETY: the lock keeps other flushers out, and the caller vouches for the owner.
        Some(unsafe { self.with_data(work) })
    }
}

/// The owner's stay in its [`ThreadData`]. Nothing that it runs may call a storage, a waker or the global
/// allocator, which could come back to the pool.
pub(crate) struct CriticalSection<'a>(NonNull<ThreadState>, PhantomData<&'a ThreadState>);

impl<'a> CriticalSection<'a> {
    #[inline(always)]
    pub(crate) fn thread(&self) -> &'a ThreadState {
        // SAFETY: the thread keeps its state alive during a critical section.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn tally(&self) -> Tally<'a> {
        self.thread().counters.own_tally()
    }

    /// Runs the work of a slow path.
    pub(crate) fn with<R>(&mut self, work: impl FnOnce(&mut ThreadData) -> R) -> R {
        self.tally().took_a_slow_path();
        // SAFETY: a critical section is handed out only when it has won the data.
        unsafe { self.thread().with_data(work) }
    }

    /// Like `with`, for work that leaves the cache's metadata the size that it was.
    #[inline(always)]
    pub(crate) fn with_quickly<R>(&mut self, work: impl FnOnce(&mut ThreadData) -> R) -> R {
        self.thread().data.with_mut(
            #[inline(always)]
            // SAFETY: as in `with`.
            |data| work(unsafe { &mut *data }),
        )
    }

    /// Ends the critical section of a free. The pool may then be gone.
    #[inline(always)]
    pub(crate) fn end_free(self) {
        if let Some(thread) = self.leave_after_free() {
            // SAFETY: the thread owns the state that it has just left.
            unsafe { ThreadState::empty_if_closed(thread) };
        }
    }

    /// The first half of [`end_free`](Self::end_free). Returns the state if it has a flag, and so needs
    /// [`ThreadState::empty_if_closed`].
    #[inline(always)]
    pub(crate) fn leave_after_free(self) -> Option<NonNull<ThreadState>> {
        let (pointer, thread) = (self.0, self.thread());
        drop(self);
        thread.is_flagged().then_some(pointer)
    }

    /// Lets a call take the critical section in a register, without ending it.
    #[inline(always)]
    pub(crate) fn into_raw(self) -> NonNull<ThreadState> {
        ManuallyDrop::new(self).0
    }

    /// # Safety
    ///
    /// `thread` came from [`into_raw`](Self::into_raw), and is passed here once.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(thread: NonNull<ThreadState>) -> Self {
        Self(thread, PhantomData)
    }
}

impl Drop for CriticalSection<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.thread().busy.store(false, Release);
    }
}

/// Keeps a state's owner out until it drops.
pub(super) struct FlushRequest<'a>(&'a ThreadState);

impl Drop for FlushRequest<'_> {
    fn drop(&mut self) {
        self.0.flags.fetch_sub(ONE_REQUEST, Relaxed);
    }
}

/// The `LOCKED` flag, held.
struct Lock<'a>(&'a ThreadState);

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        self.0.flags.fetch_and(!LOCKED, Release);
    }
}
