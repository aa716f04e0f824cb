//! The methods that can move a buffer.

#![allow(unsafe_code)]

use std::{borrow::Borrow, io};

use bytemuck::Pod;

use super::buffer::{Buffer, size_of_slice};
use crate::{
    base::{error::AllocError, sanitizer},
    pool::Lease,
    storage::AnyHost,
};

impl<T: Pod> Buffer<T> {
    /// Makes room for `additional` more elements, in the pool, child or quota that the buffer came from.
    ///
    /// It grows in place where it can, and takes up to a quarter more than is needed if that fits, so
    /// growing in small steps is amortised O(1). In a quota it takes nothing to spare.
    ///
    /// The old and the new memory are not both counted, except for a buffer of up to 64 KiB when the
    /// budget is full, for one aligned to more than a page, and on a storage of your own. In a quota, one
    /// from [`with_capacity`](crate::Pool::with_capacity) can always grow to the quota's size.
    ///
    /// ```
    /// let pool = tensorpool::Pool::builder().max_bytes(8 << 20).build()?;
    /// let mut cache = pool.with_capacity::<f32>(1024)?;
    /// while cache.try_reserve(1024).is_ok() {
    ///     cache.extend_from_slice(&[1.0; 1024])?;
    /// }
    /// assert_eq!(cache.len(), 2 << 20);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As a request to the [`Pool`](crate::Pool). The buffer is then unchanged.
    #[inline]
    pub fn try_reserve(&mut self, additional: usize) -> Result<(), AllocError> {
        if additional <= self.capacity() - self.len {
            return Ok(());
        }
        self.grow(additional).map(drop)
    }

    /// Returns the old memory, if the elements were copied from it.
    #[cold]
    pub(super) fn grow(&mut self, additional: usize) -> Result<Option<Buffer<u8>>, AllocError> {
        let bytes =
            size_of_slice::<T>(self.len.checked_add(additional).ok_or(AllocError::Overflow)?)?;
        let old = self.lease.grow(self.used_bytes(), bytes)?;
        Ok(self.after_resize(old))
    }

    /// Gives back the capacity beyond the length, but for rounding. A large buffer stays in place.
    ///
    /// ```
    /// let mut tokens = tensorpool::Pool::new().with_capacity::<u32>(1 << 20)?;
    /// tokens.try_push(101)?;
    /// tokens.shrink_to_fit();
    /// assert_eq!(tokens.capacity(), 16);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    pub fn shrink_to_fit(&mut self) {
        self.shrink();
    }

    /// Returns the old memory, if the elements were copied from it.
    pub(super) fn shrink(&mut self) -> Option<Buffer<u8>> {
        sanitizer::poison(self.lease.address(), self.lease.capacity() as usize);
        sanitizer::unpoison(self.lease.address(), self.used_bytes() as usize);
        let old = self.lease.shrink(self.used_bytes());
        self.after_resize(old)
    }

    fn after_resize(&self, old: Option<Lease<AnyHost>>) -> Option<Buffer<u8>> {
        sanitizer::unpoison(self.lease.address(), self.lease.capacity() as usize);
        // SAFETY: it shows no element.
        old.map(|old| unsafe { Buffer::from_lease(old, 0) })
    }

    fn used_bytes(&self) -> u64 {
        (self.len * size_of::<T>()) as u64
    }

    /// Appends `value`, after [`try_reserve`](Self::try_reserve).
    ///
    /// # Errors
    ///
    /// As there.
    #[inline]
    pub fn try_push(&mut self, value: T) -> Result<(), AllocError> {
        self.try_extend([value])
    }

    /// Appends `values`, with [`try_reserve`](Self::try_reserve) as needed.
    ///
    /// ```
    /// let mut squares = tensorpool::Pool::new().with_capacity::<u32>(0)?;
    /// squares.try_extend((1..4).map(|x| x * x))?;
    /// squares.try_extend(&[16, 25])?;
    /// assert_eq!(squares, [1, 4, 9, 16, 25]);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As there. The buffer then has the elements that it had before.
    #[inline]
    pub fn try_extend(
        &mut self,
        values: impl IntoIterator<Item: Borrow<T>>,
    ) -> Result<(), AllocError> {
        let (old_len, mut values) = (self.len, values.into_iter());
        while let Some(first) = values.next() {
            let wanted = values.size_hint().0.saturating_add(1);
            self.try_reserve(wanted).inspect_err(|_| self.len = old_len)?;
            let (start, mut len) = (self.lease.address().cast::<T>(), self.len);
            let mut append = |value: &T| {
                // SAFETY: the reservation bounds the first call, and the loop below the others.
                unsafe { start.add(len).write(*value) };
                len += 1;
            };
            append(first.borrow());
            // `take` would leave the bound to the caller's iterator, which safe code can make ignore it.
            for _ in self.len + 1..self.capacity() {
                let Some(value) = values.next() else { break };
                append(value.borrow());
            }
            self.len = len;
            // The iterator has ended, and may yield more if it is asked again.
            if len < self.capacity() {
                break;
            }
        }
        Ok(())
    }
}

/// Appends, after [`try_reserve`](Buffer::try_reserve). A write is whole or has no effect.
impl io::Write for Buffer<u8> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.try_reserve(bytes.len())?;
        self.extend_from_slice(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
