//! The wgpu pools. Only `shaders` needs an adapter; the rest runs on the `noop` backend.

mod errors;
mod reuse;
mod shaders;
mod tensors;

use tensorpool::wgpu_31::{GpuBlockPool, GpuPool};
use testkit::gpu::{self, Kernel};

const MIB: usize = 1 << 20;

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

/// `c = a + b`, with inputs that are `read` or `read_write`.
fn add(device: &wgpu::Device, read_only: bool, dynamic: bool) -> Kernel {
    let access = if read_only { "read" } else { "read_write" };
    let wgsl = format!(
        "@group(0) @binding(0) var<storage, {access}> a: array<f32>;
         @group(0) @binding(1) var<storage, {access}> b: array<f32>;
         @group(0) @binding(2) var<storage, read_write> c: array<f32>;
         @compute @workgroup_size(64) fn main(@builtin(local_invocation_index) first: u32) {{
             for (var i = first; i < arrayLength(&c); i += 64) {{ c[i] = a[i] + b[i]; }}
         }}"
    );
    Kernel::new(device, &wgsl, &[read_only, read_only, false], dynamic)
}

/// Binds the first three tensors to a kernel from [`add`], for either kind of pool.
macro_rules! bind {
    ($pool:expr, $kernel:expr, $entry:ident, $a:expr, $b:expr, $c:expr) => {
        $pool.bind_group(&$kernel.layout).$entry(0, $a).$entry(1, $b).$entry(2, $c).build()
    };
}
use bind;
