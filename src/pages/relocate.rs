//! Moving a run to a segment of its own, where it can grow, without holding two copies of it.

#![allow(unsafe_code)]

use super::{
    arena::Arena,
    backend::Backend,
    grow::Grower,
    request::Refusal,
    run::{Address, Place},
    segment::{Claim, Contents},
    tenants::Tenant,
};
use crate::{
    base::{
        sanitizer,
        settings::{
            COPY_STEP_BYTES, REMAP_BYTES, TIGHT_COPY_STEP_BYTES, VAST_GROWTH_BYTES,
            spare_address_bytes,
        },
    },
    storage::{AsPaging, HostStorage, Paging, sparse},
};

/// Remapping a smaller run is not worth the hole that it leaves in a shared segment. The models' runs
/// are all tiny.
const LEAST_REMAP_BYTES: u64 = if cfg!(loom) { 1 } else { REMAP_BYTES };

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

/// One move in progress.
pub(super) struct Mover<'a, S: HostStorage> {
    backend: &'a Backend<S>,
    grower: Grower<'a, S>,
    /// The segment that the run is in.
    old: &'a S::Segment,
    run: Move,
    wants_huge_pages: bool,
}

impl<'a, S: HostStorage<Segment: AsPaging>> Mover<'a, S> {
    /// # Safety
    ///
    /// The caller holds the run, which is the operating system's memory in `old`, and nothing refers to
    /// it. If the move succeeds, the caller never reads the run again, and retires or decommits it.
    pub(super) unsafe fn new(
        backend: &'a Backend<S>,
        grower: Grower<'a, S>,
        old: &'a S::Segment,
        run: Move,
    ) -> Self {
        // SAFETY: the used bytes are within the run, which the caller holds and nothing refers to.
        let wants_huge_pages = unsafe {
            backend.limits().huge_pages.suits_moved_vector(run.address.0, run.used_bytes)
        };
        Self { backend, grower, old, run, wants_huge_pages }
    }

    /// Moves the contents to a segment with room to grow or, failing that, to one that just fits.
    pub(super) fn finish(self) -> Result<(Claim<'a, S::Segment>, Moved), Refusal> {
        let geometry = self.backend.geometry();
        let new_bytes = self.run.new_bytes;
        // The record of a vast segment is large, and would outlast a refusal. So the system is asked first.
        if new_bytes - self.run.old_bytes >= VAST_GROWTH_BYTES {
            self.grower.check_storage_has(new_bytes - self.run.old_bytes)?;
        }
        let spare_bytes = spare_address_bytes(new_bytes, self.backend.address_limit().is_some());
        let roomy_bytes =
            geometry.whole_pages(new_bytes + spare_bytes).min(geometry.max_segment_bytes);
        self.move_to_segment_of(roomy_bytes).or_else(|_| self.move_to_segment_of(new_bytes))
    }

    fn move_to_segment_of(
        &self,
        segment_bytes: u64,
    ) -> Result<(Claim<'a, S::Segment>, Moved), Refusal> {
        let geometry = self.backend.geometry();
        let Move { old_bytes, new_bytes, .. } = self.run;
        // All that can fail comes before the move, which cannot be undone.
        let mut charge = self.grower.charge(new_bytes - old_bytes)?;
        let vacancy = self.grower.vacancy(segment_bytes, new_bytes)?;
        let (resource, moved) = match self.remap(segment_bytes) {
            Some(resource) => (resource, Moved::Remapped),
            None => (self.copy(segment_bytes).ok_or(Refusal::NotFound)?, Moved::Copied),
        };
        charge.keep(new_bytes - old_bytes);
        let mut claim = vacancy.open(Contents {
            base: self.backend.base(&resource),
            resource,
            pages: geometry.pages(segment_bytes),
            arena: Arena::DEDICATED,
            tenant: Tenant::ROOT,
        });
        claim.keep_first(geometry.pages(new_bytes));
        claim.segment().bitmap().mark_committed(claim.pages());
        Ok((claim, moved))
    }

    /// Has the system move the run's pages to a new segment of `segment_bytes`.
    fn remap(&self, segment_bytes: u64) -> Option<S::Segment> {
        let Move { place, old_bytes, new_bytes, .. } = self.run;
        if old_bytes < LEAST_REMAP_BYTES {
            return None;
        }
        let range = place.offset()..place.offset() + old_bytes;
        // SAFETY: the caller of `new` holds these pages, and retires them if they move.
        unsafe { self.old.move_out(range, new_bytes..segment_bytes, self.wants_huge_pages) }
    }

    /// Copies the run's contents to a new segment of `segment_bytes`, and gives back the source as it goes.
    fn copy(&self, segment_bytes: u64) -> Option<S::Segment> {
        let Move { address, new_bytes, used_bytes, may_copy, .. } = self.run;
        if !may_copy {
            return None;
        }
        let storage = self.backend.storage();
        let resource = storage.allocate(segment_bytes).ok()?;
        if storage.commit(&resource, 0..new_bytes).is_err() {
            storage.release(resource);
            return None;
        }
        // One step is resident twice, and so is a huge page that it has only begun to fill. The budget pays
        // for that meanwhile, or else the steps are tiny.
        let huge_pages =
            resource.paging().and_then(Paging::huge_pages).filter(|_| self.wants_huge_pages);
        let twice_bytes = used_bytes.min(COPY_STEP_BYTES as u64)
            + huge_pages.map_or(0, |system| system.frame_bytes());
        let room = self.backend.budget().charge(self.backend.geometry().whole_pages(twice_bytes));
        let step_bytes = if room.is_some() { COPY_STEP_BYTES } else { TIGHT_COPY_STEP_BYTES };
        if room.is_some()
            && let Some(system) = huge_pages
        {
            system.advise(0..new_bytes);
        }
        let (from, to) = (address.0, storage.base(&resource).as_ptr());
        sanitizer::unpoison(from, used_bytes as usize);
        sanitizer::unpoison(to, used_bytes as usize);
        // SAFETY: the caller of `new` holds the source, and the target is new. If the copy loses some
        // of the source's pages, the decommit that follows either renews them or retires them.
        _ = unsafe { sparse::move_to_new_pages(from, to, used_bytes as usize, step_bytes) };
        Some(resource)
    }
}
