//! The wgpu face, compiled once for each version. `version_*.rs` has what differs.
//!
//! A tensor is a `region` of some `memory`, from a `pool` or a `block_pool`. An `encoder` or a `pass`
//! notes in its `recording` what its commands name, and so decides when that can be reused. A
//! `context` makes the calls to wgpu that can fail.

mod bind;
mod bind_group;
mod block_pool;
mod borrowed;
mod cache;
mod context;
mod encoder;
mod error;
mod late;
mod memory;
mod pass;
mod placed;
mod pool;
mod read;
mod recording;
mod recycler;
mod region;
pub(super) mod scope;
mod shader_pool;
mod share;
mod spares;
mod storage;
mod stream;
mod temp;
mod tensor;
mod turns;
mod uniforms;

pub use self::{
    bind::Bind,
    bind_group::{BindGroup, BindGroupBuilder},
    block_pool::{GpuBlockPool, GpuBlockPoolBuilder},
    borrowed::BorrowedEncoder,
    encoder::Encoder,
    error::GpuError,
    pass::{AnyPass, Pass},
    placed::Placed,
    pool::{GpuPool, GpuPoolBuilder},
    read::ReadBack,
    shader_pool::{ShaderPool, ShaderPoolStats},
    temp::Temp,
    tensor::{AnyTensor, GpuTensor},
};
use super::{has_failed, submit, wgpu};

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
