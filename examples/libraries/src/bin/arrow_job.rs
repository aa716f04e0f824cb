//! Arrow jobs on rayon, each in a quota. A job that overdraws its quota stops.
//!
//! `cargo run --release --bin arrow_job`

use arrow_array::RecordBatch;
use arrow_select::concat::concat_batches;
use libraries::{Failure, table};
use rayon::prelude::*;
use tensorpool::{AllocAccount, PoolAlloc};

#[global_allocator]
static ALLOC: PoolAlloc = PoolAlloc::new();

fn query(job: &AllocAccount, orders: &[RecordBatch], price: f64) -> Result<RecordBatch, Failure> {
    // Each item enters the account, since any of rayon's threads may run it.
    let filter = |batch| -> Result<RecordBatch, Failure> {
        if job.has_overdrawn() {
            return Err("it needs more than its quota".into());
        }
        Ok(job.run(|| table::dear_orders(batch, price))?)
    };
    let parts: Vec<RecordBatch> = orders.par_iter().map(filter).collect::<Result<_, _>>()?;
    Ok(job.run(|| concat_batches(&orders[0].schema(), &parts))?)
}

fn main() -> Result<(), Failure> {
    ALLOC.set_max_bytes(256 << 20)?;
    let orders = table::orders(256, 8192)?;
    for (price, should_fit) in [(90.0, true), (80.0, true), (10.0, false)] {
        let quota = ALLOC.try_quota(40 << 20)?;
        let result = query(&quota, &orders, price);
        let peak_mib = quota.peak_bytes() >> 20;
        match &result {
            Ok(found) => println!("from {price}: {} orders, in {peak_mib} MiB", found.num_rows()),
            Err(error) => println!("from {price}: stopped at {peak_mib} MiB, since {error}"),
        }
        if result.is_ok() != should_fit {
            return Err("only the last query should have been stopped".into());
        }
    }
    Ok(())
}
