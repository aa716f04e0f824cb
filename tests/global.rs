//! `PoolAlloc`, as this program's own allocator and called directly.

#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::RefCell,
    fs::File,
    hint::black_box,
    io, ptr, slice,
    sync::atomic::{AtomicIsize, AtomicPtr, Ordering::Relaxed},
    thread,
    time::Duration,
};

use tensorpool::{Pool, PoolAlloc};
use testkit::{
    process::{self, isolated, isolated_on_linux},
    random::Random,
};

const MIB: usize = 1 << 20;

#[global_allocator]
static ALLOC: PoolAlloc = PoolAlloc::new();

/// The system's allocator, with a count of what is live in it.
struct Counted<'a>(&'a AtomicIsize);

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counted<'_> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let start = unsafe { System.alloc(layout) };
        self.0.fetch_add((!start.is_null()).into(), Relaxed);
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        self.0.fetch_sub(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

/// Initialised bytes from an allocator.
struct Bytes<'a, A: GlobalAlloc>(&'a A, *mut u8, Layout);

impl<'a, A: GlobalAlloc> Bytes<'a, A> {
    fn zeroed(allocator: &'a A, bytes: usize, alignment: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes, alignment).unwrap();
        // SAFETY: no test asks for zero bytes.
        let start = unsafe { allocator.alloc_zeroed(layout) };
        assert_eq!(start.addr() % alignment, 0);
        (!start.is_null()).then(|| Self(allocator, start, layout))
    }

    fn get(&mut self) -> &mut [u8] {
        // SAFETY: the allocation is this value's, and initialised.
        unsafe { slice::from_raw_parts_mut(self.1, self.2.size()) }
    }

    /// Returns whether it stayed in place.
    fn resize(&mut self, bytes: usize, fill: u8) -> bool {
        let (old_start, kept) = (self.1, self.2.size().min(bytes));
        // SAFETY: the allocation is this value's, and no test asks for zero bytes.
        self.1 = unsafe { self.0.realloc(self.1, self.2, bytes) };
        assert!(!self.1.is_null() && self.1.addr().is_multiple_of(self.2.align()));
        self.2 = Layout::from_size_align(bytes, self.2.align()).unwrap();
        // SAFETY: within the new allocation.
        unsafe { self.1.add(kept).write_bytes(fill, bytes - kept) };
        self.1 == old_start
    }

    fn holds(&mut self, value: u8) -> bool {
        let bytes = self.get();
        bytes[0] == value && bytes[1..] == bytes[..bytes.len() - 1]
    }
}

impl<A: GlobalAlloc> Drop for Bytes<'_, A> {
    fn drop(&mut self) {
        // SAFETY: the allocation is this value's.
        unsafe { self.0.dealloc(self.1, self.2) }
    }
}

#[test]
fn random_sizes_and_alignments_keep_their_contents_and_go_home() {
    let inner = AtomicIsize::new(0);
    let allocator = &PoolAlloc::with_inner(Counted(&inner));
    let work = |stamp: u8| {
        let (mut random, mut held) = (Random(stamp.into()), [const { None }; 8]);
        for _ in 0..1000 {
            let bytes = random.log_uniform(1000, 2 * MIB);
            let slot: &mut Option<Bytes<'_, _>> = &mut held[random.below(8)];
            assert!(slot.as_mut().is_none_or(|old| old.holds(stamp)));
            if let (Some(old), 0) = (slot.as_mut(), random.below(2)) {
                old.resize(bytes, stamp);
            } else {
                let new =
                    slot.insert(Bytes::zeroed(allocator, bytes, 1 << random.below(22)).unwrap());
                assert!(new.holds(0));
                new.get().fill(stamp);
            }
        }
    };
    thread::scope(|scope| {
        for stamp in 1..=4 {
            scope.spawn(move || work(stamp));
        }
    });
    let probe = Bytes::zeroed(allocator, 1 << 20, 1).unwrap();
    assert_eq!(allocator.stats().live_bytes, 1 << 20);
    drop(probe);
    allocator.trim();
    let stats = allocator.stats();
    assert!(stats.hits > 100 && stats.allocations == stats.returns, "{stats}");
    assert_eq!((inner.load(Relaxed), stats.reserved_bytes), (0, 0));
}

#[test]
fn a_reallocation_stays_in_place_where_it_can() {
    let allocator = PoolAlloc::new();
    let mut first = Bytes::zeroed(&allocator, MIB, 4).unwrap();
    assert!(first.resize(8 * MIB, 0) && first.resize(2 * MIB, 0));
    let _next = Bytes::zeroed(&allocator, MIB, 4).unwrap();
    assert!(!first.resize(3 * MIB, 0) && first.holds(0));
    assert_eq!(allocator.stats().live_bytes, 4 << 20);
}

#[test]
fn a_past_peak_is_released_in_the_course_of_later_calls() {
    for later_bytes in [100, MIB] {
        let allocator = PoolAlloc::new();
        drop(Bytes::zeroed(&allocator, 100 * MIB, 4));
        assert_eq!(allocator.stats().reserved_bytes, 100 << 20);
        let layout = Layout::array::<u8>(later_bytes).unwrap();
        // SAFETY: a layout that is not empty, freed at once.
        let call = |_| unsafe { allocator.dealloc(black_box(allocator.alloc(layout)), layout) };
        let is_released = |_| {
            thread::sleep(Duration::from_millis(50));
            for round in 0..1000 {
                call(round);
            }
            allocator.stats().reserved_bytes <= 1 << 20
        };
        assert!((0..400).any(is_released), "{}", allocator.stats());
        // What is in use all along stays.
        assert_eq!(allocator.stats().misses, 1);
    }
}

#[test]
fn allocating_keeps_the_last_error() {
    for bytes in [100, MIB] {
        // A thread's first calls take the slow paths.
        let errors = thread::spawn(move || {
            let expected = File::open("no such file").unwrap_err().raw_os_error();
            let mut vector = black_box(vec![0_u8; bytes]);
            vector.reserve(3 * bytes);
            drop(black_box(vector));
            (io::Error::last_os_error().raw_os_error(), expected)
        });
        assert_eq!(errors.join().unwrap(), (Some(2), Some(2)));
    }
}

#[test]
fn with_no_address_space_it_falls_back_to_the_inner_allocator() {
    /// Has one allocation, made while there was room.
    struct Reserve(*mut u8);
    // SAFETY: the test asks it once, for no more than it has.
    unsafe impl GlobalAlloc for Reserve {
        unsafe fn alloc(&self, _: Layout) -> *mut u8 {
            self.0
        }
        unsafe fn dealloc(&self, start: *mut u8, _: Layout) {
            assert_eq!(start, self.0);
        }
    }
    isolated_on_linux(|| {
        let mut reserve = vec![0; 64 * MIB];
        let allocator = PoolAlloc::with_inner(Reserve(reserve.as_mut_ptr()));
        process::cap_address_space(32 << 20);
        let mut pooled = Bytes::zeroed(&allocator, MIB, 1).unwrap();
        let mut fallen = Bytes::zeroed(&allocator, 64 * MIB, 1).unwrap();
        assert!(pooled.holds(0) && fallen.get().as_ptr() == reserve.as_ptr());
        drop((pooled, fallen));
        let stats = allocator.stats();
        assert_eq!((stats.allocations, stats.returns, stats.failures), (1, 1, 1));
    });
}

#[test]
fn memory_that_the_inner_allocator_cuts_from_a_pooled_chunk_has_one_owner() {
    /// Takes its chunk from the global allocator, and never reuses a byte.
    struct Bump(AtomicPtr<u8>);
    // SAFETY: the test asks for far less than the chunk has, on one thread.
    unsafe impl GlobalAlloc for Bump {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            if self.0.load(Relaxed).is_null() {
                // SAFETY: the layout is not empty.
                self.0.store(
                    unsafe { OUTER.alloc(Layout::from_size_align(MIB, 4096).unwrap()) },
                    Relaxed,
                );
            }
            let start = self.0.load(Relaxed).map_addr(|next| next.next_multiple_of(layout.align()));
            self.0.store(start.wrapping_add(layout.size()), Relaxed);
            start
        }
        unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
    }
    static OUTER: PoolAlloc<Bump> = PoolAlloc::with_inner(Bump(AtomicPtr::new(ptr::null_mut())));

    // An alignment above a page is the inner allocator's, and lands at the very start of the chunk.
    let first = Bytes::zeroed(&OUTER, 65 << 10, 128 << 10).unwrap();
    let mut small = Bytes::zeroed(&OUTER, 8, 8).unwrap();
    small.get().fill(7);
    drop(first);
    Bytes::zeroed(&OUTER, 68 << 10, 8).unwrap().get().fill(1);
    assert!(small.holds(7));
    assert_eq!(OUTER.stats().live_bytes, MIB as u64);
}

#[test]
fn a_refused_request_keeps_no_address_space() {
    isolated_on_linux(|| {
        let before = process::status_bytes("VmSize").unwrap();
        let Ok(bytes) = usize::try_from(400_u64 << 30) else { return process::skip("32 bits") };
        if Vec::<u8>::new().try_reserve_exact(black_box(bytes)).is_ok() {
            return process::skip("this system overcommits without limit");
        }
        assert!(process::status_bytes("VmSize").unwrap() < before + (1 << 30));
    });
}

#[test]
fn it_works_while_a_thread_is_torn_down_and_under_a_pool() {
    struct Late(Vec<u8>);
    impl Drop for Late {
        fn drop(&mut self) {
            self.0.extend(vec![2; 4 * MIB]);
            SUM.store(self.0.iter().map(|&byte| isize::from(byte)).sum(), Relaxed);
        }
    }
    static SUM: AtomicIsize = AtomicIsize::new(0);
    thread_local!(static KEPT: RefCell<Option<Late>> = const { RefCell::new(None) });

    let work = || KEPT.set(Some(Late(Pool::new().copied(&vec![1; MIB]).unwrap().into_vec())));
    thread::spawn(work).join().unwrap();
    assert_eq!(SUM.load(Relaxed), 9 << 20);
}

#[test]
fn a_thread_with_a_small_stack_can_be_the_first_to_allocate() {
    isolated(|| {
        let (allocator, pool) = (PoolAlloc::new(), Pool::new());
        let work = || Bytes::zeroed(&allocator, MIB, 4).is_some() && pool.zeroed(1).is_ok();
        let small = thread::Builder::new().stack_size(32 << 10);
        assert!(thread::scope(|scope| small.spawn_scoped(scope, work).unwrap().join().unwrap()));
    });
}
