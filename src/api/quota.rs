//! Bytes set aside, and the ways to wait for them.

use std::{
    ops::Deref,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use super::pool::Pool;
use crate::{
    base::error::AllocError,
    pool::{Handle, Waiting},
    storage::Storage,
};

/// Bytes of a budget, set aside for one job. It derefs to a pool of its own, on the same memory.
///
/// Requests through it are never refused while their [costs](Pool::cost_of) together fit, whatever
/// other threads do. Small buffers share pages, so more of those may fit. To keep this promise a request may
/// wait for a thread that is in the middle of an operation, and so may dropping the quota. Only the system itself
/// can still refuse, or a storage of your own that takes back only whole segments.
///
/// The bytes return when the quota, its clones and its buffers are all gone.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), tensorpool::AllocError> {
/// let pool = tensorpool::Pool::builder().max_bytes(8 << 20).build()?;
/// let quota = pool.quota(pool.cost_of(6 << 20)).await?;
/// assert!(pool.scratch_of::<u8>(3 << 20).is_err() && pool.try_quota(3 << 20).is_err());
/// let cache = quota.zeroed_of::<u8>(6 << 20)?;
/// drop((quota, cache));
/// pool.try_quota(8 << 20)?;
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

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Blocks the thread until the quota is granted or `timeout` has passed. `prepare` runs before each
/// attempt, and says how soon it must run again.
pub(crate) fn block_on<S: Storage>(
    mut waiting: Waiting<S>,
    timeout: Duration,
    prepare: impl Fn() -> Duration,
) -> Result<Handle<S>, AllocError> {
    let waker = if timeout.is_zero() {
        Waker::noop().clone()
    } else {
        Arc::new(Unpark(thread::current())).into()
    };
    // Not every target has a clock, and an attempt that does not wait needs none.
    let start = (!timeout.is_zero()).then(Instant::now);
    loop {
        let longest_sleep = prepare();
        if let Poll::Ready(result) = Pin::new(&mut waiting).poll(&mut Context::from_waker(&waker)) {
            return result;
        }
        match start.and_then(|start| timeout.checked_sub(start.elapsed())) {
            Some(left) => thread::park_timeout(left.min(longest_sleep)),
            None => return waiting.give_up(),
        }
    }
}
