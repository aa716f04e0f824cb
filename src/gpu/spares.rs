//! Buffers that data only passes through: staging for read-backs, and a bounce buffer for copies.
//!
//! wgpu maps and tracks whole buffers, so these cannot be ranges of a pool. A mutex guards them,
//! which is acceptable because every caller also takes wgpu's own locks.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{
    GpuError,
    wgpu::{self, Buffer, BufferUsages},
};

const MIN_BYTES: u64 = 4 << 10;
/// A longer copy goes through the bounce buffer in pieces.
const MAX_BOUNCE_BYTES: u64 = 4 << 20;

#[derive(Debug, Default)]
pub(super) struct Spares(Mutex<IdleBuffers>);

#[derive(Debug, Default)]
struct IdleBuffers {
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
    fn idle(&self) -> MutexGuard<'_, IdleBuffers> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A mappable buffer of at least `bytes`, for the caller alone.
    pub(super) fn take_staging(
        &self,
        device: &impl Create,
        bytes: u64,
    ) -> Result<Buffer, GpuError> {
        let mut idle = self.idle();
        if let Some(index) = idle.staging.iter().position(|buffer| buffer.size() >= bytes) {
            return Ok(idle.staging.remove(index));
        }
        // Every idle buffer is too small. Replace the largest, so that their number does not grow.
        let outgrown = idle.staging.pop();
        drop(idle);
        if let Some(buffer) = outgrown {
            buffer.destroy();
        }
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        device.create("tensorpool staging", rounded_size(device, bytes), usage)
    }

    pub(super) fn return_staging(&self, buffer: Buffer) {
        let staging = &mut self.idle().staging;
        staging.insert(staging.partition_point(|other| other.size() < buffer.size()), buffer);
    }

    /// A buffer to copy `bytes` through. Every encoder may use it, because a queue runs one encoder's
    /// commands at a time and nothing stays in it.
    pub(super) fn bounce(&self, device: &impl Create, bytes: u64) -> Result<Buffer, GpuError> {
        let size = rounded_size(device, bytes.min(MAX_BOUNCE_BYTES));
        let known = self.idle().bounce.clone();
        if let Some(buffer) = known.filter(|buffer| buffer.size() >= size) {
            return Ok(buffer);
        }
        let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = device.create("tensorpool bounce", size, usage)?;
        self.idle().bounce = Some(buffer.clone());
        Ok(buffer)
    }

    /// Releases every idle buffer.
    ///
    /// Staging buffers are destroyed, since a browser would otherwise keep them until it collects garbage.
    /// The bounce buffer is only dropped, because an unsubmitted command may still use it.
    pub(super) fn clear(&self) {
        let idle = std::mem::take(&mut *self.idle());
        for buffer in &idle.staging {
            buffer.destroy();
        }
    }
}

/// Rounds `bytes` up to a power of two within the device's limit, so that similar sizes share a buffer.
fn rounded_size(device: &impl Create, bytes: u64) -> u64 {
    let largest = device.max_buffer_bytes() & !(wgpu::COPY_BUFFER_ALIGNMENT - 1);
    bytes.max(MIN_BYTES).next_power_of_two().min(largest)
}
