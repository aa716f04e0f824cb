//! A buffer that grows its quota when it needs more.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    time::Duration,
};

use bytemuck::Pod;

use super::{
    buffer::{Buffer, size_of_slice},
    quota::Quota,
    waiting::block_on,
};
use crate::{
    base::{
        error::{AllocError, Limit},
        settings::quota_step_bytes,
    },
    pool::Waiting,
    storage::AnyHost,
};

/// A [`Buffer`] in a [growing quota](crate::Pool::growing_quota), written as a `Vec` is. It uses what the quota has
/// to spare, and then waits for the quota to [grow](Quota::grow), by at least a sixteenth.
///
/// A call fails only if the quota would pass its maximum, or the system has no memory. After an error, or if a future
/// is dropped, the elements are unchanged.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), tensorpool::AllocError> {
/// let pool = tensorpool::Pool::builder().max_bytes(64 << 20).build()?;
/// let quota = pool.growing_quota(0, 16 << 20).await?;
/// let mut keys = quota.growing_buffer::<f32>()?;
/// for token in 0..100 {
///     keys.extend_from_slice(&[token as f32; 1024]).await?;
/// }
/// assert!(keys.len() == 100 * 1024 && quota.size_bytes() < 512 << 10);
/// # Ok(())
/// # }
/// ```
pub struct GrowingBuffer<T: Pod = f32> {
    /// First, so that it is freed before the quota may end.
    buffer: Buffer<T>,
    quota: Quota,
}

impl Quota {
    /// An empty buffer that grows this quota as needed, and keeps it from ending.
    ///
    /// # Errors
    ///
    /// [`AllocError::Alignment`] if no buffer can have the alignment of `T`.
    pub fn growing_buffer<T: Pod>(&self) -> Result<GrowingBuffer<T>, AllocError> {
        Ok(GrowingBuffer { buffer: self.with_capacity(0)?, quota: self.clone() })
    }
}

/// These wait as a future.
impl<T: Pod> GrowingBuffer<T> {
    /// Makes room for `additional` more elements.
    ///
    /// # Errors
    ///
    /// See [`GrowingBuffer`].
    pub async fn reserve(&mut self, additional: usize) -> Result<(), AllocError> {
        while let Some(growth) = self.reserve_within_quota(additional)? {
            growth.await?;
        }
        Ok(())
    }

    /// Appends `value`.
    ///
    /// # Errors
    ///
    /// See [`GrowingBuffer`].
    pub async fn push(&mut self, value: T) -> Result<(), AllocError> {
        self.reserve(1).await?;
        self.buffer.try_push(value)
    }

    /// Appends `values`.
    ///
    /// # Errors
    ///
    /// See [`GrowingBuffer`].
    pub async fn extend_from_slice(&mut self, values: &[T]) -> Result<(), AllocError> {
        self.reserve(values.len()).await?;
        self.buffer.extend_from_slice(values)
    }

    /// Changes the length to `len`, and fills any new elements with `value`.
    ///
    /// # Errors
    ///
    /// See [`GrowingBuffer`].
    pub async fn resize(&mut self, len: usize, value: T) -> Result<(), AllocError> {
        self.reserve(len.saturating_sub(self.len())).await?;
        self.buffer.resize(len, value)
    }
}

/// These block the thread for as long as it takes, so they are not for a task.
impl<T: Pod> GrowingBuffer<T> {
    /// Like [`reserve`](Self::reserve).
    ///
    /// # Errors
    ///
    /// See [`GrowingBuffer`].
    pub fn reserve_blocking(&mut self, additional: usize) -> Result<(), AllocError> {
        while let Some(growth) = self.reserve_within_quota(additional)? {
            block_on(growth, Duration::MAX)?;
        }
        Ok(())
    }

    /// Like [`push`](Self::push).
    ///
    /// # Errors
    ///
    /// See [`GrowingBuffer`].
    pub fn push_blocking(&mut self, value: T) -> Result<(), AllocError> {
        self.reserve_blocking(1)?;
        self.buffer.try_push(value)
    }

    /// Like [`extend_from_slice`](Self::extend_from_slice).
    ///
    /// # Errors
    ///
    /// See [`GrowingBuffer`].
    pub fn extend_from_slice_blocking(&mut self, values: &[T]) -> Result<(), AllocError> {
        self.reserve_blocking(values.len())?;
        self.buffer.extend_from_slice(values)
    }

    /// Like [`resize`](Self::resize).
    ///
    /// # Errors
    ///
    /// See [`GrowingBuffer`].
    pub fn resize_blocking(&mut self, len: usize, value: T) -> Result<(), AllocError> {
        self.reserve_blocking(len.saturating_sub(self.len()))?;
        self.buffer.resize(len, value)
    }
}

/// These never wait.
impl<T: Pod> GrowingBuffer<T> {
    /// How many elements it can hold before it must grow.
    pub fn capacity(&self) -> usize {
        self.buffer.capacity()
    }

    /// Keeps only the first `len` elements, and all its capacity.
    pub fn truncate(&mut self, len: usize) {
        self.buffer.truncate(len);
    }

    /// Gives the capacity beyond its length back to the quota.
    pub fn shrink_to_fit(&mut self) {
        self.buffer.shrink_to_fit();
    }

    /// The plain buffer, which does not keep the quota from ending.
    pub fn into_buffer(self) -> Buffer<T> {
        self.buffer
    }

    /// Makes room for `additional` elements, or returns the growth of the quota that must come first.
    fn reserve_within_quota(
        &mut self,
        additional: usize,
    ) -> Result<Option<Waiting<AnyHost>>, AllocError> {
        if additional <= self.capacity() - self.len() {
            return Ok(None);
        }
        let (quota, handle) = (&self.quota, &self.quota.0.0);
        let len = self.len().checked_add(additional).ok_or(AllocError::Overflow)?;
        let cost_bytes = quota.cost_of(size_of_slice::<T>(len)?);
        if cost_bytes > quota.max_bytes() {
            return Err(handle.above_quota_maximum(cost_bytes));
        }
        // A small buffer shares its page, and so cannot count on it.
        let (capacity_bytes, page_bytes) = (size_of_slice::<T>(self.capacity())?, quota.cost_of(1));
        let has_own_pages = capacity_bytes > page_bytes / 2;
        let own_bytes = if has_own_pages { quota.cost_of(capacity_bytes) } else { 0 };
        let can_grow = || quota.size_bytes() < quota.max_bytes();
        let could_grow = can_grow();
        let missing_bytes = cost_bytes.saturating_sub(own_bytes + handle.quota_unused_bytes());
        let step_bytes = quota.cost_of(quota_step_bytes(quota.size_bytes()).max(1));
        if missing_bytes > 0 && could_grow {
            return Ok(Some(Waiting::growth_up_to(handle, missing_bytes.max(step_bytes))));
        }
        match self.buffer.try_reserve(additional) {
            Ok(()) => Ok(None),
            // Another buffer of the quota has taken the room, or this one needs more while it moves. Another thread
            // may also have resized the quota meanwhile.
            Err(AllocError::BudgetExhausted { shortage, .. })
                if shortage.limit == Limit::Quota && (could_grow || can_grow()) =>
            {
                Ok(Some(Waiting::growth_up_to(handle, step_bytes)))
            }
            Err(error) => Err(error),
        }
    }
}

impl<T: Pod> Deref for GrowingBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.buffer
    }
}

impl<T: Pod> DerefMut for GrowingBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.buffer
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for GrowingBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.buffer.fmt(f)
    }
}
