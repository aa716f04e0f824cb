//! The run records of one thread cache. They never move.

#![allow(unsafe_code)]

use std::{iter, ptr::NonNull};

use super::run_record::{Home, RunRecord, RunRef, state};
use crate::{
    base::{
        containers::{Array, boxed, unbox},
        error::AllocError,
        settings::METADATA_STEP_BYTES,
    },
    pages::Address,
};

/// The most records that one change to the index takes.
const RECORDS_FOR_A_CHANGE: usize = 4;
const MAX_CHUNK_RECORDS: usize = METADATA_STEP_BYTES as usize / size_of::<RunRecord>();

pub(super) struct RecordStore {
    home: Home,
    spare: Option<RunRef>,
    count: usize,
    chunks: Option<NonNull<Chunk>>,
    /// Giving up a run takes records too, and must work when the system has no memory for more.
    held_back: Option<RunRef>,
}

struct Chunk {
    records: Array<RunRecord>,
    older: Option<NonNull<Chunk>>,
}

impl RecordStore {
    pub(super) const EMPTY: Self = Self {
        home: Home { pool: Address::NONE, thread: Address::NONE },
        spare: None,
        count: 0,
        chunks: None,
        held_back: None,
    };

    /// Says where the runs return to, before there is any record.
    pub(super) fn set_home(&mut self, home: Home) {
        self.home = home;
    }

    /// Makes sure of enough spare records for one change to the index.
    pub(super) fn reserve(&mut self) -> Result<(), AllocError> {
        let mut spare = iter::successors(self.spare, |record| record.next.get());
        if spare.nth(RECORDS_FOR_A_CHANGE - 1).is_some() {
            return Ok(());
        }
        let len = (self.count / 2).clamp(8, MAX_CHUNK_RECORDS);
        let extra = if self.held_back.is_none() { RECORDS_FOR_A_CHANGE } else { 0 };
        let records = Array::new(len + extra, |_| RunRecord::new(self.home))?;
        let first = records.start();
        self.chunks = Some(boxed(Chunk { records, older: self.chunks })?);
        self.count += len;
        for index in (0..len + extra).rev() {
            // SAFETY: within the array, which stays while any of its records is in use.
            let record = unsafe { RunRef::from_ptr(first.add(index)) };
            let list = if index < len { &mut self.spare } else { &mut self.held_back };
            record.next.set(list.replace(record));
        }
        Ok(())
    }

    /// Lets one `reserve` succeed without memory.
    pub(super) fn spend_held_back(&mut self) {
        while let Some(record) = self.held_back {
            self.held_back = record.next.get();
            self.put(record);
            self.count += 1;
        }
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<RunRef> {
        let record = self.spare?;
        self.spare = record.next.get();
        Some(record)
    }

    #[inline(always)]
    pub(super) fn put(&mut self, record: RunRef) {
        record.next.set(self.spare.replace(record));
    }

    /// Frees the chunks whose records are all spare.
    pub(super) fn shrink(&mut self) {
        while let Some(record) = self.take() {
            record.state.set(state::SPARE);
        }
        let is_spare = |record: &RunRecord| record.state.get() == state::SPARE;
        let mut next = self.chunks.take();
        while let Some(mut pointer) = next {
            // SAFETY: the chunks are this value's own.
            let chunk = unsafe { pointer.as_mut() };
            next = chunk.older;
            if chunk.records.iter().all(is_spare) {
                self.count -= chunk.records.len();
                // SAFETY: it is on no list, and none of its records is in use.
                unsafe { unbox(pointer) };
                continue;
            }
            chunk.older = self.chunks.replace(pointer);
            for (index, _) in
                chunk.records.iter().enumerate().filter(|(_, record)| is_spare(record))
            {
                // SAFETY: within the array, which stays while any of its records is in use.
                self.put(unsafe { RunRef::from_ptr(chunk.records.start().add(index)) });
            }
        }
    }

    /// Roughly the most records that have been in use at once, since the last `shrink`.
    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        (self.count * size_of::<RunRecord>()) as u64
    }
}

impl Drop for RecordStore {
    fn drop(&mut self) {
        while let Some(chunk) = self.chunks {
            // SAFETY: the chunks are this value's own, and their cache is ending.
            unsafe {
                self.chunks = chunk.as_ref().older;
                unbox(chunk);
            }
        }
    }
}
