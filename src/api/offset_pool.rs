//! The size-class front end for memory that the CPU need not be able to reach.

use std::{fmt, io, time::Duration};

use super::{
    builder::PoolBuilder, quota::Quota, snapshot::Snapshot, stats::Stats, waiting::block_on,
};
use crate::{
    base::error::AllocError,
    pages::{Address, Pages, Place},
    pool::{Handle, Packed, Placement, RawAllocation, Waiting},
    storage::Storage,
};

/// A pool that hands out ranges of any [`Storage`], by segment and offset.
///
/// It is the allocator behind [`Pool`](crate::Pool), without the pointers: the same size classes,
/// thread caches, budget and statistics. Clones share the pool. [`Storage`] has an example, and
/// [`PoolBuilder::build_offsets`] sets a budget.
pub struct OffsetPool<S: Storage>(pub(crate) Handle<S>);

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
            Some(raw) => Ok(Allocation(raw)),
            None => Ok(Allocation(self.miss(bytes)?.unpacked())),
        }
    }

    #[cold]
    #[inline(never)]
    fn miss(&self, bytes: u64) -> Result<Packed<S>, AllocError> {
        if bytes == 0 {
            return Ok(Allocation::EMPTY.0.packed());
        }
        Ok(self.0.account_hit_or_miss(bytes)?.0)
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
        let avoid: Vec<u32> = others.into_iter().filter_map(|it| self.segment_of(it)).collect();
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

    #[cfg(any(feature = "wgpu-30", feature = "wgpu-31", loom))]
    #[inline(always)]
    pub(crate) fn handle(&self) -> &Handle<S> {
        &self.0
    }

    /// The number of an allocation's segment, if it is one of this pool's.
    pub(crate) fn segment_of(&self, allocation: &Allocation<S>) -> Option<u32> {
        if self.owns(allocation) { Some(allocation.place()?.segment()) } else { None }
    }

    pub(crate) fn place(
        &self,
        bytes: u64,
        placement: Placement<'_>,
    ) -> Result<Allocation<S>, AllocError> {
        if bytes == 0 {
            return Ok(Allocation::EMPTY);
        }
        Ok(Allocation(self.0.miss(bytes, placement)?.0.unpacked()))
    }

    /// Reserves memory so that requests for these numbers of bytes, all live at once, are hits.
    ///
    /// # Errors
    ///
    /// As [`allocate`](Self::allocate). What was reserved by then stays idle.
    pub fn preallocate(&self, bytes: &[u64]) -> Result<(), AllocError> {
        self.0.preallocate(bytes, |_| ())
    }

    /// Gives idle memory back to the storage, and returns how many bytes went. A fully committed storage gets
    /// back its empty segments.
    pub fn trim(&self) -> u64 {
        self.0.trim()
    }

    /// Like [`Pool::trim_to`](crate::Pool::trim_to). A fully committed storage gets back only empty segments.
    pub fn trim_to(&self, idle_bytes: u64) -> u64 {
        self.0.trim_to(idle_bytes)
    }

    /// The counters of this pool, child or quota, and all below it.
    pub fn stats(&self) -> Stats {
        Stats::new(self.0.stats())
    }

    /// See [`Pool::reset_peaks`](crate::Pool::reset_peaks).
    pub fn reset_peaks(&self) {
        self.0.reset_peaks();
    }

    /// See [`Pool::write_trace`](crate::Pool::write_trace).
    pub fn write_trace(&self, output: impl io::Write) -> io::Result<()> {
        self.0.write_trace(output)
    }

    /// See [`Pool::snapshot`](crate::Pool::snapshot).
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.0.views())
    }

    /// What every offset is a multiple of: the storage's alignment, and at least 32.
    pub fn alignment(&self) -> u64 {
        self.0.pages().geometry().alignment
    }

    /// The storage that the pool was built on.
    pub fn storage(&self) -> &S {
        self.0.pages().storage()
    }

    /// Whether `allocation` came from this pool, or from one on the same memory. An empty one belongs to every pool.
    pub fn owns(&self, allocation: &Allocation<S>) -> bool {
        allocation.0.pages().is_none_or(|pages| std::ptr::eq(pages, self.0.pages()))
    }
}

/// Sharing a budget, as with a [`Pool`](crate::Pool).
///
/// The pool cannot clear this memory, so it keeps tenants apart by never letting two share a segment.
///
/// A fully committed storage cannot keep a quota's promise: all of a segment counts against the budget, so a
/// request that fits its quota is still refused if the free memory is in gaps that are too small.
impl<S: Storage> OffsetPool<S> {
    /// See [`Pool::child`](crate::Pool::child).
    pub fn child(&self, name: impl Into<String>, max_bytes: u64) -> Result<Self, AllocError> {
        self.child_with_minimum(name, 0, max_bytes)
    }

    /// See [`Pool::child_with_minimum`](crate::Pool::child_with_minimum).
    pub fn child_with_minimum(
        &self,
        name: impl Into<String>,
        min_bytes: u64,
        max_bytes: u64,
    ) -> Result<Self, AllocError> {
        self.0.child(name.into(), min_bytes, max_bytes).map(Self)
    }

    /// See [`Pool::cost_of`](crate::Pool::cost_of).
    pub fn cost_of(&self, bytes: u64) -> u64 {
        self.0.cost_of(bytes)
    }

    /// See [`Pool::quota`](crate::Pool::quota).
    pub fn quota(
        &self,
        bytes: u64,
    ) -> impl Future<Output = Result<Quota<Self>, AllocError>> + Send + use<S> {
        let waiting = Waiting::fixed(&self.0, bytes);
        async move { Ok(Quota(Self(waiting.await?))) }
    }

    /// See [`Pool::try_quota`](crate::Pool::try_quota).
    pub fn try_quota(&self, bytes: u64) -> Result<Quota<Self>, AllocError> {
        self.quota_blocking(bytes, Duration::ZERO)
    }

    /// See [`Pool::quota_blocking`](crate::Pool::quota_blocking).
    pub fn quota_blocking(&self, bytes: u64, timeout: Duration) -> Result<Quota<Self>, AllocError> {
        Ok(Quota(Self(block_on(Waiting::fixed(&self.0, bytes), timeout)?)))
    }

    /// See [`Pool::growing_quota`](crate::Pool::growing_quota).
    pub fn growing_quota(
        &self,
        bytes: u64,
        max_bytes: u64,
    ) -> impl Future<Output = Result<Quota<Self>, AllocError>> + Send + use<S> {
        let waiting = Waiting::growing(&self.0, bytes, max_bytes);
        async move { Ok(Quota(Self(waiting.await?))) }
    }

    /// See [`Pool::growing_quota_blocking`](crate::Pool::growing_quota_blocking).
    pub fn growing_quota_blocking(
        &self,
        bytes: u64,
        max_bytes: u64,
        timeout: Duration,
    ) -> Result<Quota<Self>, AllocError> {
        Ok(Quota(Self(block_on(Waiting::growing(&self.0, bytes, max_bytes), timeout)?)))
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
pub struct Allocation<S: Storage>(pub(super) RawAllocation<S>);

impl<S: Storage> Allocation<S> {
    const EMPTY: Self = Self(RawAllocation::detached(Address::NONE));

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

    #[inline]
    pub(crate) fn place(&self) -> Option<Place> {
        self.0.place()
    }

    /// Whether its account is charged for all of its segment.
    #[cfg(any(feature = "wgpu-30", feature = "wgpu-31", loom))]
    pub(crate) fn has_own_segment(&self) -> bool {
        self.0.has_own_segment()
    }

    pub(crate) fn storage(&self) -> Option<&S> {
        Some(self.0.pages()?.storage())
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
