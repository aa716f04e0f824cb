//! The set of ids. A word has two here, and a chunk four.

use std::rc::Rc;

use super::{Payload, check, race};
use crate::base::{containers::IdSet, sync::atomics};

/// A set with a payload for each id, which belongs to whoever has the id out of the set.
fn set_of(members: &[u32]) -> Rc<(IdSet, [Payload; 6])> {
    let set = IdSet::new();
    (0..6).for_each(|id| set.reserve(id).unwrap());
    members.iter().for_each(|&id| _ = set.insert(id));
    Rc::new((set, std::array::from_fn(|_| Payload::new())))
}

fn members(set: &IdSet) -> Vec<u32> {
    atomics::allow_stale_loads(0);
    set.iter().collect()
}

#[test]
fn an_id_has_one_taker_at_a_time() {
    check(3, || {
        let shared = set_of(&[2]);
        race(&shared, 2, |(set, payloads), _| {
            for id in (0..2).filter_map(|_| set.take(|_| true)) {
                payloads[id as usize].touch();
                set.insert(id);
            }
        });
        assert_eq!(members(&shared.0), [2]);
    });
}

#[test]
fn clearing_a_mark_never_hides_an_insertion() {
    check(4, || {
        let shared = set_of(&[2]);
        shared.0.remove(2);
        race(&shared, 3, |(set, _), index| match index {
            0 => _ = set.iter().count(),
            _ => _ = set.insert(1 + index as u32),
        });
        assert_eq!(members(&shared.0), [2, 3]);
    });
}

#[test]
fn a_listed_id_shows_its_record() {
    check(4, || {
        let shared = set_of(&[2]);
        shared.0.remove(2);
        race(&shared, 2, |(set, payloads), index| match index {
            0 => set.iter().for_each(|id| payloads[id as usize].touch()),
            _ => _ = (payloads[3].touch(), set.insert(3)),
        });
    });
}

#[test]
fn racing_reservations_lose_no_member() {
    check(3, || {
        let set = Rc::new(IdSet::new());
        race(&set, 2, |set, index| {
            let id = [1, 9][index];
            set.reserve(id).unwrap();
            set.insert(id);
        });
        assert_eq!(members(&set), [1, 9]);
    });
}
