//! A tensor without its element type: some bytes of a block or a run, and a share in keeping them.

use std::sync::Arc;

use wgpu::{BufferSlice, COPY_BUFFER_ALIGNMENT};

use super::{
    GpuError,
    context::Context,
    error::check_aligned,
    owner::{Owner, Site},
    share::Share,
    storage::Buffers,
};

/// Public only so that a sealed trait can name it.
#[derive(Clone, Default)]
pub struct Region {
    /// `None` if there never were any bytes.
    pub(super) owner: Option<Share>,
    /// From the start of the owner's memory.
    start: u64,
    pub(super) bytes: u64,
    /// For a part of a tensor, how many bytes from `start` on are its to change.
    room: Option<u64>,
}

impl Region {
    #[inline]
    pub(super) fn new(owner: Owner, bytes: u64) -> Self {
        Self { owner: Some(Share::new(owner)), start: 0, bytes, room: None }
    }

    /// The `bytes` from `skip` on, which lie within this region.
    pub(super) fn part(&self, skip: u64, bytes: u64) -> Self {
        // Only the last part has the padding after it to itself.
        let padded = self.bytes.next_multiple_of(COPY_BUFFER_ALIGNMENT).min(self.capacity());
        let room = if skip + bytes == self.bytes { padded - skip } else { bytes };
        Self { owner: self.owner.clone(), start: self.start + skip, bytes, room: Some(room) }
    }

    pub(super) fn site(&self) -> Option<Site<'_>> {
        let site = self.owner.as_ref()?.site()?;
        let capacity = self.room.unwrap_or(site.capacity);
        Some(Site { offset: site.offset + self.start, capacity, ..site })
    }

    pub(super) fn capacity(&self) -> u64 {
        self.site().map_or(0, |site| site.capacity)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.owner.as_ref().is_some_and(Share::is_shared)
    }

    pub(super) fn check_member(&self, context: &Arc<Context>) -> Result<(), GpuError> {
        match self.site() {
            Some(site) if !Arc::ptr_eq(&site.storage.context, context) => {
                Err(GpuError::ForeignHandle)
            }
            _ => Ok(()),
        }
    }

    /// The bytes, with as much of the padding as makes a multiple of four. `None` if there are none.
    pub(super) fn slice(&self) -> Option<(BufferSlice<'_>, &Buffers)> {
        let site = self.site().filter(|_| self.bytes > 0)?;
        let bytes = self.bytes.next_multiple_of(COPY_BUFFER_ALIGNMENT).min(site.capacity);
        Some((site.buffer.slice(site.offset..site.offset + bytes), site.storage))
    }

    /// Like `slice`, if wgpu can copy it.
    pub(super) fn copyable(&self) -> Result<Option<(BufferSlice<'_>, &Buffers)>, GpuError> {
        let Some((slice, storage)) = self.slice() else { return Ok(None) };
        check_aligned(slice.offset(), COPY_BUFFER_ALIGNMENT)?;
        check_aligned(slice.offset() + slice.size(), COPY_BUFFER_ALIGNMENT)?;
        Ok(Some((slice, storage)))
    }

    /// Like `slice`, if wgpu can bind it.
    pub(super) fn bindable(&self) -> Result<Option<BufferSlice<'_>>, GpuError> {
        let Some((slice, storage)) = self.copyable()? else { return Ok(None) };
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
