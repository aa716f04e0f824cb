//! The pools on wgpu 30.

use testkit::gpu_30 as gpu;

macro_rules! texture_descriptor {
    ($($fields:tt)*) => { wgpu::TextureDescriptor { $($fields)* } };
}

#[path = "mod.rs"]
mod shared;
