//! What a pool is made of: a core, and one or two engines that share its pages.

#![allow(unsafe_code)]

use std::{ops::Deref, ptr::NonNull};

use crossbeam_utils::CachePadded;

use super::queue::Queue;
use crate::{
    account::{AccountId, Accounts},
    base::{
        containers::OnceBox,
        sync::{AtomicU64, Gauge, Timer},
    },
    front_end::{CLASSES, ClassTable, LooseRuns, RunShape, Slabs},
    pages::{Address, Pages},
    pool::recording::Recording,
    storage::Storage,
    threads::{NearSlot, Shards},
};

pub(crate) struct Core<S: Storage> {
    pub(crate) pages: Pages<S>,
    pub(super) accounts: Accounts,
    pub(super) queue: Queue,
    pub(super) shared: CachePadded<Shared>,
    pub(super) timer: OnceBox<Timer>,
    pub(super) recording: Option<Recording>,
    /// For all requests outside quotas. The engines are last, since they hold thread-local slots.
    pub(super) plain: OnceBox<Engine<S>>,
    /// From the first quota on, for the requests of all quotas.
    pub(super) promised: OnceBox<Engine<S>>,
}

/// What only the slow paths write.
pub(super) struct Shared {
    pub(super) handles: AtomicU64,
    /// The empty buffers. They share one pin, since there can be more of them than pins.
    pub(super) anchors: AtomicU64,
    /// See [`in_flight`](super::in_flight).
    pub(super) in_flight: AtomicU64,
    /// Under a cap on idle bytes, the credit of all heaps and inboxes.
    pub(super) credit: AtomicU64,
    /// The most bytes that the pool has needed lately. It only steers releases.
    pub(super) peak_need: Gauge,
    /// The same for the live bytes, as far as it has looked, and its size at which it looks again.
    pub(super) peak_seen_live: Gauge,
    pub(super) next_look: Gauge,
    pub(super) peak_live: Gauge,
    pub(super) failures: Gauge,
}

/// Heaps and slabs, which cut the core's pages up.
pub(crate) struct Engine<S: Storage> {
    pub(super) classes: ClassTable,
    /// What a block of each class counts for.
    pub(super) block_costs: [u32; CLASSES],
    pub(super) slabs: Slabs,
    pub(super) loose: LooseRuns,
    pub(super) shape: RunShape,
    pub(super) serves: Serves,
    /// The shards' slot, or none if every request is to be recorded.
    pub(super) quick_slot: NearSlot,
    /// With the right to free it.
    pub(super) core: NonNull<Core<S>>,
    /// Last, since it ends the hold on the slot.
    pub(super) shards: Shards,
}

/// Which requests an engine gets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Serves {
    AnySize,
    /// Only large ones, so that it has no use for size classes.
    Runs,
    Quotas,
}

/// A counted handle to an account and the engine that serves it, which keeps the pool's heaps open.
pub(crate) struct Handle<S: Storage> {
    pub(super) engine: NonNull<Engine<S>>,
    /// For the hits that are inlined, which only the root has.
    pub(crate) slot: NearSlot,
    pub(super) account: AccountId,
}

// SAFETY: a pool is shared through atomics and the protocols of its layers, and a storage and its
// segments are `Send + Sync`.
unsafe impl<S: Storage> Send for Handle<S> {}
// SAFETY: as above.
unsafe impl<S: Storage> Sync for Handle<S> {}

// A panic in the storage leaves the pool whole.
impl<S: Storage> std::panic::RefUnwindSafe for Engine<S> {}

impl<S: Storage> Deref for Handle<S> {
    type Target = Engine<S>;

    #[inline(always)]
    fn deref(&self) -> &Engine<S> {
        // SAFETY: a pool lives while it has a handle.
        unsafe { self.engine.as_ref() }
    }
}

impl<S: Storage> Deref for Engine<S> {
    type Target = Core<S>;

    #[inline(always)]
    fn deref(&self) -> &Core<S> {
        // SAFETY: the core owns its engines.
        unsafe { self.core.as_ref() }
    }
}

impl<S: Storage> Core<S> {
    pub(crate) fn pages(&self) -> &Pages<S> {
        &self.pages
    }

    pub(crate) fn storage(&self) -> &S {
        self.pages.storage()
    }

    pub(crate) fn alignment(&self) -> u64 {
        self.pages.geometry().alignment
    }

    pub(crate) fn page_bytes(&self) -> u64 {
        self.pages.geometry().page_bytes
    }

    pub(super) fn plain(&self) -> &Engine<S> {
        self.plain.get().expect("a pool starts with it")
    }

    pub(super) fn engines(&self) -> impl Iterator<Item = &Engine<S>> {
        [&self.plain, &self.promised].into_iter().filter_map(OnceBox::get)
    }
}

impl<S: Storage> Engine<S> {
    pub(crate) fn shares_pages_with(&self, other: &Self) -> bool {
        self.core == other.core
    }

    /// The engine as the layers below know it.
    pub(super) fn address(&self) -> Address {
        Address(std::ptr::from_ref(self).cast_mut().cast())
    }

    /// # Safety
    ///
    /// `pool` is the [`address`](Self::address) of an engine that lives for `'a`.
    pub(super) unsafe fn at<'a>(pool: Address) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*pool.0.cast() }
    }
}
