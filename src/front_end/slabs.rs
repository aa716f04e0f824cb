//! All the slabs of one account.
//!
//! Each class lists its slabs that may have free blocks. A list may also name full slabs, and records
//! that have passed to another class or been freed. A claim removes those when it meets them.

#![allow(unsafe_code)]

use super::{
    size_class::SizeClasses,
    slab::{Block, Slab, SlabView},
};
use crate::{
    base::{
        containers::{Array, HEADER_BYTES, IdSet, Records},
        error::AllocError,
        sync::Gauge,
    },
    pages::{Address, Run},
};

pub(crate) struct Slabs {
    account: Address,
    /// A record is held by whoever has one of its blocks, or took it out of `retired`.
    records: Records<Slab>,
    /// The slabs that may have free blocks, by class.
    listed: Array<IdSet>,
    /// The retired records, by the logarithm of their ring's size.
    retired: Array<IdSet>,
    ring_slots: Gauge,
}

impl Slabs {
    /// Slabs for the first `class_count` classes. Their blocks name `account` as the one that pays.
    pub(crate) fn new(
        account: Address,
        classes: &SizeClasses,
        class_count: usize,
    ) -> Result<Self, AllocError> {
        let ring_sizes = classes.max_slab_blocks().ilog2() as usize + 1;
        Ok(Self {
            account,
            records: Records::new(),
            listed: Array::new(class_count, |_| IdSet::new())?,
            retired: Array::new(ring_sizes, |_| IdSet::new())?,
            ring_slots: Gauge::default(),
        })
    }

    /// Takes up to `max` blocks from one slab in a segment that `suits`, and returns how many.
    pub(crate) fn claim(
        &self,
        class: usize,
        max: usize,
        suits: impl Fn(u32) -> bool,
        mut each: impl FnMut(Block),
    ) -> usize {
        let (listed, records) = (&self.listed[class], self.records.read());
        let has_free_blocks = |id| records.get(id).is_some_and(|slab| slab.has_free_blocks(class));
        for id in listed.iter() {
            let count = records.get(id).map_or(0, |slab| slab.claim(class, max, &suits, &mut each));
            if count > 0 {
                return count;
            }
            // A racing free lists the slab too. If it does so first, the removal makes its block visible.
            if !has_free_blocks(id) && listed.remove(id) && has_free_blocks(id) {
                listed.insert(id);
            }
        }
        0
    }

    /// Makes a slab of `run`, and takes between one and `max` of its blocks, the first one first. If there
    /// is no memory for its record, the run comes back.
    pub(crate) fn open(
        &self,
        run: Run,
        class: usize,
        block_bytes: u64,
        max: usize,
        each: impl FnMut(Block),
    ) -> Result<(), Run> {
        let Ok(slab) = self.retired_record(run.bytes() / block_bytes) else { return Err(run) };
        if self.listed[class].reserve(slab.id()).is_err() {
            self.keep_retired(slab);
            return Err(run);
        }
        // SAFETY: `retired_record` gave the record to this thread alone.
        let has_free_blocks = unsafe { slab.open(run, class, block_bytes as u32, max, each) };
        if has_free_blocks {
            self.listed[class].insert(slab.id());
        }
        Ok(())
    }

    /// Returns blocks to their slabs, and passes the run of each slab that this empties to `emptied`.
    pub(crate) fn free(
        &self,
        blocks: impl IntoIterator<Item = Block>,
        mut emptied: impl FnMut(Run),
    ) {
        // Once a block is in its ring, another thread may retire the slab and try to free its record.
        let _reader = self.records.read();
        let mut blocks = blocks.into_iter().peekable();
        while let Some(block) = blocks.next() {
            let slab = self.slab_of(&block);
            let class = slab.class();
            // A block that is a whole slab has no need of the ring.
            let run = if slab.blocks() == 1 {
                slab.retire_with(block).ok()
            } else {
                slab.free(block);
                while let Some(sibling) = blocks.next_if(|next| std::ptr::eq(next.slab(), slab)) {
                    slab.free(sibling);
                }
                slab.retire_if_empty()
            };
            match run {
                Some(run) => {
                    self.keep_retired(slab);
                    emptied(run);
                }
                None => _ = self.listed[class].insert(slab.id()),
            }
        }
    }

    /// Trades a block for all the pages of its slab, if no other block there is in use.
    pub(crate) fn take_whole_slab(&self, block: Block) -> Result<Run, Block> {
        let slab = self.slab_of(&block);
        let run = slab.retire_with(block)?;
        self.keep_retired(slab);
        Ok(run)
    }

    /// A block as a number, so that an atomic can hold it. The number is below 2^63.
    #[inline]
    pub(crate) fn encode(block: &Block) -> u64 {
        u64::from(block.slab().id()) << 32 | u64::from(block.offset())
    }

    /// # Safety
    ///
    /// `number` is the [`encode`](Self::encode) of a block of these slabs, whose holder has given it up.
    #[inline]
    pub(crate) unsafe fn decode(&self, number: u64) -> Block {
        // SAFETY: the caller's promise.
        unsafe { self.records.held((number >> 32) as u32).block_at(number as u32) }
    }

    pub(crate) fn views(&self) -> Vec<SlabView> {
        self.records.read().iter().filter_map(Slab::view).collect()
    }

    /// Frees the retired records, and says whether it could free all.
    pub(crate) fn shrink(&self) -> bool {
        let removed = |slab: &Slab| self.ring_slots.subtract(slab.slots() as u64);
        // SAFETY: a retired slab has no blocks, so nobody else holds it.
        self.retired.iter().all(|retired| unsafe { self.records.remove_all(retired, removed) })
    }

    /// # Safety
    ///
    /// The process has one thread.
    pub(crate) unsafe fn forget_readers(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.records.forget_readers() };
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        let sets = (self.listed.len() + self.retired.len()) as u64;
        let ring_bytes =
            self.ring_slots.get() * size_of::<u64>() as u64 + self.records.count() * HEADER_BYTES;
        sets * (size_of::<IdSet>() as u64 + self.records.id_set_bytes())
            + self.records.metadata_bytes()
            + ring_bytes
            + 2 * HEADER_BYTES
    }

    /// The slab of one of this account's blocks, for use after the block is gone.
    fn slab_of(&self, block: &Block) -> &Slab {
        assert_eq!(block.account().0, self.account.0, "the block is another account's");
        // SAFETY: it is one of these records. Each caller has a reader, or holds the slab until it is done.
        unsafe { &*std::ptr::from_ref(block.slab()) }
    }

    /// A retired record or a new one, with room for `blocks`. The caller then holds its every index.
    fn retired_record(&self, blocks: u64) -> Result<&Slab, AllocError> {
        let slots = blocks.next_power_of_two();
        let large_enough = &self.retired[slots.ilog2() as usize..];
        if let Some(id) = large_enough.iter().find_map(|retired| retired.take(|_| true)) {
            // SAFETY: this thread has just taken it out of `retired`.
            return Ok(unsafe { self.records.held(id) });
        }
        self.records.add(|id| {
            large_enough[0].reserve(id)?;
            let slab = Slab::new(self.account, id, slots as u32)?;
            self.ring_slots.add(slots);
            Ok(slab)
        })
    }

    fn keep_retired(&self, slab: &Slab) {
        self.retired[slab.slots().ilog2() as usize].insert(slab.id());
    }
}

#[cfg(all(test, not(loom)))]
impl Slabs {
    /// The four blocks of class 0 in a new slab, whose address must never be followed.
    pub(crate) fn four_blocks(&self, slab_number: u64) -> Vec<Block> {
        let (offset, mut blocks) = (slab_number * 256, Vec::new());
        let place = crate::pages::Place::new(0, offset);
        // SAFETY: no memory is behind the run.
        let run = unsafe { Run::from_held(place, Address::NONE.plus(offset), 256) };
        self.open(run, 0, 64, 4, |block| blocks.push(block)).unwrap();
        blocks
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn slabs() -> Slabs {
        Slabs::new(Address::NONE, &SizeClasses::usual(), 2).unwrap()
    }

    #[test]
    fn a_freed_block_is_claimed_again_by_its_own_class() {
        let slabs = slabs();
        let block = slabs.four_blocks(0).remove(2);
        slabs.free([block], |_| panic!("three blocks are in use"));
        let mut offsets = Vec::new();
        assert_eq!(slabs.claim(1, 4, |_| true, drop), 0);
        assert_eq!(slabs.claim(0, 4, |_| false, drop), 0);
        slabs.claim(0, 4, |_| true, |block| offsets.push(block.offset()));
        assert_eq!(offsets, [128]);
    }

    #[test]
    fn the_last_block_retires_its_slab_and_the_record_is_used_again() {
        let slabs = slabs();
        let mut metadata = Vec::new();
        for number in 0..3 {
            let mut emptied = Vec::new();
            slabs.free(slabs.four_blocks(number), |run| emptied.push(run.place().offset()));
            assert_eq!((emptied, slabs.views().len()), (vec![number * 256], 0));
            metadata.push(slabs.metadata_bytes());
        }
        assert_eq!(metadata, [metadata[0]; 3]);
        slabs.shrink();
        assert!(slabs.metadata_bytes() < metadata[0] && slabs.claim(0, 1, |_| true, drop) == 0);
    }

    #[test]
    fn only_a_block_that_is_alone_can_take_its_whole_slab() {
        let slabs = slabs();
        let mut blocks = slabs.four_blocks(0);
        let block = slabs.take_whole_slab(blocks.remove(1)).unwrap_err();
        slabs.free(blocks, |_| panic!("one block is in use"));
        assert!(slabs.take_whole_slab(block).is_ok_and(|run| run.bytes() == 256));
    }
}
