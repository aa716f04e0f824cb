//! A budget bounds what a pool adds to the process, by the kernel's figures and not by the pool's.

#![cfg(target_os = "linux")]

mod bookkeeping;
mod fork;
mod growing;
mod mixed;
mod refusals;
mod steady;

use std::{fs, hint::black_box, mem::MaybeUninit};

use tensorpool::{Buffer, Pool};
use testkit::process::{ResidentPeak, resident_bytes};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn with_budget(bytes: usize) -> Pool {
    Pool::builder().max_bytes(bytes as u64).build().unwrap()
}

/// A buffer whose every page is resident, unless it is refused.
fn written(pool: &Pool, bytes: usize) -> Option<Buffer<u8>> {
    let mut buffer = pool.scratch_of(bytes).ok()?;
    buffer.fill(1);
    Some(buffer)
}

/// To the nearest 4 KiB below, by bisection, in a pool that has less than 1 GiB left.
fn largest_quota(pool: &Pool) -> u64 {
    let mut bytes = 0;
    for step_bytes in (12..30).rev().map(|bit| 1 << bit) {
        if pool.try_quota(bytes + step_bytes).is_ok() {
            bytes += step_bytes;
        }
    }
    bytes
}

/// An empty vector whose room is resident already, so that it does not count as the pool's.
fn resident_vector<T>(capacity: usize) -> Vec<T> {
    let mut vector = Vec::with_capacity(capacity);
    black_box(vector.spare_capacity_mut()).fill_with(MaybeUninit::zeroed);
    black_box(vector)
}

fn mapping_count() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

/// The process's resident size, from some moment on.
struct Watch {
    start_bytes: u64,
    peak: ResidentPeak,
}

impl Watch {
    fn start() -> Self {
        Self { start_bytes: resident_bytes().unwrap(), peak: ResidentPeak::start() }
    }

    fn grown_bytes(&self) -> u64 {
        resident_bytes().unwrap().saturating_sub(self.start_bytes)
    }

    #[track_caller]
    fn assert_peak_within(&self, budget_bytes: usize) {
        let (peak_bytes, bound_bytes) =
            (self.peak.bytes().unwrap(), budget_bytes / 100 * 103 + 4 * MIB);
        assert!(
            peak_bytes <= bound_bytes as u64,
            "{peak_bytes} resident, of at most {bound_bytes}"
        );
    }

    /// The statistics leave out no more than the program's own code and stack.
    #[track_caller]
    fn assert_agrees_with(&self, pool: &Pool) {
        let (stats, grown_bytes) = (pool.stats(), self.grown_bytes());
        let counted_bytes = stats.reserved_bytes + stats.metadata_bytes;
        assert!(grown_bytes <= counted_bytes + (2 << 20), "{grown_bytes} resident, but\n{stats}");
    }
}
