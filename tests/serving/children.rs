//! Children share their parent's memory, under caps of their own.

use std::{sync::mpsc, thread};

use tensorpool::{Limit, Pool};
use testkit::{
    storage::{Mock, Shape},
    threads::beside_sleepers,
};

use crate::{KIB, MIB, assert_all_back, limit_of, take, warm, with_budget};

#[test]
fn tenants_share_idle_memory() {
    let pool = Pool::new();
    let tenants: Vec<_> =
        (0..100).map(|id| pool.child(format!("{id}"), 64 << 20).unwrap()).collect();
    tenants.iter().for_each(|tenant| drop([take(tenant, 8 * MIB), take(tenant, KIB)]));
    assert!(pool.stats().peak_reserved_bytes < 9 << 20);
}

#[test]
fn every_cap_on_the_way_up_holds_and_is_named() {
    let pool = with_budget(8 * MIB);
    let tenant = pool.child("tenant", 4 << 20).unwrap();
    let [first, second] = ["first", "second"].map(|name| tenant.child(name, 3 << 20).unwrap());
    let held = take(&first, 3 * MIB);
    assert_eq!(limit_of(first.scratch(1)), Limit::Child("first".into()));
    assert_eq!(limit_of(second.scratch(MIB / 2)), Limit::Child("tenant".into()));
    let outside = take(&pool, 5 * MIB);
    assert_eq!(limit_of(second.scratch(1)), Limit::Budget);
    let failures = [&first, &second, &tenant, &pool].map(|pool| pool.stats().failures);
    assert_eq!(failures, [1, 2, 3, 3]);
    drop((held, outside, first, second, tenant));
    assert_all_back(&pool, 8 * MIB);
}

#[test]
fn what_other_threads_have_freed_is_room_and_shows_in_the_statistics() {
    let pool = Pool::new();
    let tenant = pool.child("tenant", 4 << 20).unwrap();
    let request = tenant.child("request", u64::MAX).unwrap();
    for (round, bytes) in [(1, 1000), (2, MIB)] {
        beside_sleepers(4, || warm(&request, bytes), || drop(take(&tenant, 4 * MIB)));
        beside_sleepers(
            4,
            || warm(&request, bytes),
            || {
                let stats = tenant.stats();
                assert_eq!((stats.allocations, stats.returns), (321 * round, 321 * round));
                assert_eq!((stats.live_buffers, stats.reserved_bytes), (0, 0));
            },
        );
    }
}

#[test]
fn buffers_that_cross_threads_do_not_inflate_the_peak() {
    let child = Pool::new().child("pipeline", u64::MAX).unwrap();
    let (send, receive) = mpsc::sync_channel(4);
    thread::scope(|scope| {
        scope.spawn(|| receive.into_iter().for_each(|buffer| drop((buffer, take(&child, KIB)))));
        (0..10_000).for_each(|_| send.send(take(&child, KIB)).unwrap());
        drop(send);
    });
    let stats = child.stats();
    assert!(stats.live_buffers == 0 && stats.peak_live_bytes <= 64 << 10, "{stats}");
}

#[test]
fn one_for_each_request_leaves_nothing_behind() {
    let pool = with_budget(8 * MIB);
    let round = || {
        let request = pool.child("request", 1 << 20).unwrap();
        warm(&request, 100);
        let outlives = take(&request, 100 * KIB);
        drop((request, outlives));
    };
    round();
    let metadata = pool.stats().metadata_bytes;
    (0..10_000).for_each(|_| round());
    assert_eq!(pool.stats().metadata_bytes, metadata);
    assert_all_back(&pool, 8 * MIB);
}

#[test]
fn there_can_be_more_than_a_block_has_room_to_name() {
    let pool = Pool::new();
    let children: Vec<_> = (0..70_000).map(|_| pool.child("", 8192).unwrap()).collect();
    for child in [&children[65_534], &children[69_999]] {
        warm(child, 100);
        let mut buffer = child.copied(&[7_u8; 100]).unwrap();
        buffer.try_reserve(5000).unwrap();
        assert!(buffer == [7; 100] && child.scratch(1024).is_err());
        buffer.shrink_to_fit();
        drop(buffer);
        assert_eq!(child.stats().reserved_bytes, 0);
    }
    assert!(children[..100].iter().all(|child| child.stats().returns == 0));
}

#[test]
fn a_child_or_its_buffer_keeps_the_pool() {
    let storage = Mock::<true>::new(Shape { max_segment_bytes: 8 << 20, ..Shape::LAZY });
    let child = Pool::builder().build_on(storage.clone()).unwrap().child("last", 4 << 20).unwrap();
    warm(&child, MIB);
    let buffers = [take(&child, 10), take(&child, MIB), take(&child, 0)];
    drop(child);
    assert_eq!(storage.ledger().held_bytes, (MIB + 4 * KIB) as u64);
    drop(buffers);
    assert!(storage.ledger().segments.is_empty());
}

#[test]
fn an_offset_pool_has_them_too_on_either_kind_of_storage() {
    for shape in [Shape::EAGER, Shape::LAZY] {
        let builder = Pool::builder().max_bytes(16 << 20);
        let pool = builder.build_offsets(Mock::<false>::new(shape)).unwrap();
        let tenant = pool.child("tenant", 8 << 20).unwrap();
        let quota = tenant.try_quota(2 * pool.cost_of(3 << 20)).unwrap();
        let first = quota.allocate(3 << 20).unwrap();
        let second = quota.allocate_apart(3 << 20, [&first]).unwrap();
        assert!(pool.owns(&first) && first.resource().unwrap().0 != second.resource().unwrap().0);
        assert_eq!(limit_of(quota.allocate_dedicated(1)), Limit::Quota);
        assert_eq!(limit_of(tenant.allocate(3 << 20)), Limit::Child("tenant".into()));
        assert_eq!(tenant.stats().live_bytes, 6 << 20);
    }
}
