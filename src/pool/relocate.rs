//! Growing a run in a segment of its own, without holding two copies of it.

#![allow(unsafe_code)]

use super::{
    lease::Lease,
    retention::Growth,
    state::Engine,
    take::{Kind, Request},
};
use crate::{
    front_end::{Lent, LooseRuns},
    pages::{Address, Move, Refusal},
    storage::{AsPaging, HostStorage},
};

/// A loose record that goes back unless it gets pages.
struct Spare<'a>(&'a LooseRuns, Option<Lent>);

impl Drop for Spare<'_> {
    fn drop(&mut self) {
        self.1.take().into_iter().for_each(|record| self.0.put(record));
    }
}

impl<S: HostStorage<Segment: AsPaging>> Engine<S> {
    /// Grows a lease of this pool to `bytes` in a segment of its own, which is charged only for the
    /// difference. It moves the pages or, failing that, copies the first `used_bytes` if it is given some.
    pub(crate) fn move_to_own_segment(
        &self,
        lease: &mut Lease<S>,
        (bytes, used_bytes): (u64, Option<u64>),
        is_promised: bool,
    ) -> Result<(), Refusal> {
        let run =
            self.resizable(lease, bytes).filter(|_| lease.is_paged()).ok_or(Refusal::NotFound)?;
        let (old, skip_bytes) = ((run.start(), run.bytes()), run.skip_bytes());
        let run_bytes = self.pages.geometry().whole_pages(skip_bytes + bytes);
        let more_bytes =
            run_bytes.checked_sub(run.bytes()).filter(|&more| more > 0).ok_or(Refusal::NotFound)?;
        // First, since nothing may fail once the pages have moved.
        let record = self.loose.take(self.address())?;
        let mut record = Spare(&self.loose, Some(record));

        let request = Move {
            place: old.0,
            address: Address(lease.address().wrapping_sub(skip_bytes as usize)),
            old_bytes: old.1,
            new_bytes: run_bytes,
            used_bytes: skip_bytes + used_bytes.unwrap_or(run.requested_bytes()),
            may_copy: used_bytes.is_some(),
        };
        // SAFETY: the lease holds the run, which is passed on below.
        let attempt = || self.within_share(more_bytes, || unsafe { self.pages.move_run(request) });

        let _in_flight = self.in_flight();
        let growth = Request { is_promised, ..Request::new(more_bytes, Kind::Segment) };
        self.note_past_need();
        let Growth { needed_bytes, excess_bytes, .. } =
            self.plan_growth(growth, self.ceiling_bytes(growth));
        self.release_excess(excess_bytes);
        let (pages, how) = match attempt() {
            Err(Refusal::Budget) => self.at_a_limit(growth, Refusal::Budget, attempt),
            result => result,
        }?;
        let moved = record.1.take().expect("it is taken once").with_pages(pages, skip_bytes, bytes);
        self.count_resize((run.bytes(), run.requested_bytes()), &moved);
        self.record(lease, false);
        let old = lease.replace_run(moved);
        self.record(lease, true);
        self.pages.end_move(self.detach_pages(old).expect("it had pages"), how);
        self.shared.peak_need.raise_to(needed_bytes);
        self.after_taking_pages();
        Ok(())
    }
}
