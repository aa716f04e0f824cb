#![doc = include_str!("../../docs/wgpu.md")]

mod bind_group;
mod block_pool;
mod context;
mod encoder;
mod error;
mod owner;
mod placed;
mod pool;
mod read;
mod region;
mod share;
mod spares;
mod storage;
mod tensor;

pub use self::{
    bind_group::{BindGroup, BindGroupBuilder},
    block_pool::{GpuBlockPool, GpuBlockPoolBuilder},
    encoder::{Encoder, Pass},
    error::GpuError,
    placed::Placed,
    pool::{GpuPool, GpuPoolBuilder},
    read::ReadBack,
    tensor::{AnyTensor, GpuTensor},
};

/// The limits to request for a device: wgpu's defaults where `adapter` has them, with its finest
/// alignments and its largest buffers and storage bindings.
///
/// A device aligns offsets to 256 bytes unless it is asked for less.
pub fn required_limits(adapter: &wgpu::Adapter) -> wgpu::Limits {
    let offered = adapter.limits();
    wgpu::Limits {
        max_buffer_size: offered.max_buffer_size,
        max_storage_buffer_binding_size: offered.max_storage_buffer_binding_size,
        ..wgpu::Limits::default().or_worse_values_from(&offered).using_alignment(offered)
    }
}
