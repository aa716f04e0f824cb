//! The shipped modules, compiled against a `sync` of loom's types, and the models that drive them.
//!
//! Each model has a bound on preemptions and stale loads. By default, which is quick, no bound is above one.
//! `LOOM_DEPTH=0` runs each to its own bound, and `LOOM_DEPTH=n` to `n` more.

#![cfg(test)]
// The models reach only part of the crate.
#![allow(dead_code, unused_imports, unexpected_cfgs)]

extern crate alloc;

#[path = "../../src/account/mod.rs"]
mod account;
// No type is public here, so a private bound on one is no surprise.
#[allow(unfulfilled_lint_expectations)]
#[path = "../../src/api/mod.rs"]
mod api;
#[path = "../../src/base/mod.rs"]
mod base;
#[path = "../../src/block_pool/mod.rs"]
mod block_pool;
#[path = "../../src/front_end/mod.rs"]
mod front_end;
#[path = "../../src/pages/mod.rs"]
mod pages;
#[path = "../../src/pool/mod.rs"]
mod pool;
#[path = "../../src/storage/mod.rs"]
mod storage;
#[path = "../../src/gpu/stream.rs"]
mod stream;
#[path = "../../src/threads/mod.rs"]
mod threads;

mod models;
