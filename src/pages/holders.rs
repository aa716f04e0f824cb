//! The count of all that keeps a pool alive: its taken pages and its pins.
//!
//! A buffer may outlive its pool's handles, and a reference count would cost each buffer two atomic
//! operations. The pages that are out of the map serve instead, since a hit does not change them. A *pin*
//! keeps the pool alive without a page. Both are in one word, so one operation sees that both are zero.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crossbeam_utils::CachePadded;

use crate::base::sync::AtomicU64;

/// One pin. The bits below count pages, and cannot overflow: the bitmaps for so many would take 256 GiB.
/// The bits above have room for 2²⁴ pins, which is enough for one a thread but not for one a buffer.
const PIN: u64 = 1 << 40;

pub(super) struct Holders(CachePadded<AtomicU64>);

impl Holders {
    /// No pages, and one pin.
    pub(super) fn new() -> Self {
        Self(CachePadded::new(AtomicU64::new(PIN)))
    }

    pub(super) fn add_pages(&self, pages: u32) {
        self.0.fetch_add(pages.into(), Relaxed);
    }

    pub(super) fn remove_pages(&self, pages: u32) {
        self.0.fetch_sub(pages.into(), Relaxed);
    }

    pub(super) fn pages(&self) -> u64 {
        self.0.load(Relaxed) % PIN
    }

    pub(super) fn pin(&self) {
        self.0.fetch_add(PIN, Relaxed);
    }

    pub(super) fn is_one_pin(&self) -> bool {
        self.0.load(Relaxed) == PIN
    }

    pub(super) fn word(&self) -> &AtomicU64 {
        &self.0
    }

    /// Takes a pin from a [`word`](Self::word), and says whether nothing is left.
    pub(super) fn unpin(word: &AtomicU64) -> bool {
        // Release: publishes this thread's use of the pool to the last `unpin`, whose Acquire puts
        // every use before the pool's end. A separate fence would be invisible to ThreadSanitizer.
        word.fetch_sub(PIN, AcqRel) == PIN
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_last_pin_is_not_the_end_while_a_page_is_taken() {
        let holders = Holders::new();
        holders.add_pages(3);
        assert!(!holders.is_one_pin());
        assert!(!Holders::unpin(holders.word()));

        holders.pin();
        assert_eq!(holders.pages(), 3);
        holders.remove_pages(3);
        assert!(holders.is_one_pin());
        assert!(Holders::unpin(holders.word()));
    }
}
