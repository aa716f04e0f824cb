//! Copying a tensor to the host through a staging buffer.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{self, Poll, Waker, ready},
    thread,
};

use bytemuck::Pod;

use super::{
    GpuError,
    context::Context,
    late::ErrorWatch,
    order::Access,
    region::Region,
    spares::Spares,
    storage::Buffers,
    wgpu::{self, BufferSlice, CommandEncoder, SubmissionIndex},
};
use crate::base::error::{AllocError, StorageError, StorageErrorKind};

/// A tensor's elements on their way to the host: await it, or [`wait`](Self::wait). Dropping it is harmless.
///
/// Natively, wgpu reports nothing until somebody polls the device, so a future that has to wait
/// starts a thread that lasts as long as the copy. WebGPU polls by itself. On WebGL, you have to.
#[must_use = "the elements are lost unless this is awaited"]
pub struct ReadBack<T> {
    /// `Ok(None)` for an empty tensor.
    transfer: Result<Option<Transfer>, GpuError>,
    /// In a browser, the calls that must have succeeded before the result can be returned.
    late: Option<ErrorWatch>,
    len: usize,
    /// Whether a thread has been started to poll the device.
    watched: bool,
    /// Runs unless the elements are delivered.
    if_lost: IfLost,
    element: PhantomData<fn() -> T>,
}

#[derive(Default)]
struct IfLost(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Drop for IfLost {
    fn drop(&mut self) {
        if let Some(undo) = self.0.take() {
            undo();
        }
    }
}

/// A submitted copy into a staging buffer, which is being mapped.
#[derive(Clone)]
struct Transfer {
    context: Arc<Context>,
    spares: Arc<Spares>,
    staging: wgpu::Buffer,
    bytes: u64,
    /// `None` on wasm, where nothing may wait for it.
    submission: Option<SubmissionIndex>,
    signal: Arc<Signal>,
}

/// Carries the outcome from the `map_async` callback to the reader.
///
/// The callback holds only this. If it held the queue, the two would keep each other alive.
#[derive(Default)]
struct Signal(Mutex<Progress>);

#[derive(Default)]
struct Progress {
    outcome: Option<Result<(), GpuError>>,
    waker: Option<Waker>,
}

impl Signal {
    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Wakes the reader. Only the first outcome is kept.
    fn finish(&self, outcome: Result<(), GpuError>) {
        let mut progress = self.progress();
        progress.outcome.get_or_insert(outcome);
        let waker = progress.waker.take();
        drop(progress);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// Finishes a `Signal`, with an error if it is dropped unused. That happens when a callback panics,
/// because wgpu then drops the remaining callbacks without running them.
struct Notify(Arc<Signal>);

impl Notify {
    fn send(self, outcome: Result<(), GpuError>) {
        self.0.finish(outcome);
    }
}

impl Drop for Notify {
    fn drop(&mut self) {
        self.0.finish(Err(GpuError::Rejected("another callback panicked".into())));
    }
}

/// A closure that submits an encoder. It must first call its argument on that encoder, which records
/// the copy to the staging buffer.
pub(super) trait Submit:
    FnOnce(&dyn Fn(&mut CommandEncoder)) -> Result<Option<SubmissionIndex>, GpuError>
{
}

impl<F> Submit for F where
    F: FnOnce(&dyn Fn(&mut CommandEncoder)) -> Result<Option<SubmissionIndex>, GpuError>
{
}

impl Transfer {
    fn start(
        storage: &Buffers,
        source: Option<BufferSlice<'_>>,
        submit: impl Submit,
    ) -> Result<Option<Self>, GpuError> {
        let (context, spares) = (Arc::clone(&storage.context), Arc::clone(&storage.spares));
        context.check_late()?;
        let Some(source) = source else {
            // There is nothing to copy, but the caller's commands must still be submitted.
            submit(&|_| ())?;
            return Ok(None);
        };
        let bytes = source.size();
        let staging = spares.take_staging(&*context, bytes)?;
        let submission = submit(&|encoder| {
            encoder.copy_buffer_to_buffer(source.buffer(), source.offset(), &staging, 0, bytes);
        })?;
        let submission = if cfg!(target_family = "wasm") { None } else { submission };
        let signal = Arc::new(Signal::default());
        let notify = Notify(Arc::clone(&signal));
        // Nobody else has the buffer, so only a lost device can fail the map.
        let done = move |mapped: Result<(), _>| notify.send(mapped.or(Err(GpuError::DeviceLost)));
        context.guard_natively(|| staging.map_async(wgpu::MapMode::Read, ..bytes, done))?;
        Ok(Some(Self { context, spares, staging, bytes, submission, signal }))
    }

    /// Polls the device until the signal has come.
    fn watch(&self) {
        while let Some(submission) = &self.submission {
            if let Err(error) = self.context.wait(submission) {
                self.signal.finish(Err(error));
            }
            if self.signal.progress().outcome.is_some() {
                return;
            }
            // Another thread's poll took the callback, and has yet to run it.
            thread::yield_now();
        }
    }

    /// Runs `watch` on a new thread, or on this one if no thread can be started.
    fn watch_in_background(&self) {
        let transfer = self.clone();
        let watch = move || {
            // This finishes the signal even if a user's callback panics during the poll.
            let _notify = Notify(Arc::clone(&transfer.signal));
            transfer.watch();
        };
        if thread::Builder::new().name("tensorpool read".into()).spawn(watch).is_err() {
            self.watch();
        }
    }

    /// Copies the elements out of the staging buffer, once the signal has come.
    fn collect<T: Pod>(self, len: usize) -> Result<Vec<T>, GpuError> {
        let outcome = self.signal.progress().outcome.clone().expect("the signal has come");
        match outcome {
            Ok(()) => {}
            Err(GpuError::DeviceLost) => return Err(self.context.mark_lost()),
            Err(error) => return Err(error),
        }
        let mut values = Vec::new();
        values.try_reserve_exact(len).map_err(|_| {
            let cause = "no heap memory for the elements";
            AllocError::from(StorageError::fixed(StorageErrorKind::OutOfMemory, cause))
        })?;
        values.resize(len, T::zeroed());
        let target: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        let view =
            self.staging.get_mapped_range(..self.bytes).map_err(|_| self.context.mark_lost())?;
        target.copy_from_slice(&view[..target.len()]);
        drop(view);
        self.context.guard_natively(|| self.staging.unmap())?;
        self.spares.return_staging(self.staging);
        Ok(values)
    }
}

impl<T: Pod> ReadBack<T> {
    /// Submits a copy of `region`, unless it is empty.
    pub(super) fn start(region: &Region, len: usize) -> Self {
        let (source, storage) = match region.copyable() {
            Ok(Some(copyable)) => copyable,
            Ok(None) => return Self::new(Ok(None), None, len),
            Err(error) => return Self::new(Err(error), None, len),
        };
        let source = region.check_order(Access::Read).map(|()| Some(source));
        Self::after(storage, source, len, |record_copy| {
            let mut encoder = storage.context.encoder("tensorpool read");
            record_copy(&mut encoder);
            storage.context.submit([encoder])
        })
    }

    /// Copies `source` after the commands of `submit`.
    pub(super) fn after(
        storage: &Buffers,
        source: Result<Option<BufferSlice<'_>>, GpuError>,
        len: usize,
        submit: impl Submit,
    ) -> Self {
        let context = &storage.context;
        let first_call = context.next_call();
        let transfer = source.and_then(|source| Transfer::start(storage, source, submit));
        let late = context.late.as_ref().map(|late| late.watch(first_call));
        Self::new(transfer, late, len)
    }

    /// Has `undo` called if this is dropped without having delivered its elements.
    pub(super) fn or_undo(mut self, undo: impl FnOnce() + Send + Sync + 'static) -> Self {
        self.if_lost = IfLost(Some(Box::new(undo)));
        self
    }

    pub(super) fn failed(error: GpuError) -> Self {
        Self::new(Err(error), None, 0)
    }

    fn new(
        transfer: Result<Option<Transfer>, GpuError>,
        late: Option<ErrorWatch>,
        len: usize,
    ) -> Self {
        Self {
            transfer,
            late,
            len,
            watched: false,
            if_lost: IfLost::default(),
            element: PhantomData,
        }
    }

    /// Blocks until the elements have arrived. Do not call it from one of wgpu's callbacks.
    ///
    /// # Errors
    ///
    /// As [`GpuTensor::read`](super::GpuTensor::read).
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(mut self) -> Result<Vec<T>, GpuError> {
        if let Ok(Some(transfer)) = &self.transfer {
            transfer.watch();
        }
        self.finish()
    }

    fn finish(&mut self) -> Result<Vec<T>, GpuError> {
        let spent = Err(GpuError::Rejected("the read-back has completed already".into()));
        let values = match std::mem::replace(&mut self.transfer, spent)? {
            Some(transfer) => transfer.collect(self.len)?,
            None => vec![T::zeroed(); self.len],
        };
        self.if_lost.0 = None;
        Ok(values)
    }
}

impl<T: Pod> Future for ReadBack<T> {
    type Output = Result<Vec<T>, GpuError>;

    fn poll(self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        // Errors come first: after a failed submit, the staging buffer holds an earlier read-back's data.
        if let Some(late) = &this.late {
            let outcome = ready!(late.poll(task.waker()));
            this.late = None;
            if let Err(error) = outcome {
                this.transfer = Err(error);
            }
        }
        let Ok(Some(transfer)) = &this.transfer else { return Poll::Ready(this.finish()) };
        let mut progress = transfer.signal.progress();
        if progress.outcome.is_some() {
            drop(progress);
            return Poll::Ready(this.finish());
        }
        progress.waker = Some(task.waker().clone());
        drop(progress);
        if !this.watched && transfer.submission.is_some() {
            this.watched = true;
            transfer.watch_in_background();
        }
        Poll::Pending
    }
}

impl<T> fmt::Debug for ReadBack<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadBack").field("len", &self.len).finish_non_exhaustive()
    }
}
