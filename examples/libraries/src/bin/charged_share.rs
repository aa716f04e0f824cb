//! How much of a job's true peak is charged to its account.
//!
//! `cargo run --release --bin charged_share`
//!
//! A wrapper counts every allocation of the process, of any size and on any thread. At the moment of that count's
//! peak, it also reads how many of those bytes the job's account has live.

use std::{
    alloc::{GlobalAlloc, Layout},
    cell::Cell,
    sync::{
        OnceLock,
        atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed},
    },
};

use arrow_select::concat::concat_batches;
use libraries::{
    Failure,
    model::{Model, Texts},
    table,
};
use rayon::prelude::*;
use tensorpool::{AllocAccount, PoolAlloc};
use testkit::random::Random;

static POOL: PoolAlloc = PoolAlloc::new();
static ACCOUNT: OnceLock<AllocAccount> = OnceLock::new();
static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);
static PEAK_BYTES: AtomicIsize = AtomicIsize::new(0);
static CHARGED_AT_PEAK: AtomicU64 = AtomicU64::new(0);

thread_local!(static IS_COUNTING: Cell<bool> = const { Cell::new(false) });

struct Counting;

#[global_allocator]
static ALLOC: Counting = Counting;

fn count(more_bytes: isize) {
    let live_bytes = LIVE_BYTES.fetch_add(more_bytes, Relaxed) + more_bytes;
    // Reading the statistics may allocate.
    if PEAK_BYTES.fetch_max(live_bytes, Relaxed) < live_bytes && !IS_COUNTING.replace(true) {
        CHARGED_AT_PEAK.store(ACCOUNT.get().map_or(0, |it| it.stats().live_bytes), Relaxed);
        IS_COUNTING.set(false);
    }
}

// SAFETY: every call goes to `POOL`, with the caller's promises.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        let start = unsafe { POOL.alloc(layout) };
        count(layout.size().cast_signed());
        start
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: as above.
        let start = unsafe { POOL.realloc(start, layout, bytes) };
        count(bytes.cast_signed() - layout.size().cast_signed());
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: as above.
        unsafe { POOL.dealloc(start, layout) }
    }
}

/// The percentage of the peak of `job` that is charged to `account`.
fn share(
    account: &AllocAccount,
    job: impl FnOnce() -> Result<(), Failure>,
) -> Result<f64, Failure> {
    let (live_before, charged_before) = (LIVE_BYTES.load(Relaxed), account.stats().live_bytes);
    PEAK_BYTES.store(live_before, Relaxed);
    account.run(job)?;
    let charged_bytes = CHARGED_AT_PEAK.load(Relaxed).saturating_sub(charged_before);
    Ok(100.0 * charged_bytes as f64 / (PEAK_BYTES.load(Relaxed) - live_before) as f64)
}

fn print_row(name: &str, mut shares: Vec<f64>) {
    shares.sort_by(f64::total_cmp);
    let (median, least) = (shares[shares.len() / 2], shares[0]);
    println!("| {name} | {} | {median:.1}% | {least:.1}% |", shares.len());
}

fn main() -> Result<(), Failure> {
    let account = POOL.child("job", u64::MAX)?;
    let (account, mut random) = (ACCOUNT.get_or_init(|| account), Random(1));
    println!("| share of a job's peak that is charged to it | jobs | median | least |");
    println!("| --- | ---: | ---: | ---: |");

    let (model, mut shares) = (Model::new(None)?, Vec::new());
    for _ in 0..20 {
        let (count, length) = (random.log_uniform(1, 9), random.log_uniform(16, 513));
        let texts = Texts::random(count, length, &mut random);
        shares.push(share(account, || model.embed(&texts).map(drop))?);
    }
    print_row("MiniLM under candle", shares);

    let mut shares = Vec::new();
    for _ in 0..20 {
        let orders = table::orders(random.log_uniform(8, 256), 8192)?;
        let price = random.below(90) as f64;
        shares.push(share(account, || {
            let filter = |batch| account.run(|| table::dear_orders(batch, price));
            let parts: Vec<_> = orders.par_iter().map(filter).collect::<Result<_, _>>()?;
            concat_batches(&orders[0].schema(), &parts)?;
            Ok(())
        })?);
    }
    print_row("Arrow's filter and concat, on rayon", shares);
    Ok(())
}
