//! A storage and a global allocator that call back into the pool they serve.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::{Cell, RefCell},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Wake, Waker},
};

use tensorpool::{OffsetPool, Pool, PoolBuilder, Storage, StorageError};
use testkit::{
    balance::assert_empty,
    random::Random,
    storage::{INJECTED, Mock, Segment, Shape},
    threads::without_hanging,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Allocate,
    Release,
    Commit,
    Decommit,
    Flush,
    GlobalAllocator,
}

type Hook = (Call, &'static dyn Fn());

thread_local! {
    static HOOK: Cell<Option<Hook>> = const { Cell::new(None) };
    static HOOKS_RUN: Cell<u64> = const { Cell::new(0) };
}

/// Runs the thread's hook if it is for `call`, but not from within itself.
fn run_hook(call: Call) {
    if let Some((_, hook)) = HOOK.get().filter(|hook| hook.0 == call) {
        HOOK.set(None);
        HOOKS_RUN.set(HOOKS_RUN.get() + 1);
        hook();
        HOOK.set(Some((call, hook)));
    }
}

/// Runs `work` with a hook, and returns how often that ran.
fn hooked(call: Call, hook: impl Fn() + 'static, work: impl FnOnce()) -> u64 {
    HOOK.set(Some((call, Box::leak(Box::new(hook)))));
    work();
    HOOK.set(None);
    HOOKS_RUN.take()
}

struct Hooked(Mock);

impl Storage for Hooked {
    type Segment = Segment;
    type Resource<'a> = ();

    fn alignment(&self) -> u64 {
        self.0.alignment()
    }
    fn commit_granularity(&self) -> Option<u64> {
        self.0.commit_granularity()
    }
    fn allocate(&self, bytes: u64) -> Result<Segment, StorageError> {
        run_hook(Call::Allocate);
        self.0.allocate(bytes)
    }
    fn release(&self, segment: Segment) {
        run_hook(Call::Release);
        self.0.release(segment);
    }
    fn commit(&self, segment: &Segment, range: Range<u64>) -> Result<(), StorageError> {
        run_hook(Call::Commit);
        self.0.commit(segment, range)
    }
    fn decommit(&self, segment: &Segment, range: Range<u64>) -> Result<(), StorageError> {
        run_hook(Call::Decommit);
        self.0.decommit(segment, range)
    }
    fn flush(&self) {
        run_hook(Call::Flush);
    }
    fn resource(&self, _: &Segment, _: Range<u64>) {}
}

fn build(builder: PoolBuilder, shape: Shape) -> OffsetPool<Hooked> {
    builder.build_offsets(Hooked(Mock::new(shape))).unwrap()
}

/// Every kind of call, of which any may be refused.
fn use_offsets(pool: &OffsetPool<Hooked>, random: &mut Random) {
    let child = pool.child("child", 1 << 20).unwrap();
    let quota = child.try_quota(512 << 10).map_or(child.clone(), |quota| (*quota).clone());
    let held = [pool, &child, &quota, pool, &child, &quota]
        .map(|pool| pool.allocate(random.log_uniform(32, 1 << 20) as u64));
    match random.below(8) {
        0 => _ = pool.trim(),
        1 => _ = pool.trim_to(100_000),
        2 => _ = pool.snapshot(),
        3 => _ = child.stats(),
        _ => drop(held),
    }
}

#[test]
fn each_method_of_a_storage_may_use_the_pool() {
    use Call::{Allocate, Commit, Decommit, Flush, Release};
    let on_demand = [Allocate, Release, Commit, Decommit, Flush].map(|call| (Shape::LAZY, call));
    let fully_committed = [Allocate, Release, Flush].map(|call| (Shape::EAGER, call));
    let budget = Pool::builder().max_bytes(3 << 20);
    for (shape, call) in on_demand.into_iter().chain(fully_committed) {
        for builder in [Pool::builder(), budget.clone(), budget.clone().max_idle_bytes(300_000)] {
            without_hanging(move || {
                let pool = build(builder, shape);
                let (inner, random) = (pool.clone(), RefCell::new(Random(1)));
                let hook = move || use_offsets(&inner, &mut random.borrow_mut());
                let work = || {
                    for seed in 0..200 {
                        use_offsets(&pool, &mut Random(seed));
                    }
                };
                assert!(hooked(call, hook, work) > 0, "{call:?}");
                pool.trim();
                let (stats, held_bytes) = (pool.stats(), pool.storage().0.ledger().held_bytes);
                assert_eq!((stats.live_buffers, stats.set_aside_bytes, held_bytes), (0, 0, 0));
            });
        }
    }
}

/// The thread cache loses its topmost free run while the pages that extend that run are being committed.
#[test]
fn a_thread_cache_that_is_flushed_while_it_grows_keeps_nothing_extra() {
    let pool = build(Pool::builder().max_idle_bytes(1 << 20), Shape::LAZY);
    drop(pool.allocate(512 << 10).unwrap());
    // It must fit the first segment, which is small on 32 bits.
    let bytes: u64 = if usize::BITS < 64 { 10 << 20 } else { 100 << 20 };
    let inner = pool.clone();
    hooked(Call::Commit, move || _ = inner.snapshot(), || drop(pool.allocate(bytes).unwrap()));
    assert_eq!(pool.stats().peak_reserved_bytes, bytes);
}

#[test]
fn a_quota_does_not_wait_for_the_call_that_it_is_made_from() {
    without_hanging(|| {
        let pool = build(Pool::builder().max_bytes(1 << 20), Shape::LAZY);
        let quota = Rc::new(pool.try_quota(1 << 20).unwrap());
        let kept = quota.allocate(128 << 10).unwrap();
        drop(quota.allocate(896 << 10).unwrap());
        let inner = Rc::clone(&quota);
        let hook = move || assert!(inner.allocate(896 << 10).unwrap_err().can_retry());
        assert!(hooked(Call::Decommit, hook, || _ = pool.trim_to(890 << 10)) > 0);
        drop((quota.allocate(896 << 10).unwrap(), kept));
    });
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_request_that_ends_in_a_panic_wakes_the_quota_that_waited_behind_it() {
    for through_a_child in [false, true] {
        let root = build(Pool::builder().max_bytes(1 << 20), Shape::LAZY);
        let pool = if through_a_child { root.child("child", 1 << 19).unwrap() } else { root };
        let (flag, waiting) = (Arc::new(Flag(false.into())), Box::pin(pool.quota(1 << 19)));
        let (waker, waiting) = (Waker::from(Arc::clone(&flag)), RefCell::new(waiting));
        let hook = move || {
            let poll = waiting.borrow_mut().as_mut().poll(&mut Context::from_waker(&waker));
            assert!(poll.is_pending());
            resume_unwind(Box::new(INJECTED));
        };
        let bytes = if through_a_child { 1 << 18 } else { 3 << 18 };
        let request = AssertUnwindSafe(|| hooked(Call::Commit, hook, || _ = pool.allocate(bytes)));
        assert_eq!(catch_unwind(request).unwrap_err().downcast_ref(), Some(&INJECTED));
        assert!(flag.0.load(Relaxed));
    }
}

struct HookedAllocator;

#[global_allocator]
static ALLOC: HookedAllocator = HookedAllocator;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for HookedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        run_hook(Call::GlobalAllocator);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        run_hook(Call::GlobalAllocator);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

fn use_buffers(pool: &Pool, random: &mut Random) {
    let held = [1, 2, 3].map(|stamp| {
        let mut buffer = pool.zeroed_of::<u8>(random.log_uniform(32, 1 << 20)).ok()?;
        _ = buffer.try_reserve(random.log_uniform(32, 1 << 20));
        buffer.fill(stamp);
        Some((buffer, stamp))
    });
    if random.below(8) == 0 {
        pool.trim();
    }
    assert!(held.iter().flatten().all(|(buffer, stamp)| buffer.iter().all(|byte| byte == stamp)));
}

/// The pool calls it for segments, errors, names, snapshots and the queue of quotas.
#[test]
fn a_global_allocator_may_use_the_pool() {
    without_hanging(|| {
        let pool = Pool::builder().max_bytes(3 << 20).build().unwrap();
        let (inner, random) = (pool.clone(), RefCell::new(Random(1)));
        let hook = move || use_buffers(&inner, &mut random.borrow_mut());
        let work = |seed| {
            let child = pool.child("child", 2 << 20).unwrap();
            use_buffers(&child, &mut Random(seed));
            if let Ok(quota) = child.try_quota(1 << 20) {
                use_buffers(&quota, &mut Random(seed));
            }
            assert!(pool.try_quota(4 << 20).is_err() && pool.snapshot().children.len() == 1);
        };
        assert!(hooked(Call::GlobalAllocator, hook, || (0..10).for_each(work)) > 100);
        assert_empty(&pool);
    });
}

#[test]
fn a_request_calls_the_global_allocator_only_for_a_new_segment() {
    let (pool, mut random, mut held) = (Pool::new(), Random(1), Vec::with_capacity(1000));
    let calls = hooked(
        Call::GlobalAllocator,
        || (),
        || {
            for _ in 0..2 {
                held.extend((0..500).map(|_| pool.scratch(random.log_uniform(8, 30_000)).unwrap()));
                held.truncate(100);
            }
        },
    );
    assert_eq!(calls, pool.snapshot().segments.len() as u64);
}
