//! The set of ids. Here the first word has the ids 0 and 1, and the first chunk has 2 to 5 in two words.

use std::rc::Rc;

use super::{Payload, check, race};
use crate::base::{containers::IdSet, sync::atomics};

const IN_FIRST_WORD: u32 = 1;
const IN_A_CHUNK: u32 = 3;

/// A set with a payload for each id, which belongs to whoever has the id out of the set.
fn set_of(members: &[u32]) -> Rc<(IdSet, [Payload; 6])> {
    let set = IdSet::new();
    for id in 0..6 {
        set.reserve(id).unwrap();
    }
    for &id in members {
        set.insert(id);
    }
    Rc::new((set, std::array::from_fn(|_| Payload::new())))
}

fn members(set: &IdSet) -> Vec<u32> {
    atomics::allow_stale_loads(0);
    set.iter().collect()
}

#[test]
fn an_id_has_one_taker_at_a_time() {
    for member in [IN_FIRST_WORD, IN_A_CHUNK] {
        check(3, move || {
            let shared = set_of(&[member]);
            race(&shared, 2, |(set, payloads), _| {
                for id in (0..2).filter_map(|_| set.take(|_| true)) {
                    payloads[id as usize].touch();
                    set.insert(id);
                }
            });
            assert_eq!(members(&shared.0), [member]);
        });
    }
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
    for member in [IN_FIRST_WORD, IN_A_CHUNK] {
        check(4, move || {
            // The chunk's word is marked but empty, so the listing looks at it twice.
            let shared = set_of(&[2]);
            shared.0.remove(2);
            race(&shared, 2, move |(set, payloads), index| {
                if index == 0 {
                    for id in set.iter() {
                        payloads[id as usize].touch();
                    }
                } else {
                    payloads[member as usize].touch();
                    set.insert(member);
                }
            });
        });
    }
}

/// The second pair races to make the table of chunks, and the third to make one chunk as well.
#[test]
fn racing_reservations_lose_no_member() {
    for ids in [[1, 9], [2, 9], [2, 5]] {
        check(3, move || {
            let set = Rc::new(IdSet::new());
            race(&set, 2, move |set, index| {
                set.reserve(ids[index]).unwrap();
                set.insert(ids[index]);
            });
            assert_eq!(members(&set), ids);
        });
    }
}
