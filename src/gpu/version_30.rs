//! Tensors in the buffers of wgpu 30. It is the same as `wgpu_31`, which the examples name.
//!
#![doc = include_str!("../../docs/wgpu.md")]
#![doc = include_str!("../../docs/wgpu-details.md")]

use ::wgpu30 as wgpu;

#[path = "mod.rs"]
mod shared;

pub use self::shared::*;

/// wgpu 30 returns an index even if the submit fails, so `has_failed` must be asked as well.
fn submit(
    queue: &wgpu::Queue,
    commands: impl IntoIterator<Item = wgpu::CommandBuffer>,
) -> Option<wgpu::SubmissionIndex> {
    Some(queue.submit(commands))
}

/// Whether a native submit that gave an index has failed all the same.
fn has_failed(device: &wgpu::Device, reported: Option<&GpuError>) -> bool {
    // Any other report is from a callback that the submit ran.
    matches!(reported, Some(GpuError::Rejected(message)) if message.contains("Queue::submit"))
        || is_lost(device)
}

/// Detects a lost device by making an invalid call: only a lost device reports no error for it. The
/// device-lost callback cannot be used, because it belongs to the application.
fn is_lost(device: &wgpu::Device) -> bool {
    let scope = device.push_error_scope(wgpu::ErrorFilter::Validation);
    let usage = wgpu::BufferUsages::empty();
    let invalid = wgpu::BufferDescriptor { label: None, size: 0, usage, mapped_at_creation: false };
    drop(device.create_buffer(&invalid));
    shared::scope::now(scope.pop()).is_none()
}
