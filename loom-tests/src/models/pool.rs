//! The whole `Pool`: flushing, thread exit, teardown and the budget.

use std::{cell::Cell, rc::Rc, time::Duration};

use super::{
    Payload, check, check_on,
    memory::{Memory, PAGE},
    race, spawn,
    user::{BLOCK, RUN, User, WORKING},
};
use crate::{
    api::pool::Pool,
    base::sync::{Timer, locals, membarrier::System},
};

#[test]
fn a_trim_flushes_a_thread_cache_whose_owner_is_at_work() {
    for system in WORKING.into_iter().chain([System::Refusing]) {
        for bytes in [BLOCK, RUN] {
            check_on(system, 2, move || {
                let user = Rc::new(User::new(24));
                let anchor = (user.take(RUN), user.cycle(bytes)).0;
                race(&user, 2, move |user, index| match index {
                    0 => user.cycle(bytes),
                    _ => _ = user.pool.trim(),
                });
                drop(anchor);
                user.assert_balanced();
            });
        }
    }
}

#[test]
fn a_partial_trim_takes_from_a_thread_cache_whose_owner_is_at_work() {
    check(2, || {
        let user = Rc::new(User::new(24));
        drop([user.take(RUN), user.take(RUN)]);
        race(&user, 2, |user, index| match index {
            0 => user.cycle(RUN),
            _ => _ = user.pool.trim_to(RUN),
        });
        user.assert_balanced();
    });
}

/// The timer's thread may be the one that closes the pool, and the one that ends it.
#[test]
fn a_timer_decays_the_pool_while_it_is_used_and_dropped() {
    check(2, || {
        let user = User::with(Pool::builder().release_after(Duration::ZERO), 24);
        user.cycle(RUN);
        let (held, memory) = (user.take(RUN), user.memory.clone());
        drop((user, held));
        Timer::join_all();
        memory.assert_pool_freed();
    });
}

#[test]
fn two_flushers_race_for_one_thread_cache() {
    check(2, || {
        let user = Rc::new(User::new(24));
        user.cycle(RUN);
        race(&user, 3, |user, index| (index > 0).then(|| user.pool.trim()));
        user.assert_balanced();
    });
}

#[test]
fn a_thread_exits_while_another_trims_or_adopts_its_state() {
    for builder in [Pool::builder(), Pool::builder().max_idle_bytes(16 * PAGE)] {
        for adopts in [false, true] {
            let builder = builder.clone();
            check(3, move || {
                let user = User::with(builder.clone(), 24);
                user.cycle(BLOCK);
                let other = Rc::new(user.clone());
                let rival = spawn({
                    let other = Rc::clone(&other);
                    move || if adopts { other.cycle(BLOCK) } else { _ = other.pool.trim() }
                });
                locals::destroy();
                rival.join().unwrap();
                assert_eq!(user.pool.stats().returns, 1 + u64::from(adopts));
                user.assert_balanced();
            });
        }
    }
}

#[test]
fn a_thread_exits_under_a_flusher_and_a_third_adopts_its_state() {
    check(2, || {
        let user = Rc::new(User::with(Pool::builder().max_idle_bytes(16 * PAGE), 24));
        let mut held = user.take(BLOCK);
        let [flusher, heir] = [Rc::clone(&user), Rc::clone(&user)];
        user.cycle(BLOCK);
        let others = [spawn(move || _ = flusher.pool.trim()), spawn(move || heir.cycle(BLOCK))];
        drop(held.take());
        locals::destroy();
        others.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(user.pool.stats().returns, 3);
        user.assert_balanced();
    });
}

#[test]
fn an_owner_moves_to_real_fences_while_it_is_flushed() {
    check_on(System::Refusing, 2, || {
        let user = Rc::new(User::new(24));
        user.cycle(BLOCK);
        race(&user, 2, |user, index| (index == 1).then(|| user.pool.trim()));
        race(&user, 2, |user, index| match index {
            0 => [BLOCK, 2 * BLOCK].into_iter().for_each(|bytes| user.cycle(bytes)),
            _ => _ = user.pool.trim(),
        });
        user.assert_balanced();
    });
}

/// The owner stays alive, so nothing is left for its exit to mend.
#[test]
fn the_last_handle_drops_while_a_buffer_is_freed() {
    for system in WORKING {
        for (bytes, warm) in [(BLOCK, true), (BLOCK, false), (RUN, true), (RUN, false)] {
            // A cold free takes a slow path, which has many more schedules. A run's free ends as a block's does.
            check_on(system, if warm && bytes == BLOCK { 3 } else { 2 }, move || {
                let user = User::new(24);
                if warm {
                    user.cycle(bytes);
                }
                let (held, memory) = (user.take(bytes), user.memory.clone());
                let closer = spawn(move || drop(user));
                drop(held);
                closer.join().unwrap();
                memory.assert_pool_freed();
            });
        }
    }
}

/// The thread cache holds a run, and has no room for the block. So the critical section keeps nothing, yet
/// the closer sees it.
#[test]
fn the_last_handle_drops_while_a_free_fails_to_be_a_hit() {
    for system in WORKING {
        check_on(system, 2, move || {
            let user = User::new(24);
            let held = user.take(BLOCK);
            user.pool.trim();
            user.cycle(RUN);
            let memory = user.memory.clone();
            let closer = spawn(move || drop(user));
            drop(held);
            closer.join().unwrap();
            memory.assert_pool_freed();
        });
    }
}

#[test]
fn the_last_handle_drops_while_a_new_thread_frees() {
    for system in WORKING {
        check_on(system, 2, move || {
            let user = User::new(24);
            let (held, memory) = (user.take(RUN), user.memory.clone());
            let closer = spawn(move || drop(user));
            let freer = spawn(move || drop(held));
            [closer, freer].into_iter().for_each(|thread| thread.join().unwrap());
            memory.assert_pool_freed();
        });
    }
}

#[test]
fn the_last_handle_drops_while_a_dead_threads_state_is_adopted() {
    for system in [System::Membarrier, System::Refusing] {
        check_on(system, 2, || {
            let user = User::new(24);
            let (held, memory) = (user.take(RUN), user.memory.clone());
            user.cycle(BLOCK);
            locals::destroy();
            let threads = [spawn(move || drop(user)), spawn(move || drop(held))];
            threads.into_iter().for_each(|thread| thread.join().unwrap());
            memory.assert_pool_freed();
        });
    }
}

#[test]
fn the_last_handle_drops_while_a_thread_exits() {
    for system in WORKING {
        for builder in [Pool::builder(), Pool::builder().max_idle_bytes(16 * PAGE)] {
            check_on(system, 3, move || {
                let user = User::with(builder.clone(), 24);
                user.cycle(BLOCK);
                let memory = user.memory.clone();
                let closer = spawn(move || drop(user));
                locals::destroy();
                closer.join().unwrap();
                memory.assert_pool_freed();
            });
        }
    }
}

#[test]
fn the_last_two_handles_race() {
    check(2, || {
        let user = User::new(24);
        let (other, memory) = (user.clone(), user.memory.clone());
        let worker = spawn(move || other.cycle(RUN));
        drop(user);
        worker.join().unwrap();
        memory.assert_pool_freed();
    });
}

/// Neither thread has a state or a buffer, so only the count of handles can order them.
#[test]
fn the_pool_ends_after_what_the_other_handle_did() {
    check(2, || {
        let User { pool, memory } = User::new(24);
        let handles = [pool.clone(), pool].map(|pool| Cell::new(Some(pool)));
        let shared = Rc::new((handles, memory, [Payload::new(), Payload::new()]));
        let was_last = race(&shared, 2, |(handles, memory, work), index| {
            work[index].touch();
            drop(handles[index].take());
            memory.is_last_clone().then(|| work[1 - index].touch()).is_some()
        });
        assert_ne!(was_last[0], was_last[1]);
    });
}

#[test]
fn the_last_two_buffers_of_a_closed_pool_race() {
    check(2, || {
        let user = User::new(24);
        let (block, run, memory) = (user.take(BLOCK), user.take(RUN), user.memory.clone());
        drop(user);
        let other = spawn(move || drop(block));
        drop(run);
        other.join().unwrap();
        memory.assert_pool_freed();
    });
}

#[test]
fn two_threads_share_a_cold_pool_at_the_edge_of_its_budget() {
    check(1, || {
        let user = Rc::new(User::new(6));
        let kept = race(&user, 2, |user, index| {
            drop(user.take([BLOCK, RUN][index]));
            user.take([RUN, BLOCK][index])
        });
        drop(kept);
        let all = user.take(6 * PAGE).expect("a quiet pool refuses nothing that fits");
        drop(all);
        user.assert_balanced();
    });
}

/// The thread still has the first pool's thread state in the slot that the second pool gets.
#[test]
fn a_slot_passes_to_a_new_pool() {
    check(2, || {
        let (first, memory) = (User::new(24), Memory::new(true, 12, 24));
        first.cycle(BLOCK);
        let closer = spawn(move || drop(first));
        let second = User { pool: Pool::builder().build_on(memory.clone()).unwrap(), memory };
        second.cycle(BLOCK);
        closer.join().unwrap();
        second.assert_balanced();
    });
}

/// The run keeps its exited owner's state. Once it is back, a trim frees that state, while the free may
/// still be on its way out. An owner that has been flushed must be made active again first.
#[test]
fn a_trim_frees_an_exited_threads_state_while_its_last_run_comes_back() {
    for is_flushed in [false, true] {
        check(2, move || {
            let user = User::new(24);
            user.cycle(BLOCK);
            let owner = user.clone();
            let held = spawn(move || owner.take(RUN)).join().unwrap();
            if is_flushed {
                user.pool.trim();
            }
            let other = user.clone();
            let trimmer = spawn(move || other.pool.trim());
            drop(held);
            trimmer.join().unwrap();
            user.assert_balanced();
            assert_eq!(user.pool.stats().returns, 2);
        });
    }
}

/// The pool closes during the critical section, so the thread must look at its state afterwards. But the run
/// has the last reference to the pool, and a thread that frees the pool frees its own state too.
#[test]
fn the_last_handle_drops_while_a_childs_run_is_freed() {
    check(2, || {
        let root = User::new(24);
        let child = root.child(2 * RUN);
        child.cycle(RUN);
        let (held, memory) = (child.take(RUN), root.memory.clone());
        drop(child);
        let closer = spawn(move || drop(root));
        drop(held);
        closer.join().unwrap();
        memory.assert_pool_freed();
    });
}
