//! The limits that every size-class pool is built with.

use crate::{
    engine::Handle,
    error::AllocError,
    pages::Pages,
    storage::{AnyHost, HostStorage, Storage, SystemStorage},
    {OffsetPool, Pool},
};

/// Settings for a [`Pool`] or an [`OffsetPool`].
///
/// ```
/// let pool = tensorpool::Pool::builder().max_bytes(64 << 20).max_idle_bytes(8 << 20).build()?;
/// assert!(pool.zeroed(100 << 20).is_err());
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PoolBuilder {
    max_bytes: Option<u64>,
    max_idle_bytes: Option<u64>,
}

impl PoolBuilder {
    /// Sets the budget: reserved bytes never exceed it. By default there is none.
    ///
    /// Memory is reserved in pages of usually 4 KiB, and each size class in use holds a slab of up to
    /// 64 KiB. So allow a megabyte or so beyond the live bytes if small buffers come in many sizes.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.max_bytes = Some(bytes);
        self
    }

    /// Releases idle pages above `bytes` as they are freed. By default they stay until a trim.
    ///
    /// Free blocks in slabs that are partly in use cannot be released, and each thread may cache
    /// small blocks up to a sixteenth of the cap. An eager storage gets back only whole segments.
    pub fn max_idle_bytes(mut self, bytes: u64) -> Self {
        self.max_idle_bytes = Some(bytes);
        self
    }

    /// Builds a pool in the process's own memory.
    ///
    /// # Errors
    ///
    /// [`AllocError::InvalidConfig`] if the budget is less than one page of the operating system.
    pub fn build(self) -> Result<Pool, AllocError> {
        self.build_on(SystemStorage)
    }

    /// Builds a pool in the memory of `storage`.
    ///
    /// # Errors
    ///
    /// [`AllocError::InvalidConfig`] if the storage's limits are impossible or the budget holds no page.
    pub fn build_on(self, storage: impl HostStorage) -> Result<Pool, AllocError> {
        let pages = Pages::on_host(AnyHost::new(storage), self.max_bytes.unwrap_or(u64::MAX))?;
        Handle::new(pages, self.max_idle_bytes).map(Pool::from_engine)
    }

    /// Builds a pool that hands out offsets into the segments of `storage`.
    ///
    /// # Errors
    ///
    /// As [`build_on`](Self::build_on).
    pub fn build_offsets<S: Storage>(self, storage: S) -> Result<OffsetPool<S>, AllocError> {
        let pages = Pages::new(storage, self.max_bytes.unwrap_or(u64::MAX))?;
        Handle::new(pages, self.max_idle_bytes).map(OffsetPool::from_engine)
    }
}
