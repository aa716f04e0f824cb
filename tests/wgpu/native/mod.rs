//! The tests that need threads, blocking calls or the `noop` backend.

mod errors;
mod footprint;
mod programs;
mod quotas;
mod reuse;
mod soak;
mod tenants;
mod tensors;
mod threads;

use super::*;

fn noop_pool(alignment: u32) -> (wgpu::Device, GpuPool) {
    let (device, queue) = gpu::noop(alignment);
    let pool = GpuPool::new(&device, &queue).unwrap();
    (device, pool)
}

/// A pool of blocks of four floats.
fn noop_blocks(alignment: u32, blocks: usize) -> (wgpu::Device, GpuBlockPool) {
    let (device, queue) = gpu::noop(alignment);
    let pool = GpuBlockPool::new(&device, &queue, 16, blocks).unwrap();
    (device, pool)
}
