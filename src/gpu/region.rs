//! A tensor without its element type: a byte range of an allocation, and shared ownership of it.

use std::{ops::Range, sync::Arc};

use super::{
    GpuError,
    context::Context,
    error::check_aligned,
    memory::{Location, Memory, Owner},
    order::Access,
    share::Share,
    storage::Buffers,
    wgpu::{BufferSlice, COPY_BUFFER_ALIGNMENT},
};

/// Public only so that a sealed trait can name it.
#[derive(Clone, Default)]
pub struct Region {
    pub(super) share: Share,
    /// The offset in bytes from the start of the allocation.
    pub(super) start: u64,
    pub(super) bytes: u64,
    /// For a slice, how many bytes from `start` it may write to. `None` for a whole tensor.
    writable_bytes: Option<u64>,
}

impl Region {
    #[inline]
    pub(super) fn new(share: Share, bytes: u64) -> Self {
        Self { share, start: 0, bytes, writable_bytes: None }
    }

    /// The `bytes` from `offset` on, which lie within this region.
    pub(super) fn part(&self, offset: u64, bytes: u64) -> Self {
        // Only a part that ends where this region does may write to the padding.
        let writable_bytes =
            if offset + bytes == self.bytes { self.padded_bytes() - offset } else { bytes };
        Self {
            share: self.share.clone(),
            start: self.start + offset,
            bytes,
            writable_bytes: Some(writable_bytes),
        }
    }

    /// The size rounded up to a multiple of four, unless that would reach into a neighbouring slice. The
    /// padding exists because every allocation is a multiple of four bytes.
    #[inline]
    pub(super) fn padded_bytes(&self) -> u64 {
        let padded = self.bytes.checked_next_multiple_of(COPY_BUFFER_ALIGNMENT);
        padded.unwrap_or(self.bytes).min(self.writable_bytes.unwrap_or(u64::MAX))
    }

    #[inline]
    pub(super) fn memory(&self) -> Option<&Arc<Memory>> {
        self.share.memory()
    }

    /// Its bytes, from the start of the allocation.
    #[inline]
    pub(super) fn span(&self) -> Range<u64> {
        self.start..self.start + self.bytes
    }

    /// Whether both have some of the same bytes of one buffer.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let (Some(own), Some(others)) = (self.memory(), other.memory()) else { return false };
        let (own, others) = (own.address().plus(self.start), others.address().plus(other.start));
        own.max(others) < own.plus(self.bytes).min(others.plus(other.bytes))
    }

    /// Fails if a direct `access` would run before commands that an unsubmitted encoder has recorded on it.
    pub(super) fn check_order(&self, access: Access) -> Result<(), GpuError> {
        // An encoder makes the record when it first names a tensor.
        if let Some(memory) = self.share.counted() {
            let across_threads = memory.is_shared_by_threads.get().is_none();
            memory.uses.check_direct(access, &self.span(), across_threads)?;
        }
        if let Some(Owner::AllBlocks { in_use, .. }) = self.share.owner() {
            for block in in_use.iter() {
                block.uses.check_direct(access, &(0..u64::MAX), true)?;
            }
        }
        Ok(())
    }

    pub(super) fn location(&self) -> Option<Location<'_>> {
        let location = self.share.owner()?.location();
        Some(Location { offset: location.offset + self.start, ..location })
    }

    pub(super) fn buffer_id(&self) -> Option<u64> {
        match self.location() {
            Some(location) => Some(location.buffer.id),
            // An intermediate may have an address but no owner.
            None => Some(self.share.counted()?.address().buffer),
        }
    }

    /// Fails unless the region is empty or from a pool of `context`.
    pub(super) fn check_member(&self, context: &Arc<Context>) -> Result<(), GpuError> {
        self.location().map_or(Ok(()), |location| location.storage.check_member(context))
    }

    /// Like `check_member`, but also refuses an unsubmitted intermediate. It is for uses that are not
    /// ordered with the commands of that intermediate's encoder.
    pub(super) fn check_usable(&self, context: &Arc<Context>) -> Result<(), GpuError> {
        if self.share.counted().is_some_and(|memory| memory.is_pending()) {
            return Err(GpuError::Unsubmitted);
        }
        self.check_member(context)
    }

    /// The padded range of the wgpu buffer, or `None` if the region is empty.
    pub(super) fn slice(&self) -> Option<(BufferSlice<'_>, &Buffers)> {
        if self.bytes == 0 {
            return None;
        }
        let location = self.location()?;
        let range = location.offset..location.offset + self.padded_bytes();
        Some((location.buffer.raw.slice(range), location.storage))
    }

    /// Like `slice`, if wgpu can copy it.
    pub(super) fn copyable(&self) -> Result<Option<(BufferSlice<'_>, &Buffers)>, GpuError> {
        let Some((slice, storage)) = self.slice() else { return Ok(None) };
        check_aligned(slice.offset(), COPY_BUFFER_ALIGNMENT)?;
        check_aligned(slice.offset() + slice.size(), COPY_BUFFER_ALIGNMENT)?;
        Ok(Some((slice, storage)))
    }

    /// Like `slice`, if wgpu can bind it for a pool of `context`.
    pub(super) fn bindable(
        &self,
        context: &Arc<Context>,
    ) -> Result<Option<BufferSlice<'_>>, GpuError> {
        let Some((slice, storage)) = self.copyable()? else { return Ok(None) };
        storage.check_member(context)?;
        storage.check_binding(slice.size())?;
        check_aligned(slice.offset(), storage.alignment)?;
        Ok(Some(slice))
    }

    pub(super) fn write(&self, bytes: &[u8]) -> Result<(), GpuError> {
        let Some((slice, storage)) = self.copyable()? else { return Ok(()) };
        self.check_order(Access::Write)?;
        storage.context.write(slice, bytes)
    }

    pub(super) fn clear(&self) -> Result<(), GpuError> {
        let Some((slice, storage)) = self.copyable()? else { return Ok(()) };
        self.check_order(Access::Write)?;
        storage.context.clear(slice)
    }
}
