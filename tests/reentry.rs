//! A storage and a global allocator that call back into the pool they serve.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::{Cell, RefCell},
    ops::Range,
};

use tensorpool::{Allocation, OffsetPool, Pool, Storage, StorageError};
use testkit::{
    random::Random,
    storage::{Mock, Segment, Shape},
};

thread_local! {
    static HOOK: Cell<Option<fn()>> = const { Cell::new(None) };
    static POOL: RefCell<Option<OffsetPool<Hooked>>> = const { RefCell::new(None) };
}

/// Runs the thread's hook, but not from within itself.
fn run_hook() {
    if let Ok(Some(hook)) = HOOK.try_with(Cell::take) {
        hook();
        HOOK.set(Some(hook));
    }
}

/// Runs the hook when it is asked to commit.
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
        self.0.allocate(bytes)
    }
    fn release(&self, segment: Segment) {
        self.0.release(segment);
    }
    fn commit(&self, segment: &Segment, range: Range<u64>) -> Result<(), StorageError> {
        run_hook();
        self.0.commit(segment, range)
    }
    fn decommit(&self, segment: &Segment, range: Range<u64>) -> Result<(), StorageError> {
        self.0.decommit(segment, range)
    }
    fn resource(&self, _: &Segment, _: Range<u64>) {}
}

fn hooked_pool(max_idle_bytes: u64, hook: fn()) -> OffsetPool<Hooked> {
    let builder = Pool::builder().max_idle_bytes(max_idle_bytes);
    let pool = builder.build_offsets(Hooked(Mock::new(Shape::LAZY))).unwrap();
    POOL.set(Some(pool.clone()));
    HOOK.set(Some(hook));
    pool
}

fn current() -> OffsetPool<Hooked> {
    POOL.with_borrow(|pool| pool.clone().unwrap())
}

#[test]
fn a_storage_may_allocate_free_and_trim() {
    let pool = hooked_pool(u64::MAX, || {
        drop([100, 100_000].map(|bytes| current().allocate(bytes).unwrap()));
        current().trim();
    });
    let (mut random, mut held) = (Random(1), [const { None::<Allocation<Hooked>> }; 32]);
    for _ in 0..2000 {
        held[random.below(32)] =
            Some(pool.allocate(random.log_uniform(32, 1 << 20) as u64).unwrap());
    }
    HOOK.set(None);
    drop(held);
    pool.trim();
    assert_eq!((pool.stats().live_buffers, pool.storage().0.ledger().held_bytes), (0, 0));
}

/// The heap loses the free run at its top while the pages to extend that are being committed.
#[test]
fn a_heap_that_is_emptied_while_it_grows_keeps_nothing_extra() {
    let pool = hooked_pool(1 << 20, || _ = current().snapshot());
    drop(pool.allocate(512 << 10).unwrap());
    // It must fit the first segment, which is small on 32 bits.
    let bytes: u64 = if usize::BITS < 64 { 10 << 20 } else { 100 << 20 };
    let _large = pool.allocate(bytes).unwrap();
    assert_eq!(pool.stats().peak_reserved_bytes, bytes);
}

struct Counting;

#[global_allocator]
static ALLOC: Counting = Counting;

thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let _ = CALLS.try_with(|calls| calls.update(|calls| calls + 1));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

/// So that allocator may use the pool, and cannot do so in the middle of a visit to the heap.
#[test]
fn only_a_new_segment_calls_the_global_allocator() {
    let (pool, mut random, mut held) = (Pool::new(), Random(1), Vec::with_capacity(1000));
    let before = CALLS.get();
    for _ in 0..2 {
        held.extend((0..500).map(|_| pool.scratch(random.log_uniform(8, 30_000)).unwrap()));
        held.truncate(100);
    }
    let calls = CALLS.get() - before;
    assert_eq!(calls, pool.snapshot().segments.len() as u64);
}
