//! Where a segment's huge pages can lie.

use std::ops::Range;

/// The *chunks* of a segment: aligned ranges of a huge page's size, in pages from its start. The first
/// and the last may be cut short by its ends.
#[derive(Clone, Copy)]
pub(super) struct Chunks {
    pub(super) len: u32,
    /// How many pages of the first lie before the segment.
    pub(super) cut: u32,
    pub(super) segment_pages: u32,
}

impl Chunks {
    pub(super) fn floor(self, page: u32) -> u32 {
        ((page + self.cut) / self.len * self.len).saturating_sub(self.cut)
    }

    pub(super) fn ceil(self, page: u32) -> u32 {
        ((page + self.cut).next_multiple_of(self.len) - self.cut).min(self.segment_pages)
    }

    /// The chunk that `page` is in.
    pub(super) fn around(self, page: u32) -> Range<u32> {
        self.floor(page)..self.ceil(page + 1)
    }

    /// The full chunks within `pages`. It ends before it starts if they do not reach a boundary.
    pub(super) fn within(self, pages: &Range<u32>) -> Range<u32> {
        self.ceil(pages.start)..self.floor(pages.end)
    }
}
