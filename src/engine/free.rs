//! Freeing what the thread's heap had no room for, or what belongs to another's.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::{
    lease::{Lease, Parts, Piece},
    state::Engine,
};
use crate::{
    heap::{Heap, Lent},
    pages::{Address, Run},
    shard::{Notice, Shard},
    slab::Block,
    storage::Storage,
};

/// The shard that a run belongs to, if any.
fn owner<'a>(run: &Lent) -> Option<&'a Shard> {
    // SAFETY: a shard lives as long as its pool, which every caller keeps alive while it uses this.
    unsafe { run.home.shard.0.cast::<Shard>().as_ref() }
}

/// A piece that goes to its slab or to the page map, unless a heap takes it first.
struct Unfreed<'a, S: Storage> {
    engine: &'a Engine<S>,
    piece: Option<Piece>,
}

impl<S: Storage> Drop for Unfreed<'_, S> {
    fn drop(&mut self) {
        match self.piece.take() {
            Some(Piece::Block { block, .. }) => self.engine.free_blocks([block].into_iter()),
            Some(Piece::Run(run)) => self.engine.free_to_map(run),
            None => {}
        }
    }
}

impl<S: Storage> Lease<S> {
    /// Frees the lease made of these [`Parts`].
    ///
    /// # Safety
    ///
    /// The lease ends here.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn free_slowly(
        record: NonNull<()>,
        address: Address,
        requested_bytes: u32,
        class: u8,
    ) {
        // SAFETY: the caller's promise.
        let lease = unsafe { Self::from_parts(Parts { record, address, requested_bytes, class }) };
        // SAFETY: each step below either frees the piece and returns, or leaves it alone.
        let piece = || unsafe { lease.piece() }.expect("it has an engine");
        let Some(engine) = lease.engine() else { return };

        // 1. A hit after all, for a thread that needs a real fence or has very many pools.
        if let Some(mut visit) = engine.shards.visit() {
            let kept = match piece() {
                Piece::Block { .. } => {
                    lease.keep_block(&mut visit).then(|| visit.end_free()).is_some()
                }
                Piece::Run(run) => Self::keep_run(visit, run),
            };
            if kept {
                return;
            }
        }
        // That visit kept nothing, but a closing pool may have seen it and left the heap to this thread.
        engine.shards.empty_own_if_closed();
        lease.count(engine.shards.tally(), false);

        // 2. Another thread's run goes to its inbox, if that takes no accounting.
        if let Piece::Run(run) = piece()
            && let (Some(owner), Some(own_id)) = (owner(&run), engine.shards.own_id())
            && owner.id != own_id
            && engine.pages.limits.max_idle_bytes.is_none()
            && owner.inbox.post(run, Notice::None).is_ok()
        {
            return;
        }

        // 3. The rest needs the pool to stay as it is: open, or closed but alive.
        let Some(handle) = engine.upgrade() else {
            let _pin = engine.pin();
            return engine.free_after_closing(piece());
        };
        handle.register();
        handle.free(piece());
        handle.release_above_cap();
    }
}

impl<S: Storage> Engine<S> {
    /// Returns blocks to their slabs, and emptied slabs to the page map.
    pub(super) fn free_blocks(&self, blocks: impl Iterator<Item = Block>) {
        self.slabs.free(blocks, |run| self.pages.give_back(run));
    }

    /// Gives a run's pages to the page map.
    pub(super) fn free_to_map(&self, run: Lent) {
        self.take_pages(run).into_iter().for_each(|pages| self.pages.give_back(pages));
    }

    /// Takes a run's pages, once its heap has been told: it must hear that before it can get them again.
    pub(super) fn take_pages(&self, run: Lent) -> Option<Run> {
        let (pages, record) = run.into_pages();
        record.into_iter().for_each(|record| self.post(record));
        pages
    }

    /// Frees a piece into its heap, or else past it.
    fn free(&self, piece: Piece) {
        // Getting room can call the storage, which may panic.
        let mut left = Unfreed { engine: self, piece: None };
        match &*left.piece.insert(piece) {
            &Piece::Block { class, .. } => {
                let block_bytes = self.slabs.sizes.block_bytes(class);
                self.make_room(|heap| {
                    heap.bins.widening_bytes(class, block_bytes).min(block_bytes)
                });
            }
            Piece::Run(run) => {
                let (bytes, Some(owner)) = (run.bytes(), owner(run)) else { return };
                if Some(owner.id) != self.shards.own_id() {
                    let has_credit = self.obtain_all_credit(bytes);
                    if let Some(Piece::Run(run)) = left.piece.take_if(|_| has_credit) {
                        self.post(run);
                    }
                    return;
                }
                self.make_room(|_| bytes);
            }
        }
        self.with_heap(|_, heap| {
            left.piece = left.piece.take().and_then(|piece| self.keep(heap, piece))
        });
    }

    /// Puts a block or one of its own runs in the thread's heap, or hands it back for want of room.
    fn keep(&self, heap: &mut Heap, piece: Piece) -> Option<Piece> {
        match piece {
            Piece::Block { block, class } => {
                if heap.bins.is_full(class) && !self.widen(heap, class) {
                    heap.bins.shed(class, |blocks| self.free_blocks(blocks));
                }
                heap.bins.push(class, block).err().map(|block| Piece::Block { block, class })
            }
            Piece::Run(run) if heap.has_room(run.bytes()) => {
                heap.put(run);
                None
            }
            piece => Some(piece),
        }
    }

    fn post(&self, run: Lent) {
        let owner = owner(&run).expect("only a heap's runs are posted");
        match owner.inbox.post(run, Notice::Inactive) {
            Ok(true) => self.shards.activate(owner),
            Ok(false) => {}
            Err(_) => unreachable!("the caller has a handle"),
        }
    }

    fn free_after_closing(&self, piece: Piece) {
        match piece {
            Piece::Block { block, .. } => self.free_blocks([block].into_iter()),
            Piece::Run(run) => {
                run.into_pages().0.into_iter().for_each(|run| self.pages.give_back(run))
            }
        }
        self.pages.trim();
    }
}
