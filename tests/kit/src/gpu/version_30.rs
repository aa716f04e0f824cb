//! Devices and pipelines of wgpu 30.

pub use ::wgpu30 as wgpu;
pub use tensorpool::wgpu_30 as api;

#[path = "mod.rs"]
#[allow(clippy::duplicate_mod, reason = "it is compiled once for each version")]
mod shared;

pub use self::shared::*;
