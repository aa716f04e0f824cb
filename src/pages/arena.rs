//! The groups of segments that grow apart from each other.

use crate::base::settings::ARENAS;

/// Whom a segment was made for. Each arena grows in segments of its own.
///
/// Two threads that grew in one segment would interleave their runs, and neither's could coalesce.
/// Slabs have an arena too, because among large runs each long-lived slab would split the free space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Arena(pub(super) u32);

impl Arena {
    pub(crate) const SLABS: Self = Self(ARENAS);
    /// Stands for no arena, in a segment that was made for a single buffer.
    pub(super) const DEDICATED: Self = Self(ARENAS + 1);

    /// The number of arenas: those of the threads, and the one for slabs.
    pub(super) const COUNT: usize = ARENAS as usize + 1;

    /// The arena for the runs of the thread with this number.
    pub(crate) fn of_thread(number: u32) -> Self {
        Self(number % ARENAS)
    }

    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}
