//! Quotas on a device, beside a root that is charged for whole segments.

use super::{
    check,
    memory::{Memory, PAGE},
    quotas::Task,
    spawn,
    user::RUN,
};
use crate::{
    api::{builder::PoolBuilder, offset_pool::OffsetPool},
    pool::Waiting,
};

fn start(max_pages: u64) -> OffsetPool<Memory> {
    let memory = Memory::new(false, max_pages, max_pages);
    let builder = PoolBuilder::default().max_bytes(memory.max_bytes());
    builder.count_whole_segments().build_offsets(memory).unwrap()
}

#[test]
fn a_quota_is_served_while_the_root_releases_a_segment() {
    check(2, || {
        let pool = start(8);
        drop(pool.allocate(RUN).unwrap());
        let other = pool.clone();
        let trim = spawn(move || other.trim());
        if let Ok(quota) = pool.try_quota(8 * PAGE) {
            quota.allocate(8 * PAGE).expect("it was promised");
        }
        trim.join().unwrap();
        assert!(pool.try_quota(8 * PAGE).is_ok(), "the segment was not refunded");
    });
}

#[test]
fn a_quota_is_served_while_the_root_asks_for_a_segment() {
    check(1, || {
        let pool = start(32);
        let other = pool.clone();
        let plain = spawn(move || other.allocate(PAGE));
        if let Ok(quota) = pool.try_quota(31 * PAGE) {
            quota.allocate(31 * PAGE).expect("it was promised");
        }
        drop(plain.join().unwrap());
    });
}

#[test]
fn a_free_that_empties_a_segment_wakes_a_waiter() {
    for bytes in [RUN, PAGE] {
        check(2, move || {
            let pool = start(8);
            let held = pool.allocate(bytes).unwrap();
            let mut task = Task::of(Waiting::fixed(&pool.0, 8 * PAGE));
            let waiter = spawn(move || (task.poll_if_woken(), task));
            drop(held);
            let (early, task) = waiter.join().unwrap();
            early.is_none().then(|| task.finish([]));
        });
    }
}
