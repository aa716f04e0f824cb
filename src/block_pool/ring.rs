//! A lock-free ring of free block indices, after the NCQ of Nikolaev (DISC 2019).
//!
//! Positions count up for ever, modulo 2^64, and position `p` lives in slot `p % slots`. A slot
//! holds the *lap* of the position it was last written for (`p` without its low bits) and, in the
//! low bits, an index. The free indices are those from `head` up to the first unwritten position.
//!
//! The paper's proof does not cover the hinted tail or the batches. They rest on these facts:
//!
//! 1. **Written positions form a prefix.** A free writes `p` only after it has seen `p - 1`
//!    written, in that slot or through `tail`. So any value `tail` ever had is a safe place to
//!    start looking, and seeing one position written means seeing all before it.
//! 2. **A free always has room.** Its index is not in the ring, so fewer than `slots` are, and the
//!    position that it overwrites, one lap back, is already behind `head`.
//! 3. **A position's index never changes** while `head` has not passed it, by 2. So indices read
//!    before a winning CAS on `head` are the right ones, however many there are.
//!
//! Every retry means that another thread's CAS succeeded, and a thread that stops between two
//! steps leaves nothing half done.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::base::{
    containers::Array,
    error::AllocError,
    sync::{AtomicU64, Backoff},
};

/// The most indices that one CAS claims.
const MAX_BATCH: usize = 64;

/// An index that is out of its ring. It is move-only, because a double free would break fact 2.
#[derive(Debug)]
#[must_use]
pub(crate) struct Claimed(u32);

impl Claimed {
    /// # Safety
    ///
    /// The caller holds `index` in another form, and gives that up.
    #[inline]
    #[allow(unsafe_code)]
    pub(crate) unsafe fn from_held(index: u32) -> Self {
        Self(index)
    }

    #[inline]
    pub(crate) fn index(&self) -> u32 {
        self.0
    }
}

/// Free indices, with `PAD` bytes around the two counters.
#[repr(C)]
pub(crate) struct Ring<const PAD: usize = 0> {
    slots: Array<AtomicU64>,
    _before_head: [u8; PAD],
    head: AtomicU64,
    _before_tail: [u8; PAD],
    /// A position with no unwritten one before it.
    tail: AtomicU64,
    _after_tail: [u8; PAD],
}

impl<const PAD: usize> Ring<PAD> {
    /// An empty ring with room for the indices `0..capacity`, which the caller holds.
    pub(crate) fn new(capacity: u32) -> Result<Self, AllocError> {
        // Starting just below the wrap makes every test and model cross it.
        let start = u64::from(capacity).wrapping_add(1).wrapping_neg();
        let len = (capacity as usize).next_power_of_two();
        let mask = len as u64 - 1;
        let slots = Array::new(len, |slot| {
            let first_use = start.wrapping_add((slot as u64).wrapping_sub(start) & mask);
            AtomicU64::new(first_use.wrapping_sub(len as u64) & !mask)
        })?;
        Ok(Self {
            slots,
            _before_head: [0; PAD],
            head: AtomicU64::new(start),
            _before_tail: [0; PAD],
            tail: AtomicU64::new(start),
            _after_tail: [0; PAD],
        })
    }

    #[cfg(feature = "std")]
    pub(crate) fn slots(&self) -> usize {
        self.slots.len()
    }

    /// Takes the oldest free index. `None` means that there was a moment with none.
    #[inline]
    pub(crate) fn claim(&self) -> Option<Claimed> {
        let mut index = [0];
        let count = self.claim_into(&mut index, &|| true);
        if count == 1 { Some(Claimed(index[0])) } else { None }
    }

    /// Takes up to `max` indices, at most [`MAX_BATCH`] to a CAS, and returns how many.
    ///
    /// It takes none unless `wanted`, which sees what was written before the last
    /// [`restock`](Self::restock) of the indices that it is asked about.
    pub(crate) fn claim_batch(
        &self,
        max: usize,
        wanted: impl Fn() -> bool,
        mut each: impl FnMut(Claimed),
    ) -> usize {
        let mut indices = [0; MAX_BATCH];
        let mut total = 0;
        while total < max {
            let count = self.claim_into(&mut indices[..MAX_BATCH.min(max - total)], &wanted);
            for &index in &indices[..count] {
                each(Claimed(index));
            }
            total += count;
            if count < MAX_BATCH {
                break;
            }
        }
        total
    }

    #[inline(always)]
    fn claim_into(&self, indices: &mut [u32], wanted: &impl Fn() -> bool) -> usize {
        let backoff = Backoff::new();
        loop {
            let head = self.head();
            let mut count = 0;
            while let Some(index) = indices.get_mut(count) {
                let position = head.wrapping_add(count as u64);
                let entry = self.read(position);
                // A newer lap counts as written: then `head` is stale, and the CAS says so.
                if !self.is_written(entry, position) {
                    break;
                }
                *index = (entry & self.mask()) as u32;
                count += 1;
            }
            if count == 0 || !wanted() {
                return 0;
            }
            if self.advance(head, count as u64) {
                return count;
            }
            give_way(&backoff);
        }
    }

    /// Takes every index, if every index is in the ring. `in_use` says how many there are, and sees
    /// what `wanted` does in [`claim_batch`](Self::claim_batch).
    #[cfg(any(feature = "std", test))]
    pub(crate) fn claim_all(&self, in_use: impl Fn() -> u32) -> bool {
        loop {
            let head = self.head();
            if !self.has(head) {
                return false;
            }
            let capacity = u64::from(in_use());
            if !self.has(head.wrapping_add(capacity - 1)) {
                return false;
            }
            if self.advance(head, capacity) {
                return true;
            }
        }
    }

    /// Puts back an index that came from this ring.
    #[inline]
    pub(crate) fn free(&self, claimed: Claimed) {
        let backoff = Backoff::new();
        // Acquire: pairs with the store below, to see the prefix that its thread had seen.
        let mut position = self.tail.load(Acquire);
        loop {
            let old = self.read(position);
            if self.is_written(old, position) {
                give_way(&backoff);
                position = self.end_from(position);
                continue;
            }
            let entry = self.entry(position, claimed.0);
            // Release: publishes the block's contents and the prefix to `read`.
            if self.slot(position).compare_exchange(old, entry, Release, Relaxed).is_ok() {
                // Release: pairs with the load above, in the next free.
                self.tail.store(position.wrapping_add(1), Release);
                return;
            }
            give_way(&backoff);
        }
    }

    /// Frees `indices` at once, for a caller that holds *every* index.
    ///
    /// The slot at `head` is written last. Until then nobody can claim, so nobody can free either,
    /// and plain stores will do. On a shared ring the caller keeps an index, or `claim_all` could pass.
    #[cfg(any(feature = "std", test))]
    pub(crate) fn restock(&self, indices: core::ops::Range<u32>) {
        let head = self.head.load(Relaxed);
        let (first, count) = (indices.start, indices.end - indices.start);
        self.tail.store(head.wrapping_add(count.into()), Relaxed);
        for step in (1..count).rev() {
            let position = head.wrapping_add(step.into());
            self.slot(position).store(self.entry(position, first + step), Relaxed);
        }
        if count > 0 {
            // Release: publishes all of the above to `read`.
            self.slot(head).store(self.entry(head, first), Release);
        }
    }

    /// How many indices are free: exact when nothing else is going on.
    pub(crate) fn available(&self) -> usize {
        let head = self.head();
        self.end_from(head).wrapping_sub(head).min(self.slots.len() as u64) as usize
    }

    /// The first unwritten position from `start`, by doubling steps and then halving ones.
    #[cold]
    fn end_from(&self, start: u64) -> u64 {
        let (mut end, mut step) = (start, 1_u64);
        while self.has(end.wrapping_add(step - 1)) {
            end = end.wrapping_add(step);
            step *= 2;
        }
        while step > 1 {
            step /= 2;
            if self.has(end.wrapping_add(step - 1)) {
                end = end.wrapping_add(step);
            }
        }
        end
    }

    #[inline]
    fn head(&self) -> u64 {
        // Acquire: pairs with `advance`. Whoever sees a claim also sees the frees that its thread
        // made before, and so does not take the ring for empty when it never was.
        self.head.load(Acquire)
    }

    #[inline]
    fn advance(&self, head: u64, count: u64) -> bool {
        // Release: pairs with `head`, and publishes the frees that this thread made before.
        self.head.compare_exchange(head, head.wrapping_add(count), Release, Relaxed).is_ok()
    }

    #[inline]
    fn read(&self, position: u64) -> u64 {
        // Acquire: pairs with the write of the slot in `free` or `restock`.
        self.slot(position).load(Acquire)
    }

    fn has(&self, position: u64) -> bool {
        self.is_written(self.read(position), position)
    }

    /// Whether `entry` was written for `position` or for a later lap.
    #[inline]
    fn is_written(&self, entry: u64, position: u64) -> bool {
        (entry | self.mask()).wrapping_sub(position) as i64 >= 0
    }

    #[inline]
    fn entry(&self, position: u64, index: u32) -> u64 {
        (position & !self.mask()) | u64::from(index)
    }

    #[inline]
    fn slot(&self, position: u64) -> &AtomicU64 {
        &self.slots[(position & self.mask()) as usize]
    }

    #[inline]
    fn mask(&self) -> u64 {
        self.slots.len() as u64 - 1
    }
}

/// Pauses for longer than a cache line takes to cross a large processor, so that the rival gets
/// several operations done on lines that it already has. It never waits for the rival.
#[cold]
fn give_way(backoff: &Backoff) {
    for _ in 0..3 {
        backoff.spin();
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    fn full(capacity: u32) -> Ring {
        let ring = Ring::new(capacity).unwrap();
        ring.restock(0..capacity);
        ring
    }

    #[test]
    fn a_stale_tail_loses_nothing() {
        let ring = full(100);
        let stale = ring.tail.load(Relaxed);
        for _ in 0..1000 {
            let claimed = ring.claim().unwrap();
            ring.tail.store(stale, Relaxed);
            ring.free(claimed);
            assert_eq!(ring.available(), 100);
        }
        let mut seen = Vec::new();
        assert_eq!(ring.claim_batch(200, || true, |claimed| seen.push(claimed.index())), 100);
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..100));
    }

    #[test]
    fn positions_wrap_within_the_first_lap_of_frees() {
        let ring = full(3);
        assert_eq!(ring.tail.load(Relaxed), u64::MAX);
        ring.free(ring.claim().unwrap());
        assert_eq!(ring.tail.load(Relaxed), 0);
        assert!(ring.claim_all(|| 3));
        assert!(ring.claim().is_none());
    }
}
