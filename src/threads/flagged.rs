//! The flusher's fence, which many threads share.

use std::sync::atomic::Ordering::SeqCst;

use super::state::{Barrier, FlushRequest, ThreadState};
use crate::base::sync::{fence, membarrier};

/// How many threads share one fence in a flush.
const FLUSH_BATCH: usize = if cfg!(loom) { 4 } else { 64 };

/// A thread in whose state a flusher has set a flag.
pub(super) struct Flagged<'a> {
    pub(super) thread: &'a ThreadState,
    pub(super) barrier: Barrier,
    pub(super) _request: Option<FlushRequest<'a>>,
}

/// Fences after each batch of `flagged`, and calls `each` for the threads that are then sure to see their
/// flag. That is all of them, unless `membarrier` fails.
pub(super) fn for_each_fenced<'a>(
    flagged: impl Iterator<Item = Flagged<'a>>,
    mut each: impl FnMut(&'a ThreadState),
) {
    let mut flagged = flagged.fuse().peekable();
    while flagged.peek().is_some() {
        let batch: [_; FLUSH_BATCH] = std::array::from_fn(|_| flagged.next());
        fence(SeqCst);
        let needs_membarrier = batch.iter().flatten().any(|it| it.barrier == Barrier::Membarrier);
        let has_fenced_all = needs_membarrier && membarrier::heavy();
        for flagged in batch.into_iter().flatten() {
            if has_fenced_all || flagged.barrier == Barrier::Fence {
                each(flagged.thread);
            }
        }
    }
}
