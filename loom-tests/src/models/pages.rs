//! The page bitmap, the segments, the budget and the last tenants. A word has four pages here, and a group eight.

use std::{cell::Cell, rc::Rc};

use super::{
    check,
    memory::{Memory, PAGE},
    race,
};
use crate::pages::{Arena, Limits, Move, Pages, Run, Scope, Source, Tenant};

struct Map(Pages<Memory>);

impl Map {
    fn new(commits_on_demand: bool, segment_pages: u64, max_pages: u64) -> Rc<Self> {
        let memory = Memory::new(commits_on_demand, segment_pages, max_pages);
        Rc::new(Self(Pages::on_host(memory.clone(), memory.limits()).unwrap()))
    }

    /// One segment that commits on demand, all of it idle.
    fn idle(pages: u64) -> Rc<Self> {
        let map = Self::new(true, pages, 2 * pages);
        map.free(map.take(pages).unwrap());
        map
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
        let scope = Scope { avoid, ..Scope::of(Tenant::ROOT) };
        let grant = self.0.take(pages * PAGE, Arena::of_thread(0), scope, source).ok()?;
        Some(self.own(grant.memory))
    }

    fn free(&self, run: Run) {
        self.0.storage().set_owned(run.address().0, run.bytes(), false);
        self.0.give_back(run);
    }

    fn cycle(&self, pages: u64) {
        self.free_if_any(self.take(pages));
    }

    fn free_if_any(&self, run: Option<Run>) {
        if let Some(run) = run {
            self.free(run);
        }
    }

    /// Hands a page over to `tenant`, who must find it zero or with its own `mark`, and leaves that mark.
    #[allow(unsafe_code)]
    fn use_as(&self, run: &Run, tenant: Tenant, mark: u8) {
        // SAFETY: the run is held and committed, and only this thread uses it now.
        let found = unsafe {
            self.0.hand_over(run.place(), PAGE, PAGE, tenant).unwrap();
            run.address().0.replace(mark)
        };
        assert!(found == 0 || found == mark, "another tenant's page was not cleared");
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
            let map = Map::idle(12);
            race(&map, lens.len(), |map, index| {
                map.free_if_any(map.reuse(lens[index]));
            });
            map.free(map.reuse(12).expect("all is idle again"));
            map.assert_balanced();
        });
    }
}

#[test]
fn of_two_rivals_for_the_same_pages_one_wins() {
    check(4, || {
        let map = Map::idle(12);
        let won = race(&map, 2, |map, _| map.reuse(9));
        assert_eq!(won.iter().flatten().count(), 1);
        for run in won {
            map.free_if_any(run);
        }
    });
}

#[test]
fn a_failed_search_never_hides_a_free_that_raced_it() {
    check(4, || {
        let map = Map::idle(12);
        let (front, back) = (map.reuse(6), Cell::new(map.reuse(6)));
        let shared = Rc::new((map, back));
        let mut found = race(&shared, 2, |(map, back), index| match index {
            0 => map.reuse(6),
            _ => {
                map.free_if_any(back.take());
                None
            }
        });
        let back = found.remove(0).or_else(|| shared.0.reuse(6));
        for run in [front, back] {
            shared.0.free(run.expect("it is idle"));
        }
    });
}

#[test]
fn racing_threads_never_exceed_the_budget() {
    for commits_on_demand in [true, false] {
        check(3, move || {
            let map = Map::new(commits_on_demand, 4, 5);
            race(&map, 2, |map, index| map.cycle(2 + 2 * index as u64));
            map.assert_balanced();
        });
    }
}

#[test]
fn memory_is_gone_before_its_successor_is_obtained() {
    check(3, || {
        let map = Map::new(false, 4, 1);
        map.cycle(1);
        race(&map, 2, |map, index| match index {
            0 => _ = map.0.trim(),
            _ => map.free_if_any(map.take_from(1, Source::New, &[0])),
        });
        map.assert_balanced();
    });
}

/// The root is refunded those bytes, and a quota that is then granted them must not have to wait for the budget.
#[test]
fn a_segment_is_reported_as_released_only_once_the_budget_has_room_for_it() {
    check(3, || {
        let memory = Memory::new(false, 4, 1);
        let limits = Limits { counts_whole_segments: true, ..memory.limits() };
        let map = Rc::new(Map(Pages::on_host(memory, limits).unwrap()));
        map.cycle(1);
        race(&map, 2, |map, index| match index {
            0 => _ = map.0.trim(),
            _ => assert!(map.0.take_released_root_bytes() == 0 || map.0.budget().reserved() == 0),
        });
    });
}

#[test]
fn growth_races_a_trim() {
    for commits_on_demand in [true, false] {
        check(3, move || {
            let map = Map::new(commits_on_demand, 8, 32);
            map.cycle(3);
            race(&map, 2, |map, index| match index {
                0 => _ = map.0.trim(),
                _ => map.free(map.take(5).expect("the budget has room")),
            });
            map.assert_balanced();
        });
    }
}

#[test]
fn a_trim_races_a_decommit_and_a_reuse_beside_live_pages() {
    check(2, || {
        let map = Map::idle(8);
        let live = map.reuse(1).unwrap();
        race(&map, 2, |map, index| match index {
            0 => _ = map.0.trim(),
            _ => map.free(map.take(5).expect("the budget has room")),
        });
        map.free(live);
        map.assert_balanced();
    });
}

#[test]
#[allow(unsafe_code)]
fn a_record_passes_to_a_larger_segment_under_a_paused_trim() {
    check(3, || {
        let map = Map::new(false, 4, 64);
        let dedicated = |map: &Map, pages| {
            map.own(
                map.0
                    .take_segment(
                        pages * PAGE,
                        pages * PAGE * 5 / 4,
                        Scope::of(Tenant::ROOT),
                        Source::New,
                    )
                    .unwrap()
                    .memory,
            )
        };
        map.free(dedicated(&map, 2));
        let kept = race(&map, 2, move |map, index| match index {
            0 => {
                map.0.trim();
                None
            }
            _ => {
                map.0.trim();
                let run = dedicated(map, 4);
                let [front, back] = [0, 2 * PAGE].map(|skip| {
                    // SAFETY: the two halves take the run's place.
                    unsafe {
                        Run::from_held(run.place().plus(skip), run.address().plus(skip), 2 * PAGE)
                    }
                });
                map.free(front);
                Some(back)
            }
        });
        for run in kept {
            map.free_if_any(run);
        }
        assert_eq!(map.0.taken_bytes(), 0);
    });
}

#[test]
fn an_extension_races_a_claim_or_a_trim() {
    for trims in [false, true] {
        check(3, move || {
            let map = Map::idle(8);
            let run = map.reuse(3).unwrap();
            let end = run.end();
            race(&map, 2, move |map, index| match index {
                0 if trims => _ = map.0.trim(),
                0 => map.cycle(4),
                _ => {
                    let more = map.0.take_at(end, 2 * PAGE, Scope::of(Tenant::ROOT), Source::Idle);
                    if let Ok(more) = more {
                        map.free(map.own(more.memory));
                    }
                }
            });
            map.free(run);
            map.assert_balanced();
        });
    }
}

/// It leaves the set of shared segments while it is in use, and must always get back in.
#[test]
fn a_dedicated_segment_changes_hands() {
    check(3, || {
        let map = Map::new(false, 4, 64);
        let cycle = |map: &Map| {
            map.free(
                map.own(
                    map.0
                        .take_segment(2 * PAGE, 2 * PAGE, Scope::of(Tenant::ROOT), Source::New)
                        .unwrap()
                        .memory,
                ),
            )
        };
        cycle(&map);
        race(&map, 2, move |map, index| match index {
            0 => map.cycle(1),
            _ => cycle(map),
        });
        map.assert_balanced();
    });
}

/// Whoever retires the last page closes the segment, after every other thread has done with it.
#[test]
fn a_segment_is_unmapped_piece_by_piece() {
    check(3, || {
        let map = Map::idle(8);
        let runs = [map.reuse(3), map.reuse(3)].map(Cell::new);
        race(&Rc::new((Rc::clone(&map), runs)), 2, |(map, runs), index| {
            map.free(runs[index].take().unwrap());
            map.0.unmap_free(0);
        });
        map.assert_balanced();
    });
}

#[test]
fn unmapping_races_a_reuse_and_growth() {
    check(3, || {
        let map = Map::idle(8);
        let live = map.reuse(1).unwrap();
        race(&map, 2, |map, index| match index {
            0 => _ = map.0.unmap_free(0),
            _ => map.free(map.take(5).expect("the budget has room")),
        });
        map.free(live);
        map.assert_balanced();
    });
}

/// The record of a segment whose pages have moved can pass to another while a trim looks at it.
#[test]
#[allow(unsafe_code)]
fn moving_a_run_to_a_new_segment_races_a_trim() {
    check(3, || {
        let map = Map::idle(4);
        let run = Cell::new(map.reuse(2));
        race(&Rc::new((Rc::clone(&map), run)), 2, |(map, run), index| {
            if index == 0 {
                map.0.trim();
                return;
            }
            let old = run.take().unwrap();
            map.0.storage().set_owned(old.address().0, old.bytes(), false);
            let request = Move {
                place: old.place(),
                address: old.address(),
                old_bytes: old.bytes(),
                new_bytes: 3 * PAGE,
                used_bytes: old.bytes(),
                may_copy: false,
            };
            // SAFETY: the run is held, and goes to `end_move` next.
            let (new, moved) = unsafe { map.0.move_run(request) }.unwrap();
            map.0.end_move(old, moved);
            map.free(map.own(new));
        });
        map.assert_balanced();
    });
}

/// Neighbouring pages share one word of last tenants. Whichever tenant the word ends up naming, it must
/// not take the other's page for that tenant's.
#[test]
fn tenants_that_share_a_word_never_see_each_others_bytes() {
    for first_tenants_pages in [&[][..], &[1], &[0, 1]] {
        check(3, move || {
            let map = Map::idle(4);
            let tenants = [map.0.new_tenant().unwrap(), map.0.new_tenant().unwrap()];
            let runs = Rc::new([map.reuse(1).unwrap(), map.reuse(1).unwrap()]);
            for &page in first_tenants_pages {
                map.use_as(&runs[page], tenants[0], 1);
            }
            // Each tenant takes a page, and then the other's.
            for swap in [0, 1] {
                let shared = Rc::new((Rc::clone(&map), Rc::clone(&runs)));
                race(&shared, 2, move |(map, runs), index| {
                    map.use_as(&runs[index ^ swap], tenants[index], 1 + index as u8);
                });
            }
            for run in Rc::into_inner(runs).unwrap() {
                map.free(run);
            }
        });
    }
}
