//! Why a request on a device failed.

use std::{error::Error, fmt};

use crate::error::{AllocError, StorageErrorKind};

/// Why an operation on a device failed. Pools and tensors stay whole after any of these.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuError {
    /// The settings, the budget, a device limit or the device's memory did not allow it.
    Alloc(AllocError),
    /// The device is gone.
    DeviceLost,
    /// The tensor or bind group belongs to neither this pool nor a sibling.
    ForeignHandle,
    /// The range does not lie within the tensor.
    #[non_exhaustive]
    OutOfBounds {
        /// The first element of the range.
        start: usize,
        /// The element after its last.
        end: usize,
        /// The length of the tensor.
        len: usize,
    },
    /// Two things that must be equally long are not.
    #[non_exhaustive]
    LengthMismatch {
        /// The length of the destination.
        expected_bytes: u64,
        /// The length of what was given for it.
        actual_bytes: u64,
    },
    /// wgpu cannot copy or bind a range that starts or ends here.
    #[non_exhaustive]
    Misaligned {
        /// Where in the buffer the range starts or ends.
        offset: u64,
        /// What that must be a multiple of.
        alignment: u64,
    },
    /// The tensor cannot grow while a clone, a slice, a bind group or an encoder shares it.
    Shared,
    /// The tensors do not fit the bind group's dynamic entries; the text says how.
    DynamicMismatch(&'static str),
    /// wgpu rejected a command or a bind group, with this message.
    Rejected(String),
}

impl From<AllocError> for GpuError {
    fn from(error: AllocError) -> Self {
        match error {
            AllocError::Storage(cause) if cause.kind() == StorageErrorKind::DeviceLost => {
                Self::DeviceLost
            }
            error => Self::Alloc(error),
        }
    }
}

impl fmt::Display for GpuError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Alloc(error) => error.fmt(f),
            Self::DeviceLost => f.write_str("the device is lost"),
            Self::ForeignHandle => f.write_str("the tensor or bind group is from another pool"),
            Self::OutOfBounds { start, end, len } => {
                write!(f, "the range {start}..{end} is not within a tensor of length {len}")
            }
            Self::LengthMismatch { expected_bytes, actual_bytes } => {
                write!(f, "expected {expected_bytes} bytes, but got {actual_bytes}")
            }
            Self::Misaligned { offset, alignment } => write!(
                f,
                "the range starts or ends at byte {offset}, and wgpu needs a multiple of {alignment}"
            ),
            Self::Shared => f.write_str("the tensor cannot grow while another handle shares it"),
            Self::DynamicMismatch(cause) => write!(f, "bad dynamic offsets: {cause}"),
            Self::Rejected(message) => write!(f, "wgpu rejected it: {message}"),
        }
    }
}

impl Error for GpuError {}

pub(super) fn check_aligned(offset: u64, alignment: u64) -> Result<u64, GpuError> {
    match offset.is_multiple_of(alignment) {
        true => Ok(offset),
        false => Err(GpuError::Misaligned { offset, alignment }),
    }
}

pub(super) fn check_lengths(expected_bytes: u64, actual_bytes: u64) -> Result<(), GpuError> {
    match expected_bytes == actual_bytes {
        true => Ok(()),
        false => Err(GpuError::LengthMismatch { expected_bytes, actual_bytes }),
    }
}
