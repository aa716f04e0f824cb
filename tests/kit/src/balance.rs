//! Checking that all of a pool's memory is back.

use tensorpool::Pool;

/// Asserts that nothing is live, and that a trim leaves nothing reserved.
#[track_caller]
pub fn assert_empty(pool: &Pool) {
    // `Stats` clamps the live bytes between zero and the reserved bytes, which would hide a miscount in an
    // empty pool. So the counters are checked with one byte live.
    let sample = pool.scratch_of::<u8>(1).unwrap();
    let stats = pool.stats();
    assert_eq!((stats.live_buffers, stats.live_bytes), (1, 1), "{stats}");
    assert!(stats.padding_bytes < 256, "{stats}");
    drop(sample);
    pool.trim();
    assert_eq!((pool.stats().reserved_bytes, pool.stats().set_aside_bytes), (0, 0));
}
