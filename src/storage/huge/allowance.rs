//! How many bytes of huge pages an arena may have before it must show again that it fills them.
//!
//! Some of an arena's new memory stays in small pages, as its *sample*. A sample that turns out dense
//! vouches for the huge pages given since the last verdict: they return to the allowance, with a tenth
//! more. After a sparse sample they count as wasted, and the arena gets none until a sample is dense.
//!
//! For example, an arena starts with 56 MiB and spends 40. A dense sample brings it back to 56 MiB. A
//! sparse one leaves it 16 MiB, to be used after the next dense one.
//!
//! These numbers only steer, so threads that share an arena need not agree on them.

use std::ops::Range;

use crate::base::{
    settings::{DENSE_BYTES_PER_ALLOWANCE_BYTE, max_huge_allowance_bytes},
    sync::Gauge,
};

#[derive(Default)]
pub(crate) struct Allowance {
    /// The sample's position among all of the pool's segments.
    sample_start: Gauge,
    sample_bytes: Gauge,
    left_bytes: Gauge,
    /// The huge pages given since the last verdict.
    spent_bytes: Gauge,
    /// One if the last verdict was "dense", or else zero.
    was_dense: Gauge,
}

impl Allowance {
    pub(crate) fn new() -> Self {
        let allowance = Self::default();
        allowance.reset();
        allowance
    }

    pub(crate) fn reset(&self) {
        self.sample_bytes.set(0);
        self.left_bytes.set(max_huge_allowance_bytes(0));
        self.found_sparse();
    }

    /// The bytes of huge pages that the arena may have now.
    pub(super) fn usable_bytes(&self) -> u64 {
        if self.was_dense.get() == 1 { self.left_bytes.get() } else { 0 }
    }

    pub(super) fn spend(&self, bytes: u64) {
        self.left_bytes.set(self.left_bytes.get().saturating_sub(bytes));
        self.spent_bytes.add(bytes);
    }

    pub(super) fn sample(&self) -> Range<u64> {
        let start = self.sample_start.get();
        start..start + self.sample_bytes.get()
    }

    pub(super) fn set_sample(&self, positions: Range<u64>) {
        self.sample_start.set(positions.start);
        self.sample_bytes.set(positions.end - positions.start);
    }

    /// Records that `dense_bytes` of the sample were written, in a pool that holds `reserved_bytes`.
    pub(super) fn found_dense(&self, dense_bytes: u64, reserved_bytes: u64) {
        let spent_bytes = self.spent_bytes.get();
        let earned_bytes = (spent_bytes + dense_bytes) / DENSE_BYTES_PER_ALLOWANCE_BYTE;
        let left_bytes = self.left_bytes.get() + spent_bytes + earned_bytes;
        self.spent_bytes.set(0);
        self.left_bytes.set(left_bytes.min(max_huge_allowance_bytes(reserved_bytes)));
        self.was_dense.set(1);
    }

    pub(super) fn found_sparse(&self) {
        self.spent_bytes.set(0);
        self.was_dense.set(0);
    }
}
