//! All the thread states of one pool, and the ways to flush them.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::{
    counters::{SharedCounters, Tally, Totals},
    flagged::{Flagged, for_each_fenced},
    lookup::{QuickSlot, Slot},
    state::{Barrier, CriticalSection, Template, ThreadData, ThreadState},
};
use crate::base::{
    containers::{Array, IdSet, Reader, Records},
    error::AllocError,
    settings::{KEPT_CACHE_METADATA_BYTES, KEPT_EXITED_THREADS},
    sync::{Clock, Gauge, membarrier, wait_for},
};

/// Which of the other active threads to flush. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    Exited,
    /// Those whose grace period has run out.
    Paused,
    /// Those that are between jobs, if the caller is about to start one.
    Idle,
    All,
}

pub(crate) struct Threads {
    /// A state is held by the thread that owns it, and by each live run of its cache.
    states: Records<Registered>,
    /// The threads that may have something to flush.
    active: IdSet,
    /// About how many those are.
    active_count: Gauge,
    shared_counters: SharedCounters,
    /// One sum of all caches' bookkeeping, at an address that the states can keep.
    cache_metadata_bytes: Array<Gauge>,
    clock: Clock,
    /// Last, so that no other pool has the slot before every state is orphaned.
    slot: Slot,
}

/// The pool's share in a thread state.
struct Registered(NonNull<ThreadState>);

impl Registered {
    fn state(&self) -> &ThreadState {
        // SAFETY: a state lives until it is orphaned.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // SAFETY: a pool closes before it ends.
        unsafe { ThreadState::orphan(self.0) }
    }
}

/// The calling thread.
impl Threads {
    pub(crate) fn new() -> Result<Self, AllocError> {
        membarrier::prepare();
        Ok(Self {
            states: Records::new(),
            active: IdSet::new(),
            active_count: Gauge::default(),
            shared_counters: SharedCounters::new(),
            cache_metadata_bytes: Array::new(1, |_| Gauge::default())?,
            clock: Clock::new(),
            slot: Slot::new()?,
        })
    }

    pub(crate) fn quick_slot(&self) -> QuickSlot {
        self.slot.quick()
    }

    /// The calling thread's state, if it has one and the pool is open.
    #[inline]
    pub(crate) fn own(&self) -> Option<&ThreadState> {
        // SAFETY: the entry keeps a closed state alive for this check, and the pool an open one.
        let state = unsafe { self.slot.get()?.as_ref() };
        if state.is_closed() { None } else { Some(state) }
    }

    /// Starts a critical section, if the calling thread has a state that is open and that no flusher wants.
    #[inline]
    pub(crate) fn enter(&self) -> Option<CriticalSection<'_>> {
        // SAFETY: the state is this thread's, and nothing in a critical section starts another.
        unsafe { ThreadState::enter(self.slot.get()?) }
    }

    /// Gives the calling thread a state, if it has none and fewer than `max_count` are in use. Says whether that
    /// is one which another thread left. The pool is open.
    pub(crate) fn register(&self, max_count: u64, template: impl FnOnce() -> Template) -> bool {
        let mut is_adopted = false;
        if self.own().is_none() {
            self.slot.fill(|| {
                if let Some(vacant) = self.states.read().iter().find(|it| it.state().adopt()) {
                    is_adopted = true;
                    return Some(vacant.0);
                }
                if self.states.count() >= max_count {
                    return None;
                }
                let new = self.states.add(|id| {
                    self.active.reserve(id)?;
                    ThreadState::new(id, template(), self.cache_metadata_bytes.start())
                        .map(Registered)
                });
                Some(new.ok()?.0)
            });
        }
        is_adopted
    }

    /// Does what [`CriticalSection::end_free`] does, after a critical section that was simply dropped. The
    /// pool must outlive the call.
    pub(crate) fn empty_own_if_closed(&self) {
        // SAFETY: the entry is this thread's state, and nothing in a critical section comes here.
        unsafe {
            if let Some(state) = self.slot.get()
                && state.as_ref().is_flagged()
            {
                ThreadState::empty_if_closed(state);
            }
        }
    }

    /// Whether the calling thread has freed as many runs as it has allocated.
    pub(crate) fn is_between_jobs(&self) -> bool {
        self.own().is_none_or(|own| own.counters().is_between_jobs())
    }

    /// The counters that the calling thread writes.
    #[inline]
    pub(crate) fn tally(&self) -> Tally<'_> {
        match self.own() {
            Some(state) => state.counters().own_tally(),
            None => self.shared_counters.tally(),
        }
    }
}

/// All threads.
impl Threads {
    pub(crate) fn read(&self) -> States<'_> {
        States { threads: self, reader: self.states.read() }
    }

    pub(crate) fn count(&self) -> usize {
        self.states.count() as usize
    }

    /// `block_bytes` has the size of each class in use.
    pub(crate) fn totals(&self, block_bytes: impl Iterator<Item = u64> + Clone) -> Totals {
        self.shared_counters.sum_with(self.read().iter().map(ThreadState::counters), block_bytes)
    }

    /// The states themselves, without what their caches point to.
    pub(crate) fn state_bytes(&self) -> u64 {
        self.states.metadata_bytes()
            + self.states.count() * size_of::<ThreadState>() as u64
            + self.states.id_set_bytes()
    }

    pub(crate) fn cache_metadata_bytes(&self) -> u64 {
        self.cache_metadata_bytes[0].get()
    }

    /// Lets flushers know of a thread that is about to have something to flush.
    pub(crate) fn activate(&self, id: u32) {
        if self.active.insert(id) {
            self.active_count.add(1);
        }
    }

    /// For a caller that has the thread's data, and goes on to empty its cache and its remote frees.
    pub(crate) fn deactivate(&self, thread: &ThreadState) {
        if self.active.remove(thread.id()) {
            self.active_count.subtract(1);
        }
    }

    pub(crate) fn active_count(&self) -> u64 {
        (self.active_count.get() as i64).max(0) as u64
    }

    /// Whether any thread but the calling one is active.
    pub(crate) fn has_others(&self) -> bool {
        self.read().others().next().is_some()
    }
}

/// Keeps all of a pool's thread states from being freed.
pub(crate) struct States<'a> {
    threads: &'a Threads,
    reader: Reader<'a, Registered>,
}

impl States<'_> {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &ThreadState> {
        self.reader.iter().map(Registered::state)
    }

    fn active(&self) -> impl Iterator<Item = &ThreadState> {
        self.threads.active.iter().filter_map(|id| self.reader.get(id)).map(Registered::state)
    }

    /// The active threads, but for the calling one.
    pub(super) fn others(&self) -> impl Iterator<Item = &ThreadState> {
        let own_id = self.threads.own().map(ThreadState::id);
        self.active().filter(move |thread| Some(thread.id()) != own_id)
    }
}

/// Freeing bookkeeping. The pool is open.
impl Threads {
    /// Frees what the caches have to spare, and the states of exited threads. Says `false` if it met a cache in use,
    /// which is worth another try.
    pub(crate) fn shrink(&self) -> bool {
        let is_large =
            |thread: &ThreadState| thread.cache_metadata_bytes() > KEPT_CACHE_METADATA_BYTES;
        let has_shrunk_all = self.flush_where(is_large, |_, data| data.cache.shrink_metadata());
        self.remove_exited();
        has_shrunk_all
    }

    /// Calls `empty` for each cache that may have gained unused records since the last call. Says `false` if it met one in use.
    pub(crate) fn flush_shrinkable(&self, empty: impl Fn(&ThreadState, &mut ThreadData)) -> bool {
        self.flush_where(ThreadState::is_shrinkable, |thread, data| {
            empty(thread, data);
            thread.mark_shrunk();
        })
    }

    /// Calls `work` on the data of each thread that is `wanted` and can be reached. Says whether none was in use.
    fn flush_where(
        &self,
        wanted: impl Fn(&ThreadState) -> bool,
        work: impl Fn(&ThreadState, &mut ThreadData),
    ) -> bool {
        let states = self.read();
        let threads = states.iter().filter(|thread| wanted(thread) && !self.is_unreachable(thread));
        !self.flush_each(threads, work).was_any_in_use
    }

    pub(crate) fn has_exited(&self) -> bool {
        self.read().iter().any(ThreadState::is_vacant)
    }

    pub(crate) fn has_many_exited(&self) -> bool {
        self.count() > KEPT_EXITED_THREADS
            && self
                .read()
                .iter()
                .filter(|thread| thread.is_vacant())
                .nth(KEPT_EXITED_THREADS)
                .is_some()
    }

    /// Frees the states of the exited threads that have been flushed, and whose runs have all come back.
    pub(crate) fn remove_exited(&self) {
        for id in self.states.present_ids() {
            // As its owner, this thread holds the state and keeps new threads from it.
            let adopted = self.states.read().get(id).filter(|it| it.state().adopt()).map(|it| it.0);
            let Some(state) = adopted else { continue };
            // SAFETY: the thread owns the state, is in no critical section, and has no entry for it. If no run is
            // live, nobody else holds it.
            unsafe {
                let is_unused = ThreadState::enter(state).is_some_and(|mut section| {
                    section.with_quickly(|data| !data.is_active && data.cache.is_unused())
                });
                let removed = if is_unused { self.states.try_remove(id) } else { None };
                if removed.is_some() {
                    self.shared_counters.absorb(state.as_ref().counters());
                    self.cache_metadata_bytes[0].subtract(state.as_ref().cache_metadata_bytes());
                }
                ThreadState::disown(state);
            }
        }
    }
}

/// After a `fork`.
impl Threads {
    /// Treats every thread as one that has exited, the calling one too, so that its next operation is a slow one.
    /// Calls `each` for the data that is whole, and `lost` for any that may be half changed and is given up. Says whether
    /// there was any of that.
    ///
    /// # Safety
    ///
    /// The process has one thread.
    pub(crate) unsafe fn forget_owners(
        &self,
        mut each: impl FnMut(&mut ThreadData),
        lost: impl Fn(&ThreadData),
    ) -> bool {
        self.slot.forget();
        // SAFETY: the caller's promise.
        unsafe { self.states.forget_readers() };
        let mut has_lost_any = false;
        for thread in self.read().iter() {
            // SAFETY: the caller's promise. A vacant state's data is nobody's.
            if unsafe { thread.vacate_after_fork() && thread.try_flush(&mut each).is_some() } {
                // A thread may have stopped between a remote free and this.
                self.activate(thread.id());
            } else {
                // SAFETY: the caller's promise.
                unsafe { thread.read_after_fork(&lost) };
                self.states.hide(thread.id());
                self.shared_counters.absorb(thread.counters());
                self.deactivate(thread);
                has_lost_any = true;
            }
        }
        has_lost_any
    }
}

/// What became of an attempt to flush several threads.
#[derive(Default)]
struct FlushOutcome {
    has_flushed_any: bool,
    /// By its owner, or by another flusher.
    was_any_in_use: bool,
}

/// Flushing.
impl Threads {
    /// Calls `work` on the data of each other thread within `reach`, except those that are in a critical
    /// section or that another flusher has. Says whether there was any.
    pub(crate) fn flush(
        &self,
        reach: Reach,
        work: impl FnMut(&ThreadState, &mut ThreadData),
    ) -> bool {
        // Workers that take turns pass their memory along whole, and so interleave nothing.
        let starts_a_job = reach == Reach::Idle && self.is_between_jobs();
        let mut now = None;
        let is_within_reach = |thread: &&ThreadState| {
            let counters = thread.counters();
            if reach == Reach::All || thread.is_vacant() {
                return true;
            }
            if reach == Reach::Exited {
                return false;
            }
            (starts_a_job && counters.has_had_runs() && counters.is_between_jobs())
                || !thread.is_in_grace_period(*now.get_or_insert_with(|| self.clock.nanoseconds()))
        };
        self.flush_each(self.read().others().filter(is_within_reach), work).has_flushed_any
    }

    fn flush_each<'a>(
        &self,
        threads: impl Iterator<Item = &'a ThreadState>,
        mut work: impl FnMut(&ThreadState, &mut ThreadData),
    ) -> FlushOutcome {
        let mut outcome = FlushOutcome::default();
        let flagged = threads.map(|thread| self.request_flush(thread));
        for_each_fenced(flagged, |thread| {
            // SAFETY: the owner is out, and will see the request.
            let has_flushed = thread.is_quiet()
                && unsafe { thread.try_flush(|data| work(thread, data)) }.is_some();
            outcome.has_flushed_any |= has_flushed;
            outcome.was_any_in_use |= !has_flushed;
        });
        outcome
    }

    /// Calls `work` on the data of each other active thread, and says whether none was in use.
    pub(crate) fn flush_every_other(
        &self,
        work: impl FnMut(&ThreadState, &mut ThreadData),
    ) -> bool {
        !self.flush_each(self.read().others(), work).was_any_in_use
    }

    /// Calls `work` on the data of every thread, the calling one too, and waits for those that are in use.
    pub(crate) fn flush_waiting(&self, mut work: impl FnMut(&ThreadState, &mut ThreadData)) {
        let states = self.read();
        for_each_fenced(states.iter().map(|thread| self.request_flush(thread)), |thread| {
            wait_for(|| thread.is_quiet().then_some(()));
            // SAFETY: the owner is out, and will see the request.
            wait_for(|| unsafe { thread.try_flush(|data| work(thread, data)) });
        });
    }

    /// Ends all caching, and calls `work` on the data of each active thread, except those that will empty
    /// their own. No other thread is in a slow path, since those hold a handle.
    pub(crate) fn close(&self, mut work: impl FnMut(&mut ThreadData)) {
        let own_id = self.own().map(ThreadState::id);
        let states = self.read();
        for thread in states.iter() {
            thread.close();
        }
        // An inactive thread's cache has no room, so its owner cannot be adding to it.
        let flagged = states.active().map(|thread| {
            let barrier = if Some(thread.id()) == own_id { Barrier::Fence } else { thread.close() };
            Flagged { thread, barrier, _request: None }
        });
        for_each_fenced(flagged, |thread| {
            if thread.is_quiet() {
                // SAFETY: the owner is out, and will see that the state is closed.
                unsafe { thread.try_flush(&mut work) };
            }
        });
    }

    /// Whether an active thread cannot be flushed.
    pub(crate) fn has_unreachable(&self) -> bool {
        !membarrier::is_available()
            && self.read().active().any(|thread| self.is_unreachable(thread))
    }

    /// Whether another thread counts on a `membarrier` call that has begun to fail. It can be flushed again
    /// once it has taken a slow path, or has exited.
    fn is_unreachable(&self, thread: &ThreadState) -> bool {
        !membarrier::is_available()
            && thread.barrier() == Barrier::Membarrier
            && !self.is_own(thread)
    }

    fn is_own(&self, thread: &ThreadState) -> bool {
        self.own().is_some_and(|own| own.id() == thread.id())
    }

    fn request_flush<'a>(&self, thread: &'a ThreadState) -> Flagged<'a> {
        let (request, barrier) = thread.request_flush();
        Flagged {
            thread,
            barrier: if self.is_own(thread) { Barrier::Fence } else { barrier },
            _request: Some(request),
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // Other threads give their states up when they exit, or when they use the slot's next pool.
        self.slot.clear();
    }
}
