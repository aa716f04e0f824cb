//! The offset-only pool, over a storage that only counts.

use tensorpool::{AllocError, Allocation, OffsetPool, Pool};
use testkit::{
    storage::{Mock, Shape},
    trace::{RECORDED, Trace},
};

fn pool(shape: Shape) -> OffsetPool<Mock> {
    OffsetPool::new(Mock::new(shape)).unwrap()
}

fn segment(allocation: &Allocation<Mock>) -> u64 {
    allocation.segment().unwrap().id
}

#[test]
fn offsets_past_four_gib_are_whole() {
    let pool = pool(Shape::EAGER);
    pool.preallocate(&[20 << 30]).unwrap();
    let held = [3 << 30, 5 << 30, 4 << 20, 5 << 30].map(|bytes| pool.allocate(bytes).unwrap());
    let expected = [0, 3 << 30, 8 << 30, (8 << 30) + (4 << 20)];
    assert_eq!(
        held.each_ref().map(|held| (segment(held), held.offset())),
        expected.map(|offset| (0, offset))
    );
}

#[test]
fn impossible_storages_and_requests_are_errors() {
    for shape in [
        Shape { alignment: 48, ..Shape::EAGER },
        Shape { alignment: 0, ..Shape::EAGER },
        Shape { alignment: 1 << 63, ..Shape::EAGER },
        Shape { max_segment_bytes: 0, ..Shape::EAGER },
        Shape { granularity: Some(3000), ..Shape::LAZY },
    ] {
        assert!(matches!(
            OffsetPool::new(Mock::<false>::new(shape)),
            Err(AllocError::InvalidConfig(_))
        ));
        assert!(matches!(
            Pool::builder().build_on(Mock::<true>::new(shape)),
            Err(AllocError::InvalidConfig(_))
        ));
    }
    let pool = pool(Shape { max_segment_bytes: 1 << 20, ..Shape::EAGER });
    for bytes in [(1 << 20) + 1, u64::MAX] {
        assert!(matches!(
            pool.allocate(bytes),
            Err(AllocError::TooLarge { limit_bytes: 0x10_0000, .. })
        ));
    }
}

#[test]
fn outputs_apart_from_their_inputs_do_not_grow_the_pool() {
    for bytes in [32, 5000, 100_000, 3 << 20] {
        let pool = pool(Shape::EAGER);
        let (weights, mut x) = (pool.allocate(bytes).unwrap(), pool.allocate(bytes).unwrap());
        let mut settled = 0;
        for step in 0..1000 {
            let y = pool.allocate_apart(bytes, [&weights, &x]).unwrap();
            assert!(segment(&y) != segment(&x) && segment(&y) != segment(&weights));
            x = y;
            settled = if step < 10 { pool.storage().ledger().created } else { settled };
        }
        assert!(pool.storage().ledger().created == settled && settled <= 5);
    }
}

#[test]
fn a_dedicated_segment_is_used_again() {
    let pool = pool(Shape::EAGER);
    let first = segment(&pool.allocate_dedicated(100_000).unwrap());
    assert_eq!(segment(&pool.allocate_dedicated(99_000).unwrap()), first);
}

#[test]
fn the_storage_is_flushed_before_a_refusal_and_in_a_trim() {
    let pool =
        Pool::builder().max_bytes(1 << 20).build_offsets(Mock::<false>::new(Shape::EAGER)).unwrap();
    let _all = pool.allocate(1 << 20).unwrap();
    assert_eq!(pool.storage().ledger().flushes, 0);
    assert!(pool.allocate(1).is_err() && pool.storage().ledger().flushes == 1);
    assert!(pool.trim() == 0 && pool.storage().ledger().flushes > 1);
}

#[test]
fn a_fully_committed_storage_settles_within_two_passes_of_each_trace() {
    for name in RECORDED {
        let (trace, pool) =
            (Trace::recorded(name), pool(Shape { max_segment_bytes: 256 << 20, ..Shape::EAGER }));
        let created: Vec<u64> = (0..20)
            .map(|_| {
                trace.replay(|bytes| pool.allocate(bytes as u64).unwrap(), drop);
                pool.storage().ledger().created
            })
            .collect();
        let ratio = pool.stats().peak_reserved_bytes as f64 / trace.peak_live_bytes as f64;
        assert!(ratio <= 1.6 && created[1] == created[19], "{name}: {ratio:.2}, {created:?}");
    }
}
