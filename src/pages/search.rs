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
    /// Unless `slabs_may_mix` with runs, or memory is short, neither takes the other's pages.
    pub(super) fn idle(
        &self,
        pages: u32,
        arena: Arena,
        slabs_may_mix: bool,
    ) -> Option<Claim<'a, T>> {
        let is_short = self.source == Source::Any;
        let summary = self.segments.summary();
        let known = summary.read(Want::Idle);
        if known.longest_pages < pages && !is_short {
            return None;
        }
        if let Some(claim) = self.first(Want::Idle, pages, arena, |other| other == arena) {
            return Some(claim);
        }
        let may_use = |other| {
            let would_mix = arena == Arena::SLABS || other == Arena::SLABS;
            other != arena && (!would_mix || slabs_may_mix || is_short)
        };
        if let Some(claim) = self.first(Want::Idle, pages, arena, may_use) {
            return Some(claim);
        }
        // The summary speaks for all segments of runs, so a search that skipped some must not change it.
        if self.isolation.all_suit(self.scope) && (slabs_may_mix || arena != Arena::SLABS) {
            summary.record(Want::Idle, known, pages - 1);
        }
        None
    }

    /// Claims free pages, committed or not: in `arena`, or anywhere if memory is short.
    pub(super) fn free(&self, pages: u32, arena: Arena) -> Option<Claim<'a, T>> {
        self.first(Want::Free, pages, arena, |other| other == arena || self.source == Source::Any)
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
        may_use: impl Fn(Arena) -> bool,
    ) -> Option<Claim<'a, T>> {
        for segment in self.segments.shared() {
            while may_use(segment.arena()) && self.suits(segment) {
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
