//! Growing and shrinking a buffer in host memory, in the account that it came from.

#![allow(unsafe_code)]

use std::mem;

use super::{
    allocate::{self, allocate, check_size, least_cost},
    core::Core,
    handle::KeepAlive,
    raw::RawAllocation,
    recall::with_recall,
    refusal::refuse,
    request::{Form, Piece, Placement},
    resize::{move_to_own_segment, resize_in_place, shrink_in_place},
};
use crate::{
    account::{Account, Moving},
    base::{
        error::AllocError,
        sanitizer,
        settings::{MANY_SEGMENTS, QUOTA_REMAP_BYTES, REMAP_BYTES, roomy_bytes},
    },
    pages::{Pages, Refusal, Source},
    storage::AnyHost,
};

type Raw = RawAllocation<AnyHost>;

impl Placement<'_> {
    /// Where a buffer with this `alignment` can lie.
    pub(crate) fn for_alignment(pages: &Pages<AnyHost>, alignment: u64) -> Self {
        if alignment <= AnyHost::ALIGNMENT as u64 {
            return Self::ANYWHERE;
        }
        let page_alignment = pages.storage().page_alignment().min(pages.geometry().page_bytes);
        Self::Aligned { alignment, extra_bytes: alignment.saturating_sub(page_alignment) }
    }
}

impl Raw {
    /// Makes the allocation one of at least `bytes`, with the same first `used_bytes`. If those are copied, the
    /// old allocation goes to `free_old`. After an error it has the same address and contents.
    pub(crate) fn grow(
        &mut self,
        used_bytes: u64,
        bytes: u64,
        free_old: &dyn Fn(Self),
    ) -> Result<(), AllocError> {
        // SAFETY: the allocation stays in this account, and the pool is kept alive below.
        let Some((core, account)) = (unsafe { self.home() }) else {
            let limit = "the capacity of a buffer that has no pool";
            return Err(AllocError::TooLarge { requested_bytes: bytes, limit, limit_bytes: 0 });
        };
        let keep_alive = KeepAlive::new(core);
        let result = Resizer { core, account, raw: self, used_bytes, free_old }.grow(bytes);
        keep_alive.finish();
        result
    }

    /// Gives back what it can beyond the first `used_bytes`. If those are copied, the old allocation goes to
    /// `free_old`.
    pub(crate) fn shrink(&mut self, used_bytes: u64, free_old: &dyn Fn(Self)) {
        // SAFETY: as in `grow`.
        let Some((core, account)) = (unsafe { self.home() }) else { return };
        let keep_alive = KeepAlive::new(core);
        Resizer { core, account, raw: self, used_bytes, free_old }.shrink();
        keep_alive.finish();
    }
}

struct Resizer<'a> {
    core: &'a Core<AnyHost>,
    account: &'a Account,
    raw: &'a mut Raw,
    used_bytes: u64,
    free_old: &'a dyn Fn(Raw),
}

impl Resizer<'_> {
    fn grow(&mut self, bytes: u64) -> Result<(), AllocError> {
        // Size classes grow in steps anyway. What one buffer of a quota kept to spare could be what another
        // was promised.
        if bytes > self.account.max_block_bytes(self.core.classes())
            && !self.account.is_in_a_quota()
        {
            let roomy_bytes = roomy_bytes(bytes, self.core.pages().geometry().page_bytes);
            if roomy_bytes > bytes && self.grow_to(roomy_bytes).is_ok() {
                return Ok(());
            }
        }
        self.grow_to(bytes).map_err(|refusal| {
            let mut cost_bytes = self.cost(bytes);
            if self.is_large() && !self.can_have_own_segment() {
                cost_bytes = cost_bytes.saturating_add(self.raw.capacity());
            }
            refuse(self.core, self.account, bytes, cost_bytes, refusal)
        })
    }

    fn grow_to(&mut self, bytes: u64) -> Result<(), Refusal> {
        check_size(self.core, bytes)?;
        if self.raw.run().is_some() {
            return self.grow_run(bytes);
        }
        loop {
            let Err(refusal) = self.copy_to_new(bytes) else { return Ok(()) };
            let Some(Piece::Block { .. }) = self.raw.piece() else {
                // An empty buffer needs no room for two, so only another buffer's move can have been in its way.
                self.wait_for_room(self.cost(bytes), refusal)?;
                continue;
            };
            if self.account.is_root() || !refusal.is_shortage() {
                return Err(refusal);
            }
            // A block that is alone in its slab can have the page, and grow as a run does.
            let page_bytes = self.core.pages().geometry().page_bytes;
            self.check_room(self.cost(bytes) - page_bytes)?;
            let offset = match self.take_whole_slab() {
                Some(offset) => offset,
                None if self.wait_for_room(self.cost(bytes), refusal.clone()).is_ok() => continue,
                // The moves that it has waited for may have left it alone there.
                None => self.take_whole_slab().ok_or(refusal.clone())?,
            };
            return match self.grow_former_block(offset, bytes) {
                Err(Refusal::NotFound) => Err(refusal),
                result => result,
            };
        }
    }

    /// Says whether to try again after `refusal`: in a quota, if there is room once other moves have finished.
    fn wait_for_room(&self, cost_bytes: u64, refusal: Refusal) -> Result<(), Refusal> {
        if !self.account.is_in_a_quota() || !matches!(refusal, Refusal::Cap(_)) {
            return Err(refusal);
        }
        self.check_room(cost_bytes)
    }

    /// This charges nothing, which could get another request refused.
    fn check_room(&self, cost_bytes: u64) -> Result<(), Refusal> {
        with_recall(&self.core.caches(), || self.account.check_room(cost_bytes))
    }

    fn grow_run(&mut self, bytes: u64) -> Result<(), Refusal> {
        // 1. In place. If the account has no room for the difference, no other way can serve it either.
        match resize_in_place(self.raw, bytes, Source::New) {
            Err(Refusal::NotFound) => {}
            result => return result,
        }

        // 2. A small one is copied, if there is room for both.
        let can_have_own_segment = self.can_have_own_segment();
        if !self.is_large() || !can_have_own_segment {
            match self.copy_to_new(bytes) {
                Err(refusal) if refusal.is_shortage() && can_have_own_segment => {}
                result => return result,
            }
        }

        // 3. A segment of its own, which needs no room for both.
        match move_to_own_segment(self.raw, bytes, Some(self.used_bytes)) {
            Err(Refusal::NotFound) => self.copy_to_new(bytes),
            result => result,
        }
    }

    /// Makes a block that is alone in its slab a run of that page, which has the slab's charge and reference.
    /// Returns the offset of its contents, which have not moved.
    fn take_whole_slab(&mut self) -> Option<u64> {
        let Some(Piece::Block { block, class }) = self.raw.piece() else { return None };
        let (caches, offset, bytes) =
            (self.core.caches(), block.offset().into(), self.raw.requested_bytes());
        // A block that the account has cached would look like a neighbour.
        caches.stop_caching(self.account);
        let record = caches.unowned.take(self.account.pool()).ok()?;
        self.raw.log_freed(self.core);
        let Ok(pages) = self.account.blocks()?.slabs().take_whole_slab(block) else {
            self.raw.log_live(self.core);
            caches.unowned.put(record);
            return None;
        };
        caches.accounts.mark_shrinkable(self.account);
        let tally = self.core.threads().tally();
        tally.block_freed(class, bytes);
        tally.run_hit(pages.bytes(), bytes);
        self.account.count_free(bytes, None);
        self.account.count_allocation(bytes, None, false);
        let run =
            Raw::of_account_run(record.with_pages(pages, bytes), self.account, self.raw.slot());
        mem::forget(mem::replace(self.raw, run));
        self.raw.log_live(self.core);
        Some(offset)
    }

    /// Grows a run that [`take_whole_slab`](Self::take_whole_slab) has made. Its contents move to its start
    /// only once it has grown, since an error must leave them where they are.
    fn grow_former_block(&mut self, offset: u64, bytes: u64) -> Result<(), Refusal> {
        let (used_bytes, old_bytes) = (self.used_bytes, self.raw.requested_bytes());
        let page_bytes = self.core.pages().geometry().page_bytes;
        sanitizer::unpoison(self.raw.address(), page_bytes as usize);
        let undo =
            PointAtContents { raw: self.raw, account: self.account, offset, bytes: old_bytes };
        match resize_in_place(undo.raw, bytes, Source::New) {
            Err(Refusal::NotFound) => {
                move_to_own_segment(undo.raw, bytes, Some(offset + used_bytes))
            }
            result => result,
        }?;
        mem::forget(undo);
        let (start, offset, used_bytes) =
            (self.raw.address(), offset as usize, used_bytes as usize);
        // The run may have moved to new pages.
        sanitizer::unpoison(start, page_bytes as usize);
        // SAFETY: all of this is within the run's first page. What the contents leave is cleared, since a
        // collection's bytes may be uninitialised.
        unsafe {
            start.copy_from(start.add(offset), used_bytes);
            start.add(used_bytes).write_bytes(0, page_bytes as usize - used_bytes);
        }
        Ok(())
    }

    fn shrink(&mut self) {
        let bytes = self.used_bytes;
        if bytes == 0 {
            let alignment = AnyHost::ALIGNMENT.max(self.raw.alignment() as usize);
            let empty = Raw::empty(self.core, self.account, alignment);
            return (self.free_old)(mem::replace(self.raw, empty));
        }
        let request = allocate::request(self.core, self.account, bytes, self.placement());
        if let Form::Block(class) = request.form
            && self.core.classes().block_bytes(class) < self.raw.capacity()
            && self.copy_to_new(bytes).is_ok()
        {
            return;
        }
        if bytes < self.raw.requested_bytes() {
            _ = shrink_in_place(self.raw, bytes);
        }
    }

    /// Allocates `bytes` beside the old memory, and copies the contents there.
    fn copy_to_new(&mut self, bytes: u64) -> Result<(), Refusal> {
        let _moving = self.account.is_in_a_quota().then(|| Moving::start(self.account));
        let placement = self.placement();
        let request = allocate::request(self.core, self.account, bytes, placement);
        let new = allocate(self.core, request, bytes, placement)?.raw;
        sanitizer::unpoison(new.address(), self.used_bytes as usize);
        // SAFETY: two allocations of host memory, each at least this long.
        unsafe {
            new.address().copy_from_nonoverlapping(self.raw.address(), self.used_bytes as usize)
        };
        (self.free_old)(mem::replace(self.raw, new));
        Ok(())
    }

    fn placement(&self) -> Placement<'static> {
        Placement::for_alignment(self.core.pages(), self.raw.alignment())
    }

    fn cost(&self, bytes: u64) -> u64 {
        least_cost(self.core, allocate::request(self.core, self.account, bytes, self.placement()))
    }

    /// Whether the buffer is better moved to a segment of its own than copied.
    fn is_large(&self) -> bool {
        let moves_early =
            self.account.is_in_a_quota() && self.core.pages().segment_count() < MANY_SEGMENTS;
        self.raw.capacity() >= if moves_early { QUOTA_REMAP_BYTES } else { REMAP_BYTES }
    }

    /// A new segment is only as aligned as a page, and only the system's memory can be moved to one.
    fn can_have_own_segment(&self) -> bool {
        let needs_extra_bytes =
            matches!(self.placement(), Placement::Aligned { extra_bytes: 1.., .. });
        // SAFETY: the allocation holds that page.
        !needs_extra_bytes
            && self.raw.place().is_some_and(|place| unsafe { self.core.pages().is_paged(place) })
    }
}

/// Makes a former block's run point at its contents again, after an error or a panic in the storage.
struct PointAtContents<'a> {
    raw: &'a mut Raw,
    account: &'a Account,
    offset: u64,
    bytes: u64,
}

impl Drop for PointAtContents<'_> {
    fn drop(&mut self) {
        let mut run = self.raw.run().expect("it is a run");
        run.set_buffer(self.offset, self.bytes);
        mem::forget(mem::replace(
            self.raw,
            Raw::of_account_run(run, self.account, self.raw.slot()),
        ));
    }
}
