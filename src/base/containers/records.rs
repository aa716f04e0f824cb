//! A table whose entries can be freed again, although other threads read it without a lock.
//!
//! An entry is safe to use in two ways. A thread may *hold* it, by some rule of the table's user, such as having a
//! block of that slab. Or it may have a [`Reader`], which is counted. To free an entry that nobody else holds, a thread
//! takes it out of the table and then looks at that count. If there is a reader, it puts the entry back. So
//! nobody waits, and the worst outcome is that an entry stays for longer.

#![allow(unsafe_code)]

use std::{
    cell::Cell,
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release},
};

use super::{array::HEADER_BYTES, id_set::IdSet, once_box::OnceBox, table::Table};
use crate::base::{
    error::AllocError,
    sync::{AtomicU64, Gauge},
};

// Only a `fork` reads it, which no model has. With no destructor, it works while the thread is torn down.
std::thread_local! {
    /// How many readers the thread has, of any table.
    static OWN_READERS: Cell<u32> = const { Cell::new(0) };
}

pub(crate) struct Records<T> {
    entries: Table<T>,
    /// So that a listing takes no time for the entries that have gone.
    present: IdSet,
    /// The ids to use again.
    absent: IdSet,
    count: Gauge,
    readers: AtomicU64,
}

impl<T> Records<T> {
    pub(crate) fn new() -> Self {
        Self {
            entries: Table::new(),
            present: IdSet::new(),
            absent: IdSet::new(),
            count: Gauge::default(),
            readers: AtomicU64::new(0),
        }
    }

    /// Adds the entry that `make` gives for an unused id. The caller holds it.
    pub(crate) fn add(
        &self,
        make: impl FnOnce(u32) -> Result<T, AllocError>,
    ) -> Result<&T, AllocError> {
        let id = self.absent.take(|_| true).unwrap_or_else(|| self.entries.next_id());
        self.present.reserve(id)?;
        self.absent.reserve(id)?;
        let entry = self.entries.fill(id, || make(id));
        if entry.is_ok() {
            self.count.add(1);
            self.present.insert(id);
        } else {
            self.absent.insert(id);
        }
        entry
    }

    /// # Safety
    ///
    /// The caller has seen the entry added, and holds it for as long as it uses the result.
    #[inline(always)]
    pub(crate) unsafe fn held(&self, id: u32) -> &T {
        // SAFETY: an entry that is held is not taken out.
        unsafe { self.entries.get_unchecked(id) }
    }

    /// Keeps every entry from being freed, until the result drops.
    #[inline]
    pub(crate) fn read(&self) -> Reader<'_, T> {
        // Acquire: pairs with `try_remove`. If that saw no reader, this one finds the entry gone.
        self.readers.fetch_add(1, Acquire);
        OWN_READERS.set(OWN_READERS.get() + 1);
        Reader(self)
    }

    /// Forgets the readers of the threads that a `fork` has stopped. If the calling thread has any reader, it
    /// cannot tell which are its own, and so entries stay for good.
    ///
    /// # Safety
    ///
    /// The process has one thread.
    pub(crate) unsafe fn forget_readers(&self) {
        if OWN_READERS.get() == 0 {
            self.readers.store(0, Relaxed);
        }
    }

    /// Takes an entry out for good, unless there is a reader.
    ///
    /// # Safety
    ///
    /// The caller alone holds the entry. If this succeeds, nothing that it borrowed from the table is used again.
    pub(crate) unsafe fn try_remove(&self, id: u32) -> Option<OnceBox<T>> {
        let slot = self.entries.slot(id);
        // SAFETY: the entry is dropped only if no reader can have it, and the caller vouches for holders.
        let entry = unsafe { slot.take() };
        // Release: pairs with `read`. Acquire: pairs with a reader's drop, so its use comes before the entry's end.
        if self.readers.fetch_add(0, AcqRel) != 0 {
            slot.get_or_take(entry);
            return None;
        }
        self.present.remove(id);
        self.count.subtract(1);
        self.absent.insert(id);
        Some(entry)
    }

    /// Frees the entries in `unused`, until it meets a reader. It shows each to `removed` first, and
    /// says whether it freed all.
    ///
    /// # Safety
    ///
    /// Whoever takes an id out of `unused` is the only one to hold that entry.
    pub(crate) unsafe fn remove_all(&self, unused: &IdSet, mut removed: impl FnMut(&T)) -> bool {
        for id in unused.iter().filter(|&id| unused.remove(id)) {
            // SAFETY: the caller's promise.
            let Some(entry) = (unsafe { self.try_remove(id) }) else {
                unused.insert(id);
                return false;
            };
            removed(entry.get().expect("it was in the table"));
        }
        true
    }

    /// Leaves an entry out of all listings. It stays until the table drops.
    pub(crate) fn hide(&self, id: u32) {
        self.present.remove(id);
    }

    pub(crate) fn present_ids(&self) -> impl Iterator<Item = u32> {
        self.present.iter()
    }

    pub(crate) fn count(&self) -> u64 {
        self.count.get()
    }

    /// Without what the entries point to. An entry that has gone leaves a slot behind, which is not counted, since
    /// nothing could ever refund it.
    pub(crate) fn metadata_bytes(&self) -> u64 {
        // The chunks of slots double, so there can be two for each entry.
        let entry_bytes = (size_of::<T>() + 2 * size_of::<OnceBox<T>>()) as u64
            + HEADER_BYTES.max(align_of::<T>() as u64);
        self.count() * entry_bytes + Table::<T>::FIRST_CHUNK_BYTES + 2 * self.id_set_bytes()
    }

    /// About what a set of these entries' ids takes.
    pub(crate) fn id_set_bytes(&self) -> u64 {
        IdSet::bytes_for(self.count() as u32)
    }
}

/// The right to look at entries without holding them.
pub(crate) struct Reader<'a, T>(&'a Records<T>);

impl<T> Reader<'_, T> {
    /// `None` if there is no such entry, or a thread is trying to remove it.
    #[inline]
    pub(crate) fn get(&self, id: u32) -> Option<&T> {
        self.0.entries.get(id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.present.iter().filter_map(|id| self.get(id))
    }
}

impl<T> Drop for Reader<'_, T> {
    #[inline]
    fn drop(&mut self) {
        OWN_READERS.set(OWN_READERS.get() - 1);
        // Release: pairs with `try_remove`.
        self.0.readers.fetch_sub(1, Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn an_entry_goes_only_while_nobody_reads_and_its_id_is_used_again() {
        let records = Records::new();
        for _ in 0..3 {
            records.add(Ok).unwrap();
        }
        // SAFETY: the test keeps no reference to an entry.
        let remove = |id| unsafe { records.try_remove(id) }.is_some();
        let reader = records.read();
        assert!(!remove(1) && reader.get(1) == Some(&1));
        drop(reader);
        assert!(remove(1));
        assert!(records.read().iter().eq(&[0, 2]));
        assert!(records.add(|_| Err(AllocError::NO_METADATA)).is_err());
        assert_eq!((records.add(Ok), records.count()), (Ok(&1), 3));
    }
}
