//! What tensorpool's tests, examples, benchmarks and fuzz targets share.

#[cfg(feature = "gpu")]
pub mod gpu;
pub mod model;
pub mod process;
pub mod random;
pub mod storage;
pub mod threads;
pub mod trace;
