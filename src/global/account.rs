//! Children and quotas of a global allocator, and running work in them.

use std::{fmt, future::poll_fn, pin::pin, time::Duration};

use super::{PoolAlloc, current};
use crate::{
    api::{
        quota::{AnyPool, Quota},
        snapshot::Snapshot,
        stats::Stats,
        waiting::block_on,
    },
    base::error::AllocError,
    pool::{Handle, Waiting},
    storage::SystemStorage,
};

/// A child or a quota of a [`PoolAlloc`]. Work that [runs](Self::run) in it is charged for its allocations of
/// 4 KiB and more, in whole pages, whatever library makes them.
///
/// A free or a `realloc`, on any thread, counts for the account that paid. Allocations that outlive an account's
/// handles count against its parent from then on.
///
/// No allocation is ever refused or delayed for a limit. One that does not fit [overdraws](Self::has_overdrawn)
/// its account, and requests for quotas wait until there is room again.
///
/// ```
/// #[global_allocator]
/// static ALLOC: tensorpool::PoolAlloc = tensorpool::PoolAlloc::new();
///
/// ALLOC.set_max_bytes(512 << 20)?;
/// let quota = ALLOC.child("tenant", 256 << 20)?.try_quota(8 << 20)?;
/// let sum: f32 = quota.run(|| std::hint::black_box(vec![1.0; 1 << 20]).iter().sum());
/// assert!(quota.peak_bytes() == 4 << 20 && !quota.has_overdrawn());
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
#[derive(Clone)]
pub struct AllocAccount(Handle<SystemStorage>);

/// Running work.
impl AllocAccount {
    /// Calls `work`, and charges this account for what the calling thread allocates meanwhile. Calls nest.
    ///
    /// Other threads are not in the account unless they call this too. So call it in each item of a parallel
    /// iterator, or around each thread of a pool that serves only this account.
    pub fn run<R>(&self, work: impl FnOnce() -> R) -> R {
        current::enter(Some(&self.0), work)
    }

    /// Like [`run`](Self::run) for each poll of `future`, on whichever thread that is. The account stays open until
    /// the result is dropped. Tasks that `future` spawns are not in it.
    ///
    /// ```
    /// #[global_allocator]
    /// static ALLOC: tensorpool::PoolAlloc = tensorpool::PoolAlloc::new();
    ///
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let quota = ALLOC.quota(1 << 20).await?;
    /// let body = tokio::spawn(quota.run_async(async { vec![1_u8; 65_536] })).await?;
    /// assert_eq!(quota.stats().live_bytes, body.len() as u64);
    /// # Ok(())
    /// # }
    /// ```
    pub fn run_async<F: Future>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let account = self.clone();
        async move {
            let mut future = pin!(future);
            poll_fn(|context| account.run(|| future.as_mut().poll(context))).await
        }
    }

    /// The account that the calling thread is running in, to pass on to another thread or task.
    pub fn current() -> Option<Self> {
        current::with(|handle| handle.cloned().map(Self))
    }

    /// Calls `work` in no account, for something that is not the current job's, such as a cache that all share.
    pub fn run_outside<R>(work: impl FnOnce() -> R) -> R {
        current::enter(None, work)
    }
}

/// Asking how it has gone.
impl AllocAccount {
    /// Whether an allocation in this account, or in one below it, has ever passed a limit. A job can ask between
    /// its steps, and stop. [`Stats::overdraft_bytes`] says by how much the account is over its own limit now.
    pub fn has_overdrawn(&self) -> bool {
        self.0.has_overdrawn()
    }

    /// The most that it has been charged for allocations at once. That is the quota which the same work needs.
    pub fn peak_bytes(&self) -> u64 {
        self.0.peak_bytes()
    }

    /// See [`Pool::stats`](crate::Pool::stats).
    pub fn stats(&self) -> Stats {
        Stats::new(self.0.stats())
    }

    /// See [`Pool::reset_peaks`](crate::Pool::reset_peaks).
    pub fn reset_peaks(&self) {
        self.0.reset_peaks();
    }

    /// See [`Pool::snapshot`](crate::Pool::snapshot).
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.0.views())
    }
}

impl AnyPool for AllocAccount {
    type Storage = SystemStorage;

    fn handle(&self) -> &Handle<SystemStorage> {
        &self.0
    }
}

impl fmt::Debug for AllocAccount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AllocAccount").field(&self.stats()).finish()
    }
}

/// The methods that make children and quotas, for a type whose `parent` method gives the handle that they are of.
macro_rules! sharing_methods {
    ($($generic:ident)?) => {
        /// See [`Pool::child`](crate::Pool::child). Memory is not cleared between tenants here, since safe code
        /// cannot read an allocation before it writes it.
        pub fn child(&self, name: impl Into<String>, max_bytes: u64) -> Result<AllocAccount, AllocError> {
            self.child_with_minimum(name, 0, max_bytes)
        }

        /// See [`Pool::child_with_minimum`](crate::Pool::child_with_minimum).
        pub fn child_with_minimum(
            &self,
            name: impl Into<String>,
            min_bytes: u64,
            max_bytes: u64,
        ) -> Result<AllocAccount, AllocError> {
            self.parent()?.child(name.into(), min_bytes, max_bytes).map(AllocAccount)
        }

        /// See [`Pool::cost_of`](crate::Pool::cost_of).
        pub fn cost_of(&self, bytes: u64) -> u64 {
            self.parent().map_or(bytes, |parent| parent.cost_of(bytes))
        }

        /// See [`Pool::quota`](crate::Pool::quota). The first request that has to wait starts one sleeping thread,
        /// which wakes the waiters when a free makes room.
        pub fn quota(
            &self,
            bytes: u64,
        ) -> impl Future<Output = Result<Quota<AllocAccount>, AllocError>> + Send + use<$($generic)?> {
            wait(self.parent().map(|parent| Waiting::fixed(parent, bytes)))
        }

        /// See [`Pool::try_quota`](crate::Pool::try_quota).
        pub fn try_quota(&self, bytes: u64) -> Result<Quota<AllocAccount>, AllocError> {
            self.quota_blocking(bytes, Duration::ZERO)
        }

        /// See [`Pool::quota_blocking`](crate::Pool::quota_blocking).
        pub fn quota_blocking(
            &self,
            bytes: u64,
            timeout: Duration,
        ) -> Result<Quota<AllocAccount>, AllocError> {
            Ok(Quota(AllocAccount(block_on(Waiting::fixed(self.parent()?, bytes), timeout)?)))
        }

        /// See [`Pool::growing_quota`](crate::Pool::growing_quota). An allocation cannot wait, so the job must
        /// [grow](Quota::grow) its quota before each step that needs more.
        pub fn growing_quota(
            &self,
            bytes: u64,
            max_bytes: u64,
        ) -> impl Future<Output = Result<Quota<AllocAccount>, AllocError>> + Send + use<$($generic)?> {
            wait(self.parent().map(|parent| Waiting::growing(parent, bytes, max_bytes)))
        }

        /// See [`Pool::growing_quota_blocking`](crate::Pool::growing_quota_blocking).
        pub fn growing_quota_blocking(
            &self,
            bytes: u64,
            max_bytes: u64,
            timeout: Duration,
        ) -> Result<Quota<AllocAccount>, AllocError> {
            let waiting = Waiting::growing(self.parent()?, bytes, max_bytes);
            Ok(Quota(AllocAccount(block_on(waiting, timeout)?)))
        }
    };
}

async fn wait(
    waiting: Result<Waiting<SystemStorage>, AllocError>,
) -> Result<Quota<AllocAccount>, AllocError> {
    Ok(Quota(AllocAccount(waiting?.await?)))
}

/// Sharing its limit, as with a [`Pool`](crate::Pool).
impl AllocAccount {
    sharing_methods!();

    fn parent(&self) -> Result<&Handle<SystemStorage>, AllocError> {
        Ok(&self.0)
    }
}

/// Sharing a budget, as with a [`Pool`](crate::Pool). See [`AllocAccount`].
impl<A> PoolAlloc<A> {
    /// Sets the budget, at any time. `u64::MAX` removes it.
    ///
    /// Quotas are granted only while they fit it, beside the allocations of 64 KiB and more that are in no account.
    /// Idle pages are released so as to stay within it. No allocation is refused.
    ///
    /// # Errors
    ///
    /// [`AllocError::Storage`] if there is no memory for the pool's bookkeeping.
    pub fn set_max_bytes(&self, bytes: u64) -> Result<(), AllocError> {
        self.parent()?.set_soft_budget(bytes);
        Ok(())
    }

    sharing_methods!(A);

    fn parent(&self) -> Result<&Handle<SystemStorage>, AllocError> {
        Ok(&self.pooled()?.handle)
    }
}
