//! A storage that checks how it is used, and fails or panics at chosen calls.

#![allow(unsafe_code)]

use std::{
    alloc::{Layout, alloc, dealloc},
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    ptr::NonNull,
    sync::{Arc, Mutex, MutexGuard},
};

use tensorpool::{HostStorage, Storage, StorageError, StorageErrorKind};

/// The text of an injected panic.
pub const INJECTED: &str = "injected fault";

/// What a [`Mock`] tells the pool about itself.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// See [`Storage::alignment`].
    pub alignment: u64,
    /// See [`Storage::max_segment_bytes`].
    pub max_segment_bytes: u64,
    /// See [`Storage::commit_granularity`].
    pub granularity: Option<u64>,
}

impl Shape {
    /// Like a GPU's buffers.
    pub const EAGER: Self = Self { alignment: 32, max_segment_bytes: u64::MAX, granularity: None };
    /// Like virtual memory.
    pub const LAZY: Self = Self { granularity: Some(4096), ..Self::EAGER };
}

/// What has happened to a [`Mock`], and what is to go wrong.
#[derive(Debug, Default)]
pub struct Ledger {
    /// The calls so far, of every kind.
    pub calls: u64,
    /// The numbers of the calls that fail, where a call can.
    pub failing: BTreeSet<u64>,
    /// The kind of their errors, if not `OutOfMemory`.
    pub kind: Option<StorageErrorKind>,
    /// The most that the storage can hold.
    pub capacity_bytes: Option<u64>,
    /// Whether the failing calls panic instead.
    pub panics: bool,
    /// Whether every decommit fails.
    pub refuses_decommit: bool,
    /// How many faults were injected.
    pub faults: u64,
    /// The calls to `flush`.
    pub flushes: u64,
    /// The segments ever made.
    pub created: u64,
    /// The memory that the storage holds now.
    pub held_bytes: u64,
    /// The most that it has held.
    pub peak_bytes: u64,
    /// The committed ranges of each live segment, as end by start.
    pub segments: BTreeMap<u64, BTreeMap<u64, u64>>,
}

impl Ledger {
    /// Whether all of `range` has memory behind it.
    pub fn is_committed(&self, segment: u64, range: Range<u64>) -> bool {
        let found = self.segments[&segment].range(..=range.start).next_back();
        found.is_some_and(|(_, &end)| end >= range.end)
    }

    fn commit(&mut self, segment: u64, mut range: Range<u64>) {
        self.held_bytes += range.end - range.start;
        self.peak_bytes = self.peak_bytes.max(self.held_bytes);
        let ranges = self.segments.get_mut(&segment).expect("a live segment");
        if let Some((&start, &end)) = ranges.range(..range.end).next_back() {
            assert!(end <= range.start, "{range:?} was committed twice");
            range.start = if end == range.start { start } else { range.start };
        }
        let end = ranges.remove(&range.end).unwrap_or(range.end);
        ranges.insert(range.start, end);
    }

    fn decommit(&mut self, segment: u64, range: Range<u64>) {
        assert!(self.is_committed(segment, range.clone()), "{range:?} was not committed");
        self.held_bytes -= range.end - range.start;
        let ranges = self.segments.get_mut(&segment).expect("a live segment");
        let (&start, &end) = ranges.range(..=range.start).next_back().expect("checked above");
        ranges.remove(&start);
        ranges.extend(
            [(start, range.start), (range.end, end)].into_iter().filter(|(start, end)| start < end),
        );
    }
}

/// A storage that only counts or, with `HOST`, also has memory. Clones share a [`Ledger`].
#[derive(Clone)]
pub struct Mock<const HOST: bool = false> {
    shape: Shape,
    ledger: Arc<Mutex<Ledger>>,
}

/// A segment of a [`Mock`].
pub struct Segment {
    /// Never used twice.
    pub id: u64,
    /// Its length.
    pub bytes: u64,
    memory: Option<(NonNull<u8>, Layout)>,
}

// SAFETY: it owns plain bytes.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    fn fill(&self, range: Range<u64>, byte: u8) {
        assert!(range.start < range.end && range.end <= self.bytes);
        if let Some((start, _)) = self.memory {
            // SAFETY: within the allocation, in a range that the pool has handed to the storage.
            unsafe {
                start
                    .add(range.start as usize)
                    .write_bytes(byte, (range.end - range.start) as usize)
            };
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if let Some((start, layout)) = self.memory {
            // SAFETY: allocated with this layout.
            unsafe { dealloc(start.as_ptr(), layout) };
        }
    }
}

impl<const HOST: bool> Mock<HOST> {
    /// A storage that holds nothing and will not fail.
    pub fn new(shape: Shape) -> Self {
        Self { shape, ledger: Arc::default() }
    }

    /// The ledger, to read or to plan faults in.
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("the pool misused its storage")
    }

    /// Counts a call, and injects its fault.
    fn call(&self) -> Result<(), StorageError> {
        let mut ledger = self.ledger();
        ledger.calls += 1;
        if !ledger.failing.contains(&(ledger.calls - 1)) {
            return Ok(());
        }
        ledger.faults += 1;
        if ledger.panics {
            drop(ledger);
            std::panic::resume_unwind(Box::new(INJECTED));
        }
        Err(StorageError::new(ledger.kind.unwrap_or(StorageErrorKind::OutOfMemory), INJECTED))
    }

    fn check_room(&self, bytes: u64) -> Result<(), StorageError> {
        let ledger = self.ledger();
        if ledger.capacity_bytes.is_some_and(|capacity| ledger.held_bytes + bytes > capacity) {
            return Err(StorageError::new(StorageErrorKind::OutOfMemory, "the storage is full"));
        }
        Ok(())
    }

    fn check_granularity(&self, range: &Range<u64>) {
        let unit =
            self.shape.granularity.expect("a fully committed storage is never asked to commit");
        assert!(
            range.start.is_multiple_of(unit) && range.end.is_multiple_of(unit),
            "{range:?} splits a unit"
        );
    }
}

impl<const HOST: bool> Storage for Mock<HOST> {
    type Segment = Segment;
    type Resource<'a> = (u64, Range<u64>);

    fn alignment(&self) -> u64 {
        self.shape.alignment
    }

    fn max_segment_bytes(&self) -> u64 {
        self.shape.max_segment_bytes
    }

    fn commit_granularity(&self) -> Option<u64> {
        self.shape.granularity
    }

    fn allocate(&self, bytes: u64) -> Result<Segment, StorageError> {
        assert!(0 < bytes && bytes <= self.shape.max_segment_bytes);
        self.call()?;
        self.check_room(if self.shape.granularity.is_none() { bytes } else { 0 })?;
        let memory = HOST.then(|| {
            let layout = Layout::from_size_align(bytes as usize, 64).unwrap();
            // SAFETY: the layout is not empty.
            (NonNull::new(unsafe { alloc(layout) }).expect("memory for the test"), layout)
        });
        let mut ledger = self.ledger();
        let segment = Segment { id: ledger.created, bytes, memory };
        ledger.created += 1;
        ledger.segments.insert(segment.id, BTreeMap::new());
        if self.shape.granularity.is_none() {
            segment.fill(0..bytes, 0xEE);
            ledger.commit(segment.id, 0..bytes);
        }
        Ok(segment)
    }

    fn release(&self, segment: Segment) {
        let mut ledger = self.ledger();
        let ranges = ledger.segments.remove(&segment.id).expect("a live segment");
        ledger.held_bytes -= ranges.iter().map(|(start, end)| end - start).sum::<u64>();
        drop(ledger);
        let _ = self.call();
    }

    fn commit(&self, segment: &Segment, range: Range<u64>) -> Result<(), StorageError> {
        self.check_granularity(&range);
        self.call()?;
        self.check_room(range.end - range.start)?;
        segment.fill(range.clone(), 0);
        self.ledger().commit(segment.id, range);
        Ok(())
    }

    fn decommit(&self, segment: &Segment, range: Range<u64>) -> Result<(), StorageError> {
        self.check_granularity(&range);
        self.call()?;
        if self.ledger().refuses_decommit {
            return Err(StorageError::new(StorageErrorKind::Other, INJECTED));
        }
        segment.fill(range.clone(), 0xDD);
        self.ledger().decommit(segment.id, range);
        Ok(())
    }

    fn flush(&self) {
        self.ledger().flushes += 1;
        let _ = self.call();
    }

    fn resource(&self, segment: &Segment, range: Range<u64>) -> (u64, Range<u64>) {
        (segment.id, range)
    }
}

// SAFETY: a segment is a private allocation aligned to 64, filled when it is made or committed.
unsafe impl HostStorage for Mock<true> {
    fn base(&self, segment: &Segment) -> NonNull<u8> {
        segment.memory.expect("a host segment").0
    }

    fn commits_zeroed(&self) -> bool {
        true
    }
}
