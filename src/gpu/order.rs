//! Keeping calls in program order, although recorded commands run only when their encoder is submitted.
//!
//! Each allocation knows which unsubmitted encoders name it. A direct write or read would run before their
//! commands, and so would an encoder that is submitted first. Where that could change a result, the call is refused.

use std::{
    cell::Cell,
    ops::Range,
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::{GpuError, stream::StreamId};

pub(super) const DIRECT_WRITE: GpuError = GpuError::OutOfOrder(
    "this write would run before commands that an encoder has recorded on the tensor: \
     use that encoder's own `write` or `zero`, or `commit` it first",
);
pub(super) const DIRECT_READ: GpuError = GpuError::OutOfOrder(
    "an encoder has recorded a write to the tensor, which this read would miss: \
     `commit` it first, or use its `commit_and_read`",
);
pub(super) const GROW: GpuError = GpuError::OutOfOrder(
    "another encoder has recorded a write to the tensor's present memory: `commit` that one first",
);
pub(super) const COMMIT: GpuError = GpuError::OutOfOrder(
    "another encoder recorded commands on one of these tensors earlier: `commit` that one first",
);

/// What a command does to a tensor.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    Read,
    Write,
    /// A render pass has its range. That is for vertices or indices, unless the user binds it by hand.
    Unknown,
}

/// The unsubmitted encoders that name one allocation. Every caller also takes wgpu's own locks.
#[derive(Default)]
pub(super) struct Uses(Mutex<Vec<Use>>);

/// Each range spans all the bytes that have had such an access, and any between them.
struct Use {
    encoder: StreamId,
    /// The thread that recorded last.
    thread: usize,
    touched: Range<u64>,
    written: Range<u64>,
    /// With the bytes of unknown accesses.
    maybe_written: Range<u64>,
}

impl Uses {
    fn lock(&self) -> MutexGuard<'_, Vec<Use>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that `encoder` has recorded an `access` to `bytes`. Calls `must_follow` with each other encoder that
    /// has to be submitted first. Only what one thread records has an order, so an async task keeps its own
    /// encoders in order across an `await`.
    ///
    /// Says whether it is the encoder's first access. The encoder must then [`forget`](Self::forget) it in the end.
    #[inline]
    pub(super) fn note(
        &self,
        encoder: StreamId,
        access: Access,
        bytes: Range<u64>,
        mut must_follow: impl FnMut(StreamId),
    ) -> bool {
        let (mut uses, thread) = (self.lock(), thread_number());
        for other in uses.iter().filter(|other| other.encoder != encoder && other.thread == thread)
        {
            let conflicting = if access == Access::Write { &other.touched } else { &other.written };
            if overlap(conflicting, &bytes) {
                must_follow(other.encoder);
            }
        }
        let Some(own) = uses.iter_mut().find(|it| it.encoder == encoder) else {
            let mut own =
                Use { encoder, thread, touched: 0..0, written: 0..0, maybe_written: 0..0 };
            own.add(access, &bytes);
            uses.push(own);
            return true;
        };
        own.thread = thread;
        own.add(access, &bytes);
        false
    }

    /// For an encoder that has been submitted or dropped.
    pub(super) fn forget(&self, encoder: StreamId) {
        self.lock().retain(|it| it.encoder != encoder);
    }

    pub(super) fn has(&self, encoder: StreamId) -> bool {
        self.lock().iter().any(|it| it.encoder == encoder)
    }

    /// Whether an encoder other than `own` may write to any of `bytes`.
    pub(super) fn has_other_writer(&self, own: StreamId, bytes: &Range<u64>) -> bool {
        self.lock().iter().any(|it| it.encoder != own && overlap(&it.maybe_written, bytes))
    }

    /// Fails if a direct `access` to `bytes` would overtake recorded commands. Those of other threads count only
    /// `across_threads`.
    pub(super) fn check_direct(
        &self,
        access: Access,
        bytes: &Range<u64>,
        across_threads: bool,
    ) -> Result<(), GpuError> {
        let uses = self.lock();
        let mut earlier = uses.iter().filter(|it| across_threads || it.thread == thread_number());
        match access {
            Access::Read if earlier.any(|it| overlap(&it.maybe_written, bytes)) => Err(DIRECT_READ),
            Access::Write if earlier.any(|it| overlap(&it.touched, bytes)) => Err(DIRECT_WRITE),
            _ => Ok(()),
        }
    }
}

impl Use {
    #[inline]
    fn add(&mut self, access: Access, bytes: &Range<u64>) {
        widen(&mut self.touched, bytes);
        if access != Access::Read {
            widen(&mut self.maybe_written, bytes);
        }
        if access == Access::Write {
            widen(&mut self.written, bytes);
        }
    }
}

fn overlap(first: &Range<u64>, second: &Range<u64>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

/// Makes `span` cover `bytes` too.
#[inline]
fn widen(span: &mut Range<u64>, bytes: &Range<u64>) {
    if span.is_empty() {
        *span = bytes.clone();
    } else if !bytes.is_empty() {
        *span = span.start.min(bytes.start)..span.end.max(bytes.end);
    }
}

/// Says whether another encoder has recorded on this thread since `encoder` last did.
#[inline]
pub(super) fn was_interrupted(encoder: StreamId) -> bool {
    LAST_ENCODER.replace(encoder.get()) != encoder.get()
}

thread_local!(static LAST_ENCODER: Cell<u64> = const { Cell::new(0) });

/// A number that no other running thread has. It costs less than a `ThreadId`.
#[inline]
fn thread_number() -> usize {
    LAST_ENCODER.with(|local| ptr::from_ref(local).addr())
}
