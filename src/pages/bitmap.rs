//! Which pages of a segment are taken, and which have memory behind them.
//!
//! Setting a page's `taken` bit makes a thread its owner, and only the owner changes its `committed`
//! bit. Clearing bits is all the coalescing there is. A run that spans words is claimed in
//! ascending order and rolled back on a conflict, so of two rivals the one ahead goes on.

use std::{
    ops::Range,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use super::summary::{Summary, Want};
use crate::base::{
    containers::Array,
    error::AllocError,
    sync::{AtomicU32, AtomicU64},
};

/// Pages to a word. The models use tiny words and groups, so that short runs span them.
const WORD_PAGES: u32 = if cfg!(loom) { 4 } else { 64 };
/// Pages to a summary.
const GROUP_PAGES: u32 = WORD_PAGES * if cfg!(loom) { 2 } else { 64 };
const FULL: u64 = u64::MAX >> (64 - WORD_PAGES);

struct Word {
    taken: AtomicU64,
    committed: AtomicU64,
    /// When one of the pages was last in use. It only steers releases.
    used_at: AtomicU32,
}

/// Selects the pages that were last in use at least `least` ticks before `now`, on a clock that wraps.
#[derive(Clone, Copy)]
pub(super) struct Age {
    pub(super) now: u32,
    pub(super) least: u32,
}

impl Age {
    pub(super) const ANY: Self = Self { now: 0, least: 0 };

    fn selects(self, word: &Word) -> bool {
        if self.least == 0 {
            return true;
        }
        // A use after `now` makes the age negative.
        let age = self.now.wrapping_sub(word.used_at.load(Relaxed)).cast_signed();
        i64::from(age) >= i64::from(self.least)
    }
}

pub(super) struct Bitmap {
    words: Array<Word>,
    /// They let a search skip the groups that have no run long enough.
    groups: Array<Summary>,
    /// The same for all groups together.
    whole: Summary,
}

impl Bitmap {
    /// A map in which the caller has taken every page, and none is committed.
    pub(super) fn new(pages: u32) -> Result<Self, AllocError> {
        let word = |_| Word {
            taken: AtomicU64::new(FULL),
            committed: AtomicU64::new(0),
            used_at: AtomicU32::new(0),
        };
        Ok(Self {
            words: Array::new(pages.div_ceil(WORD_PAGES) as usize, word)?,
            groups: Array::new(pages.div_ceil(GROUP_PAGES) as usize, |_| Summary::new())?,
            whole: Summary::new(),
        })
    }

    pub(super) fn capacity(&self) -> u32 {
        self.words.len() as u32 * WORD_PAGES
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        (size_of_val(&*self.words) + size_of_val(&*self.groups)) as u64
    }

    /// Takes the lowest run of `len` wanted pages.
    pub(super) fn claim_first(&self, want: Want, len: u32) -> Option<Range<u32>> {
        loop {
            let pages = self.find(want, len)?;
            if self.claim(pages.clone()) {
                return Some(pages);
            }
        }
    }

    /// Takes exactly `pages`, or nothing.
    pub(super) fn claim(&self, pages: Range<u32>) -> bool {
        for (index, mask) in masks(pages.clone()) {
            let set = |taken: u64| (taken & mask == 0).then_some(taken | mask);
            // Acquire: pairs with `free`, for the pages' contents and `committed` bits.
            if self.words[index].taken.fetch_update(Acquire, Relaxed, set).is_err() {
                self.free(pages.start..index as u32 * WORD_PAGES);
                return false;
            }
        }
        true
    }

    /// Gives up pages that the caller has taken.
    pub(super) fn free(&self, pages: Range<u32>) {
        if pages.is_empty() {
            return;
        }
        for (index, mask) in masks(pages.clone()) {
            // Release: pairs with `claim`, and publishes the pages' contents and `committed` bits.
            self.words[index].taken.fetch_and(!mask, Release);
        }
        for group in pages.start / GROUP_PAGES..pages.end.div_ceil(GROUP_PAGES) {
            self.groups[group as usize].outdate();
        }
        self.whole.outdate();
    }

    /// Records that pages which the caller has taken have memory behind them.
    pub(super) fn mark_committed(&self, pages: Range<u32>) {
        for (index, mask) in masks(pages) {
            self.words[index].committed.fetch_or(mask, Relaxed);
        }
    }

    /// Records that pages which the caller has taken have no memory behind them.
    pub(super) fn mark_uncommitted(&self, pages: Range<u32>) {
        for (index, mask) in masks(pages) {
            self.words[index].committed.fetch_and(!mask, Relaxed);
        }
    }

    /// Records that `pages` were in use at the time `now`. The other pages of their words count as used too.
    pub(super) fn mark_used(&self, pages: Range<u32>, now: u32) {
        for (index, _) in masks(pages) {
            self.words[index].used_at.store(now, Relaxed);
        }
    }

    pub(super) fn committed_runs(&self, pages: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        self.runs(pages, |word| word.committed.load(Relaxed))
    }

    pub(super) fn uncommitted_runs(&self, pages: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        self.runs(pages, |word| !word.committed.load(Relaxed))
    }

    pub(super) fn committed_pages(&self, pages: Range<u32>) -> u32 {
        self.committed_runs(pages).map(|run| run.end - run.start).sum()
    }

    /// Whether there are any `pages`, and all are as wanted.
    pub(super) fn are_all(&self, want: Want, pages: Range<u32>) -> bool {
        self.free_runs(pages.clone(), want).next() == Some(pages)
    }

    /// Whether every committed page has this age.
    pub(super) fn is_all(&self, age: Age) -> bool {
        age.least == 0
            || self.words.iter().all(|word| word.committed.load(Relaxed) == 0 || age.selects(word))
    }

    /// The runs of idle pages of this age within `pages`, as they stand.
    pub(super) fn idle_runs(
        &self,
        pages: Range<u32>,
        age: Age,
    ) -> impl Iterator<Item = Range<u32>> {
        self.runs(pages, move |word| if age.selects(word) { wanted(word, Want::Idle) } else { 0 })
    }

    /// The runs of wanted pages within `pages`, as they stand.
    pub(super) fn free_runs(
        &self,
        pages: Range<u32>,
        want: Want,
    ) -> impl Iterator<Item = Range<u32>> {
        self.runs(pages, move |word| wanted(word, want))
    }

    /// The first idle run of this age within `pages`, cut to `max_pages`.
    pub(super) fn next_idle(
        &self,
        pages: Range<u32>,
        max_pages: u32,
        age: Age,
    ) -> Option<Range<u32>> {
        let start = self.find(Want::Idle, 1)?.start.max(pages.start);
        let run = self.idle_runs(start.min(pages.end)..pages.end, age).next()?;
        Some(run.start..run.end.min(run.start + max_pages))
    }

    /// The runs of `pages` whose bit is set in what `bits` makes of their word.
    fn runs(
        &self,
        mut pages: Range<u32>,
        bits: impl Fn(&Word) -> u64,
    ) -> impl Iterator<Item = Range<u32>> {
        std::iter::from_fn(move || {
            let start = self.seek(pages.clone(), &bits);
            if start == pages.end {
                return None;
            }
            pages.start = self.seek(start + 1..pages.end, |word| !bits(word));
            Some(start..pages.start)
        })
    }

    /// The lowest run of `len` wanted pages, as they stand.
    pub(super) fn find(&self, want: Want, len: u32) -> Option<Range<u32>> {
        let whole = self.whole.read(want);
        if whole.longest_pages < len {
            return None;
        }
        let found = (0..self.groups.len()).find_map(|group| self.find_from(group, want, len));
        if found.is_none() {
            self.whole.record(want, whole, len - 1);
        }
        found
    }

    /// Looks among the runs that start in one group.
    fn find_from(&self, group: usize, want: Want, len: u32) -> Option<Range<u32>> {
        let summary = &self.groups[group];
        let first = group as u32 * GROUP_PAGES;
        let limit = (first + GROUP_PAGES).min(self.capacity());
        let known = summary.read(want);
        // If none within the group is long enough, only one that runs on past its end can be.
        let skipping = known.longest_pages < len;
        let mut next = if skipping { limit - known.longest_pages } else { first };
        let mut longest = 0;
        loop {
            let start = self.seek(next..limit, |word| wanted(word, want));
            if start == limit {
                break;
            }
            let horizon = start.saturating_add(len).min(self.capacity());
            let end = self.seek(start + 1..horizon, |word| !wanted(word, want));
            if end - start == len {
                return Some(start..end);
            }
            next = end.min(limit);
            longest = longest.max(next - start);
        }
        if !skipping {
            summary.record(want, known, longest);
        }
        None
    }

    /// The first of `pages` whose bit is set, or their end.
    #[inline]
    fn seek(&self, pages: Range<u32>, bits: impl Fn(&Word) -> u64) -> u32 {
        let mut page = pages.start;
        while page < pages.end {
            let word = &self.words[(page / WORD_PAGES) as usize];
            let ahead = (bits(word) & FULL) >> (page % WORD_PAGES);
            if ahead != 0 {
                return (page + ahead.trailing_zeros()).min(pages.end);
            }
            page = (page / WORD_PAGES + 1) * WORD_PAGES;
        }
        pages.end
    }
}

/// The bits of the wanted pages of a word. It is only a hint: a claim decides.
#[inline]
fn wanted(word: &Word, want: Want) -> u64 {
    let free = !word.taken.load(Relaxed);
    match want {
        Want::Idle => free & word.committed.load(Relaxed),
        Want::Free => free,
    }
}

/// Each word that `pages` touches, with the bits it touches there.
fn masks(pages: Range<u32>) -> impl Iterator<Item = (usize, u64)> {
    (pages.start / WORD_PAGES..pages.end.div_ceil(WORD_PAGES)).map(move |index| {
        let first = index * WORD_PAGES;
        let before = pages.start.saturating_sub(first);
        let after = (first + WORD_PAGES).saturating_sub(pages.end);
        (index as usize, (FULL << before) & (FULL >> after))
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// The summaries must never hide a run, nor change which one comes first.
    #[test]
    fn agrees_with_a_plain_first_fit() {
        let pages = 3 * GROUP_PAGES + 100;
        let bitmap = Bitmap::new(pages).unwrap();
        bitmap.free(0..pages);
        let mut taken = vec![false; pages as usize];
        let mut held: Vec<Range<u32>> = Vec::new();
        let mut seed = 1_u64;
        let mut random = |below: u32| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            (seed >> 33) as u32 % below
        };
        for _ in 0..4000 {
            let run = if random(5) < 2 && !held.is_empty() {
                let run = held.swap_remove(random(held.len() as u32) as usize);
                bitmap.free(run.clone());
                run
            } else {
                let scale = 1 << random(14);
                let len = 1 + random(scale);
                let mut streak = 0;
                let expected = taken.iter().position(|&taken| {
                    streak = if taken { 0 } else { streak + 1 };
                    streak == len
                });
                let found = bitmap.claim_first(Want::Free, len);
                assert_eq!(found, expected.map(|last| last as u32 + 1 - len..last as u32 + 1));
                held.extend(found.clone());
                found.unwrap_or(0..0)
            };
            for page in run {
                taken[page as usize] ^= true;
            }
        }
    }
}
