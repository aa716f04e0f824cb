//! The recorded traces, beside the system allocator.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use tensorpool::Pool;
use testkit::trace::{RECORDED, Trace};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for name in RECORDED {
        let (trace, pool) = (Trace::recorded(name), Pool::new());
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Elements(trace.allocations() as u64));
        group.bench_function("tensorpool", |bencher| {
            bencher.iter(|| trace.replay(|bytes| pool.scratch_of::<u8>(bytes).unwrap(), drop));
        });
        group.bench_function("system", |bencher| {
            bencher.iter(|| trace.replay(|bytes| black_box(Vec::<u8>::with_capacity(bytes)), drop));
        });
    }
    criterion.final_summary();
}
