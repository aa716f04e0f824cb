//! Any host storage behind one type, so that `Pool` needs no type parameter.

#![allow(unsafe_code)]

use std::{any::Any, ops::Range, ptr::NonNull};

use super::{
    SystemStorage,
    paging::{AsPaging, Paging},
    sparse,
    traits::{HostStorage, Storage},
};
use crate::base::{error::StorageError, sanitizer};

type AnySegment = Box<dyn Any + Send + Sync>;
type SystemSegment = <SystemStorage as Storage>::Segment;

/// The parts of a [`HostStorage`] that a host pool uses, without associated types.
trait Erased: Send + Sync {
    fn allocate(&self, bytes: u64) -> Result<AnySegment, StorageError>;
    fn release(&self, segment: AnySegment);
    fn commit(&self, segment: &AnySegment, range: Range<u64>) -> Result<(), StorageError>;
    fn decommit(&self, segment: &AnySegment, range: Range<u64>) -> Result<(), StorageError>;
    fn flush(&self);
    fn base(&self, segment: &AnySegment) -> NonNull<u8>;
}

const OWN: &str = "a storage is given only its own segments";

impl<S: HostStorage> Erased for S {
    fn allocate(&self, bytes: u64) -> Result<AnySegment, StorageError> {
        Ok(Box::new(Storage::allocate(self, bytes)?))
    }

    fn release(&self, segment: AnySegment) {
        Storage::release(self, *segment.downcast().expect(OWN));
    }

    fn commit(&self, segment: &AnySegment, range: Range<u64>) -> Result<(), StorageError> {
        Storage::commit(self, segment.downcast_ref().expect(OWN), range)
    }

    fn decommit(&self, segment: &AnySegment, range: Range<u64>) -> Result<(), StorageError> {
        Storage::decommit(self, segment.downcast_ref().expect(OWN), range)
    }

    fn flush(&self) {
        Storage::flush(self);
    }

    fn base(&self, segment: &AnySegment) -> NonNull<u8> {
        HostStorage::base(self, segment.downcast_ref().expect(OWN))
    }
}

pub(crate) struct HostSegment {
    inner: AnySegment,
    bytes: u64,
}

impl AsPaging for HostSegment {
    fn paging(&self) -> Option<&dyn Paging> {
        self.inner.downcast_ref::<SystemSegment>()?.paging()
    }

    unsafe fn move_out(&self, range: Range<u64>, rest: Range<u64>, huge: bool) -> Option<Self> {
        let old = self.inner.downcast_ref::<SystemSegment>()?;
        let bytes = rest.end;
        // SAFETY: the caller's promise about this segment is one about the segment that it wraps.
        let new = unsafe { old.move_out(range, rest, huge) }?;
        Some(Self { inner: Box::new(new), bytes })
    }
}

/// A boxed host storage with what a `Buffer` needs: offsets aligned to 64, sizes within `isize`.
pub(crate) struct AnyHost {
    inner: Box<dyn Erased>,
    alignment: u64,
    max_segment_bytes: u64,
    commit_granularity: Option<u64>,
    commits_zeroed: bool,
    /// Whether the memory is the operating system's.
    is_paged: bool,
}

impl AnyHost {
    pub(crate) const ALIGNMENT: usize = 64;

    pub(crate) fn new(storage: impl HostStorage) -> Self {
        let alignment = storage.alignment();
        Self {
            is_paged: (&storage as &dyn Any).is::<SystemStorage>()
                && storage.commit_granularity().is_some(),
            // A bad alignment stays bad, for the pool to reject.
            alignment: if alignment.is_power_of_two() {
                alignment.max(Self::ALIGNMENT as u64)
            } else {
                alignment
            },
            max_segment_bytes: storage.max_segment_bytes().min(isize::MAX as u64),
            commit_granularity: storage.commit_granularity(),
            commits_zeroed: storage.commits_zeroed(),
            inner: Box::new(storage),
        }
    }

    /// What the address of every page is a multiple of.
    pub(crate) fn page_alignment(&self) -> u64 {
        match self.commit_granularity {
            Some(page_bytes) if self.is_paged => page_bytes,
            _ => Self::ALIGNMENT as u64,
        }
    }

    /// Sets `bytes` to zero, and says whether it could. If not, they must never be used or freed.
    ///
    /// # Safety
    ///
    /// They are committed memory of this storage, and the caller's alone.
    #[inline(always)]
    pub(crate) unsafe fn clear(&self, start: *mut u8, bytes: usize) -> bool {
        // SAFETY: the bytes are the caller's alone, and `is_paged` says whose memory they are.
        unsafe { sparse::clear_any(start, bytes, self.is_paged) }.is_ok()
    }

    /// Poisons or unpoisons `range` for AddressSanitizer. Memory is poisoned only while the pool has it.
    fn mark(&self, segment: &HostSegment, range: Range<u64>, mark: fn(*const u8, usize)) {
        if cfg!(tensorpool_asan) {
            let start =
                HostStorage::base(self, segment).as_ptr().wrapping_add(range.start as usize);
            mark(start, (range.end - range.start) as usize);
        }
    }
}

impl Storage for AnyHost {
    type Segment = HostSegment;
    type Resource<'a> = ();

    fn alignment(&self) -> u64 {
        self.alignment
    }

    fn max_segment_bytes(&self) -> u64 {
        self.max_segment_bytes
    }

    fn commit_granularity(&self) -> Option<u64> {
        self.commit_granularity
    }

    fn allocate(&self, bytes: u64) -> Result<HostSegment, StorageError> {
        Ok(HostSegment { inner: self.inner.allocate(bytes)?, bytes })
    }

    fn release(&self, segment: HostSegment) {
        self.mark(&segment, 0..segment.bytes, sanitizer::unpoison);
        self.inner.release(segment.inner);
    }

    fn commit(&self, segment: &HostSegment, range: Range<u64>) -> Result<(), StorageError> {
        self.inner.commit(&segment.inner, range.clone())?;
        self.mark(segment, range, sanitizer::poison);
        Ok(())
    }

    fn decommit(&self, segment: &HostSegment, range: Range<u64>) -> Result<(), StorageError> {
        self.mark(segment, range.clone(), sanitizer::unpoison);
        self.inner.decommit(&segment.inner, range)
    }

    fn flush(&self) {
        self.inner.flush();
    }

    fn resource(&self, _: &HostSegment, _: Range<u64>) {}
}

// SAFETY: every call goes to a `HostStorage`, with the segment that it made.
unsafe impl HostStorage for AnyHost {
    fn base(&self, segment: &HostSegment) -> NonNull<u8> {
        self.inner.base(&segment.inner)
    }

    fn commits_zeroed(&self) -> bool {
        self.commits_zeroed
    }
}
