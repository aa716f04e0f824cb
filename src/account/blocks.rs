//! The small buffers of one account: its slabs, and one cached block of each size class.
//!
//! Threads keep only the root's blocks in their bins. A child or a quota claims its blocks straight from the
//! rings of its own slabs, so no thread can keep another tenant's memory. But then allocating and freeing one
//! buffer in a loop would open and retire a slab each time. So the account itself caches one block a class.
//!
//! A cached block keeps its slab charged, so each slot that may hold one is a loan. A slot is one word, which
//! is `DISABLED`, `EMPTY` or a block. A free therefore either sees that its slot has been disabled, or
//! leaves its block for whoever disables it.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::{
    base::{
        containers::{Array, HEADER_BYTES},
        error::AllocError,
        sync::AtomicU64,
    },
    front_end::{Block, SizeClasses, Slabs},
    pages::Address,
};

const DISABLED: u64 = u64::MAX;
const EMPTY: u64 = u64::MAX - 1;

pub(crate) struct Blocks {
    slabs: Slabs,
    /// By class.
    slots: Array<AtomicU64>,
}

impl Blocks {
    pub(super) fn new(
        account: Address,
        classes: &SizeClasses,
        class_count: usize,
    ) -> Result<Self, AllocError> {
        Ok(Self {
            slabs: Slabs::new(account, classes, class_count)?,
            slots: Array::new(class_count, |_| AtomicU64::new(DISABLED))?,
        })
    }

    #[inline(always)]
    pub(crate) fn slabs(&self) -> &Slabs {
        &self.slabs
    }

    /// The cached block of `class`, or else one from a slab's ring.
    #[inline(always)]
    pub(crate) fn take(&self, class: usize) -> Option<Block> {
        self.take_cached(class).or_else(|| self.claim(class))
    }

    #[inline(never)]
    fn claim(&self, class: usize) -> Option<Block> {
        let mut claimed = None;
        self.slabs.claim(class, 1, |_| true, |block| claimed = Some(block));
        claimed
    }

    #[inline(always)]
    pub(crate) fn take_cached(&self, class: usize) -> Option<Block> {
        let take = |slot| (slot < EMPTY).then_some(EMPTY);
        // Acquire: pairs with `cache`, for the block's contents and its slab.
        let number = self.slots[class].fetch_update(Acquire, Relaxed, take).ok()?;
        // SAFETY: `cache` gave up the block that had this number.
        Some(unsafe { self.slabs.decode(number) })
    }

    #[inline(always)]
    pub(crate) fn slot(&self, class: usize) -> Slot<'_> {
        Slot(&self.slots[class])
    }

    pub(crate) fn is_disabled(&self, class: usize) -> bool {
        self.slots[class].load(Relaxed) == DISABLED
    }

    pub(super) fn enabled_count(&self) -> usize {
        (0..self.slots.len()).filter(|&class| !self.is_disabled(class)).count()
    }

    /// Lets a class cache a block, and says whether it could not before.
    pub(super) fn enable(&self, class: usize) -> bool {
        // Pairs with `disable`, so that the start of a loan comes before its end, and a recall that has
        // passed this slot comes before the account is listed again.
        self.slots[class].compare_exchange(DISABLED, EMPTY, AcqRel, Relaxed).is_ok()
    }

    /// Disables every slot. Calls `each` for those that were enabled, with their block if they had one.
    pub(super) fn disable(&self, mut each: impl FnMut(Option<Block>)) {
        for slot in self.slots.iter() {
            // Acquire: pairs with `cache` and `enable`. Release: pairs with `enable`.
            match slot.swap(DISABLED, AcqRel) {
                DISABLED => {}
                EMPTY => each(None),
                // SAFETY: `cache` gave up the block that had this number.
                number => each(Some(unsafe { self.slabs.decode(number) })),
            }
        }
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        (size_of::<Self>() + size_of_val(&*self.slots)) as u64
            + 2 * HEADER_BYTES
            + self.slabs.metadata_bytes()
    }
}

/// The place for one cached block. It borrows nothing else, since the account may end before `cache` returns.
pub(crate) struct Slot<'a>(&'a AtomicU64);

impl Slot<'_> {
    /// Keeps one of the account's blocks, or hands it back if the slot is full or disabled.
    ///
    /// Once the block is kept, another thread may end the account and the pool.
    #[inline(always)]
    pub(crate) fn cache(self, block: Block) -> Result<(), Block> {
        let number = Slabs::encode(&block);
        let put = |slot| (slot == EMPTY).then_some(number);
        // Release: pairs with `take_cached` and `disable`.
        match self.0.fetch_update(Release, Relaxed, put) {
            Ok(_) => Ok(()),
            Err(_) => Err(block),
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_class_keeps_one_block_and_only_while_it_is_enabled() {
        let blocks = Blocks::new(Address::NONE, &SizeClasses::usual(), 2).unwrap();
        let mut four = blocks.slabs().four_blocks(0);
        let mut cache_next = || blocks.slot(0).cache(four.pop().unwrap()).is_ok();
        assert!(!cache_next());
        assert!(blocks.enable(0) && !blocks.enable(0));
        assert!(cache_next() && !cache_next());
        assert_eq!(blocks.take_cached(0).map(|block| block.offset()), Some(128));
        assert!(blocks.take_cached(0).is_none() && cache_next());
        let mut recalled = Vec::new();
        blocks.disable(|block| recalled.push(block.map(|block| block.offset())));
        assert_eq!(recalled, [Some(0)]);
    }
}
