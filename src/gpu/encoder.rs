//! An encoder that retains the tensors it names.

use std::{
    borrow::Cow,
    fmt, iter,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use bytemuck::Pod;

use super::{
    AnyTensor, Bind, GpuError, GpuTensor, Pass, Placed, ReadBack, Temp,
    cache::Layout,
    error::check_lengths,
    memory::Owner,
    pass::PassRecording,
    placed::Rule,
    recording::{NO_POOL, Recording},
    region::Region,
    tensor::sealed::Sealed as _,
    wgpu::{self, BufferSlice, CommandEncoder, ComputePass, SubmissionIndex},
};

/// A `wgpu::CommandEncoder` that keeps the tensors of its commands allocated until it is submitted or
/// dropped. It dereferences to wgpu's encoder, for any other command. The [module](super::super) has
/// an example.
///
/// It keeps one compute pass open from each [`dispatch`](Self::dispatch) to the next, and ends it for
/// any command that needs that. So a runtime stores the encoder, and no pass.
#[must_use = "nothing runs until the encoder is submitted"]
pub struct Encoder {
    pass: Option<ComputePass<'static>>,
    inner: CommandEncoder,
    recording: Recording,
}

/// Recording.
impl Encoder {
    pub(super) fn new(recording: Recording) -> Self {
        let inner = recording.context().encoder(&recording.source.storage().label);
        Self { pass: None, inner, recording }
    }

    /// An intermediate of `len` floats. Its memory is allocated by the first command that writes to
    /// it, so that command reports any failure.
    #[inline]
    pub fn temp(&mut self, len: usize) -> Temp {
        self.temp_of(len)
    }

    /// Like [`temp`](Self::temp), for any plain element type.
    #[inline]
    pub fn temp_of<T: Pod>(&mut self, len: usize) -> Temp<T> {
        self.recording.temp(len)
    }

    /// Records a dispatch of `pipeline`, with `bindings` as its group 0. For more groups or indirect
    /// arguments, use [`compute_pass`](Self::compute_pass).
    ///
    /// An input that shares a buffer with a tensor that is written is first copied to an intermediate.
    /// A new [`Temp`] or a [dedicated](super::GpuPool::dedicated) tensor never needs that.
    ///
    /// # Errors
    ///
    /// [`GpuError::Alloc`] if an intermediate cannot be allocated or a tensor is larger than a binding;
    /// [`GpuError::Rejected`] if the bindings do not match the pipeline; [`GpuError::ForeignHandle`],
    /// [`GpuError::Unsubmitted`], [`GpuError::Unwritten`] or [`GpuError::Misaligned`] for a tensor that
    /// cannot be used. Nothing is dispatched, and the encoder can go on. A browser notices mismatched
    /// bindings only at the submit.
    pub fn dispatch(
        &mut self,
        pipeline: &wgpu::ComputePipeline,
        bindings: &[Bind<'_>],
        workgroups: [u32; 3],
    ) -> Result<(), GpuError> {
        let group = match self.recording.bind(&Layout::Of(Cow::Borrowed(pipeline)), bindings) {
            Err(error @ GpuError::SharedBuffer { read, .. }) => {
                let Bind::Read(input) = bindings[read as usize] else { return Err(error) };
                // A block pool's whole buffer is too large to copy for each dispatch.
                let is_all_blocks =
                    matches!(input.region().share.owner(), Some(Owner::AllBlocks { .. }));
                let can_allocate = self.recording.source.recycler().is_some();
                if is_all_blocks || !can_allocate {
                    return Err(error);
                }
                let copy = self.copy_apart(input.region(), bindings)?;
                let mut bindings = bindings.to_vec();
                bindings[read as usize] = Bind::Read(&copy);
                return self.dispatch(pipeline, &bindings, workgroups);
            }
            group => group?,
        };
        let mut pass = self.compute_pass(&Default::default());
        // wgpu's own pass, since `Pass::set_bind_group` takes another type of group.
        let pass = &mut **pass;
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &group, &[]);
        let [x, y, z] = workgroups;
        pass.dispatch_workgroups(x, y, z);
        Ok(())
    }

    /// Copies `input` to an intermediate outside the buffers that `bindings` write to.
    fn copy_apart(&mut self, input: &Region, bindings: &[Bind<'_>]) -> Result<Temp<u8>, GpuError> {
        let copy = self.temp_of::<u8>(input.bytes as usize);
        self.end_pass();
        let mut outputs = Vec::new();
        for (region, is_written) in bindings.iter().filter_map(Bind::tensor) {
            if is_written && let Some(memory) = region.memory() {
                outputs.push(memory.as_ref());
            }
        }
        self.recording.write(copy.region(), &outputs)?;
        self.copy_region(input, copy.region())?;
        Ok(copy)
    }

    /// The compute pass that is open, or a new one made with `descriptor`. It stays open when the
    /// result is dropped, with its pipeline and groups, up to the next command outside a pass.
    /// [`dispatch`](Self::dispatch) uses it too, and may end it: set everything again after that.
    #[inline]
    pub fn compute_pass(
        &mut self,
        descriptor: &wgpu::ComputePassDescriptor<'_>,
    ) -> Pass<'_, &mut ComputePass<'static>> {
        let pass = self.pass.get_or_insert_with(|| {
            self.recording.bound.clear();
            self.inner.begin_compute_pass(descriptor).forget_lifetime()
        });
        Pass::new(pass, PassRecording::OfEncoder(&mut self.recording))
    }

    /// Begins a compute pass whose bind groups this encoder retains.
    pub fn begin_compute_pass(
        &mut self,
        descriptor: &wgpu::ComputePassDescriptor<'_>,
    ) -> Pass<'_, ComputePass<'_>> {
        self.end_pass();
        Pass::new(
            self.inner.begin_compute_pass(descriptor),
            PassRecording::OfEncoder(&mut self.recording),
        )
    }

    /// Begins a render pass whose bind groups this encoder retains.
    pub fn begin_render_pass(
        &mut self,
        descriptor: &wgpu::RenderPassDescriptor<'_>,
    ) -> Pass<'_, wgpu::RenderPass<'_>> {
        self.end_pass();
        Pass::new(
            self.inner.begin_render_pass(descriptor),
            PassRecording::OfEncoder(&mut self.recording),
        )
    }

    fn end_pass(&mut self) {
        self.pass = None;
        self.recording.bound.clear();
    }

    /// Retains a tensor up to the submit, and returns its range for any of wgpu's commands *on this
    /// encoder*, or `None` if it is empty. A new [`Temp`] gets its memory.
    ///
    /// # Errors
    ///
    /// [`GpuError::ForeignHandle`], [`GpuError::Unsubmitted`] or [`GpuError::Misaligned`]; or
    /// [`GpuError::Alloc`] for a new [`Temp`].
    pub fn retain<'t>(
        &mut self,
        tensor: &'t dyn AnyTensor,
    ) -> Result<Option<BufferSlice<'t>>, GpuError> {
        self.recording.retain(tensor)
    }

    /// Records a copy between any two tensors of one size, even if they share a buffer or overlap.
    ///
    /// # Errors
    ///
    /// As [`retain`](Self::retain), [`GpuError::Unwritten`] or [`GpuError::LengthMismatch`]. A copy
    /// within one buffer goes through a small spare one, and fails if the device cannot provide that.
    pub fn copy(&mut self, from: &dyn AnyTensor, to: &dyn AnyTensor) -> Result<(), GpuError> {
        self.copy_region(from.region(), to.region())
    }

    fn copy_region(&mut self, from: &Region, to: &Region) -> Result<(), GpuError> {
        check_lengths(to.bytes, from.bytes)?;
        self.end_pass();
        let recording = &mut self.recording;
        let input = recording.read(from)?;
        recording.write(to, input.as_slice())?;
        let (Some(from), Some(to)) = (recording.copyable(from)?, recording.copyable(to)?) else {
            return Ok(());
        };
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
        // wgpu cannot copy within one buffer, so the data goes through a bounce buffer, piece by piece.
        let context = &**recording.context();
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
        self.end_pass();
        self.recording.write(tensor.region(), &[])?;
        if let Some(slice) = self.recording.copyable(tensor.region())? {
            self.inner.clear_buffer(slice.buffer(), slice.offset(), Some(slice.size()));
        }
        Ok(())
    }

    /// Makes `tensor` *at least* `len` long, as for a KV cache. New elements are zero.
    ///
    /// One that is too short moves to a [dedicated](super::GpuPool::dedicated) buffer, of twice its
    /// length if the limits allow. So its length seldom changes, and its bind groups stay cached. The
    /// move is a recorded copy, so it overwrites an upload to the old elements that is made before the
    /// submit. Other handles keep the old memory. If the encoder is dropped, the elements are as before it.
    ///
    /// ```
    /// # let (device, queue) = testkit::gpu::noop(32);
    /// let pool = tensorpool::wgpu_31::GpuPool::new(&device, &queue)?;
    /// let (mut cache, mut encoder) = (pool.copied(&[1_u32, 2])?, pool.encoder());
    /// encoder.grow(&mut cache, 3)?;
    /// assert_eq!(encoder.submit_and_read(&cache).wait()?, [1, 2, 0, 0]);
    /// # Ok::<(), tensorpool::wgpu_31::GpuError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`GpuError::Alloc`]; [`GpuError::Misaligned`] unless the tensor has a multiple of four bytes; or
    /// as [`copy`](Self::copy). The tensor is then unchanged.
    pub fn grow<T: Pod>(&mut self, tensor: &mut GpuTensor<T>, len: usize) -> Result<(), GpuError> {
        if len <= tensor.len() {
            return Ok(());
        }
        let pool = &self.recording.source.recycler().ok_or(NO_POOL)?.stream.pool;
        // The length is a multiple of `unit`, so that the next move can copy whole 4-byte words.
        let unit = if size_of::<T>().is_multiple_of(4) { 1 } else { 4 };
        let binding_bytes = pool.storage().max_binding_bytes();
        let binding_len = binding_bytes.checked_div(size_of::<T>() as u64).unwrap_or(0);
        let max_len = usize::try_from(binding_len).unwrap_or(usize::MAX) / unit * unit;
        let doubled_len = tensor.len().saturating_mul(2).min(max_len);

        let dedicated = Placed::new(pool, Rule::Dedicated);
        let allocate =
            |len: usize| dedicated.zeroed_of(len.checked_next_multiple_of(unit).unwrap_or(len));
        let grown = allocate(doubled_len.max(len)).or_else(|_| allocate(len))?;
        if !tensor.is_empty() {
            let prefix = grown.slice(..tensor.len())?;
            // Copy at once, in case this encoder is never submitted.
            let mut immediate = Self::new(Recording::of_pool(pool));
            immediate.copy(tensor, &prefix)?;
            immediate.commit()?;
            // Copy again in order, to pick up what this encoder's earlier commands write.
            self.copy(tensor, &prefix)?;
        }
        *tensor = grown;
        Ok(())
    }
}

/// Submitting. None of these waits for the device.
impl Encoder {
    /// Submits the commands to the pool's queue, and lets the tensors go.
    ///
    /// # Errors
    ///
    /// [`GpuError::Rejected`] if a command is invalid, and then none runs; or [`GpuError::DeviceLost`].
    /// A browser says so [later](super::GpuPool::check).
    pub fn commit(self) -> Result<(), GpuError> {
        Self::submit_all([self])?;
        Ok(())
    }

    /// Like [`submit_and_read`](Self::submit_and_read), for an intermediate.
    pub fn commit_and_read<T: Pod>(self, temp: &Temp<T>) -> ReadBack<T> {
        self.submit_and_read(&temp.0)
    }

    /// Submits the commands with a read-back of `tensor` at their end, which saves a submit. The
    /// errors of both come with the result, in a browser too.
    pub fn submit_and_read<T: Pod>(mut self, tensor: &GpuTensor<T>) -> ReadBack<T> {
        let region = tensor.region();
        let context = Arc::clone(self.recording.context());
        let source = self.recording.read(region).and_then(|_| self.recording.copyable(region));
        ReadBack::after(&context, source, tensor.len(), |record_copy| {
            record_copy(&mut self);
            Self::submit_all([self])
        })
    }

    /// Like [`commit`](Self::commit), with wgpu's index of the submission.
    ///
    /// # Errors
    ///
    /// As [`commit`](Self::commit). On WebGPU, [`GpuError::NoSubmissionIndex`] with wgpu 31.
    pub fn submit(self) -> Result<SubmissionIndex, GpuError> {
        self.submit_with([])
    }

    /// Submits these commands and then those of `later`, in one call to wgpu.
    ///
    /// # Errors
    ///
    /// As [`submit`](Self::submit), or [`GpuError::ForeignHandle`] for an encoder of another pool.
    pub fn submit_with(
        self,
        later: impl IntoIterator<Item = Self>,
    ) -> Result<SubmissionIndex, GpuError> {
        Self::submit_all(iter::once(self).chain(later))?.ok_or(GpuError::NoSubmissionIndex)
    }

    fn submit_all(
        encoders: impl IntoIterator<Item = Self>,
    ) -> Result<Option<SubmissionIndex>, GpuError> {
        let (commands, mut recordings): (Vec<_>, Vec<_>) =
            encoders.into_iter().map(Self::into_parts).unzip();
        let context = recordings[0].context();
        context.check_late()?;
        for recording in &recordings {
            recording.source.storage().check_member(context)?;
            recording.upload_uniforms()?;
        }
        let index = context.submit(commands)?;
        for recording in &mut recordings {
            recording.mark_submitted();
        }
        Ok(index)
    }

    pub(super) fn into_parts(mut self) -> (CommandEncoder, Recording) {
        self.end_pass();
        (self.inner, self.recording)
    }
}

impl Deref for Encoder {
    type Target = CommandEncoder;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl DerefMut for Encoder {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.end_pass();
        &mut self.inner
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Encoder").field(&self.inner).finish()
    }
}
