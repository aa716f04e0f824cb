//! The user's choice about huge pages.

use crate::storage::sparse;

/// When a pool asks the system for huge pages. They fault in several times as fast as small ones, but one
/// byte written makes a whole one resident: 2 MiB, where the kernel's pages are 4 KiB. Only Linux has them,
/// unless it has turned them off.
///
/// ```
/// use tensorpool::{HugePages, Pool, PoolAlloc};
///
/// static ALLOC: PoolAlloc = PoolAlloc::new().huge_pages(HugePages::Never);
/// let pool = Pool::builder().huge_pages(HugePages::Always).build()?;
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HugePages {
    /// For as long as the program writes the memory that it asks for.
    #[default]
    Earned,
    /// Wherever one fits. For programs that allocate all their buffers before they write any.
    Always,
    /// Not even where the system would use them unasked.
    Never,
}

impl HugePages {
    /// Whether a vector that has `used_bytes` at `start` should have huge pages once it has moved.
    ///
    /// # Safety
    ///
    /// The bytes are committed memory of a system's mapping, and the caller's alone.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn suits_moved_vector(self, start: *mut u8, used_bytes: u64) -> bool {
        match self {
            // SAFETY: the bytes are committed, and the caller's alone.
            Self::Earned => unsafe { sparse::is_full(start, used_bytes) },
            Self::Always => true,
            Self::Never => false,
        }
    }

    /// Whether a buffer of `bytes` that is about to be filled should have huge pages of `frame_bytes`.
    /// It needs no allowance, since none of them will be wasted.
    pub(crate) fn suits_filled_buffer(self, bytes: u64, frame_bytes: u64) -> bool {
        self != Self::Never && bytes >= frame_bytes
    }
}
