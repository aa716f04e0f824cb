//! The wgpu pools, tested once for each version. The `async` tests need an adapter, and run in a browser
//! too. Most others run on the `noop` backend.

mod borrowed;
#[cfg(target_family = "wasm")]
mod browser;
mod cache;
#[cfg(not(target_family = "wasm"))]
mod native;
mod order;
mod shader_pool;
mod shaders;
mod temps;

#[cfg(not(target_family = "wasm"))]
use pollster::test as async_test;
#[cfg(target_family = "wasm")]
use wasm_bindgen_test::wasm_bindgen_test as async_test;

use super::gpu::{self, Kernel, api::*, wgpu};

const MIB: usize = 1 << 20;

/// The device and a pool on it, or else the end of the test.
macro_rules! pool_or_skip {
    ($settings:expr) => {{
        let Some((device, queue)) = gpu::device_or_skip(32).await else { return };
        let settings: fn(GpuPoolBuilder) -> GpuPoolBuilder = $settings;
        let pool = settings(GpuPool::builder(&device, &queue)).build().unwrap();
        (device, queue, pool)
    }};
    () => {
        pool_or_skip!(|builder| builder)
    };
}
use pool_or_skip;

/// `y = x + step`, with the step in a uniform.
fn increment(device: &wgpu::Device) -> wgpu::ComputePipeline {
    let wgsl = "@group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        @group(0) @binding(2) var<uniform> step: f32;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
            if id.x < arrayLength(&y) { y[id.x] = x[id.x] + step; }
        }";
    gpu::pipeline(device, wgsl, "main")
}

/// Records a pipeline from [`increment`] over `len` floats.
fn plus(
    encoder: &mut Encoder,
    increment: &wgpu::ComputePipeline,
    (x, len): (&dyn AnyTensor, usize),
    step: f32,
) -> Result<Temp, GpuError> {
    let y = encoder.temp(len);
    let bindings = [Bind::Read(x), Bind::Write(&y), Bind::uniform(&step)];
    encoder.dispatch(increment, &bindings, [len.div_ceil(64) as u32, 1, 1]).map(|()| y)
}

/// Adds one to `x` as many `times`, through intermediates.
fn chain(
    encoder: &mut Encoder,
    increment: &wgpu::ComputePipeline,
    x: &GpuTensor,
    times: usize,
) -> Temp {
    let first = plus(encoder, increment, (x, x.len()), 1.0).unwrap();
    (1..times).fold(first, |y, _| plus(encoder, increment, (&y, y.len()), 1.0).unwrap())
}

async fn is_all(tensor: &GpuTensor, value: f32) -> bool {
    tensor.read_async().await.unwrap() == vec![value; tensor.len()]
}

/// `c = a + b`, with inputs that are `read` or `read_write`.
fn add(device: &wgpu::Device, read_only: bool) -> Kernel {
    let access = if read_only { "read" } else { "read_write" };
    let wgsl = format!(
        "@group(0) @binding(0) var<storage, {access}> a: array<f32>;
         @group(0) @binding(1) var<storage, {access}> b: array<f32>;
         @group(0) @binding(2) var<storage, read_write> c: array<f32>;
         @compute @workgroup_size(64) fn main(@builtin(local_invocation_index) first: u32) {{
             for (var i = first; i < arrayLength(&c); i += 64) {{ c[i] = a[i] + b[i]; }}
         }}"
    );
    Kernel::new(device, &wgsl, &[read_only, read_only, false])
}

/// Records a kernel from [`add`].
fn record_add(
    encoder: &mut Encoder,
    add: &Kernel,
    [a, b, c]: [&dyn AnyTensor; 3],
) -> Result<(), GpuError> {
    encoder.dispatch(&add.pipeline, &[Bind::Read(a), Bind::Read(b), Bind::Write(c)], [1; 3])
}

/// The same for a kernel whose inputs are `read_write`, and so may share the output's buffer.
fn record_add_in_place(
    encoder: &mut Encoder,
    add: &Kernel,
    tensors: [&dyn AnyTensor; 3],
) -> Result<(), GpuError> {
    encoder.dispatch(&add.pipeline, &tensors.map(Bind::Write), [1; 3])
}

/// A render target of one `u32`.
fn pixel(device: &wgpu::Device) -> wgpu::Texture {
    device.create_texture(&texture_descriptor! {
        label: None,
        size: Default::default(),
        mip_level_count: 1,
        sample_count: 1,
        dimension: wgpu::TextureDimension::D2,
        format: wgpu::TextureFormat::R32Uint,
        usage: wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC,
        view_formats: &[],
    })
}
