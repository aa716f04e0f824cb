//! The device and queue that sibling pools share, with wgpu's failures turned into errors.

use std::{
    fmt, future,
    panic::resume_unwind,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    task::Poll,
    time::Duration,
};

use super::{
    GpuError, has_failed,
    late::LateErrors,
    scope::{self, Scopes},
    spares::Create,
    submit,
    turns::Turns,
    wgpu::{self, BufferSlice, BufferUsages, SubmissionIndex},
};
use crate::base::sync::{AtomicBool, AtomicU64, catch_panic};

/// Up to this size, writing zeros is cheaper than submitting a clear.
const MAX_WRITTEN_ZEROS: u64 = 64 << 10;
/// Pending uploads are submitted once they reach this size. wgpu holds a copy of each upload until its
/// submit is done, and loses the device if those copies exhaust memory.
const MAX_PENDING_BYTES: u64 = 32 << 20;
/// A longer upload is split into pieces of this size.
const PIECE_BYTES: usize = 16 << 20;
/// The staging memory that an upload is assumed to hold, however small it is.
const MIN_UPLOAD_BYTES: u64 = 4 << 10;
/// The timeout of one poll. GL cannot wait for longer than two seconds, and it blocks other threads
/// while it waits.
const LONGEST_POLL: Duration = Duration::from_millis(100);

/// What sibling pools share. The atomics publish no other data, so `Relaxed` is enough for them.
pub(super) struct Context {
    pub(super) device: wgpu::Device,
    queue: wgpu::Queue,
    /// A buffer that stays mapped, once any encoder has been borrowed: see `borrowed`.
    submit_signal: OnceLock<wgpu::Buffer>,
    /// `Some` only on WebGPU, which reports errors asynchronously.
    pub(super) late: Option<Arc<LateErrors>>,
    turns: Turns,
    lost: AtomicBool,
    /// The bytes uploaded since the last submit.
    pending_bytes: AtomicU64,
    buffers_created: AtomicU64,
}

impl Context {
    pub(super) fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Arc<Self> {
        let backend = device.adapter_info().backend;
        Arc::new(Self {
            device: device.clone(),
            queue: queue.clone(),
            submit_signal: OnceLock::new(),
            late: (backend == wgpu::Backend::BrowserWebGpu).then(Arc::default),
            turns: Turns::new(backend),
            lost: AtomicBool::new(false),
            pending_bytes: AtomicU64::new(0),
            buffers_created: AtomicU64::new(0),
        })
    }

    /// Fails once any call has found the device lost. It does not enter wgpu.
    #[inline]
    pub(super) fn check_alive(&self) -> Result<(), GpuError> {
        if self.lost.load(Relaxed) { Err(GpuError::DeviceLost) } else { Ok(()) }
    }

    /// Records that the device is lost, and returns the error for that.
    pub(super) fn mark_lost(&self) -> GpuError {
        self.lost.store(true, Relaxed);
        GpuError::DeviceLost
    }

    /// Fails if the browser has reported an error that nobody has taken yet.
    pub(super) fn check_late(&self) -> Result<(), GpuError> {
        self.late.as_deref().map_or(Ok(()), LateErrors::check)
    }

    /// The sequence number that `LateErrors` will give the next guarded call. It is 0 natively.
    pub(super) fn next_call(&self) -> u64 {
        self.late.as_deref().map_or(0, LateErrors::next_call)
    }

    /// Waits for the errors of all calls so far, and takes them.
    pub(super) fn take_late(&self) -> impl Future<Output = Result<(), GpuError>> + Send + use<> {
        let watch = self.late.as_ref().map(|late| late.watch(0));
        future::poll_fn(move |task| match &watch {
            Some(watch) => watch.poll(task.waker()),
            None => Poll::Ready(Ok(())),
        })
    }

    pub(super) fn buffers_created(&self) -> u64 {
        self.buffers_created.load(Relaxed)
    }

    /// Runs `work` inside error scopes. Natively, an error that wgpu reports is returned. In a browser it
    /// arrives later, in `self.late`.
    pub(super) fn guard<R>(&self, work: impl FnOnce() -> R) -> Result<R, GpuError> {
        let scopes = Scopes::push(&self.device);
        let result = work();
        match &self.late {
            Some(late) => late.expect(Box::pin(scopes.pop())),
            None => {
                if let Some(error) = scope::now(scopes.pop()) {
                    return Err(error);
                }
            }
        }
        Ok(result)
    }

    /// Like `guard`, but without scopes in a browser, where they make a call several times slower.
    ///
    /// Use it for a call whose failure also shows in a later submit or as a lost device. The browser's
    /// console still has the message.
    pub(super) fn guard_natively<R>(&self, work: impl FnOnce() -> R) -> Result<R, GpuError> {
        if self.late.is_some() { Ok(work()) } else { self.guard(work) }
    }

    pub(super) fn create_buffer(
        &self,
        label: &str,
        size: u64,
        usage: BufferUsages,
    ) -> Result<wgpu::Buffer, GpuError> {
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        let buffer = self.guard(|| self.device.create_buffer(&descriptor))?;
        // A lost device returns an invalid buffer and reports no error. An empty submit detects the loss.
        self.submit([])?;
        self.buffers_created.fetch_add(1, Relaxed);
        Ok(buffer)
    }

    /// A buffer that is mapped from the start. A lost device makes an invalid one, which wgpu treats as mapped too.
    fn create_mapped(&self, label: &str, size: u64) -> wgpu::Buffer {
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: true };
        self.device.create_buffer(&descriptor)
    }

    pub(super) fn submit_signal(&self) -> &wgpu::Buffer {
        let create = || self.create_mapped("tensorpool submit signal", wgpu::MAP_ALIGNMENT);
        // No upload that started before the first borrow may still be under way.
        self.submit_signal.get().unwrap_or_else(|| {
            self.turns.between_uploads(|| self.submit_signal.get_or_init(create))
        })
    }

    /// Raises an error again that the pool's scopes have caught but that is the user's, so that it reaches their
    /// own scope or handler. wgpu has no call for that, so this makes an invalid buffer with the error as its name.
    pub(super) fn pass_on(&self, origin: &str, error: &GpuError) {
        let label = format!("raised by {origin}: {error}");
        let usage = BufferUsages::empty();
        let invalid = wgpu::BufferDescriptor {
            label: Some(&label),
            size: 0,
            usage,
            mapped_at_creation: false,
        };
        drop(self.device.create_buffer(&invalid));
    }

    pub(super) fn encoder(&self, label: &str) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some(label) })
    }

    /// Submits all of `encoders` or, if one is invalid, none. The index is `None` only on WebGPU.
    pub(super) fn submit(
        &self,
        encoders: impl IntoIterator<Item = wgpu::CommandEncoder>,
    ) -> Result<Option<SubmissionIndex>, GpuError> {
        let finish = || encoders.into_iter().map(wgpu::CommandEncoder::finish).collect::<Vec<_>>();
        self.pending_bytes.store(0, Relaxed);
        if self.late.is_some() {
            self.check_alive()?;
            return self.guard(|| submit(&self.queue, finish()));
        }
        let commands = self.guard(finish)?;
        let mut index = None;
        // A submit runs the user's callbacks, so a reported error need not mean that the submit failed.
        let reported = self
            .guard(|| index = self.turns.between_uploads(|| submit(&self.queue, commands)))
            .err();
        if index.is_none() || has_failed(&self.device, reported.as_ref()) {
            return Err(reported.unwrap_or_else(|| self.mark_lost()));
        }
        if let Some(error) = reported {
            self.pass_on("a callback that ran in a submit of tensorpool", &error);
        }
        Ok(index)
    }

    /// Queues an upload of `bytes` to the start of `target`, and fills the rest with zeros. That rest
    /// must be shorter than `PIECE_BYTES`.
    pub(super) fn write(
        &self,
        mut target: BufferSlice<'_>,
        mut bytes: &[u8],
    ) -> Result<(), GpuError> {
        while bytes.len() > PIECE_BYTES {
            let (piece, rest) = bytes.split_at(PIECE_BYTES);
            let flushed = self.write_piece(target.slice(..PIECE_BYTES as u64), piece)?;
            // The staging memory comes back only when the device is done with it.
            if let Some(submission) = flushed
                && !cfg!(target_family = "wasm")
            {
                self.wait(&submission)?;
            }
            target = target.slice(PIECE_BYTES as u64..);
            bytes = rest;
        }
        self.write_piece(target, bytes)?;
        Ok(())
    }

    /// Queues one upload. If that brings the pending uploads to `MAX_PENDING_BYTES`, it submits them and
    /// returns the submission.
    fn write_piece(
        &self,
        target: BufferSlice<'_>,
        bytes: &[u8],
    ) -> Result<Option<SubmissionIndex>, GpuError> {
        let Some(size) = wgpu::BufferSize::new(target.size()) else { return Ok(None) };
        let upload = || {
            let mut view = self.queue.write_buffer_with(target.buffer(), target.offset(), size)?;
            view.slice(..bytes.len()).copy_from_slice(bytes);
            view.slice(bytes.len()..).fill(0);
            Some(())
        };
        // The submit of a borrowed encoder takes no turn.
        let has_borrowed = || self.submit_signal.get().is_some();
        match self.turns.try_upload(has_borrowed, || self.guard_natively(upload)) {
            Some(written) => written?.ok_or_else(|| self.mark_lost())?,
            None => self.write_by_copy(target, bytes)?,
        }
        let staged_bytes = size.get().max(MIN_UPLOAD_BYTES);
        let pending_bytes = self.pending_bytes.fetch_add(staged_bytes, Relaxed) + staged_bytes;
        if pending_bytes >= MAX_PENDING_BYTES { self.submit([]) } else { Ok(None) }
    }

    /// Uploads with a command of its own, which is ordered as any submit is.
    fn write_by_copy(&self, target: BufferSlice<'_>, bytes: &[u8]) -> Result<(), GpuError> {
        let staging = self.guard(|| self.create_mapped("tensorpool upload", target.size()))?;
        let mut view = staging.get_mapped_range_mut(..).map_err(|_| self.mark_lost())?;
        // The rest of a new buffer is zero.
        view.slice(..bytes.len()).copy_from_slice(bytes);
        drop(view);
        self.guard(|| staging.unmap())?;
        let mut encoder = self.encoder("tensorpool upload");
        encoder.copy_buffer_to_buffer(&staging, 0, target.buffer(), target.offset(), target.size());
        // A long upload waits for the device whenever the count is full, so that its staging memory comes back.
        let pending_bytes = self.pending_bytes.load(Relaxed);
        self.submit([encoder])?;
        self.pending_bytes.store(pending_bytes, Relaxed);
        Ok(())
    }

    /// Queues the clearing of `target` now. A deferred clear could run after a later upload, and wipe it.
    pub(super) fn clear(&self, target: BufferSlice<'_>) -> Result<(), GpuError> {
        if target.size() <= MAX_WRITTEN_ZEROS {
            return self.write(target, &[]);
        }
        let mut encoder = self.encoder("tensorpool clear");
        encoder.clear_buffer(target.buffer(), target.offset(), Some(target.size()));
        self.submit([encoder])?;
        Ok(())
    }

    /// Blocks until a submission is done, and runs the callbacks that are due.
    pub(super) fn wait(&self, submission: &SubmissionIndex) -> Result<(), GpuError> {
        let wait = || wgpu::PollType::Wait {
            submission_index: Some(submission.clone()),
            timeout: Some(LONGEST_POLL),
        };
        let mut outcome = Err(wgpu::PollError::Timeout);
        let poll = || {
            while matches!(outcome, Err(wgpu::PollError::Timeout)) {
                outcome = self.device.poll(wait()).map(drop);
            }
        };
        // wgpu panics if the device is lost during the wait, and then the empty submit returns that error.
        // Any other panic comes from a user's callback, and is passed on.
        if let Err(panic) = catch_panic(poll) {
            self.submit([])?;
            resume_unwind(panic);
        }
        outcome.map_err(|error| GpuError::Rejected(error.to_string()))
    }
}

impl Create for Context {
    fn max_buffer_bytes(&self) -> u64 {
        self.device.limits().max_buffer_size
    }

    fn create(
        &self,
        label: &str,
        bytes: u64,
        usage: wgpu::BufferUsages,
    ) -> Result<wgpu::Buffer, GpuError> {
        self.create_buffer(label, bytes, usage)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("device", &self.device).finish_non_exhaustive()
    }
}
