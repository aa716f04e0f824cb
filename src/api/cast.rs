//! Seeing a buffer's bytes as another element type.

#![allow(unsafe_code)]

use std::{any::type_name, error::Error, fmt};

use bytemuck::Pod;

use super::buffer::Buffer;
use crate::storage::AnyHost;

impl<T: Pod> Buffer<T> {
    /// The same bytes as elements of `U`, without a copy.
    ///
    /// ```
    /// let logits = tensorpool::Pool::new().copied(&[1.0_f32, 2.0])?;
    /// let bytes = logits.cast::<u8>()?;
    /// assert_eq!(bytes[..4], 1.0_f32.to_ne_bytes());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the bytes are no whole number of elements, or the buffer is not aligned for them. The error has
    /// the buffer.
    pub fn cast<U: Pod>(self) -> Result<Buffer<U>, CastError<T>> {
        let bytes = size_of_val(&*self);
        let cause = if align_of::<U>() > AnyHost::ALIGNMENT.max(self.raw.alignment() as usize) {
            "it is not aligned for them"
        } else if !bytes.is_multiple_of(size_of::<U>()) {
            "they are no whole number of elements"
        } else {
            let len = bytes.checked_div(size_of::<U>()).unwrap_or(0);
            // SAFETY: checked above.
            return Ok(unsafe { Buffer::from_raw(self.into_raw(), len) });
        };
        Err(CastError { buffer: self, target: type_name::<U>(), cause })
    }
}

/// Why [`Buffer::cast`] failed.
pub struct CastError<T: Pod> {
    buffer: Buffer<T>,
    target: &'static str,
    cause: &'static str,
}

impl<T: Pod> CastError<T> {
    /// The buffer, as it was.
    pub fn into_buffer(self) -> Buffer<T> {
        self.buffer
    }
}

impl<T: Pod> fmt::Display for CastError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { buffer, target, cause } = self;
        write!(f, "a buffer's {} bytes cannot be `[{target}]`: {cause}", size_of_val(&**buffer))
    }
}

impl<T: Pod> fmt::Debug for CastError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CastError").field(&self.to_string()).finish()
    }
}

impl<T: Pod> Error for CastError<T> {}
