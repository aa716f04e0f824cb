//! wgpu buffers as the segments of a pool.

use std::{
    ops::Range,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
};

use super::{
    GpuError,
    cache::Cache,
    context::Context,
    wgpu::{self, BufferUsages},
};
use crate::{
    OffsetPool,
    base::{
        error::{AllocError, StorageError, StorageErrorKind},
        sync::AtomicU64,
    },
    storage::{Storage, checked_alignment},
};

/// What both builders can set.
#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) context: Arc<Context>,
    pub(super) label: String,
    pub(super) usages: BufferUsages,
    pub(super) alignment: u64,
    pub(super) max_bind_groups: usize,
}

impl Settings {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let (label, usages) = ("tensorpool".into(), BufferUsages::STORAGE);
        Self { context, label, usages, alignment: 32, max_bind_groups: 16_384 }
    }
}

/// An eager storage, with the settings checked against the device's limits, and what a pool's encoders share.
pub(super) struct Buffers {
    pub(super) context: Arc<Context>,
    pub(super) label: String,
    usages: BufferUsages,
    pub(super) alignment: u64,
    max_buffer_bytes: u64,
    /// The tightest limit on one binding, and its name.
    binding_limit: (u64, &'static str),
    pub(super) bind_groups: Cache,
    /// For small uniforms, which need buffers that no dispatch writes to.
    pub(super) uniforms: OnceLock<OffsetPool<Self>>,
}

pub(super) struct Buffer {
    pub(super) raw: wgpu::Buffer,
    /// It is not zero, and no other buffer ever has it.
    pub(super) id: u64,
}

const MAX_BUFFER_SIZE: &str = "the device's max_buffer_size";

impl Buffers {
    pub(super) fn new(settings: Settings) -> Result<Self, AllocError> {
        let Settings { context, label, usages, alignment, max_bind_groups } = settings;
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
            binding_limit: (bytes & !(wgpu::COPY_BUFFER_ALIGNMENT - 1), name),
            bind_groups: Cache::new(max_bind_groups),
            uniforms: OnceLock::new(),
        })
    }

    pub(super) fn max_binding_bytes(&self) -> u64 {
        self.binding_limit.0
    }

    #[inline]
    pub(super) fn check_member(&self, context: &Arc<Context>) -> Result<(), GpuError> {
        if Arc::ptr_eq(&self.context, context) { Ok(()) } else { Err(GpuError::ForeignHandle) }
    }

    #[inline]
    pub(super) fn check_binding(&self, bytes: u64) -> Result<u64, AllocError> {
        check_limit(bytes, self.binding_limit)
    }

    /// Gives the pool's limit on a segment the name that wgpu's users know it by.
    #[cold]
    pub(super) fn reword(mut error: AllocError) -> GpuError {
        if let AllocError::TooLarge { limit, .. } = &mut error {
            *limit = "the device's max_buffer_size, in whole pages,";
        }
        error.into()
    }

    pub(super) fn create(&self, bytes: u64) -> Result<Buffer, GpuError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        check_limit(bytes, (self.max_buffer_bytes, MAX_BUFFER_SIZE))?;
        let raw = self.context.create_buffer(&self.label, bytes, self.usages)?;
        // wgpu would otherwise clear it lazily, in a submit that can overtake another thread's upload.
        self.context.clear(raw.slice(..))?;
        Ok(Buffer { raw, id: NEXT_ID.fetch_add(1, Relaxed) })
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
    type Segment = Buffer;
    type Resource<'a> = wgpu::BufferSlice<'a>;

    fn alignment(&self) -> u64 {
        self.alignment
    }

    fn max_segment_bytes(&self) -> u64 {
        self.max_buffer_bytes
    }

    fn allocate(&self, bytes: u64) -> Result<Buffer, StorageError> {
        self.create(bytes).map_err(|error| match error {
            GpuError::Alloc(AllocError::Storage(error)) => error,
            GpuError::DeviceLost => {
                StorageError::new(StorageErrorKind::DeviceLost, error.to_string())
            }
            _ => StorageError::new(StorageErrorKind::Other, error.to_string()),
        })
    }

    /// Destroying frees the memory even if a bind group still names the buffer.
    fn release(&self, buffer: Buffer) {
        buffer.raw.destroy();
    }

    /// wgpu frees destroyed buffers, and runs callbacks that may hold tensors, only in a submit or a poll.
    fn flush(&self) {
        let _ = self.context.submit([]);
    }

    fn resource<'a>(&self, buffer: &'a Buffer, range: Range<u64>) -> wgpu::BufferSlice<'a> {
        buffer.raw.slice(range)
    }
}
