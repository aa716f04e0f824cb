//! How many huge pages a zone has earned.
//!
//! One byte written makes all of a huge page resident, so only small pages can show whether a program
//! writes what it asks for. Some of a zone's new memory stays in small pages, as its *probe*. A probe
//! that turns out dense vouches for the huge pages given before it, and earns more. Those that no probe
//! vouches for are taken as wasted, and count against the zone's allowance.
//!
//! These numbers only steer, so threads that share a zone need not agree on them.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use super::run::Place;
use crate::{
    policy::{DENSE_BYTES_TO_TRUST, most_on_trust},
    sync::{AtomicBool, AtomicU64},
};

pub(super) struct Trust {
    probe_start: AtomicU64,
    probe_bytes: AtomicU64,
    /// The bytes that may yet be given without a verdict.
    allowance: AtomicU64,
    /// Those given since the last.
    spent: AtomicU64,
    /// Whether that one was "dense".
    is_earned: AtomicBool,
}

impl Trust {
    pub(super) fn new() -> Self {
        let [probe_start, probe_bytes, spent] = [0; 3].map(AtomicU64::new);
        let allowance = AtomicU64::new(most_on_trust(0));
        Self { probe_start, probe_bytes, allowance, spent, is_earned: AtomicBool::new(false) }
    }

    /// The bytes of huge pages that the zone may have now.
    pub(super) fn credit(&self) -> u64 {
        if self.is_earned.load(Relaxed) { self.allowance.load(Relaxed) } else { 0 }
    }

    pub(super) fn spend(&self, bytes: u64) {
        self.allowance.store(self.allowance.load(Relaxed).saturating_sub(bytes), Relaxed);
        self.spent.fetch_add(bytes, Relaxed);
    }

    /// The probe's offsets, which are none unless it is in `segment`.
    pub(super) fn probe(&self, segment: u32) -> Range<u64> {
        let start = Place(self.probe_start.load(Relaxed));
        let bytes = if start.segment() == segment { self.probe_bytes.load(Relaxed) } else { 0 };
        start.offset()..start.offset() + bytes
    }

    pub(super) fn set_probe(&self, segment: u32, offsets: Range<u64>) {
        self.probe_start.store(Place::new(segment, offsets.start).0, Relaxed);
        self.probe_bytes.store(offsets.end - offsets.start, Relaxed);
    }

    /// Records that `bytes` of the probe were written, in a pool that holds `reserved_bytes`.
    pub(super) fn found_dense(&self, bytes: u64, reserved_bytes: u64) {
        let spent = self.spent.swap(0, Relaxed);
        let allowance =
            self.allowance.load(Relaxed) + spent + (spent + bytes) / DENSE_BYTES_TO_TRUST;
        self.allowance.store(allowance.min(most_on_trust(reserved_bytes)), Relaxed);
        self.is_earned.store(true, Relaxed);
    }

    pub(super) fn found_sparse(&self) {
        self.spent.store(0, Relaxed);
        self.is_earned.store(false, Relaxed);
    }
}
