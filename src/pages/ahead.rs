//! The idle pages of a segment that were committed to complete a huge page, and that nobody has taken since.
//!
//! They are counted and released like any other idle pages. But they are known to be zero, which spares
//! `zeroed` reading them, and other arenas leave them alone, so that the run before them can still grow.
//!
//! Only a thread that holds pages adds or removes them here. The bitmap orders that before the next
//! holder's look, so this needs no ordering of its own.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use crate::base::sync::AtomicU64;

/// One range of pages, with its start in the upper half.
pub(super) struct PagesAhead(AtomicU64);

fn pack(pages: Range<u32>) -> u64 {
    u64::from(pages.start) << 32 | u64::from(pages.end)
}

fn unpack(word: u64) -> Range<u32> {
    (word >> 32) as u32..word as u32
}

fn overlap(first: &Range<u32>, second: &Range<u32>) -> bool {
    first.start.max(second.start) < first.end.min(second.end)
}

impl PagesAhead {
    pub(super) fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    /// Records `pages`, which the caller holds and knows to be zero. Earlier ones become ordinary pages.
    pub(super) fn set(&self, pages: Range<u32>) {
        self.0.store(pack(pages), Relaxed);
    }

    pub(super) fn has_any_of(&self, pages: &Range<u32>) -> bool {
        overlap(&unpack(self.0.load(Relaxed)), pages)
    }

    /// Forgets `pages`, which the caller holds, and all before them. Returns those of them that it had.
    pub(super) fn take(&self, pages: Range<u32>) -> Option<Range<u32>> {
        let rest = |word| {
            let ahead = unpack(word);
            overlap(&ahead, &pages).then(|| pack(pages.end.min(ahead.end)..ahead.end))
        };
        let ahead = unpack(self.0.fetch_update(Relaxed, Relaxed, rest).ok()?);
        Some(ahead.start.max(pages.start)..ahead.end.min(pages.end))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_known_to_be_zero_only_the_first_time_that_it_is_taken() {
        let ahead = PagesAhead::new();
        ahead.set(10..20);
        assert_eq!((ahead.take(0..10), ahead.take(20..30)), (None, None));
        assert_eq!((ahead.take(8..12), ahead.take(8..12)), (Some(10..12), None));
        assert_eq!((ahead.take(14..16), ahead.take(12..16)), (Some(14..16), None));
        assert!(ahead.has_any_of(&(0..17)));
        assert_eq!((ahead.take(0..30), ahead.take(0..30)), (Some(16..20), None));
    }
}
