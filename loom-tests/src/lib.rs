//! The shipped modules, compiled against a `sync` of loom's types, and the models that drive them.
//!
//! `LOOM_DEPTH=n` adds `n` to every model's bound on preemptions and stale loads.

#![cfg(test)]
// The models reach only part of the crate.
#![allow(dead_code, unused_imports)]

extern crate alloc;

#[path = "../../src/arena.rs"]
mod arena;
#[path = "../../src/block_pool.rs"]
mod block_pool;
#[path = "../../src/blocks/mod.rs"]
mod blocks;
#[path = "../../src/buffer.rs"]
mod buffer;
#[path = "../../src/builder.rs"]
mod builder;
#[path = "../../src/classes/mod.rs"]
mod classes;
#[path = "../../src/engine/mod.rs"]
mod engine;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/meta.rs"]
mod meta;
#[path = "../../src/offset_pool.rs"]
mod offset_pool;
#[path = "../../src/pages/mod.rs"]
mod pages;
#[path = "../../src/pool.rs"]
mod pool;
#[path = "../../src/sanitizer.rs"]
mod sanitizer;
#[path = "../../src/shards/mod.rs"]
mod shards;
#[path = "../../src/snapshot.rs"]
mod snapshot;
#[path = "../../src/stats.rs"]
mod stats;
#[path = "../../src/storage/mod.rs"]
mod storage;

mod models;
mod sync;

use {
    buffer::Buffer, builder::PoolBuilder, offset_pool::OffsetPool, pool::Pool, snapshot::Snapshot,
    stats::Stats,
};
