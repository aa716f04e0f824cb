//! Waiting for the queue on a thread.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use crate::{
    base::error::AllocError,
    pool::{Handle, Waiting},
    storage::Storage,
};

/// A browser's thread cannot sleep or tell the time, and no other thread could make room meanwhile.
const CAN_BLOCK: bool =
    !cfg!(target_family = "wasm") || cfg!(all(target_os = "wasi", target_feature = "atomics"));

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Blocks the thread until the request is granted or `timeout` has passed.
pub(crate) fn block_on<S: Storage>(
    waiting: Waiting<S>,
    timeout: Duration,
) -> Result<Handle<S>, AllocError> {
    block_and_flush(waiting, timeout, None)
}

/// Like [`block_on`]. With a `flush_period`, it flushes the storage that often, for one that frees only then.
pub(crate) fn block_and_flush<S: Storage>(
    mut waiting: Waiting<S>,
    timeout: Duration,
    flush_period: Option<Duration>,
) -> Result<Handle<S>, AllocError> {
    if timeout.is_zero() || !CAN_BLOCK {
        return waiting.give_up();
    }
    let (waker, start) = (Waker::from(Arc::new(Unpark(thread::current()))), Instant::now());
    loop {
        if flush_period.is_some() {
            waiting.flush_storage();
        }
        if let Poll::Ready(result) = Pin::new(&mut waiting).poll(&mut Context::from_waker(&waker)) {
            return result;
        }
        match timeout.checked_sub(start.elapsed()) {
            Some(left) => thread::park_timeout(left.min(flush_period.unwrap_or(left))),
            None => return waiting.give_up(),
        }
    }
}
