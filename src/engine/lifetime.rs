//! An engine's start, its closing and its end.
//!
//! It *closes* with its last handle: heaps are emptied, and later frees go straight to the storage.
//! Every slow path in an open pool holds a handle, so none of them races the closing.
//!
//! It *ends* when it has closed and no page is taken. A buffer's pages stay taken while it sits in
//! a heap, so a hit counts no references, and whoever holds a block or a run can rely on the engine.

#![allow(unsafe_code)]

use std::{
    ptr::NonNull,
    sync::atomic::Ordering::{AcqRel, Relaxed},
};

use crossbeam_utils::CachePadded;

use super::state::{Engine, Handle, Serves, Shared};
use crate::{
    error::AllocError,
    heap::RunShape,
    meta::{OnceBox, boxed, unbox},
    pages::{Geometry, Pages},
    shard::{Notice, Shard, Shards, Template},
    slab::{ClassTable, SizeClasses, Slabs},
    storage::Storage,
    sync::AtomicU64,
};

impl<S: Storage> Handle<S> {
    pub(crate) fn new(pages: Pages<S>, serves: Serves) -> Result<Self, AllocError> {
        let Geometry { alignment, page_bytes, max_segment_bytes, .. } = pages.geometry;
        let sizes = SizeClasses::new(&pages.geometry);
        let shape = RunShape {
            page_bytes,
            max_block_bytes: if serves == Serves::Runs { 0 } else { sizes.max_block_bytes },
            max_bytes: max_segment_bytes,
            stagger_bytes: if pages.is_on_host() { alignment } else { 0 },
            pads: pages.is_on_host() && pages.limits.max_bytes.is_none(),
        };
        let [in_flight, credit, peak_need, failures] = [0; 4].map(AtomicU64::new);
        let handles = AtomicU64::new(1);
        let shared = Shared { handles, in_flight, credit, peak_need, failures };
        let (slabs, shards) = (Slabs::new(sizes)?, Shards::new()?);
        let slot = shards.near_slot();
        let (this, shared) = (NonNull::dangling(), CachePadded::new(shared));
        let mut engine = boxed(Engine {
            classes: ClassTable::EMPTY,
            slabs,
            pages,
            shape,
            this,
            shared,
            timer: OnceBox::new(),
            shards,
        })?;
        // SAFETY: nobody else has the engine yet.
        let (this, new) = (engine, unsafe { engine.as_mut() });
        new.this = this;
        new.classes.fill(&new.slabs.sizes);
        Ok(Self { engine, slot })
    }
}

impl<S: Storage> Clone for Handle<S> {
    fn clone(&self) -> Self {
        self.shared.handles.fetch_add(1, Relaxed);
        Self { ..*self }
    }
}

impl<S: Storage> Drop for Handle<S> {
    fn drop(&mut self) {
        // Every use of a handle comes before the closing.
        if self.shared.handles.fetch_sub(1, AcqRel) != 1 {
            return;
        }
        // The page map was made with this one.
        let _pin = Pin(self.engine);
        self.shards.close(|_, heap| self.drain(heap));
        for run in self.shards.iter().flat_map(|shard| shard.inbox.take(Notice::Closed)) {
            run.into_pages().0.into_iter().for_each(|run| self.pages.give_back(run));
        }
        let timer = self.timer.get().inspect(|timer| timer.stop());
        // Buffers or the timer may keep the engine for a while, and nobody can use its idle memory again.
        if self.pages.taken_bytes() > 0 || timer.is_some() {
            self.pages.trim();
        }
    }
}

/// Keeps an engine alive as a taken page does, and frees it if nothing else is left.
pub(super) struct Pin<S: Storage>(NonNull<Engine<S>>);

// SAFETY: as for a `Handle`.
unsafe impl<S: Storage> Send for Pin<S> {}

impl<S: Storage> Pin<S> {
    pub(super) fn engine(&self) -> &Engine<S> {
        // SAFETY: the pin keeps the engine alive.
        unsafe { self.0.as_ref() }
    }
}

impl<S: Storage> Drop for Pin<S> {
    fn drop(&mut self) {
        // SAFETY: the pin keeps the engine alive until it ends.
        if Pages::<S>::unpin(unsafe { self.0.as_ref() }.pages.pins()) {
            // SAFETY: nothing else is left, and the engine was boxed.
            unsafe { unbox(self.0) };
        }
    }
}

impl<S: Storage> Engine<S> {
    /// A handle, unless the pool has closed.
    pub(super) fn upgrade(&self) -> Option<Handle<S>> {
        let one_more = |handles| (handles > 0).then_some(handles + 1);
        self.shared.handles.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        Some(Handle { engine: self.this, slot: self.shards.near_slot() })
    }

    /// For a caller that holds a handle, a block or a run. The pin must outlive every reference to the engine.
    pub(super) fn pin(&self) -> Pin<S> {
        self.pages.pin();
        Pin(self.this)
    }

    /// Gives the calling thread a shard, if it has none. The caller has a handle.
    pub(super) fn register(&self) {
        let take_back = Self::take_back;
        if self.shards.register(|| Template { pool: self.address(), shape: self.shape, take_back })
        {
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
            shard.with_closed_heap(|heap| {
                let engine = (!heap.is_empty()).then(|| Self::at(shard.pool))?;
                let pin = engine.pin();
                engine.drain(heap);
                Some(pin)
            })
        };
        if let Some(Some(pin)) = pin {
            pin.engine().pages.trim();
        }
    }
}
