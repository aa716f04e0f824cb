//! Allocating a tensor, in any buffer or in chosen ones.

use std::fmt;

use bytemuck::Pod;
use smallvec::SmallVec;

#[cfg(doc)]
use super::GpuPool;
use super::{
    AnyTensor, GpuError, GpuTensor, memory::Owner, region::Region, share::Share, storage::Buffers,
    stream, tensor::bytes_of,
};
use crate::{
    api::offset_pool::{Allocation, OffsetPool},
    pool::Placement,
};

/// A [`GpuPool`] restricted to some buffers, by [`GpuPool::apart_from`] or [`GpuPool::dedicated`].
///
/// Its methods are the pool's. They also fail with [`GpuError::ForeignHandle`] for an input from
/// another pool, or [`GpuError::Unsubmitted`].
#[derive(Clone, Copy)]
#[must_use]
pub struct Placed<'a> {
    pool: &'a OffsetPool<Buffers>,
    rule: Rule<'a>,
}

/// Which buffers an allocation may use.
#[derive(Clone, Copy)]
pub(super) enum Rule<'a> {
    Anywhere,
    /// Any buffer that holds none of these tensors.
    Apart(&'a [&'a dyn AnyTensor]),
    /// A buffer that holds nothing else.
    Dedicated,
    /// Any buffer, for a tensor that is never bound, and so may be larger than a binding.
    ForCopies,
}

impl<'a> Placed<'a> {
    #[inline]
    pub(super) fn new(pool: &'a OffsetPool<Buffers>, rule: Rule<'a>) -> Self {
        Self { pool, rule }
    }

    /// See [`GpuPool::zeroed`].
    pub fn zeroed(&self, len: usize) -> Result<GpuTensor, GpuError> {
        self.zeroed_of(len)
    }

    /// See [`GpuPool::scratch`].
    pub fn scratch(&self, len: usize) -> Result<GpuTensor, GpuError> {
        self.scratch_of(len)
    }

    /// See [`GpuPool::zeroed_of`].
    pub fn zeroed_of<T: Pod>(&self, len: usize) -> Result<GpuTensor<T>, GpuError> {
        let tensor = self.scratch_of(len)?;
        tensor.zero()?;
        Ok(tensor)
    }

    /// See [`GpuPool::scratch_of`].
    #[inline(always)]
    pub fn scratch_of<T: Pod>(&self, len: usize) -> Result<GpuTensor<T>, GpuError> {
        Ok(GpuTensor::new(self.allocate(bytes_of::<T>(len)?)?, len))
    }

    /// See [`GpuPool::copied`].
    pub fn copied<T: Pod>(&self, values: &[T]) -> Result<GpuTensor<T>, GpuError> {
        let tensor = self.scratch_of(values.len())?;
        tensor.write(values)?;
        Ok(tensor)
    }

    #[inline(always)]
    fn allocate(&self, bytes: u64) -> Result<Region, GpuError> {
        let pool = self.pool;
        let storage = pool.storage();
        if bytes == 0 {
            return Ok(Region::default());
        }
        storage.context.check_alive()?;
        let allocation = match self.rule {
            Rule::Anywhere => {
                stream::allocate(pool, None, storage.check_binding(bytes)?, Placement::Apart(&[]))
            }
            Rule::ForCopies => stream::allocate(pool, None, bytes, Placement::Apart(&[])),
            Rule::Dedicated => stream::allocate(pool, None, bytes, Placement::Dedicated),
            Rule::Apart(inputs) => {
                for input in inputs {
                    input.region().check_usable(&storage.context)?;
                }
                let ranges =
                    inputs.iter().filter_map(|input| input.region().share.owner()?.range());
                let avoid = segments_of(pool, ranges);
                storage.check_binding(bytes)?;
                stream::allocate(pool, None, bytes, Placement::Apart(&avoid))
            }
        };
        let owner = Owner::Range(allocation.map_err(Buffers::to_gpu_error)?);
        Ok(Region::new(Share::sole(owner), bytes))
    }
}

/// The numbers of the pool's buffers that `tensors` lie in.
pub(super) fn segments_of<'a>(
    pool: &OffsetPool<Buffers>,
    tensors: impl Iterator<Item = &'a Allocation<Buffers>>,
) -> SmallVec<[u32; 8]> {
    tensors.filter_map(|range| pool.segment_of(range)).collect()
}

impl fmt::Debug for Placed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Placed").field("pool", self.pool).finish_non_exhaustive()
    }
}
