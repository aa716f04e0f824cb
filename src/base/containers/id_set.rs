//! A set of small numbers, whose members can be listed without looking at every other number.
//!
//! An id is a bit in a word, and each word has a *mark* that is set if it may have a member. A
//! listing clears the marks of the empty words that it meets.
//!
//! Whoever lists or removes an id sees all that was done before it was inserted, even by a thread
//! that found it there already.

use std::{
    iter,
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed},
};

use super::table::Table;
use crate::base::{error::AllocError, sync::AtomicU64};

const WORD_IDS: u32 = if cfg!(loom) { 2 } else { 64 };
const CHUNK_IDS: u32 = WORD_IDS * WORD_IDS;

struct Chunk {
    marks: AtomicU64,
    words: [AtomicU64; WORD_IDS as usize],
}

pub(crate) struct IdSet(Table<Chunk>);

impl IdSet {
    pub(crate) fn new() -> Self {
        Self(Table::new())
    }

    /// Makes room for `id`, so that inserting it cannot fail.
    pub(crate) fn reserve(&self, id: u32) -> Result<(), AllocError> {
        let words = || std::array::from_fn(|_| AtomicU64::new(0));
        self.0
            .fill(id / CHUNK_IDS, || Ok(Chunk { marks: AtomicU64::new(0), words: words() }))
            .map(drop)
    }

    /// Adds an id that has been reserved, and says whether it is new.
    pub(crate) fn insert(&self, id: u32) -> bool {
        let (chunk, word, bit) = self.locate(id);
        // Release: pairs with `remove` and `read`. Acquire: pairs with `read`, for a cleared mark.
        let is_new = chunk.words[word].fetch_or(bit, AcqRel) & bit == 0;
        if chunk.marks.load(Relaxed) & (1 << word) == 0 {
            chunk.marks.fetch_or(1 << word, Relaxed);
        }
        is_new
    }

    /// Takes out an id that has been reserved. Of threads that race to, one is told `true`.
    pub(crate) fn remove(&self, id: u32) -> bool {
        let (chunk, word, bit) = self.locate(id);
        chunk.words[word].fetch_and(!bit, Acquire) & bit != 0
    }

    /// Removes and returns the lowest member that `suits`.
    pub(crate) fn take(&self, suits: impl Fn(u32) -> bool) -> Option<u32> {
        self.iter().find(|&id| suits(id) && self.remove(id))
    }

    /// The members in ascending order: exact when no other thread is using the set.
    pub(crate) fn iter(&self) -> impl Iterator<Item = u32> {
        // Nested `flat_map`s take several times as long, and a claim of blocks starts here.
        let (mut chunks, mut chunk) = (self.0.iter(), None);
        let (mut marks, mut members, mut first_id) = (0, 0, 0);
        iter::from_fn(move || {
            while members == 0 {
                while marks == 0 {
                    chunk = chunks.next();
                    marks = chunk?.1.marks.load(Relaxed);
                }
                let ((number, chunk), word) = (chunk?, take_lowest(&mut marks));
                (members, first_id) = (chunk.read(word), number * CHUNK_IDS + word * WORD_IDS);
            }
            Some(first_id + take_lowest(&mut members))
        })
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        self.0.metadata_bytes()
    }

    fn locate(&self, id: u32) -> (&Chunk, usize, u64) {
        (&self.0[id / CHUNK_IDS], (id / WORD_IDS % WORD_IDS) as usize, 1 << (id % WORD_IDS))
    }
}

impl Chunk {
    fn read(&self, index: u32) -> u64 {
        let word = &self.words[index as usize];
        // Acquire: pairs with `insert`, for the record that the id names.
        let members = word.load(Acquire);
        // The first word keeps its mark: in a small set it would come and go all the time.
        if members != 0 || index == 0 {
            return members;
        }
        self.marks.fetch_and(!(1 << index), Relaxed);
        // Either this sees a racing `insert`, or that sees the cleared mark and sets it again.
        let members = word.fetch_or(0, AcqRel);
        if members != 0 {
            self.marks.fetch_or(1 << index, Relaxed);
        }
        members
    }
}

/// Clears the lowest set bit, and returns its position.
fn take_lowest(bits: &mut u64) -> u32 {
    std::mem::replace(bits, *bits & (*bits - 1)).trailing_zeros()
}
