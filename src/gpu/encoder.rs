//! Encoders and passes that retain the tensors they name.
//!
//! Once commands are submitted their memory can be reused at once: the queue runs whatever a new
//! owner uploads or submits after them. So tensors are held up to the submit, and need no callback.

use std::{
    fmt, iter,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use bytemuck::Pod;
use wgpu::BufferSlice;

use super::{
    AnyTensor, BindGroup, GpuError, GpuTensor, ReadBack, context::Context, error::check_lengths,
    region::Region, storage::Buffers, tensor::sealed::Sealed as _,
};

/// A `wgpu::CommandEncoder` that keeps each tensor it names from being reused until it is submitted
/// or dropped. It dereferences to wgpu's encoder, for any other command.
///
/// ```
/// # let (device, queue) = testkit::gpu::noop(32);
/// let pool = tensorpool::wgpu_31::GpuPool::new(&device, &queue)?;
/// let (from, to) = (pool.copied(&[1.0_f32, 2.0])?, pool.scratch(2)?);
/// let mut encoder = pool.encoder();
/// encoder.copy(&from, &to)?;
/// drop(from);
/// encoder.submit()?;
/// assert_eq!(to.read()?, [1.0, 2.0]);
/// # Ok::<(), tensorpool::wgpu_31::GpuError>(())
/// ```
#[must_use = "nothing runs until the encoder is submitted"]
pub struct Encoder {
    inner: wgpu::CommandEncoder,
    retained: Retained,
}

struct Retained {
    context: Arc<Context>,
    tensors: Vec<Region>,
    groups: Vec<BindGroup>,
}

impl Retained {
    fn tensor<'t>(
        &mut self,
        tensor: &'t dyn AnyTensor,
    ) -> Result<Option<BufferSlice<'t>>, GpuError> {
        let region = tensor.region();
        region.check_member(&self.context)?;
        let slice = region.copyable()?;
        self.tensors.push(region.clone());
        Ok(slice.map(|(slice, _)| slice))
    }

    fn group(
        &mut self,
        group: &BindGroup,
        dynamic: &[&dyn AnyTensor],
    ) -> Result<Vec<u32>, GpuError> {
        let offsets = group.offsets(&self.context, dynamic)?;
        self.tensors.extend(dynamic.iter().map(|tensor| tensor.region().clone()));
        self.groups.push(group.clone());
        Ok(offsets)
    }
}

impl Encoder {
    pub(super) fn new(Buffers { context, label, .. }: &Buffers) -> Self {
        let retained =
            Retained { context: Arc::clone(context), tensors: Vec::new(), groups: Vec::new() };
        Self { inner: context.encoder(label), retained }
    }

    /// Retains a tensor, and returns its range for any of wgpu's commands *on this encoder*, or `None`
    /// if it is empty.
    ///
    /// # Errors
    ///
    /// [`GpuError::ForeignHandle`] or [`GpuError::Misaligned`].
    pub fn retain<'t>(
        &mut self,
        tensor: &'t dyn AnyTensor,
    ) -> Result<Option<BufferSlice<'t>>, GpuError> {
        self.retained.tensor(tensor)
    }

    /// Records a copy between any two tensors of one size, even if they share a buffer or overlap.
    ///
    /// # Errors
    ///
    /// As [`retain`](Self::retain), or [`GpuError::LengthMismatch`]. A copy within one buffer goes
    /// through a small spare one, and fails if the device cannot provide that.
    pub fn copy(&mut self, from: &dyn AnyTensor, to: &dyn AnyTensor) -> Result<(), GpuError> {
        check_lengths(to.region().bytes, from.region().bytes)?;
        let (Some(from), Some(to)) = (self.retain(from)?, self.retain(to)?) else { return Ok(()) };
        let (buffer, bytes) = (from.buffer(), from.size());
        if buffer != to.buffer() {
            self.inner.copy_buffer_to_buffer(
                buffer,
                from.offset(),
                to.buffer(),
                to.offset(),
                bytes,
            );
            return Ok(());
        }
        let context = &*self.retained.context;
        let bounce = context.spares.bounce(context, bytes)?;
        let pieces = bytes.div_ceil(bounce.size());
        for step in 0..pieces {
            // As in `memmove`, no piece overwrites one that has yet to be read.
            let piece = if to.offset() < from.offset() { step } else { pieces - 1 - step };
            let skip = piece * bounce.size();
            let size = bounce.size().min(bytes - skip);
            self.inner.copy_buffer_to_buffer(buffer, from.offset() + skip, &bounce, 0, size);
            self.inner.copy_buffer_to_buffer(&bounce, 0, buffer, to.offset() + skip, size);
        }
        Ok(())
    }

    /// Records the clearing of a tensor, in order with this encoder's other commands.
    ///
    /// # Errors
    ///
    /// As [`retain`](Self::retain).
    pub fn zero(&mut self, tensor: &dyn AnyTensor) -> Result<(), GpuError> {
        if let Some(slice) = self.retain(tensor)? {
            self.inner.clear_buffer(slice.buffer(), slice.offset(), Some(slice.size()));
        }
        Ok(())
    }

    /// Begins a compute pass whose bind groups this encoder retains.
    pub fn begin_compute_pass(
        &mut self,
        descriptor: &wgpu::ComputePassDescriptor<'_>,
    ) -> Pass<'_, wgpu::ComputePass<'_>> {
        Pass { inner: self.inner.begin_compute_pass(descriptor), retained: &mut self.retained }
    }

    /// Begins a render pass whose bind groups this encoder retains.
    pub fn begin_render_pass(
        &mut self,
        descriptor: &wgpu::RenderPassDescriptor<'_>,
    ) -> Pass<'_, wgpu::RenderPass<'_>> {
        Pass { inner: self.inner.begin_render_pass(descriptor), retained: &mut self.retained }
    }

    /// Submits the commands to the pool's queue, and lets the tensors go. It does not wait for the device.
    ///
    /// # Errors
    ///
    /// [`GpuError::Rejected`] if a command is invalid, and then none runs; or [`GpuError::DeviceLost`].
    pub fn submit(self) -> Result<wgpu::SubmissionIndex, GpuError> {
        self.submit_with([])
    }

    /// Submits the commands with a read-back of `tensor` at their end, which saves a submit. The
    /// errors of both come with the result.
    pub fn submit_and_read<T: Pod>(mut self, tensor: &GpuTensor<T>) -> ReadBack<T> {
        match self.retain(tensor) {
            Ok(Some(_)) => ReadBack::start(tensor.region(), tensor.len(), Some(self.inner)),
            Ok(None) => ReadBack::ready(self.submit().map(drop), tensor.len()),
            Err(error) => ReadBack::ready(Err(error), 0),
        }
    }

    /// Submits these commands and then those of `later`, in one call to wgpu.
    ///
    /// # Errors
    ///
    /// As [`submit`](Self::submit), or [`GpuError::ForeignHandle`] for an encoder of another pool.
    pub fn submit_with(
        self,
        later: impl IntoIterator<Item = Self>,
    ) -> Result<wgpu::SubmissionIndex, GpuError> {
        let (encoders, retained): (Vec<_>, Vec<_>) =
            iter::once(self).chain(later).map(|Self { inner, retained }| (inner, retained)).unzip();
        let context = &retained[0].context;
        if retained.iter().any(|other| !Arc::ptr_eq(&other.context, context)) {
            return Err(GpuError::ForeignHandle);
        }
        context.submit(encoders)
    }
}

impl Deref for Encoder {
    type Target = wgpu::CommandEncoder;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl DerefMut for Encoder {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.inner
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Encoder").field(&self.inner).finish()
    }
}

/// A compute or render pass of an [`Encoder`]. It dereferences to wgpu's pass, for pipelines,
/// dispatches and all else, and ends when it is dropped.
pub struct Pass<'a, P> {
    inner: P,
    retained: &'a mut Retained,
}

impl<P> Pass<'_, P> {
    /// As [`Encoder::retain`], for indirect arguments, vertices or indices.
    ///
    /// # Errors
    ///
    /// As [`Encoder::retain`].
    pub fn retain<'t>(
        &mut self,
        tensor: &'t dyn AnyTensor,
    ) -> Result<Option<BufferSlice<'t>>, GpuError> {
        self.retained.tensor(tensor)
    }
}

impl Pass<'_, wgpu::ComputePass<'_>> {
    /// Sets a bind group, with a tensor for each of its dynamic entries in the order of their binding
    /// numbers, and retains them all. For a plain `wgpu::BindGroup`, call `(*pass).set_bind_group`.
    ///
    /// # Errors
    ///
    /// [`GpuError::ForeignHandle`], [`GpuError::DynamicMismatch`] or [`GpuError::Misaligned`].
    pub fn set_bind_group(
        &mut self,
        index: u32,
        group: &BindGroup,
        dynamic: &[&dyn AnyTensor],
    ) -> Result<(), GpuError> {
        self.inner.set_bind_group(index, &group.0.group, &self.retained.group(group, dynamic)?);
        Ok(())
    }
}

impl Pass<'_, wgpu::RenderPass<'_>> {
    /// As for a compute pass.
    ///
    /// # Errors
    ///
    /// As for a compute pass.
    pub fn set_bind_group(
        &mut self,
        index: u32,
        group: &BindGroup,
        dynamic: &[&dyn AnyTensor],
    ) -> Result<(), GpuError> {
        self.inner.set_bind_group(index, &group.0.group, &self.retained.group(group, dynamic)?);
        Ok(())
    }
}

impl<P> Deref for Pass<'_, P> {
    type Target = P;

    fn deref(&self) -> &P {
        &self.inner
    }
}

impl<P> DerefMut for Pass<'_, P> {
    fn deref_mut(&mut self) -> &mut P {
        &mut self.inner
    }
}

impl<P: fmt::Debug> fmt::Debug for Pass<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pass").field(&self.inner).finish()
    }
}
