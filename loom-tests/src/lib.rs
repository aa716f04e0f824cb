//! The shipped modules, compiled against a `sync` of loom's types, and the models that drive them.
//!
//! `LOOM_DEPTH=n` adds `n` to every model's bound on preemptions and stale loads.

#![cfg(test)]
// The models reach only part of the crate.
#![allow(dead_code, unused_imports, unexpected_cfgs)]

extern crate alloc;

#[path = "../../src/account/mod.rs"]
mod account;
#[path = "../../src/api/mod.rs"]
mod api;
#[path = "../../src/engine/mod.rs"]
mod engine;
#[path = "../../src/error.rs"]
mod error;
#[path = "../../src/heap/mod.rs"]
mod heap;
#[path = "../../src/meta/mod.rs"]
mod meta;
#[path = "../../src/pages/mod.rs"]
mod pages;
#[path = "../../src/policy.rs"]
mod policy;
#[path = "../../src/recording.rs"]
mod recording;
#[path = "../../src/sanitizer.rs"]
mod sanitizer;
#[path = "../../src/shard/mod.rs"]
mod shard;
#[path = "../../src/slab/mod.rs"]
mod slab;
#[path = "../../src/storage/mod.rs"]
mod storage;

mod models;
mod sync;
