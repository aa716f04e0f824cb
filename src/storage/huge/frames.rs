//! Where a segment's huge pages can lie.

use std::ops::Range;

/// The huge-page *frames* of a segment: the aligned ranges of a huge page's size, as offsets in bytes.
///
/// The segment's ends may cut the first and the last short. With huge pages of 2 MiB, a segment of 4 MiB
/// at the address 1 MiB has the frames 0..1, 1..3 and 3..4 MiB. Only the second can be a huge page.
#[derive(Clone, Copy)]
pub(crate) struct Frames {
    frame_bytes: u64,
    /// How much of the first frame lies before the segment.
    cut_bytes: u64,
    segment_bytes: u64,
}

impl Frames {
    pub(crate) fn new(frame_bytes: u64, segment_address: u64, segment_bytes: u64) -> Self {
        Self { frame_bytes, cut_bytes: segment_address % frame_bytes, segment_bytes }
    }

    pub(super) fn frame_bytes(self) -> u64 {
        self.frame_bytes
    }

    pub(super) fn segment_bytes(self) -> u64 {
        self.segment_bytes
    }

    /// The frame that has the byte at `offset`.
    pub(super) fn at(self, offset: u64) -> Range<u64> {
        self.covering(&(offset..offset + 1))
    }

    /// The frames that `range` touches.
    pub(crate) fn covering(self, range: &Range<u64>) -> Range<u64> {
        self.round_down(range.start)..self.round_up(range.end)
    }

    /// The whole frames within `range`. If there are none, this may end before it starts.
    pub(super) fn within(self, range: &Range<u64>) -> Range<u64> {
        self.round_up(range.start)..self.round_down(range.end)
    }

    /// The frames of which `range`, which is not empty, has only a part.
    pub(super) fn cut_by(self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (first, last) = (self.at(range.start), self.at(range.end - 1));
        let last = (last != first).then_some(last);
        let sticks_out = |frame: &Range<u64>| frame.start < range.start || range.end < frame.end;
        std::iter::once(first).chain(last).filter(sticks_out)
    }

    fn round_down(self, offset: u64) -> u64 {
        let frames_before = (offset + self.cut_bytes) / self.frame_bytes;
        (frames_before * self.frame_bytes).saturating_sub(self.cut_bytes)
    }

    fn round_up(self, offset: u64) -> u64 {
        let boundary = (offset + self.cut_bytes).next_multiple_of(self.frame_bytes);
        (boundary - self.cut_bytes).min(self.segment_bytes)
    }
}
