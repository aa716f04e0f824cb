//! The records of all of a pool's segments.

#![allow(unsafe_code)]

use std::{mem::ManuallyDrop, ops::Index, sync::atomic::Ordering::Relaxed};

use super::{
    run::Place,
    segment::{Claim, Contents, Segment},
    summary::Summary,
};
use crate::base::{
    containers::{IdSet, Table},
    error::{AllocError, StorageError, StorageErrorKind},
    sync::{AtomicU32, Gauge},
};

/// The table also keeps the clock by which pages age. It ticks once for each free into the map.
pub(super) struct SegmentTable<T> {
    records: Table<Segment<T>>,
    /// The segments worth searching: all but those that were taken whole and are still in use. Only a
    /// thread that holds every page of a segment adds or removes it.
    shared: IdSet,
    /// The records with no segment.
    vacant: IdSet,
    open_count: Gauge,
    /// What the records point to, but for the tenants' words.
    bitmap_bytes: Gauge,
    /// Spares a growing pool a search of every segment for idle pages. It does not hear of pages that
    /// come back from a failed claim, so a request at a limit ignores it.
    summary: Summary,
    /// The clock's reading at the last decay.
    last_decay: AtomicU32,
}

impl<T> SegmentTable<T> {
    pub(super) fn new() -> Self {
        Self {
            records: Table::new(),
            shared: IdSet::new(),
            vacant: IdSet::new(),
            open_count: Gauge::default(),
            bitmap_bytes: Gauge::default(),
            summary: Summary::new(),
            last_decay: AtomicU32::new(0),
        }
    }

    /// Every record, vacant or not.
    pub(super) fn records(&self) -> impl Iterator<Item = &Segment<T>> {
        self.records.iter().map(|(_, segment)| segment)
    }

    /// The segments that requests can share, by ascending id.
    pub(super) fn shared(&self) -> impl Iterator<Item = &Segment<T>> {
        self.shared.iter().map(|id| &self.records[id])
    }

    pub(super) fn open_count(&self) -> u64 {
        self.open_count.get()
    }

    pub(super) fn summary(&self) -> &Summary {
        &self.summary
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        self.records.metadata_bytes()
            + 2 * IdSet::bytes_for(self.records.len())
            + self.bitmap_bytes.get()
    }

    pub(super) fn now(&self) -> u32 {
        self.summary.frees()
    }

    /// Starts a new period of decay, and returns the length of the last in ticks.
    pub(super) fn restart_decay(&self) -> u32 {
        let now = self.now();
        now.wrapping_sub(self.last_decay.swap(now, Relaxed))
    }

    /// Notes that the pages of a claim are in use up to their coming free.
    pub(super) fn mark_used(&self, claim: &Claim<'_, T>) {
        claim.segment().bitmap().mark_used(claim.pages(), self.now().wrapping_add(1));
    }

    /// Frees a claim for any request to find.
    pub(super) fn free(&self, claim: Claim<'_, T>) {
        if claim.page_count() == claim.segment().pages() {
            self.shared.insert(claim.segment().id());
        }
        drop(claim);
        self.summary.outdate();
    }

    /// Hides the segment that `whole` has all of from searches, until it is freed in one piece.
    pub(super) fn unshare(&self, whole: &Claim<'_, T>) {
        self.shared.remove(whole.segment().id());
    }

    /// Finds or makes a record with room for `pages`.
    pub(super) fn vacancy(&self, pages: u32) -> Result<Vacancy<'_, T>, AllocError> {
        // If a small segment took a large record, the next large one would need another.
        let fits = |id| {
            let capacity = self.records[id].bitmap().capacity();
            pages <= capacity && capacity / 4 <= pages.max(4096)
        };
        if let Some(id) = self.vacant.take(fits) {
            return Ok(Vacancy { table: self, record: &self.records[id] });
        }
        let record = self.records.push(|id| {
            if id >= Place::MAX_SEGMENTS {
                return Err(
                    StorageError::fixed(StorageErrorKind::Other, "too many segments").into()
                );
            }
            self.shared.reserve(id)?;
            self.vacant.reserve(id)?;
            Segment::new(id, pages)
        })?;
        self.bitmap_bytes.add(record.metadata_bytes());
        Ok(Vacancy { table: self, record })
    }

    /// Makes a record vacant. Returns the resource, if it had one, and the number of committed pages.
    ///
    /// # Safety
    ///
    /// The caller holds every page of `segment`, and gives them up.
    pub(super) unsafe fn close(&self, segment: &Segment<T>) -> Option<(T, u32)> {
        // SAFETY: the caller holds every page.
        let closed = unsafe { segment.close() }?;
        self.shared.remove(segment.id());
        self.vacant.insert(segment.id());
        self.open_count.subtract(1);
        Some(closed)
    }
}

impl<T> Index<u32> for SegmentTable<T> {
    type Output = Segment<T>;

    #[inline]
    fn index(&self, id: u32) -> &Segment<T> {
        &self.records[id]
    }
}

/// A vacant record that one thread has to itself. It goes back to the table unless it is opened.
pub(super) struct Vacancy<'a, T> {
    table: &'a SegmentTable<T>,
    record: &'a Segment<T>,
}

impl<'a, T> Vacancy<'a, T> {
    pub(super) fn record(&self) -> &'a Segment<T> {
        self.record
    }

    /// Puts a shared segment in the record, and claims all of it.
    pub(super) fn open(self, contents: Contents<T>) -> Claim<'a, T> {
        let Self { table, record } = *ManuallyDrop::new(self);
        // SAFETY: a vacancy holds every page of its record, and this one ends here.
        let claim = unsafe { record.open(contents) };
        // What an earlier segment left in the bitmap would look like the age of this one's pages.
        record.bitmap().mark_used(claim.pages(), table.last_decay.load(Relaxed));
        table.open_count.add(1);
        table.shared.insert(record.id());
        claim
    }
}

impl<T> Drop for Vacancy<'_, T> {
    fn drop(&mut self) {
        self.table.vacant.insert(self.record.id());
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::pages::{arena::Arena, run::Address, tenants::Tenant};

    fn open(table: &SegmentTable<char>, resource: char, pages: u32) -> Claim<'_, char> {
        let (base, arena, tenant) = (Address::NONE, Arena::SLABS, Tenant::ROOT);
        table.vacancy(pages).unwrap().open(Contents { resource, base, pages, arena, tenant })
    }

    #[test]
    fn a_record_passes_to_the_next_segment_that_fits_it() {
        let table = SegmentTable::new();
        let claim = open(&table, 'a', 100);
        claim.segment().bitmap().mark_committed(0..30);
        claim.leave_taken();
        // SAFETY: the claim had every page.
        assert_eq!(unsafe { table.close(&table[0]) }, Some(('a', 30)));
        assert_eq!((table.open_count(), table.shared().count()), (0, 0));

        assert_eq!(open(&table, 'b', 129).segment().id(), 1);
        let claim = open(&table, 'c', 128);
        assert_eq!((claim.segment().id(), *claim.resource()), (0, 'c'));
        assert_eq!(claim.segment().bitmap().committed_pages(0..128), 0);
    }

    #[test]
    fn a_vacancy_that_is_not_opened_goes_back() {
        let table = SegmentTable::<char>::new();
        drop(table.vacancy(10).unwrap());
        assert_eq!(table.vacancy(10).unwrap().record().id(), 0);
    }

    #[test]
    fn a_segment_that_was_taken_whole_is_shared_again_when_it_is_freed() {
        let table = SegmentTable::new();
        let whole = open(&table, 'a', 10);
        table.unshare(&whole);
        assert_eq!(table.shared().count(), 0);
        table.free(whole);
        assert_eq!(table.shared().count(), 1);
    }

    #[test]
    fn a_segment_is_claimed_whole_only_if_it_is_empty_and_unreserved() {
        let table = SegmentTable::new();
        let mut claim = open(&table, 'a', 10);
        claim.keep_first(1);
        assert!(table[0].claim_all(1..11).is_none());
        assert!(table[0].reserve(7.try_into().unwrap()));
        drop(claim);
        assert!(table[0].claim_all(1..11).is_none());
        table[0].unreserve();
        assert!(table[0].claim_all(1..10).is_none());
        assert!(table[0].claim_all(1..11).is_some());
    }

    #[test]
    fn only_the_last_pages_to_retire_end_a_segment() {
        let table = SegmentTable::new();
        let mut front = open(&table, 'a', 10);
        front.keep_first(4);
        assert!(!front.retire());
        assert!(table[0].claim(3..10).is_none());
        assert!(table[0].claim(4..10).unwrap().retire());
    }
}
