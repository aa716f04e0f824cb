//! What the operating system's memory can do beyond a [`Storage`](super::Storage).

use std::ops::Range;

/// What became of pages that the system was asked to take back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(any(unix, windows)), allow(dead_code))]
pub(crate) enum Released {
    Yes,
    /// They are as they were.
    No,
    /// Their addresses may now be somebody else's, and must never be used or unmapped.
    Lost,
}

/// A segment that is a mapping of the process. Ranges are whole pages of it, in bytes.
#[allow(unsafe_code)]
pub(crate) trait Paging {
    /// What a range is after the storage has failed to decommit it.
    fn failed_decommit(&self) -> Released;

    /// Gives back the addresses, and says whether the system could.
    ///
    /// # Safety
    ///
    /// Nothing refers to the range, or will if this succeeds.
    unsafe fn unmap(&self, range: Range<u64>) -> bool;

    /// Gets back the addresses of pages that have moved away, with no memory behind them. Says whether it could:
    /// another thread may have mapped something there meanwhile.
    fn map_again(&self, range: Range<u64>) -> bool {
        let _ = range;
        false
    }

    /// Leaves all unmapping to the caller from now on, since some of the addresses are gone.
    fn disown(&self);

    /// `None` on a system without transparent huge pages.
    fn huge_pages(&self) -> Option<&dyn HugePaging>;
}

/// A mapping on a system with transparent huge pages. A *frame* is an aligned range of their size.
#[allow(unsafe_code)]
pub(crate) trait HugePaging {
    fn frame_bytes(&self) -> u64;

    /// Asks for huge pages. The system uses them for the frames that lie whole in advised ranges.
    fn advise(&self, range: Range<u64>);

    /// Withdraws that advice. The system would otherwise fill the holes in a frame to make it a huge page.
    fn keep_small(&self, range: Range<u64>);

    /// Splits the huge page that has the page at `page_offset`, so that a part of it can be released.
    fn split(&self, page_offset: u64);

    /// Whether the committed page at `page_offset` had been written, if the system tells. Asking brings
    /// the page in, so only the first answer about it means anything.
    fn was_written(&self, page_offset: u64) -> Option<bool>;

    /// Makes a decommitted range as it was when reserved: not charged to the process, and with no
    /// page table that would stand in the way of a huge page.
    ///
    /// # Safety
    ///
    /// Nothing refers to the range.
    unsafe fn reset(&self, range: Range<u64>) -> Released;
}

/// A host storage's segment.
#[allow(unsafe_code)]
pub(crate) trait AsPaging: Sized {
    /// `None` unless the segment is the operating system's memory.
    fn paging(&self) -> Option<&dyn Paging> {
        None
    }

    /// Moves the pages of `range` to the start of a new segment, in huge pages if `huge`. That segment
    /// is committed up to `rest.start`, and ends at `rest.end`. If the system cannot, nothing has moved.
    ///
    /// # Safety
    ///
    /// `range` is whole committed pages that nothing else refers to, and no longer than `rest.start`.
    /// If they move, the caller disowns this segment and never uses their addresses again.
    unsafe fn move_out(&self, range: Range<u64>, rest: Range<u64>, huge: bool) -> Option<Self> {
        let _ = (range, rest, huge);
        None
    }
}
