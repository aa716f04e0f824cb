//! The device and queue that sibling pools share, with wgpu's failures turned into errors.

use std::{
    panic::resume_unwind,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{self, Poll, Waker},
};

use wgpu::{BufferSlice, BufferUsages, ErrorFilter};

use super::{
    GpuError,
    spares::{Create, Spares},
};
use crate::{
    error::{AllocError, StorageError, StorageErrorKind},
    sync::{AtomicBool, AtomicU64, catch_panic},
};

/// Up to here, writing zeros is cheaper than submitting a clear.
const MAX_WRITTEN_ZEROS: u64 = 64 << 10;
/// wgpu holds each upload until the next submit, and loses the device if that exhausts memory.
const MAX_PENDING_BYTES: u64 = 64 << 20;
/// What a small upload holds all the same.
const MIN_UPLOAD_BYTES: u64 = 4 << 10;

/// The atomics only steer, and publish nothing.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) device: wgpu::Device,
    queue: wgpu::Queue,
    pub(super) spares: Spares,
    lost: AtomicBool,
    pending_bytes: AtomicU64,
    buffers_created: AtomicU64,
}

impl Context {
    pub(super) fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Arc<Self> {
        Arc::new(Self {
            device: device.clone(),
            queue: queue.clone(),
            spares: Spares::default(),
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

    pub(super) fn buffers_created(&self) -> u64 {
        self.buffers_created.load(Relaxed)
    }

    /// Runs `work` so that what wgpu reports is an error here, and not a panic.
    pub(super) fn guard<R>(&self, work: impl FnOnce() -> R) -> Result<R, GpuError> {
        let memory = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let validation = self.device.push_error_scope(ErrorFilter::Validation);
        let result = work();
        // Natively the answer is ready at once. A browser's comes too late to be of use.
        let [rejected, exhausted] = [validation, memory].map(|scope| {
            match pin!(scope.pop()).poll(&mut task::Context::from_waker(Waker::noop())) {
                Poll::Ready(error) => error,
                Poll::Pending => None,
            }
        });
        match (exhausted, rejected) {
            (Some(_), _) => Err(GpuError::Alloc(AllocError::Storage(StorageError::fixed(
                StorageErrorKind::OutOfMemory,
                "the device is out of memory",
            )))),
            (None, Some(error)) => Err(GpuError::Rejected(error.to_string())),
            (None, None) => Ok(result),
        }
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

    /// Submits all of `encoders` or, if one is invalid, none.
    pub(super) fn submit(
        &self,
        encoders: impl IntoIterator<Item = wgpu::CommandEncoder>,
    ) -> Result<wgpu::SubmissionIndex, GpuError> {
        let commands: Vec<_> =
            self.guard(|| encoders.into_iter().map(wgpu::CommandEncoder::finish).collect())?;
        self.pending_bytes.store(0, Relaxed);
        let mut submission = None;
        // Once the commands are in, what wgpu reports comes from a user's callbacks.
        let reported = self.guard(|| submission = self.queue.submit(commands));
        submission.ok_or_else(|| reported.err().unwrap_or_else(|| self.lose()))
    }

    /// Queues `bytes` for `target`, and zeros for the rest of it.
    pub(super) fn write(&self, target: BufferSlice<'_>, bytes: &[u8]) -> Result<(), GpuError> {
        let Some(size) = wgpu::BufferSize::new(target.size()) else { return Ok(()) };
        let written = self.guard(|| {
            let mut view = self.queue.write_buffer_with(target.buffer(), target.offset(), size)?;
            view.slice(..bytes.len()).copy_from_slice(bytes);
            view.slice(bytes.len()..).fill(0);
            Some(())
        })?;
        written.ok_or_else(|| self.lose())?;
        let held = size.get().max(MIN_UPLOAD_BYTES);
        if self.pending_bytes.fetch_add(held, Relaxed) + held > MAX_PENDING_BYTES {
            self.submit([])?;
        }
        Ok(())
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
    pub(super) fn wait(&self, submission: &wgpu::SubmissionIndex) -> Result<(), GpuError> {
        let wait =
            wgpu::PollType::Wait { submission_index: Some(submission.clone()), timeout: None };
        let mut outcome = Ok(());
        // wgpu panics if the driver loses the device meanwhile. Any other panic is a callback's.
        if let Err(panic) = catch_panic(|| outcome = self.device.poll(wait).map(drop)) {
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
