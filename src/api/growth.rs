//! Growing and shrinking a buffer.

#![allow(unsafe_code)]

use std::{borrow::Borrow, io};

use bytemuck::Pod;

use super::buffer::{Buffer, size_of_slice};
use crate::{
    base::{error::AllocError, sanitizer},
    pool::RawAllocation,
    storage::AnyHost,
};

impl<T: Pod> Buffer<T> {
    /// Makes room for `additional` more elements, in the pool, child or quota that the buffer came from.
    ///
    /// It grows in place where it can, and takes up to a quarter more than is needed if that fits, so
    /// growing in small steps is amortised O(1). In a quota it takes nothing to spare.
    ///
    /// The old and the new memory need not both fit, except for a block of the pool itself (up to 64 KiB), for a
    /// buffer that is aligned to more than a page, and on a storage of your own. So in a quota a buffer can
    /// always grow to the quota's size.
    ///
    /// ```
    /// let pool = tensorpool::Pool::builder().max_bytes(8 << 20).build()?;
    /// let mut cache = pool.with_capacity::<f32>(1024)?;
    /// while cache.try_reserve(1024).is_ok() {
    ///     cache.extend_from_slice(&[1.0; 1024])?; // has room, and so cannot fail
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
        self.grow(additional, &|old| drop(Buffer::<u8>::holding(old)))
    }

    /// If the elements are copied, the old memory goes to `free_old`.
    #[cold]
    pub(super) fn grow(
        &mut self,
        additional: usize,
        free_old: &dyn Fn(RawAllocation<AnyHost>),
    ) -> Result<(), AllocError> {
        let len = self.len.checked_add(additional).ok_or(AllocError::Overflow)?;
        let result = self.raw.grow(self.used_bytes(), size_of_slice::<T>(len)?, free_old);
        self.unpoison_capacity();
        result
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
        self.shrink(&|old| drop(Buffer::<u8>::holding(old)));
    }

    /// If the elements are copied, the old memory goes to `free_old`.
    pub(super) fn shrink(&mut self, free_old: &dyn Fn(RawAllocation<AnyHost>)) {
        sanitizer::poison(self.raw.address(), self.raw.capacity() as usize);
        sanitizer::unpoison(self.raw.address(), self.used_bytes() as usize);
        self.raw.shrink(self.used_bytes(), free_old);
        self.unpoison_capacity();
    }

    fn unpoison_capacity(&self) {
        sanitizer::unpoison(self.raw.address(), self.raw.capacity() as usize);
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
            if let Err(error) = self.try_reserve(wanted) {
                self.len = old_len;
                return Err(error);
            }
            let (start, mut len) = (self.raw.address().cast::<T>(), self.len);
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

impl Buffer<u8> {
    /// A buffer of no elements, which frees `raw` as any buffer's memory is freed.
    pub(super) fn holding(raw: RawAllocation<AnyHost>) -> Self {
        // SAFETY: it shows no element.
        unsafe { Self::from_raw(raw, 0) }
    }
}

/// Appends, after [`try_reserve`](Buffer::try_reserve). A write is whole or has no effect.
impl io::Write for Buffer<u8> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.extend_from_slice(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
