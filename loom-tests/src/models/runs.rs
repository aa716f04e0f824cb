//! Remote frees of runs, and the thread caches' limits under an idle cap.

use std::{cell::Cell, rc::Rc};

use super::{
    check,
    memory::PAGE,
    race, spawn,
    user::{BLOCK, RUN, User},
};
use crate::{api::pool::Pool, base::sync::atomics};

fn capped(pages: u64) -> User {
    User::with(Pool::builder().max_idle_bytes(pages * PAGE), 36)
}

/// The first free gives the other thread a thread state, so the second takes the quickest way.
#[test]
fn remote_frees_arrive_while_their_owner_collects() {
    check(2, || {
        let user = User::new(36);
        let gifts = [(); 2].map(|()| user.take(RUN));
        let freer = spawn(move || drop(gifts));
        user.cycle(RUN);
        freer.join().unwrap();
        user.assert_balanced();
    });
}

#[test]
fn two_threads_push_to_one_remote_free_list() {
    check(2, || {
        let user = User::new(36);
        let freers = [(); 2].map(|()| user.take(RUN)).map(|run| spawn(move || drop(run)));
        freers.into_iter().for_each(|freer| freer.join().unwrap());
        user.assert_balanced();
    });
}

/// Whichever comes first, a later trim must know that the thread cache has something.
#[test]
fn a_remote_free_arrives_while_its_thread_cache_is_flushed() {
    for was_flushed in [false, true] {
        check(3, move || {
            let user = User::new(36);
            let (anchor, gift) = (user.take(RUN), user.take(RUN));
            if was_flushed {
                user.pool.trim();
            }
            let freer = spawn(move || drop(gift));
            user.pool.trim();
            freer.join().unwrap();
            atomics::allow_stale_loads(0);
            user.pool.trim();
            assert_eq!(user.memory.held_bytes(), RUN);
            drop(anchor);
            user.assert_balanced();
        });
    }
}

#[test]
fn remote_frees_arrive_while_the_last_handle_drops() {
    check(2, || {
        let user = User::new(36);
        let (gifts, memory) = ([(); 2].map(|()| user.take(RUN)), user.memory.clone());
        let freer = spawn(move || drop(gifts));
        drop(user);
        freer.join().unwrap();
        memory.assert_pool_freed();
    });
}

/// With no room under the cap the pages go to the map, where their owner may find them before it hears of that.
#[test]
fn a_runs_pages_are_taken_while_its_thread_cache_grows() {
    check(2, || {
        let user = capped(0);
        let (anchor, gift) = (user.take(RUN), user.take(RUN));
        let freer = spawn(move || drop(gift));
        user.cycle(RUN);
        freer.join().unwrap();
        drop(anchor);
        user.assert_balanced();
    });
}

#[test]
fn two_threads_never_keep_more_than_the_cap() {
    for bytes in [BLOCK, RUN] {
        check(1, move || {
            let user = capped(6);
            let gift = Cell::new(user.take(RUN));
            let shared = Rc::new((user, gift));
            race(&shared, 2, move |(user, gift), index| {
                user.cycle([RUN, bytes][index]);
                (index == 1).then(|| gift.take());
            });
            atomics::allow_stale_loads(0);
            // A block in a bin keeps its slab's page.
            let stats = shared.0.pool.stats();
            assert!(stats.idle_bytes <= 6 * PAGE + u64::from(bytes == BLOCK) * PAGE, "{stats}");
            shared.0.assert_balanced();
        });
    }
}
