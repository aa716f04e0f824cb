//! The fixed-block core.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use tensorpool::BlockPool;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let pool = BlockPool::new(256, 1024).unwrap();
    criterion.bench_function("claim and free", |bencher| {
        bencher.iter(|| black_box(pool.claim().unwrap()).index());
    });
    criterion.bench_function("claim and free, owned", |bencher| {
        bencher.iter(|| black_box(pool.claim().unwrap().into_owned()).index());
    });
    let mut blocks = Vec::new();
    criterion.benchmark_group("batch").throughput(Throughput::Elements(64)).bench_function(
        "64",
        |bencher| {
            bencher.iter(|| (pool.claim_batch(64, &mut blocks), blocks.clear()));
        },
    );
    criterion.final_summary();
}
