//! Buffers that data only passes through: staging for read-backs, and a bounce for copies.
//!
//! wgpu maps and tracks whole buffers, so these cannot be ranges of a pool. Only calls that take
//! wgpu's own locks come here.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{
    GpuError,
    wgpu::{self, Buffer, BufferUsages},
};

const MIN_BYTES: u64 = 4 << 10;
/// A longer copy goes through the bounce in pieces.
const MAX_BOUNCE_BYTES: u64 = 4 << 20;

#[derive(Debug, Default)]
pub(super) struct Spares(Mutex<Shelf>);

#[derive(Debug, Default)]
struct Shelf {
    /// Unmapped and unused, smallest first. There are no more than there were read-backs at once.
    staging: Vec<Buffer>,
    bounce: Option<Buffer>,
}

/// Where a new buffer comes from.
pub(super) trait Create {
    fn max_buffer_bytes(&self) -> u64;
    fn create(&self, label: &str, bytes: u64, usage: BufferUsages) -> Result<Buffer, GpuError>;
}

impl Spares {
    fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A mappable buffer of at least `bytes`, for the caller alone.
    pub(super) fn take_staging(
        &self,
        device: &impl Create,
        bytes: u64,
    ) -> Result<Buffer, GpuError> {
        let mut shelf = self.shelf();
        if let Some(index) = shelf.staging.iter().position(|buffer| buffer.size() >= bytes) {
            return Ok(shelf.staging.remove(index));
        }
        let outgrown = shelf.staging.pop();
        drop(shelf);
        outgrown.inspect(Buffer::destroy);
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        device.create("tensorpool staging", roomy(device, bytes), usage)
    }

    pub(super) fn return_staging(&self, buffer: Buffer) {
        let staging = &mut self.shelf().staging;
        staging.insert(staging.partition_point(|other| other.size() < buffer.size()), buffer);
    }

    /// A buffer to copy `bytes` through. Every encoder may use it, because a queue runs one encoder's
    /// commands at a time and nothing stays in it.
    pub(super) fn bounce(&self, device: &impl Create, bytes: u64) -> Result<Buffer, GpuError> {
        let size = roomy(device, bytes.min(MAX_BOUNCE_BYTES));
        let known = self.shelf().bounce.clone();
        if let Some(buffer) = known.filter(|buffer| buffer.size() >= size) {
            return Ok(buffer);
        }
        let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = device.create("tensorpool bounce", size, usage)?;
        self.shelf().bounce = Some(buffer.clone());
        Ok(buffer)
    }

    /// Lets every buffer go. A browser frees one that is not destroyed only when it collects garbage,
    /// but an unsubmitted command may name the bounce.
    pub(super) fn clear(&self) {
        let shelf = std::mem::take(&mut *self.shelf());
        shelf.staging.iter().for_each(Buffer::destroy);
    }
}

fn roomy(device: &impl Create, bytes: u64) -> u64 {
    let largest = device.max_buffer_bytes() & !(wgpu::COPY_BUFFER_ALIGNMENT - 1);
    bytes.max(MIN_BYTES).next_power_of_two().min(largest)
}
