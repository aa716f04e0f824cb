//! Runs of pages, known by address and size alone, as `GlobalAlloc` knows them.
//!
//! These pages are never shared with a `Pool`: they can come back uninitialised, and a pool's
//! `scratch` lets safe code read what it hands out.

use std::{alloc::Layout, sync::atomic::Ordering::Relaxed};

use super::decay::Decay;
use crate::{
    Stats,
    error::AllocError,
    pages::{Address, Grant, Pages, Place, Run, stagger},
    shards::{Bytes, Tally, Totals, Writers},
    stats::Readings,
    storage::SystemStorage,
    sync::AtomicU64,
};

/// Segments are never unmapped, so a small address space is left mostly to the inner allocator.
const MAX_BYTES: u64 = if usize::BITS < 64 { 256 << 20 } else { u64::MAX };

pub(super) struct Heap {
    pages: Pages<SystemStorage>,
    decay: Decay,
    tally: Tally,
    misses: AtomicU64,
    failures: AtomicU64,
}

impl Heap {
    pub(super) fn new() -> Result<Self, AllocError> {
        let mut pages = Pages::on_host(SystemStorage, MAX_BYTES)?;
        pages.keeps_segments = true;
        let (misses, failures) = (AtomicU64::new(0), AtomicU64::new(0));
        Ok(Self { pages, decay: Decay::new(), tally: Tally::new(), misses, failures })
    }

    /// An allocation, and the offset from which it is known to be zero.
    pub(super) fn allocate(&self, layout: Layout) -> Option<(*mut u8, usize)> {
        let (geometry, bytes) = (&self.pages.geometry, layout.size() as u64);
        if layout.align() as u64 > geometry.page_bytes {
            return None;
        }
        let Some(Grant { run, dirty_bytes, missed }) = self.take(bytes) else {
            self.failures.fetch_add(1, Relaxed);
            return None;
        };
        self.tally.allocated(Bytes { live: bytes, lent: run.bytes }, Writers::Many);
        if missed {
            self.misses.fetch_add(1, Relaxed);
        }
        self.decay.observe(self.pages.taken_bytes());
        let skip = stagger(run.place, run.bytes - bytes, layout.align().max(64).ilog2());
        Some((run.address.plus(skip).0, dirty_bytes.min(bytes) as usize))
    }

    fn take(&self, bytes: u64) -> Option<Grant> {
        let geometry = &self.pages.geometry;
        let bytes = (bytes <= geometry.max_segment_bytes).then(|| geometry.whole_pages(bytes))?;
        (self.pages.reuse(bytes, bytes, &[]).map(Grant::reused))
            .or_else(|| self.pages.grow(bytes, &[], 0).ok())
    }

    #[inline(never)]
    pub(super) fn locate(&self, start: *mut u8) -> Option<Place> {
        self.pages.locate(Address(start))
    }

    pub(super) fn free(&self, place: Place, bytes: usize) {
        let run = self.run(place, bytes);
        self.tally.returned(Bytes { live: bytes as u64, lent: run.bytes }, Writers::Many);
        self.pages.give_back(run);
        self.tick();
    }

    /// Changes the size of an allocation without moving it, if the pages after it allow.
    pub(super) fn resize(&self, place: Place, old_bytes: usize, new_bytes: usize) -> bool {
        if new_bytes as u64 > self.pages.geometry.max_segment_bytes {
            return false;
        }
        let (mut old, new) = (self.run(place, old_bytes), self.run(place, new_bytes));
        let [before, after] = [(old_bytes, &old), (new_bytes, &new)]
            .map(|(live, run)| Bytes { live: live as u64, lent: run.bytes });
        if new.bytes < old.bytes {
            let _kept = old.split_front(new.bytes);
            self.pages.give_back(old);
        } else if new.bytes > old.bytes
            && self.pages.extend(old.end(), new.bytes - old.bytes).is_none()
        {
            return false;
        }
        self.tally.resized(before, after, Writers::Many);
        self.decay.observe(self.pages.taken_bytes());
        true
    }

    /// The pages under an allocation.
    fn run(&self, place: Place, bytes: usize) -> Run {
        let geometry = &self.pages.geometry;
        let skip = place.offset() % geometry.page_bytes;
        let bytes = geometry.whole_pages(skip + bytes as u64);
        Run { place: Place(place.0 - skip), address: Address::NONE, bytes }
    }

    /// Counts a call, and now and then releases what has not been needed lately.
    pub(super) fn tick(&self) {
        if let Some(needed) = self.decay.tick(|| self.pages.taken_bytes()) {
            // The margin is for the gaps between runs.
            let excess = self.pages.budget.reserved().saturating_sub(needed + needed / 2);
            if excess > 0 {
                self.pages.forget_peak();
                self.pages.release(excess);
            }
        }
    }

    pub(super) fn trim(&self) -> u64 {
        self.pages.trim()
    }

    pub(super) fn stats(&self) -> Stats {
        let readings = Readings {
            totals: self.tally.add_to(Totals::default()),
            misses: self.misses.load(Relaxed),
            failures: self.failures.load(Relaxed),
            budget: &self.pages.budget,
            metadata_bytes: size_of::<Self>() as u64 + self.pages.metadata_bytes(),
        };
        readings.reconcile()
    }
}
