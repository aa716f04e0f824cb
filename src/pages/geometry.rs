//! The sizes that a pool derives from its storage and its budget.

use std::ops::Range;

use super::run::Place;
use crate::{
    base::{error::AllocError, settings::PAGE_BYTES},
    storage::{Storage, checked_alignment},
};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    pub(crate) alignment: u64,
    pub(crate) page_bytes: u64,
    pub(crate) max_segment_bytes: u64,
    /// Whether only committed pages count, rather than whole segments.
    pub(crate) commits_on_demand: bool,
}

impl Geometry {
    pub(super) fn new(storage: &impl Storage, max_bytes: u64) -> Result<Self, AllocError> {
        let invalid = |cause| Err(AllocError::InvalidConfig(cause));
        let alignment = checked_alignment(storage.alignment())?;
        let granularity = storage.commit_granularity();
        if granularity.is_some_and(|bytes| !bytes.is_power_of_two()) {
            return invalid("the storage's commit granularity is not a power of two");
        }
        let largest_bytes = storage.max_segment_bytes();
        // Pages shrink until the budget holds 64 and a segment 4, so that a small pool still serves
        // several sizes. A budget of 64 KiB gets pages of 1 KiB, if the storage allows them.
        let fitting_bytes = (max_bytes / 64).min(largest_bytes / 4).max(1);
        let wanted_bytes = PAGE_BYTES.min(1 << fitting_bytes.ilog2());
        let page_bytes = wanted_bytes.max(alignment).max(granularity.unwrap_or(0));
        if page_bytes > 1 << 30 || page_bytes / alignment > 1 << 20 {
            return invalid("the storage's alignment or commit granularity is too coarse");
        }
        if largest_bytes < page_bytes {
            return invalid("the storage's largest segment is smaller than one page");
        }
        if max_bytes < page_bytes {
            return invalid("max_bytes is smaller than one page");
        }
        // Offsets must fit a `Place`, and sums of page numbers a `u32`.
        let addressable_bytes = Place::MAX_SEGMENT_BYTES.min(page_bytes << 30);
        let max_segment_bytes = largest_bytes.min(addressable_bytes) & !(page_bytes - 1);
        Ok(Self {
            alignment,
            page_bytes,
            max_segment_bytes,
            commits_on_demand: granularity.is_some(),
        })
    }

    /// `bytes`, at most the largest segment, rounded up to whole pages.
    #[inline]
    pub(crate) fn whole_pages(&self, bytes: u64) -> u64 {
        (bytes + self.page_bytes - 1) & !(self.page_bytes - 1)
    }

    /// The number of whole pages in `bytes`, or in the largest segment if that is less.
    #[inline]
    pub(super) fn pages(&self, bytes: u64) -> u32 {
        (bytes.min(self.max_segment_bytes) >> self.page_bytes.trailing_zeros()) as u32
    }

    #[inline]
    pub(super) fn bytes(&self, pages: u32) -> u64 {
        u64::from(pages) * self.page_bytes
    }

    #[inline]
    pub(super) fn byte_range(&self, pages: Range<u32>) -> Range<u64> {
        self.bytes(pages.start)..self.bytes(pages.end)
    }

    /// The pages between two offsets that are multiples of a page.
    pub(super) fn page_range(&self, offsets: Range<u64>) -> Range<u32> {
        self.pages(offsets.start)..self.pages(offsets.end)
    }
}
