//! A list that only grows. Its entries never move, so a paused thread can keep a reference.

use std::sync::atomic::Ordering::Relaxed;

use super::{
    array::{Array, HEADER_BYTES},
    once_box::OnceBox,
};
use crate::base::{error::AllocError, sync::AtomicU32};

const FIRST_CHUNK: u32 = if cfg!(loom) { 2 } else { 16 };
const CHUNKS: usize = if cfg!(loom) { 3 } else { 27 };

pub(crate) struct Table<T> {
    /// Chunk `n` has `FIRST_CHUNK << n` entries.
    chunks: [OnceBox<Array<OnceBox<T>>>; CHUNKS],
    len: AtomicU32,
}

impl<T> Table<T> {
    pub(super) const FIRST_CHUNK_BYTES: u64 = (FIRST_CHUNK as usize * size_of::<OnceBox<T>>()
        + size_of::<Array<T>>()) as u64
        + 2 * HEADER_BYTES;

    pub(crate) fn new() -> Self {
        Self { chunks: std::array::from_fn(|_| OnceBox::new()), len: AtomicU32::new(0) }
    }

    /// Adds the entry that `make` gives for the next id.
    pub(crate) fn push(
        &self,
        make: impl FnOnce(u32) -> Result<T, AllocError>,
    ) -> Result<&T, AllocError> {
        let id = self.next_id();
        self.entry(id)?.get_or_fill(|| make(id))
    }

    /// An id that no other call is given.
    pub(super) fn next_id(&self) -> u32 {
        self.len.fetch_add(1, Relaxed)
    }

    /// The place of an entry that has been added.
    pub(super) fn slot(&self, id: u32) -> &OnceBox<T> {
        self.entry(id).expect("the entry was added")
    }

    /// Makes sure of the entry at `id`, which no other thread is pushing.
    pub(crate) fn fill(
        &self,
        id: u32,
        make: impl FnOnce() -> Result<T, AllocError>,
    ) -> Result<&T, AllocError> {
        if self.len() <= id {
            self.len.fetch_max(id + 1, Relaxed);
        }
        self.entry(id)?.get_or_fill(make)
    }

    /// An upper bound on the number of entries.
    pub(crate) fn len(&self) -> u32 {
        self.len.load(Relaxed)
    }

    /// The entries with their ids, but for those that are still being added.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..self.len()).filter_map(|id| Some((id, self.get(id)?)))
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        u64::from(self.len()) * (size_of::<T>() + size_of::<OnceBox<T>>()) as u64
    }

    #[inline]
    pub(crate) fn get(&self, id: u32) -> Option<&T> {
        let (chunk, index) = Self::locate(id);
        self.chunks.get(chunk)?.get()?[index].get()
    }

    /// # Safety
    ///
    /// The entry has been added, and the calling thread has seen that.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) unsafe fn get_unchecked(&self, id: u32) -> &T {
        let (chunk, index) = Self::locate(id);
        // SAFETY: the caller's promise.
        unsafe {
            let entries = self.chunks.get_unchecked(chunk).get().unwrap_unchecked();
            entries.get_unchecked(index).get().unwrap_unchecked()
        }
    }

    fn entry(&self, id: u32) -> Result<&OnceBox<T>, AllocError> {
        let (chunk, index) = Self::locate(id);
        let slot = self.chunks.get(chunk).ok_or(AllocError::NO_METADATA)?;
        let len = (FIRST_CHUNK as usize) << chunk;
        let entries = slot.get_or_fill(|| Array::new(len, |_| OnceBox::new()))?;
        Ok(&entries[index])
    }

    /// The chunk of `id`, and its index there. Chunk 0 has the ids 0..16, and chunk 1 has 16..48.
    #[inline]
    fn locate(id: u32) -> (usize, usize) {
        // Counted from the first chunk's size, each chunk starts at a power of two.
        let position = u64::from(id) + u64::from(FIRST_CHUNK);
        let power = position.ilog2();
        ((power - FIRST_CHUNK.ilog2()) as usize, (position ^ (1 << power)) as usize)
    }
}

impl<T> std::ops::Index<u32> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: u32) -> &T {
        self.get(id).expect("the entry was added")
    }
}
