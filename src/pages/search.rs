//! Finding free pages for a request. None of this calls the storage.

use std::ops::Range;

use super::{
    arena::Arena,
    isolation::{Isolation, Scope},
    request::Source,
    segment::{Claim, Segment},
    segment_table::SegmentTable,
    summary::Want,
};
use crate::base::settings::DEDICATED_SHARE;

/// One request's search. Segments are tried by ascending id, and pages from the lowest up.
pub(super) struct Search<'a, 's, T> {
    pub(super) segments: &'a SegmentTable<T>,
    pub(super) isolation: &'a Isolation,
    pub(super) scope: Scope<'s>,
    pub(super) source: Source,
}

impl<'a, T> Search<'a, '_, T> {
    /// Claims idle pages: in `arena` if it has any, or else in another.
    ///
    /// A fully committed segment goes back only when it is empty, which a slab among its runs would prevent. So unless
    /// the storage `commits_on_demand`, or memory is short, neither takes the other's pages.
    pub(super) fn idle(
        &self,
        pages: u32,
        arena: Arena,
        commits_on_demand: bool,
    ) -> Option<Claim<'a, T>> {
        let is_short = self.source == Source::Any;
        let summary = self.segments.summary();
        let known = summary.read(Want::Idle);
        if known.longest_pages < pages && !is_short {
            return None;
        }
        if let Some(claim) =
            self.first(Want::Idle, pages, arena, |segment| segment.arena() == arena)
        {
            return Some(claim);
        }
        // The summary speaks for all segments of runs, so a search that skipped some must not change it.
        let mut has_skipped =
            !self.isolation.all_suit(self.scope) || (!commits_on_demand && arena == Arena::SLABS);
        let may_use = |segment: &Segment<T>| {
            let other = segment.arena();
            if other == arena || is_short {
                return other != arena;
            }
            if !commits_on_demand {
                return arena != Arena::SLABS && other != Arena::SLABS;
            }
            let is_too_large =
                other == Arena::DEDICATED && segment.pages() / DEDICATED_SHARE > pages;
            has_skipped |= is_too_large && segment.bitmap().find(Want::Idle, pages).is_some();
            !is_too_large
        };
        if let Some(claim) = self.first(Want::Idle, pages, arena, may_use) {
            return Some(claim);
        }
        if !has_skipped {
            summary.record(Want::Idle, known, pages - 1);
        }
        None
    }

    /// Claims free pages, committed or not: in `arena`, or anywhere if memory is short.
    pub(super) fn free(&self, pages: u32, arena: Arena) -> Option<Claim<'a, T>> {
        self.first(Want::Free, pages, arena, |segment| {
            segment.arena() == arena || self.source == Source::Any
        })
    }

    /// Claims exactly `pages` of the segment with this `id`.
    pub(super) fn at(&self, id: u32, pages: Range<u32>) -> Option<Claim<'a, T>> {
        let segment = &self.segments[id];
        let want = if self.source == Source::Idle { Want::Idle } else { Want::Free };
        if !segment.seems(want, pages.clone()) {
            return None;
        }
        let claim = segment.claim(pages)?;
        self.suits(segment).then_some(claim)
    }

    /// Claims all of an empty segment whose number of pages is within `page_counts`.
    pub(super) fn empty_segment(&self, page_counts: Range<u32>) -> Option<Claim<'a, T>> {
        for segment in self.segments.shared() {
            // The second look is the exact one.
            if self.suits(segment)
                && let Some(whole) = segment.claim_all(page_counts.clone())
                && self.suits(segment)
            {
                return Some(whole);
            }
        }
        None
    }

    fn first(
        &self,
        want: Want,
        pages: u32,
        arena: Arena,
        mut may_use: impl FnMut(&Segment<T>) -> bool,
    ) -> Option<Claim<'a, T>> {
        for segment in self.segments.shared() {
            while may_use(segment) && self.suits(segment) {
                let Some(claim) = segment.claim_first(want, pages) else { break };
                // Pages that were committed ahead lie where the segment's own arena grows next.
                let is_a_guest = segment.arena() != arena && self.source != Source::Any;
                if is_a_guest && segment.ahead().has_any_of(&claim.pages()) {
                    break;
                }
                // Before the claim, the pages may have been decommitted, or the whole segment replaced.
                if (want == Want::Free || claim.is_committed()) && self.suits(segment) {
                    return Some(claim);
                }
            }
        }
        None
    }

    fn suits(&self, segment: &Segment<T>) -> bool {
        self.isolation.suits(self.segments, segment.id(), self.scope)
    }
}
