//! What tensorpool's tests, examples, benchmarks and fuzz targets share.

pub mod balance;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]
pub mod freeze;
#[cfg(feature = "wgpu-31")]
#[path = "gpu/version_31.rs"]
pub mod gpu;
#[cfg(feature = "wgpu-30")]
#[path = "gpu/version_30.rs"]
pub mod gpu_30;
pub mod model;
pub mod process;
pub mod random;
pub mod storage;
pub mod task;
pub mod threads;
pub mod trace;
