//! Pools of tensors in wgpu buffers. This module is compiled once for each version of wgpu, and
//! `version_*.rs` holds what differs between them.
//!
//! | part | modules | job |
//! | --- | --- | --- |
//! | pools | `pool`, `member`, `placed`, `block_pool`, `shader_pool`, `storage` | allocate ranges of buffers |
//! | tensors | `tensor`, `temp`, `region`, `share`, `memory` | keep a range allocated while it is in use |
//! | commands | `encoder`, `pass`, `borrowed`, `recording`, `order` | retain the tensors that commands use, and keep program order |
//! | reuse | `recycler`, `stream` | give a dropped tensor's memory to later commands of its encoder |
//! | binding | `bind`, `cache`, `uniforms` | turn tensors into cached bind groups |
//! | device | `context`, `scope`, `late`, `turns`, `read`, `spares` | call wgpu, and turn its failures into errors |
//!
//! A `GpuTensor` is a typed `Region`. A region is a byte range of a `Memory`, which clones and slices
//! share. The memory's `Owner` is the allocation itself, and dropping the owner frees it.

mod bind;
mod block_pool;
mod borrowed;
mod cache;
mod context;
mod encoder;
mod error;
mod late;
mod member;
mod memory;
mod order;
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
    tensor::{AnyTensor, GpuTensor, TensorOf},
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
