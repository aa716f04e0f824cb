//! Recording into an encoder or a pass that somebody else will submit.
//!
//! wgpu does not report when that submit happens. So the recording is moved into a callback, which wgpu
//! runs once the device has done the work. If the commands are dropped instead, wgpu drops the callback,
//! and with it the recording.

use std::{
    fmt, mem,
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex, PoisonError},
};

use super::{
    AnyPass, Encoder, GpuBlockPool, GpuPool, Pass, pass::PassRecording, recording::Recording, wgpu,
};

impl GpuPool {
    /// Records into an encoder that its owner will finish and submit, as in bevy or egui.
    ///
    /// What the commands name stays allocated until the device has done them and been polled, which any
    /// later submit does. Intermediates are reused within one borrow, so borrow once for a whole graph.
    /// Wait for the device before you drop it, or the last commands keep it and the pool alive.
    ///
    /// ```
    /// # let (device, queue) = testkit::gpu::noop(32);
    /// let pool = tensorpool::wgpu_31::GpuPool::new(&device, &queue)?;
    /// let mut theirs = device.create_command_encoder(&Default::default());
    /// let result = pool.scratch(2)?;
    /// pool.borrow_encoder(&mut theirs).copy(&pool.copied(&[1.0_f32, 2.0])?, &result)?;
    /// queue.submit([theirs.finish()]);
    /// assert_eq!(result.read()?, [1.0, 2.0]);
    /// # Ok::<(), tensorpool::wgpu_31::GpuError>(())
    /// ```
    pub fn borrow_encoder<'a>(&self, encoder: &'a mut wgpu::CommandEncoder) -> BorrowedEncoder<'a> {
        BorrowedEncoder::new(self.encoder(), encoder)
    }

    /// Like [`borrow_encoder`](Self::borrow_encoder), for a compute or render pass.
    pub fn borrow_pass<'a, P: AnyPass>(&self, pass: &'a mut P) -> Pass<'a, &'a mut P> {
        DeferredRecording::wrap_pass(Recording::of_pool(&self.0), pass)
    }
}

impl GpuBlockPool {
    /// See [`GpuPool::borrow_encoder`].
    pub fn borrow_encoder<'a>(&self, encoder: &'a mut wgpu::CommandEncoder) -> BorrowedEncoder<'a> {
        BorrowedEncoder::new(self.encoder(), encoder)
    }

    /// See [`GpuPool::borrow_pass`].
    pub fn borrow_pass<'a, P: AnyPass>(&self, pass: &'a mut P) -> Pass<'a, &'a mut P> {
        DeferredRecording::wrap_pass(Recording::of_blocks(&self.0), pass)
    }
}

/// Somebody else's encoder, from [`GpuPool::borrow_encoder`]. It dereferences to an [`Encoder`], and
/// gives the commands back when it is dropped.
#[must_use]
pub struct BorrowedEncoder<'a> {
    /// Wraps the borrowed wgpu encoder. It is `None` only during `drop`.
    encoder: Option<Encoder>,
    /// Where the borrowed encoder came from. It holds an empty stand-in until `drop`.
    origin: &'a mut wgpu::CommandEncoder,
}

const TAKEN_ONLY_IN_DROP: &str = "only `drop` empties this field";

impl<'a> BorrowedEncoder<'a> {
    fn new(mut encoder: Encoder, origin: &'a mut wgpu::CommandEncoder) -> Self {
        mem::swap(&mut *encoder, origin);
        Self { encoder: Some(encoder), origin }
    }
}

impl Drop for BorrowedEncoder<'_> {
    fn drop(&mut self) {
        let (commands, recording) = self.encoder.take().expect(TAKEN_ONLY_IN_DROP).into_parts();
        *self.origin = commands;
        let (deferred, when_done) = DeferredRecording::new(recording);
        self.origin.on_submitted_work_done(when_done);
        drop(deferred);
    }
}

impl Deref for BorrowedEncoder<'_> {
    type Target = Encoder;

    fn deref(&self) -> &Encoder {
        self.encoder.as_ref().expect(TAKEN_ONLY_IN_DROP)
    }
}

impl DerefMut for BorrowedEncoder<'_> {
    fn deref_mut(&mut self) -> &mut Encoder {
        self.encoder.as_mut().expect(TAKEN_ONLY_IN_DROP)
    }
}

impl fmt::Debug for BorrowedEncoder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BorrowedEncoder").field(&**self).finish()
    }
}

/// A recording for commands that somebody else submits. Dropping it hands the recording to a callback,
/// which retains the tensors until the device is done.
pub(super) struct DeferredRecording {
    /// `None` only during `drop`.
    recording: Option<Recording>,
    /// `drop` puts the recording here, and the callback takes it out.
    handover: Arc<Mutex<Option<Recording>>>,
}

impl DeferredRecording {
    /// Also returns the callback, which the caller must register with `on_submitted_work_done`.
    fn new(recording: Recording) -> (Self, impl FnOnce() + Send) {
        let handover = Arc::new(Mutex::new(None));
        let deferred = Self { recording: Some(recording), handover: Arc::clone(&handover) };
        let when_done = move || {
            let recording = handover.lock().unwrap_or_else(PoisonError::into_inner).take();
            if let Some(mut recording) = recording {
                recording.mark_submitted();
            }
        };
        (deferred, when_done)
    }

    fn wrap_pass<P: AnyPass>(recording: Recording, pass: &mut P) -> Pass<'_, &mut P> {
        let (deferred, when_done) = Self::new(recording);
        pass.when_done(when_done);
        Pass::new(pass, PassRecording::Deferred(Box::new(deferred)))
    }

    pub(super) fn recording(&mut self) -> &mut Recording {
        self.recording.as_mut().expect(TAKEN_ONLY_IN_DROP)
    }
}

impl Drop for DeferredRecording {
    fn drop(&mut self) {
        let recording = self.recording.take().expect(TAKEN_ONLY_IN_DROP);
        // The upload fails only if the device is lost, and the pool's next call reports that.
        _ = recording.upload_uniforms();
        *self.handover.lock().unwrap_or_else(PoisonError::into_inner) = Some(recording);
    }
}
