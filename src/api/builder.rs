//! The settings that every size-class pool is built with.

use std::time::Duration;

use crate::{
    base::error::AllocError,
    pages::{HugePages, Limits, Pages},
    pool::Handle,
    storage::Storage,
};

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
    release_after: Option<Duration>,
    max_events: Option<u64>,
}

impl PoolBuilder {
    /// Sets the budget: reserved bytes never exceed it. By default there is none.
    ///
    /// A [`Pool`](crate::Pool) then adds at most `bytes`, 3% and 4 MiB to the process's resident size. Its
    /// bookkeeping is included in that, and takes from the budget if there is a lot of it.
    ///
    /// Memory is reserved in pages of usually 4 KiB, and each size class in use holds a slab of up to
    /// 64 KiB. So allow a megabyte or so beyond the live bytes if small buffers come in many sizes.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.limits.max_bytes = Some(bytes);
        self
    }

    /// Releases idle pages above `bytes` as they are freed. By default they stay until a trim.
    ///
    /// What threads keep for reuse counts toward the cap. Free blocks in a slab that has a live buffer
    /// cannot be released, and a fully committed storage gets back only whole segments. A cap too small
    /// for two slabs, which is usually 64 KiB, may still keep two.
    pub fn max_idle_bytes(mut self, bytes: u64) -> Self {
        self.limits.max_idle_bytes = Some(bytes);
        self
    }

    /// Gives back memory that has not been needed for `period`, even while the program makes no call.
    /// It goes before twice that time has passed. By default idle memory stays until a trim.
    ///
    /// The pool starts one sleeping thread for this, which ends with the pool and may be the one to
    /// drop its storage. If the system has no thread to give, building fails with
    /// [`AllocError::Storage`]. The child of a `fork` starts its own when it first uses the pool.
    ///
    /// ```
    /// use std::time::Duration;
    ///
    /// let pool = tensorpool::Pool::builder().release_after(Duration::from_secs(10)).build()?;
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    pub fn release_after(mut self, period: Duration) -> Self {
        self.release_after = Some(period);
        self
    }

    /// Says when to ask for huge pages: by default, [`HugePages::Earned`]. It has no effect on a
    /// storage of your own.
    pub fn huge_pages(mut self, when: HugePages) -> Self {
        self.limits.huge_pages = when;
        self
    }

    /// Records the first `max_events` allocations and frees, for [`write_trace`](crate::Pool::write_trace).
    /// Each takes 16 bytes outside the budget, and every request some tens of nanoseconds more.
    pub fn record(mut self, max_events: u64) -> Self {
        self.max_events = Some(max_events);
        self
    }

    /// Makes limits count whole segments, so that quotas hold on a fully committed storage.
    #[cfg(any(feature = "wgpu-30", feature = "wgpu-31", loom))]
    pub(crate) fn count_whole_segments(mut self) -> Self {
        self.limits.counts_whole_segments = true;
        self
    }

    pub(super) fn start<S: Storage>(&self, pages: Pages<S>) -> Result<Handle<S>, AllocError> {
        let handle = Handle::new(pages, self.max_events)?;
        if let Some(period) = self.release_after {
            handle.decay_in_every_process(period)?;
        }
        Ok(handle)
    }
}
