//! Free runs listed by size, as in a two-level segregated fit: sixteen bins to a doubling, and a
//! bitmap of the bins that are not empty.

use std::iter;

use super::node::NodeRef;
use crate::base::settings::PROBES;

/// Enough for the 2^30 pages of the largest segment.
const BINS: usize = 512;
const BIN_BITS: u32 = 4;

pub(super) struct BySize {
    /// What `bin` would give for one page, were it not subtracted.
    origin: u32,
    /// Which words of `filled` are not zero.
    filled_words: u64,
    filled: [u64; BINS / 64],
    heads: [Option<NodeRef>; BINS],
}

/// A float's exponent and leading digits are a logarithm that never falls as its number rises.
#[inline(always)]
fn logarithm(bytes: u64) -> u32 {
    (bytes as i64 as f32).to_bits() >> (f32::MANTISSA_DIGITS - 1 - BIN_BITS)
}

impl BySize {
    pub(super) const EMPTY: Self =
        Self { origin: 0, filled_words: 0, filled: [0; BINS / 64], heads: [None; BINS] };

    pub(super) fn set_page_bytes(&mut self, page_bytes: u64) {
        self.origin = logarithm(page_bytes);
    }

    #[inline(always)]
    pub(super) fn bin(&self, bytes: u64) -> usize {
        logarithm(bytes).wrapping_sub(self.origin) as usize % BINS
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, node: NodeRef, bin: usize) {
        let head = self.heads[bin].replace(node);
        node.state.set(bin as u16);
        node.previous.set(None);
        node.next.set(head);
        match head {
            Some(head) => head.previous.set(Some(node)),
            None => {
                self.filled[bin / 64] |= 1 << (bin % 64);
                self.filled_words |= 1 << (bin / 64);
            }
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, node: NodeRef) {
        let (previous, next) = (node.previous.get(), node.next.get());
        if let Some(next) = next {
            next.previous.set(previous);
        }
        if let Some(previous) = previous {
            return previous.next.set(next);
        }
        let bin = usize::from(node.state.get()) % BINS;
        self.heads[bin] = next;
        if next.is_none() {
            self.filled[bin / 64] &= !(1 << (bin % 64));
            self.filled_words &= !(u64::from(self.filled[bin / 64] == 0) << (bin / 64));
        }
    }

    /// The smallest run that has `bytes`, near enough.
    #[inline(always)]
    pub(super) fn best_fit(&self, bytes: u64) -> Option<NodeRef> {
        let bin = self.bin(bytes);
        // A run that is too short wraps to a huge excess.
        let (mut best, mut least_excess) = (None, u64::MAX / 2);
        for node in self.list(bin).take(PROBES) {
            match node.bytes().wrapping_sub(bytes) {
                0 => return Some(node),
                excess if excess < least_excess => (best, least_excess) = (Some(node), excess),
                _ => {}
            }
        }
        best.or_else(|| self.heads[self.filled_from(bin + 1)?])
    }

    /// The run after `node` in the order of [`from`](Self::from).
    pub(super) fn after(&self, node: NodeRef) -> Option<NodeRef> {
        node.next
            .get()
            .or_else(|| self.heads[self.filled_from(usize::from(node.state.get()) + 1)?])
    }

    /// Every run that may have `bytes`, the smallest bin first.
    pub(super) fn from(&self, bytes: u64) -> impl Iterator<Item = NodeRef> {
        let first = self.filled_from(self.bin(bytes)).and_then(|bin| self.heads[bin]);
        iter::successors(first, |&node| self.after(node))
    }

    #[inline(always)]
    fn list(&self, bin: usize) -> impl Iterator<Item = NodeRef> + use<> {
        iter::successors(self.heads[bin], |node| node.next.get())
    }

    /// The first bin from `bin` on that is not empty.
    #[inline(always)]
    fn filled_from(&self, bin: usize) -> Option<usize> {
        let word = bin / 64 % (BINS / 64);
        let (word, bits) = match self.filled[word] & (u64::MAX << (bin % 64)) {
            0 => {
                let word = (self.filled_words & (u64::MAX << 1 << word)).trailing_zeros() as usize;
                (word, *self.filled.get(word)?)
            }
            bits => (word, bits),
        };
        Some((word * 64 + bits.trailing_zeros() as usize) % BINS)
    }
}
