//! Thread states without a pool, where a critical section or a flush would hide a missing ordering.

use std::{cell::Cell, rc::Rc};

use super::{Payload, check, race};
use crate::{
    base::sync::locals,
    front_end::{RunShape, UnownedRuns},
    pages::Address,
    threads::{Notice, Template, Threads},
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
