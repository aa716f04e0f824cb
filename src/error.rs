//! Why a request failed.

use alloc::borrow::Cow;
use core::{error::Error, fmt};

/// Why a pool could not be built or a request could not be served.
///
/// The pool stays whole after any of these.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllocError {
    /// The size in bytes does not fit the address space.
    Overflow,
    /// The element type needs a coarser alignment than buffers have.
    #[non_exhaustive]
    Alignment {
        /// The alignment of the element type, in bytes.
        required: usize,
        /// The alignment of every buffer, in bytes.
        supported: usize,
    },
    /// No pool can have these settings; the text names the one at fault.
    InvalidConfig(&'static str),
    /// The request does not fit the budget, even after idle memory was recovered.
    #[non_exhaustive]
    BudgetExhausted {
        /// What was asked for.
        requested_bytes: u64,
        /// What live buffers had asked for at the time.
        live_bytes: u64,
        /// The budget.
        max_bytes: u64,
    },
    /// The request is larger than a fixed limit allows.
    #[non_exhaustive]
    TooLarge {
        /// What was asked for.
        requested_bytes: u64,
        /// The name of the limit, for people to read: the wording may change.
        limit: &'static str,
        /// The value of the limit.
        limit_bytes: u64,
    },
    /// The storage failed, or there was no memory for the pool's own bookkeeping.
    Storage(StorageError),
}

impl AllocError {
    pub(crate) const NO_METADATA: Self = Self::Storage(StorageError::fixed(
        StorageErrorKind::OutOfMemory,
        "no heap memory for the pool's metadata",
    ));
}

impl fmt::Display for AllocError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Overflow => f.write_str("the size in bytes overflows the address space"),
            Self::Alignment { required, supported } => write!(
                f,
                "the element type is aligned to {required} bytes, and buffers only to {supported}"
            ),
            Self::InvalidConfig(cause) => write!(f, "invalid configuration: {cause}"),
            Self::BudgetExhausted { requested_bytes, live_bytes, max_bytes } => write!(
                f,
                "budget exhausted: asked for {requested_bytes} bytes \
                 with {live_bytes} live and a limit of {max_bytes}"
            ),
            Self::TooLarge { requested_bytes, limit, limit_bytes } => {
                write!(f, "asked for {requested_bytes} bytes, but {limit} is {limit_bytes}")
            }
            Self::Storage(error) => write!(f, "storage failed: {error}"),
        }
    }
}

impl Error for AllocError {}

impl From<StorageError> for AllocError {
    fn from(error: StorageError) -> Self {
        Self::Storage(error)
    }
}

/// A failure of the memory behind a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StorageError {
    kind: StorageErrorKind,
    message: Cow<'static, str>,
}

/// The kinds of [`StorageError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StorageErrorKind {
    /// Memory or address space ran out. The pool tries again with less.
    OutOfMemory,
    /// The device is gone.
    DeviceLost,
    /// Any other failure.
    Other,
}

impl StorageError {
    /// An error of `kind`, described by `message`.
    pub fn new(kind: StorageErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) const fn fixed(kind: StorageErrorKind, message: &'static str) -> Self {
        Self { kind, message: Cow::Borrowed(message) }
    }

    /// What kind of failure this is.
    pub fn kind(&self) -> StorageErrorKind {
        self.kind
    }
}

impl fmt::Display for StorageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for StorageError {}
