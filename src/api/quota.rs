//! Bytes set aside for one job, and changing how many.

use std::{ops::Deref, time::Duration};

use super::{offset_pool::OffsetPool, pool::Pool, waiting::block_and_flush};
use crate::{
    base::error::AllocError,
    pool::{Handle, Waiting},
    storage::{AnyHost, Storage},
};

/// Bytes of a budget, set aside for one job. It derefs to a pool of its own, on the same memory.
///
/// Requests through it are never refused while their [costs](Pool::cost_of) together fit its size, whatever
/// other threads do. Small buffers share pages, so more of those may fit. To keep this promise a request may
/// wait for a thread that is in the middle of an operation, and so may resizing or dropping the quota. Only the
/// system itself can still refuse, or a storage of your own that takes back only whole segments.
///
/// The bytes return when the quota, its clones, and the children and quotas made from it are all gone. A buffer
/// that outlives them counts against the quota's parent from then on, and can be refused when it grows.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), tensorpool::AllocError> {
/// let pool = tensorpool::Pool::builder().max_bytes(8 << 20).build()?;
/// let quota = pool.quota(pool.cost_of(6 << 20)).await?;
/// assert!(pool.scratch_of::<u8>(3 << 20).is_err() && pool.try_quota(3 << 20).is_err());
/// let answer = quota.zeroed_of::<u8>(1 << 20)?;
/// drop(quota);
/// pool.try_quota(7 << 20)?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Quota<P = Pool>(pub(crate) P);

impl<P> Deref for Quota<P> {
    type Target = P;

    #[inline(always)]
    fn deref(&self) -> &P {
        &self.0
    }
}

/// Any of the types that a [`Quota`] can be of.
pub(crate) trait AnyPool {
    type Storage: Storage;
    /// How often a blocked thread must flush the storage, if that frees memory only then.
    const FLUSH_PERIOD: Option<Duration> = None;

    fn handle(&self) -> &Handle<Self::Storage>;
}

impl AnyPool for Pool {
    type Storage = AnyHost;

    fn handle(&self) -> &Handle<AnyHost> {
        &self.0
    }
}

impl<S: Storage> AnyPool for OffsetPool<S> {
    type Storage = S;

    fn handle(&self) -> &Handle<S> {
        &self.0
    }
}

#[expect(private_bounds, reason = "every pool that gives quotas has the trait")]
impl<P: AnyPool> Quota<P> {
    /// The bytes that are set aside now.
    pub fn size_bytes(&self) -> u64 {
        self.0.handle().quota_bytes()
    }

    /// The size that [`grow`](Self::grow) can reach. For a fixed quota, that is its size.
    pub fn max_bytes(&self) -> u64 {
        self.0.handle().quota_max_bytes()
    }

    /// Waits until `bytes` more can be set aside, within the maximum of a
    /// [`growing_quota`](Pool::growing_quota).
    ///
    /// It waits only while other jobs hold the memory, and goes before any request for a new quota. If the
    /// future is dropped, the quota stays as it was.
    ///
    /// Grow in steps of about a sixteenth, as a [`GrowingBuffer`](crate::GrowingBuffer) does. Jobs that have nothing to
    /// spare all stop at once when the budget is full.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), tensorpool::AllocError> {
    /// let pool = tensorpool::Pool::builder().max_bytes(8 << 20).build()?;
    /// let quota = pool.growing_quota(0, 4 << 20).await?;
    /// quota.grow(pool.cost_of(1_000_000)).await?;
    /// let logits = quota.zeroed(250_000)?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`AllocError::TooLarge`], at once, if the quota would pass its maximum.
    pub fn grow(&self, bytes: u64) -> impl Future<Output = Result<(), AllocError>> + Send + use<P> {
        let waiting = Waiting::growth(self.0.handle(), bytes);
        async move { waiting.await.map(drop) }
    }

    /// Like [`grow`](Self::grow), but it blocks the thread as [`Pool::quota_blocking`] does.
    ///
    /// # Errors
    ///
    /// As there, and [`AllocError::BudgetExhausted`] after `timeout`.
    pub fn grow_blocking(&self, bytes: u64, timeout: Duration) -> Result<(), AllocError> {
        block_and_flush(Waiting::growth(self.0.handle(), bytes), timeout, P::FLUSH_PERIOD).map(drop)
    }

    /// Sets `bytes` more aside, if it need not wait. This can take any quota, even a fixed one, past its maximum.
    ///
    /// ```
    /// let pool = tensorpool::Pool::builder().max_bytes(8 << 20).build()?;
    /// let quota = pool.try_quota(1 << 20)?;
    /// quota.try_grow(7 << 20)?;
    /// assert!(quota.try_grow(1).is_err() && quota.size_bytes() == 8 << 20);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`AllocError::BudgetExhausted`] if there is no room, or other quotas are waiting for it.
    /// [`AllocError::TooLarge`] if it would pass its maximum while a clone waits to grow.
    pub fn try_grow(&self, bytes: u64) -> Result<(), AllocError> {
        self.0.handle().try_grow_quota(bytes)
    }

    /// Gives back up to `bytes` that its buffers do not use, and returns how many. A growing quota keeps its
    /// maximum.
    ///
    /// ```
    /// let pool = tensorpool::Pool::builder().max_bytes(8 << 20).build()?;
    /// let quota = pool.try_quota(8 << 20)?;
    /// let cache = quota.zeroed_of::<u8>(1 << 20)?;
    /// assert_eq!(quota.shrink(u64::MAX), 7 << 20);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    pub fn shrink(&self, bytes: u64) -> u64 {
        self.0.handle().shrink_quota(bytes)
    }
}
