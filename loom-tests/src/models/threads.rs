//! Thread states without a pool, where a critical section or a flush would hide a missing ordering.

use std::{cell::Cell, iter, rc::Rc};

use super::{Payload, check, check_on, race, user::WORKING};
use crate::{
    base::sync::{atomics, locals},
    front_end::{RunShape, UnownedRuns},
    pages::Address,
    threads::{Notice, Reach, Template, Threads},
};

fn template() -> Template {
    Template {
        pool: Address::NONE,
        shape: RunShape { page_bytes: 128, max_bytes: 1 << 20, colour_bytes: 0, pads: false },
        empty_closed: |_| (),
    }
}

fn with_one_state() -> Threads {
    let threads = Threads::new().unwrap();
    threads.register(u64::MAX, template);
    threads
}

/// The payload stands for the counters, which the new owner may write before any critical section.
#[test]
fn a_state_is_adopted_after_all_that_its_last_owner_did() {
    check(3, || {
        race(&Rc::new((with_one_state(), Payload::new())), 2, |(threads, counters), index| {
            if index == 0 {
                counters.touch();
                locals::destroy();
            } else if threads.register(u64::MAX, template) {
                counters.touch();
            }
        });
    });
}

/// The payload stands for the set of active threads, where a late removal would hide the remote free.
#[test]
fn a_remote_free_that_finds_a_notice_comes_after_the_flush_that_left_it() {
    check(3, || {
        let (threads, records) = (with_one_state(), UnownedRuns::new());
        let [first, second] = [(); 2].map(|()| records.take(Address::NONE).unwrap());
        assert!(threads.own().unwrap().remote_frees().push(first, Notice::Inactive).is_ok());
        let shared = Rc::new((threads, Cell::new(Some(second)), Payload::new()));
        race(&shared, 2, |(threads, run, active), index| {
            let states = threads.read();
            let list = states.iter().next().unwrap().remote_frees();
            if index == 0 {
                active.touch();
                assert!(list.take(Notice::Inactive).count() > 0);
            } else if let Ok(true) = list.push(run.take().unwrap(), Notice::Inactive) {
                active.touch();
            }
        });
    });
}

/// The owner takes the run off its list just as the queue looks for caches to shrink.
#[test]
fn a_flush_for_a_waiter_finds_a_remote_free_or_knows_to_come_back() {
    for system in WORKING {
        check_on(system, 3, || {
            let (threads, records) = (with_one_state(), UnownedRuns::new());
            let run = records.take(Address::NONE).unwrap();
            assert!(threads.own().unwrap().remote_frees().push(run, Notice::Inactive).is_ok());
            race(&Rc::new(threads), 2, |threads, index| {
                if index == 1 {
                    let has_flushed = Cell::new(false);
                    let is_done = threads.flush_shrinkable(|_, _| has_flushed.set(true));
                    assert!(has_flushed.get() || !is_done);
                } else if let Some(section) = threads.enter() {
                    assert_eq!(section.thread().take_remote_frees(Notice::None).count(), 1);
                }
            });
        });
    }
}

/// The next flush must not take the second free for one that the first flush has seen.
#[test]
fn a_free_during_a_flush_for_a_waiter_is_left_for_the_next() {
    for system in WORKING {
        check_on(system, 3, || {
            let threads = Rc::new(with_one_state());
            // `is_active` stands for the unused record.
            let free = |threads: &Threads| {
                let Some(mut section) = threads.enter() else { return };
                section.with(|data| data.is_active = true);
                section.thread().mark_shrinkable();
            };
            let flush =
                |threads: &Threads| threads.flush_shrinkable(|_, data| data.is_active = false);
            free(&threads);
            race(&threads, 2, move |threads, index| match index {
                0 => free(threads),
                _ => _ = flush(threads),
            });
            assert!(flush(&threads) && threads.enter().unwrap().with(|data| !data.is_active));
        });
    }
}

const COUNTED_BYTES: i64 = 100;

fn count_a_hit(threads: &Threads) {
    threads.tally().run_hit(128, COUNTED_BYTES as u64);
}

/// The calling thread counts one hit, and exits.
fn with_an_exited_state() -> Rc<Threads> {
    let threads = with_one_state();
    count_a_hit(&threads);
    locals::destroy();
    Rc::new(threads)
}

fn hits_and_bytes(threads: &Threads) -> (u64, i64) {
    let totals = threads.totals(iter::empty());
    (totals.hits, totals.live_bytes)
}

/// For a model whose threads have all exited. Every state can go, and its counts stay.
fn assert_absorbed(threads: &Threads, hits: u64) {
    atomics::allow_stale_loads(0);
    threads.remove_exited();
    assert_eq!(threads.count(), 0);
    assert_eq!(hits_and_bytes(threads), (hits, hits as i64 * COUNTED_BYTES));
}

/// A sum may overlook the state, but its count of hits never falls.
#[test]
fn totals_never_count_a_state_twice_while_it_is_removed() {
    check(3, || {
        let threads = with_an_exited_state();
        assert_eq!(hits_and_bytes(&threads), (1, COUNTED_BYTES));
        race(&threads, 2, |threads, index| match index {
            0 => threads.remove_exited(),
            _ => assert!(matches!(hits_and_bytes(threads), (1, 0 | COUNTED_BYTES))),
        });
        assert_absorbed(&threads, 1);
    });
}

#[test]
fn an_exited_state_is_either_adopted_or_removed() {
    check(4, || {
        let threads = with_an_exited_state();
        race(&threads, 2, |threads, index| {
            if index == 0 {
                return threads.remove_exited();
            }
            threads.register(u64::MAX, template);
            assert!(threads.own().is_some());
            count_a_hit(threads);
        });
        assert_absorbed(&threads, 2);
    });
}

#[test]
fn of_two_removals_one_absorbs_the_counts() {
    check(4, || {
        let threads = with_an_exited_state();
        race(&threads, 2, |threads, _| threads.remove_exited());
        assert_absorbed(&threads, 1);
    });
}

/// The flush is what lets the state go, and the flusher still uses the state after it.
#[test]
fn an_exited_state_is_removed_only_after_its_flush() {
    for system in WORKING {
        check_on(system, 4, || {
            let threads = Rc::new(with_one_state());
            count_a_hit(&threads);
            threads.enter().unwrap().with(|data| data.is_active = true);
            threads.activate(0);
            locals::destroy();
            let flush = |threads: &Threads| {
                threads.flush(Reach::All, |thread, data| {
                    threads.deactivate(thread);
                    data.is_active = false;
                })
            };
            let has_flushed = race(&threads, 2, move |threads, index| match index {
                0 => (threads.remove_exited(), false).1,
                _ => flush(threads),
            });
            atomics::allow_stale_loads(0);
            assert!(has_flushed[1] || flush(&threads), "the state went without a flush");
            assert_absorbed(&threads, 1);
        });
    }
}
