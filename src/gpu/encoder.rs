//! An encoder that retains the tensors it names.

use std::{
    borrow::Cow,
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use bytemuck::Pod;

use super::{
    AnyTensor, Bind, GpuError, GpuTensor, Pass, Placed, ReadBack, Temp, TensorOf,
    cache::Layout,
    error::check_lengths,
    memory::Owner,
    order::Access,
    pass::PassRecording,
    placed::Rule,
    recording::{NO_POOL, Recording, Source},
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
    /// wgpu cannot read and write one buffer in a dispatch. So an output that shares a buffer with an input is
    /// copied to an intermediate, and back afterwards. [`Stats::hidden_copies`](crate::Stats::hidden_copies) counts
    /// those. A new [`Temp`] or a [dedicated](super::GpuPool::dedicated) tensor never needs one.
    ///
    /// # Errors
    ///
    /// [`GpuError::Alloc`] if an intermediate cannot be allocated or a tensor is larger than a binding;
    /// [`GpuError::Rejected`] if the bindings do not match the pipeline; [`GpuError::ForeignHandle`],
    /// [`GpuError::Unsubmitted`], [`GpuError::Unwritten`], [`GpuError::EmptyBinding`] or
    /// [`GpuError::Misaligned`] for a tensor that cannot be used. Nothing is dispatched, and the encoder can go on. A browser notices mismatched
    /// bindings only at the submit.
    pub fn dispatch(
        &mut self,
        pipeline: &wgpu::ComputePipeline,
        bindings: &[Bind<'_>],
        workgroups: [u32; 3],
    ) -> Result<(), GpuError> {
        let group = match self.recording.bind(&Layout::Of(Cow::Borrowed(pipeline)), bindings) {
            Err(error @ GpuError::SharedBuffer { written, .. }) => {
                return self.dispatch_on_a_copy(
                    pipeline,
                    bindings,
                    workgroups,
                    written as usize,
                    error,
                );
            }
            Err(GpuError::EmptyBinding { .. }) if workgroups.contains(&0) => return Ok(()),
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

    /// Dispatches with a copy of the output at `index`, which shares a buffer with an input, or else returns `error`.
    ///
    /// Copying the input would be cheaper. But the shader may declare that `read_write`, and its writes would be lost.
    #[cold]
    fn dispatch_on_a_copy(
        &mut self,
        pipeline: &wgpu::ComputePipeline,
        bindings: &[Bind<'_>],
        workgroups: [u32; 3],
        index: usize,
        error: GpuError,
    ) -> Result<(), GpuError> {
        let (output, _) = bindings[index].tensor().expect("it is written");
        let tensors = || bindings.iter().filter_map(Bind::tensor);
        // A block pool's whole buffer is too large to copy for each dispatch.
        let is_all_blocks = matches!(output.share.owner(), Some(Owner::AllBlocks { .. }));
        let writers =
            tensors().filter(|&(region, is_written)| is_written && region.overlaps(output));
        if is_all_blocks || writers.count() > 1 || self.recording.source.recycler().is_none() {
            return Err(error);
        }
        let copy = self.temp_of::<u8>(output.bytes as usize);
        self.end_pass();
        let others = tensors().filter_map(|(region, _)| region.memory().map(Arc::as_ref));
        self.recording.write(copy.region(), &others.collect::<Vec<_>>())?;
        self.copy_region(output, copy.region())?;
        let mut bindings = bindings.to_vec();
        bindings[index] = Bind::Write(&copy);
        self.dispatch(pipeline, &bindings, workgroups)?;
        self.recording.member.count_hidden_copy();
        self.copy_region(copy.region(), output)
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

    /// Ends the compute pass that is open, so that the next gets a descriptor of its own, as for timestamps.
    pub fn end_pass(&mut self) {
        self.pass = None;
        self.recording.bound.clear();
    }

    /// Retains a tensor up to the submit, and returns its range for any of wgpu's commands *on this
    /// encoder*, or `None` if it is empty. A new [`Temp`] gets its memory. For program order, the tensor counts as written.
    ///
    /// # Errors
    ///
    /// [`GpuError::ForeignHandle`], [`GpuError::Unsubmitted`] or [`GpuError::Misaligned`]; or
    /// [`GpuError::Alloc`] for a new [`Temp`].
    pub fn retain<'t>(
        &mut self,
        tensor: &'t dyn AnyTensor,
    ) -> Result<Option<BufferSlice<'t>>, GpuError> {
        self.recording.retain(tensor, Access::Write)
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
        let storage = recording.source.storage();
        let bounce = storage.spares.bounce(&*storage.context, bytes)?;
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

    /// Records an upload of `values` to a tensor or an intermediate, in order with this encoder's other commands.
    /// They wait in the pool's memory until the submit.
    ///
    /// ```
    /// # let (device, queue) = testkit::gpu::noop(32);
    /// let pool = tensorpool::wgpu_31::GpuPool::new(&device, &queue)?;
    /// let (x, before, mut encoder) = (pool.copied(&[1_u32])?, pool.zeroed_of::<u32>(1)?, pool.encoder());
    /// encoder.copy(&x, &before)?;
    /// assert!(x.write(&[2]).is_err()); // It would run before the copy.
    /// encoder.write(&x, &[2])?;
    /// encoder.commit()?;
    /// assert_eq!((before.read()?, x.read()?), (vec![1], vec![2]));
    /// # Ok::<(), tensorpool::wgpu_31::GpuError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`copy`](Self::copy), or [`GpuError::Alloc`] if the pool has no room for the values.
    pub fn write<T: Pod>(
        &mut self,
        tensor: &impl TensorOf<T>,
        values: &[T],
    ) -> Result<(), GpuError> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        check_lengths(tensor.region().bytes, bytes.len() as u64)?;
        let pool = match &self.recording.source {
            Source::Pool(recycler) => &recycler.stream.pool,
            Source::Blocks(store) => store.storage.uniform_pool()?,
        };
        // No command names new memory, so this upload can run before them all.
        let staged = Placed::new(pool, Rule::ForCopies).copied(bytes)?;
        self.copy_region(staged.region(), tensor.region())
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
    /// One that is too short moves to a [dedicated](super::GpuPool::dedicated) buffer of this encoder's pool, of twice its
    /// length if the limits allow. So its length seldom changes, and its bind groups stay cached. The
    /// move is a recorded copy, so until the submit change the old elements with [`write`](Self::write).
    /// Other handles keep the old memory. If the encoder is dropped, the elements are as before it.
    ///
    /// ```
    /// # let (device, queue) = testkit::gpu::noop(32);
    /// let pool = tensorpool::wgpu_31::GpuPool::new(&device, &queue)?;
    /// let (mut cache, mut encoder) = (pool.copied(&[1_u32, 2])?, pool.encoder());
    /// encoder.grow(&mut cache, 3)?;
    /// assert_eq!(encoder.commit_and_read(&cache).wait()?, [1, 2, 0, 0]);
    /// # Ok::<(), tensorpool::wgpu_31::GpuError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`GpuError::Alloc`]; [`GpuError::Misaligned`] unless the tensor has a multiple of four bytes;
    /// [`GpuError::OutOfOrder`] if another encoder is to write to it; or as [`copy`](Self::copy). The tensor is then unchanged.
    pub fn grow<T: Pod>(&mut self, tensor: &mut GpuTensor<T>, len: usize) -> Result<(), GpuError> {
        if len <= tensor.len() {
            return Ok(());
        }
        self.recording.check_movable(tensor.region())?;
        let member = Arc::clone(&self.recording.member);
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
            let mut immediate = Self::new(Recording::of_pool(pool, &member));
            immediate.copy(tensor, &prefix)?;
            immediate.commit_out_of_order()?;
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
    /// [`GpuError::OutOfOrder`] if this thread has recorded conflicting commands on one of the tensors earlier, in
    /// another encoder that is not yet submitted; [`GpuError::Rejected`] if a command is invalid; or
    /// [`GpuError::DeviceLost`]. No command runs then. A browser reports the last two [later](super::GpuPool::check).
    pub fn commit(self) -> Result<(), GpuError> {
        let (commands, mut recording) = self.into_parts();
        submit(commands, &recording)?;
        recording.mark_submitted();
        Ok(())
    }

    /// Submits the commands with a read-back of `tensor` at their end, which saves a submit. The
    /// errors of both come with the result, in a browser too.
    pub fn commit_and_read<T: Pod>(self, tensor: &impl TensorOf<T>) -> ReadBack<T> {
        let ((mut commands, mut recording), region) = (self.into_parts(), tensor.region());
        let source = recording.read(region).and_then(|_| recording.copyable(region));
        let mut is_submitted = false;
        let read_back = ReadBack::after(
            recording.source.storage(),
            source,
            tensor.element_count(),
            |record_copy| {
                record_copy(&mut commands);
                let index = submit(commands, &recording)?;
                is_submitted = true;
                Ok(index)
            },
        );
        if is_submitted {
            recording.mark_submitted();
        }
        read_back
    }

    /// Like [`commit`](Self::commit), for commands that may run before those which other encoders have recorded.
    pub(super) fn commit_out_of_order(mut self) -> Result<(), GpuError> {
        self.recording.ignore_order();
        self.commit()
    }

    pub(super) fn into_parts(mut self) -> (CommandEncoder, Recording) {
        self.end_pass();
        (self.inner, self.recording)
    }
}

/// The index is `None` only on WebGPU.
fn submit(
    commands: CommandEncoder,
    recording: &Recording,
) -> Result<Option<SubmissionIndex>, GpuError> {
    recording.context().check_late()?;
    recording.check_order()?;
    recording.upload_uniforms()?;
    recording.context().submit([commands])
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
