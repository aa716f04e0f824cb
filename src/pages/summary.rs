//! What a failed search learnt about a stretch of the bitmap, so that the next can skip it.
//!
//! A note holds an upper bound on the longest run there, and the number of frees that the search
//! had seen. Claims only shorten runs, so the note is true until that number changes.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::base::sync::{AtomicU32, AtomicU64};

/// Which pages a search is after.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Want {
    /// Free, and with memory behind them.
    Idle,
    /// Free.
    Free,
}

/// A summary as one search found it.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    frees: u32,
    /// No run of wanted pages is longer.
    pub(super) longest_pages: u32,
}

pub(super) struct Summary {
    frees: AtomicU32,
    /// One for each [`Want`]: the number of frees in the high half, and the bound in the low half.
    notes: [AtomicU64; 2],
}

impl Summary {
    /// The summary of pages that are all taken.
    pub(super) fn new() -> Self {
        Self { frees: AtomicU32::new(0), notes: [AtomicU64::new(0), AtomicU64::new(0)] }
    }

    #[inline]
    pub(super) fn read(&self, want: Want) -> Reading {
        // Acquire: pairs with `outdate`, so that the search sees the bits of every free it counts.
        let frees = self.frees.load(Acquire);
        let note = self.notes[want as usize].load(Relaxed);
        let is_current = (note >> 32) as u32 == frees;
        Reading { frees, longest_pages: if is_current { note as u32 } else { u32::MAX } }
    }

    /// Notes the result of a search that began with `reading`.
    pub(super) fn record(&self, want: Want, reading: Reading, longest_pages: u32) {
        let note = (u64::from(reading.frees) << 32) | u64::from(longest_pages);
        self.notes[want as usize].store(note, Relaxed);
    }

    /// A count that rises with each free, and wraps.
    pub(super) fn frees(&self) -> u32 {
        self.frees.load(Relaxed)
    }

    /// Voids the notes, after bits were cleared.
    pub(super) fn outdate(&self) {
        // Release: pairs with `read`, and publishes the cleared bits.
        self.frees.fetch_add(1, Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_note_holds_until_the_next_free_even_one_during_its_search() {
        let summary = Summary::new();
        summary.outdate();
        let reading = summary.read(Want::Idle);
        summary.record(Want::Idle, reading, 7);
        assert_eq!(summary.read(Want::Idle).longest_pages, 7);
        assert_eq!(summary.read(Want::Free).longest_pages, u32::MAX);

        summary.outdate();
        summary.record(Want::Idle, reading, 7);
        assert_eq!(summary.read(Want::Idle).longest_pages, u32::MAX);
    }
}
