//! The limits that every size-class pool is built with.

use crate::pages::Limits;

/// Settings for a [`Pool`](crate::Pool) or an [`OffsetPool`](crate::OffsetPool).
///
/// ```
/// let pool = tensorpool::Pool::builder().max_bytes(64 << 20).max_idle_bytes(8 << 20).build()?;
/// assert!(pool.zeroed(100 << 20).is_err());
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PoolBuilder {
    pub(super) limits: Limits,
}

impl PoolBuilder {
    /// Sets the budget: reserved bytes never exceed it. By default there is none.
    ///
    /// Memory is reserved in pages of usually 4 KiB, and each size class in use holds a slab of up to
    /// 64 KiB. So allow a megabyte or so beyond the live bytes if small buffers come in many sizes.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.limits.max_bytes = Some(bytes);
        self
    }

    /// Releases idle pages above `bytes` as they are freed. By default they stay until a trim.
    ///
    /// What threads keep for reuse counts toward the cap. Free blocks in slabs that are partly in use
    /// cannot be released, and an eager storage gets back only whole segments.
    pub fn max_idle_bytes(mut self, bytes: u64) -> Self {
        self.limits.max_idle_bytes = Some(bytes);
        self
    }
}
