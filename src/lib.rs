//! A lock-free allocator for tensor buffers, in host memory or in wgpu buffers.
//!
#![cfg_attr(feature = "std", doc = include_str!("overview.md"))]
#![cfg_attr(not(feature = "std"), doc = "Without `std` there is only [`BlockPool`].")]
#![cfg_attr(not(feature = "std"), no_std)]
#![cfg_attr(docsrs, feature(doc_cfg))]

extern crate alloc;

#[cfg(not(target_has_atomic = "ptr"))]
compile_error!("tensorpool needs a target with compare-and-swap, such as thumbv7m or riscv32imac");

// From the top layer down. Each imports only from those after it.
// The examples in the shared source are written for `wgpu_31`, and tested there.
#[cfg(all(feature = "wgpu-30", not(doctest)))]
#[path = "gpu/version_30.rs"]
pub mod wgpu_30;
#[cfg(feature = "wgpu-31")]
#[path = "gpu/version_31.rs"]
pub mod wgpu_31;

#[cfg(feature = "std")]
mod global;

#[cfg(feature = "std")]
mod api;

#[cfg(feature = "std")]
mod pool;

#[cfg(feature = "std")]
mod threads;

#[cfg(feature = "std")]
mod account;

#[cfg(feature = "std")]
mod front_end;

#[cfg(feature = "std")]
mod pages;

mod block_pool;

mod storage;

mod base;

pub use base::error::{AllocError, Limit, Shortage, StorageError, StorageErrorKind};
pub use block_pool::{Block, BlockPool, BlockPoolBuilder};
#[cfg(feature = "std")]
pub use {
    api::{
        buffer::Buffer,
        builder::PoolBuilder,
        cast::CastError,
        growing_buffer::GrowingBuffer,
        offset_pool::{Allocation, OffsetPool},
        pool::Pool,
        quota::Quota,
        snapshot::{
            ChildSnapshot, ClassSnapshot, LargeSnapshot, QuotaSnapshot, SegmentSnapshot, Snapshot,
        },
        stats::Stats,
    },
    global::{AllocAccount, PoolAlloc},
    pages::HugePages,
    storage::{HostStorage, Storage},
};

#[cfg(all(doctest, feature = "std"))]
#[doc = include_str!("../docs/recipes.md")]
struct Recipes;

#[cfg(all(doctest, feature = "std"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/guarantees.md")]
#[doc = include_str!("../docs/libraries.md")]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/serving.md")]
#[doc = include_str!("../docs/traces.md")]
struct Manual;
