//! Growing a run in a segment of its own, without holding two copies of it.

#![allow(unsafe_code)]

use std::{cell::Cell, ops::Range};

use super::{
    lease::Lease,
    retention::Growth,
    state::Engine,
    take::{Kind, Request},
};
use crate::{
    heap::{Lent, LooseRuns},
    pages::{HugePages, Refusal},
    policy::{REMAP_BYTES, spare_bytes_to_grow},
    sanitizer,
    storage::{AsPaging, HostStorage, Paging, sparse},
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
        let run_bytes = self.pages.geometry.whole_pages(skip_bytes + bytes);
        let more_bytes =
            run_bytes.checked_sub(run.bytes()).filter(|&more| more > 0).ok_or(Refusal::NotFound)?;
        // First, since nothing may fail once the pages have moved.
        let record = self.loose.take(self.address())?;
        let mut record = Spare(&self.loose, Some(record));

        let is_full = sparse::is_full(lease.address(), used_bytes.unwrap_or(run.requested_bytes()));
        let huge = match self.pages.limits.huge_pages {
            HugePages::Earned => is_full,
            when => when == HugePages::Always,
        };
        let was_copied = Cell::new(false);
        let mover = |segment_bytes: u64, segment: &S::Segment, pages: Range<u64>| {
            // SAFETY: the lease holds these pages, which are retired below if they move.
            let remap = || unsafe { segment.move_out(pages, run_bytes..segment_bytes, huge) };
            // Moving few pages is not worth the hole that it leaves in a shared segment.
            (run.bytes() >= REMAP_BYTES).then(remap).flatten().or_else(|| {
                // SAFETY: the lease's bytes are the system's memory, and are decommitted below.
                unsafe {
                    self.copy_out(
                        lease.address(),
                        skip_bytes..skip_bytes + used_bytes?,
                        run_bytes..segment_bytes,
                        huge,
                    )
                }
                .inspect(|_| was_copied.set(true))
            })
        };
        let spare_bytes = spare_bytes_to_grow(run_bytes, self.pages.address_limit().is_some());
        let roomy_bytes = self.pages.geometry.whole_pages(run_bytes + spare_bytes);
        let attempt = || {
            self.within_share(more_bytes, || {
                // SAFETY: the lease holds the run, which is passed on below.
                let to = |segment_bytes| unsafe {
                    let mover = |segment: &_, pages| mover(segment_bytes, segment, pages);
                    self.pages.move_to_new_segment(old, (run_bytes, segment_bytes), mover)
                };
                to(roomy_bytes.min(self.shape.max_bytes)).or_else(|_| to(run_bytes))
            })
        };

        let _in_flight = self.in_flight();
        let growth = Request { is_promised, ..Request::new(more_bytes, Kind::Segment) };
        self.note_past_need();
        let Growth { needed_bytes, excess_bytes, .. } =
            self.plan_growth(growth, self.ceiling_bytes(growth));
        self.release_excess(excess_bytes);
        let pages = match attempt() {
            Err(Refusal::Budget) => self.at_a_limit(growth, Refusal::Budget, attempt),
            result => result,
        }?;
        let moved = record.1.take().expect("it is taken once").with_pages(pages, skip_bytes, bytes);
        self.count_resize((run.bytes(), run.requested_bytes()), &moved);
        self.record(lease, false);
        let old = lease.replace_run(moved);
        self.record(lease, true);
        match (self.detach_pages(old).expect("it had pages"), was_copied.get()) {
            (old, true) => self.pages.copied_out(old),
            (old, false) => self.pages.moved_out(old),
        }
        self.shared.peak_need.raise_to(needed_bytes);
        self.after_taking_pages();
        Ok(())
    }

    /// A new segment that is committed up to `rest` and ends with it, with a copy of `from` at `offsets`.
    ///
    /// # Safety
    ///
    /// As for [`sparse::move_bytes`] at `from`, whose memory the caller goes on to decommit.
    unsafe fn copy_out(
        &self,
        from: *mut u8,
        offsets: Range<u64>,
        rest: Range<u64>,
        huge: bool,
    ) -> Option<S::Segment> {
        let (storage, bytes) = (self.storage(), (offsets.end - offsets.start) as usize);
        let segment = storage.allocate(rest.end).ok()?;
        if storage.commit(&segment, 0..rest.start).is_err() {
            storage.release(segment);
            return None;
        }
        if let Some(paging) = segment.paging().and_then(Paging::huge_pages).filter(|_| huge) {
            paging.advise(0..rest.start);
        }
        let to = storage.base(&segment).as_ptr().wrapping_add(offsets.start as usize);
        sanitizer::unpoison(to, bytes);
        // SAFETY: the caller's promise, and the segment is new. What an error would forbid, a decommit of
        // the source either mends or retires.
        _ = unsafe { sparse::move_bytes(from, to, bytes) };
        Some(segment)
    }
}
