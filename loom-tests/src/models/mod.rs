//! The models, from the bottom layer up, and how they are run.

mod accounts;
mod growth;
mod id_set;
mod loans;
mod memory;
mod pages;
mod pool;
mod prepaid;
mod queue;
mod quotas;
mod records;
mod ring;
mod runs;
mod shader_ring;
mod slabs;
mod soft_limits;
mod streams;
mod table;
mod tenants;
mod threads;
mod tree;
mod user;
mod waiter;
mod whole_segments;

use std::{
    alloc::{self, GlobalAlloc, Layout},
    env,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Wake,
};

use loom::thread::JoinHandle;

use crate::base::sync::{
    UnsafeCell, atomics, globals, locals,
    membarrier::{self, System},
};

/// Runs `body` under every schedule with at most `upsets` upsets. An upset is a preemption, or a load
/// that returns an outdated value. The crate's doc says how `LOOM_DEPTH` changes that.
fn check(upsets: usize, body: impl Fn() + Send + Sync + 'static) {
    check_on(System::Membarrier, upsets, body);
}

fn check_on(system: System, upsets: usize, body: impl Fn() + Send + Sync + 'static) {
    let upsets = match env::var("LOOM_DEPTH") {
        Ok(depth) => upsets.saturating_add_signed(depth.parse().expect("a number")),
        Err(_) => upsets.min(1),
    };
    let body = Arc::new(body);
    for stale_loads in 0..=upsets {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(upsets - stale_loads);
        model.max_branches = 20_000;
        // If one of these limits stopped the search early, loom would still report success.
        (model.max_duration, model.max_permutations) = (None, None);
        let body = Arc::clone(&body);
        model.check(move || {
            membarrier::boot(system);
            globals::boot();
            atomics::allow_stale_loads(stale_loads);
            body();
            locals::destroy();
            globals::destroy();
        });
    }
}

fn spawn<R: 'static>(work: impl FnOnce() -> R + 'static) -> JoinHandle<R> {
    loom::thread::spawn(|| {
        let result = work();
        locals::destroy();
        result
    })
}

/// Runs `work` on `threads` threads, this one being number 0. The `Rc` is invisible to loom, and so
/// orders nothing.
fn race<T: 'static, R: 'static>(
    shared: &Rc<T>,
    threads: usize,
    work: impl Fn(&T, usize) -> R + Copy + 'static,
) -> Vec<R> {
    let start = |index| {
        let shared = Rc::clone(shared);
        spawn(move || work(&shared, index))
    };
    let others: Vec<_> = (1..threads).map(start).collect();
    let own = work(shared, 0);
    [own].into_iter().chain(others.into_iter().map(|other| other.join().unwrap())).collect()
}

/// The non-atomic contents of a block or a page. loom fails an access that is not ordered after the
/// previous one. The flag catches two owners at once, even if their accesses are ordered.
struct Payload(UnsafeCell<bool>);

impl Payload {
    fn new() -> Self {
        Self(UnsafeCell::new(false))
    }

    #[allow(unsafe_code)]
    fn set_owned(&self, owned: bool) {
        // SAFETY: loom checks the access.
        let before = self.0.with_mut(|cell| unsafe { cell.replace(owned) });
        assert_ne!(before, owned, "two owners");
    }

    /// For a user that is done at once.
    fn touch(&self) {
        self.set_owned(true);
        self.set_owned(false);
    }
}

/// A waker that is invisible to loom, so that waking orders nothing.
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// Overwrites what is freed, so that using a pool after its end fails in loom's bookkeeping.
struct Scribbler;

#[global_allocator]
static ALLOCATOR: Scribbler = Scribbler;

#[allow(unsafe_code)]
// SAFETY: it is the system's allocator, and writes only to memory that the caller gives up.
unsafe impl GlobalAlloc for Scribbler {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { alloc::System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            start.write_bytes(0xDD, layout.size().min(4096));
            alloc::System.dealloc(std::hint::black_box(start), layout);
        }
    }
}
