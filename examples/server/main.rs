//! An inference server's memory: tenants send requests whose KV caches grow, all under one budget.
//!
//! Each request starts with a quota for its prompt, which grows with its caches, so none is refused halfway.
//! Some clients hang up, and then the server goes quiet. The program checks the figures that it prints.
//!
//! `cargo run --release --example server`

mod request;

use std::{error::Error, time::Duration};

use request::Request;
use tensorpool::Pool;
use testkit::{process::ResidentPeak, random::Random};
use tokio::time::{sleep, timeout};

const MIB: u64 = 1 << 20;
const BUDGET: u64 = 256 * MIB;
/// Names, minimums and caps. The caps add up to more than the budget, as tenants are seldom all busy.
const TENANTS: [(&str, u64, u64); 4] = [
    ("search", 0, 192 * MIB),
    ("chat", 64 * MIB, 128 * MIB),
    ("batch", 0, 96 * MIB),
    ("trial", 0, 32 * MIB),
];
const REQUESTS: usize = 400;
const RELEASE_AFTER: Duration = Duration::from_millis(200);

type Failure = Box<dyn Error + Send + Sync>;

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let resident = ResidentPeak::start();
    let pool = Pool::builder().max_bytes(BUDGET).release_after(RELEASE_AFTER).build()?;
    let mut tenants = Vec::new();
    for (name, minimum, cap) in TENANTS {
        tenants.push(pool.child_with_minimum(name, minimum, cap)?);
    }

    let mut random = Random(1);
    let mut tasks = Vec::new();
    for id in 0..REQUESTS {
        let tenant = random.below(TENANTS.len());
        let request = Request::random(id, &mut random);
        let served = request.serve(tenants[tenant].clone());
        // One client in eight hangs up, most while they wait for memory.
        let patience = if id % 8 == 7 {
            Duration::from_millis(random.below(300) as u64)
        } else {
            Duration::MAX
        };
        tasks.push((tenant, tokio::spawn(async move { timeout(patience, served).await })));
    }
    let (mut finished, mut cancelled) = ([0; TENANTS.len()], [0; TENANTS.len()]);
    for (tenant, task) in tasks {
        match task.await? {
            Ok(served) => {
                served?;
                finished[tenant] += 1;
            }
            Err(_timed_out) => cancelled[tenant] += 1,
        }
    }

    println!("tenant   finished  cancelled  minimum MiB   cap MiB  peak MiB     waits  mean wait");
    for (index, (name, minimum, cap)) in TENANTS.iter().enumerate() {
        let stats = tenants[index].stats();
        let (peak, mean_wait) =
            (stats.peak_live_bytes, stats.total_wait / stats.waits.max(1) as u32);
        print!("{name:<8} {:>8} {:>10} {:>12} ", finished[index], cancelled[index], minimum / MIB);
        println!("{:>9} {:>9} {:>9} {mean_wait:>10.0?}", cap / MIB, peak / MIB, stats.waits);
        check(peak <= *cap && stats.live_buffers == 0, "a tenant passed its cap or kept a buffer")?;
    }
    let stats = pool.stats();
    println!("\n{stats}\n");
    if let Some(peak_bytes) = resident.bytes() {
        let peak_mib = peak_bytes as f64 / MIB as f64;
        println!(
            "Under a budget of {} MiB, the process grew by {peak_mib:.1} MiB at its peak.",
            BUDGET / MIB
        );
        check(peak_bytes <= BUDGET + BUDGET / 100 * 3 + 4 * MIB, "the process passed the budget")?;
    }
    let cancelled: usize = cancelled.iter().sum();
    check((1..=REQUESTS / 8).contains(&cancelled), "only impatient clients should have hung up")?;
    check(stats.peak_reserved_bytes <= BUDGET, "the budget did not hold")?;
    check(
        stats.failures == 0 && stats.set_aside_bytes == 0,
        "a request was refused or a quota lost",
    )?;

    // Releasing small buffers takes one more period, and a busy machine may need several.
    for waited in (1..=100).map(|periods| periods * RELEASE_AFTER) {
        sleep(RELEASE_AFTER).await;
        if pool.stats().reserved_bytes == 0 {
            println!(
                "Every cache held what was written to it. After a lull of {waited:?}, nothing is reserved."
            );
            return Ok(());
        }
    }
    Err("the memory did not go back".into())
}

fn check(holds: bool, otherwise: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
