//! Freeing what the thread's heap had no room for, or what belongs to another's.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::{
    lease::{Lease, Parts, Piece},
    share::WakeOnPanic,
    state::Engine,
};
use crate::{
    account::{AccountId, Debit},
    front_end::{Block, Heap, Lent},
    pages::{Address, Run},
    storage::Storage,
    threads::{Notice, Shard, Visit},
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

/// A debit that is settled on drop, even in a panic. A quota's promise needs the memory to be free first.
struct Unsettled<'a, S: Storage>(&'a Engine<S>, Debit);

impl<S: Storage> Drop for Unsettled<'_, S> {
    fn drop(&mut self) {
        self.0.accounts.returned(self.1);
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
        let mut lease =
            unsafe { Self::from_parts(Parts { record, address, requested_bytes, class }) };
        // SAFETY: the lease or a pin keeps the pool alive for as long as this is used.
        let Some(engine) =
            lease.engine().map(|engine| unsafe { Engine::<S>::at(engine.address()) })
        else {
            return;
        };
        if class == Parts::ANCHOR {
            // SAFETY: the anchor's own.
            let _pin = unsafe { engine.end_anchor() };
            return engine.accounts.release(lease.account());
        }
        engine.record(&lease, false);

        // 1. A hit after all, for a thread that needs a real fence or has very many pools.
        let visit = || engine.shards.visit().filter(|visit| !visit.shard().is_observed());
        if let Some(Debit { account, cost_bytes, .. }) = lease.debit()
            && let Some(mut visit) = visit()
        {
            visit.with_quickly(|heap| {
                heap.tabs.get(account).map(|tab| engine.accounts.clear(tab, cost_bytes))
            });
            if lease.keep_on_tab(visit) {
                return;
            }
        }
        let _settled_last = lease.take_debit().map(|debit| {
            let pin = engine.pin();
            (Unsettled(engine, debit), pin)
        });
        if visit().is_some_and(|visit| lease.keep_or_post(engine, visit)) {
            return;
        }
        // That visit kept nothing, but a closing pool may have seen it and left the heap to this thread.
        engine.shards.empty_own_if_closed();
        lease.count_returned(engine.shards.tally());

        // 3. The rest needs the pool to stay as it is: open, or closed but alive.
        // SAFETY: the lease ends here.
        let piece = unsafe { lease.piece() }.expect("it has an engine");
        let Some(handle) = engine.upgrade() else {
            let _pin = engine.pin();
            return engine.free_after_closing(piece);
        };
        let most_freed_bytes = match &piece {
            &Piece::Block { class, .. } => engine.slabs.sizes.slab_bytes(class),
            Piece::Run(run) => run.bytes(),
        };
        let _wake = WakeOnPanic(engine, AccountId::ROOT);
        handle.register();
        handle.free(piece);
        handle.report_freed(most_freed_bytes);
        handle.release_above_cap();
    }

    /// Frees an uncharged lease within a visit, if it can. The pool may then be gone.
    fn keep_or_post(&self, engine: *const Engine<S>, mut visit: Visit<'_>) -> bool {
        // SAFETY: the caller forgets the lease if the piece is freed.
        let Some(Piece::Run(run)) = (unsafe { self.piece() }) else {
            return self.keep_block(&mut visit).then(|| visit.end_free()).is_some();
        };
        // SAFETY: the run keeps the pool alive.
        let has_idle_cap = unsafe { &*engine }.pages.limits().max_idle_bytes.is_some();
        match owner(&run).filter(|owner| owner.id != visit.shard().id) {
            None => Self::keep_run(visit, run),
            // 2. Another thread's run goes to its inbox, if that takes no accounting.
            Some(owner) => {
                let (bytes, requested_bytes) = (run.bytes(), run.requested_bytes());
                let is_posted = !has_idle_cap && owner.inbox.post(run, Notice::None).is_ok();
                if is_posted {
                    visit.tally().returned_run(bytes, requested_bytes);
                    visit.end_free();
                }
                is_posted
            }
        }
    }
}

impl<S: Storage> Engine<S> {
    /// Returns blocks to their slabs, and emptied slabs to the page map.
    pub(super) fn free_blocks(&self, blocks: impl Iterator<Item = Block>) {
        self.slabs.free(blocks, |run| self.give_back(run));
    }

    /// Gives a run's pages to the page map.
    pub(super) fn free_to_map(&self, run: Lent) {
        self.detach_pages(run).into_iter().for_each(|pages| self.give_back(pages));
    }

    /// Takes a run's pages, once its heap has been told: it must hear that before it can get them again.
    pub(super) fn detach_pages(&self, run: Lent) -> Option<Run> {
        let (pages, record) = run.into_pages();
        if record.is_loose() {
            self.loose.put(record);
        } else if self.is_open() {
            self.post(record);
        }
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
            Piece::Run(run) => self.free_to_map(run),
        }
        self.pages.trim();
    }
}
