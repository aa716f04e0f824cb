//! A table whose entries are freed under its readers.

#![allow(unsafe_code)]

use std::{cell::Cell, rc::Rc};

use super::{Payload, check, race};
use crate::base::{
    containers::{IdSet, OnceBox, Records},
    sync::{UnsafeCell, atomics},
};

/// Making it and dropping it both count as writes, so loom checks that every read lies between the two.
struct Entry(UnsafeCell<u32>);

const OLD: u32 = 1;
const NEW: u32 = 2;

impl Entry {
    fn value(&self) -> u32 {
        // SAFETY: loom checks the access.
        self.0.with(|value| unsafe { *value })
    }
}

/// Returns the new entry's id.
fn add(records: &Records<Entry>, value: u32) -> u32 {
    let mut new_id = None;
    let make = |id| {
        new_id = Some(id);
        Ok(Entry(UnsafeCell::new(value)))
    };
    assert_eq!(records.add(make).unwrap().value(), value, "the id was in use");
    new_id.unwrap()
}

fn with_one_entry() -> Records<Entry> {
    let records = Records::new();
    add(&records, OLD);
    records
}

/// Drops entry 0, unless there is a reader. Says whether it did.
fn remove(records: &Records<Entry>) -> bool {
    // SAFETY: in each model one thread holds the entry, and keeps no reference to it.
    unsafe { records.try_remove(0) }.is_some()
}

/// For a model whose threads are all joined.
fn assert_values(records: &Records<Entry>, values: &[u32]) {
    atomics::allow_stale_loads(0);
    assert_eq!(records.read().iter().map(Entry::value).collect::<Vec<_>>(), values);
    assert_eq!(records.count(), values.len() as u64);
}

#[test]
fn an_entry_is_dropped_after_every_reader_or_is_put_back() {
    for (threads, upsets) in [(2, 5), (3, 3)] {
        check(upsets, move || {
            let records = Rc::new(with_one_entry());
            let is_removed = race(&records, threads, |records, index| {
                if index > 0 {
                    assert!(records.read().get(0).is_none_or(|entry| entry.value() == OLD));
                }
                index == 0 && remove(records)
            });
            assert_values(&records, if is_removed[0] { &[] } else { &[OLD] });
            assert!(is_removed[0] || remove(&records), "a reader is still counted");
        });
    }
}

/// The payload stands for the table's slot, where an outdated load would find the entry that has been freed.
#[test]
fn a_reader_that_a_removal_did_not_see_comes_after_it() {
    check(3, || {
        let shared = Rc::new((with_one_entry(), Payload::new(), Cell::new(false)));
        race(&shared, 2, |(records, slot, is_removed), index| {
            if index == 0 {
                slot.touch();
                is_removed.set(remove(records));
            } else {
                let _reader = records.read();
                is_removed.get().then(|| slot.touch());
            }
        });
    });
}

#[test]
fn a_reader_sees_an_entry_whole_while_its_id_is_used_again() {
    check(4, || {
        let records = Rc::new(with_one_entry());
        let is_replaced = race(&records, 2, |records, index| {
            if index == 0 {
                return remove(records).then(|| assert_eq!(add(records, NEW), 0)).is_some();
            }
            let reader = records.read();
            let found = [reader.get(0), reader.iter().next()];
            let values: Vec<_> = found.into_iter().flatten().map(Entry::value).collect();
            assert!(matches!(values[..], [] | [OLD | NEW] | [OLD, OLD] | [NEW, NEW]), "{values:?}");
            false
        });
        assert_values(&records, if is_replaced[0] { &[NEW] } else { &[OLD] });
    });
}

#[test]
fn an_entry_that_is_added_during_a_removal_stays_listed() {
    check(4, || {
        let records = Rc::new(with_one_entry());
        race(&records, 2, |records, index| match index {
            0 => assert!(remove(records)),
            _ => _ = add(records, NEW),
        });
        assert_values(&records, &[NEW]);
    });
}

#[test]
fn an_unused_entry_is_freed_once_or_stays_unused() {
    check(3, || {
        let shared = Rc::new((with_one_entry(), IdSet::new()));
        shared.1.insert(0);
        let remove_all = |(records, unused): &(Records<Entry>, IdSet)| {
            let mut count = 0;
            // SAFETY: nobody else holds the entry.
            unsafe { records.remove_all(unused, |entry| count += u32::from(entry.value() == OLD)) };
            count
        };
        let counts = race(&shared, 2, move |shared, _| {
            assert!(shared.0.read().iter().all(|entry| entry.value() == OLD));
            remove_all(shared)
        });
        atomics::allow_stale_loads(0);
        assert_eq!(counts[0] + counts[1] + remove_all(&shared), 1);
        assert_values(&shared.0, &[]);
    });
}

/// The flag is invisible to loom, so only the box orders the two threads.
#[test]
fn a_value_that_is_taken_from_its_box_is_whole() {
    check(2, || {
        race(&Rc::new((OnceBox::new(), Cell::new(false))), 2, |(slot, is_full), index| {
            if index == 0 {
                slot.get_or_fill(|| Ok(Entry(UnsafeCell::new(OLD)))).unwrap();
                is_full.set(true);
            } else if is_full.get() {
                // SAFETY: the other thread is done with its reference.
                assert_eq!(unsafe { slot.take() }.get().map(Entry::value), Some(OLD));
            }
        });
    });
}
