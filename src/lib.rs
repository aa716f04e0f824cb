#![cfg_attr(feature = "std", doc = include_str!("../README.md"))]
#![cfg_attr(
    not(feature = "std"),
    doc = "A lock-free pool of fixed-size blocks: see [`BlockPool`]."
)]
#![cfg_attr(not(feature = "std"), no_std)]
#![cfg_attr(docsrs, feature(doc_cfg))]

extern crate alloc;

mod arena;
mod block_pool;
mod blocks;
mod error;
mod sanitizer;
mod sync;

pub use block_pool::{Block, BlockPool, BlockPoolBuilder};
pub use error::{AllocError, StorageError, StorageErrorKind};

#[cfg(feature = "std")]
mod buffer;
#[cfg(feature = "std")]
mod builder;
#[cfg(feature = "std")]
mod classes;
#[cfg(feature = "std")]
mod engine;
#[cfg(feature = "std")]
mod global;
#[cfg(feature = "std")]
mod meta;
#[cfg(feature = "std")]
mod offset_pool;
#[cfg(feature = "std")]
mod pages;
#[cfg(feature = "std")]
mod pool;
#[cfg(feature = "std")]
mod shards;
#[cfg(feature = "std")]
mod snapshot;
#[cfg(feature = "std")]
mod stats;
#[cfg(feature = "std")]
mod storage;
#[cfg(feature = "wgpu-31")]
pub mod wgpu_31;

#[cfg(feature = "std")]
pub use {
    buffer::Buffer,
    builder::PoolBuilder,
    global::PoolAlloc,
    offset_pool::{Allocation, OffsetPool},
    pool::Pool,
    snapshot::{ClassSnapshot, SegmentSnapshot, Snapshot},
    stats::Stats,
    storage::{HostStorage, Storage},
};

#[cfg(all(doctest, feature = "std"))]
#[doc = include_str!("../docs/recipes.md")]
struct Recipes;
