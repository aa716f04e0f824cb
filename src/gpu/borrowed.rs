//! Recording into an encoder or a pass that somebody else will submit.
//!
//! The recording must last until that submit, and wgpu has no callback for it. It does have `map_buffer_on_submit`,
//! which fails at once for a buffer that is mapped already, and says so only to its callback. So that callback runs
//! within `Queue::submit`, and owns the recording. If the commands are dropped instead, wgpu drops the callback.
//! wgpu's docs speak of a panic for such a buffer, so the manifest requires versions that the tests have checked.
//!
//! A callback for when the device is done would need somebody to poll. Until then it would keep the device alive.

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
    /// What the commands name stays allocated until they are submitted or dropped. Intermediates are reused within
    /// one borrow, so borrow once for a whole graph. The pool cannot refuse that submit, so commit your own encoders
    /// on the same tensors in the right order beside it.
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
        DeferredRecording::wrap_pass(Recording::of_pool(&self.0, &self.1), pass)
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
        let context = Arc::clone(recording.context());
        let (deferred, on_submit) = DeferredRecording::new(recording);
        self.origin.map_buffer_on_submit(context.submit_signal(), wgpu::MapMode::Write, .., |_| {
            on_submit()
        });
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
/// which retains the tensors until the submit.
pub(super) struct DeferredRecording {
    /// `None` only during `drop`.
    recording: Option<Recording>,
    /// `drop` puts the recording here, and the callback takes it out.
    handover: Arc<Mutex<Option<Recording>>>,
}

impl DeferredRecording {
    /// Also returns the callback, which the caller must register for the submit.
    fn new(recording: Recording) -> (Self, impl FnOnce() + Send) {
        let handover = Arc::new(Mutex::new(None));
        let deferred = Self { recording: Some(recording), handover: Arc::clone(&handover) };
        let on_submit = move || {
            let recording = handover.lock().unwrap_or_else(PoisonError::into_inner).take();
            if let Some(mut recording) = recording {
                recording.mark_submitted();
            }
        };
        (deferred, on_submit)
    }

    fn wrap_pass<P: AnyPass>(recording: Recording, pass: &mut P) -> Pass<'_, &mut P> {
        let context = Arc::clone(recording.context());
        let (deferred, on_submit) = Self::new(recording);
        pass.on_submit(context.submit_signal(), on_submit);
        Pass::new(pass, PassRecording::Deferred(Box::new(deferred)))
    }

    pub(super) fn recording(&mut self) -> &mut Recording {
        self.recording.as_mut().expect(TAKEN_ONLY_IN_DROP)
    }
}

impl Drop for DeferredRecording {
    fn drop(&mut self) {
        let recording = self.recording.take().expect(TAKEN_ONLY_IN_DROP);
        if let Err(error) = recording.upload_uniforms() {
            recording.context().pass_on("the upload of a borrowed encoder's uniforms", &error);
        }
        *self.handover.lock().unwrap_or_else(PoisonError::into_inner) = Some(recording);
    }
}
