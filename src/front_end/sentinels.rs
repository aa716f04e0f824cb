//! Finds a sentinel by its place, so that pages which are added to a cache can join their neighbours.
//!
//! A *span* is a stretch of adjacent runs in one cache, and a *sentinel* is the record at each end of it.

use std::iter;

use super::run_record::RunRef;
use crate::{
    base::{containers::Array, error::AllocError},
    pages::Place,
};

/// A hash table, chained through the records themselves.
pub(super) struct Sentinels {
    buckets: Array<Option<RunRef>>,
    len: usize,
}

impl Sentinels {
    pub(super) const EMPTY: Self = Self { buckets: Array::EMPTY, len: 0 };

    /// Makes the first buckets, or more if the chains have grown long.
    pub(super) fn reserve(&mut self) -> Result<(), AllocError> {
        if self.len < self.buckets.len() {
            return Ok(());
        }
        let result = self.rebuild();
        // Long chains are only slower, and eviction must work even when the heap is exhausted.
        if self.buckets.is_empty() { result } else { Ok(()) }
    }

    /// Frees buckets, if most are empty.
    pub(super) fn shrink(&mut self) {
        if self.buckets.len() > 8 * self.len.max(8) {
            _ = self.rebuild();
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn rebuild(&mut self) -> Result<(), AllocError> {
        let buckets = Array::new((2 * self.len).max(8).next_power_of_two(), |_| None)?;
        let old = std::mem::replace(self, Self { buckets, len: 0 });
        for mut chain in old.buckets.iter().copied() {
            while let Some(sentinel) = chain {
                chain = sentinel.next.get();
                self.insert(sentinel);
            }
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, sentinel: RunRef) {
        let bucket = self.bucket(sentinel.start());
        sentinel.next.set(self.buckets[bucket].replace(sentinel));
        self.len += 1;
    }

    /// The sentinel at `place` that is in `state`.
    pub(super) fn find(&self, place: Place, state: u16) -> Option<RunRef> {
        self.chain(self.bucket(place))
            .find(|sentinel| sentinel.start() == place && sentinel.state.get() == state)
    }

    pub(super) fn remove(&mut self, sentinel: RunRef) {
        let bucket = self.bucket(sentinel.start());
        match self.chain(bucket).find(|before| before.next.get() == Some(sentinel)) {
            Some(before) => before.next.set(sentinel.next.get()),
            None => self.buckets[bucket] = sentinel.next.get(),
        }
        self.len -= 1;
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = RunRef> {
        (0..self.buckets.len()).flat_map(|bucket| self.chain(bucket))
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        size_of_val(&*self.buckets) as u64
    }

    fn chain(&self, bucket: usize) -> impl Iterator<Item = RunRef> + use<> {
        iter::successors(self.buckets[bucket], |sentinel| sentinel.next.get())
    }

    /// Fibonacci hashing: the high bits of the product depend on all of the place.
    fn bucket(&self, place: Place) -> usize {
        (place.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - self.buckets.len().ilog2())) as usize
    }
}
