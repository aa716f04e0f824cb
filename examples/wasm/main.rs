//! The host pools on wasm32, where segments come from the heap. `run.mjs` runs it under node:
//!
//! `cargo build --example wasm --target wasm32-unknown-unknown && node examples/wasm/run.mjs FILE`

#![allow(unsafe_code)]

use std::time::Duration;

use tensorpool::{BlockPool, Pool, PoolAlloc};

#[global_allocator]
static ALLOC: PoolAlloc = PoolAlloc::new();

/// Uses both pools, traps if anything is amiss, and returns the number of allocations.
// SAFETY: nothing else has this name.
#[unsafe(no_mangle)]
pub extern "C" fn exercise_pools(rounds: u32) -> u32 {
    let blocks = BlockPool::new(100, 3).unwrap();
    let pool = Pool::builder().max_bytes(32 << 20).build().unwrap();
    let mut held = [const { None }; 7];
    for round in 1..=rounds {
        assert_eq!(blocks.claim_batch(5, &mut Vec::new()), 3);
        // Scattered lengths of every magnitude up to 2^17.
        let len = 1 + (round as usize * 7919) % (1 << (round % 18));
        let mut buffer = pool.zeroed_of::<u32>(len).unwrap();
        assert!(buffer.iter().all(|&value| value == 0));
        buffer.fill(round);
        if let Some(old) = held[round as usize % 7].replace(buffer) {
            assert!(old.iter().all(|&value| value == round - 7));
        }
    }
    assert!(pool.scratch(9 << 20).is_err());
    // This target has no clock and no other thread, so a quota is granted at once or not at all.
    assert!(pool.quota_blocking(1 << 20, Duration::from_secs(1)).is_ok());
    assert!(pool.quota_blocking(32 << 20, Duration::MAX).is_err());
    drop(held);
    pool.trim();
    assert_eq!(pool.stats().reserved_bytes, 0);
    pool.stats().allocations as u32
}
