//! The components together, through [`Pages`].

#![allow(unsafe_code)]

use std::ops::Range;

use super::*;
use crate::{
    base::{error::StorageError, sanitizer},
    storage::{Storage, SystemStorage},
};

/// Memory that the CPU cannot reach, and that has nothing behind it.
struct Device {
    commits_on_demand: bool,
}

const PAGE: u64 = 4096;

impl Storage for Device {
    type Segment = ();
    type Resource<'a> = ();

    fn alignment(&self) -> u64 {
        256
    }

    fn commit_granularity(&self) -> Option<u64> {
        self.commits_on_demand.then_some(PAGE)
    }

    fn allocate(&self, _: u64) -> Result<(), StorageError> {
        Ok(())
    }

    fn release(&self, _: ()) {}

    fn decommit(&self, _: &(), _: Range<u64>) -> Result<(), StorageError> {
        Ok(())
    }

    fn resource(&self, _: &(), _: Range<u64>) {}
}

fn device(commits_on_demand: bool) -> Pages<Device> {
    Pages::new(Device { commits_on_demand }, Limits::default()).unwrap()
}

fn take<S: Storage>(pages: &Pages<S>, bytes: u64, arena: Arena, tenant: Tenant) -> Run {
    pages.take(bytes, arena, Scope::of(tenant), Source::New).unwrap().memory
}

/// Hands a run over to `tenant`, and fills it with `value`. Returns what the tenant found in it.
fn use_as(pages: &Pages<SystemStorage>, run: &Run, tenant: Tenant, value: u8) -> Vec<u8> {
    let (start, bytes) = (run.address().0, run.bytes());
    // SAFETY: the run is held, committed and initialised, and nothing else refers to it.
    let contents = unsafe {
        pages.hand_over(run.place(), bytes, bytes, tenant).unwrap();
        sanitizer::unpoison(start, bytes as usize);
        std::slice::from_raw_parts_mut(start, bytes as usize)
    };
    let found = contents.to_vec();
    contents.fill(value);
    found
}

#[test]
fn a_handover_clears_foreign_pages_and_leaves_a_tenants_own() {
    let pages = Pages::on_host(SystemStorage, Limits::default()).unwrap();
    let (first, second) = (pages.new_tenant().unwrap(), pages.new_tenant().unwrap());
    let arena = Arena::of_thread(0);
    let half_bytes = 32 * pages.geometry().page_bytes;
    let front = take(&pages, half_bytes, arena, first);
    let back = take(&pages, half_bytes, arena, second);
    use_as(&pages, &front, first, 1);
    use_as(&pages, &back, second, 2);
    pages.give_back(front);
    pages.give_back(back);

    let both = take(&pages, 2 * half_bytes, arena, first);
    let found = use_as(&pages, &both, first, 3);
    let (own, foreign) = found.split_at(half_bytes as usize);
    assert!(own.iter().all(|&byte| byte == 1));
    assert!(foreign.iter().all(|&byte| byte == 0));
    assert!(use_as(&pages, &both, first, 4).iter().all(|&byte| byte == 3));
    assert!(use_as(&pages, &both, Tenant::ROOT, 5).iter().all(|&byte| byte == 0));
    pages.give_back(both);
}

#[test]
fn tenants_never_share_a_segment_of_a_device() {
    let pages = device(false);
    let tenant = pages.new_tenant().unwrap();
    let run = take(&pages, PAGE, Arena::of_thread(0), tenant);
    let segment = run.place().segment();
    pages.give_back(run);
    assert_ne!(take(&pages, PAGE, Arena::of_thread(0), Tenant::ROOT).place().segment(), segment);
    assert!(!pages.is_abandoned(segment));
    pages.end_tenant(tenant);
    assert!(pages.is_abandoned(segment));
}

/// In one arena the two threads' runs would alternate, and the first's could not serve a larger request.
#[test]
fn arenas_that_grow_in_turn_each_keep_their_pages_side_by_side() {
    let pages = device(true);
    let (first, second) = (Arena::of_thread(0), Arena::of_thread(1));
    let mut runs = Vec::new();
    for _ in 0..8 {
        runs.push(take(&pages, 10 * PAGE, first, Tenant::ROOT));
        let _kept = take(&pages, 10 * PAGE, second, Tenant::ROOT);
    }
    assert!(runs.windows(2).all(|pair| pair[0].end() == pair[1].place()));
    for run in runs {
        pages.give_back(run);
    }
    assert!(pages.take(80 * PAGE, first, Scope::of(Tenant::ROOT), Source::Idle).is_ok());
}

#[test]
fn slabs_commit_ahead_in_a_large_pool() {
    let pages = device(true);
    let _large = take(&pages, 16 << 20, Arena::of_thread(0), Tenant::ROOT);
    let _opens_a_segment = take(&pages, PAGE, Arena::SLABS, Tenant::ROOT);
    let slab = take(&pages, PAGE, Arena::SLABS, Tenant::ROOT);
    assert_eq!((slab.bytes(), pages.idle_bytes()), (PAGE, 256 << 10));
}

#[test]
fn the_oldest_idle_pages_are_released_first() {
    let pages = device(true);
    let arena = Arena::of_thread(0);
    let young = take(&pages, 64 * PAGE, arena, Tenant::ROOT);
    let old = take(&pages, 64 * PAGE, arena, Tenant::ROOT);
    let young_place = young.place();
    pages.give_back(old);
    pages.give_back(young);
    assert_eq!(pages.release_oldest(64 * PAGE), 64 * PAGE);
    assert!(pages.take_at(young_place, 64 * PAGE, Scope::of(Tenant::ROOT), Source::Idle).is_ok());
}
