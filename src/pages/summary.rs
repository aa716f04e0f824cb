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
    pub(super) longest: u32,
}

pub(super) struct Summary {
    frees: AtomicU32,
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
        Reading {
            frees,
            longest: if (note >> 32) as u32 == frees { note as u32 } else { u32::MAX },
        }
    }

    /// Notes the result of a search that began with `reading`.
    pub(super) fn record(&self, want: Want, reading: Reading, longest: u32) {
        let note = (u64::from(reading.frees) << 32) | u64::from(longest);
        self.notes[want as usize].store(note, Relaxed);
    }

    /// A count that rises with each free, and wraps.
    pub(super) fn frees(&self) -> u32 {
        self.frees.load(Relaxed)
    }

    /// Voids the notes, after bits were cleared.
    pub(super) fn outdate(&self) {
        self.frees.fetch_add(1, Release);
    }
}
