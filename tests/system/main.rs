//! What `Pool` and `PoolAlloc` take from the operating system, and when they give it back.

mod address_space;
mod huge_pages;
mod release;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
mod sandbox;
mod vectors;
mod zeros;

use std::{hint::black_box, ops::DerefMut, thread, time::Duration};

use tensorpool::{Pool, PoolAlloc, PoolBuilder, Stats};
use testkit::process::resident_bytes;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[global_allocator]
static ALLOC: PoolAlloc = PoolAlloc::new();

type Bytes = Box<dyn DerefMut<Target = [u8]>>;

/// One of the two interfaces to host memory: a `Pool`, or the global `PoolAlloc`.
#[derive(Debug)]
enum Face {
    Pool(Pool),
    Global,
}

impl Face {
    fn of(builder: PoolBuilder) -> Self {
        Self::Pool(builder.build().unwrap())
    }

    /// Runs `test` on each, with the resident size from before it.
    fn each(test: impl Fn(&Self, Resident)) {
        for face in [Self::of(Pool::builder()), Self::Global] {
            test(&face, Resident::now());
        }
    }

    fn zeroed(&self, bytes: usize) -> Bytes {
        black_box(match self {
            Self::Pool(pool) => Box::new(pool.zeroed_of(bytes).unwrap()),
            Self::Global => Box::new(vec![0; bytes]),
        })
    }

    fn written(&self, bytes: usize) -> Bytes {
        let mut buffer = self.zeroed(bytes);
        buffer.fill(1);
        black_box(buffer)
    }

    fn all_written(&self, count: usize, bytes: usize) -> Vec<Bytes> {
        (0..count).map(|_| self.written(bytes)).collect()
    }

    fn trim_to(&self, idle_bytes: usize) -> u64 {
        match self {
            Self::Pool(pool) => pool.trim_to(idle_bytes as u64),
            Self::Global => ALLOC.trim_to(idle_bytes as u64),
        }
    }

    fn stats(&self) -> Stats {
        match self {
            Self::Pool(pool) => pool.stats(),
            Self::Global => ALLOC.stats(),
        }
    }
}

/// The resident size at some moment.
#[derive(Clone, Copy)]
struct Resident(u64);

impl Resident {
    fn now() -> Self {
        Self(resident_bytes().unwrap())
    }

    #[track_caller]
    fn assert_grown_at_most(self, mib: usize) {
        let grown = Self::now().0.saturating_sub(self.0) as usize / MIB;
        assert!(grown <= mib, "{grown} MiB more are resident, where {mib} may be");
    }
}

/// Whether `condition` comes true. The wait is long enough for any machine.
fn eventually(mut condition: impl FnMut() -> bool) -> bool {
    for _ in 0..6000 {
        thread::sleep(Duration::from_millis(5));
        if condition() {
            return true;
        }
    }
    false
}
