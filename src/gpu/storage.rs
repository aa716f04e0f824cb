//! wgpu buffers as the segments of a pool.

use std::{
    ops::Range,
    sync::{Arc, Mutex, OnceLock, PoisonError, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::{
    GpuError,
    cache::Cache,
    context::Context,
    spares::Spares,
    wgpu::{self, BufferUsages},
};
use crate::{
    OffsetPool, Quota,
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
    pub(super) max_idle_bytes: Option<u64>,
    pub(super) release_after: Option<Duration>,
    /// For a sibling of a child or a quota, that account. It is charged for all that the sibling may have.
    pub(super) payer: Option<OffsetPool<Buffers>>,
}

impl Settings {
    pub(super) fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            label: "tensorpool".into(),
            usages: BufferUsages::STORAGE,
            alignment: 32,
            max_bind_groups: 16_384,
            max_idle_bytes: None,
            release_after: None,
            payer: None,
        }
    }
}

/// A `Storage` whose segments are fully committed wgpu buffers. It also holds the caches that a pool's
/// encoders share.
pub(crate) struct Buffers {
    pub(super) context: Arc<Context>,
    pub(super) label: String,
    usages: BufferUsages,
    pub(super) alignment: u64,
    max_buffer_bytes: u64,
    /// The tightest limit on one binding.
    binding_limit: Limit,
    pub(super) bind_groups: Cache,
    /// For small uniforms, which need buffers that no dispatch writes to.
    pub(super) uniforms: OnceLock<OffsetPool<Self>>,
    pub(super) spares: Arc<Spares>,
    /// The period of `release_after`, and when the spares and the uniforms last decayed.
    decay: Option<(Duration, Mutex<Instant>)>,
    payer: Option<OffsetPool<Self>>,
    /// What the payer has set aside for this storage.
    prepaid: Option<Prepaid>,
}

/// A quota whose bytes another pool spends. The quota's own pool must not keep idle buffers in their place.
struct Prepaid {
    quota: Quota<OffsetPool<Buffers>>,
    bytes: u64,
}

impl Prepaid {
    fn new(quota: Quota<OffsetPool<Buffers>>, bytes: u64) -> Self {
        let bytes = if quota.handle().pages().limits().max_bytes.is_some() { bytes } else { 0 };
        quota.handle().pages().budget().add_overhead(bytes);
        quota.handle().release_above_budget();
        Self { quota, bytes }
    }
}

impl Drop for Prepaid {
    fn drop(&mut self) {
        self.quota.handle().pages().budget().remove_overhead(self.bytes);
    }
}

pub(crate) struct Buffer {
    pub(super) raw: wgpu::Buffer,
    /// Unique within the process, and never zero.
    pub(super) id: u64,
}

/// A limit of the device, with the name that errors give it. Limits are ordered by size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Limit {
    bytes: u64,
    name: &'static str,
}

impl Limit {
    #[inline]
    fn check(self, bytes: u64) -> Result<u64, AllocError> {
        if bytes > self.bytes {
            return Err(AllocError::TooLarge {
                requested_bytes: bytes,
                limit: self.name,
                limit_bytes: self.bytes,
            });
        }
        Ok(bytes)
    }
}

const MAX_BUFFER_SIZE: &str = "the device's max_buffer_size";

impl Buffers {
    pub(super) fn new(settings: Settings) -> Result<Self, AllocError> {
        let Settings { context, label, usages, alignment, max_bind_groups, payer, .. } = settings;
        if usages.intersects(BufferUsages::MAP_READ | BufferUsages::MAP_WRITE) {
            return Err(AllocError::InvalidConfig("buffers that tensors share cannot be mappable"));
        }
        let limits = context.device.limits();
        let mut alignment = checked_alignment(alignment)?;
        let buffer_limit = Limit { bytes: limits.max_buffer_size, name: MAX_BUFFER_SIZE };
        let mut binding_limit = buffer_limit;
        if usages.contains(BufferUsages::UNIFORM) {
            let offset_alignment = limits.min_uniform_buffer_offset_alignment;
            alignment = alignment.max(checked_alignment(offset_alignment.into())?);
            binding_limit = Limit {
                bytes: limits.max_uniform_buffer_binding_size,
                name: "the device's max_uniform_buffer_binding_size",
            };
        }
        // The storage limit replaces the uniform one, so that a pool with both usages can hold tensors
        // that are too large for a uniform.
        if usages.contains(BufferUsages::STORAGE) {
            let offset_alignment = limits.min_storage_buffer_offset_alignment;
            alignment = alignment.max(checked_alignment(offset_alignment.into())?);
            binding_limit = Limit {
                bytes: limits.max_storage_buffer_binding_size,
                name: "the device's max_storage_buffer_binding_size",
            };
        }
        binding_limit = binding_limit.min(buffer_limit);
        // Bindings are padded to four bytes, so round the limit down.
        binding_limit.bytes &= !(wgpu::COPY_BUFFER_ALIGNMENT - 1);
        Ok(Self {
            context,
            label,
            usages: usages | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
            alignment,
            max_buffer_bytes: limits.max_buffer_size,
            binding_limit,
            bind_groups: Cache::new(max_bind_groups),
            uniforms: OnceLock::new(),
            spares: Arc::new(Spares::new(settings.max_idle_bytes)),
            decay: settings
                .release_after
                .filter(|_| !cfg!(target_family = "wasm"))
                .map(|period| (period, Mutex::new(Instant::now()))),
            payer,
            prepaid: None,
        })
    }

    /// The settings that a sibling starts with.
    pub(super) fn sibling_settings(&self) -> Settings {
        Settings { payer: self.payer.clone(), ..Settings::new(Arc::clone(&self.context)) }
    }

    /// Sets aside the most that this storage will have, if a child or a quota pays for it.
    pub(super) fn prepay(&mut self, max_bytes: Option<u64>) -> Result<(), AllocError> {
        let Some(payer) = &self.payer else { return Ok(()) };
        let no_budget =
            "a sibling of a child or a quota needs `max_bytes`, which is set aside from that";
        let bytes = max_bytes.ok_or(AllocError::InvalidConfig(no_budget))?;
        let quota = payer.try_quota(bytes)?;
        self.prepaid = Some(Prepaid::new(quota, bytes));
        Ok(())
    }

    /// The bytes of the idle staging buffers, and of all the buffers for uniforms.
    pub(super) fn staging_bytes(&self) -> u64 {
        let uniform_bytes = self.uniforms.get().map_or(0, |pool| pool.stats().reserved_bytes);
        self.spares.idle_bytes() + uniform_bytes
    }

    /// Releases idle buffers for staging and for uniforms, until at most `bytes` are left.
    pub(super) fn trim_staging_to(&self, bytes: u64) {
        self.spares.trim_to(bytes);
        if let Some(uniforms) = self.uniforms.get() {
            uniforms.trim_to(bytes.saturating_sub(self.spares.idle_bytes()));
        }
    }

    /// Releases those of them that have gone unused for a whole period of `release_after`.
    fn decay_if_due(&self) {
        let Some((period, last)) = &self.decay else { return };
        let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
        if last.elapsed() < *period {
            return;
        }
        *last = Instant::now();
        drop(last);
        self.spares.decay();
        if let Some(uniforms) = self.uniforms.get() {
            uniforms.handle().decay();
        }
    }

    pub(super) fn max_binding_bytes(&self) -> u64 {
        self.binding_limit.bytes
    }

    #[inline]
    pub(super) fn check_member(&self, context: &Arc<Context>) -> Result<(), GpuError> {
        if Arc::ptr_eq(&self.context, context) { Ok(()) } else { Err(GpuError::ForeignHandle) }
    }

    #[inline]
    pub(super) fn check_binding(&self, bytes: u64) -> Result<u64, AllocError> {
        self.binding_limit.check(bytes)
    }

    /// Gives the pool's limit on a segment the name that wgpu's users know it by.
    #[cold]
    pub(super) fn to_gpu_error(mut error: AllocError) -> GpuError {
        if let AllocError::TooLarge { limit, .. } = &mut error {
            *limit = "the device's max_buffer_size, in whole pages,";
        }
        error.into()
    }

    pub(super) fn create(&self, bytes: u64) -> Result<Buffer, GpuError> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Limit { bytes: self.max_buffer_bytes, name: MAX_BUFFER_SIZE }.check(bytes)?;
        let raw = self.context.create_buffer(&self.label, bytes, self.usages)?;
        // Clear it now. wgpu would otherwise clear it on first use, in a submit that can overtake another
        // thread's upload.
        self.context.clear(raw.slice(..))?;
        Ok(Buffer { raw, id: NEXT_ID.fetch_add(1, Relaxed) })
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
    /// The pool's timer calls this once in each period.
    fn flush(&self) {
        self.decay_if_due();
        // It fails only on a lost device, which the pool's next call reports.
        let _ = self.context.submit([]);
    }

    fn resource<'a>(&self, buffer: &'a Buffer, range: Range<u64>) -> wgpu::BufferSlice<'a> {
        buffer.raw.slice(range)
    }
}
