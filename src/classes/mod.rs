//! Size classes, and the slabs that serve them. A slab is a run of pages cut into equal blocks.
//!
//! A slab's record outlives it, because a paused thread may still be reading the ring. The record
//! keeps its class and capacity for life and goes through these states:
//!
//! - **open**: it has a run, and each index is in the ring or held as a [`Block`].
//! - **retired**: one thread took every index, and so the run. The record waits among the spares.
//!
//! Each class lists its slabs that may have free blocks. The list is allowed to hold full and
//! retired ones, which a claim removes when it meets them.

mod size;
mod stack;

use std::{
    iter,
    sync::atomic::Ordering::{AcqRel, Relaxed},
};

pub(crate) use self::size::{Fit, SMALL_BYTES, SizeClasses};
use self::stack::{Link, Stack};
use crate::{
    blocks::{Claimed, Ring},
    error::AllocError,
    meta::{Array, Table},
    pages::{Address, Place, Run},
    sync::{AtomicBool, AtomicPtr, AtomicU64},
};

/// A block that is out of its slab's ring, owned by whoever holds this value.
#[derive(Debug)]
#[must_use]
pub(crate) struct Block {
    pub(crate) address: Address,
    pub(crate) id: BlockId,
}

/// A block's class, slab and index in one number. Its top bit is set, unlike a [`Place`]'s.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockId(pub(crate) u64);

impl BlockId {
    pub(crate) const TAG: u64 = 1 << 63;

    fn new(class: usize, slab: u32, index: u32) -> Self {
        Self(Self::TAG | (u64::from(slab) << 32) | (u64::from(index) << 8) | class as u64)
    }

    #[inline(always)]
    pub(crate) fn class(self) -> usize {
        usize::from(self.0 as u8)
    }

    fn slab(self) -> u32 {
        ((self.0 & !Self::TAG) >> 32) as u32
    }

    fn index(self) -> u32 {
        self.0 as u32 >> 8
    }
}

struct Slab {
    ring: Ring,
    /// Whether it is on its class's list, or about to be. Only ever swapped: see `unlist`.
    listed: AtomicBool,
    below_listed: Link,
    below_spare: Link,
    /// The run, valid for a thread that holds an index. The ring publishes it.
    place: AtomicU64,
    address: AtomicPtr<u8>,
    bytes: u64,
    class: usize,
    fit: Fit,
}

impl Slab {
    fn place(&self) -> Place {
        Place(self.place.load(Relaxed))
    }
}

struct Class {
    listed: Stack,
    /// By [`Fit`].
    spares: [Stack; 2],
}

/// An open slab, as it stood while it was read.
pub(crate) struct SlabView {
    pub(crate) class: usize,
    pub(crate) place: Place,
    pub(crate) bytes: u64,
    pub(crate) blocks: u64,
    pub(crate) free_blocks: u64,
}

/// The `place` of a retired slab.
const NOWHERE: u64 = u64::MAX;

pub(crate) struct Slabs {
    pub(crate) sizes: SizeClasses,
    classes: Array<Class>,
    slabs: Table<Slab>,
    ring_bytes: AtomicU64,
}

impl Slabs {
    pub(crate) fn new(sizes: SizeClasses) -> Result<Self, AllocError> {
        let class = || Class { listed: Stack::new(), spares: [Stack::new(), Stack::new()] };
        let classes = Array::new(sizes.count(), class)?;
        Ok(Self { sizes, classes, slabs: Table::new(), ring_bytes: AtomicU64::new(0) })
    }

    /// Takes up to `max` blocks from one open slab, and returns how many.
    pub(crate) fn claim(&self, class: usize, max: usize, mut each: impl FnMut(Block)) -> usize {
        let listed = &self.classes[class].listed;
        while let Some(top) = listed.top() {
            let (id, slab) = (top.id(), &self.slabs[top.id()]);
            let count = self.claim_from(id, slab, max, &mut each);
            if count > 0 {
                return count;
            }
            if listed.remove(top, &slab.below_listed) {
                self.unlist(id, slab);
            }
        }
        0
    }

    /// Takes a block from a slab that seems to lie in none of the segments in `avoid`. The slab
    /// can move just before the claim, so the caller checks again.
    pub(crate) fn claim_apart(&self, class: usize, avoid: &[u32]) -> Option<Block> {
        let top = self.classes[class].listed.top().map(|top| top.id());
        let mut block = None;
        // Stale links can form a loop, hence the bound.
        iter::successors(top, |&id| self.slabs.get(id)?.below_listed.next())
            .take(self.slabs.len() as usize)
            .filter_map(|id| Some((id, self.slabs.get(id)?)))
            .filter(|(_, slab)| !avoid.contains(&slab.place().segment()))
            .any(|(id, slab)| self.claim_from(id, slab, 1, |claimed| block = Some(claimed)) > 0);
        block
    }

    fn claim_from(&self, id: u32, slab: &Slab, max: usize, mut each: impl FnMut(Block)) -> usize {
        let block_bytes = self.sizes.block_bytes(slab.class);
        slab.ring.claim_batch(max, |claimed| {
            // Read after the claim: before it, the record may have had another run.
            let start = Address(slab.address.load(Relaxed));
            let address = start.plus(u64::from(claimed.index()) * block_bytes);
            each(Block { address, id: BlockId::new(slab.class, id, claimed.index()) });
        })
    }

    /// Makes a slab of `run`, whose size suits `class` and `fit`, and takes between one and `max` of
    /// its blocks. On failure the run comes back.
    pub(crate) fn open(
        &self,
        (class, fit): (usize, Fit),
        run: Run,
        max: usize,
        mut each: impl FnMut(Block),
    ) -> Result<usize, Run> {
        let Ok((id, slab)) = self.record(class, fit, run.bytes) else { return Err(run) };
        slab.place.store(run.place.0, Relaxed);
        slab.address.store(run.address.0, Relaxed);
        let kept = slab.ring.capacity().min(max as u32);
        if kept < slab.ring.capacity() {
            slab.ring.restock(kept);
            self.list(id, slab);
        }
        let block_bytes = self.sizes.block_bytes(class);
        for index in 0..kept {
            let address = run.address.plus(u64::from(index) * block_bytes);
            each(Block { address, id: BlockId::new(class, id, index) });
        }
        Ok(kept as usize)
    }

    /// A retired record or a new one. Either way the caller holds every index.
    fn record(&self, class: usize, fit: Fit, bytes: u64) -> Result<(u32, &Slab), AllocError> {
        let spares = &self.classes[class].spares[fit as usize];
        while let Some(top) = spares.top() {
            let slab = &self.slabs[top.id()];
            if spares.remove(top, &slab.below_spare) {
                return Ok((top.id(), slab));
            }
        }
        let ring = Ring::drained((bytes / self.sizes.block_bytes(class)) as u32)?;
        self.ring_bytes.fetch_add(ring.metadata_bytes(), Relaxed);
        self.slabs.push(Slab {
            ring,
            listed: AtomicBool::new(false),
            below_listed: Link::new(),
            below_spare: Link::new(),
            place: AtomicU64::new(NOWHERE),
            address: AtomicPtr::new(Address::NONE.0),
            bytes,
            class,
            fit,
        })
    }

    /// Returns blocks to their slabs, and passes on the run of each slab that this empties.
    pub(crate) fn free(
        &self,
        blocks: impl IntoIterator<Item = Block>,
        mut retired: impl FnMut(Run),
    ) {
        let mut blocks = blocks.into_iter().peekable();
        while let Some(first) = blocks.next() {
            let id = first.id.slab();
            let slab = &self.slabs[id];
            let siblings = iter::from_fn(|| blocks.next_if(|block| block.id.slab() == id));
            for block in iter::once(first).chain(siblings) {
                slab.ring.free(Claimed::from_held(block.id.index()));
            }
            if slab.ring.claim_all() {
                retired(self.retire(id, slab));
            } else {
                self.list(id, slab);
            }
        }
    }

    /// The caller holds every index.
    fn retire(&self, id: u32, slab: &Slab) -> Run {
        let address = Address(slab.address.load(Relaxed));
        let run = Run { place: slab.place(), address, bytes: slab.bytes };
        slab.place.store(NOWHERE, Relaxed);
        self.classes[slab.class].spares[slab.fit as usize].push(id, &slab.below_spare);
        run
    }

    fn list(&self, id: u32, slab: &Slab) {
        if !slab.listed.swap(true, AcqRel) {
            self.classes[slab.class].listed.push(id, &slab.below_listed);
        }
    }

    /// Finishes the removal of a slab that looked full.
    ///
    /// A racing free swaps `listed` too. If its swap is the earlier, this one acquires its block and
    /// lists the slab again; if the later, it acquires the removal and does so itself.
    fn unlist(&self, id: u32, slab: &Slab) {
        slab.listed.swap(false, AcqRel);
        if slab.ring.available() > 0 {
            self.list(id, slab);
        }
    }

    /// Where a block that the caller holds lies.
    pub(crate) fn place(&self, id: BlockId) -> Place {
        self.slabs[id.slab()]
            .place()
            .plus(u64::from(id.index()) * self.sizes.block_bytes(id.class()))
    }

    pub(crate) fn views(&self) -> impl Iterator<Item = SlabView> {
        self.slabs.iter().filter_map(|(_, slab)| {
            Some(SlabView {
                class: slab.class,
                place: Some(slab.place()).filter(|place| place.0 != NOWHERE)?,
                bytes: slab.bytes,
                blocks: slab.ring.capacity().into(),
                free_blocks: slab.ring.available() as u64,
            })
        })
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        size_of_val(&*self.classes) as u64
            + self.slabs.metadata_bytes()
            + self.ring_bytes.load(Relaxed)
    }
}
