//! Children's accounts, a quota's promise, and waiting for one.

use std::{
    pin::Pin,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll},
};

use super::{
    Flag, check, check_on,
    memory::{Memory, PAGE},
    race, spawn,
    user::{BLOCK, RUN, User, WORKING},
};
use crate::{
    api::{pool::Pool, quota::Quota},
    base::{error::AllocError, sync::atomics},
    pool::recording::Recording,
};

/// A task that waits for a quota, and is polled only when it has been woken.
pub(super) struct Task<T = Quota>(Pin<Box<dyn Future<Output = Result<T, AllocError>>>>, Arc<Flag>);

impl Task {
    fn new(user: &User, bytes: u64) -> Self {
        Self::of(user.pool.quota(bytes))
    }
}

impl<T> Task<T> {
    pub(super) fn of(future: impl Future<Output = Result<T, AllocError>> + 'static) -> Self {
        Self(Box::pin(future), Arc::new(Flag(true.into())))
    }

    pub(super) fn poll_if_woken(&mut self) -> Option<T> {
        let waker = self.1.0.swap(false, Relaxed).then(|| Arc::clone(&self.1).into())?;
        match self.0.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(quota) => Some(quota.unwrap()),
            Poll::Pending => None,
        }
    }

    /// Polls while `others` run and once more after, when the quota must have been granted.
    pub(super) fn finish(mut self, others: impl IntoIterator<Item = loom::thread::JoinHandle<()>>) {
        let early = self.poll_if_woken().or_else(|| self.poll_if_woken());
        others.into_iter().for_each(|other| other.join().unwrap());
        atomics::allow_stale_loads(0);
        drop(early.or_else(|| self.poll_if_woken()).expect("the wake-up was lost"));
    }
}

#[test]
fn a_free_on_a_new_thread_wakes_a_waiter() {
    for (system, bytes) in WORKING.into_iter().zip([RUN, BLOCK]) {
        check_on(system, 2, move || {
            let user = User::new(6);
            let held = user.take(bytes);
            Task::new(&user, 6 * PAGE).finish([spawn(|| drop(held))]);
            user.assert_settled();
        });
    }
}

#[test]
fn a_free_that_would_be_a_hit_wakes_a_waiter() {
    for (bytes, is_child) in [(RUN, false), (BLOCK, false), (RUN, true), (BLOCK, true)] {
        check(2, move || {
            let root = User::new(if is_child { 24 } else { 6 });
            let user = if is_child { root.child(6 * PAGE) } else { root.clone() };
            user.cycle(bytes);
            let (held, mut task) = (user.take(bytes), Task::new(&user, 6 * PAGE));
            let waiter = spawn(move || (task.poll_if_woken(), task));
            drop(held);
            let (early, task) = waiter.join().unwrap();
            early.is_none().then(|| task.finish([]));
        });
    }
}

#[test]
fn a_thread_that_starts_as_the_wait_does_reports_its_frees() {
    check(2, || {
        let user = User::new(6);
        let other = user.clone();
        let held = user.take(BLOCK);
        let work = spawn(move || (other.cycle(BLOCK), drop(held)).1);
        Task::new(&user, 6 * PAGE).finish([work]);
    });
}

/// The thread that frees has a reservation, so its remote frees wake nobody until that has been recalled.
#[test]
fn a_waiter_sees_remote_frees_or_is_woken_by_them() {
    check(2, || {
        let user = User::new(12);
        user.cycle(BLOCK);
        let owner = user.clone();
        let held = spawn(move || [owner.take(RUN), owner.take(RUN)]).join().unwrap();
        user.cycle(BLOCK);
        let mut task = Task::new(&user, 12 * PAGE);
        let waiter = spawn(move || (task.poll_if_woken(), task));
        drop(held);
        let (early, task) = waiter.join().unwrap();
        early.is_none().then(|| task.finish([]));
    });
}

#[test]
fn only_the_last_of_two_frees_makes_room_and_one_of_them_wakes() {
    check(1, || {
        let user = User::new(24).child(10 * PAGE);
        let held = [user.take(RUN), user.take(RUN)];
        let mut task = Task::new(&user, 10 * PAGE);
        assert!(task.poll_if_woken().is_none());
        let frees = held.map(|held| spawn(|| drop(held)));
        frees.into_iter().for_each(|free| free.join().unwrap());
        task.finish([]);
    });
}

#[test]
fn the_last_buffer_of_a_quota_wakes_a_waiter() {
    check(2, || {
        let user = User::new(6);
        let held = user.quota(RUN).take(RUN);
        Task::new(&user, 6 * PAGE).finish([spawn(|| drop(held))]);
        user.assert_settled();
    });
}

#[test]
fn a_failed_attempt_at_spare_capacity_wakes_a_waiter() {
    check(1, || {
        // Of 18 pages, a slab has one. The buffer tries for all 18, and then takes 16.
        let memory = Memory::new(true, 24, 18);
        let pool = Pool::builder().max_bytes(18 * PAGE).build_on(memory.clone()).unwrap();
        let root = User { pool, memory };
        let (_slab, tenant) = (root.take(BLOCK), root.child(18 * PAGE));
        let mut buffer = tenant.pool.scratch_of::<u8>(15 * PAGE as usize).unwrap();
        let mut task = Task::new(&tenant, PAGE);
        let waiter = spawn(move || (task.poll_if_woken(), task));
        // This storage cannot move pages, so that fails too while the waiter is flushing the thread cache.
        let has_grown = buffer.try_reserve(PAGE as usize).is_ok();
        assert_eq!(buffer.capacity() as u64, if has_grown { 16 } else { 15 } * PAGE);
        let (early, task) = waiter.join().unwrap();
        early.is_none().then(|| task.finish([]));
    });
}

/// Empty buffers share a pin, which the first takes and the last ends.
#[test]
fn empty_buffers_come_and_go_while_the_pool_closes() {
    check(3, || {
        let user = User::new(6);
        user.cycle(RUN);
        let (empty, memory) = (user.pool.scratch(0).unwrap(), user.memory.clone());
        let other = spawn(move || {
            let empty = user.pool.scratch(0).unwrap();
            drop((user, empty));
        });
        drop(empty);
        other.join().unwrap();
        memory.assert_pool_freed();
    });
}

#[test]
fn a_cancellation_races_a_grant() {
    check(3, || {
        let user = User::new(6);
        let holder = user.quota(RUN);
        let mut tasks = [(); 2].map(|()| Task::new(&user, RUN));
        assert!(tasks.iter_mut().all(|task| task.poll_if_woken().is_none()));
        let ([cancelled, next], release) = (tasks, spawn(|| drop(holder)));
        drop(cancelled);
        next.finish([release]);
        user.assert_settled();
    });
}

#[test]
fn a_quotas_request_is_served_while_a_plain_one_takes_all_it_can() {
    check(1, || {
        let user = User::new(10);
        let users = Rc::new([user.quota(RUN), user.clone()]);
        user.cycle(RUN);
        race(&users, 2, |users, index| match index {
            0 => users[0].cycle(RUN),
            _ => assert!(users[1].take(RUN).zip(users[1].take(BLOCK)).is_none()),
        });
        drop(users);
        user.assert_settled();
    });
}

/// The trim may have in hand the idle pages that the request needs, or the child's own cached block.
#[test]
fn a_minimum_is_served_while_a_trim_is_at_work() {
    for first_bytes in [RUN, BLOCK] {
        check(2, move || {
            let root = User::new(5);
            let child = root.minimum(RUN);
            child.cycle(first_bytes);
            let trimmed = root.clone();
            let trim = spawn(move || trimmed.pool.trim());
            child.cycle(RUN);
            trim.join().unwrap();
        });
    }
}

#[test]
fn a_quotas_room_is_found_in_another_threads_cache_and_never_spent_twice() {
    for system in WORKING {
        check_on(system, 2, || {
            let root = User::new(10);
            let quota = Rc::new(root.quota(2 * RUN));
            drop([quota.take(RUN), quota.take(RUN)]);
            let held = race(&quota, 2, |quota, _| quota.take(RUN).expect("it was promised"));
            assert!(quota.take(BLOCK).is_none());
            drop((held, quota));
            root.assert_settled();
        });
    }
}

#[test]
fn a_refusal_races_the_start_of_a_loan() {
    check(2, || {
        let root = User::new(12);
        let quota = Rc::new(root.quota(6 * PAGE));
        let held = race(&quota, 2, |quota, index| match index {
            0 => quota.take(RUN).map(drop).and_then(|()| quota.take(BLOCK)),
            _ => quota.take(6 * PAGE),
        });
        drop(held);
        atomics::allow_stale_loads(0);
        quota.cycle(6 * PAGE);
    });
}

#[test]
fn siblings_share_a_cap_and_end_in_any_order() {
    check(2, || {
        let root = User::new(24);
        let tenant = root.child(RUN + BLOCK);
        let [first, second] = [(); 2].map(|()| tenant.child(RUN));
        drop(tenant);
        let other = spawn(move || second.take(RUN));
        let held = [first.take(RUN), (drop(first), other.join().unwrap()).1];
        assert_eq!(held.iter().flatten().count(), 1);
        drop(held);
        root.assert_settled();
    });
}

#[test]
fn an_account_ends_while_a_snapshot_reads_it_and_its_record_is_used_again() {
    check(2, || {
        let root = User::new(6);
        let (child, reader) = (root.child(RUN), root.clone());
        let (handle, held) = (child.clone(), child.take(BLOCK));
        let other = spawn(move || (drop(handle), reader.pool.snapshot().children.len()).1);
        drop((held, child));
        drop(root.child(RUN));
        assert!(other.join().unwrap() <= 2);
        root.assert_settled();
    });
}

/// The snapshot may have the last reference to the inner quota, and so put off its refund.
#[test]
fn a_quotas_request_is_served_while_a_snapshot_holds_a_dropped_inner_quota() {
    check(2, || {
        let root = User::new(6);
        let outer = root.quota(RUN);
        let inner = outer.quota(RUN);
        let other = spawn(move || {
            drop(inner);
            (outer.take(RUN).expect("it was promised"), outer)
        });
        drop(root.pool.snapshot());
        drop(other.join().unwrap());
        root.assert_settled();
    });
}

/// A `GrowingBuffer` relies on this when it decides between growing its quota and giving up.
#[test]
fn a_request_is_refused_only_by_a_quota_that_shows_too_small_a_size() {
    for grows in [true, false] {
        check(3, move || {
            let quota = User::new(6).pool.try_quota(if grows { 0 } else { RUN }).unwrap();
            let resized = quota.clone();
            let resize = spawn(move || match grows {
                true => resized.try_grow(RUN).unwrap(),
                false => _ = resized.shrink(RUN),
            });
            let size_before = quota.size_bytes();
            let is_served = quota.scratch_of::<u8>(RUN as usize).is_ok();
            assert!(is_served || size_before.min(quota.size_bytes()) < RUN, "grows: {grows}");
            resize.join().unwrap();
        });
    }
}

#[test]
fn a_trace_is_written_while_events_are_logged() {
    check(3, || {
        let recording = Rc::new(Recording::new(10));
        race(&recording, 3, |recording, index| {
            let mut text = Vec::new();
            match index {
                2 => recording.write(&mut text).unwrap(),
                key => [64, 32].into_iter().for_each(|bytes| recording.log(key as u64 + 1, bytes)),
            }
            // A size that was read too early would be zero, which is a free with nothing after it.
            let text = String::from_utf8(text).unwrap();
            assert!(text.matches("\nf").count() <= text.matches(" 32\n").count(), "{text}");
        });
    });
}
