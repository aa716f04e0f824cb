//! The policy against a fake system and page map. Ranges are in MiB, and a frame has two.

#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    ops::Range,
};

use super::*;
use crate::storage::{HugePaging, Released};

const MIB: u64 = 1 << 20;

#[derive(Debug, PartialEq)]
enum Call {
    Advise(Range<u64>),
    KeepSmall(Range<u64>),
    Split(u64),
    Reset(Range<u64>),
    Commit(Range<u64>),
}
use Call::*;

fn to_bytes(mib: Range<u64>) -> Range<u64> {
    mib.start * MIB..mib.end * MIB
}

fn to_mib(bytes: Range<u64>) -> Range<u64> {
    bytes.start / MIB..bytes.end / MIB
}

/// A segment that is committed, and written, from its start up to some offset.
struct Fake {
    setting: HugePages,
    allowance: Allowance,
    has_room_ahead: Cell<bool>,
    /// Whether another thread decommits everything just as advice is given.
    loses_the_race: Cell<bool>,
    committed_end: Cell<u64>,
    resident_end: Cell<u64>,
    /// The pages that the policy has asked about, and so brought in.
    probed: RefCell<Vec<u64>>,
    tells: Cell<bool>,
    calls: RefCell<Vec<Call>>,
}

impl Fake {
    fn new(setting: HugePages) -> Self {
        Self {
            setting,
            allowance: Allowance::new(),
            has_room_ahead: Cell::new(true),
            loses_the_race: Cell::new(false),
            committed_end: Cell::new(0),
            resident_end: Cell::new(0),
            probed: RefCell::default(),
            tells: Cell::new(true),
            calls: RefCell::default(),
        }
    }

    /// One whose first 2 MiB are a dense sample that has had its verdict, with 56 MiB to spend.
    fn with_allowance() -> Self {
        let fake = Self::new(HugePages::Earned);
        fake.grow_to(2);
        fake.touch_all();
        fake.policy().end_sample_in(&to_bytes(0..2));
        assert_eq!(fake.calls.take(), [Advise(0..2)]);
        fake
    }

    fn policy(&self) -> HugePagePolicy<'_, &Self> {
        HugePagePolicy {
            setting: self.setting,
            allowance: &self.allowance,
            frames: Frames::new(2 * MIB, 0, 1024 * MIB),
            system: self,
            pages: self,
        }
    }

    fn grow_to(&self, end_mib: u64) -> Vec<Call> {
        let start = self.committed_end.replace(end_mib * MIB);
        self.policy().after_commit(start..end_mib * MIB, |rest| {
            if !self.has_room_ahead.get() {
                return None;
            }
            self.committed_end.set(rest.end);
            self.log(Commit, rest);
            Some(())
        });
        self.calls.take()
    }

    fn shrink_to(&self, end_mib: u64) -> Vec<Call> {
        let range = end_mib * MIB..self.committed_end.replace(end_mib * MIB);
        self.policy().before_decommit(&range);
        // SAFETY: the fake has no memory.
        unsafe { self.policy().after_decommit(&range, Released::Yes) };
        self.calls.take()
    }

    fn touch_all(&self) {
        self.resident_end.set(self.committed_end.get());
    }

    fn log(&self, call: fn(Range<u64>) -> Call, bytes: Range<u64>) {
        self.calls.borrow_mut().push(call(to_mib(bytes)));
    }
}

impl HugePaging for Fake {
    fn frame_bytes(&self) -> u64 {
        2 * MIB
    }

    fn advise(&self, range: Range<u64>) {
        if self.loses_the_race.get() {
            self.committed_end.set(0);
        }
        self.log(Advise, range);
    }

    fn keep_small(&self, range: Range<u64>) {
        self.log(KeepSmall, range);
    }

    fn split(&self, page_offset: u64) {
        self.calls.borrow_mut().push(Split(page_offset / MIB));
    }

    fn was_written(&self, page_offset: u64) -> Option<bool> {
        if !self.tells.get() {
            return None;
        }
        assert!(page_offset < self.committed_end.get());
        assert!(!self.probed.borrow().contains(&page_offset), "a page was probed twice");
        self.probed.borrow_mut().push(page_offset);
        Some(page_offset < self.resident_end.get())
    }

    unsafe fn reset(&self, range: Range<u64>) -> Released {
        self.log(Reset, range);
        Released::Yes
    }
}

impl SegmentPages for &Fake {
    fn position(&self) -> u64 {
        1 << 40
    }

    fn page_bytes(&self) -> u64 {
        4096
    }

    fn reserved_bytes(&self) -> u64 {
        self.committed_end.get()
    }

    fn uncommitted(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let stretch = range.start.max(self.committed_end.get())..range.end;
        std::iter::once(stretch).filter(|stretch| !stretch.is_empty())
    }
}

#[test]
fn frames_follow_addresses_and_stop_at_the_ends_of_the_segment() {
    let frames = Frames::new(2 * MIB, MIB, 4 * MIB);
    assert_eq!(to_mib(frames.at(0)), 0..1);
    assert_eq!(to_mib(frames.at(2 * MIB)), 1..3);
    assert_eq!(to_mib(frames.at(3 * MIB)), 3..4);
    assert_eq!(to_mib(frames.within(&to_bytes(0..4))), 1..3);
}

#[test]
fn huge_pages_come_only_after_a_sample_was_written() {
    let fake = Fake::new(HugePages::Earned);
    assert_eq!(fake.grow_to(4), []);
    fake.touch_all();
    assert_eq!(fake.grow_to(10), [Advise(0..4), Advise(4..10)]);
}

#[test]
fn untouched_memory_earns_nothing_and_gets_one_page_for_each_commit() {
    let fake = Fake::new(HugePages::Earned);
    for end_mib in 1..=100 {
        assert_eq!(fake.grow_to(end_mib), []);
    }
    assert_eq!(fake.probed.borrow().len(), 99);
}

#[test]
fn a_system_that_does_not_tell_gives_no_evidence() {
    let fake = Fake::new(HugePages::Earned);
    fake.tells.set(false);
    for end_mib in [4, 8, 100] {
        assert_eq!(fake.grow_to(end_mib), []);
        fake.touch_all();
    }
}

#[test]
fn a_sparse_table_wastes_no_more_than_the_allowance() {
    let fake = Fake::with_allowance();
    assert_eq!(fake.grow_to(200), [Advise(2..58)]);
    assert_eq!(fake.grow_to(400), []);
}

#[test]
fn a_dense_sample_renews_the_allowance() {
    let fake = Fake::with_allowance();
    assert_eq!(fake.grow_to(60), [Advise(2..58)]);
    fake.touch_all();
    assert_eq!(fake.grow_to(200), [Advise(58..60), Advise(60..116)]);
}

#[test]
fn always_and_never_ignore_the_sample() {
    assert_eq!(Fake::new(HugePages::Always).grow_to(200), [Advise(0..200)]);
    let never = Fake::new(HugePages::Never);
    never.grow_to(4);
    never.touch_all();
    assert_eq!(never.grow_to(10), []);
}

#[test]
fn small_steps_get_huge_pages_by_committing_ahead() {
    let fake = Fake::with_allowance();
    assert_eq!(fake.grow_to(3), [Commit(3..4), Advise(2..4)]);
    assert_eq!(fake.grow_to(4), []);
    assert_eq!(fake.grow_to(5), [Commit(5..6), Advise(4..6)]);
}

#[test]
fn a_frame_stays_small_if_there_is_no_room_to_commit_all_of_it() {
    let fake = Fake::with_allowance();
    fake.has_room_ahead.set(false);
    assert_eq!(fake.grow_to(5), [Advise(2..4)]);
}

#[test]
fn no_frame_is_committed_ahead_when_the_allowance_is_low() {
    let fake = Fake::with_allowance();
    assert_eq!(fake.grow_to(45), [Advise(2..44)]);
}

#[test]
fn a_decommit_splits_the_frames_that_it_cuts_and_resets_the_others() {
    let fake = Fake::with_allowance();
    fake.grow_to(8);
    assert_eq!(fake.shrink_to(3), [KeepSmall(2..4), Split(3), Reset(4..8), KeepSmall(2..4)]);
}

#[test]
fn a_verdict_withdraws_its_advice_from_frames_that_were_decommitted_meanwhile() {
    let fake = Fake::new(HugePages::Earned);
    fake.grow_to(4);
    fake.touch_all();
    fake.loses_the_race.set(true);
    fake.policy().end_sample_in(&to_bytes(0..4));
    assert_eq!(fake.calls.take(), [Advise(0..4), KeepSmall(0..4)]);
}
