//! Changing the size of a run without holding two copies of it.
//!
//! The caller has a handle to the allocation's pool, or a [`KeepAlive`](super::handle::KeepAlive). After an
//! error nothing has changed, and [`Refusal::NotFound`] says that this way cannot serve it.

#![allow(unsafe_code)]

use std::ptr;

use super::{
    allocate::charge,
    caches::Caches,
    core::Core,
    metadata,
    raw::RawAllocation,
    request::{Form, Request},
    room,
};
use crate::{
    account::{Account, Charge},
    front_end::{LiveRun, NoRoom, UnownedRuns},
    pages::{Grant, Move, Place, Refusal, Run, Scope, Source},
    storage::{AsPaging, HostStorage, Storage},
};

/// A run that is about to change its size.
struct Resize<'a, S: Storage> {
    core: &'a Core<S>,
    account: &'a Account,
    old_run_bytes: u64,
    old_requested_bytes: u64,
    run_bytes: u64,
    requested_bytes: u64,
    /// For the pages that it gains.
    charge: Charge<'a>,
}

impl<S: Storage> Resize<'_, S> {
    /// Charges for making `raw` an allocation of `bytes`, if it is a run that could have as many.
    fn start(raw: &RawAllocation<S>, bytes: u64) -> Result<(Self, LiveRun), Refusal> {
        let run = raw.run().ok_or(Refusal::NotFound)?;
        // SAFETY: the allocation stays in this account, and outlives the resize.
        let (core, account) = unsafe { raw.home() }.expect("it is a run");
        let geometry = core.pages().geometry();
        if !(1..=geometry.max_segment_bytes - run.skip_bytes()).contains(&bytes) {
            return Err(Refusal::NotFound);
        }
        let run_bytes = geometry.whole_pages(run.skip_bytes() + bytes);
        let resize = Self {
            core,
            account,
            old_run_bytes: run.bytes(),
            old_requested_bytes: run.requested_bytes(),
            run_bytes,
            requested_bytes: bytes,
            charge: charge(&core.caches(), account, run_bytes.saturating_sub(run.bytes()))?,
        };
        Ok((resize, run))
    }

    /// Counts the change, and refunds the pages that the run has lost.
    fn finish(self, raw: &RawAllocation<S>) {
        let more_run_bytes = self.run_bytes.wrapping_sub(self.old_run_bytes);
        let more_requested_bytes = self.requested_bytes.wrapping_sub(self.old_requested_bytes);
        self.core.threads().tally().resized(more_run_bytes, more_requested_bytes);
        if !self.account.is_root() {
            self.account.count_resize(more_requested_bytes, more_run_bytes);
        }
        raw.log_live(self.core);
        self.core.note_peak();
        self.charge.keep(u64::MAX);
        let lost_bytes = self.old_run_bytes.saturating_sub(self.run_bytes);
        drop(Charge::take_over(self.account, self.account.page_cost(lost_bytes)));
        if metadata::paid_bytes(self.core.root()) > 0 {
            // The run may have left a record behind.
            self.core.accounts().offer_bookkeeping();
        }
    }
}

/// Makes `raw` an allocation of `bytes` where it lies. It must be a run of the calling thread's cache or of none,
/// and `source` must have the pages after it.
pub(crate) fn resize_in_place<S: Storage>(
    raw: &mut RawAllocation<S>,
    bytes: u64,
    source: Source,
) -> Result<(), Refusal> {
    let (resize, mut run) = Resize::start(raw, bytes)?;
    let (caches, tenant) = (resize.core.caches(), resize.account.tenant());
    let old_end = run.end();
    // Pages that it gains may be another tenant's up to this place. Beyond it they are new, and zero.
    let mut dirty_end = u64::MAX;
    let mut take_at = |place, bytes| {
        let _flight = caches.in_flight.enter();
        resize.core.supply().before_growth_in_place(bytes);
        let grant = caches.pages.take_at(place, bytes, Scope::of(tenant), source);
        let Grant { memory: pages, dirty_bytes, .. } = grant.map_err(|_| Refusal::NotFound)?;
        dirty_end = pages.place().0.saturating_add(dirty_bytes);
        Ok(pages)
    };
    if !run.is_unowned() {
        resize_in_cache(&caches, &mut run, resize.run_bytes, take_at)?;
    } else if resize.run_bytes > run.bytes() {
        run.extend(take_at(old_end, resize.run_bytes - run.bytes())?);
    } else if resize.run_bytes < run.bytes() {
        caches.pages.give_back(run.split_off(resize.run_bytes));
    }
    if run.end() > old_end {
        // SAFETY: the run has just gained these pages.
        unsafe {
            caches.pages.hand_over_by_writing(
                old_end,
                run.end().0 - old_end.0,
                dirty_end - old_end.0,
                tenant,
            )
        };
    }
    let has_grown = run.end() > old_end;
    run.set_buffer(run.skip_bytes(), bytes);
    resize.finish(raw);
    if has_grown {
        // The rest of a huge page may have become idle, and the idle cap may have no room for it.
        room::release_for(&caches, 0);
    }
    Ok(())
}

fn resize_in_cache<S: Storage>(
    caches: &Caches<'_, S>,
    run: &mut LiveRun,
    run_bytes: u64,
    take_at: impl FnOnce(Place, u64) -> Result<Run, Refusal>,
) -> Result<(), Refusal> {
    let mut resize_with = |mut more: Option<Run>| {
        let result = caches.with_own(|thread, data| {
            if !ptr::addr_eq(run.home().thread.0, thread) {
                return Err(NoRoom::Blocked);
            }
            caches.collect(thread, &mut data.cache);
            if let Some(pages) = more.take() {
                more = data.cache.add(pages).err();
            }
            thread.mark_shrinkable();
            data.cache.resize(run, run_bytes)
        });
        if let Some(unused) = more {
            caches.pages.give_back(unused);
        }
        result.unwrap_or(Err(NoRoom::Blocked))
    };
    let result = match resize_with(None) {
        Err(NoRoom::Needs { place, bytes }) => resize_with(Some(take_at(place, bytes)?)),
        result => result,
    };
    result.map_err(|_| Refusal::NotFound)
}

/// Makes a run of any thread's cache shorter where it lies. It may then have another record.
pub(crate) fn shrink_in_place<S: Storage>(
    raw: &mut RawAllocation<S>,
    bytes: u64,
) -> Result<(), Refusal> {
    resize_in_place(raw, bytes, Source::Idle).or_else(|refusal| {
        // SAFETY: the allocation keeps its pool alive.
        let (core, _) = unsafe { raw.home() }.ok_or(refusal)?;
        make_unowned(core, raw);
        resize_in_place(raw, bytes, Source::Idle)
    })
}

/// Takes a run out of its thread's cache, so that any thread can resize it.
fn make_unowned<S: Storage>(core: &Core<S>, raw: &mut RawAllocation<S>) {
    let caches = core.caches();
    if let Some(run) = raw.run().filter(|run| !run.is_unowned())
        && let Ok(record) = caches.unowned.take(run.home().pool)
    {
        raw.log_freed(core);
        let (skip_bytes, bytes) = (run.skip_bytes(), run.requested_bytes());
        let mut unowned = record.with_pages(run.into_pages().0.expect("it has pages"), bytes);
        unowned.set_buffer(skip_bytes, bytes);
        caches.detach_pages(raw.replace_run(unowned));
        raw.log_live(core);
    }
}

/// Grows a run of the system's memory to `bytes` in a segment of its own. It remaps the pages. Failing that, it
/// copies the first `used_bytes` if it is given some, and releases the old pages as it goes.
pub(crate) fn move_to_own_segment<S: HostStorage<Segment: AsPaging>>(
    raw: &mut RawAllocation<S>,
    bytes: u64,
    used_bytes: Option<u64>,
) -> Result<(), Refusal> {
    let (resize, run) = Resize::start(raw, bytes)?;
    let (core, caches, skip_bytes) = (resize.core, resize.core.caches(), run.skip_bytes());
    // SAFETY: the allocation holds that page.
    if resize.run_bytes <= run.bytes() || !unsafe { caches.pages.is_paged(run.start()) } {
        return Err(Refusal::NotFound);
    }
    metadata::settle(core, resize.account)?;
    // This comes first, since nothing may fail once the pages have moved.
    let mut spare = SpareRecord {
        unowned: caches.unowned,
        record: Some(caches.unowned.take(run.home().pool)?),
    };
    let plan = Move {
        place: run.start(),
        address: run.address(),
        old_bytes: run.bytes(),
        new_bytes: resize.run_bytes,
        used_bytes: skip_bytes + used_bytes.unwrap_or(run.requested_bytes()),
        may_copy: used_bytes.is_some(),
    };
    let growth = Request::new(resize.account, resize.run_bytes - run.bytes(), Form::Segment);
    // Until the move has ended there are two runs, and the account is charged for only one.
    let flight = caches.in_flight.enter();
    // SAFETY: the allocation holds the run, which is passed on below.
    let (pages, moved) =
        core.supply().serve_anew(&flight, growth, || unsafe { caches.pages.move_run(plan) })?;
    // SAFETY: the new run is this thread's, and none of it is to be cleared.
    unsafe {
        caches.pages.hand_over_by_writing(pages.place(), pages.bytes(), 0, resize.account.tenant())
    };

    let mut new_run = spare.record.take().expect("it is taken once").with_pages(pages, bytes);
    new_run.set_buffer(skip_bytes, bytes);
    raw.log_freed(core);
    let old_pages = caches.detach_pages(raw.replace_run(new_run)).expect("it had pages");
    caches.pages.end_move(old_pages, moved);
    drop(flight);
    resize.finish(raw);
    Ok(())
}

/// An unowned record that goes back unless it gets pages.
struct SpareRecord<'a> {
    unowned: &'a UnownedRuns,
    record: Option<LiveRun>,
}

impl Drop for SpareRecord<'_> {
    fn drop(&mut self) {
        if let Some(record) = self.record.take() {
            self.unowned.put(record);
        }
    }
}
