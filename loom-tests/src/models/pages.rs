//! The page bitmap, the segments and the budget. A word has four pages here, and a group eight.

use std::{cell::Cell, rc::Rc};

use super::{
    check,
    memory::{Handle, Memory, PAGE},
    race,
};
use crate::{
    pages::{Arena, Pages, Run, Scope, Source, Tenant},
    storage::{Paging, Storage},
};

struct Heap(Pages<Memory>);

impl Heap {
    fn new(lazy: bool, segment_pages: u64, max_pages: u64) -> Rc<Self> {
        let memory = Memory::new(lazy, segment_pages, max_pages);
        Rc::new(Self(Pages::on_host(memory.clone(), memory.limits()).unwrap()))
    }

    /// One lazy segment, all of it idle.
    fn idle(pages: u64) -> Rc<Self> {
        let heap = Self::new(true, pages, 2 * pages);
        heap.free(heap.take(pages).unwrap());
        heap
    }

    fn own(&self, run: Run) -> Run {
        self.0.storage().set_owned(run.address().0, run.bytes(), true);
        run
    }

    fn reuse(&self, pages: u64) -> Option<Run> {
        self.take_from(pages, Source::Idle, &[])
    }

    fn take(&self, pages: u64) -> Option<Run> {
        self.take_from(pages, Source::New, &[])
    }

    fn take_from(&self, pages: u64, source: Source, avoid: &[u32]) -> Option<Run> {
        Some(
            self.own(
                self.0
                    .take(
                        pages * PAGE,
                        Arena::of_thread(0),
                        Scope { tenant: Tenant::ROOT, avoid },
                        source,
                    )
                    .ok()?
                    .memory,
            ),
        )
    }

    fn free(&self, run: Run) {
        self.0.storage().set_owned(run.address().0, run.bytes(), false);
        self.0.give_back(run);
    }

    fn cycle(&self, pages: u64) {
        self.take(pages).into_iter().for_each(|run| self.free(run));
    }

    fn assert_balanced(&self) {
        let Self(pages) = self;
        assert_eq!(
            (pages.taken_bytes(), pages.budget().reserved()),
            (0, pages.storage().held_bytes())
        );
        pages.trim();
        assert_eq!((pages.budget().reserved(), pages.storage().segments()), (0, 0));
    }
}

#[test]
fn runs_that_span_words_never_overlap_and_coalesce_again() {
    for (lens, upsets) in [(&[6, 7][..], 3), (&[5, 2, 9], 2)] {
        check(upsets, move || {
            let heap = Heap::idle(12);
            race(&heap, lens.len(), |heap, index| {
                heap.reuse(lens[index]).into_iter().for_each(|run| heap.free(run));
            });
            heap.free(heap.reuse(12).expect("all is idle again"));
            heap.assert_balanced();
        });
    }
}

#[test]
fn of_two_rivals_for_the_same_pages_one_wins() {
    check(4, || {
        let heap = Heap::idle(12);
        let won = race(&heap, 2, |heap, _| heap.reuse(9));
        assert_eq!(won.into_iter().flatten().map(|run| heap.free(run)).count(), 1);
    });
}

#[test]
fn a_failed_search_never_hides_a_free_that_raced_it() {
    check(4, || {
        let heap = Heap::idle(12);
        let (front, back) = (heap.reuse(6), Cell::new(heap.reuse(6)));
        let shared = Rc::new((heap, back));
        let mut found = race(&shared, 2, |(heap, back), index| match index {
            0 => heap.reuse(6),
            _ => back.take().and_then(|run| (heap.free(run), None).1),
        });
        let back = found.remove(0).or_else(|| shared.0.reuse(6));
        [front, back].into_iter().for_each(|run| shared.0.free(run.expect("it is idle")));
    });
}

#[test]
fn racing_threads_never_exceed_the_budget() {
    for lazy in [true, false] {
        check(3, move || {
            let heap = Heap::new(lazy, 4, 5);
            race(&heap, 2, |heap, index| heap.cycle(2 + 2 * index as u64));
            heap.assert_balanced();
        });
    }
}

#[test]
fn memory_is_gone_before_its_successor_is_obtained() {
    check(3, || {
        let heap = Heap::new(false, 4, 1);
        heap.cycle(1);
        race(&heap, 2, |heap, index| match index {
            0 => _ = heap.0.trim(),
            _ => heap.take_from(1, Source::New, &[0]).into_iter().for_each(|run| heap.free(run)),
        });
        heap.assert_balanced();
    });
}

#[test]
fn growth_races_a_trim() {
    for lazy in [true, false] {
        check(3, move || {
            let heap = Heap::new(lazy, 8, 32);
            heap.cycle(3);
            race(&heap, 2, |heap, index| match index {
                0 => _ = heap.0.trim(),
                _ => heap.free(heap.take(5).expect("the budget has room")),
            });
            heap.assert_balanced();
        });
    }
}

#[test]
fn a_trim_races_a_decommit_and_a_reuse_beside_live_pages() {
    check(2, || {
        let heap = Heap::idle(8);
        let live = heap.reuse(1).unwrap();
        race(&heap, 2, |heap, index| match index {
            0 => _ = heap.0.trim(),
            _ => heap.free(heap.take(5).expect("the budget has room")),
        });
        heap.free(live);
        heap.assert_balanced();
    });
}

#[test]
#[allow(unsafe_code)]
fn a_record_passes_to_a_larger_segment_under_a_paused_trim() {
    check(3, || {
        let heap = Heap::new(false, 4, 64);
        let dedicated = |heap: &Heap, pages| {
            heap.own(
                heap.0
                    .take_segment(pages * PAGE, pages * PAGE * 5 / 4, Tenant::ROOT, Source::New)
                    .unwrap()
                    .memory,
            )
        };
        heap.free(dedicated(&heap, 2));
        let kept = race(&heap, 2, move |heap, index| match index {
            0 => (heap.0.trim(), None).1,
            _ => {
                heap.0.trim();
                let run = dedicated(heap, 4);
                let [front, back] = [0, 2 * PAGE].map(|skip| {
                    // SAFETY: the two halves take the run's place.
                    unsafe {
                        Run::from_held(run.place().plus(skip), run.address().plus(skip), 2 * PAGE)
                    }
                });
                heap.free(front);
                Some(back)
            }
        });
        kept.into_iter().flatten().for_each(|run| heap.free(run));
        assert_eq!(heap.0.taken_bytes(), 0);
    });
}

#[test]
fn an_extension_races_a_claim_or_a_trim() {
    for trims in [false, true] {
        check(3, move || {
            let heap = Heap::idle(8);
            let run = heap.reuse(3).unwrap();
            let end = run.end();
            race(&heap, 2, move |heap, index| match index {
                0 if trims => _ = heap.0.trim(),
                0 => heap.cycle(4),
                _ => {
                    let more = heap.0.take_at(end, 2 * PAGE, Scope::of(Tenant::ROOT), Source::Idle);
                    more.into_iter().for_each(|more| heap.free(heap.own(more.memory)));
                }
            });
            heap.free(run);
            heap.assert_balanced();
        });
    }
}

/// It leaves the set of shared segments while it is in use, and must always get back in.
#[test]
fn a_dedicated_segment_changes_hands() {
    check(3, || {
        let heap = Heap::new(false, 4, 64);
        let cycle = |heap: &Heap| {
            heap.free(heap.own(
                heap.0.take_segment(2 * PAGE, 2 * PAGE, Tenant::ROOT, Source::New).unwrap().memory,
            ))
        };
        cycle(&heap);
        race(&heap, 2, move |heap, index| match index {
            0 => heap.cycle(1),
            _ => cycle(heap),
        });
        heap.assert_balanced();
    });
}

/// Whoever retires the last page closes the segment, after every other thread has done with it.
#[test]
fn a_segment_is_unmapped_piece_by_piece() {
    check(3, || {
        let heap = Heap::idle(8);
        let runs = [heap.reuse(3), heap.reuse(3)].map(Cell::new);
        race(&Rc::new((Rc::clone(&heap), runs)), 2, |(heap, runs), index| {
            heap.free(runs[index].take().unwrap());
            heap.0.unmap_free(0);
        });
        heap.assert_balanced();
    });
}

#[test]
fn unmapping_races_a_reuse_and_growth() {
    check(3, || {
        let heap = Heap::idle(8);
        let live = heap.reuse(1).unwrap();
        race(&heap, 2, |heap, index| match index {
            0 => _ = heap.0.unmap_free(0),
            _ => heap.free(heap.take(5).expect("the budget has room")),
        });
        heap.free(live);
        heap.assert_balanced();
    });
}

/// The record of a segment whose pages have moved can pass to another while a trim looks at it.
#[test]
#[allow(unsafe_code)]
fn moving_a_run_to_a_new_segment_races_a_trim() {
    check(3, || {
        let heap = Heap::idle(4);
        let run = Cell::new(heap.reuse(2));
        race(&Rc::new((Rc::clone(&heap), run)), 2, |(heap, run), index| {
            let Some(old) = (index == 1).then(|| run.take()).flatten() else {
                heap.0.trim();
                return;
            };
            let memory = &heap.0.storage();
            memory.set_owned(old.address().0, old.bytes(), false);
            let mover = |segment: &Handle, range| {
                // SAFETY: the mock only keeps accounts.
                unsafe { segment.unmap(range) };
                memory.allocate(4 * PAGE).ok().filter(|new| memory.commit(new, 0..3 * PAGE).is_ok())
            };
            let (from, to) = ((old.place(), old.bytes()), (3 * PAGE, 4 * PAGE));
            // SAFETY: the run is held, and passed on next.
            let new = unsafe { heap.0.move_to_new_segment(from, to, mover) }.unwrap();
            heap.0.moved_out(old);
            heap.free(heap.own(new));
        });
        heap.assert_balanced();
    });
}
