//! Changing the size of a run in place.

#![allow(unsafe_code)]

use super::{
    lease::{Lease, Piece},
    state::Engine,
};
use crate::{
    front_end::Lent,
    pages::{Run, Source},
    storage::Storage,
};

impl<S: Storage> Engine<S> {
    /// Makes a lease of this pool one of `bytes`, if it is a run of the thread's own heap or of none,
    /// and `source` has the pages after it.
    pub(crate) fn resize(&self, lease: &mut Lease<S>, bytes: u64, source: Source) -> bool {
        let Some(mut run) = self.resizable(lease, bytes) else { return false };
        let before = (run.bytes(), run.requested_bytes());
        let resized = match run.is_loose() {
            true => self.resize_loose(&mut run, bytes, source),
            false => self.resize_in_heap(&mut run, bytes, source),
        };
        self.count_resize(before, &run);
        if resized {
            self.record(lease, true);
            self.shared.peak_live.raise_to(self.pages.taken_bytes());
        }
        self.report_freed(before.0.saturating_sub(run.bytes()));
        resized
    }

    /// Takes a run out of its heap, so that any thread can resize it.
    pub(super) fn loosen(&self, lease: &mut Lease<S>) {
        // SAFETY: it is only looked at.
        if let Some(Piece::Run(run)) = unsafe { lease.piece() }
            && !run.is_loose()
            && let Ok(record) = self.loose.take(self.address())
        {
            self.record(lease, false);
            let (skip_bytes, bytes) = (run.skip_bytes(), run.requested_bytes());
            let pages = run.into_pages().0.expect("it has pages");
            self.detach_pages(lease.replace_run(record.with_pages(pages, skip_bytes, bytes)));
            self.record(lease, true);
        }
    }

    /// The run of a lease, if it could have `bytes`. It must not be freed.
    pub(super) fn resizable(&self, lease: &Lease<S>, bytes: u64) -> Option<Lent> {
        // SAFETY: it is not freed.
        let Piece::Run(run) = (unsafe { lease.piece() })? else { return None };
        (1..=self.shape.max_bytes - run.skip_bytes()).contains(&bytes).then_some(run)
    }

    fn resize_loose(&self, run: &mut Lent, bytes: u64, source: Source) -> bool {
        let run_bytes = self.pages.geometry().whole_pages(run.skip_bytes() + bytes);
        let more = match run_bytes.saturating_sub(run.bytes()) {
            0 => None,
            missing_bytes => match self.take_pages_at(run.end(), missing_bytes, source) {
                Ok(more) => Some(more.memory),
                Err(_) => return false,
            },
        };
        run.resize_loose((run_bytes, bytes), more)
            .into_iter()
            .for_each(|tail| self.give_back(tail));
        true
    }

    fn resize_in_heap(&self, run: &mut Lent, bytes: u64, source: Source) -> bool {
        let mut resize = |mut more: Option<Run>| {
            let result = self.with_heap(|shard, heap| {
                if !std::ptr::addr_eq(run.home.shard.0, shard) {
                    return Err(None);
                }
                self.collect(shard, heap);
                more = more.take().and_then(|more| heap.add(more).err());
                heap.resize(run, bytes)
            });
            more.into_iter().for_each(|more| self.give_back(more));
            result.unwrap_or(Err(None))
        };
        match resize(None) {
            Err(Some((end, missing_bytes))) => (self.take_pages_at(end, missing_bytes, source))
                .is_ok_and(|more| resize(Some(more.memory)).is_ok()),
            result => result.is_ok(),
        }
    }

    pub(super) fn count_resize(&self, (run_bytes, requested_bytes): (u64, u64), run: &Lent) {
        self.shards.tally().resized_run(
            run.bytes().wrapping_sub(run_bytes),
            run.requested_bytes().wrapping_sub(requested_bytes),
        );
    }
}
