//! Why a request failed.

use alloc::{borrow::Cow, boxed::Box, string::String};
use core::{error::Error, fmt};

/// Why a pool could not be built or a request could not be served.
///
/// The pool stays whole after any of these.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllocError {
    /// The size in bytes does not fit the address space.
    Overflow,
    /// The alignment is coarser than any buffer can have.
    #[non_exhaustive]
    Alignment {
        /// The alignment that was asked for, in bytes.
        required: usize,
        /// The coarsest alignment of a buffer, in bytes.
        supported: usize,
    },
    /// No pool can have these settings; the text names the one at fault.
    InvalidConfig(&'static str),
    /// The request does not fit the budget, a child's cap or a quota, even after idle memory was
    /// recovered. The figures are those of that limit.
    #[non_exhaustive]
    BudgetExhausted {
        /// What was asked for.
        requested_bytes: u64,
        /// What live buffers had asked for at the time.
        live_bytes: u64,
        /// The value of the limit.
        max_bytes: u64,
        /// Which limit it is, and where the rest of its memory was.
        shortage: Box<Shortage>,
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

/// The details of [`AllocError::BudgetExhausted`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// Which limit it is.
    pub limit: Limit,
    /// What the request would have counted for. If that is above the limit, it can never fit.
    pub cost_bytes: u64,
    /// What rounding had added to the live buffers.
    pub padding_bytes: u64,
    /// Free memory that could not be released, for lying in a slab or a segment with live buffers.
    pub pinned_bytes: u64,
    /// Free memory that could not be released because the system had begun to refuse `membarrier`, without which
    /// no thread can empty the cache of another. `pinned_bytes` is then counted here.
    pub unreachable_bytes: u64,
    /// What the pool's own bookkeeping had taken of the budget.
    pub metadata_bytes: u64,
    /// What quotas had set aside, with their live buffers.
    pub set_aside_bytes: u64,
    /// What was held back so that growing quotas can reach their maximums.
    pub held_back_bytes: u64,
    /// What the minimums of children had set aside, with their live buffers and quotas.
    pub minimum_bytes: u64,
    /// If the limit is a growing quota, how far it could still have grown.
    pub growth_bytes: u64,
    /// For a quota, how many others were waiting.
    pub waiting_quotas: u64,
}

/// The limit that refused a request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// The pool's budget.
    Budget,
    /// The cap of the child with this name.
    Child(String),
    /// The size of a quota.
    Quota,
}

impl AllocError {
    /// Whether the same request could succeed once other buffers or quotas are gone.
    ///
    /// ```
    /// # #[cfg(feature = "std")] {
    /// let pool = tensorpool::Pool::builder().max_bytes(4 << 20).build().unwrap();
    /// let held = pool.scratch(1 << 20).unwrap();
    /// assert!(pool.scratch(1).unwrap_err().can_retry());
    /// assert!(!pool.scratch(2 << 20).unwrap_err().can_retry());
    /// # }
    /// ```
    pub fn can_retry(&self) -> bool {
        match self {
            Self::BudgetExhausted { shortage, max_bytes, .. } => shortage.cost_bytes <= *max_bytes,
            Self::Storage(error) => error.kind == StorageErrorKind::OutOfMemory,
            _ => false,
        }
    }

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
                "asked for an alignment of {required} bytes, but the coarsest is {supported}"
            ),
            Self::InvalidConfig(cause) => write!(f, "invalid configuration: {cause}"),
            &Self::BudgetExhausted { requested_bytes, live_bytes, max_bytes, ref shortage } => {
                let Shortage {
                    ref limit,
                    cost_bytes,
                    padding_bytes,
                    pinned_bytes,
                    unreachable_bytes,
                    metadata_bytes,
                    set_aside_bytes,
                    held_back_bytes,
                    minimum_bytes,
                    growth_bytes,
                    waiting_quotas,
                } = **shortage;
                write!(
                    f,
                    "budget exhausted: asked for {requested_bytes} bytes \
                     with {live_bytes} live and a limit of {max_bytes}"
                )?;
                match limit {
                    Limit::Budget => {}
                    Limit::Child(name) => write!(f, " on the child {name:?}")?,
                    Limit::Quota => f.write_str(" on a quota")?,
                }
                if growth_bytes > 0 {
                    return write!(f, ", which must first grow, as it can by {growth_bytes}");
                }
                if cost_bytes > max_bytes {
                    return write!(f, "; it counts for {cost_bytes}, and can never fit");
                }
                if live_bytes.saturating_add(requested_bytes) > max_bytes {
                    return Ok(());
                }
                let rest = [
                    (cost_bytes.saturating_sub(requested_bytes), "are the request's rounding"),
                    (padding_bytes, "pad the live buffers"),
                    (pinned_bytes, "are free but pinned by live buffers beside them"),
                    (
                        unreachable_bytes,
                        "are free but in other threads' caches, since `membarrier` fails",
                    ),
                    (metadata_bytes, "are the pool's bookkeeping"),
                    (set_aside_bytes, "are set aside for quotas"),
                    (held_back_bytes, "are held back for growing quotas"),
                    (minimum_bytes, "are set aside for minimums"),
                    (waiting_quotas, "other quota(s) wait"),
                ];
                for (count, what) in rest.into_iter().filter(|&(count, _)| count > 0) {
                    write!(f, "; {count} {what}")?;
                }
                Ok(())
            }
            Self::TooLarge { requested_bytes, limit, limit_bytes } => {
                write!(f, "asked for {requested_bytes} bytes, but {limit} is {limit_bytes}")
            }
            Self::Storage(error) => write!(f, "storage failed: {error}"),
        }
    }
}

impl Error for AllocError {}

/// A shortage becomes [`OutOfMemory`](std::io::ErrorKind::OutOfMemory), and keeps its cause.
#[cfg(feature = "std")]
impl From<AllocError> for std::io::Error {
    fn from(error: AllocError) -> Self {
        use std::io::ErrorKind;
        let kind = match &error {
            AllocError::Alignment { .. } | AllocError::InvalidConfig(_) => ErrorKind::InvalidInput,
            AllocError::Storage(_) if !error.can_retry() => ErrorKind::Other,
            _ => ErrorKind::OutOfMemory,
        };
        Self::new(kind, error)
    }
}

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
