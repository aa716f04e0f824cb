//! One operation on the host pool, by size and by the number of live buffers.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion};
use tensorpool::Pool;

fn by_size(criterion: &mut Criterion) {
    let (pool, mut group) = (Pool::new(), criterion.benchmark_group("bytes"));
    for bytes in [256, 4 << 10, 64 << 10, 1 << 20, 16 << 20] {
        let len = bytes / 4;
        group.bench_function(BenchmarkId::new("scratch", bytes), |bencher| {
            bencher.iter(|| black_box(pool.scratch(black_box(len)).unwrap().as_ptr()));
        });
        group.bench_function(BenchmarkId::new("zeroed", bytes), |bencher| {
            bencher.iter(|| black_box(pool.zeroed(black_box(len)).unwrap().as_ptr()));
        });
        group.bench_function(BenchmarkId::new("Vec::with_capacity", bytes), |bencher| {
            bencher.iter(|| black_box(Vec::<f32>::with_capacity(black_box(len))).len());
        });
    }
}

/// The same work beside ever more buffers with holes between them. A round is too large for a
/// thread's cache, so it reaches the slabs and the pages.
fn by_live_count(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("2,000 allocations beside live buffers");
    for live in [10, 1000, 100_000, 1_000_000] {
        let pool = Pool::new();
        let len = |index: usize| if index.is_multiple_of(101) { 20_000 } else { 16 << (index % 7) };
        let all: Vec<_> = (0..2 * live).map(|index| pool.scratch(len(index)).unwrap()).collect();
        let _held: Vec<_> = all.into_iter().step_by(2).collect();
        let mut round = Vec::new();
        group.bench_function(BenchmarkId::from_parameter(live), |bencher| {
            bencher.iter(|| {
                round.extend((0..2000).map(|index| pool.scratch(len(index)).unwrap()));
                round.clear();
            });
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    by_size(&mut criterion);
    by_live_count(&mut criterion);
    criterion.final_summary();
}
