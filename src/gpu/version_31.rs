#![doc = include_str!("../../docs/wgpu.md")]
#![doc = include_str!("../../docs/wgpu-details.md")]

use ::wgpu;

#[path = "mod.rs"]
#[allow(clippy::duplicate_mod, reason = "it is compiled once for each version")]
mod shared;

pub use self::shared::*;

/// Natively, `None` says that nothing was submitted.
fn submit(
    queue: &wgpu::Queue,
    commands: impl IntoIterator<Item = wgpu::CommandBuffer>,
) -> Option<wgpu::SubmissionIndex> {
    queue.submit(commands)
}

/// Whether a native submit that gave an index has failed all the same.
fn has_failed(_: &wgpu::Device, _reported: Option<&GpuError>) -> bool {
    false
}
