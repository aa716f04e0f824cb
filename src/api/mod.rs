//! What users hold: handles and buffers.

#[cfg(feature = "allocator-api2")]
mod allocator;
pub(crate) mod buffer;
pub(crate) mod builder;
pub(crate) mod cast;
pub(crate) mod growing_buffer;
mod growth;
pub(crate) mod offset_pool;
pub(crate) mod pool;
pub(crate) mod quota;
mod sharing;
pub(crate) mod snapshot;
pub(crate) mod stats;
pub(crate) mod waiting;
