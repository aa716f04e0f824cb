//! A pool of tensors of any size: an `OffsetPool` whose segments are wgpu buffers.

use std::{fmt, sync::Arc, time::Duration};

use bytemuck::Pod;

use super::{
    AnyTensor, Encoder, GpuError, GpuTensor, Placed,
    context::Context,
    member::Member,
    placed::Rule,
    recording::Recording,
    storage::{Buffers, Settings},
    tensor::bytes_of,
    wgpu,
};
use crate::{
    OffsetPool, PoolBuilder, Quota, Snapshot, Stats,
    api::{quota::AnyPool, waiting::block_and_flush},
    pool::{Handle, Waiting},
};

/// How often a thread that waits for a quota runs the device's callbacks, in which a user may be holding tensors.
const POLL_PERIOD: Duration = Duration::from_millis(5);

/// A pool of tensors in wgpu buffers, for any number of threads to share.
///
/// Clones are handles to the same pool. It creates buffers as it needs them, and all of each counts
/// as reserved. The [module](super::super) has an example.
///
/// Every request can fail with [`GpuError::Alloc`], for the budget, a device limit or the device's
/// memory, and with [`GpuError::DeviceLost`]. A request for zero bytes always succeeds.
#[derive(Clone)]
pub struct GpuPool(pub(super) OffsetPool<Buffers>, pub(super) Arc<Member>);

impl GpuPool {
    /// A pool of storage buffers, with no budget. It creates none until it is used.
    ///
    /// # Errors
    ///
    /// As [`GpuPoolBuilder::build`].
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self, GpuError> {
        Self::builder(device, queue).build()
    }

    /// Starts a pool with a budget, other usages or a label.
    pub fn builder(device: &wgpu::Device, queue: &wgpu::Queue) -> GpuPoolBuilder {
        GpuPoolBuilder::new(Settings::new(Context::new(device, queue)))
    }

    /// Starts a pool with settings and a budget of its own, whose tensors can share bind groups and
    /// encoders with this one's.
    ///
    /// A sibling of a child or a quota must have a budget, which is set aside from that child or quota.
    pub fn sibling(&self) -> GpuPoolBuilder {
        GpuPoolBuilder::new(self.sibling_settings())
    }

    pub(super) fn sibling_settings(&self) -> Settings {
        let mut settings = self.0.storage().sibling_settings();
        if !self.1.is_root() {
            settings.payer = Some(self.0.clone());
        }
        settings
    }

    /// `len` floats, all zero.
    ///
    /// # Errors
    ///
    /// See [`GpuPool`].
    pub fn zeroed(&self, len: usize) -> Result<GpuTensor, GpuError> {
        self.zeroed_of(len)
    }

    /// `len` floats of unspecified value, for an output that will be overwritten. They may be what
    /// an earlier tensor of the same [tenant](Self::child) held.
    ///
    /// # Errors
    ///
    /// See [`GpuPool`].
    #[inline]
    pub fn scratch(&self, len: usize) -> Result<GpuTensor, GpuError> {
        self.scratch_of(len)
    }

    /// Like [`zeroed`](Self::zeroed), for any plain element type.
    ///
    /// # Errors
    ///
    /// See [`GpuPool`].
    pub fn zeroed_of<T: Pod>(&self, len: usize) -> Result<GpuTensor<T>, GpuError> {
        Placed::new(&self.0, Rule::Anywhere).zeroed_of(len)
    }

    /// Like [`scratch`](Self::scratch), for any plain element type.
    ///
    /// # Errors
    ///
    /// See [`GpuPool`].
    #[inline]
    pub fn scratch_of<T: Pod>(&self, len: usize) -> Result<GpuTensor<T>, GpuError> {
        Placed::new(&self.0, Rule::Anywhere).scratch_of(len)
    }

    /// An upload of `values`, of any plain type. Bare float literals are `f64`, so write `1.0_f32`.
    ///
    /// # Errors
    ///
    /// See [`GpuPool`].
    pub fn copied<T: Pod>(&self, values: &[T]) -> Result<GpuTensor<T>, GpuError> {
        Placed::new(&self.0, Rule::Anywhere).copied(values)
    }

    /// Allocates in buffers that hold none of `inputs`.
    ///
    /// wgpu tracks usage by buffer, so one dispatch cannot bind a buffer both as `read` and as
    /// `read_write`. Take each output apart from the dispatch's read-only inputs.
    pub fn apart_from<'a>(&'a self, inputs: &'a [&'a dyn AnyTensor]) -> Placed<'a> {
        Placed::new(&self.0, Rule::Apart(inputs))
    }

    /// Allocates at offset 0 of a buffer that holds nothing else meanwhile. Such a tensor can be
    /// larger than one binding, up to the device's `max_buffer_size`: bind [slices](GpuTensor::slice) of it.
    pub fn dedicated(&self) -> Placed<'_> {
        Placed::new(&self.0, Rule::Dedicated)
    }

    /// Starts an encoder that retains the tensors it names.
    pub fn encoder(&self) -> Encoder {
        Encoder::new(Recording::of_pool(&self.0, &self.1))
    }

    /// Creates buffers so that requests for these numbers of floats, all live at once, are hits.
    ///
    /// # Errors
    ///
    /// See [`GpuPool`]. What was reserved by then stays idle.
    pub fn preallocate(&self, lens: &[usize]) -> Result<(), GpuError> {
        let checked = |&len| self.0.storage().check_binding(bytes_of::<f32>(len)?);
        let bytes: Vec<u64> = lens.iter().map(checked).collect::<Result<_, _>>()?;
        self.0.preallocate(&bytes).map_err(Buffers::to_gpu_error)
    }

    /// Destroys the buffers that hold no tensor, and returns their bytes. Cached bind groups go too, and
    /// idle buffers for staging and for uniforms.
    pub fn trim(&self) -> u64 {
        let storage = self.0.storage();
        storage.bind_groups.clear();
        storage.trim_staging_to(0);
        self.0.trim()
    }

    /// Destroys empty buffers until at most `idle_bytes` are idle, or none is left, and returns their bytes. Idle
    /// buffers for staging and for uniforms count toward that, and go first.
    pub fn trim_to(&self, idle_bytes: u64) -> u64 {
        let pool_bytes = self.0.handle().idle_bytes();
        self.0.storage().trim_staging_to(idle_bytes.saturating_sub(pool_bytes));
        self.0.trim_to(idle_bytes)
    }

    /// The pool's counters. A tensor is live for as long as anything retains it.
    pub fn stats(&self) -> Stats {
        let mut stats = self.0.stats();
        stats.hidden_copies = self.1.hidden_copies();
        if self.1.is_root() {
            stats.staging_bytes = self.0.storage().staging_bytes();
        }
        stats
    }

    /// See [`Pool::reset_peaks`](crate::Pool::reset_peaks).
    pub fn reset_peaks(&self) {
        self.0.reset_peaks();
    }

    /// Where the pool's memory is; a segment is a wgpu buffer. This flushes the thread caches.
    pub fn snapshot(&self) -> Snapshot {
        self.0.snapshot()
    }

    /// What every tensor's offset is a multiple of: 32, or more if the device or the settings say so.
    pub fn alignment(&self) -> u64 {
        self.0.alignment()
    }

    /// How many wgpu buffers this pool and its siblings have created, staging buffers included.
    pub fn buffers_created(&self) -> u64 {
        self.context().buffers_created()
    }

    /// How many bind groups this pool has created, which it does on each cache miss.
    pub fn bind_groups_created(&self) -> u64 {
        self.0.storage().bind_groups.created()
    }

    /// Waits until the browser has answered every call of this pool and its siblings, and takes their
    /// errors. Natively each call returns its own error, so this always succeeds.
    ///
    /// A browser reports an invalid command, or a buffer that it had no memory for, after the call has
    /// returned. The error is logged, and fails every later submit and read-back until it is taken:
    /// here, or by the read-back that caused it.
    ///
    /// # Errors
    ///
    /// The first of those errors.
    pub fn check(&self) -> impl Future<Output = Result<(), GpuError>> + Send + use<> {
        self.context().take_late()
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.0.storage().context
    }
}

/// Sharing a budget, as with a [`Pool`](crate::Pool).
///
/// A wgpu buffer goes back only whole, so limits count whole buffers. Each tensor of a child or a quota under any
/// limit has a buffer of its own, except that those of up to 2 KiB share one page. The pool's own tensors share buffers, and a quota is
/// granted only from what those buffers leave. A tensor counts for as long as an encoder retains it.
impl GpuPool {
    /// See [`Pool::child`](crate::Pool::child).
    pub fn child(&self, name: impl Into<String>, max_bytes: u64) -> Result<Self, GpuError> {
        self.child_with_minimum(name, 0, max_bytes)
    }

    /// See [`Pool::child_with_minimum`](crate::Pool::child_with_minimum).
    pub fn child_with_minimum(
        &self,
        name: impl Into<String>,
        min_bytes: u64,
        max_bytes: u64,
    ) -> Result<Self, GpuError> {
        Ok(Self(self.0.child_with_minimum(name, min_bytes, max_bytes)?, self.1.child()))
    }

    /// See [`Pool::cost_of`](crate::Pool::cost_of).
    pub fn cost_of(&self, bytes: u64) -> u64 {
        self.0.cost_of(bytes)
    }

    /// See [`Pool::quota`](crate::Pool::quota).
    pub fn quota(
        &self,
        bytes: u64,
    ) -> impl Future<Output = Result<Quota<Self>, GpuError>> + Send + use<> {
        self.wait(Waiting::fixed(self.handle(), bytes))
    }

    /// See [`Pool::try_quota`](crate::Pool::try_quota).
    pub fn try_quota(&self, bytes: u64) -> Result<Quota<Self>, GpuError> {
        self.quota_blocking(bytes, Duration::ZERO)
    }

    /// See [`Pool::quota_blocking`](crate::Pool::quota_blocking).
    pub fn quota_blocking(&self, bytes: u64, timeout: Duration) -> Result<Quota<Self>, GpuError> {
        self.block(Waiting::fixed(self.handle(), bytes), timeout)
    }

    /// See [`Pool::growing_quota`](crate::Pool::growing_quota).
    pub fn growing_quota(
        &self,
        bytes: u64,
        max_bytes: u64,
    ) -> impl Future<Output = Result<Quota<Self>, GpuError>> + Send + use<> {
        self.wait(Waiting::growing(self.handle(), bytes, max_bytes))
    }

    /// See [`Pool::growing_quota_blocking`](crate::Pool::growing_quota_blocking).
    pub fn growing_quota_blocking(
        &self,
        bytes: u64,
        max_bytes: u64,
        timeout: Duration,
    ) -> Result<Quota<Self>, GpuError> {
        self.block(Waiting::growing(self.handle(), bytes, max_bytes), timeout)
    }

    fn wait(
        &self,
        waiting: Waiting<Buffers>,
    ) -> impl Future<Output = Result<Quota<Self>, GpuError>> + Send + use<> {
        let member = self.1.quota();
        async move { Ok(Quota(Self(OffsetPool(waiting.await?), member))) }
    }

    fn block(&self, waiting: Waiting<Buffers>, timeout: Duration) -> Result<Quota<Self>, GpuError> {
        let handle = block_and_flush(waiting, timeout, Self::FLUSH_PERIOD)?;
        Ok(Quota(Self(OffsetPool(handle), self.1.quota())))
    }
}

impl AnyPool for GpuPool {
    type Storage = Buffers;
    const FLUSH_PERIOD: Option<Duration> = Some(POLL_PERIOD);

    fn handle(&self) -> &Handle<Buffers> {
        self.0.handle()
    }
}

impl fmt::Debug for GpuPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GpuPool").field(&self.stats()).finish()
    }
}

/// Settings for a [`GpuPool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GpuPoolBuilder {
    settings: Settings,
    limits: PoolBuilder,
    max_bytes: Option<u64>,
}

impl GpuPoolBuilder {
    pub(super) fn new(settings: Settings) -> Self {
        Self { settings, limits: PoolBuilder::default(), max_bytes: None }
    }

    /// Sets the budget: the pool's buffers together never exceed it. By default there is none.
    pub fn max_bytes(self, bytes: u64) -> Self {
        Self { limits: self.limits.max_bytes(bytes), max_bytes: Some(bytes), ..self }
    }

    /// Destroys buffers as they become empty while more than `bytes` are idle. Dropping a tensor can
    /// then enter wgpu. The idle buffers for staging have such a cap too, and so have those for uniforms.
    pub fn max_idle_bytes(mut self, bytes: u64) -> Self {
        self.settings.max_idle_bytes = Some(bytes);
        Self { limits: self.limits.max_idle_bytes(bytes), ..self }
    }

    /// Destroys buffers that have been empty for `period`, from a thread of the pool's own: see
    /// [`PoolBuilder::release_after`].
    pub fn release_after(mut self, period: Duration) -> Self {
        self.settings.release_after = Some(period);
        Self { limits: self.limits.release_after(period), ..self }
    }

    /// Sets the buffers' usages, `STORAGE` by default. `COPY_SRC` and `COPY_DST` are always added.
    pub fn usages(mut self, usages: wgpu::BufferUsages) -> Self {
        self.settings.usages = usages;
        self
    }

    /// Names the buffers, bind groups and encoders in wgpu's messages and in debuggers.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.settings.label = label.into();
        self
    }

    /// Aligns offsets to a power of two, if that is coarser than what the device needs.
    pub fn alignment(mut self, bytes: u64) -> Self {
        self.settings.alignment = bytes;
        self
    }

    /// Sets how many bind groups the pool caches at most, 16,384 by default. A step needs one for each
    /// dispatch, on each thread. A cached group keeps its pipeline or layout alive, until a trim.
    pub fn max_bind_groups(mut self, groups: usize) -> Self {
        self.settings.max_bind_groups = groups;
        self
    }

    /// Builds the pool.
    ///
    /// # Errors
    ///
    /// [`AllocError::InvalidConfig`](crate::AllocError::InvalidConfig) if an alignment, the device's
    /// included, is no power of two, if a usage is for mapping, or if the budget holds no tensor. For a sibling of a
    /// child or a quota, also if it has no budget, and as [`GpuPool::try_quota`].
    pub fn build(self) -> Result<GpuPool, GpuError> {
        let mut storage = Buffers::new(self.settings)?;
        storage.prepay(self.max_bytes)?;
        Ok(GpuPool(self.limits.count_whole_segments().build_offsets(storage)?, Arc::default()))
    }
}
