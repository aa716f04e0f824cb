//! A record for each thread that uses a pool, with its heap and its counters, and the means by which
//! one thread empties another's heap.

#![allow(unsafe_code)]

mod activity;
mod counters;
mod inbox;
mod local;
mod record;

use std::{
    ptr::{self, NonNull},
    sync::atomic::Ordering::{Relaxed, SeqCst},
};

use self::{
    counters::Counters,
    local::Slot,
    record::{Bar, Needs},
};
pub(crate) use self::{
    counters::{Tally, Totals},
    inbox::Notice,
    local::NearSlot,
    record::{Shard, Template, Visit},
};
use crate::{
    base::{
        containers::{IdSet, Table},
        error::AllocError,
        sync::{AtomicBool, Clock, Gauge, fence, membarrier, wait_for},
    },
    front_end::Heap,
};

/// How many shards a revoker flags for each fence.
const REVOKE_BATCH: usize = if cfg!(loom) { 4 } else { 64 };

/// Whose heaps to revoke, among the other threads' that are active.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Those that are not busy, or whose thread has exited.
    Paused,
    /// Those too that are between jobs, if the caller is about to start one.
    Idle,
    All,
}

pub(crate) struct Shards {
    records: Table<Record>,
    /// The shards whose heap or inbox may hold something.
    active: IdSet,
    /// About how many those are.
    active_count: Gauge,
    /// For threads that have no shard.
    strays: Counters,
    clock: Clock,
    /// What each shard's flag of that name should be.
    is_observed: AtomicBool,
    /// Last, so that no other pool has the slot before every record is orphaned.
    slot: Slot,
}

/// The pool's share in a shard.
struct Record(NonNull<Shard>);

impl Record {
    fn shard(&self) -> &Shard {
        // SAFETY: a shard lives until it is orphaned.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        // SAFETY: a pool closes before it ends.
        unsafe { Shard::orphan(self.0) }
    }
}

impl Shards {
    pub(crate) fn new() -> Result<Self, AllocError> {
        membarrier::prepare();
        let (records, active) = (Table::new(), IdSet::new());
        Ok(Self {
            records,
            active,
            active_count: Gauge::default(),
            strays: Counters::new(),
            clock: Clock::new(),
            is_observed: AtomicBool::new(false),
            slot: Slot::new()?,
        })
    }

    pub(crate) fn near_slot(&self) -> NearSlot {
        self.slot.near()
    }

    /// The calling thread's shard, if it has one and the pool is open.
    #[inline]
    fn own(&self) -> Option<&Shard> {
        // SAFETY: the entry keeps a closed shard alive for this check, and the pool an open one.
        self.slot.get().map(|shard| unsafe { shard.as_ref() }).filter(|shard| !shard.is_closed())
    }

    /// Starts a visit to the calling thread's heap, if it has one that is open and that no revoker holds.
    #[inline]
    pub(crate) fn visit(&self) -> Option<Visit<'_>> {
        // SAFETY: the shard is this thread's, and nothing in a visit starts another.
        unsafe { Shard::enter(self.slot.get()?) }
    }

    /// Gives the calling thread a shard, if it has none and can have one, and says whether that is one
    /// which another thread left. The pool is open.
    pub(crate) fn register(&self, template: impl FnOnce() -> Template) -> bool {
        let mut vacant = None;
        if self.own().is_none() {
            self.slot.fill(|| {
                vacant = self
                    .records
                    .iter()
                    .map(|(_, record)| record)
                    .find(|record| record.shard().adopt());
                let new = |id| self.active.reserve(id).and_then(|()| Shard::new(id, template()));
                Some(vacant.or_else(|| self.records.push(|id| new(id).map(Record)).ok())?.0)
            });
            // Either `observe` finds the new shard, or this finds what that has set.
            fence(SeqCst);
            self.follow_observer();
        }
        vacant.is_some()
    }

    /// Sends every free from now on down the slow path, or stops that, and says how it was. A free that is
    /// under way ends before the next [`sweep`](Self::sweep) does. One thread calls this at a time.
    pub(crate) fn observe(&self, is_observed: bool) -> bool {
        let was_observed = self.is_observed.swap(is_observed, Relaxed);
        if is_observed && !was_observed {
            fence(SeqCst);
            self.iter().for_each(|shard| shard.set_observed(true));
        }
        was_observed
    }

    /// Brings the thread's own flag up to date, and says whether frees are observed.
    pub(crate) fn follow_observer(&self) -> bool {
        loop {
            let is_observed = self.is_observed.load(Relaxed);
            let Some(own) = self.own().filter(|own| own.is_observed() != is_observed) else {
                return is_observed;
            };
            own.set_observed(is_observed);
            // If that undid what `observe` has just done, the next look shows it.
            fence(SeqCst);
        }
    }

    /// Does for a visit that kept nothing what [`Visit::end_free`] does. The pool must outlive the call.
    pub(crate) fn empty_own_if_closed(&self) {
        // SAFETY: the entry is this thread's shard, and nothing in a visit comes here.
        self.slot.get().into_iter().for_each(|shard| unsafe { Shard::after_a_visit(shard) });
    }

    /// The calling thread's number in this pool.
    pub(crate) fn own_id(&self) -> Option<u32> {
        self.own().map(|shard| shard.id)
    }

    /// The counters that the calling thread writes.
    pub(crate) fn tally(&self) -> Tally<'_> {
        self.own().map_or(self.strays.tally(true), |shard| shard.counters.tally(false))
    }

    /// `block_bytes` has the size of each class in use.
    pub(crate) fn add_to(
        &self,
        totals: &mut Totals,
        block_bytes: impl Iterator<Item = u64> + Clone,
    ) {
        for counters in self.iter().map(|shard| &shard.counters).chain([&self.strays]) {
            counters.add_to(totals, block_bytes.clone());
        }
    }

    /// It wraps.
    pub(crate) fn live_bytes(&self) -> u64 {
        let counters = self.iter().map(|shard| &shard.counters).chain([&self.strays]);
        counters.map(Counters::live_bytes).fold(0, u64::wrapping_add)
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        let shards: u64 = self.iter().map(Shard::metadata_bytes).sum();
        self.records.metadata_bytes() + self.active.metadata_bytes() + shards
    }

    /// Lets revokers know of a shard that is about to hold something.
    pub(crate) fn activate(&self, shard: &Shard) {
        self.active_count.add(self.active.insert(shard.id).into());
    }

    /// For a caller that has the shard's heap, and goes on to empty it and its inbox.
    pub(crate) fn deactivate(&self, shard: &Shard) {
        self.active_count.add(u64::from(self.active.remove(shard.id)).wrapping_neg());
    }

    pub(crate) fn active_count(&self) -> u64 {
        (self.active_count.get() as i64).max(0) as u64
    }

    /// The other threads' shards that may hold something.
    pub(crate) fn others(&self) -> impl Iterator<Item = &Shard> {
        let own = self.own_id();
        self.active.iter().filter(move |&id| Some(id) != own).map(|id| self.records[id].shard())
    }

    /// Calls `work` on each heap within `reach`, except those whose owner is in the middle of an
    /// operation, and says whether there was any. The caller's own is among them only `with_own`.
    pub(crate) fn revoke(
        &self,
        reach: Reach,
        with_own: bool,
        mut work: impl FnMut(&Shard, &mut Heap),
    ) -> bool {
        let mut time = None;
        // Workers that take turns pass one heap along, whole, and so interleave nothing.
        let starts_a_job =
            reach == Reach::Idle && self.own().is_none_or(|own| own.counters.is_between_jobs());
        let within_reach = |shard: &&Shard| {
            let mut is_busy = || {
                let now = *time.get_or_insert_with(|| self.clock.nanoseconds());
                shard.activity.is_busy(&shard.counters, now)
            };
            let can_pass_on =
                starts_a_job && shard.counters.has_had_runs() && shard.counters.is_between_jobs();
            reach == Reach::All || shard.is_vacant() || can_pass_on || !is_busy()
        };
        let own = self.own_id();
        let active = self.active.iter().filter(|&id| with_own || Some(id) != own);
        let shards = active.map(|id| self.records[id].shard()).filter(within_reach);
        let mut any = false;
        for_quiet(shards.map(|shard| bar(shard, own)), false, |shard, _bar| {
            // SAFETY: `for_quiet` passes on only shards whose owner is out and will see the bar.
            any |= unsafe { shard.with_revoked_heap(|heap| work(shard, heap)) }.is_some();
        });
        any
    }

    /// Calls `work` on every heap, and waits for those that are in use.
    pub(crate) fn sweep(&self, mut work: impl FnMut(&Shard, &mut Heap)) {
        let own = self.own_id();
        for_quiet(self.iter().map(|shard| bar(shard, own)), true, |shard, _bar| {
            // SAFETY: as in `revoke`.
            wait_for(|| unsafe { shard.with_revoked_heap(|heap| work(shard, heap)) });
        });
    }

    /// Ends all caching, and calls `work` on each active heap, except those that their owner will
    /// empty. No other thread is in a slow path, since those hold a handle.
    pub(crate) fn close(&self, mut work: impl FnMut(&Shard, &mut Heap)) {
        let own = self.own().map_or(ptr::null(), ptr::from_ref);
        self.iter().for_each(|shard| _ = shard.close());
        // An inactive heap has no room, so its owner cannot be adding to it.
        let flagged = self.active.iter().map(|id| self.records[id].shard()).map(|shard| {
            (shard, if ptr::eq(shard, own) { Needs::Fence } else { shard.close() }, ())
        });
        for_quiet(flagged, false, |shard, ()| {
            // SAFETY: the owner is out, and will see that the shard is closed.
            _ = unsafe { shard.with_revoked_heap(|heap| work(shard, heap)) }
        });
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Shard> {
        self.records.iter().map(|(_, record)| record.shard())
    }
}

impl Drop for Shards {
    fn drop(&mut self) {
        // Other threads give theirs up when they exit, or use the slot's next pool.
        self.slot.clear();
    }
}

/// Bars a shard, for a thread whose own has the number `own`.
fn bar(shard: &Shard, own: Option<u32>) -> (&Shard, Needs, Bar<'_>) {
    let (bar, needs) = shard.bar();
    (shard, if Some(shard.id) == own { Needs::Fence } else { needs }, bar)
}

/// Fences after `flagged` has set a flag in each shard, and calls `each` for the quiet ones. If it
/// `waits`, that is all of them, unless the fence fails.
fn for_quiet<'a, T>(
    flagged: impl Iterator<Item = (&'a Shard, Needs, T)>,
    waits: bool,
    mut each: impl FnMut(&'a Shard, T),
) {
    let mut flagged = flagged.fuse().peekable();
    while flagged.peek().is_some() {
        let batch: [_; REVOKE_BATCH] = std::array::from_fn(|_| flagged.next());
        fence(SeqCst);
        let remote = |needs: &Needs| *needs == Needs::Membarrier;
        let fenced =
            batch.iter().flatten().any(|(_, needs, _)| remote(needs)) && membarrier::heavy();
        for (shard, needs, item) in batch.into_iter().flatten() {
            let is_quiet = || wait_for(|| Some(shard.is_quiet()).filter(|&quiet| quiet || !waits));
            if (fenced || !remote(&needs)) && is_quiet() {
                each(shard, item);
            }
        }
    }
}
