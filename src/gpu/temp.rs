//! Tensors for the commands of one encoder.

use std::{fmt, ops::RangeBounds};

use bytemuck::Pod;

use super::{
    AnyTensor, GpuError, GpuTensor,
    region::Region,
    tensor::sealed::{Sealed, Typed},
};

/// An intermediate: a tensor that only commands touch, from [`Encoder::temp`](super::Encoder::temp) or
/// [`Pass::temp`](super::Pass::temp).
///
/// It gets its memory when a command first writes to it, apart from what that command reads. Once it
/// and its clones and slices are dropped, later commands of the encoder can have the memory. Its
/// elements start out unspecified, and stay so if that command fails.
///
/// Earlier commands of the encoder may use the same memory, and an upload would run before them. So a
/// `Temp` has no `write` or `read` but the encoder's, and other encoders refuse it until its own encoder is submitted.
///
/// ```compile_fail,E0599
/// # let (device, queue) = testkit::gpu::noop(32);
/// # let pool = tensorpool::wgpu_31::GpuPool::new(&device, &queue).unwrap();
/// pool.encoder().temp(1).write(&[1.0]);
/// ```
#[derive(Clone)]
pub struct Temp<T: Pod = f32>(pub(super) GpuTensor<T>);

impl<T: Pod> Temp<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// See [`GpuTensor::slice`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, GpuError> {
        self.0.slice(range).map(Self)
    }

    /// See [`GpuTensor::cast`].
    pub fn cast<U: Pod>(&self) -> Result<Temp<U>, GpuError> {
        self.0.cast().map(Temp)
    }

    /// An ordinary handle to the same memory, once the encoder is submitted. Nothing is copied.
    ///
    /// ```
    /// # let (device, queue) = testkit::gpu::noop(32);
    /// let pool = tensorpool::wgpu_31::GpuPool::new(&device, &queue)?;
    /// let mut encoder = pool.encoder();
    /// let result = encoder.temp(2);
    /// encoder.copy(&pool.copied(&[1.0_f32, 2.0])?, &result)?;
    /// encoder.commit()?;
    /// assert_eq!(result.keep()?.read()?, [1.0, 2.0]);
    /// # Ok::<(), tensorpool::wgpu_31::GpuError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`GpuError::Unwritten`], or [`GpuError::Unsubmitted`].
    pub fn keep(&self) -> Result<GpuTensor<T>, GpuError> {
        if let Some(memory) = self.region().memory()
            && memory.is_pending()
        {
            return Err(if memory.is_placed() {
                GpuError::Unsubmitted
            } else {
                GpuError::Unwritten
            });
        }
        Ok(self.0.clone())
    }
}

impl<T: Pod> AnyTensor for Temp<T> {}

impl<T: Pod> Sealed for Temp<T> {
    fn region(&self) -> &Region {
        self.0.region()
    }
}

impl<T: Pod> Typed<T> for Temp<T> {
    fn element_count(&self) -> usize {
        self.len()
    }
}

impl<T: Pod> fmt::Debug for Temp<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Temp").field("len", &self.len()).finish_non_exhaustive()
    }
}
