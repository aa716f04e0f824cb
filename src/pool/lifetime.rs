//! A pool's start, its closing and its end.
//!
//! It *closes* with its last handle: heaps are emptied, and later frees go straight to the storage.
//! Every slow path in an open pool holds a handle, so none of them races the closing.
//!
//! It *ends* when it has closed and no page is taken. A buffer's pages stay taken while it sits in
//! a heap, so a hit counts no references, and whoever holds a block or a run can rely on the pool.

#![allow(unsafe_code)]

use std::{
    mem,
    ptr::NonNull,
    sync::atomic::Ordering::{AcqRel, Relaxed},
};

use crossbeam_utils::CachePadded;

use super::{
    queue::Queue,
    state::{Core, Engine, Handle, Serves, Shared},
};
use crate::{
    account::{AccountId, Accounts},
    base::{
        containers::{OnceBox, boxed, unbox},
        error::AllocError,
        sync::AtomicU64,
    },
    front_end::{CLASSES, ClassTable, LooseRuns, RunShape, SizeClasses, Slabs},
    pages::{Geometry, Pages},
    pool::recording::Recording,
    storage::Storage,
    threads::{NearSlot, Notice, Shard, Shards, Template},
};

impl<S: Storage> Core<S> {
    #[inline(never)]
    fn new(pages: Pages<S>, max_events: Option<u64>) -> Result<NonNull<Self>, AllocError> {
        let [handles, anchors, in_flight, credit] = [1, 0, 0, 0].map(AtomicU64::new);
        let [peak_need, peak_seen_live, next_look, peak_live, failures] = Default::default();
        let shared = Shared {
            handles,
            anchors,
            in_flight,
            credit,
            peak_need,
            peak_seen_live,
            next_look,
            peak_live,
            failures,
        };
        boxed(Self {
            accounts: Accounts::new(pages.budget().max_bytes()),
            pages,
            queue: Queue::new(),
            shared: CachePadded::new(shared),
            timer: OnceBox::new(),
            recording: max_events.map(Recording::new),
            plain: OnceBox::new(),
            promised: OnceBox::new(),
        })
    }
}

impl<S: Storage> Handle<S> {
    pub(crate) fn new(
        pages: Pages<S>,
        serves: Serves,
        max_events: Option<u64>,
    ) -> Result<Self, AllocError> {
        let core = Core::new(pages, max_events)?;
        // The page map was made with this one. It is the handles' from here on.
        let pin = Pin(core);
        let handle = Engine::get_or_make(&pin.core().plain, core, serves)?.handle(AccountId::ROOT);
        mem::forget(pin);
        Ok(handle)
    }

    /// A handle to a new account of this pool, which has counted it.
    pub(super) fn of_new_account(engine: &Engine<S>, account: AccountId) -> Self {
        engine.shared.handles.fetch_add(1, Relaxed);
        engine.handle(account)
    }
}

impl<S: Storage> Clone for Handle<S> {
    fn clone(&self) -> Self {
        self.shared.handles.fetch_add(1, Relaxed);
        if self.account != AccountId::ROOT {
            self.accounts.get(self.account).add_handle();
        }
        Self { ..*self }
    }
}

impl<S: Storage> Drop for Handle<S> {
    fn drop(&mut self) {
        if self.account != AccountId::ROOT {
            // What is left drops as a handle to the root, even if a waker panics.
            let rest = Self { account: AccountId::ROOT, ..*self };
            if rest.accounts.get(self.account).drop_handle() {
                rest.close_account(self.account);
            }
            return;
        }
        // Every use of a handle comes before the closing.
        if self.shared.handles.fetch_sub(1, AcqRel) != 1 {
            return;
        }
        let _pin = Pin(self.core);
        for engine in self.engines() {
            engine.shards.close(|_, heap| engine.drain(heap));
            for run in engine.shards.iter().flat_map(|shard| shard.inbox.take(Notice::Closed)) {
                run.into_pages().0.into_iter().for_each(|run| engine.give_back(run));
            }
        }
        self.timer.get().inspect(|timer| timer.stop());
        // Buffers or the timer may keep the pool for a while, and nobody can use its idle memory again.
        if self.pages.is_held_by_others() {
            self.pages.trim();
        }
    }
}

/// Keeps a pool alive as a taken page does, and frees it if nothing else is left.
pub(super) struct Pin<S: Storage>(NonNull<Core<S>>);

// SAFETY: as for a `Handle`.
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

impl<S: Storage> Engine<S> {
    /// Apart, and boxed at once, so that a small stack holds few copies of it.
    #[inline(never)]
    fn new(core: NonNull<Core<S>>, serves: Serves) -> Result<OnceBox<Self>, AllocError> {
        // SAFETY: both callers keep the core alive.
        let Core { pages, recording, .. } = unsafe { core.as_ref() };
        let Geometry { alignment, page_bytes, max_segment_bytes, .. } = *pages.geometry();
        // Nothing in a quota may take more pages than it counts for.
        let is_tight = serves == Serves::Quotas;
        let (sizes, staggers) =
            (SizeClasses::new(pages.geometry(), is_tight), pages.is_on_host() && !is_tight);
        let shape = RunShape {
            page_bytes,
            max_block_bytes: if serves == Serves::Runs { 0 } else { sizes.max_block_bytes },
            max_bytes: max_segment_bytes,
            stagger_bytes: if staggers { alignment } else { 0 },
            pads: staggers && pages.limits().max_bytes.is_none(),
        };
        let (slabs, loose, shards) = (Slabs::new(sizes)?, LooseRuns::new(), Shards::new()?);
        let quick_slot = if recording.is_some() { NearSlot::NONE } else { shards.near_slot() };
        let (classes, block_costs) = (ClassTable::EMPTY, [0; CLASSES]);
        let engine =
            Self { classes, block_costs, slabs, loose, shape, serves, quick_slot, core, shards };
        OnceBox::with(
            engine,
            |Self { classes, block_costs, slabs: Slabs { sizes, .. }, .. }| {
                classes.fill(sizes);
                for (class, block_bytes) in sizes.all().enumerate() {
                    // The last live block of a slab pins all of it.
                    block_costs[class] =
                        if is_tight { sizes.slab_bytes(class) } else { block_bytes } as u32;
                }
            },
        )
    }

    /// The engine in `place`, which is made if it is not there yet.
    fn get_or_make(
        place: &OnceBox<Self>,
        core: NonNull<Core<S>>,
        serves: Serves,
    ) -> Result<&Self, AllocError> {
        match place.get() {
            Some(engine) => Ok(engine),
            None => Ok(place.get_or_take(Self::new(core, serves)?).expect("the new box is full")),
        }
    }

    /// The engine for quotas, for a caller that has a handle.
    pub(super) fn promised(&self) -> Result<&Self, AllocError> {
        Self::get_or_make(&self.promised, self.core, Serves::Quotas)
    }

    /// A handle that the caller has counted.
    fn handle(&self, account: AccountId) -> Handle<S> {
        let slot = if account == AccountId::ROOT { self.quick_slot } else { NearSlot::NONE };
        Handle { engine: self.into(), slot, account }
    }

    /// A handle to the root, unless the pool has closed.
    pub(super) fn upgrade(&self) -> Option<Handle<S>> {
        let one_more = |handles| (handles > 0).then_some(handles + 1);
        self.shared.handles.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        Some(self.handle(AccountId::ROOT))
    }

    /// Exact for a caller that has a handle, or has failed to get one. A buffer that outlives its pool's
    /// handles can still grow, and does so without heaps.
    pub(super) fn is_open(&self) -> bool {
        self.shared.handles.load(Relaxed) > 0
    }

    /// For a caller that holds a handle, a block or a run. The pin must outlive every reference to the engine.
    pub(super) fn pin(&self) -> Pin<S> {
        self.pages.pin();
        Pin(self.core)
    }

    /// Keeps the pool alive for an empty buffer. The caller does so until this returns.
    pub(super) fn add_anchor(&self) {
        if self.shared.anchors.fetch_add(1, Relaxed) == 0 {
            self.pages.pin();
        }
    }

    /// Trades an anchor for a pin.
    ///
    /// # Safety
    ///
    /// The caller has an anchor, which ends here.
    pub(super) unsafe fn end_anchor(&self) -> Pin<S> {
        let pin = self.pin();
        // Each anchor's pin comes before the end of the one that they share.
        if self.shared.anchors.fetch_sub(1, AcqRel) == 1 {
            drop(Pin(self.core));
        }
        pin
    }

    /// Gives the calling thread a shard, if it has none.
    pub(crate) fn register(&self) {
        let take_back = Self::take_back;
        let template = || Template { pool: self.address(), shape: self.shape, take_back };
        if self.is_open() && self.shards.register(template) {
            // A dead thread's runs can serve any size, but its blocks may be of no use to this one.
            self.with_heap(|_, heap| heap.drain_blocks(|blocks| self.free_blocks(blocks)));
        }
    }

    /// # Safety
    ///
    /// The calling thread owns `shard` and is not visiting it, and its pool is of this type and closed.
    unsafe fn take_back(shard: NonNull<Shard>) {
        // SAFETY: the shard lives at least until its pool ends, which the pin puts off. A heap that
        // holds something keeps that pool alive.
        let pin = unsafe {
            let shard = shard.as_ref();
            shard.with_revoked_heap(|heap| {
                let engine = (!heap.is_empty()).then(|| Self::at(shard.pool))?;
                let pin = engine.pin();
                engine.drain(heap);
                Some(pin)
            })
        };
        if let Some(Some(pin)) = pin {
            pin.core().pages.trim();
        }
    }
}
