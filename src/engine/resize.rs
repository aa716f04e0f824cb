//! Changing the size of a run without a copy: in place, or by moving its pages.

#![allow(unsafe_code)]

use std::{mem, ops::Range, sync::atomic::Ordering::Relaxed};

use super::{
    lease::{Lease, Piece},
    state::Engine,
    take::{Kind, Request},
};
use crate::{
    heap::Lent,
    pages::{Run, Source},
    policy::spare_bytes_to_grow,
    storage::Storage,
};

impl<S: Storage> Engine<S> {
    /// Makes a lease of this pool one of `bytes`, if it is a run of the thread's own heap or of none,
    /// and `source` has the pages after it. The caller has a handle.
    pub(crate) fn resize(&self, lease: &mut Lease<S>, bytes: u64, source: Source) -> bool {
        let Some(mut run) = self.resizable(lease, bytes) else { return false };
        let before = (run.bytes(), run.requested_bytes());
        let resized = match run.is_loose() {
            true => self.resize_loose(&mut run, bytes, source),
            false => self.resize_in_heap(&mut run, bytes, source),
        };
        self.count_resize(before, &run);
        resized
    }

    /// Grows a lease of this pool to `bytes` by moving its pages to a segment of its own. The caller has
    /// a handle.
    ///
    /// # Safety
    ///
    /// `mover` is given a segment, the range of the pages, and the end of the new segment that stays
    /// uncommitted. It either moves the pages to the start of a new segment of the pool's storage, or
    /// changes nothing.
    pub(crate) unsafe fn remap(
        &self,
        lease: &mut Lease<S>,
        bytes: u64,
        mover: impl Fn(&S::Segment, Range<u64>, Range<u64>) -> Option<S::Segment>,
    ) -> bool {
        let Some(run) = self.resizable(lease, bytes) else { return false };
        let before = (run.bytes(), run.requested_bytes());
        let run_bytes = self.pages.geometry.whole_pages(run.skip_bytes() + bytes);
        // First, since nothing may fail once the pages have moved.
        let Some(Ok(record)) =
            (run_bytes > run.bytes()).then(|| Lent::without_pages(self.address()))
        else {
            return false;
        };
        let _in_flight = self.in_flight();
        let growth = Request { bytes: run_bytes - run.bytes(), kind: Kind::Segment, avoid: &[] };
        let needed_bytes = self.release_before_growth(growth);
        let roomy_bytes =
            self.pages.geometry.whole_pages(run_bytes + spare_bytes_to_grow(run_bytes));
        let pages = [roomy_bytes.min(self.shape.max_bytes), run_bytes].into_iter().find_map(
            |segment_bytes| {
                let mover = |old: &_, range| mover(old, range, run_bytes..segment_bytes);
                // SAFETY: the lease holds the run, which is passed on below.
                unsafe {
                    self.pages.move_to_new_segment(
                        (run.start(), run.bytes()),
                        (run_bytes, segment_bytes),
                        mover,
                    )
                }
                .ok()
            },
        );
        let Some(pages) = pages else {
            _ = record.into_pages();
            return false;
        };
        let moved = record.with_pages(pages, run.skip_bytes(), bytes);
        self.count_resize(before, &moved);
        mem::forget(mem::replace(lease, self.lend_run(moved)));
        self.take_pages(run).into_iter().for_each(|old| self.pages.moved_out(old));
        self.shared.peak_need.fetch_max(needed_bytes, Relaxed);
        true
    }

    /// The run of a lease, if one of `bytes` is a run too. It must not be freed.
    fn resizable(&self, lease: &mut Lease<S>, bytes: u64) -> Option<Lent> {
        // SAFETY: only `remap` frees it, and forgets the lease.
        let Piece::Run(run) = (unsafe { lease.piece() })? else { return None };
        let most = self.shape.max_bytes - run.skip_bytes();
        (self.shape.max_block_bytes < bytes && bytes <= most).then_some(run)
    }

    fn resize_loose(&self, run: &mut Lent, bytes: u64, source: Source) -> bool {
        let run_bytes = self.pages.geometry.whole_pages(run.skip_bytes() + bytes);
        let more = match run_bytes.saturating_sub(run.bytes()) {
            0 => None,
            missing_bytes => match self.pages.take_at(run.end(), missing_bytes, source) {
                Ok(more) => Some(more.memory),
                Err(_) => return false,
            },
        };
        run.resize_loose((run_bytes, bytes), more)
            .into_iter()
            .for_each(|tail| self.pages.give_back(tail));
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
            more.into_iter().for_each(|more| self.pages.give_back(more));
            result.unwrap_or(Err(None))
        };
        match resize(None) {
            Err(Some((end, missing_bytes))) => (self.pages.take_at(end, missing_bytes, source))
                .is_ok_and(|more| resize(Some(more.memory)).is_ok()),
            result => result.is_ok(),
        }
    }

    fn count_resize(&self, (run_bytes, requested_bytes): (u64, u64), run: &Lent) {
        self.shards.tally().resized_run(
            run.bytes().wrapping_sub(run_bytes),
            run.requested_bytes().wrapping_sub(requested_bytes),
        );
    }
}
