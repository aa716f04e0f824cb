//! The size-class front end for memory that the CPU need not be able to reach.

use std::{fmt, ptr};

use super::{builder::PoolBuilder, snapshot::Snapshot, stats::Stats};
use crate::{
    engine::{Handle, Lease, Placement},
    error::AllocError,
    pages::{Address, Pages},
    storage::Storage,
};

/// A pool that hands out ranges of any [`Storage`], by segment and offset.
///
/// It is the allocator behind [`Pool`](crate::Pool), without the pointers: the same size classes,
/// heaps, budget and statistics. Clones share the pool. [`Storage`] has an example, and
/// [`PoolBuilder::build_offsets`] sets a budget.
pub struct OffsetPool<S: Storage>(Handle<S>);

impl<S: Storage> OffsetPool<S> {
    /// A pool with no budget.
    ///
    /// # Errors
    ///
    /// [`AllocError::InvalidConfig`] if the storage's limits are impossible.
    pub fn new(storage: S) -> Result<Self, AllocError> {
        PoolBuilder::default().build_offsets(storage)
    }

    /// Takes a range of `bytes`, with whatever it held before.
    ///
    /// # Errors
    ///
    /// [`AllocError::BudgetExhausted`], [`AllocError::TooLarge`] past the storage's largest segment,
    /// or [`AllocError::Storage`].
    #[inline]
    pub fn allocate(&self, bytes: u64) -> Result<Allocation<S>, AllocError> {
        match self.0.hit(bytes, 1) {
            Some(lease) => Ok(Allocation(lease)),
            None => Ok(Allocation(self.place(bytes, Placement::Apart(&[]))?.0.rebuilt())),
        }
    }

    /// Takes a range in a segment that none of `others` lies in, for devices that track hazards by
    /// segment. Allocations of other pools are apart already.
    ///
    /// # Errors
    ///
    /// As [`allocate`](Self::allocate).
    pub fn allocate_apart<'a>(
        &self,
        bytes: u64,
        others: impl IntoIterator<Item = &'a Allocation<S>>,
    ) -> Result<Allocation<S>, AllocError> {
        let own = others.into_iter().filter(|other| self.owns(other));
        let avoid: Vec<u32> = own.filter_map(|other| Some(other.0.place()?.segment())).collect();
        self.place(bytes, Placement::Apart(&avoid))
    }

    /// Takes a range at offset 0 of a segment that holds nothing else while the range is live.
    ///
    /// # Errors
    ///
    /// As [`allocate`](Self::allocate).
    pub fn allocate_dedicated(&self, bytes: u64) -> Result<Allocation<S>, AllocError> {
        self.place(bytes, Placement::Dedicated)
    }

    fn place(&self, bytes: u64, placement: Placement<'_>) -> Result<Allocation<S>, AllocError> {
        if bytes == 0 {
            return Ok(Allocation::EMPTY);
        }
        Ok(Allocation(self.0.miss(bytes, placement)?.0))
    }

    /// Reserves memory so that requests for these numbers of bytes, all live at once, are hits.
    ///
    /// # Errors
    ///
    /// As [`allocate`](Self::allocate). What was reserved by then stays idle.
    pub fn preallocate(&self, bytes: &[u64]) -> Result<(), AllocError> {
        self.0.preallocate(bytes, |_| ())
    }

    /// Gives idle memory back to the storage, and returns how many bytes went. An eager storage gets
    /// back its empty segments.
    pub fn trim(&self) -> u64 {
        self.0.trim()
    }

    /// Like [`Pool::trim_to`](crate::Pool::trim_to). An eager storage gets back only empty segments.
    pub fn trim_to(&self, idle_bytes: u64) -> u64 {
        self.0.trim_to(idle_bytes)
    }

    /// The pool's counters.
    pub fn stats(&self) -> Stats {
        Stats::new(self.0.readings())
    }

    /// Where the pool's memory is. This empties the threads' heaps into the pool.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.0.views())
    }

    /// What every offset is a multiple of: the storage's alignment, and at least 32.
    pub fn alignment(&self) -> u64 {
        self.0.alignment()
    }

    /// The storage that the pool was built on.
    pub fn storage(&self) -> &S {
        self.0.storage()
    }

    /// Whether `allocation` came from this pool. An empty one belongs to every pool.
    pub fn owns(&self, allocation: &Allocation<S>) -> bool {
        allocation.0.engine().is_none_or(|engine| ptr::eq(engine, &*self.0))
    }
}

impl PoolBuilder {
    /// Builds a pool that hands out offsets into the segments of `storage`.
    ///
    /// # Errors
    ///
    /// As [`build_on`](Self::build_on).
    pub fn build_offsets<S: Storage>(self, storage: S) -> Result<OffsetPool<S>, AllocError> {
        self.start(Pages::new(storage, self.limits)?).map(OffsetPool)
    }
}

impl<S: Storage> Clone for OffsetPool<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: Storage> fmt::Debug for OffsetPool<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OffsetPool").field(&self.stats()).finish()
    }
}

/// A range of one segment of an [`OffsetPool`]. It returns to the pool when dropped, on any thread,
/// and can outlive the pool's handles.
pub struct Allocation<S: Storage>(Lease<S>);

impl<S: Storage> Allocation<S> {
    const EMPTY: Self = Self(Lease::empty(Address::NONE));

    /// Where the range starts in its segment, in bytes.
    pub fn offset(&self) -> u64 {
        self.0.place().map_or(0, |place| place.offset())
    }

    /// The bytes that were asked for.
    pub fn len(&self) -> u64 {
        self.0.requested_bytes()
    }

    /// Whether no bytes were asked for.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes from the offset on that belong to this allocation, padding included.
    pub fn capacity(&self) -> u64 {
        self.0.capacity()
    }

    /// The segment that the range lies in, unless it is empty.
    pub fn segment(&self) -> Option<&S::Segment> {
        self.0.segment()
    }

    pub(crate) fn storage(&self) -> Option<&S> {
        Some(self.0.engine()?.storage())
    }

    /// The storage's resource for the range, unless it is empty.
    pub fn resource(&self) -> Option<S::Resource<'_>> {
        let offset = self.offset();
        Some(self.storage()?.resource(self.segment()?, offset..offset + self.len()))
    }
}

impl<S: Storage> fmt::Debug for Allocation<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocation")
            .field("offset", &self.offset())
            .field("len", &self.len())
            .finish()
    }
}
