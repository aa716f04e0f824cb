//! Collections under a pool's budget, through allocator-api2.

use std::mem::MaybeUninit;

use allocator_api2::{boxed::Box, vec::Vec};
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
    (0..100_000_u64).for_each(|value| vector.push(value));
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
    vectors[1].shrink_to_fit();
    drop(vectors);
    let sizes = (0..23).flat_map(|log| [4, 5, 6, 7].map(|quarters| (quarters << log) / 4));
    let all: std::vec::Vec<_> = sizes.map(|len| pool.scratch_of::<u8>(len).unwrap()).collect();
    assert!(all.iter().all(|buffer| buffer.iter().all(|&byte| byte == 0)));
    assert!(pool.stats().hits > all.len() as u64 / 2);
}
