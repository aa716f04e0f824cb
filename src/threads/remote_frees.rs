//! The runs of a thread's cache that other threads have freed, on their way back to their neighbours.
//!
//! The list is a stack that any thread pushes to. It is only ever taken whole, so it has no ABA problem.
//! An empty list can carry a notice for the next thread that pushes.

#![allow(unsafe_code)]

use std::{
    iter,
    ptr::{self, NonNull},
    sync::atomic::Ordering::{AcqRel, Acquire, Relaxed},
};

use crate::{
    base::sync::AtomicPtr,
    front_end::{LiveRun, RunRecord, RunRef},
};

/// What an empty list says. No record has so low an address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Notice {
    None = 0,
    /// Nobody will look at the cache, unless whoever pushes next marks its thread as active.
    Inactive = 1,
    /// The pool has closed, and nothing can be pushed.
    Closed = 2,
}

pub(crate) struct RemoteFrees {
    /// The run that was pushed last, or a notice.
    top: AtomicPtr<RunRecord>,
}

fn run_at(top: *mut RunRecord) -> Option<RunRef> {
    let record = NonNull::new(top).filter(|_| top.addr() > Notice::Closed as usize)?;
    // SAFETY: anything but a notice was pushed as a run.
    Some(unsafe { RunRef::from_ptr(record) })
}

impl RemoteFrees {
    pub(super) fn new() -> Self {
        Self { top: AtomicPtr::new(ptr::without_provenance_mut(Notice::Inactive as usize)) }
    }

    /// Pushes a run, unless the list has a notice above `accepted`. Says whether it replaced
    /// [`Notice::Inactive`].
    ///
    /// The run may have been all that kept the pool alive, and this list with it.
    #[inline]
    pub(crate) fn push(&self, run: LiveRun, accepted: Notice) -> Result<bool, LiveRun> {
        let new = run.into_raw();
        let push = |top: *mut RunRecord| {
            new.next.set(run_at(top));
            let is_allowed = run_at(top).is_some() || top.addr() <= accepted as usize;
            is_allowed.then_some(new.as_ptr().as_ptr())
        };
        // Release: publishes the run to `take`. Acquire: pairs with the `take` that left a notice.
        match self.top.fetch_update(AcqRel, Relaxed, push) {
            Ok(top) => Ok(top.addr() == Notice::Inactive as usize),
            // SAFETY: it was not pushed.
            Err(_) => Err(unsafe { LiveRun::from_raw(new) }),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        // Acquire: pairs with `take`, for the mark that `ThreadState::take_remote_frees` sets before it.
        run_at(self.top.load(Acquire)).is_none()
    }

    /// Takes every run, and leaves `notice`. Only the pool's closing may follow `Closed`.
    pub(crate) fn take(&self, notice: Notice) -> impl Iterator<Item = LiveRun> + use<> {
        // Acquire: pairs with `push`. Release: pairs with `push` and `is_empty`.
        let mut next = run_at(self.top.swap(ptr::without_provenance_mut(notice as usize), AcqRel));
        iter::from_fn(move || {
            let run = next?;
            // The link is read first, since the cache will use it for lists of its own.
            next = run.next.get();
            // SAFETY: it was pushed as a live run.
            Some(unsafe { LiveRun::from_raw(run) })
        })
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{front_end::UnownedRuns, pages::Address};

    #[test]
    fn a_notice_stops_or_informs_the_next_push() {
        let (list, records) = (RemoteFrees::new(), UnownedRuns::new());
        let push = |accepted| list.push(records.take(Address::NONE).unwrap(), accepted).ok();
        assert_eq!(push(Notice::None), None);
        assert_eq!(push(Notice::Inactive), Some(true));
        assert_eq!(push(Notice::None), Some(false));
        assert_eq!(list.take(Notice::Closed).count(), 2);
        assert_eq!(push(Notice::Inactive), None);
    }
}
