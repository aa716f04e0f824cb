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

pub(super) struct Spares {
    idle: Mutex<IdleBuffers>,
    max_idle_bytes: Option<u64>,
}

#[derive(Default)]
struct IdleBuffers {
    /// Unmapped and unused, smallest first. There are no more than there were read-backs at once.
    staging: Vec<Spare>,
    bounce: Option<Spare>,
}

struct Spare {
    buffer: Buffer,
    /// Whether it has been used since the last decay.
    is_recent: bool,
}

impl IdleBuffers {
    fn bytes(&self) -> u64 {
        self.staging.iter().chain(&self.bounce).map(|spare| spare.buffer.size()).sum()
    }
}

/// Where a new buffer comes from.
pub(super) trait Create {
    fn max_buffer_bytes(&self) -> u64;
    fn create(&self, label: &str, bytes: u64, usage: BufferUsages) -> Result<Buffer, GpuError>;
}

impl Spares {
    pub(super) fn new(max_idle_bytes: Option<u64>) -> Self {
        Self { idle: Mutex::default(), max_idle_bytes }
    }

    pub(super) fn max_idle_bytes(&self) -> Option<u64> {
        self.max_idle_bytes
    }

    pub(super) fn idle_bytes(&self) -> u64 {
        self.idle().bytes()
    }

    fn idle(&self) -> MutexGuard<'_, IdleBuffers> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A mappable buffer of at least `bytes`, for the caller alone.
    pub(super) fn take_staging(
        &self,
        device: &impl Create,
        bytes: u64,
    ) -> Result<Buffer, GpuError> {
        let mut idle = self.idle();
        if let Some(index) = idle.staging.iter().position(|spare| spare.buffer.size() >= bytes) {
            return Ok(idle.staging.remove(index).buffer);
        }
        // Every idle buffer is too small. Replace the largest, so that their number does not grow.
        let outgrown = idle.staging.pop();
        drop(idle);
        if let Some(spare) = outgrown {
            spare.buffer.destroy();
        }
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        device.create("tensorpool staging", rounded_size(device, bytes), usage)
    }

    pub(super) fn return_staging(&self, buffer: Buffer) {
        let mut idle = self.idle();
        let index = idle.staging.partition_point(|other| other.buffer.size() < buffer.size());
        idle.staging.insert(index, Spare { buffer, is_recent: true });
        drop(idle);
        self.trim_to(self.max_idle_bytes.unwrap_or(u64::MAX));
    }

    /// A buffer to copy `bytes` through. Every encoder may use it, because a queue runs one encoder's
    /// commands at a time and nothing stays in it.
    pub(super) fn bounce(&self, device: &impl Create, bytes: u64) -> Result<Buffer, GpuError> {
        let size = rounded_size(device, bytes.min(MAX_BOUNCE_BYTES));
        if let Some(spare) = self.idle().bounce.as_mut().filter(|spare| spare.buffer.size() >= size)
        {
            spare.is_recent = true;
            return Ok(spare.buffer.clone());
        }
        let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = device.create("tensorpool bounce", size, usage)?;
        self.idle().bounce = Some(Spare { buffer: buffer.clone(), is_recent: true });
        self.trim_to(self.max_idle_bytes.unwrap_or(u64::MAX));
        Ok(buffer)
    }

    /// Releases idle buffers until at most `bytes` are left, the largest staging buffers first.
    ///
    /// Those are destroyed, since a browser would otherwise keep them until it collects garbage.
    /// The bounce buffer is only dropped, because an unsubmitted command may still use it.
    pub(super) fn trim_to(&self, bytes: u64) {
        let mut idle = self.idle();
        while idle.bytes() > bytes {
            match idle.staging.pop() {
                Some(spare) => spare.buffer.destroy(),
                None => idle.bounce = None,
            }
        }
    }

    /// Releases the buffers that have not been used since the last call.
    pub(super) fn decay(&self) {
        let is_stale = |spare: &mut Spare| !std::mem::replace(&mut spare.is_recent, false);
        let mut idle = self.idle();
        idle.bounce.take_if(is_stale);
        for spare in idle.staging.extract_if(.., is_stale) {
            spare.buffer.destroy();
        }
    }
}

/// Rounds `bytes` up to a power of two within the device's limit, so that similar sizes share a buffer.
fn rounded_size(device: &impl Create, bytes: u64) -> u64 {
    let largest = device.max_buffer_bytes() & !(wgpu::COPY_BUFFER_ALIGNMENT - 1);
    bytes.max(MIN_BYTES).next_power_of_two().min(largest)
}
