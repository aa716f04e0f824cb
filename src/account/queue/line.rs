//! A first-come line, in which the first entry up to a given size is found in O(log n).
//!
//! It is a treap: a search tree by order of arrival, which random priorities keep balanced. Each entry also knows
//! the least size in its subtree.

use std::{
    cmp::Ordering,
    collections::BTreeMap,
    hash::{DefaultHasher, Hasher},
};

/// The size of an entry that no search finds. It keeps its place.
pub(super) const SUSPENDED: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Line {
    root: Tree,
    /// Each key's number in the order of arrival.
    places: BTreeMap<u64, u64>,
    arrivals: u64,
}

type Tree = Option<Box<Entry>>;

struct Entry {
    key: u64,
    place: u64,
    /// No entry below it has a higher one.
    priority: u64,
    bytes: u64,
    least_bytes: u64,
    earlier: Tree,
    later: Tree,
}

impl Line {
    /// The smallest entry's size, or `None` if there is no entry.
    pub(super) fn least_bytes(&self) -> Option<u64> {
        self.root.as_ref().map(|root| root.least_bytes)
    }

    /// The key of the earliest entry of at most `bytes`.
    pub(super) fn first_up_to(&self, bytes: u64) -> Option<u64> {
        let bytes = bytes.min(SUSPENDED - 1);
        let mut entry = self.root.as_deref().filter(|root| root.least_bytes <= bytes)?;
        loop {
            match entry.earlier.as_deref() {
                Some(earlier) if earlier.least_bytes <= bytes => entry = earlier,
                _ if entry.bytes <= bytes => return Some(entry.key),
                _ => entry = entry.later.as_deref()?,
            }
        }
    }

    /// Gives an entry a size, at the back if it is new. `None` takes it out.
    pub(super) fn set(&mut self, key: u64, bytes: Option<u64>) {
        if let Some(&place) = self.places.get(&key) {
            change(&mut self.root, place, bytes);
            if bytes.is_none() {
                self.places.remove(&key);
            }
        } else if let Some(bytes) = bytes {
            self.arrivals += 1;
            self.places.insert(key, self.arrivals);
            self.root = join(self.root.take(), Some(Entry::new(key, self.arrivals, bytes)));
        }
    }
}

impl Entry {
    fn new(key: u64, place: u64, bytes: u64) -> Box<Self> {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(place);
        let priority = hasher.finish();
        Box::new(Self {
            key,
            place,
            priority,
            bytes,
            least_bytes: bytes,
            earlier: None,
            later: None,
        })
    }

    fn update_least(&mut self) {
        let least = |tree: &Tree| tree.as_ref().map_or(SUSPENDED, |root| root.least_bytes);
        self.least_bytes = self.bytes.min(least(&self.earlier)).min(least(&self.later));
    }
}

/// Resizes the entry at `place`, or takes it out.
fn change(tree: &mut Tree, place: u64, bytes: Option<u64>) {
    let entry = tree.as_mut().expect("every place has an entry");
    match (place.cmp(&entry.place), bytes) {
        (Ordering::Less, _) => change(&mut entry.earlier, place, bytes),
        (Ordering::Greater, _) => change(&mut entry.later, place, bytes),
        (Ordering::Equal, Some(bytes)) => entry.bytes = bytes,
        (Ordering::Equal, None) => {
            *tree = join(entry.earlier.take(), entry.later.take());
            return;
        }
    }
    entry.update_least();
}

/// Makes one tree of two. All of `earlier` has come before all of `later`.
fn join(earlier: Tree, later: Tree) -> Tree {
    let mut root = match (earlier, later) {
        (None, only) | (only, None) => return only,
        (Some(mut earlier), Some(later)) if earlier.priority >= later.priority => {
            earlier.later = join(earlier.later.take(), Some(later));
            earlier
        }
        (earlier, Some(mut later)) => {
            later.earlier = join(earlier, later.earlier.take());
            later
        }
    };
    root.update_least();
    Some(root)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use testkit::random::Random;

    use super::*;

    #[test]
    fn it_agrees_with_a_list_while_it_grows_and_empties() {
        let (mut line, mut list, mut random) = (Line::default(), Vec::new(), Random(1));
        for step in 0..20_000 {
            let key = random.below(200) as u64;
            let is_growing = step / 2500 % 2 == 0;
            let bytes = [SUSPENDED, random.below(100) as u64][usize::from(random.below(8) > 0)];
            let bytes = (is_growing && random.below(4) > 0).then_some(bytes);
            line.set(key, bytes);
            match (list.iter().position(|&(other, _)| other == key), bytes) {
                (Some(place), Some(bytes)) => list[place] = (key, bytes),
                (Some(place), None) => _ = list.remove(place),
                (None, bytes) => list.extend(bytes.map(|bytes| (key, bytes))),
            }
            let most = random.below(100) as u64;
            let first = list.iter().find(|&&(_, bytes)| bytes <= most).map(|&(key, _)| key);
            assert_eq!(line.first_up_to(most), first);
            assert_eq!(line.least_bytes(), list.iter().map(|&(_, bytes)| bytes).min());
        }
        assert!(line.root.is_none() && line.places.is_empty());
    }
}
