//! What an engine is made of.

#![allow(unsafe_code)]

use std::{ops::Deref, ptr::NonNull};

use crossbeam_utils::CachePadded;

use crate::{
    heap::RunShape,
    meta::OnceBox,
    pages::{Address, Pages},
    shard::{NearSlot, Shards},
    slab::{ClassTable, Slabs},
    storage::Storage,
    sync::{AtomicU64, Timer},
};

pub(crate) struct Engine<S: Storage> {
    pub(super) classes: ClassTable,
    pub(super) slabs: Slabs,
    pub(super) pages: Pages<S>,
    pub(super) shape: RunShape,
    /// This engine, with the right to free it.
    pub(super) this: NonNull<Self>,
    pub(super) shared: CachePadded<Shared>,
    pub(super) timer: OnceBox<Timer>,
    /// Last, since it ends the pool's hold on its thread-local slot.
    pub(super) shards: Shards,
}

/// What only the slow paths write.
pub(super) struct Shared {
    pub(super) handles: AtomicU64,
    /// Threads that may be holding pages which are neither lent nor idle. It only steers retries.
    pub(super) in_flight: AtomicU64,
    /// Under a cap on idle bytes, the credit of all heaps and inboxes.
    pub(super) credit: AtomicU64,
    /// The most bytes that the pool has needed lately. It only steers releases.
    pub(super) peak_need: AtomicU64,
    pub(super) failures: AtomicU64,
}

/// Which requests an engine gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Serves {
    AnySize,
    /// Only large ones, so that it has no use for size classes.
    Runs,
}

/// A counted handle to an engine, which keeps its heaps open.
pub(crate) struct Handle<S: Storage> {
    pub(super) engine: NonNull<Engine<S>>,
    pub(crate) slot: NearSlot,
}

// SAFETY: an engine is shared through atomics and the protocols of its layers, and a storage and its
// segments are `Send + Sync`.
unsafe impl<S: Storage> Send for Handle<S> {}
// SAFETY: as above.
unsafe impl<S: Storage> Sync for Handle<S> {}

// A panic in the storage leaves the engine whole.
impl<S: Storage> std::panic::RefUnwindSafe for Engine<S> {}

impl<S: Storage> Deref for Handle<S> {
    type Target = Engine<S>;

    #[inline(always)]
    fn deref(&self) -> &Engine<S> {
        // SAFETY: an engine lives while it has a handle.
        unsafe { self.engine.as_ref() }
    }
}

impl<S: Storage> Engine<S> {
    pub(crate) fn storage(&self) -> &S {
        &self.pages.storage
    }

    pub(crate) fn alignment(&self) -> u64 {
        self.pages.geometry.alignment
    }

    pub(crate) fn page_bytes(&self) -> u64 {
        self.pages.geometry.page_bytes
    }

    /// The engine as the layers below know it.
    pub(super) fn address(&self) -> Address {
        Address(self.this.as_ptr().cast())
    }

    /// # Safety
    ///
    /// `pool` is the [`address`](Self::address) of an engine that lives for `'a`.
    pub(super) unsafe fn at<'a>(pool: Address) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*pool.0.cast() }
    }
}
