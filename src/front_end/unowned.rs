//! The records of runs that belong to no thread's cache. Any thread can take one, and resize its run.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::run_record::{Home, LiveRun, RunRecord, RunRef, RunView};
use crate::{
    base::{
        containers::{IdSet, Records},
        error::AllocError,
    },
    pages::Address,
};

/// An entry belongs to whoever took it from the vacant set, or has its run.
#[repr(C)]
struct Entry {
    record: RunRecord,
    id: u32,
}

pub(crate) struct UnownedRuns {
    entries: Records<Entry>,
    vacant: IdSet,
}

impl UnownedRuns {
    pub(crate) fn new() -> Self {
        Self { entries: Records::new(), vacant: IdSet::new() }
    }

    /// A record with no pages yet.
    pub(crate) fn take(&self, pool: Address) -> Result<LiveRun, AllocError> {
        let entry = match self.vacant.take(|_| true) {
            // SAFETY: whoever takes an id from the vacant set holds its entry.
            Some(id) => unsafe { self.entries.held(id) },
            None => self.entries.add(|id| {
                self.vacant.reserve(id)?;
                Ok(Entry { record: RunRecord::new(Home { pool, thread: Address::NONE }, 0), id })
            })?,
        };
        // SAFETY: an entry starts with its record, and lives until it is vacant again.
        Ok(LiveRun(unsafe { RunRef::from_ptr(NonNull::from(entry).cast()) }))
    }

    /// Takes back one of these records, without its pages.
    pub(crate) fn put(&self, record: LiveRun) {
        assert!(record.is_unowned());
        // SAFETY: every unowned record is the start of an entry.
        let entry = unsafe { record.into_raw().as_ptr().cast::<Entry>().as_ref() };
        self.vacant.insert(entry.id);
    }

    pub(crate) fn views(&self) -> Vec<RunView> {
        self.entries.read().iter().filter_map(|entry| entry.record.view()).collect()
    }

    /// Frees the vacant records, and says whether it could free all.
    pub(crate) fn shrink(&self) -> bool {
        // SAFETY: whoever takes an id from the vacant set holds its entry.
        unsafe { self.entries.remove_all(&self.vacant, |_| ()) }
    }

    /// # Safety
    ///
    /// The process has one thread.
    pub(crate) unsafe fn forget_readers(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.entries.forget_readers() };
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        self.entries.metadata_bytes() + self.entries.id_set_bytes()
    }
}
