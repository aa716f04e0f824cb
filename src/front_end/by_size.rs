//! Free runs listed by size, as in a two-level segregated fit: sixteen lists to a doubling, and a
//! bitmap of the lists that are not empty.

use std::iter;

use super::run_record::RunRef;
use crate::base::settings::BEST_FIT_CANDIDATES;

/// Enough for the 2^30 pages of the largest segment.
const LISTS: usize = 512;
const LIST_BITS: u32 = 4;

pub(super) struct BySize {
    /// `logarithm(page_bytes)`. `list_for` subtracts it, so that a run of one page is on list 0.
    origin: u32,
    /// Which words of `filled` are not zero.
    filled_words: u64,
    filled: [u64; LISTS / 64],
    heads: [Option<RunRef>; LISTS],
}

/// About `16 * log2(bytes)` plus a constant: the exponent and the top four mantissa bits of `bytes` as an `f32`.
/// It never falls as `bytes` rises.
#[inline(always)]
fn logarithm(bytes: u64) -> u32 {
    (bytes as i64 as f32).to_bits() >> (f32::MANTISSA_DIGITS - 1 - LIST_BITS)
}

impl BySize {
    pub(super) const EMPTY: Self =
        Self { origin: 0, filled_words: 0, filled: [0; LISTS / 64], heads: [None; LISTS] };

    pub(super) fn set_page_bytes(&mut self, page_bytes: u64) {
        self.origin = logarithm(page_bytes);
    }

    #[inline(always)]
    pub(super) fn list_for(&self, bytes: u64) -> usize {
        logarithm(bytes).wrapping_sub(self.origin) as usize % LISTS
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, run: RunRef, list: usize) {
        let head = self.heads[list].replace(run);
        run.state.set(list as u16);
        run.previous.set(None);
        run.next.set(head);
        match head {
            Some(head) => head.previous.set(Some(run)),
            None => {
                self.filled[list / 64] |= 1 << (list % 64);
                self.filled_words |= 1 << (list / 64);
            }
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, run: RunRef) {
        let (previous, next) = (run.previous.get(), run.next.get());
        if let Some(next) = next {
            next.previous.set(previous);
        }
        if let Some(previous) = previous {
            previous.next.set(next);
            return;
        }
        let list = usize::from(run.state.get()) % LISTS;
        self.heads[list] = next;
        if next.is_none() {
            self.filled[list / 64] &= !(1 << (list % 64));
            self.filled_words &= !(u64::from(self.filled[list / 64] == 0) << (list / 64));
        }
    }

    /// The smallest run that has `bytes`, near enough.
    #[inline(always)]
    pub(super) fn best_fit(&self, bytes: u64) -> Option<RunRef> {
        let list = self.list_for(bytes);
        // A run that is too short wraps to a huge excess.
        let (mut best, mut least_excess) = (None, u64::MAX / 2);
        for run in self.on_list(list).take(BEST_FIT_CANDIDATES) {
            match run.bytes().wrapping_sub(bytes) {
                0 => return Some(run),
                excess if excess < least_excess => (best, least_excess) = (Some(run), excess),
                _ => {}
            }
        }
        best.or_else(|| self.heads[self.filled_from(list + 1)?])
    }

    /// The run after `run` in the order of [`at_least`](Self::at_least).
    pub(super) fn after(&self, run: RunRef) -> Option<RunRef> {
        run.next.get().or_else(|| self.heads[self.filled_from(usize::from(run.state.get()) + 1)?])
    }

    /// Every run that may have `bytes`, the smallest list first.
    pub(super) fn at_least(&self, bytes: u64) -> impl Iterator<Item = RunRef> {
        let first = self.filled_from(self.list_for(bytes)).and_then(|list| self.heads[list]);
        iter::successors(first, |&run| self.after(run))
    }

    #[inline(always)]
    fn on_list(&self, list: usize) -> impl Iterator<Item = RunRef> + use<> {
        iter::successors(self.heads[list], |run| run.next.get())
    }

    /// The first list from `list` on that is not empty.
    #[inline(always)]
    fn filled_from(&self, list: usize) -> Option<usize> {
        let word = list / 64 % (LISTS / 64);
        let (word, bits) = match self.filled[word] & (u64::MAX << (list % 64)) {
            0 => {
                let word = (self.filled_words & (u64::MAX << 1 << word)).trailing_zeros() as usize;
                (word, *self.filled.get(word)?)
            }
            bits => (word, bits),
        };
        Some((word * 64 + bits.trailing_zeros() as usize) % LISTS)
    }
}
