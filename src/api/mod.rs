//! What users hold. Only these types and the host storages touch the memory.

#[cfg(feature = "allocator-api2")]
mod allocator;
pub(crate) mod block_pool;
#[cfg(feature = "std")]
pub(crate) mod buffer;
#[cfg(feature = "std")]
pub(crate) mod builder;
#[cfg(feature = "std")]
pub(crate) mod cast;
#[cfg(all(feature = "std", not(loom)))]
pub(crate) mod global;
#[cfg(feature = "std")]
mod growth;
#[cfg(feature = "std")]
pub(crate) mod offset_pool;
#[cfg(feature = "std")]
pub(crate) mod pool;
#[cfg(feature = "std")]
pub(crate) mod quota;
#[cfg(feature = "std")]
pub(crate) mod snapshot;
#[cfg(feature = "std")]
pub(crate) mod stats;
#[cfg(any(feature = "wgpu-30", feature = "wgpu-31", loom))]
pub(crate) mod stream;
