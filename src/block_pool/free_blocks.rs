//! The free blocks of a pool with a fixed number of them.
//!
//! A ring that began with every index would cycle through all the blocks, and make them all
//! resident. So blocks that were never used are handed out only when the ring is empty.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use super::ring::{Claimed, Ring};
use crate::base::{error::AllocError, sync::AtomicU32};

pub(crate) struct FreeBlocks {
    /// Its counters have cache lines of their own, since blocks move one at a time.
    ring: Ring<120>,
    /// The indices from this one on have never been claimed.
    unused: AtomicU32,
    capacity: u32,
}

impl FreeBlocks {
    pub(crate) fn new(capacity: u32) -> Result<Self, AllocError> {
        Ok(Self { ring: Ring::new(capacity)?, unused: AtomicU32::new(0), capacity })
    }

    pub(crate) fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Exact when nothing else is going on.
    pub(crate) fn available(&self) -> usize {
        let unused = self.capacity - self.unused.load(Relaxed);
        (self.ring.available() + unused as usize).min(self.capacity as usize)
    }

    /// `None` means that there was a moment with no free block.
    #[inline]
    pub(crate) fn claim(&self) -> Option<Claimed> {
        self.ring.claim().or_else(|| {
            let mut block = None;
            self.claim_rest(1, |claimed| block = Some(claimed));
            block
        })
    }

    /// Takes up to `max` blocks, and returns how many.
    pub(crate) fn claim_batch(&self, max: usize, mut each: impl FnMut(Claimed)) -> usize {
        let count = self.ring.claim_batch(max, || true, &mut each);
        if count == max {
            return count;
        }
        count + self.claim_rest(max - count, each)
    }

    #[inline]
    pub(crate) fn put(&self, claimed: Claimed) {
        self.ring.free(claimed);
    }

    /// Takes unused blocks and, once those are gone for good, looks in the ring again.
    #[cold]
    #[allow(unsafe_code)]
    fn claim_rest(&self, max: usize, mut each: impl FnMut(Claimed)) -> usize {
        let end = |first: u32| first + max.min((self.capacity - first) as usize) as u32;
        let advance = |first| (first < self.capacity).then(|| end(first));
        // Acquire: has no partner. It keeps the second look at the ring from being made before this.
        let (Ok(first) | Err(first)) = self.unused.fetch_update(Acquire, Acquire, advance);
        let indices = first..end(first);
        let count = indices.len();
        for index in indices {
            // SAFETY: the counter gives each index out once.
            each(unsafe { Claimed::from_held(index) });
        }
        count + self.ring.claim_batch(max - count, || true, each)
    }
}
