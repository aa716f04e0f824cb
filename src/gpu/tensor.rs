//! The typed handle to a range of a buffer.

use std::{
    fmt,
    marker::PhantomData,
    ops::{Bound, RangeBounds},
};

use bytemuck::Pod;

use super::{GpuError, ReadBack, error::check_lengths, region::Region};
use crate::base::error::AllocError;

/// Elements in a wgpu buffer, from a [`GpuPool`](super::GpuPool) or a
/// [`GpuBlockPool`](super::GpuBlockPool).
///
/// Clones and [slices](Self::slice) share the memory. It returns to the pool when they are all
/// dropped, on any thread, and no unsubmitted [`Encoder`](super::Encoder) names it.
///
/// wgpu moves data four bytes at a time. A whole tensor can have any length, since the padding is
/// its own, but a slice that starts or ends off a multiple of four bytes gets
/// [`GpuError::Misaligned`] when it is copied or bound.
///
/// ```
/// # let (device, queue) = testkit::gpu::noop(32);
/// let pool = tensorpool::wgpu_31::GpuPool::new(&device, &queue)?;
/// let x = pool.copied(&[1.0_f32, 2.0, 3.0, 4.0])?;
/// x.slice(2..)?.write(&[30.0, 40.0])?;
/// assert_eq!(x.read()?, [1.0, 2.0, 30.0, 40.0]);
/// # Ok::<(), tensorpool::wgpu_31::GpuError>(())
/// ```
#[derive(Clone)]
pub struct GpuTensor<T: Pod = f32> {
    region: Region,
    len: usize,
    element: PhantomData<fn() -> T>,
}

/// A [`GpuTensor`] or a [`Temp`](super::Temp) of any element type, or a [`ShaderPool`](super::ShaderPool),
/// so that one list can name several.
pub trait AnyTensor: sealed::Sealed {
    /// The size of its elements together, as for the output of an operation on any tensor.
    fn byte_len(&self) -> u64 {
        self.region().bytes
    }
}

/// A [`GpuTensor`] or a [`Temp`](super::Temp) whose elements are `T`.
pub trait TensorOf<T: Pod>: AnyTensor + sealed::Typed<T> {}

impl<T: Pod, X: AnyTensor + sealed::Typed<T>> TensorOf<T> for X {}

pub(super) mod sealed {
    pub trait Typed<T> {
        fn element_count(&self) -> usize;
    }

    pub trait Sealed: Send + Sync {
        fn region(&self) -> &super::Region;
    }
}

impl<T: Pod> AnyTensor for GpuTensor<T> {}

impl<T: Pod> sealed::Sealed for GpuTensor<T> {
    fn region(&self) -> &Region {
        &self.region
    }
}

impl<T: Pod> sealed::Typed<T> for GpuTensor<T> {
    fn element_count(&self) -> usize {
        self.len
    }
}

/// The size of `len` elements. A device may hold more than the host can address.
#[inline]
pub(super) fn bytes_of<T>(len: usize) -> Result<u64, AllocError> {
    (len as u64).checked_mul(size_of::<T>() as u64).ok_or(AllocError::Overflow)
}

impl<T: Pod> GpuTensor<T> {
    #[inline]
    pub(super) fn new(region: Region, len: usize) -> Self {
        Self { region, len, element: PhantomData }
    }

    /// The elements that fit in `region`. It keeps the rest as padding.
    #[inline]
    pub(super) fn filling(mut region: Region) -> Self {
        let element_bytes = size_of::<T>() as u64;
        let len = region.bytes.checked_div(element_bytes).unwrap_or(0).min(usize::MAX as u64);
        region.bytes = len * element_bytes;
        Self::new(region, len as usize)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the tensor starts in its buffer, in bytes.
    pub fn offset(&self) -> u64 {
        self.region.location().map_or(0, |location| location.offset)
    }

    /// Whether both tensors lie in one wgpu buffer.
    pub fn shares_buffer(&self, other: &dyn AnyTensor) -> bool {
        self.region.buffer_id().is_some_and(|id| Some(id) == other.region().buffer_id())
    }

    /// A handle to some of the elements, which keeps the whole allocation alive.
    ///
    /// # Errors
    ///
    /// [`GpuError::OutOfBounds`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, GpuError> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(&before) => before.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        match (start, end) {
            (Some(start), Some(end)) if start <= end && end <= self.len => {
                let start_bytes = bytes_of::<T>(start)?;
                let end_bytes = bytes_of::<T>(end)?;
                let region = self.region.part(start_bytes, end_bytes - start_bytes);
                Ok(Self::new(region, end - start))
            }
            _ => Err(GpuError::OutOfBounds {
                start: start.unwrap_or(usize::MAX),
                end: end.unwrap_or(usize::MAX),
                len: self.len,
            }),
        }
    }

    /// A handle to the same bytes, as elements of another type.
    ///
    /// ```
    /// # let (device, queue) = testkit::gpu::noop(32);
    /// let pool = tensorpool::wgpu_31::GpuPool::new(&device, &queue)?;
    /// assert_eq!(pool.copied(&[1.0_f32])?.cast::<u32>()?.read()?, [0x3F80_0000]);
    /// # Ok::<(), tensorpool::wgpu_31::GpuError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`GpuError::Cast`].
    pub fn cast<U: Pod>(&self) -> Result<GpuTensor<U>, GpuError> {
        let bytes = self.region.bytes;
        let element_bytes = size_of::<U>() as u64;
        if !bytes.is_multiple_of(element_bytes) {
            return Err(GpuError::Cast { bytes, element_bytes });
        }
        let len = bytes.checked_div(element_bytes).unwrap_or(0);
        let len = usize::try_from(len).map_err(|_| AllocError::Overflow)?;
        Ok(GpuTensor::new(self.region.clone(), len))
    }

    /// Uploads `values`, for whatever is recorded afterwards. Between recorded commands that name the tensor, use
    /// [`Encoder::write`](super::Encoder::write).
    ///
    /// More than 16 MiB go in pieces, and natively the call then waits for the device between them.
    ///
    /// # Errors
    ///
    /// [`GpuError::OutOfOrder`] if an encoder that is not yet submitted names these elements;
    /// [`GpuError::LengthMismatch`], [`GpuError::Misaligned`] or [`GpuError::DeviceLost`].
    pub fn write(&self, values: &[T]) -> Result<(), GpuError> {
        check_lengths(self.region.bytes, size_of_val(values) as u64)?;
        self.region.write(bytemuck::cast_slice(values))
    }

    /// Sets every element to zero, in the same order as a [`write`](Self::write).
    ///
    /// # Errors
    ///
    /// As there.
    pub fn zero(&self) -> Result<(), GpuError> {
        self.region.clear()
    }

    /// Waits for all that was submitted so far, and returns the elements.
    ///
    /// # Errors
    ///
    /// [`GpuError::OutOfOrder`] if an encoder that is not yet submitted writes to these elements;
    /// [`GpuError::Misaligned`], [`GpuError::DeviceLost`], or [`GpuError::Alloc`] if there is no
    /// memory to copy them to.
    #[cfg(not(target_family = "wasm"))]
    pub fn read(&self) -> Result<Vec<T>, GpuError> {
        self.read_async().wait()
    }

    /// Like [`read`](Self::read), without blocking. The copy is submitted at once, and the future
    /// completes on any executor, whether or not the device is polled.
    pub fn read_async(&self) -> ReadBack<T> {
        ReadBack::start(&self.region, self.len)
    }
}

/// An empty tensor that every pool accepts.
impl<T: Pod> Default for GpuTensor<T> {
    fn default() -> Self {
        Self::new(Region::default(), 0)
    }
}

impl<T: Pod> fmt::Debug for GpuTensor<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuTensor").field("offset", &self.offset()).field("len", &self.len).finish()
    }
}
