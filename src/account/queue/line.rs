//! A first-come line, in which the first entry up to a given size is found in O(log n).

use std::collections::BTreeMap;

/// The size of an entry that no search finds. It keeps its place.
pub(super) const SUSPENDED: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Line {
    /// The keys in the order in which they came. One that has left is still here until the next rebuild.
    keys: Vec<u64>,
    /// Where each key that is in the line stands in `keys`.
    places: BTreeMap<u64, usize>,
    /// A binary tree in an array, whose root is at 1. Its second half is the entries' sizes, by place, and each
    /// other node has the lesser of its two children.
    sizes: Vec<u64>,
}

impl Line {
    pub(super) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// The smallest entry's size, or `None` if there is no entry.
    pub(super) fn least_bytes(&self) -> Option<u64> {
        self.sizes.get(1).copied()
    }

    /// The earliest entry of at most `bytes`.
    pub(super) fn first_up_to(&self, bytes: u64) -> Option<u64> {
        let fits = |node: usize| self.sizes[node] <= bytes && self.sizes[node] != SUSPENDED;
        if self.is_empty() || !fits(1) {
            return None;
        }
        let mut node = 1;
        while node < self.capacity() {
            node = if fits(2 * node) { 2 * node } else { 2 * node + 1 };
        }
        Some(self.keys[node - self.capacity()])
    }

    /// Gives an entry a size, at the back if it is new. `None` takes it out.
    pub(super) fn set(&mut self, key: u64, bytes: Option<u64>) {
        match (self.places.get(&key), bytes) {
            (Some(&place), Some(bytes)) => self.set_size(place, bytes),
            (Some(&place), None) => {
                self.places.remove(&key);
                self.set_size(place, SUSPENDED);
                if self.places.len() <= self.capacity() / 8 {
                    self.rebuild(self.places.len());
                }
            }
            (None, Some(bytes)) => {
                if self.keys.len() == self.capacity() {
                    self.rebuild(self.places.len() + 1);
                }
                self.places.insert(key, self.keys.len());
                self.set_size(self.keys.len(), bytes);
                self.keys.push(key);
            }
            (None, None) => {}
        }
    }

    fn capacity(&self) -> usize {
        self.sizes.len() / 2
    }

    fn set_size(&mut self, place: usize, bytes: u64) {
        let mut node = self.capacity() + place;
        self.sizes[node] = bytes;
        while node > 1 {
            node /= 2;
            self.sizes[node] = self.sizes[2 * node].min(self.sizes[2 * node + 1]);
        }
    }

    /// Closes the gaps, and leaves room for at least twice `count` entries, so that rebuilds are rare.
    fn rebuild(&mut self, count: usize) {
        let old = std::mem::take(self);
        if count == 0 {
            return;
        }
        self.sizes = vec![SUSPENDED; 4 * count.next_power_of_two()];
        for (place, &key) in old.keys.iter().enumerate() {
            if old.places.get(&key) == Some(&place) {
                self.set(key, Some(old.sizes[old.capacity() + place]));
            }
        }
    }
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
        assert_eq!(line.capacity(), 0);
    }
}
