//! wgpu buffers as the segments of a pool.

use std::{ops::Range, sync::Arc};

use wgpu::BufferUsages;

use super::{GpuError, context::Context};
use crate::{
    error::{AllocError, StorageError, StorageErrorKind},
    storage::{Storage, checked_alignment},
};

/// What both builders can set.
#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) context: Arc<Context>,
    pub(super) label: String,
    pub(super) usages: BufferUsages,
    pub(super) alignment: u64,
}

impl Settings {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self { context, label: "tensorpool".into(), usages: BufferUsages::STORAGE, alignment: 32 }
    }
}

/// An eager storage, with the settings checked against the device's limits.
pub(super) struct Buffers {
    pub(super) context: Arc<Context>,
    pub(super) label: String,
    usages: BufferUsages,
    pub(super) alignment: u64,
    max_buffer_bytes: u64,
    /// The tightest limit on one tensor, and its name.
    tensor_limit: (u64, &'static str),
}

const MAX_BUFFER_SIZE: &str = "the device's max_buffer_size";

impl Buffers {
    pub(super) fn new(settings: Settings) -> Result<Self, AllocError> {
        let Settings { context, label, usages, alignment } = settings;
        if usages.intersects(BufferUsages::MAP_READ | BufferUsages::MAP_WRITE) {
            return Err(AllocError::InvalidConfig("buffers that tensors share cannot be mappable"));
        }
        let limits = context.device.limits();
        let mut alignment = checked_alignment(alignment)?;
        let mut binding = (u64::MAX, "");
        // The later wins, so that a tensor that may be storage is not held to the size of a uniform.
        for (usage, offset_alignment, limit) in [
            (
                BufferUsages::UNIFORM,
                limits.min_uniform_buffer_offset_alignment,
                (
                    limits.max_uniform_buffer_binding_size,
                    "the device's max_uniform_buffer_binding_size",
                ),
            ),
            (
                BufferUsages::STORAGE,
                limits.min_storage_buffer_offset_alignment,
                (
                    limits.max_storage_buffer_binding_size,
                    "the device's max_storage_buffer_binding_size",
                ),
            ),
        ] {
            if usages.contains(usage) {
                alignment = alignment.max(checked_alignment(offset_alignment.into())?);
                binding = limit;
            }
        }
        let (bytes, name) = binding.min((limits.max_buffer_size, MAX_BUFFER_SIZE));
        Ok(Self {
            context,
            label,
            usages: usages | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
            alignment,
            max_buffer_bytes: limits.max_buffer_size,
            tensor_limit: (bytes & !(wgpu::COPY_BUFFER_ALIGNMENT - 1), name),
        })
    }

    pub(super) fn max_tensor_bytes(&self) -> u64 {
        self.tensor_limit.0
    }

    #[inline]
    pub(super) fn check_tensor(&self, bytes: u64) -> Result<u64, AllocError> {
        check_limit(bytes, self.tensor_limit)
    }

    /// Gives the pool's limit on a segment the name that wgpu's users know it by.
    #[cold]
    pub(super) fn reword(mut error: AllocError) -> GpuError {
        if let AllocError::TooLarge { limit, .. } = &mut error {
            *limit = "the device's max_buffer_size, in whole pages,";
        }
        error.into()
    }

    pub(super) fn create(&self, bytes: u64) -> Result<wgpu::Buffer, GpuError> {
        check_limit(bytes, (self.max_buffer_bytes, MAX_BUFFER_SIZE))?;
        let buffer = self.context.create_buffer(&self.label, bytes, self.usages)?;
        // wgpu would otherwise clear it lazily, in a submit that can overtake another thread's upload.
        self.context.clear(buffer.slice(..)).map(|()| buffer)
    }
}

#[inline]
fn check_limit(bytes: u64, (limit_bytes, limit): (u64, &'static str)) -> Result<u64, AllocError> {
    match bytes <= limit_bytes {
        true => Ok(bytes),
        false => Err(AllocError::TooLarge { requested_bytes: bytes, limit, limit_bytes }),
    }
}

impl Storage for Buffers {
    type Segment = wgpu::Buffer;
    type Resource<'a> = wgpu::BufferSlice<'a>;

    fn alignment(&self) -> u64 {
        self.alignment
    }

    fn max_segment_bytes(&self) -> u64 {
        self.max_buffer_bytes
    }

    fn allocate(&self, bytes: u64) -> Result<wgpu::Buffer, StorageError> {
        self.create(bytes).map_err(|error| match error {
            GpuError::Alloc(AllocError::Storage(error)) => error,
            GpuError::DeviceLost => {
                StorageError::new(StorageErrorKind::DeviceLost, error.to_string())
            }
            _ => StorageError::new(StorageErrorKind::Other, error.to_string()),
        })
    }

    /// Destroying frees the memory even if a bind group still names the buffer.
    fn release(&self, buffer: wgpu::Buffer) {
        buffer.destroy();
    }

    /// wgpu frees destroyed buffers, and runs callbacks that may hold tensors, only in a submit or a poll.
    fn flush(&self) {
        let _ = self.context.submit([]);
    }

    fn resource<'a>(&self, buffer: &'a wgpu::Buffer, range: Range<u64>) -> wgpu::BufferSlice<'a> {
        buffer.slice(range)
    }
}
