//! A storage whose memory loom can see.

#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    ops::Range,
    ptr::NonNull,
    rc::Rc,
};

use super::Payload;
use crate::{
    base::error::StorageError,
    pages::Limits,
    storage::{AsPaging, HostStorage, HugePaging, Paging, Released, Storage, ZeroedBytes},
};

pub(super) const PAGE: u64 = 128;
/// The bytes that one payload stands for.
const UNIT: u64 = 64;

/// Clones share everything. Its own bookkeeping is invisible to loom, and so orders nothing.
#[derive(Clone)]
pub(super) struct Memory(Rc<State>);

struct State {
    commits_on_demand: bool,
    segment_pages: u64,
    max_bytes: u64,
    held_bytes: Cell<u64>,
    segments: RefCell<Vec<Rc<Segment>>>,
    /// Under a budget of one page, the page frame that each commit takes over from the last.
    frame: Option<Payload>,
}

pub(super) struct Segment {
    bytes: ZeroedBytes,
    payloads: Vec<Payload>,
    committed: Vec<Cell<bool>>,
    unmapped: Vec<Cell<bool>>,
}

pub(super) struct Handle(Rc<Segment>, Memory);

// SAFETY: loom runs all of a model's threads on one real thread.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}
// SAFETY: as above.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

fn units(range: Range<u64>) -> Range<usize> {
    (range.start / UNIT) as usize..range.end.div_ceil(UNIT) as usize
}

impl Memory {
    /// A storage that fails the model if it ever holds more than `max_pages`.
    pub(super) fn new(commits_on_demand: bool, segment_pages: u64, max_pages: u64) -> Self {
        Self(Rc::new(State {
            commits_on_demand,
            segment_pages,
            max_bytes: max_pages * PAGE,
            held_bytes: Cell::new(0),
            segments: RefCell::default(),
            frame: (max_pages == 1).then(Payload::new),
        }))
    }

    pub(super) fn max_bytes(&self) -> u64 {
        self.0.max_bytes
    }

    pub(super) fn limits(&self) -> Limits {
        Limits { max_bytes: Some(self.max_bytes()), ..Limits::default() }
    }

    pub(super) fn held_bytes(&self) -> u64 {
        self.0.held_bytes.get()
    }

    pub(super) fn segments(&self) -> usize {
        self.0.segments.borrow().len()
    }

    /// Whether every other clone has dropped, and so the pool that had one.
    pub(super) fn is_last_clone(&self) -> bool {
        Rc::strong_count(&self.0) == 1
    }

    /// For the only clone outside a pool. A second free of the pool would drop one clone too many.
    pub(super) fn assert_pool_freed(&self) {
        assert_eq!((self.segments(), self.is_last_clone()), (0, true));
    }

    /// Starts or ends the use of `bytes` at `start`, which must have memory behind them.
    pub(super) fn set_owned(&self, start: *const u8, bytes: u64, owned: bool) {
        let segments = self.0.segments.borrow().clone();
        let found = segments.iter().find_map(|segment| {
            let offset = start.addr().wrapping_sub(segment.bytes.start().addr().get()) as u64;
            (offset < segment.payloads.len() as u64 * UNIT).then_some((segment, offset))
        });
        let (segment, offset) = found.expect("the segment was released");
        for unit in units(offset..offset + bytes) {
            assert!(segment.committed[unit].get(), "the page is not committed");
            segment.payloads[unit].set_owned(owned);
        }
    }

    fn set_committed(
        &self,
        segment: &Segment,
        units: impl Iterator<Item = usize>,
        committed: bool,
    ) {
        for unit in units {
            assert!(!segment.unmapped[unit].get(), "the address is somebody else's");
            assert_ne!(segment.committed[unit].replace(committed), committed);
            segment.payloads[unit].touch();
            if let Some(frame) = &self.0.frame {
                frame.touch();
            }
            self.0.held_bytes.update(|bytes| if committed { bytes + UNIT } else { bytes - UNIT });
            assert!(self.held_bytes() <= self.max_bytes(), "over the budget");
        }
    }
}

impl Storage for Memory {
    type Segment = Handle;
    type Resource<'a> = *const u8;

    fn alignment(&self) -> u64 {
        // A storage of fully committed segments has no other way to ask for a page size.
        if self.0.commits_on_demand { UNIT } else { PAGE }
    }

    fn max_segment_bytes(&self) -> u64 {
        self.0.segment_pages * PAGE
    }

    fn commit_granularity(&self) -> Option<u64> {
        self.0.commits_on_demand.then_some(PAGE)
    }

    fn allocate(&self, bytes: u64) -> Result<Handle, StorageError> {
        let segment = Rc::new(Segment {
            bytes: ZeroedBytes::new(bytes, PAGE).unwrap(),
            payloads: units(0..bytes).map(|_| Payload::new()).collect(),
            committed: units(0..bytes).map(|_| Cell::new(false)).collect(),
            unmapped: units(0..bytes).map(|_| Cell::new(false)).collect(),
        });
        if !self.0.commits_on_demand {
            self.set_committed(&segment, units(0..bytes), true);
        }
        self.0.segments.borrow_mut().push(Rc::clone(&segment));
        Ok(Handle(segment, self.clone()))
    }

    fn release(&self, Handle(segment, _): Handle) {
        let committed = (0..segment.committed.len()).filter(|&unit| segment.committed[unit].get());
        self.set_committed(&segment, committed, false);
        self.0.segments.borrow_mut().retain(|other| !Rc::ptr_eq(other, &segment));
    }

    fn commit(&self, segment: &Handle, range: Range<u64>) -> Result<(), StorageError> {
        self.set_committed(&segment.0, units(range), true);
        Ok(())
    }

    fn decommit(&self, segment: &Handle, range: Range<u64>) -> Result<(), StorageError> {
        self.set_committed(&segment.0, units(range.clone()), false);
        // SAFETY: within the segment, in a range that the pool has handed to the storage.
        unsafe {
            self.base(segment)
                .add(range.start as usize)
                .write_bytes(0, (range.end - range.start) as usize);
        }
        Ok(())
    }

    fn resource(&self, segment: &Handle, range: Range<u64>) -> *const u8 {
        self.base(segment).as_ptr().wrapping_add(range.start as usize)
    }
}

impl AsPaging for Handle {
    fn paging(&self) -> Option<&dyn Paging> {
        Some(self)
    }

    /// It moves no contents, and only keeps the accounts of a move.
    unsafe fn move_out(&self, range: Range<u64>, rest: Range<u64>, _huge: bool) -> Option<Self> {
        // SAFETY: the caller gives up these addresses.
        unsafe { self.unmap(range) };
        let Self(_, memory) = self;
        let new = memory.allocate(rest.end).unwrap();
        memory.commit(&new, 0..rest.start).unwrap();
        Some(new)
    }
}

impl Paging for Handle {
    fn failed_decommit(&self) -> Released {
        unreachable!("no decommit fails")
    }

    unsafe fn unmap(&self, range: Range<u64>) -> bool {
        let Self(segment, memory) = self;
        let committed = units(range.clone()).filter(|&unit| segment.committed[unit].get());
        memory.set_committed(segment, committed, false);
        for unit in units(range) {
            assert!(!segment.unmapped[unit].replace(true), "unmapped twice");
        }
        true
    }

    fn disown(&self) {}

    fn huge_pages(&self) -> Option<&dyn HugePaging> {
        None
    }
}

// SAFETY: a segment is private, aligned and zeroed, and a decommit zeroes its range again.
unsafe impl HostStorage for Memory {
    fn base(&self, segment: &Handle) -> NonNull<u8> {
        segment.0.bytes.start()
    }

    fn commits_zeroed(&self) -> bool {
        true
    }
}
