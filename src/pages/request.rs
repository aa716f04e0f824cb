//! How far a request for pages may go, and the answers that it can get.

use super::run::Run;
use crate::base::error::{AllocError, StorageErrorKind};

/// How far a request may go for pages. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    /// Idle pages. This never calls the storage.
    Idle,
    /// New memory in the request's own arena.
    New,
    /// Any pages in any arena, for when memory is short.
    Any,
}

/// Some memory, and what it took to get it.
pub(crate) struct Grant<T = Run> {
    pub(crate) memory: T,
    /// It is zero from this offset on.
    pub(crate) dirty_bytes: u64,
    /// Whether the reserved bytes had to grow.
    pub(crate) missed: bool,
}

impl<T> Grant<T> {
    pub(crate) fn reused(memory: T) -> Self {
        Self { memory, dirty_bytes: u64::MAX, missed: false }
    }
}

/// Why there is no memory.
#[derive(Debug, Clone)]
pub(crate) enum Refusal {
    /// The source has none that suits.
    NotFound,
    /// The budget has no room.
    Budget,
    /// The cap of the child or the quota with this number.
    Cap(u32),
    Failed(AllocError),
}

impl<E: Into<AllocError>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Refusal {
    /// Whether another source, a smaller request or the same after a release could fare better.
    pub(crate) fn is_shortage(&self) -> bool {
        match self {
            Self::NotFound | Self::Budget | Self::Cap(_) => true,
            Self::Failed(AllocError::Storage(error)) => {
                error.kind() == StorageErrorKind::OutOfMemory
            }
            Self::Failed(_) => false,
        }
    }
}
