//! The fixed-block pool.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use tensorpool::{AllocError, Block, BlockPool};

fn distinct_blocks(pool: &BlockPool) -> usize {
    let mut all = Vec::new();
    pool.claim_batch(usize::MAX, &mut all);
    all.iter().map(Block::index).collect::<BTreeSet<_>>().len()
}

#[test]
fn failed_claims_cost_no_block() {
    for capacity in [1, 3, 255, 256, 257] {
        let pool = BlockPool::new(16, capacity).unwrap();
        let mut held: Vec<_> = (0..capacity).map(|_| pool.claim().unwrap()).collect();
        assert!((0..1000).all(|_| pool.claim().is_none()));
        let freed = held.pop().unwrap().index();
        assert_eq!(pool.claim().unwrap().index(), freed);
    }
}

/// Every ring starts with its counters just below their wrap.
#[test]
fn no_block_has_two_owners_and_no_claim_fails_while_one_is_free() {
    for (capacity, rounds) in [(256, 1_000_000), (4, 200_000)] {
        let pool = BlockPool::new(8, capacity).unwrap();
        let owned: Vec<AtomicBool> = (0..capacity).map(|_| AtomicBool::new(false)).collect();
        thread::scope(|scope| {
            for id in 0..4 {
                let (pool, owned) = (&pool, &owned);
                scope.spawn(move || {
                    for _ in 0..rounds {
                        let mut block = pool.claim().expect("each thread holds one block at most");
                        assert!(!owned[block.index()].swap(true, Relaxed));
                        block.fill(id);
                        assert_eq!(*std::hint::black_box(&*block), [id; 8]);
                        owned[block.index()].store(false, Relaxed);
                    }
                });
            }
        });
        assert_eq!(distinct_blocks(&pool), capacity);
    }
}

#[test]
fn batches_and_single_claims_mix() {
    let pool = BlockPool::new(1, 300).unwrap();
    thread::scope(|scope| {
        for size in [1, 7, 130, 162] {
            let pool = &pool;
            scope.spawn(move || {
                for _ in 0..2000 {
                    let mut held = Vec::new();
                    while held.len() < size {
                        assert!(pool.claim_batch(size - held.len(), &mut held) > 0);
                    }
                    for block in held.iter_mut() {
                        block[0] = size as u8;
                    }
                    assert!(held.iter().all(|block| block[0] == size as u8));
                }
            });
        }
    });
    assert_eq!(distinct_blocks(&pool), 300);
}

#[test]
fn blocks_are_aligned_and_fit_a_byte_capacity() {
    for (asked, alignment) in [(1, 32), (32, 32), (256, 256), (1 << 16, 1 << 16)] {
        let pool = BlockPool::builder(33).alignment(asked).build_within(1 << 18).unwrap();
        assert_eq!((pool.alignment(), pool.capacity()), (alignment, (1 << 18) / alignment.max(64)));
        let (first, second) = (pool.claim().unwrap(), pool.claim().unwrap());
        assert_eq!((first.as_ptr().addr() % alignment, first.len()), (0, 33));
        assert_eq!(
            second.as_ptr().addr() - first.as_ptr().addr(),
            second.offset() - first.offset()
        );
    }
}

#[test]
fn an_owned_block_returns_from_another_thread() {
    let pool = BlockPool::new(4, 1).unwrap();
    let mut block = pool.claim().unwrap().into_owned().into_owned();
    assert!(pool.claim().is_none());
    thread::spawn(move || block.fill(9)).join().unwrap();
    assert_eq!(*pool.claim().unwrap(), [9; 4]);
}

#[test]
fn impossible_pools_are_errors() {
    let invalid =
        |result: Result<BlockPool, _>| matches!(result, Err(AllocError::InvalidConfig(_)));
    assert!(invalid(BlockPool::new(0, 1)));
    assert!(invalid(BlockPool::new(64, 0)));
    assert!(invalid(BlockPool::builder(64).build_within(63)));
    assert!(invalid(BlockPool::builder(64).alignment(48).build(1)));
    assert!(invalid(BlockPool::builder(64).alignment(0).build(1)));
    for (bytes, blocks) in [(usize::MAX, 1), (usize::MAX / 2, 3), (isize::MAX as usize, 1)] {
        assert_eq!(BlockPool::new(bytes, blocks).unwrap_err(), AllocError::Overflow);
    }
}
