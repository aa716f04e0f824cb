//! The list that only grows.

use std::rc::Rc;

use super::{check, race};
use crate::base::{containers::Table, sync::UnsafeCell};

#[test]
#[allow(unsafe_code)]
fn entries_are_whole_when_seen_and_none_is_lost() {
    check(4, || {
        let table = Rc::new(Table::new());
        table.push(|_| Ok(UnsafeCell::new(9))).unwrap();
        // SAFETY: loom checks the access.
        let read = |cell: &UnsafeCell<usize>| cell.with(|value| unsafe { *value });
        // The first chunk has one place left, so the second is raced for.
        race(&table, 3, move |table, index| {
            let mut id = 0;
            let make = |given| {
                id = given;
                Ok(UnsafeCell::new(index))
            };
            table.push(make).unwrap();
            assert_eq!(read(&table[id]), index);
            assert!(index > 0 || table.iter().map(|(_, cell)| read(cell)).sum::<usize>() >= 9);
        });
        let mut values: Vec<usize> = table.iter().map(|(_, cell)| read(cell)).collect();
        values.sort_unstable();
        assert_eq!(values, [0, 1, 2, 9]);
    });
}
