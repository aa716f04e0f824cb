//! Sharing a pool's budget among children and quotas.

use std::time::Duration;

use super::{pool::Pool, quota::Quota, waiting::block_on};
use crate::{base::error::AllocError, pool::Waiting};

/// Sharing a budget.
impl Pool {
    /// A tenant: a pool on this one's memory, whose buffers and quotas together hold at most `max_bytes`.
    ///
    /// A cap sets nothing aside, so caps may add up to more than the budget. A child pays for whole pages, and
    /// its buffers of up to half a page share them. Children nest, and are cheap enough to make one for each
    /// request.
    ///
    /// No buffer ever shows bytes that another tenant wrote. The pool itself is a tenant too, and a quota
    /// belongs to the tenant that it came from.
    ///
    /// ```
    /// let pool = tensorpool::Pool::new();
    /// let tenant = pool.child("tenant-a", 1 << 20)?;
    /// let held = tenant.zeroed_of::<u8>(1 << 20)?;
    /// assert!(tenant.zeroed(1).is_err() && pool.zeroed(1).is_ok());
    /// assert_eq!(tenant.stats().live_bytes, 1 << 20);
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`AllocError::Storage`] if there is no memory for its record.
    pub fn child(&self, name: impl Into<String>, max_bytes: u64) -> Result<Self, AllocError> {
        self.child_with_minimum(name, 0, max_bytes)
    }

    /// Like [`child`](Self::child), with `min_bytes` set aside for it. It gets that much however greedy its
    /// neighbours are, and its quotas within that much wait for no other tenant.
    ///
    /// ```
    /// let pool = tensorpool::Pool::builder().max_bytes(8 << 20).build()?;
    /// let modest = pool.child_with_minimum("modest", 2 << 20, 8 << 20)?;
    /// let greedy = pool.child("greedy", 8 << 20)?;
    /// let all_it_can = greedy.try_quota(6 << 20)?;
    /// assert!(greedy.zeroed(1).is_err() && modest.try_quota(2 << 20).is_ok());
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As there; [`AllocError::BudgetExhausted`] if `min_bytes` does not fit beside the other minimums and what is
    /// in use; and [`AllocError::InvalidConfig`] if it is above `max_bytes`.
    pub fn child_with_minimum(
        &self,
        name: impl Into<String>,
        min_bytes: u64,
        max_bytes: u64,
    ) -> Result<Self, AllocError> {
        self.0.child(name.into(), min_bytes, max_bytes).map(Self)
    }

    /// The most that a request for `bytes` can count for, against a quota or a cap: whole pages.
    ///
    /// ```
    /// let pool = tensorpool::Pool::new();
    /// let quota = pool.try_quota(2 * pool.cost_of(100_000) + pool.cost_of(10))?;
    /// let held = [quota.scratch(25_000)?, quota.scratch(25_000)?, quota.scratch(2)?];
    /// assert!(quota.scratch(1).is_ok()); // It shares the page of the third.
    /// assert!(quota.scratch(1000).is_err());
    /// # Ok::<(), tensorpool::AllocError>(())
    /// ```
    pub fn cost_of(&self, bytes: u64) -> u64 {
        self.0.cost_of(bytes)
    }

    /// Waits until `bytes` can be set aside from this pool's cap and those above it.
    ///
    /// Requests are served in order within a tenant, and tenants take turns. One that would not fit even if every
    /// open quota ended lets later ones go ahead, and any other holds them back at the limit that is full.
    ///
    /// The future needs no particular runtime. It takes its place when it is first polled, and gives that up when
    /// it is dropped. Buffers outside quotas do not wait their turn.
    ///
    /// A job that holds one quota while it waits for another can deadlock. If it may need more, give it a
    /// [`growing_quota`](Self::growing_quota).
    ///
    /// # Errors
    ///
    /// [`AllocError::BudgetExhausted`], at once, if `bytes` is above one of the limits.
    pub fn quota(
        &self,
        bytes: u64,
    ) -> impl Future<Output = Result<Quota, AllocError>> + Send + use<> {
        let waiting = Waiting::fixed(&self.0, bytes);
        async move { Ok(Quota(Self(waiting.await?))) }
    }

    /// Like [`quota`](Self::quota), if it need not wait.
    ///
    /// # Errors
    ///
    /// [`AllocError::BudgetExhausted`] if there is no room, or earlier quotas are waiting for it.
    pub fn try_quota(&self, bytes: u64) -> Result<Quota, AllocError> {
        self.quota_blocking(bytes, Duration::ZERO)
    }

    /// Like [`quota`](Self::quota), but it blocks the thread. `Duration::MAX` waits for ever. On a target
    /// with only one thread, it does not wait.
    ///
    /// # Errors
    ///
    /// As there, and [`AllocError::BudgetExhausted`] after `timeout`.
    pub fn quota_blocking(&self, bytes: u64, timeout: Duration) -> Result<Quota, AllocError> {
        Ok(Quota(Self(block_on(Waiting::fixed(&self.0, bytes), timeout)?)))
    }

    /// Like [`quota`](Self::quota), for a quota that starts at `bytes` and can [grow](Quota::grow) to `max_bytes`.
    ///
    /// Growth may wait, but it is never refused and cannot deadlock. For that, each limit holds back as much as
    /// any one quota under it may still grow.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), tensorpool::AllocError> {
    /// let pool = tensorpool::Pool::builder().max_bytes(8 << 20).build()?;
    /// let first = pool.growing_quota(1 << 20, 6 << 20).await?;
    /// let second = pool.growing_quota(1 << 20, 6 << 20).await?; // Both start, though only one fits in full.
    /// first.grow(5 << 20).await?;
    /// assert!(second.try_grow(5 << 20).is_err());
    /// drop(first);
    /// second.grow(5 << 20).await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// At once: [`AllocError::BudgetExhausted`] if `max_bytes` is above one of the limits, and
    /// [`AllocError::InvalidConfig`] if it is below `bytes`.
    pub fn growing_quota(
        &self,
        bytes: u64,
        max_bytes: u64,
    ) -> impl Future<Output = Result<Quota, AllocError>> + Send + use<> {
        let waiting = Waiting::growing(&self.0, bytes, max_bytes);
        async move { Ok(Quota(Self(waiting.await?))) }
    }

    /// Like [`growing_quota`](Self::growing_quota), but it blocks the thread as
    /// [`quota_blocking`](Self::quota_blocking) does. With `Duration::ZERO` it does not wait.
    ///
    /// # Errors
    ///
    /// As there, and [`AllocError::BudgetExhausted`] after `timeout`.
    pub fn growing_quota_blocking(
        &self,
        bytes: u64,
        max_bytes: u64,
        timeout: Duration,
    ) -> Result<Quota, AllocError> {
        Ok(Quota(Self(block_on(Waiting::growing(&self.0, bytes, max_bytes), timeout)?)))
    }
}
