//! The heap memory of one thread cache's run records.
//!
//! Records come in chunks, and a chunk can be freed only when none of its records is in use. So an unused record is
//! *returned* to its chunk, which counts them. Freeing bookkeeping then takes no time for the records in use.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ptr::NonNull,
};

use super::run_record::{Home, RunRecord, RunRef};
use crate::base::error::AllocError;

/// The start of an allocation, whose `len` records follow.
#[repr(C)]
struct Chunk {
    previous: NonNull<Chunk>,
    next: NonNull<Chunk>,
    /// A list, linked by the records' `next`.
    returned: Option<RunRef>,
    returned_count: u16,
    len: u16,
    records: [RunRecord; 0],
}

impl Chunk {
    fn layout(len: u16) -> Layout {
        let bytes = size_of::<Self>() + usize::from(len) * size_of::<RunRecord>();
        Layout::from_size_align(bytes, align_of::<Self>()).expect("a chunk is a few MiB at most")
    }

    /// # Safety
    ///
    /// `chunk` is allocated, with room for a record at `index`.
    unsafe fn record(chunk: NonNull<Self>, index: u16) -> NonNull<RunRecord> {
        // SAFETY: the caller's promise.
        unsafe { chunk.add(1).cast::<RunRecord>().add(index.into()) }
    }

    /// # Safety
    ///
    /// `record` lies in a chunk.
    unsafe fn of(record: RunRef) -> NonNull<Self> {
        // SAFETY: this undoes `record`.
        unsafe { record.as_ptr().sub(record.index_in_chunk.into()).cast::<Self>().sub(1) }
    }
}

/// A circular list of chunks, with those that have returned records first. It owns them.
pub(super) struct RecordChunks {
    first: Option<NonNull<Chunk>>,
}

impl RecordChunks {
    pub(super) const EMPTY: Self = Self { first: None };

    /// Allocates `len` records, and passes them to `each`, the last one first.
    pub(super) fn add(
        &mut self,
        len: u16,
        home: Home,
        mut each: impl FnMut(RunRef),
    ) -> Result<(), AllocError> {
        // SAFETY: the layout is not empty.
        let chunk = NonNull::new(unsafe { System.alloc(Chunk::layout(len)) }.cast::<Chunk>())
            .ok_or(AllocError::NO_METADATA)?;
        let (previous, next) = (chunk, chunk);
        // SAFETY: the allocation has room for the chunk and its records, and stays until all have been returned.
        unsafe {
            chunk.write(Chunk {
                previous,
                next,
                returned: None,
                returned_count: 0,
                len,
                records: [],
            });
            self.push_back(chunk);
            for index in (0..len).rev() {
                let record = Chunk::record(chunk, index);
                record.write(RunRecord::new(home, index));
                each(RunRef::from_ptr(record));
            }
        }
        Ok(())
    }

    /// Takes all the returned records of one chunk, as a list. `None` if no chunk has any.
    pub(super) fn take_returned(&mut self) -> Option<RunRef> {
        // SAFETY: the chunks are this value's own.
        let chunk = unsafe { self.first?.as_mut() };
        let records = chunk.returned.take()?;
        chunk.returned_count = 0;
        // This makes it the last in the circle.
        self.first = Some(chunk.next);
        Some(records)
    }

    /// Returns a record to its chunk, and frees the chunk if it then has all. Says how many records were freed.
    ///
    /// # Safety
    ///
    /// The record is of these chunks, and nothing else refers to it.
    pub(super) unsafe fn give_back(&mut self, record: RunRef) -> usize {
        // SAFETY: the caller's promise. A chunk that has all its records back has none in use.
        unsafe {
            let mut chunk = Chunk::of(record);
            self.unlink(chunk);
            let Chunk { returned, returned_count, len, .. } = chunk.as_mut();
            record.next.set(returned.replace(record));
            *returned_count += 1;
            if returned_count == len {
                return free(chunk);
            }
            self.push_back(chunk);
            self.first = Some(chunk);
        }
        0
    }

    /// # Safety
    ///
    /// `chunk` is allocated, and is on no list.
    unsafe fn push_back(&mut self, mut chunk: NonNull<Chunk>) {
        let mut first = *self.first.get_or_insert(chunk);
        // SAFETY: the caller's promise, and the other chunks are this value's own.
        unsafe {
            let mut last = if first == chunk { chunk } else { first.as_ref().previous };
            chunk.as_mut().previous = last;
            chunk.as_mut().next = first;
            last.as_mut().next = chunk;
            first.as_mut().previous = chunk;
        }
    }

    /// # Safety
    ///
    /// `chunk` is on this list.
    unsafe fn unlink(&mut self, chunk: NonNull<Chunk>) {
        // SAFETY: the chunks are this value's own.
        unsafe {
            let Chunk { mut previous, mut next, .. } = *chunk.as_ref();
            previous.as_mut().next = next;
            next.as_mut().previous = previous;
            if self.first == Some(chunk) {
                self.first = Some(next).filter(|&next| next != chunk);
            }
        }
    }
}

impl Drop for RecordChunks {
    fn drop(&mut self) {
        while let Some(chunk) = self.first {
            // SAFETY: the chunks are this value's own, and their cache is ending.
            unsafe {
                self.unlink(chunk);
                free(chunk);
            }
        }
    }
}

/// Returns how many records the chunk had.
///
/// # Safety
///
/// The chunk is on no list, and none of its records is used again.
unsafe fn free(chunk: NonNull<Chunk>) -> usize {
    // SAFETY: the caller's promise, and `add` allocated it with this layout.
    unsafe {
        let len = chunk.as_ref().len;
        NonNull::slice_from_raw_parts(Chunk::record(chunk, 0), len.into()).drop_in_place();
        System.dealloc(chunk.as_ptr().cast(), Chunk::layout(len));
        len.into()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::iter;

    use super::*;
    use crate::pages::Address;

    #[test]
    fn a_chunk_goes_with_its_last_record_and_the_others_give_theirs_out_again() {
        let (mut chunks, mut records) = (RecordChunks::EMPTY, Vec::new());
        let home = Home { pool: Address::NONE, thread: Address::NONE };
        for _ in 0..4 {
            chunks.add(3, home, |record| records.push(record)).unwrap();
        }
        // SAFETY: the test returns each record once.
        let freed = [0, 3, 9, 4, 1, 5].map(|index| unsafe { chunks.give_back(records[index]) });
        assert_eq!(freed, [0, 0, 0, 0, 0, 3]);

        let index_of = |record| records.iter().position(|&it| it == record).unwrap();
        let returned = iter::from_fn(|| chunks.take_returned())
            .flat_map(|first| iter::successors(Some(first), |record| record.next.get()));
        assert_eq!(returned.map(index_of).collect::<Vec<_>>(), [1, 0, 9]);
    }
}
