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
fn the_last_of_very_many_is_like_the_first() {
    let pool = Pool::new();
    let children: Vec<_> = (0..70_000).map(|_| pool.child("", 64 << 10).unwrap()).collect();
    for child in [&children[100], &children[65_535], &children[69_999]] {
        let small_ones: Vec<_> = std::iter::from_fn(|| child.scratch_of::<u8>(64).ok()).collect();
        assert_eq!(small_ones.len(), 1024);
        drop(small_ones);
        warm(child, 100);
        let mut buffer = child.copied(&[7_u8; 100]).unwrap();
        buffer.try_reserve(62 << 10).unwrap();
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

#[test]
fn survivors_pin_no_more_than_the_cap() {
    let pool = with_budget(64 * MIB);
    let (tenant, mut kept) = (pool.child("tenant", 8 << 20).unwrap(), Vec::new());
    for bytes in (1..=16).map(|step| 128 * step - 64 * (step % 2)) {
        let burst: Vec<_> = std::iter::from_fn(|| tenant.scratch_of::<u8>(bytes).ok()).collect();
        kept.extend(burst.into_iter().step_by(64));
    }
    pool.trim();
    assert!(!kept.is_empty() && pool.stats().reserved_bytes <= 8 << 20, "{}", pool.stats());
    assert_eq!(tenant.stats().reserved_bytes, pool.stats().reserved_bytes);
    take(&pool.child("other", 56 << 20).unwrap(), 56 * MIB);
}

#[test]
fn preallocating_stays_within_the_limits() {
    let pool = Pool::new();
    let (child, quota) = (pool.child("child", 1 << 20).unwrap(), pool.try_quota(1 << 20).unwrap());
    assert_eq!(limit_of(child.preallocate(&[50 * MIB])), Limit::Child("child".into()));
    assert_eq!(limit_of(quota.preallocate(&[100_000; 3])), Limit::Quota);
    assert_eq!(pool.stats().peak_reserved_bytes, 0);
    quota.preallocate(&[100_000, 10, 10, 5000]).unwrap();
    let held = [100_000, 10, 10, 5000].map(|len| quota.scratch(len).unwrap());
    assert_eq!((quota.stats().hits, quota.stats().misses), (held.len() as u64, 0));
}

#[test]
fn small_lists_pack_in_a_quota_as_they_do_in_a_child() {
    let pool = Pool::new();
    let (child, quota) =
        (pool.child("child", 100 << 20).unwrap(), pool.try_quota(100 << 20).unwrap());
    let peaks = [&child, &quota].map(|pool| {
        let mut lists: Vec<_> =
            (0..40_000).map(|_| pool.with_capacity::<u64>(0).unwrap()).collect();
        for value in 0..300_000 {
            lists[value as usize * 7 % 40_000].try_push(value).unwrap();
        }
        pool.stats().peak_reserved_bytes
    });
    assert!(peaks[0] == peaks[1] && peaks[1] < 10 << 20, "{peaks:?}");
}

#[test]
fn a_snapshot_has_only_its_own_subtree() {
    let pool = Pool::new();
    let [a, b] = ["a", "b"].map(|name| pool.child(name, u64::MAX).unwrap());
    let job = a.try_quota(8 << 20).unwrap();
    let stage = job.child("stage", u64::MAX).unwrap();
    let _own = [take(&a, 64), take(&job, MIB), take(&stage, 2 * MIB)];
    let _others = [take(&b, 256), take(&b, 3 * MIB), take(&pool, 512), take(&pool, 4 * MIB)];
    let summary = |pool: &Pool| {
        let snapshot = pool.snapshot();
        let mut names: Vec<_> = snapshot.children.into_iter().map(|child| child.name).collect();
        names.sort();
        let classes = snapshot.classes.iter().map(|class| class.block_bytes);
        let large = snapshot.large.iter().map(|size| size.buffer_bytes >> 20);
        format!(
            "{names:?} {:?} {:?} {}",
            Vec::from_iter(classes),
            Vec::from_iter(large),
            snapshot.segments.len()
        )
    };
    assert_eq!(summary(&a), r#"["a", "a/stage"] [64] [2, 1] 0"#);
    assert_eq!(summary(&job), r#"["a/stage"] [] [2, 1] 0"#);
    assert_eq!(summary(&b), r#"["b"] [256] [3] 0"#);
    assert_eq!(summary(&pool), r#"["a", "a/stage", "b"] [64, 256, 512] [4, 3, 2, 1] 2"#);
}
