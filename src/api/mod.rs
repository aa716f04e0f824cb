//! What users hold. Only these types and the host storages touch the memory.

pub(crate) mod block_pool;
#[cfg(feature = "std")]
pub(crate) mod buffer;
#[cfg(feature = "std")]
pub(crate) mod builder;
#[cfg(all(feature = "std", not(loom)))]
pub(crate) mod global;
#[cfg(feature = "std")]
pub(crate) mod offset_pool;
#[cfg(feature = "std")]
pub(crate) mod pool;
#[cfg(feature = "std")]
pub(crate) mod snapshot;
#[cfg(feature = "std")]
pub(crate) mod stats;
