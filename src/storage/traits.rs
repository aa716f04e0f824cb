//! What a pool asks of the memory behind it.

use std::{ops::Range, ptr::NonNull};

use crate::base::error::{StorageError, StorageErrorKind};

/// A source of large segments of memory, which a pool cuts up by offset.
///
/// The pool keeps its bookkeeping elsewhere and never touches the memory, so a segment can be
/// anything: a device buffer, a file, a number. Any thread may call any method at any time, but
/// never two at once on overlapping ranges. The pool holds no lock meanwhile. It reads the
/// alignment, the largest segment and the commit granularity once, when it is built.
///
/// The pool stays whole if a method panics. A thread's exit can call the storage too, and a panic
/// there goes no further than the panic hook. A panic while a collection grows or shrinks aborts the
/// process, as the collection could not tell where its contents are.
///
/// A method may use the pool that called it. The pages in its range are taken meanwhile, so even a
/// quota's request can then be refused.
///
/// By default, segments are *fully committed*: all of one counts as reserved from [`allocate`] to
/// [`release`]. A storage that has a [`commit_granularity`] *commits on demand*: its segments are
/// address space, and only committed ranges count.
///
/// [`allocate`]: Self::allocate
/// [`release`]: Self::release
/// [`commit_granularity`]: Self::commit_granularity
///
/// # Examples
///
/// ```
/// use std::ops::Range;
/// use std::sync::atomic::{AtomicU64, Ordering};
/// use tensorpool::{OffsetPool, Storage, StorageError};
///
/// /// Stands in for a driver that hands out device addresses.
/// struct Device(AtomicU64);
///
/// impl Storage for Device {
///     type Segment = u64;
///     type Resource<'a> = Range<u64>;
///
///     fn alignment(&self) -> u64 {
///         256
///     }
///     fn allocate(&self, bytes: u64) -> Result<u64, StorageError> {
///         Ok(self.0.fetch_add(bytes, Ordering::Relaxed))
///     }
///     fn release(&self, _address: u64) {}
///     fn resource(&self, address: &u64, range: Range<u64>) -> Range<u64> {
///         address + range.start..address + range.end
///     }
/// }
///
/// let pool = OffsetPool::new(Device(AtomicU64::new(4096)))?;
/// assert_eq!(pool.allocate(1000)?.resource(), Some(4096..5096));
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
pub trait Storage: Send + Sync + 'static {
    /// One allocation from the storage.
    type Segment: Send + Sync + 'static;

    /// What users of the pool need to reach a range of a segment.
    type Resource<'a>;

    /// What every offset must be a multiple of: a power of two. Pools use at least 32.
    fn alignment(&self) -> u64;

    /// The largest segment, and so the largest allocation, in bytes.
    fn max_segment_bytes(&self) -> u64 {
        u64::MAX
    }

    /// For a storage that commits on demand, the unit of [`commit`](Self::commit) in bytes: a power
    /// of two.
    fn commit_granularity(&self) -> Option<u64> {
        None
    }

    /// Makes a segment of `bytes` bytes.
    ///
    /// # Errors
    ///
    /// After [`StorageErrorKind::OutOfMemory`] the pool asks for less, down to the size of the
    /// request. Any other error goes straight to the caller.
    fn allocate(&self, bytes: u64) -> Result<Self::Segment, StorageError>;

    /// Takes back a segment in which nothing is live, with whatever of it is committed.
    fn release(&self, segment: Self::Segment);

    /// Puts memory behind an uncommitted `range`. Only called on a storage that commits on demand.
    ///
    /// # Errors
    ///
    /// The range must then stay uncommitted.
    fn commit(&self, segment: &Self::Segment, range: Range<u64>) -> Result<(), StorageError> {
        let _ = (segment, range);
        Ok(())
    }

    /// Gives up the memory behind a committed `range`. Only called on a storage that commits on demand.
    ///
    /// # Errors
    ///
    /// The range must then stay committed, and it still counts as reserved.
    fn decommit(&self, segment: &Self::Segment, range: Range<u64>) -> Result<(), StorageError> {
        let _ = (segment, range);
        Err(StorageError::fixed(StorageErrorKind::Other, "this storage cannot decommit"))
    }

    /// Completes releases that the storage has put off.
    ///
    /// The pool calls this in a trim, and before it refuses a request.
    fn flush(&self) {}

    /// The resource behind `range` of `segment`.
    fn resource<'a>(&'a self, segment: &'a Self::Segment, range: Range<u64>) -> Self::Resource<'a>;
}

/// A [`Storage`] that the CPU can address, so that a [`Pool`](crate::Pool) can stand on it.
///
/// # Safety
///
/// From [`allocate`](Storage::allocate) to [`release`](Storage::release):
///
/// - [`base`](Self::base) points to the segment's first byte, is a multiple of 64, and stays
///   valid when the `Segment` value moves.
/// - All of a fully committed segment, and each committed range of any other, is initialised memory
///   that any thread may read and write, and that nothing but the pool's buffers accesses.
/// - No method changes memory outside the range that it is given, and a `decommit` that fails or
///   panics leaves its range committed.
/// - If [`commits_zeroed`](Self::commits_zeroed) is true, a range holds only zeros after each
///   successful [`commit`](Storage::commit).
#[allow(unsafe_code)]
pub unsafe trait HostStorage: Storage {
    /// The address of the first byte of `segment`.
    fn base(&self, segment: &Self::Segment) -> NonNull<u8>;

    /// Whether newly committed memory is zero, which spares the pool clearing it.
    fn commits_zeroed(&self) -> bool {
        false
    }
}
