//! Why a request on a device failed.

use std::{error::Error, fmt};

use crate::base::error::{AllocError, StorageErrorKind};

/// Why an operation on a device failed. Pools and tensors stay usable after any of these.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GpuError {
    /// The settings, the budget, a device limit or the device's memory did not allow it.
    Alloc(AllocError),
    /// The device is gone.
    DeviceLost,
    /// The tensor belongs to neither this pool nor a sibling.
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
    /// The call would run before commands that were recorded earlier on the same tensor, and are not yet submitted.
    /// The text says what to call instead.
    OutOfOrder(&'static str),
    /// wgpu cannot bind an empty tensor.
    #[non_exhaustive]
    EmptyBinding {
        /// The number of the binding.
        binding: u32,
    },
    /// wgpu rejected a command or a bind group, with this message.
    Rejected(String),
    /// The [`Temp`](super::Temp) was used outside its own encoder before that was submitted.
    Unsubmitted,
    /// No command has written to the [`Temp`](super::Temp).
    Unwritten,
    /// wgpu does not let one dispatch read from a buffer and write to it.
    #[non_exhaustive]
    SharedBuffer {
        /// The number of the binding that is read.
        read: u32,
        /// The number of the binding that is written.
        written: u32,
    },
    /// The tensor's bytes are not a whole number of the other type's elements.
    #[non_exhaustive]
    Cast {
        /// The size of the tensor.
        bytes: u64,
        /// The size of one such element.
        element_bytes: u64,
    },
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
            Self::ForeignHandle => f.write_str("the tensor is from another pool"),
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
            Self::OutOfOrder(advice) => f.write_str(advice),
            Self::EmptyBinding { binding } => write!(
                f,
                "binding {binding} is an empty tensor, which wgpu cannot bind: dispatch no workgroups, \
                 or bind a tensor of one element"
            ),
            Self::Rejected(message) => write!(f, "wgpu rejected it: {message}"),
            Self::Unsubmitted => f.write_str(
                "an intermediate is only for the commands of its own encoder until that is submitted",
            ),
            Self::Unwritten => f.write_str("no command has written to the intermediate"),
            Self::SharedBuffer { read, written } => write!(
                f,
                "binding {read} is read and binding {written} is written, and they are in one buffer"
            ),
            Self::Cast { bytes, element_bytes } => {
                write!(f, "{bytes} bytes are not a whole number of {element_bytes}-byte elements")
            }
        }
    }
}

impl Error for GpuError {}

pub(super) fn check_aligned(offset: u64, alignment: u64) -> Result<u64, GpuError> {
    if !offset.is_multiple_of(alignment) {
        return Err(GpuError::Misaligned { offset, alignment });
    }
    Ok(offset)
}

pub(super) fn check_lengths(expected_bytes: u64, actual_bytes: u64) -> Result<(), GpuError> {
    if expected_bytes != actual_bytes {
        return Err(GpuError::LengthMismatch { expected_bytes, actual_bytes });
    }
    Ok(())
}
