//! The size-class front end: pages, slabs and shards put together, for any storage.
//!
//! An engine frees itself. Its `pins` are one large weight for all its handles, plus the bytes of
//! every block that is out of its ring and every run that is neither idle nor a slab. A buffer's
//! bytes stay counted while it sits in a cache, so the hit path never touches the count, and whoever
//! holds a block or a run can rely on the engine.

#![allow(unsafe_code)]

mod acquire;
mod lease;
mod reclaim;
mod report;

use std::{
    ops::Deref,
    ptr::NonNull,
    sync::atomic::Ordering::{AcqRel, Relaxed},
};

use crossbeam_utils::CachePadded;

pub(crate) use self::{acquire::Placement, lease::Lease};
use crate::{
    classes::{SizeClasses, Slabs},
    error::AllocError,
    pages::Pages,
    shards::{Cache, CacheLimits, Home, Local, Shards},
    storage::Storage,
    sync::{Arc, AtomicU64},
};

/// Outweighs any number of bytes, so no order of pinning and unpinning reaches zero under a handle.
const HANDLES: u64 = 1 << 62;

/// Within these, the threads' blocks together may take a sixteenth of the reserved bytes.
const MIN_CACHED_BLOCK_BYTES: u64 = 1 << 20;
const MAX_CACHED_BLOCK_BYTES: u64 = 16 << 20;
const MAX_CACHED_RUN_BYTES: u64 = 4 << 30;

pub(crate) struct Engine<S: Storage> {
    shards: Shards,
    slabs: Slabs,
    pages: Pages<S>,
    limits: CacheLimits,
    max_idle_bytes: Option<u64>,
    /// This engine, with the right to free it.
    this: NonNull<Self>,
    counters: CachePadded<Counters>,
}

/// What only the slow paths write.
struct Counters {
    pins: AtomicU64,
    misses: AtomicU64,
    failures: AtomicU64,
}

/// A counted handle to an engine, which keeps its caches open.
pub(crate) struct Handle<S: Storage> {
    engine: NonNull<Engine<S>>,
    _open: Arc<Open<S>>,
}

/// Closes the engine when the last handle drops.
struct Open<S: Storage>(NonNull<Engine<S>>);

// SAFETY: an engine is shared through atomics and the protocols of its layers, and a storage and its
// segments are `Send + Sync`. Each type here is an engine or a counted pointer to one.
unsafe impl<S: Storage> Send for Handle<S> {}
// SAFETY: as above.
unsafe impl<S: Storage> Sync for Handle<S> {}
// SAFETY: as above.
unsafe impl<S: Storage> Send for Open<S> {}
// SAFETY: as above.
unsafe impl<S: Storage> Sync for Open<S> {}

// A panic in the storage leaves the engine whole.
impl<S: Storage> std::panic::RefUnwindSafe for Engine<S> {}

impl<S: Storage> Handle<S> {
    pub(crate) fn new(pages: Pages<S>, max_idle_bytes: Option<u64>) -> Result<Self, AllocError> {
        // What a thread caches, it can strand, so the caches shrink with the limits. Under a cap on
        // idle bytes runs are not cached at all, since the cap could not see them.
        let share = if cfg!(loom) { u64::MAX } else { pages.budget.max_bytes() / 16 };
        let limits = CacheLimits {
            block_bytes: MAX_CACHED_BLOCK_BYTES
                .min(share)
                .min(max_idle_bytes.unwrap_or(u64::MAX) / 16),
            run_bytes: if max_idle_bytes.is_some() { 0 } else { MAX_CACHED_RUN_BYTES.min(share) },
        };
        let engine = NonNull::from(Box::leak(Box::new(Engine {
            shards: Shards::new(),
            slabs: Slabs::new(SizeClasses::new(&pages.geometry))?,
            pages,
            limits,
            max_idle_bytes,
            this: NonNull::dangling(),
            counters: CachePadded::new(Counters {
                pins: AtomicU64::new(HANDLES),
                misses: AtomicU64::new(0),
                failures: AtomicU64::new(0),
            }),
        })));
        // SAFETY: nobody else has the engine yet.
        unsafe { (*engine.as_ptr()).this = engine };
        Ok(Self { engine, _open: Arc::new(Open(engine)) })
    }
}

impl<S: Storage> Clone for Handle<S> {
    fn clone(&self) -> Self {
        Self { engine: self.engine, _open: Arc::clone(&self._open) }
    }
}

impl<S: Storage> Deref for Handle<S> {
    type Target = Engine<S>;

    #[inline(always)]
    fn deref(&self) -> &Engine<S> {
        // SAFETY: the handles' pin keeps the engine alive.
        unsafe { self.engine.as_ref() }
    }
}

impl<S: Storage> Drop for Open<S> {
    fn drop(&mut self) {
        let mut pins = Pins { engine: self.0, count: HANDLES };
        // SAFETY: `pins` keeps the engine alive.
        let engine = unsafe { self.0.as_ref() };
        if let Some(farewell) =
            engine.shards.close(|mut cache| pins.count += engine.drain(&mut cache))
        {
            farewell.say();
        }
        // Buffers may keep the engine for long, and nobody can use its idle memory again.
        if engine.counters.pins.load(Relaxed) != pins.count {
            engine.pages.trim();
        }
    }
}

/// Pins that the holder is done with. They keep the engine alive until this value drops.
struct Pins<S: Storage> {
    engine: NonNull<Engine<S>>,
    count: u64,
}

impl<S: Storage> Drop for Pins<S> {
    fn drop(&mut self) {
        if self.count == 0 {
            return;
        }
        // SAFETY: these pins keep the engine alive up to the subtraction.
        let pins = &unsafe { self.engine.as_ref() }.counters.pins;
        // Every use of the engine comes before its end. No fence, which ThreadSanitizer cannot see.
        if pins.fetch_sub(self.count, AcqRel) == self.count {
            // SAFETY: those were the last pins, and the engine came from a box.
            drop(unsafe { Box::from_raw(self.engine.as_ptr()) });
        }
    }
}

impl<S: Storage> Engine<S> {
    pub(crate) fn storage(&self) -> &S {
        &self.pages.storage
    }

    pub(crate) fn alignment(&self) -> u64 {
        self.pages.geometry.alignment
    }

    /// The caller has a handle, or other pins that it keeps.
    fn pin(&self, bytes: u64) {
        self.counters.pins.fetch_add(bytes, Relaxed);
    }

    /// Pins to give up, for a caller that has a handle.
    fn unpin(&self, bytes: u64) {
        drop(Pins { engine: self.this, count: bytes });
    }

    fn local<'a>(&self) -> Option<Local<'a>> {
        self.shards.local(Home {
            pool: self.this.as_ptr().cast(),
            keeps_caches: self.max_idle_bytes.is_none(),
            take_back: Self::take_back,
        })
    }

    fn cache_limits(&self) -> CacheLimits {
        let share = self.pages.budget.reserved() / 16 / self.shards.count().max(1);
        let block_bytes = share.max(MIN_CACHED_BLOCK_BYTES).min(self.limits.block_bytes);
        CacheLimits { block_bytes, ..self.limits }
    }

    /// Runs `work` on the thread's cache or, failing that, on one with no room. It must not call the
    /// storage, which may take long and may use the pool.
    fn with_cache<R>(&self, local: Option<Local<'_>>, work: impl FnOnce(&mut Cache) -> R) -> R {
        let work = |cache: &mut Cache, own: bool| {
            if own {
                cache.equip(&self.slabs.sizes, self.cache_limits());
            }
            work(cache)
        };
        Local::visit(local, work)
    }

    /// # Safety
    ///
    /// `engine` is an engine's `this`, and `cache` holds something of that engine.
    unsafe fn take_back(engine: *const (), mut cache: Cache) {
        // SAFETY: the cache's pins keep the engine alive, and pass to `_pins`.
        let engine = unsafe { &*engine.cast::<Self>() };
        let _pins = Pins { engine: engine.this, count: engine.drain(&mut cache) };
        engine.release_excess();
    }
}
