//! The pools on wgpu 31.

use testkit::gpu;

macro_rules! texture_descriptor {
    ($($fields:tt)*) => { wgpu::TextureDescriptor { $($fields)* texture_binding_view_dimension: None } };
}

#[path = "mod.rs"]
mod shared;
