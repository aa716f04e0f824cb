//! The wgpu pools beside `create_buffer`, and their footprint on the recorded traces.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion};
use tensorpool::wgpu_31::{GpuBlockPool, GpuPool};
use testkit::{
    gpu,
    trace::{RECORDED, Trace},
};

fn footprints(device: &wgpu::Device, queue: &wgpu::Queue) {
    println!(
        "{:<18} {:>24}   buffers created in passes 1 to 5",
        "trace", "peak reserved ÷ peak live"
    );
    for name in RECORDED {
        let (trace, pool) = (Trace::recorded(name), GpuPool::new(device, queue).unwrap());
        let created = [(); 5].map(|()| {
            let before = pool.buffers_created();
            trace.replay(|bytes| pool.scratch_of::<u8>(bytes).unwrap(), drop);
            pool.buffers_created() - before
        });
        let ratio = pool.stats().peak_reserved_bytes as f64 / trace.peak_live_bytes as f64;
        println!("{name:<18} {ratio:>25.2}   {created:?}");
    }
}

fn main() {
    let Some(adapter) = gpu::adapter() else { return eprintln!("SKIPPED: {}", gpu::NO_ADAPTER) };
    let (device, queue) = gpu::device(&adapter, 32);
    println!("On {}:\n", adapter.get_info().name);
    footprints(&device, &queue);

    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("allocate and free");
    for size in [256, 64 << 10, 16 << 20] {
        let pool = GpuPool::new(&device, &queue).unwrap();
        group.bench_function(BenchmarkId::new("GpuPool", size), |bencher| {
            bencher.iter(|| pool.scratch(black_box(size as usize / 4)).unwrap());
        });
        let blocks = GpuBlockPool::new(&device, &queue, size, 4).unwrap();
        group.bench_function(BenchmarkId::new("GpuBlockPool", size), |bencher| {
            bencher.iter(|| blocks.claim().unwrap());
        });
        let usage = wgpu::BufferUsages::STORAGE;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        group.bench_function(BenchmarkId::new("create_buffer", size), |bencher| {
            bencher.iter(|| device.create_buffer(&descriptor));
        });
    }
    group.finish();
    criterion.final_summary();
}
