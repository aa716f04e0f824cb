//! A set of small numbers, whose members can be listed without looking at every other number.
//!
//! An id is a bit in a word. The word for the ids below 64 is part of the set itself, so a small set
//! takes 16 bytes and allocates nothing. The other words are in chunks on the heap. Each of those has
//! a *mark* that is set if it may have a member. A listing skips the words without a mark, and clears
//! the marks of the empty words that it meets.
//!
//! Whoever lists or removes an id sees all that was done before it was inserted, even by a thread
//! that found it there already.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::{once_box::OnceBox, table::Table};
use crate::base::{error::AllocError, sync::AtomicU64};

const WORD_IDS: u32 = if cfg!(loom) { 2 } else { 64 };
const CHUNK_IDS: u32 = WORD_IDS * WORD_IDS;

pub(crate) struct IdSet {
    /// The ids below [`WORD_IDS`].
    first_word: AtomicU64,
    /// All others. Chunk `n` starts at the id `WORD_IDS + n * CHUNK_IDS`.
    chunks: OnceBox<Table<Chunk>>,
}

impl IdSet {
    pub(crate) fn new() -> Self {
        Self { first_word: AtomicU64::new(0), chunks: OnceBox::new() }
    }

    /// Makes room for `id`, so that inserting it cannot fail.
    #[inline]
    pub(crate) fn reserve(&self, id: u32) -> Result<(), AllocError> {
        if id >= WORD_IDS {
            let chunks = self.chunks.get_or_fill(|| Ok(Table::new()))?;
            chunks.fill((id - WORD_IDS) / CHUNK_IDS, || Ok(Chunk::new()))?;
        }
        Ok(())
    }

    /// Adds an id that has been reserved, and says whether it is new.
    pub(crate) fn insert(&self, id: u32) -> bool {
        let bit = 1 << (id % WORD_IDS);
        if id < WORD_IDS {
            // Release: pairs with `remove` and `iter`, for the record that the id names.
            // Acquire: pairs with an earlier `insert`, as it does in a chunk.
            return self.first_word.fetch_or(bit, AcqRel) & bit == 0;
        }
        let (chunk, word_index) = self.locate(id);
        chunk.insert(word_index, bit)
    }

    /// Takes out an id that has been reserved. Of threads that race to, one is told `true`.
    pub(crate) fn remove(&self, id: u32) -> bool {
        let bit = 1 << (id % WORD_IDS);
        let word = if id < WORD_IDS {
            &self.first_word
        } else {
            let (chunk, word_index) = self.locate(id);
            &chunk.words[word_index as usize]
        };
        // Acquire: pairs with `insert`, for the record that the id names.
        word.fetch_and(!bit, Acquire) & bit != 0
    }

    /// Removes and returns the lowest member that `suits`.
    pub(crate) fn take(&self, suits: impl Fn(u32) -> bool) -> Option<u32> {
        self.iter().find(|&id| suits(id) && self.remove(id))
    }

    /// The members in ascending order: exact when no other thread is using the set.
    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = u32> {
        // Acquire: pairs with `insert`, for the records that the ids name.
        let bits = self.first_word.load(Acquire);
        Members { set: self, bits, word_start: 0, marks: 0, chunks_begun: 0 }
    }

    /// The most that a set has on the heap, once it has room for so many `ids`.
    pub(crate) fn bytes_for(ids: u32) -> u64 {
        if ids <= WORD_IDS {
            return 0;
        }
        size_of::<Table<Chunk>>() as u64
            + u64::from(ids.div_ceil(CHUNK_IDS)) * size_of::<Chunk>() as u64
    }

    /// The chunk of an id that is past the first word, and the index of its word there.
    fn locate(&self, id: u32) -> (&Chunk, u32) {
        let chunks = self.chunks.get().expect("the id was reserved");
        let position = id - WORD_IDS;
        (&chunks[position / CHUNK_IDS], position % CHUNK_IDS / WORD_IDS)
    }
}

struct Chunk {
    marks: AtomicU64,
    words: [AtomicU64; WORD_IDS as usize],
}

impl Chunk {
    fn new() -> Self {
        Self { marks: AtomicU64::new(0), words: std::array::from_fn(|_| AtomicU64::new(0)) }
    }

    fn insert(&self, word_index: u32, bit: u64) -> bool {
        // Release: pairs with `remove` and `read`, for the record that the id names.
        // Acquire: pairs with the second look in `read`, to see the mark that it cleared.
        let old = self.words[word_index as usize].fetch_or(bit, AcqRel);
        let mark = 1 << word_index;
        if self.marks.load(Relaxed) & mark == 0 {
            self.marks.fetch_or(mark, Relaxed);
        }
        old & bit == 0
    }

    /// Returns a word, and clears its mark if it is empty.
    fn read(&self, word_index: u32) -> u64 {
        let word = &self.words[word_index as usize];
        // Acquire: pairs with `insert`, for the records that the ids name.
        let bits = word.load(Acquire);
        if bits != 0 {
            return bits;
        }
        let mark = 1 << word_index;
        self.marks.fetch_and(!mark, Relaxed);
        // AcqRel: pairs with a racing `insert`. Either this second look sees its bit, or it sees the
        // cleared mark and sets it again.
        let bits = word.fetch_or(0, AcqRel);
        if bits != 0 {
            self.marks.fetch_or(mark, Relaxed);
        }
        bits
    }
}

/// A listing. It is written out because nested `flat_map`s take several times as long, and every claim
/// of blocks starts with one.
struct Members<'a> {
    set: &'a IdSet,
    /// The members of the current word that are still to come.
    bits: u64,
    /// The id of that word's lowest bit.
    word_start: u32,
    /// The marked words of the current chunk that are still to come.
    marks: u64,
    /// The current chunk is the last of these.
    chunks_begun: u32,
}

impl Iterator for Members<'_> {
    type Item = u32;

    #[inline]
    fn next(&mut self) -> Option<u32> {
        while self.bits == 0 {
            let chunks = self.set.chunks.get()?;
            while self.marks == 0 {
                if self.chunks_begun >= chunks.len() {
                    return None;
                }
                if let Some(chunk) = chunks.get(self.chunks_begun) {
                    self.marks = chunk.marks.load(Relaxed);
                }
                self.chunks_begun += 1;
            }
            let chunk_index = self.chunks_begun - 1;
            let word_index = take_lowest(&mut self.marks);
            self.bits = chunks[chunk_index].read(word_index);
            self.word_start = WORD_IDS + chunk_index * CHUNK_IDS + word_index * WORD_IDS;
        }
        Some(self.word_start + take_lowest(&mut self.bits))
    }
}

/// Clears the lowest set bit, and returns its position.
#[inline]
fn take_lowest(bits: &mut u64) -> u32 {
    let position = bits.trailing_zeros();
    *bits &= *bits - 1;
    position
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_small_set_is_16_bytes_and_allocates_nothing() {
        assert!(size_of::<IdSet>() <= 16);
        let set = IdSet::new();
        set.reserve(63).unwrap();
        assert!(set.insert(63));
        assert!(!set.insert(63));
        assert!(set.chunks.get().is_none());
        set.reserve(64).unwrap();
        assert!(set.chunks.get().is_some());
    }

    #[test]
    fn members_come_in_order_across_words_and_missing_chunks() {
        let ids = [0, 63, 64, 127, 128, 4159, 4160, 20_000];
        let set = IdSet::new();
        for id in ids.into_iter().rev() {
            set.reserve(id).unwrap();
            assert!(set.insert(id));
        }
        assert!(set.iter().eq(ids));
        assert_eq!(set.take(|id| id > 100), Some(127));
        for id in ids {
            assert_eq!(set.remove(id), id != 127);
        }
        assert_eq!(set.iter().next(), None);
        set.insert(128);
        assert!(set.iter().eq([128]));
    }
}
