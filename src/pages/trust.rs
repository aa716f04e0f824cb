//! How many huge pages an arena has earned.
//!
//! One byte written makes all of a huge page resident, so only small pages can show whether a program
//! writes what it asks for. Some of an arena's new memory stays in small pages, as its *probe*. A probe
//! that turns out dense vouches for the huge pages given before it, and earns more. Those that no probe
//! vouches for are taken as wasted, and count against the arena's allowance.
//!
//! These numbers only steer, so threads that share an arena need not agree on them.

use std::ops::Range;

use super::run::Place;
use crate::base::{
    settings::{DENSE_BYTES_TO_TRUST, most_on_trust},
    sync::Gauge,
};

#[derive(Default)]
pub(super) struct Trust {
    probe_start: Gauge,
    probe_bytes: Gauge,
    /// The bytes that may yet be given without a verdict.
    allowance: Gauge,
    /// Those given since the last.
    spent: Gauge,
    /// One if that was "dense".
    is_earned: Gauge,
}

impl Trust {
    pub(super) fn new() -> Self {
        let trust = Self::default();
        trust.reset();
        trust
    }

    pub(super) fn reset(&self) {
        self.probe_bytes.set(0);
        self.allowance.set(most_on_trust(0));
        self.found_sparse();
    }

    /// The bytes of huge pages that the arena may have now.
    pub(super) fn credit(&self) -> u64 {
        self.is_earned.get() * self.allowance.get()
    }

    pub(super) fn spend(&self, bytes: u64) {
        self.allowance.set(self.allowance.get().saturating_sub(bytes));
        self.spent.add(bytes);
    }

    /// The probe's offsets, which are none unless it is in `segment`.
    pub(super) fn probe(&self, segment: u32) -> Range<u64> {
        let start = Place(self.probe_start.get());
        let bytes = if start.segment() == segment { self.probe_bytes.get() } else { 0 };
        start.offset()..start.offset() + bytes
    }

    pub(super) fn set_probe(&self, segment: u32, offsets: Range<u64>) {
        self.probe_start.set(Place::new(segment, offsets.start).0);
        self.probe_bytes.set(offsets.end - offsets.start);
    }

    /// Records that `bytes` of the probe were written, in a pool that holds `reserved_bytes`.
    pub(super) fn found_dense(&self, bytes: u64, reserved_bytes: u64) {
        let spent = self.spent.get();
        let allowance = self.allowance.get() + spent + (spent + bytes) / DENSE_BYTES_TO_TRUST;
        self.spent.set(0);
        self.allowance.set(allowance.min(most_on_trust(reserved_bytes)));
        self.is_earned.set(1);
    }

    pub(super) fn found_sparse(&self) {
        self.spent.set(0);
        self.is_earned.set(0);
    }
}
