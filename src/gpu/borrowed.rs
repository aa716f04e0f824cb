//! Recording into an encoder or a pass that somebody else will submit.
//!
//! wgpu says nothing at that submit, so the recording waits in a callback for the work to be done. If
//! the commands are dropped, so is the callback.

use std::{
    fmt, mem,
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex, PoisonError},
};

use super::{
    AnyPass, Encoder, GpuBlockPool, GpuPool, Pass, pass::Held, recording::Recording, wgpu,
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
        Guest::visit(Recording::of_pool(&self.0), pass)
    }
}

impl GpuBlockPool {
    /// See [`GpuPool::borrow_encoder`].
    pub fn borrow_encoder<'a>(&self, encoder: &'a mut wgpu::CommandEncoder) -> BorrowedEncoder<'a> {
        BorrowedEncoder::new(self.encoder(), encoder)
    }

    /// See [`GpuPool::borrow_pass`].
    pub fn borrow_pass<'a, P: AnyPass>(&self, pass: &'a mut P) -> Pass<'a, &'a mut P> {
        Guest::visit(Recording::of_blocks(&self.0), pass)
    }
}

/// Somebody else's encoder, from [`GpuPool::borrow_encoder`]. It dereferences to an [`Encoder`], and
/// gives the commands back when it is dropped.
#[must_use]
pub struct BorrowedEncoder<'a> {
    /// It has the owner's encoder inside, and the owner has its empty one. `None` only in `drop`.
    encoder: Option<Encoder>,
    owners: &'a mut wgpu::CommandEncoder,
}

const THERE: &str = "only `drop` takes it";

impl<'a> BorrowedEncoder<'a> {
    fn new(mut encoder: Encoder, owners: &'a mut wgpu::CommandEncoder) -> Self {
        mem::swap(&mut *encoder, owners);
        Self { encoder: Some(encoder), owners }
    }
}

impl Drop for BorrowedEncoder<'_> {
    fn drop(&mut self) {
        let (commands, recording) = self.encoder.take().expect(THERE).into_parts();
        *self.owners = commands;
        let (guest, when_done) = Guest::new(recording);
        self.owners.on_submitted_work_done(when_done);
        drop(guest);
    }
}

impl Deref for BorrowedEncoder<'_> {
    type Target = Encoder;

    fn deref(&self) -> &Encoder {
        self.encoder.as_ref().expect(THERE)
    }
}

impl DerefMut for BorrowedEncoder<'_> {
    fn deref_mut(&mut self) -> &mut Encoder {
        self.encoder.as_mut().expect(THERE)
    }
}

impl fmt::Debug for BorrowedEncoder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BorrowedEncoder").field(&**self).finish()
    }
}

/// A recording that goes to its callback when it is dropped.
pub(super) struct Guest {
    recording: Option<Recording>,
    callbacks: Arc<Mutex<Option<Recording>>>,
}

impl Guest {
    fn new(recording: Recording) -> (Self, impl FnOnce() + Send) {
        let callbacks = Arc::<Mutex<_>>::default();
        let guest = Self { recording: Some(recording), callbacks: Arc::clone(&callbacks) };
        let when_done = move || {
            let recording = callbacks.lock().unwrap_or_else(PoisonError::into_inner).take();
            recording.into_iter().for_each(|mut recording| recording.mark_submitted());
        };
        (guest, when_done)
    }

    fn visit<P: AnyPass>(recording: Recording, pass: &mut P) -> Pass<'_, &mut P> {
        let (guest, when_done) = Self::new(recording);
        pass.when_done(when_done);
        Pass::new(pass, Held::Own(Box::new(guest)))
    }

    pub(super) fn recording(&mut self) -> &mut Recording {
        self.recording.as_mut().expect(THERE)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let recording = self.recording.take().expect(THERE);
        // It fails only with the device, which the pool's next call says.
        _ = recording.upload_uniforms();
        *self.callbacks.lock().unwrap_or_else(PoisonError::into_inner) = Some(recording);
    }
}
