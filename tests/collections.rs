//! Collections under a pool's budget, through allocator-api2.

#![allow(unsafe_code)]

use std::{alloc::Layout, mem::MaybeUninit};

use allocator_api2::{alloc::Allocator, boxed::Box, vec::Vec};
use hashbrown::HashMap;
use tensorpool::Pool;

const MIB: usize = 1 << 20;

fn with_budget(bytes: usize) -> Pool {
    Pool::builder().max_bytes(bytes as u64).build().unwrap()
}

#[test]
fn a_map_and_a_vector_count_against_a_child_and_come_back() {
    let pool = Pool::new();
    let tenant = pool.child("tenant", 4 << 20).unwrap();
    let mut map = HashMap::new_in(&tenant);
    map.extend((0..10_000).map(|key| (key, key.to_string())));
    let mut vector = Vec::new_in(tenant.clone());
    for value in 0..100_000_u64 {
        vector.push(value);
    }
    assert!(map[&9999] == "9999" && vector.iter().copied().eq(0..100_000));
    assert!(tenant.stats().live_bytes > 1_000_000 && vector.try_reserve(MIB).is_err());
    vector.truncate(10);
    vector.shrink_to_fit();
    assert!(vector.iter().copied().eq(0..10));
    drop((map, vector));
    assert_eq!([&tenant, &pool].map(|pool| pool.stats().live_buffers), [0, 0]);
}

#[test]
fn a_vector_grows_to_nearly_all_of_a_quota_and_outlives_the_pool() {
    let mut vector = Vec::new_in(with_budget(32 * MIB).try_quota(32 << 20).unwrap());
    while vector.try_reserve_exact(MIB).is_ok() {
        vector.resize(vector.len() + MIB, (vector.len() / MIB) as u8);
    }
    assert!(vector.chunks(MIB).map(|part| part[MIB - 1]).eq(0..31));
}

#[test]
fn every_alignment_and_no_size_are_served() {
    #[derive(Clone, Copy)]
    #[repr(align(8192))]
    struct Page([u8; 8192]);
    let pool = Pool::new();
    let mut pages = Vec::new_in(&pool);
    for value in 0..200 {
        pages.push(Page([value; 8192]));
        assert_eq!(pages.as_ptr().addr() % 8192, 0);
    }
    assert!(pages.iter().map(|page| page.0[8191]).eq(0..200));
    drop((pages, Box::new_in([0_u64; 0], &pool)));
    assert_eq!(pool.stats().live_bytes, 0);
}

/// What a collection leaves may be uninitialised, or a secret, or a pointer.
#[test]
fn scratch_never_shows_what_a_collection_held() {
    let pool = Pool::new();
    let mut vectors = [(); 2].map(|()| Vec::new_in(&pool));
    while vectors[0].len() < 12 * MIB {
        for vector in &mut vectors {
            vector.resize(vector.len() * 3 / 2 + 1, MaybeUninit::new(0xAB_u8));
        }
    }
    vectors[1].truncate(100_000);
    vectors[0].truncate(1000);
    for vector in &mut vectors {
        vector.shrink_to_fit();
    }
    drop(vectors);
    let sizes = (0..23).flat_map(|log| [4, 5, 6, 7].map(|quarters| (quarters << log) / 4));
    let all: std::vec::Vec<_> = sizes.map(|len| pool.scratch_of::<u8>(len).unwrap()).collect();
    assert!(all.iter().all(|buffer| buffer.iter().all(|&byte| byte == 0)));
    assert!(pool.stats().hits > all.len() as u64 / 2);
}

#[test]
fn a_small_vector_grows_and_a_large_one_shrinks_in_a_quota_of_a_full_pool() {
    let pool = with_budget(4 * MIB);
    let [small, large] = [8192, 1 << 20].map(|bytes| pool.try_quota(bytes).unwrap());
    let _rest = pool.try_quota((3 << 20) - 8192).map(|rest| rest.scratch_of::<u8>(3 * MIB - 8192));
    let mut long = Vec::with_capacity_in(MIB - 24, &large);
    long.resize(800 << 10, 7_u8);
    let mut short = Vec::<u8, _>::with_capacity_in(1000, &small);
    short.try_reserve_exact(8000).unwrap();

    let long = long.into_boxed_slice();
    assert!(long.len() == 800 << 10 && long.iter().all(|&byte| byte == 7));
    assert!(large.scratch_of::<u8>(200 << 10).is_ok());
}

#[test]
fn zeroed_growth_needs_no_second_copy() {
    let quota = Pool::new().try_quota(1 << 20).unwrap();
    let [old, new] = [600 << 10, 900 << 10].map(|len| Layout::array::<u8>(len).unwrap());
    let start = quota.allocate(old).unwrap().cast::<u8>();
    // SAFETY: each call has the layout that the last one left.
    unsafe {
        start.write_bytes(7, old.size());
        let grown = quota.grow_zeroed(start, old, new).unwrap();
        let (kept, added) = grown.as_ref().split_at(old.size());
        assert!(kept.iter().all(|&byte| byte == 7) && added.iter().all(|&byte| byte == 0));
        quota.deallocate(grown.cast(), new);
    }
}

#[test]
fn many_short_vectors_share_pages_in_a_quota() {
    let pool = with_budget(128 * MIB);
    let quota = pool.try_quota(100 << 20).unwrap();
    let mut lists: std::vec::Vec<_> = (0..40_000).map(|_| Vec::new_in(&quota)).collect();
    for value in 0..300_000_u64 {
        lists[value as usize % 40_000].push(value);
    }
    assert!(lists[7].iter().copied().eq((7..300_000).step_by(40_000)));
    assert!(pool.stats().peak_reserved_bytes < 10 << 20, "{}", pool.stats());
}
