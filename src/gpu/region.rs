//! A tensor without its element type: some bytes of a block or a run, and a share in keeping them.

use std::sync::Arc;

use super::{
    GpuError,
    context::Context,
    error::check_aligned,
    memory::{Memory, Site},
    share::Share,
    storage::Buffers,
    wgpu::{BufferSlice, COPY_BUFFER_ALIGNMENT},
};

/// Public only so that a sealed trait can name it.
#[derive(Clone, Default)]
pub struct Region {
    pub(super) share: Share,
    /// From the start of the memory.
    pub(super) start: u64,
    pub(super) bytes: u64,
    /// For a part of a tensor, how many bytes from `start` on are its to change.
    room: Option<u64>,
}

impl Region {
    #[inline]
    pub(super) fn new(share: Share, bytes: u64) -> Self {
        Self { share, start: 0, bytes, room: None }
    }

    /// The `bytes` from `skip` on, which lie within this region.
    pub(super) fn part(&self, skip: u64, bytes: u64) -> Self {
        // Only the last part has the padding after it to itself.
        let room = if skip + bytes == self.bytes { self.padded_bytes() - skip } else { bytes };
        Self { share: self.share.clone(), start: self.start + skip, bytes, room: Some(room) }
    }

    /// With as much of the padding as makes a multiple of four. All memory comes in such multiples.
    #[inline]
    pub(super) fn padded_bytes(&self) -> u64 {
        let padded = self.bytes.checked_next_multiple_of(COPY_BUFFER_ALIGNMENT);
        padded.unwrap_or(self.bytes).min(self.room.unwrap_or(u64::MAX))
    }

    #[inline]
    pub(super) fn memory(&self) -> Option<&Arc<Memory>> {
        self.share.memory()
    }

    pub(super) fn is_shared(&self) -> bool {
        self.share.counted().is_some_and(|memory| Arc::strong_count(memory) > 1)
    }

    pub(super) fn site(&self) -> Option<Site<'_>> {
        let site = self.share.owner()?.site();
        let capacity = self.room.unwrap_or(site.capacity);
        Some(Site { offset: site.offset + self.start, capacity, ..site })
    }

    pub(super) fn buffer_id(&self) -> Option<u64> {
        let of_temp = || Some(self.share.counted()?.address().buffer);
        self.site().map(|site| site.buffer.id).or_else(of_temp)
    }

    pub(super) fn capacity(&self) -> u64 {
        self.site().map_or(0, |site| site.capacity)
    }

    pub(super) fn check_member(&self, context: &Arc<Context>) -> Result<(), GpuError> {
        self.site().map_or(Ok(()), |site| site.storage.check_member(context))
    }

    /// Like `check_member`, for a use that is not ordered with an encoder's commands.
    pub(super) fn check_usable(&self, context: &Arc<Context>) -> Result<(), GpuError> {
        match self.share.counted().is_some_and(|memory| memory.is_pending()) {
            true => Err(GpuError::Unsubmitted),
            false => self.check_member(context),
        }
    }

    /// The padded bytes. `None` if there are none.
    pub(super) fn slice(&self) -> Option<(BufferSlice<'_>, &Buffers)> {
        let site = self.site().filter(|_| self.bytes > 0)?;
        Some((site.buffer.raw.slice(site.offset..site.offset + self.padded_bytes()), site.storage))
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
        self.copyable()?.map_or(Ok(()), |(slice, storage)| storage.context.write(slice, bytes))
    }

    pub(super) fn clear(&self) -> Result<(), GpuError> {
        self.copyable()?.map_or(Ok(()), |(slice, storage)| storage.context.clear(slice))
    }
}
