//! Moving a run to a segment of its own, where it can grow, without holding two copies of it.

#![allow(unsafe_code)]

use std::{cell::Cell, ops::Range};

use super::{
    grow::Refusal,
    huge::HugePages,
    map::Pages,
    run::{Address, Place, Run},
};
use crate::{
    base::{
        sanitizer,
        settings::{REMAP_BYTES, spare_bytes_to_grow},
    },
    storage::{AsPaging, HostStorage, Paging, sparse},
};

/// A run that is to move, and the size that it is to have.
#[derive(Clone, Copy)]
pub(crate) struct Move {
    /// Where the run starts.
    pub(crate) place: Place,
    pub(crate) address: Address,
    pub(crate) old_bytes: u64,
    /// Whole pages, and more than `old_bytes`.
    pub(crate) new_bytes: u64,
    /// The run's contents end at this offset.
    pub(crate) used_bytes: u64,
    /// Whether the contents may be copied, if the pages cannot be remapped or are too few.
    pub(crate) may_copy: bool,
}

/// How a run's contents reached their new segment.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) enum Moved {
    Remapped,
    Copied,
}

impl<S: HostStorage<Segment: AsPaging>> Pages<S> {
    /// Moves a run's contents to the start of a new segment, and returns the new run. The budget is
    /// charged only for the difference. After an error nothing has changed.
    ///
    /// # Safety
    ///
    /// The caller holds the run, which is the operating system's memory, and nothing refers to it. On success
    /// the caller passes it to [`end_move`](Self::end_move), and never reads it again.
    pub(crate) unsafe fn move_run(&self, run: Move) -> Result<(Run, Moved), Refusal> {
        let Move { place, address, old_bytes, new_bytes, used_bytes, may_copy } = run;
        let huge = match self.limits.huge_pages {
            HugePages::Earned => sparse::is_full(address.0, used_bytes),
            when => when == HugePages::Always,
        };
        let moved = Cell::new(Moved::Remapped);
        let to_segment_of = |segment_bytes: u64| {
            let mover = |old: &S::Segment, pages: Range<u64>| {
                let rest = new_bytes..segment_bytes;
                // Moving few pages is not worth the hole that it leaves in a shared segment.
                if old_bytes >= REMAP_BYTES
                    // SAFETY: the caller's promise.
                    && let Some(new) = unsafe { old.move_out(pages, rest.clone(), huge) }
                {
                    moved.set(Moved::Remapped);
                    return Some(new);
                }
                if !may_copy {
                    return None;
                }
                moved.set(Moved::Copied);
                // SAFETY: the caller's promise.
                unsafe { self.copy_out(address.0, used_bytes, rest, huge) }
            };
            // SAFETY: the caller's promise.
            unsafe {
                self.move_to_new_segment((place, old_bytes), (new_bytes, segment_bytes), mover)
            }
        };
        let spare_bytes = spare_bytes_to_grow(new_bytes, self.address_limit().is_some());
        let roomy_bytes =
            self.geometry.whole_pages(new_bytes + spare_bytes).min(self.geometry.max_segment_bytes);
        let run = to_segment_of(roomy_bytes).or_else(|_| to_segment_of(new_bytes))?;
        Ok((run, moved.get()))
    }

    /// Gives up the run that [`move_run`](Self::move_run) has moved.
    pub(crate) fn end_move(&self, old: Run, moved: Moved) {
        match moved {
            Moved::Remapped => self.moved_out(old),
            Moved::Copied => self.copied_out(old),
        }
    }

    /// A new segment that is committed up to `rest` and ends with it, and starts with the `bytes` at `from`.
    ///
    /// # Safety
    ///
    /// As for [`sparse::move_bytes`] at `from`, whose memory the caller goes on to decommit.
    unsafe fn copy_out(
        &self,
        from: *mut u8,
        bytes: u64,
        rest: Range<u64>,
        huge: bool,
    ) -> Option<S::Segment> {
        let segment = self.storage.allocate(rest.end).ok()?;
        if self.storage.commit(&segment, 0..rest.start).is_err() {
            self.storage.release(segment);
            return None;
        }
        if huge && let Some(paging) = segment.paging().and_then(Paging::huge_pages) {
            paging.advise(0..rest.start);
        }
        let to = self.storage.base(&segment).as_ptr();
        sanitizer::unpoison(from, bytes as usize);
        sanitizer::unpoison(to, bytes as usize);
        // SAFETY: the caller's promise, and the segment is new. If the copy loses some of the source's pages,
        // the decommit that follows either renews them or retires them.
        _ = unsafe { sparse::move_bytes(from, to, bytes as usize) };
        Some(segment)
    }
}
