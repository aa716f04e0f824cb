//! One thread's heap in one pool, and the protocol by which another thread may empty it.
//!
//! The heap belongs to one of two parties at a time, and neither ever waits for the other:
//!
//! - The **owner** sets `busy`, fences, and goes on only if `state` has neither `BARS` nor
//!   `CLOSED`. Otherwise it does without its heap.
//! - A **revoker** adds a bar or sets `CLOSED`, fences, and goes on only if `busy` is clear and it is
//!   the one who then sets `LOCKED`. Otherwise it leaves the heap alone.
//!
//! The fences make at least one of them see the other. The owner's half is free when the revoker's
//! is a `membarrier`; a `FENCED` shard pays for a real one instead.
//!
//! A revoker bars many shards to share one fence, but locks one at a time. If it is preempted, other
//! revokers still reach the rest.
//!
//! A closed pool has no revoker to come back later, so after a visit for a free an owner looks at `state` again,
//! and empties the heap itself. The pool may be gone by then, so the record lives until both the
//! thread and the pool are done with it.

#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    mem::ManuallyDrop,
    ptr::NonNull,
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst},
};

use crossbeam_utils::CachePadded;

use super::{
    activity::Activity,
    counters::{Counters, Tally},
    inbox::Inbox,
};
use crate::{
    base::{
        containers::{allocate, unbox},
        error::AllocError,
        sync::{AtomicBool, AtomicU32, AtomicU64, UnsafeCell, fence, membarrier},
    },
    front_end::{Heap, Home, RunShape},
    pages::Address,
};

/// A revoker, or the owner of a closed shard, is in the heap.
const LOCKED: u32 = 1;
/// The pool's last handle is gone. Never cleared.
const CLOSED: u32 = 2;
/// The owner uses a real fence. Never cleared.
const FENCED: u32 = 4;
/// No thread owns the record, and the next new one may.
const VACANT: u32 = 8;
/// The pool is gone. Never cleared.
const ORPHANED: u32 = 16;
/// A quota is waiting for memory, so no free may go unreported.
const OBSERVED: u32 = 32;
/// The remaining bits count the revokers that keep the owner out.
const ONE_BAR: u32 = 64;
const BARS: u32 = !(ONE_BAR - 1);

/// What every shard of a pool is made from.
#[derive(Clone, Copy)]
pub(crate) struct Template {
    pub(crate) pool: Address,
    pub(crate) shape: RunShape,
    /// Empties the heap of a closed pool, for the thread that owns the shard. It may free the shard.
    pub(crate) take_back: unsafe fn(NonNull<Shard>),
}

/// [`Shard::new`] must write every field.
#[repr(C)]
pub(crate) struct Shard {
    busy: AtomicBool,
    state: AtomicU32,
    pub(super) counters: Counters,
    heap: UnsafeCell<Heap>,
    pub(crate) id: u32,
    pub(crate) pool: Address,
    take_back: unsafe fn(NonNull<Shard>),
    pub(super) activity: Activity,
    metadata_bytes: AtomicU64,
    /// The padding also keeps two threads' records off one cache line.
    pub(crate) inbox: CachePadded<Inbox>,
}

/// What a revoker must do between setting a flag and trusting `busy`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Needs {
    Fence,
    Membarrier,
}

impl Needs {
    fn of(state: u32) -> Self {
        if state & (FENCED | VACANT) == 0 { Self::Membarrier } else { Self::Fence }
    }
}

/// The record's life.
impl Shard {
    /// A record that the calling thread owns.
    pub(super) fn new(id: u32, template: Template) -> Result<NonNull<Self>, AllocError> {
        let Template { pool, shape, take_back } = template;
        let this = allocate::<Self>(1)?;
        let (shard, home) = (this.as_ptr(), Home { pool, shard: Address(this.as_ptr().cast()) });
        let state = if membarrier::is_available() { 0 } else { FENCED };
        // SAFETY: nobody else has the record yet, and every field is written. That is done one by one
        // because a new thread's stack may be too small for copies of the whole.
        unsafe {
            (&raw mut (*shard).busy).write(AtomicBool::new(false));
            (&raw mut (*shard).state).write(AtomicU32::new(state));
            (&raw mut (*shard).counters).write(Counters::new());
            (&raw mut (*shard).heap).write(UnsafeCell::new(Heap::EMPTY));
            (&raw mut (*shard).id).write(id);
            (&raw mut (*shard).pool).write(pool);
            (&raw mut (*shard).take_back).write(take_back);
            (&raw mut (*shard).activity).write(Activity::new());
            (&raw mut (*shard).metadata_bytes).write(AtomicU64::new(0));
            (&raw mut (*shard).inbox).write(CachePadded::new(Inbox::new()));
            this.as_ref().with_heap(|heap| heap.set_up(home, shape));
        }
        Ok(this)
    }

    /// Makes the calling thread the owner of a vacant record.
    pub(super) fn adopt(&self) -> bool {
        // Acquire: pairs with `disown`, for the last owner's counters and heap.
        self.is_vacant() && self.state.fetch_and(!VACANT, Acquire) & VACANT != 0
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.state.load(Relaxed) & VACANT != 0
    }

    /// Leaves the record vacant. In an open pool the heap stays in it, where a revoker or the next
    /// new thread finds it: on its way to the pool it would escape a trim, and `thread::scope` returns
    /// before its threads have got this far.
    ///
    /// # Safety
    ///
    /// The calling thread owns the record, and can no longer find it. It is not visiting it.
    pub(super) unsafe fn disown(this: NonNull<Self>) {
        /// Gives up a closed record, even if the storage panics.
        struct Vacate(NonNull<Shard>);
        impl Drop for Vacate {
            fn drop(&mut self) {
                // SAFETY: the thread is done with the record.
                unsafe { Shard::let_go(self.0, VACANT) }
            }
        }
        // SAFETY: the thread keeps the record alive until it is vacant.
        let (state, take_back) = unsafe { (&this.as_ref().state, this.as_ref().take_back) };
        let vacate = |state| (state & CLOSED == 0).then_some(state | VACANT);
        // Release: pairs with `adopt`, `bar` and `close`, for the heap and the counters.
        if state.fetch_update(Release, Relaxed, vacate).is_err() {
            let _vacate = Vacate(this);
            // SAFETY: the pool has closed, and the record is this thread's.
            unsafe { take_back(this) };
        }
    }

    /// # Safety
    ///
    /// The pool has closed, and is done with the record.
    pub(super) unsafe fn orphan(this: NonNull<Self>) {
        // SAFETY: the caller's promise.
        unsafe { Self::let_go(this, ORPHANED) }
    }

    /// # Safety
    ///
    /// The party that `flag` stands for is done with the record.
    unsafe fn let_go(this: NonNull<Self>, flag: u32) {
        // SAFETY: that party keeps the record alive up to the change.
        let state = unsafe { &this.as_ref().state };
        // Every use of the record comes before its end.
        if state.fetch_or(flag, AcqRel) & (VACANT | ORPHANED) != 0 {
            // SAFETY: the other party was done already.
            unsafe { unbox(this) };
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.load(Relaxed) & CLOSED != 0
    }

    pub(crate) fn is_observed(&self) -> bool {
        self.state.load(Relaxed) & OBSERVED != 0
    }

    pub(super) fn set_observed(&self, is_observed: bool) {
        match is_observed {
            true => self.state.fetch_or(OBSERVED, Relaxed),
            false => self.state.fetch_and(!OBSERVED, Relaxed),
        };
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        size_of::<Self>() as u64 + self.metadata_bytes.load(Relaxed)
    }

    /// # Safety
    ///
    /// The caller has the sole right to the heap.
    unsafe fn with_heap<R>(&self, work: impl FnOnce(&mut Heap) -> R) -> R {
        self.heap.with_mut(|heap| {
            // SAFETY: the caller's promise.
            let heap = unsafe { &mut *heap };
            let result = work(heap);
            self.metadata_bytes.store(heap.metadata_bytes(), Relaxed);
            result
        })
    }
}

/// The owner's side.
impl Shard {
    /// Starts a visit to the heap, unless the shard has any flag.
    ///
    /// # Safety
    ///
    /// The calling thread owns the record, and is not visiting it.
    #[inline(always)]
    pub(super) unsafe fn enter_quickly<'a>(this: NonNull<Self>) -> Option<Visit<'a>> {
        // SAFETY: the caller's promise.
        unsafe { Self::enter_unless(this, u32::MAX) }
    }

    /// # Safety
    ///
    /// As for `enter_quickly`.
    #[inline(always)]
    unsafe fn enter_unless<'a>(this: NonNull<Self>, flags: u32) -> Option<Visit<'a>> {
        let visit = Visit(this, PhantomData);
        visit.shard().busy.store(true, Relaxed);
        membarrier::light();
        // Acquire: pairs with `Lock::drop`, for what the revoker did to the heap.
        (visit.shard().state.load(Acquire) & flags == 0).then_some(visit)
    }

    /// Starts a visit to the heap, unless a revoker has it.
    ///
    /// # Safety
    ///
    /// As for `enter_quickly`.
    #[inline]
    pub(super) unsafe fn enter<'a>(this: NonNull<Self>) -> Option<Visit<'a>> {
        // SAFETY: the thread keeps its record alive.
        let shard = unsafe { this.as_ref() };
        if shard.state.load(Relaxed) & FENCED == 0 {
            if membarrier::is_available() {
                // SAFETY: the caller's promise.
                return unsafe { Self::enter_unless(this, !OBSERVED) };
            }
            // Release: pairs with a revoker's fence. It then skips the `membarrier` that would have shown it
            // the visits so far.
            shard.state.fetch_or(FENCED, Release);
        }
        let visit = Visit(this, PhantomData);
        shard.busy.store(true, Relaxed);
        fence(SeqCst);
        // Acquire: as in `enter_unless`.
        (shard.state.load(Acquire) & (BARS | CLOSED) == 0).then_some(visit)
    }

    /// Empties the heap if the pool closed during a visit. That may free the pool and the record.
    ///
    /// # Safety
    ///
    /// The calling thread owns the record, and is not visiting it.
    #[inline(always)]
    pub(super) unsafe fn after_a_visit(this: NonNull<Self>) {
        // SAFETY: the caller's promise.
        unsafe {
            if this.as_ref().is_flagged() {
                Self::empty_if_closed(this);
            }
        }
    }

    /// The cheap half of [`after_a_visit`](Self::after_a_visit).
    #[inline(always)]
    fn is_flagged(&self) -> bool {
        membarrier::light();
        self.state.load(Relaxed) != 0
    }

    /// The other half.
    ///
    /// # Safety
    ///
    /// The calling thread owns the record, and is not visiting it.
    #[cold]
    #[inline(never)]
    pub(crate) unsafe fn empty_if_closed(this: NonNull<Self>) {
        fence(SeqCst);
        // SAFETY: the caller's promise.
        unsafe {
            if this.as_ref().is_closed() {
                (this.as_ref().take_back)(this);
            }
        }
    }
}

/// The revoker's side.
impl Shard {
    /// Keeps the owner from starting new visits. The caller's fence afterwards is the acquire that
    /// pairs with `disown` and `enter`.
    pub(super) fn bar(&self) -> (Bar<'_>, Needs) {
        (Bar(self), Needs::of(self.state.fetch_add(ONE_BAR, Relaxed)))
    }

    /// Like `bar`, for good.
    pub(super) fn close(&self) -> Needs {
        Needs::of(self.state.fetch_or(CLOSED, Relaxed))
    }

    /// For a revoker that has set a flag and fenced: whether the owner is out and will stay out.
    pub(super) fn is_quiet(&self) -> bool {
        // Acquire: pairs with `Visit::drop`, for what the owner did to the heap.
        !self.busy.load(Acquire)
    }

    /// Runs `work` on the heap, unless another thread is doing so.
    ///
    /// # Safety
    ///
    /// The owner is not visiting, and before it does will see `CLOSED` or a bar of the caller's.
    pub(crate) unsafe fn with_revoked_heap<R>(
        &self,
        work: impl FnOnce(&mut Heap) -> R,
    ) -> Option<R> {
        // Acquire: pairs with `Lock::drop`, for what the last revoker did to the heap.
        let _lock = (self.state.fetch_or(LOCKED, Acquire) & LOCKED == 0).then(|| Lock(self))?;
        // SAFETY: the lock keeps other revokers out, and the caller vouches for the owner.
        Some(unsafe { self.with_heap(work) })
    }
}

/// The owner's stay in its heap. Nothing that it runs may call a storage or the global allocator,
/// which could come back to the pool.
pub(crate) struct Visit<'a>(NonNull<Shard>, PhantomData<&'a Shard>);

impl<'a> Visit<'a> {
    #[inline(always)]
    pub(crate) fn shard(&self) -> &'a Shard {
        // SAFETY: the thread keeps its shard alive during a visit.
        unsafe { self.0.as_ref() }
    }

    /// The same visit for a call to take in a register, and not to end.
    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> ManuallyDrop<Visit<'_>> {
        ManuallyDrop::new(Visit(self.0, PhantomData))
    }

    #[inline(always)]
    pub(crate) fn as_ptr(&self) -> NonNull<Shard> {
        self.0
    }

    /// # Safety
    ///
    /// `shard` came from a visit that was forgotten.
    #[inline(always)]
    pub(crate) unsafe fn from_ptr(shard: NonNull<Shard>) -> Self {
        Self(shard, PhantomData)
    }

    /// Ends a visit that has added to the heap. The pool may then be gone.
    #[inline(always)]
    pub(crate) fn end_free(self) {
        // SAFETY: the thread owns the shard that it has just left.
        self.leave_after_free()
            .into_iter()
            .for_each(|shard| unsafe { Shard::empty_if_closed(shard) });
    }

    /// The first half of [`end_free`](Self::end_free). Returns the shard if it has a flag, and so
    /// needs [`Shard::empty_if_closed`].
    #[inline(always)]
    pub(crate) fn leave_after_free(self) -> Option<NonNull<Shard>> {
        let (this, shard) = (self.0, self.shard());
        drop(self);
        shard.is_flagged().then_some(this)
    }

    #[inline(always)]
    pub(crate) fn tally(&self) -> Tally<'a> {
        self.shard().counters.tally(false)
    }

    pub(crate) fn with<R>(&mut self, work: impl FnOnce(&mut Heap) -> R) -> R {
        self.tally().took_a_slow_path();
        // SAFETY: a visit is handed out only when it has won the heap.
        unsafe { self.shard().with_heap(work) }
    }

    /// Like `with`, for work that leaves the heap's metadata the size it was.
    #[inline(always)]
    pub(crate) fn with_quickly<R>(&mut self, work: impl FnOnce(&mut Heap) -> R) -> R {
        // SAFETY: as in `with`.
        self.shard().heap.with_mut(
            #[inline(always)]
            |heap| work(unsafe { &mut *heap }),
        )
    }
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.shard().busy.store(false, Release);
    }
}

/// One of a shard's `BARS`.
pub(super) struct Bar<'a>(&'a Shard);

impl Drop for Bar<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_sub(ONE_BAR, Relaxed);
    }
}

/// The `LOCKED` flag, held.
struct Lock<'a>(&'a Shard);

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_and(!LOCKED, Release);
    }
}
