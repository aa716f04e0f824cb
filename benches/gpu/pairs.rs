//! Allocating and freeing one tensor, beside `create_buffer`.

use std::{hint::black_box, time::Instant};

use tensorpool::wgpu_31::{GpuBlockPool, GpuPool};
use testkit::gpu;

use crate::median;

fn nanoseconds<T>(pairs: u32, allocate: impl Fn() -> T) -> f64 {
    median((0..15).map(|_| {
        let start = Instant::now();
        for _ in 0..pairs {
            drop(black_box(allocate()));
        }
        start.elapsed().as_secs_f64() * 1e9 / f64::from(pairs)
    }))
}

pub fn print() {
    let (device, queue) = match pollster::block_on(gpu::device(32)) {
        Ok(device) => device,
        Err(reason) => return println!("SKIPPED: {reason}"),
    };
    println!("On {}:\n", device.adapter_info().name);
    println!("| bytes | GpuPool (ns) | GpuBlockPool | create_buffer |\n| --- | --- | --- | --- |");
    for size in [256, 64 << 10, 16 << 20] {
        let pool = GpuPool::new(&device, &queue).unwrap();
        let blocks = GpuBlockPool::new(&device, &queue, size, 4).unwrap();
        let usage = wgpu::BufferUsages::STORAGE;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        println!(
            "| {size} | {:.0} | {:.0} | {:.0} |",
            nanoseconds(100_000, || pool.scratch(black_box(size as usize / 4)).unwrap()),
            nanoseconds(100_000, || blocks.claim().unwrap()),
            nanoseconds(1000, || device.create_buffer(&descriptor)),
        );
    }
}
