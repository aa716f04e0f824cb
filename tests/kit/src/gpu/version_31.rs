//! Devices and pipelines of wgpu 31.

pub use ::wgpu;
pub use tensorpool::wgpu_31 as api;

#[path = "mod.rs"]
#[allow(clippy::duplicate_mod, reason = "it is compiled once for each version")]
mod shared;

pub use self::shared::*;
