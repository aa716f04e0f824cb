//! The device and queue that sibling pools share, with wgpu's failures turned into errors.

use std::{
    fmt, future,
    panic::resume_unwind,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Poll,
    time::Duration,
};

use super::{
    GpuError, has_failed,
    late::LateErrors,
    scope::{self, Scopes},
    spares::{Create, Spares},
    submit,
    turns::{self, Turn},
    wgpu::{self, BufferSlice, BufferUsages, SubmissionIndex},
};
use crate::base::sync::{AtomicBool, AtomicU64, catch_panic};

/// Up to here, writing zeros is cheaper than submitting a clear.
const MAX_WRITTEN_ZEROS: u64 = 64 << 10;
/// wgpu holds each upload until its submit is done, and loses the device if that exhausts memory.
const MAX_PENDING_BYTES: u64 = 32 << 20;
/// A longer upload goes in pieces.
const PIECE_BYTES: usize = 16 << 20;
/// What a small upload holds all the same.
const MIN_UPLOAD_BYTES: u64 = 4 << 10;
/// GL cannot wait for longer than two seconds, and keeps other threads out meanwhile.
const LONGEST_POLL: Duration = Duration::from_millis(100);

/// The atomics only steer, and publish nothing.
pub(super) struct Context {
    pub(super) device: wgpu::Device,
    queue: wgpu::Queue,
    pub(super) spares: Spares,
    /// Only on WebGPU.
    pub(super) late: Option<Arc<LateErrors>>,
    takes_turns: bool,
    lost: AtomicBool,
    pending_bytes: AtomicU64,
    buffers_created: AtomicU64,
}

impl Context {
    pub(super) fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Arc<Self> {
        let backend = device.adapter_info().backend;
        Arc::new(Self {
            device: device.clone(),
            queue: queue.clone(),
            spares: Spares::default(),
            late: (backend == wgpu::Backend::BrowserWebGpu).then(Arc::default),
            takes_turns: turns::are_needed(backend),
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

    pub(super) fn lose(&self) -> GpuError {
        self.lost.store(true, Relaxed);
        GpuError::DeviceLost
    }

    /// Fails while a browser's error stands.
    pub(super) fn check_late(&self) -> Result<(), GpuError> {
        self.late.as_deref().map_or(Ok(()), LateErrors::check)
    }

    /// The number of the next call whose error would come late.
    pub(super) fn next_call(&self) -> u64 {
        self.late.as_deref().map_or(0, LateErrors::next_call)
    }

    /// Waits for the errors of all calls so far, and takes them.
    pub(super) fn take_late(&self) -> impl Future<Output = Result<(), GpuError>> + Send + use<> {
        let verdict = self.late.as_ref().map(|late| late.verdict(0));
        future::poll_fn(move |task| {
            verdict.as_ref().map_or(Poll::Ready(Ok(())), |verdict| verdict.poll(task.waker()))
        })
    }

    pub(super) fn buffers_created(&self) -> u64 {
        self.buffers_created.load(Relaxed)
    }

    /// Runs `work` so that what wgpu reports is an error here, or in a browser a late one.
    pub(super) fn guard<R>(&self, work: impl FnOnce() -> R) -> Result<R, GpuError> {
        let scopes = Scopes::push(&self.device);
        let result = work();
        match &self.late {
            Some(late) => late.expect(Box::pin(scopes.pop())),
            None => scope::now(scopes.pop()).map_or(Ok(()), Err)?,
        }
        Ok(result)
    }

    /// Like `guard`, for a call that can only fail with a later submit or a lost device. A scope would
    /// make it several times as dear in a browser, which has its own console for the message.
    pub(super) fn guard_natively<R>(&self, work: impl FnOnce() -> R) -> Result<R, GpuError> {
        if self.late.is_some() { Ok(work()) } else { self.guard(work) }
    }

    fn in_turn<R>(&self, work: impl FnOnce() -> R) -> R {
        let _turn = self.takes_turns.then(Turn::take);
        work()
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
        // A lost device hands out invalid buffers without a word, but refuses a submit.
        self.submit([])?;
        self.buffers_created.fetch_add(1, Relaxed);
        Ok(buffer)
    }

    pub(super) fn encoder(&self, label: &str) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some(label) })
    }

    /// Submits all of `encoders` or, if one is invalid, none. Only WebGPU gives no index.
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
        let (commands, mut index) = (self.guard(finish)?, None);
        // Once the commands are in, what wgpu reports comes from a user's callbacks.
        let reported = self.guard(|| index = self.in_turn(|| submit(&self.queue, commands))).err();
        match index.is_none() || has_failed(&self.device, reported.as_ref()) {
            true => Err(reported.unwrap_or_else(|| self.lose())),
            false => Ok(index),
        }
    }

    /// Queues `bytes` for `target`, and zeros for the rest of it, which is less than a piece.
    pub(super) fn write(&self, target: BufferSlice<'_>, bytes: &[u8]) -> Result<(), GpuError> {
        let (mut target, mut bytes) = (target, bytes);
        while bytes.len() > PIECE_BYTES {
            let (piece, rest) = bytes.split_at(PIECE_BYTES);
            let flushed = self.write_piece(target.slice(..PIECE_BYTES as u64), piece)?;
            // The staging memory comes back only when the device is done with it.
            if let Some(submission) = flushed.filter(|_| !cfg!(target_family = "wasm")) {
                self.wait(&submission)?;
            }
            (target, bytes) = (target.slice(PIECE_BYTES as u64..), rest);
        }
        self.write_piece(target, bytes).map(drop)
    }

    /// Returns the submission, if so much was pending that it made one.
    fn write_piece(
        &self,
        target: BufferSlice<'_>,
        bytes: &[u8],
    ) -> Result<Option<SubmissionIndex>, GpuError> {
        let Some(size) = wgpu::BufferSize::new(target.size()) else { return Ok(None) };
        let written = self.guard_natively(|| {
            let mut view = self.queue.write_buffer_with(target.buffer(), target.offset(), size)?;
            view.slice(..bytes.len()).copy_from_slice(bytes);
            view.slice(bytes.len()..).fill(0);
            self.in_turn(|| drop(view));
            Some(())
        })?;
        written.ok_or_else(|| self.lose())?;
        let held = size.get().max(MIN_UPLOAD_BYTES);
        match self.pending_bytes.fetch_add(held, Relaxed) + held >= MAX_PENDING_BYTES {
            true => self.submit([]),
            false => Ok(None),
        }
    }

    /// Clears `target` in the queue's order at once. A clear left for later could wipe an upload.
    pub(super) fn clear(&self, target: BufferSlice<'_>) -> Result<(), GpuError> {
        if target.size() <= MAX_WRITTEN_ZEROS {
            return self.write(target, &[]);
        }
        let mut encoder = self.encoder("tensorpool clear");
        encoder.clear_buffer(target.buffer(), target.offset(), Some(target.size()));
        self.submit([encoder]).map(drop)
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
        // wgpu panics if the driver loses the device meanwhile. Any other panic is a callback's.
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
