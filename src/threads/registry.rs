//! All the thread states of one pool, and the ways to flush them.

#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::atomic::Ordering::SeqCst};

use super::{
    counters::{Counters, Tally, Totals},
    lookup::{QuickSlot, Slot},
    state::{Barrier, CriticalSection, FlushRequest, Template, ThreadData, ThreadState},
};
use crate::base::{
    containers::{IdSet, Table},
    error::AllocError,
    sync::{Clock, Gauge, fence, membarrier, wait_for},
};

/// How many threads share one fence in a flush.
const FLUSH_BATCH: usize = if cfg!(loom) { 4 } else { 64 };

/// Which of the other active threads to flush. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reach {
    /// Those whose grace period has run out, and those that have exited.
    Paused,
    /// Those that are between jobs, if the caller is about to start one.
    Idle,
    All,
}

pub(crate) struct Threads {
    states: Table<Registered>,
    /// The threads that may have something to flush.
    active: IdSet,
    /// About how many those are.
    active_count: Gauge,
    /// For threads that have no state.
    shared_counters: Counters,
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
            states: Table::new(),
            active: IdSet::new(),
            active_count: Gauge::default(),
            shared_counters: Counters::new(),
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

    /// Gives the calling thread a state, if it has none and can have one. Says whether that is one which
    /// another thread left. The pool is open.
    pub(crate) fn register(&self, template: impl FnOnce() -> Template) -> bool {
        let mut is_adopted = false;
        if self.own().is_none() {
            self.slot.fill(|| {
                let vacant = self.states.iter().find(|(_, it)| it.state().adopt());
                if let Some((_, registered)) = vacant {
                    is_adopted = true;
                    return Some(registered.0);
                }
                let new = self.states.push(|id| {
                    self.active.reserve(id)?;
                    ThreadState::new(id, template()).map(Registered)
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

    /// The counters that the calling thread writes.
    #[inline]
    pub(crate) fn tally(&self) -> Tally<'_> {
        match self.own() {
            Some(state) => state.counters().own_tally(),
            None => self.shared_counters.shared_tally(),
        }
    }
}

/// All threads.
impl Threads {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &ThreadState> {
        self.states.iter().map(|(_, registered)| registered.state())
    }

    /// `block_bytes` has the size of each class in use.
    pub(crate) fn totals(&self, block_bytes: impl Iterator<Item = u64> + Clone) -> Totals {
        let mut totals = Totals::default();
        for counters in self.iter().map(ThreadState::counters).chain([&self.shared_counters]) {
            counters.add_to(&mut totals, block_bytes.clone());
        }
        totals
    }

    pub(crate) fn metadata_bytes(&self) -> u64 {
        let states: u64 = self.iter().map(ThreadState::metadata_bytes).sum();
        self.states.metadata_bytes() + self.active.metadata_bytes() + states
    }

    /// Lets flushers know of a thread that is about to have something to flush.
    pub(crate) fn activate(&self, thread: &ThreadState) {
        if self.active.insert(thread.id()) {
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

    /// The active threads, but for the calling one.
    pub(crate) fn others(&self) -> impl Iterator<Item = &ThreadState> {
        let own_id = self.own().map(ThreadState::id);
        self.active.iter().filter(move |&id| Some(id) != own_id).map(|id| self.states[id].state())
    }
}

/// Flushing.
impl Threads {
    /// Calls `work` on the data of each other thread within `reach`, except those that are in a critical
    /// section or that another flusher has. Says whether there was any.
    pub(crate) fn flush(
        &self,
        reach: Reach,
        mut work: impl FnMut(&ThreadState, &mut ThreadData),
    ) -> bool {
        // Workers that take turns pass their memory along whole, and so interleave nothing.
        let starts_a_job =
            reach == Reach::Idle && self.own().is_none_or(|own| own.counters().is_between_jobs());
        let mut now = None;
        let is_within_reach = |thread: &&ThreadState| {
            let counters = thread.counters();
            reach == Reach::All
                || thread.is_vacant()
                || (starts_a_job && counters.has_had_runs() && counters.is_between_jobs())
                || !thread.is_in_grace_period(*now.get_or_insert_with(|| self.clock.nanoseconds()))
        };
        let mut has_flushed = false;
        let flagged =
            self.others().filter(is_within_reach).map(|thread| self.request_flush(thread));
        for_each_fenced(flagged, |thread| {
            // SAFETY: the owner is out, and will see the request.
            has_flushed |= thread.is_quiet()
                && unsafe { thread.try_flush(|data| work(thread, data)) }.is_some();
        });
        has_flushed
    }

    /// Calls `work` on the data of every thread, the calling one too, and waits for those that are in use.
    pub(crate) fn flush_waiting(&self, mut work: impl FnMut(&ThreadState, &mut ThreadData)) {
        for_each_fenced(self.iter().map(|thread| self.request_flush(thread)), |thread| {
            wait_for(|| thread.is_quiet().then_some(()));
            // SAFETY: the owner is out, and will see the request.
            wait_for(|| unsafe { thread.try_flush(|data| work(thread, data)) });
        });
    }

    /// Ends all caching, and calls `work` on the data of each active thread, except those that will empty
    /// their own. No other thread is in a slow path, since those hold a handle.
    pub(crate) fn close(&self, mut work: impl FnMut(&mut ThreadData)) {
        let own_id = self.own().map(ThreadState::id);
        for thread in self.iter() {
            thread.close();
        }
        // An inactive thread's cache has no room, so its owner cannot be adding to it.
        let flagged = self.active.iter().map(|id| {
            let thread = self.states[id].state();
            let barrier = if Some(id) == own_id { Barrier::Fence } else { thread.close() };
            Flagged { thread, barrier, _request: None }
        });
        for_each_fenced(flagged, |thread| {
            if thread.is_quiet() {
                // SAFETY: the owner is out, and will see that the state is closed.
                unsafe { thread.try_flush(&mut work) };
            }
        });
    }

    /// Whether an active thread counts on a `membarrier` call that has begun to fail. It can be flushed again
    /// once it has taken a slow path, or has exited.
    pub(crate) fn has_unreachable(&self) -> bool {
        !membarrier::is_available()
            && self.others().any(|thread| thread.barrier() == Barrier::Membarrier)
    }

    fn request_flush<'a>(&self, thread: &'a ThreadState) -> Flagged<'a> {
        let (request, barrier) = thread.request_flush();
        let is_own = self.own().is_some_and(|own| own.id() == thread.id());
        Flagged {
            thread,
            barrier: if is_own { Barrier::Fence } else { barrier },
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

/// A thread in whose state a flusher has set a flag.
struct Flagged<'a> {
    thread: &'a ThreadState,
    barrier: Barrier,
    _request: Option<FlushRequest<'a>>,
}

/// Fences after each batch of `flagged`, and calls `each` for the threads that are then sure to see their
/// flag. That is all of them, unless `membarrier` fails.
fn for_each_fenced<'a>(
    flagged: impl Iterator<Item = Flagged<'a>>,
    mut each: impl FnMut(&'a ThreadState),
) {
    let mut flagged = flagged.fuse().peekable();
    while flagged.peek().is_some() {
        let batch: [_; FLUSH_BATCH] = std::array::from_fn(|_| flagged.next());
        fence(SeqCst);
        let needs_membarrier = batch.iter().flatten().any(|it| it.barrier == Barrier::Membarrier);
        let has_fenced_all = needs_membarrier && membarrier::heavy();
        for flagged in batch.into_iter().flatten() {
            if has_fenced_all || flagged.barrier == Barrier::Fence {
                each(flagged.thread);
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use testkit::threads::beside_sleepers;

    use super::*;
    use crate::{front_end::RunShape, pages::Address};

    /// The threads of a pool that has no memory.
    struct NoPool(Threads);

    // SAFETY: as for a pool, whose threads share their states by the protocol in `state`.
    unsafe impl Sync for NoPool {}

    impl NoPool {
        fn new() -> Self {
            Self(Threads::new().unwrap())
        }

        /// Makes the calling thread active, and in the middle of a job.
        fn start_a_job(&self) {
            let shape =
                RunShape { page_bytes: 4096, max_bytes: 4096, colour_bytes: 0, pads: false };
            self.0.register(|| Template { pool: Address::NONE, shape, empty_closed: |_| () });
            self.0.activate(self.0.own().unwrap());
            self.0.tally().run_hit(4096, 4096);
        }

        fn count_flushed(&self, reach: Reach) -> usize {
            let mut count = 0;
            self.0.flush(reach, |_, _| count += 1);
            count
        }
    }

    impl Drop for NoPool {
        fn drop(&mut self) {
            self.0.close(|_| ());
        }
    }

    #[test]
    fn a_flusher_that_stalls_keeps_only_one_thread_from_others() {
        let (pool, mut reached) = (NoPool::new(), Vec::new());
        let flush_twice = || {
            pool.0.flush(Reach::All, |_, _| reached.push(pool.count_flushed(Reach::All)));
        };
        beside_sleepers(4, || pool.start_a_job(), flush_twice);
        assert_eq!(reached, [3; 4]);
    }

    #[test]
    fn a_busy_thread_is_flushed_only_at_a_limit() {
        let pool = NoPool::new();
        let poll = || {
            assert_eq!(pool.count_flushed(Reach::Idle), 1, "the first poll knows nothing");
            // As if the thread had done a quarter of an hour's worth of work since.
            let tally = pool.0.others().next().unwrap().counters().shared_tally();
            for _ in 0..1_000_000 {
                tally.run_hit(4096, 4096);
            }
            assert_eq!(pool.count_flushed(Reach::Idle), 0);
            assert_eq!(pool.count_flushed(Reach::All), 1);
        };
        beside_sleepers(1, || pool.start_a_job(), poll);
    }
}
