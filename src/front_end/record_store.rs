//! The run records of one thread cache. They never move.

#![allow(unsafe_code)]

use std::iter;

use super::{
    record_chunks::RecordChunks,
    run_record::{Home, RunRecord, RunRef},
};
use crate::{
    base::{error::AllocError, settings::METADATA_STEP_BYTES},
    pages::Address,
};

/// The most records that one change to the index takes.
const RECORDS_FOR_A_CHANGE: usize = 4;
const MAX_CHUNK_RECORDS: usize = METADATA_STEP_BYTES as usize / size_of::<RunRecord>();

pub(super) struct RecordStore {
    home: Home,
    spare: Option<RunRef>,
    count: usize,
    chunks: RecordChunks,
    /// Giving up a run takes records too, and must work when the system has no memory for more.
    held_back: Option<RunRef>,
}

impl RecordStore {
    pub(super) const EMPTY: Self = Self {
        home: Home { pool: Address::NONE, thread: Address::NONE },
        spare: None,
        count: 0,
        chunks: RecordChunks::EMPTY,
        held_back: None,
    };

    /// Says where the runs return to, before there is any record.
    pub(super) fn set_home(&mut self, home: Home) {
        self.home = home;
    }

    /// Makes sure of enough spare records for one change to the index.
    pub(super) fn reserve(&mut self) -> Result<(), AllocError> {
        let records = |first| iter::successors(first, |record: &RunRef| record.next.get());
        while records(self.spare).nth(RECORDS_FOR_A_CHANGE - 1).is_none() {
            let Some(returned) = self.chunks.take_returned() else { return self.add_chunk() };
            match records(self.spare).last() {
                Some(last) => last.next.set(Some(returned)),
                None => self.spare = Some(returned),
            }
        }
        Ok(())
    }

    fn add_chunk(&mut self) -> Result<(), AllocError> {
        let len = (self.count / 2).clamp(8, MAX_CHUNK_RECORDS);
        let extra = if self.held_back.is_none() { RECORDS_FOR_A_CHANGE } else { 0 };
        self.chunks.add((len + extra) as u16, self.home, |record| {
            let is_extra = usize::from(record.index_in_chunk) >= len;
            let list = if is_extra { &mut self.held_back } else { &mut self.spare };
            record.next.set(list.replace(record));
        })?;
        self.count += len;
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

    /// Frees the chunks in which no record is in use.
    pub(super) fn shrink(&mut self) {
        while let Some(record) = self.take() {
            // SAFETY: it was spare, and all the records of a cache come from its chunks.
            self.count -= unsafe { self.chunks.give_back(record) };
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
