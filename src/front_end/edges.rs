//! The edges of a heap's spans by place, so that pages which join the heap find their neighbours.

use std::iter;

use super::node::NodeRef;
use crate::{
    base::{containers::Array, error::AllocError},
    pages::Place,
};

/// A hash table, chained through the nodes.
pub(super) struct Edges {
    buckets: Array<Option<NodeRef>>,
    len: usize,
}

impl Edges {
    pub(super) const EMPTY: Self = Self { buckets: Array::EMPTY, len: 0 };

    /// Makes the first buckets, or more if the chains have grown long.
    pub(super) fn reserve(&mut self) -> Result<(), AllocError> {
        if self.len >= self.buckets.len() {
            let buckets = match Array::new((4 * self.len).max(8).next_power_of_two(), |_| None) {
                Ok(buckets) => buckets,
                // Long chains will do, and releasing memory must work when there is none.
                Err(_) if !self.buckets.is_empty() => return Ok(()),
                Err(error) => return Err(error),
            };
            let old = std::mem::replace(self, Self { buckets, len: 0 });
            for mut chain in old.buckets.iter().copied() {
                while let Some(edge) = chain {
                    chain = edge.next.get();
                    self.insert(edge);
                }
            }
        }
        Ok(())
    }

    pub(super) fn insert(&mut self, edge: NodeRef) {
        let bucket = self.bucket(edge.start());
        edge.next.set(self.buckets[bucket].replace(edge));
        self.len += 1;
    }

    /// The edge at `place` that is in `state`.
    pub(super) fn find(&self, place: Place, state: u16) -> Option<NodeRef> {
        self.chain(self.bucket(place))
            .find(|edge| edge.start() == place && edge.state.get() == state)
    }

    pub(super) fn remove(&mut self, edge: NodeRef) {
        let bucket = self.bucket(edge.start());
        match self.chain(bucket).find(|before| before.next.get() == Some(edge)) {
            Some(before) => before.next.set(edge.next.get()),
            None => self.buckets[bucket] = edge.next.get(),
        }
        self.len -= 1;
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = NodeRef> {
        (0..self.buckets.len()).flat_map(|bucket| self.chain(bucket))
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        size_of_val(&*self.buckets) as u64
    }

    fn chain(&self, bucket: usize) -> impl Iterator<Item = NodeRef> + use<> {
        iter::successors(self.buckets[bucket], |edge| edge.next.get())
    }

    /// Fibonacci hashing: the high bits of the product depend on all of the place.
    fn bucket(&self, place: Place) -> usize {
        (place.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - self.buckets.len().ilog2())) as usize
    }
}
