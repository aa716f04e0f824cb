//! One thread's cache for one pool, and the protocol by which another thread may empty it.
//!
//! The cache belongs to one of two parties at a time, and neither ever waits for the other:
//!
//! - The **owner** sets `busy`, fences, and goes on only if `state` has neither `LOCKED` nor
//!   `CLOSED`. Otherwise it does without its cache.
//! - A **revoker** sets one of those flags, fences, and goes on only if `busy` is clear and it is the
//!   one who set `LOCKED`. Otherwise it leaves the cache alone.
//!
//! The fences make at least one of them see the other. The owner's half is free when the revoker's
//! is a `membarrier`; a `FENCED` shard pays for a real one instead.
//!
//! A closed pool has no revoker to come back later, so after clearing `busy` an owner looks at
//! `state` again, and empties the cache itself. The pool may be gone by then, which is why the thread
//! keeps this record alive.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::{cache::Cache, tally::Tally};
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, UnsafeCell, fence, membarrier};
use crate::{classes::Block, pages::Run};

/// Somebody other than a busy owner has the right to the cache.
const LOCKED: u32 = 1;
/// The pool's last handle is gone. Never cleared.
const CLOSED: u32 = 2;
/// The owner uses a real fence. Never cleared.
const FENCED: u32 = 4;
/// No thread owns the record, and the next new one may.
const VACANT: u32 = 8;

/// The way back to the pool for a cache whose thread is done with it.
#[derive(Clone, Copy)]
pub(crate) struct Home {
    pub(crate) pool: *const (),
    /// Whether the cache of a dead thread may wait in its record.
    pub(crate) keeps_caches: bool,
    /// Safe to call with a cache of this pool that is not empty, since that keeps the pool alive.
    pub(crate) take_back: unsafe fn(*const (), Cache),
}

/// Aligned so that no two threads' records share a cache line.
#[repr(C, align(128))]
pub(crate) struct Shard {
    busy: AtomicBool,
    state: AtomicU32,
    pub(crate) tally: Tally,
    /// What the cache holds, for other threads to read.
    may_hold_blocks: AtomicBool,
    run_bytes: AtomicU64,
    cache: UnsafeCell<Cache>,
    metadata_bytes: AtomicU64,
    home: Home,
}

// SAFETY: the protocol gives the cache to one thread at a time, and `home` is a pool, which is `Sync`.
unsafe impl Send for Shard {}
// SAFETY: as above.
unsafe impl Sync for Shard {}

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

impl Shard {
    /// A record that the calling thread owns.
    pub(super) fn new(home: Home) -> Self {
        Self {
            busy: AtomicBool::new(false),
            state: AtomicU32::new(if membarrier::is_available() { 0 } else { FENCED }),
            tally: Tally::new(),
            may_hold_blocks: AtomicBool::new(false),
            run_bytes: AtomicU64::new(0),
            cache: UnsafeCell::new(Cache::default()),
            metadata_bytes: AtomicU64::new(0),
            home,
        }
    }

    pub(super) fn may_hold_blocks(&self) -> bool {
        self.may_hold_blocks.load(Relaxed)
    }

    pub(super) fn run_bytes(&self) -> u64 {
        self.run_bytes.load(Relaxed)
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        size_of::<Self>() as u64 + self.metadata_bytes.load(Relaxed)
    }

    /// Starts a visit to the cache, unless a revoker has it.
    ///
    /// # Safety
    ///
    /// The calling thread owns the record, and is not visiting it.
    pub(super) unsafe fn enter(&self) -> Option<Visit<'_>> {
        // SAFETY: the caller's promise.
        if let Some(visit) = unsafe { self.enter_quickly() } {
            return Some(visit);
        }
        self.busy.store(true, Relaxed);
        let visit = Visit(self);
        fence(SeqCst);
        // Acquire: as in `enter_quickly`.
        (self.state.load(Acquire) & (LOCKED | CLOSED) == 0).then_some(visit)
    }

    /// Like `enter`, but fails for a shard that needs a real fence.
    ///
    /// # Safety
    ///
    /// As for `enter`.
    #[inline(always)]
    pub(super) unsafe fn enter_quickly(&self) -> Option<Visit<'_>> {
        self.busy.store(true, Relaxed);
        let visit = Visit(self);
        membarrier::light();
        // Acquire: pairs with `Lock::drop`, for what the revoker did to the cache.
        (self.state.load(Acquire) == 0).then_some(visit)
    }

    /// For the owner: whether it is in the middle of a visit.
    pub(super) fn is_visited(&self) -> bool {
        self.busy.load(Relaxed)
    }

    /// The cheap half of [`is_abandoned`](Self::is_abandoned): false means no.
    #[inline(always)]
    pub(super) fn is_flagged(&self) -> bool {
        membarrier::light();
        self.state.load(Relaxed) != 0
    }

    /// Whether the pool has closed, so that the owner must [`disown`](Self::disown) the record.
    pub(super) fn is_abandoned(&self) -> bool {
        fence(SeqCst);
        self.state.load(Relaxed) & CLOSED != 0 && !self.is_visited()
    }

    /// Moves the owner, between visits, to real fences if `membarrier` has stopped working.
    pub(super) fn keep_revocable(&self) {
        if !membarrier::is_available() && self.state.load(Relaxed) & FENCED == 0 {
            // Release: pairs with `lock`, which then skips the `membarrier` that would have shown it
            // the visits so far.
            self.state.fetch_or(FENCED, Release);
        }
    }

    /// Makes the calling thread the owner of a vacant record.
    pub(super) fn adopt(&self) -> bool {
        // Acquire: pairs with `disown`, for the last owner's tally and cache.
        self.is_vacant() && self.state.fetch_and(!VACANT, Acquire) & VACANT != 0
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.state.load(Relaxed) & VACANT != 0
    }

    /// Leaves the record vacant. In an open pool the cache stays in it, where a revoker or the next
    /// new thread finds it: on its way to the pool it would escape a trim, and `thread::scope` returns
    /// before its threads have got this far.
    ///
    /// # Safety
    ///
    /// The calling thread owns the record, and is not visiting it.
    pub(super) unsafe fn disown(&self) {
        // Release: pairs with `adopt`, `lock` and `close`, for the cache and the tally.
        if self.home.keeps_caches && self.state.fetch_or(VACANT, Release) & CLOSED == 0 {
            return;
        }
        // SAFETY: only this thread could be visiting, since nobody starts to once the pool has closed.
        let cache = self.lock().map(|(lock, _)| unsafe { lock.with(std::mem::take) });
        if !self.home.keeps_caches {
            // Release: pairs with `adopt`, for the tally.
            self.state.fetch_or(VACANT, Release);
        }
        if let Some(cache) = cache.filter(|cache| !cache.is_empty()) {
            // SAFETY: the cache is this pool's, and not empty.
            unsafe { (self.home.take_back)(self.home.pool, cache) };
        }
    }

    /// Keeps the owner from starting new visits, unless another revoker already does.
    pub(super) fn lock(&self) -> Option<(Lock<'_>, Needs)> {
        // Acquire: pairs with `Lock::drop`, for what the last revoker did to the cache.
        let state = self.state.fetch_or(LOCKED, Acquire);
        (state & LOCKED == 0).then(|| (Lock(self), Needs::of(state)))
    }

    /// Keeps the owner from starting new visits for good. The caller's fence afterwards is the
    /// acquire that pairs with `disown` and `keep_revocable`.
    pub(super) fn close(&self) -> Needs {
        Needs::of(self.state.fetch_or(CLOSED, Relaxed))
    }

    /// For a revoker that has set a flag and fenced: whether the owner is out and will stay out.
    pub(super) fn is_quiet(&self) -> bool {
        // Acquire: pairs with `Visit::drop`, for what the owner did to the cache.
        !self.busy.load(Acquire)
    }

    /// # Safety
    ///
    /// The caller has the sole right to the cache.
    #[inline(always)]
    unsafe fn with_cache<R>(&self, touch: Touch, work: impl FnOnce(&mut Cache) -> R) -> R {
        self.cache.with_mut(
            #[inline(always)]
            |cache| {
                // SAFETY: the caller's promise.
                let cache = unsafe { &mut *cache };
                let result = work(cache);
                if touch != Touch::Blocks {
                    self.run_bytes.store(cache.runs.bytes(), Relaxed);
                }
                if touch == Touch::All {
                    self.may_hold_blocks.store(cache.may_hold_blocks(), Relaxed);
                    self.metadata_bytes.store(cache.metadata_bytes(), Relaxed);
                }
                result
            },
        )
    }
}

/// How much of a cache some work can change, and so what must be published after it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Touch {
    Blocks,
    Runs,
    All,
}

/// The owner's stay in its cache.
pub(crate) struct Visit<'a>(&'a Shard);

impl Visit<'_> {
    pub(super) fn with<R>(&mut self, work: impl FnOnce(&mut Cache) -> R) -> R {
        // SAFETY: `enter` hands out a visit only when it has won the cache.
        unsafe { self.0.with_cache(Touch::All, work) }
    }

    #[inline(always)]
    pub(crate) fn pop(&mut self, class: usize) -> Option<(Block, u64)> {
        // SAFETY: as in `with`.
        unsafe { self.0.with_cache(Touch::Blocks, |cache| cache.pop(class)) }
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, class: usize, block: Block) -> Result<u64, Block> {
        // SAFETY: as in `with`.
        unsafe { self.0.with_cache(Touch::Blocks, |cache| cache.push(class, block)) }
    }

    #[inline(always)]
    pub(crate) fn take_run(&mut self, bytes: u64) -> Option<Run> {
        // SAFETY: as in `with`.
        unsafe {
            self.0.with_cache(
                Touch::Runs,
                #[inline(always)]
                |cache| cache.runs.take(bytes, |_| true),
            )
        }
    }

    #[inline(always)]
    pub(crate) fn put_run(&mut self, run: Run) -> Result<(), Run> {
        // SAFETY: as in `with`.
        unsafe {
            self.0.with_cache(
                Touch::Runs,
                #[inline(always)]
                |cache| cache.runs.put(run),
            )
        }
    }
}

impl Drop for Visit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.busy.store(false, Release);
    }
}

/// The `LOCKED` flag, held.
pub(super) struct Lock<'a>(pub(super) &'a Shard);

impl Lock<'_> {
    /// # Safety
    ///
    /// The owner is not visiting, and will see a flag before it does.
    pub(super) unsafe fn with<R>(self, work: impl FnOnce(&mut Cache) -> R) -> R {
        // SAFETY: the flag keeps other revokers out, and the caller vouches for the owner.
        unsafe { self.0.with_cache(Touch::All, work) }
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        self.0.state.fetch_and(!LOCKED, Release);
    }
}
