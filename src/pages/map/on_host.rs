//! What only a map of host memory can do, because it needs real addresses.

use super::Pages;
use crate::{
    base::error::AllocError,
    pages::{
        backend::{Backend, Limits},
        relocate::{Move, Moved, Mover},
        request::Refusal,
        run::Run,
    },
    storage::{AsPaging, HostStorage},
};

impl<S: HostStorage<Segment: AsPaging>> Pages<S> {
    /// Like [`new`](Self::new), for runs that have addresses.
    pub(crate) fn on_host(storage: S, limits: Limits) -> Result<Self, AllocError> {
        Backend::on_host(storage, limits).map(Self::on_backend)
    }

    /// Moves a run's contents to the start of a new segment, and returns the new run. The budget is
    /// charged only for the difference. After an error nothing has changed.
    ///
    /// The new run has no tenant on record. In a pool with tenants, the caller passes it to
    /// [`hand_over`](Self::hand_over) with no dirty bytes.
    ///
    /// # Safety
    ///
    /// The caller holds the run, which is the operating system's memory, and nothing refers to it. On success
    /// the caller passes it to [`end_move`](Self::end_move), and never reads it again.
    pub(crate) unsafe fn move_run(&self, run: Move) -> Result<(Run, Moved), Refusal> {
        // SAFETY: the caller holds the run throughout this call, and `end_move` retires or decommits it.
        let mover =
            unsafe { Mover::new(&self.backend, self.grower(), self.segment(run.place), run) };
        let (claim, moved) = mover.finish()?;
        Ok((self.run_of(claim), moved))
    }

    /// Gives up the run that [`move_run`](Self::move_run) has moved.
    pub(crate) fn end_move(&self, old: Run, moved: Moved) {
        let claim = self.claim_of(old);
        match moved {
            Moved::Remapped => self.releaser().end_remapped(claim),
            Moved::Copied => self.releaser().end_copied(claim),
        }
    }
}
