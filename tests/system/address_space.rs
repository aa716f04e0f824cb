//! Under a limit on address space or on commit charge, what glibc could serve is served.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    hint::black_box,
};

use tensorpool::Pool;
use testkit::process::{
    cap_address_space, cap_data, isolated, isolated_on_linux, lock_future_memory, skip,
    status_bytes,
};

use crate::{ALLOC, Face, KIB, MIB};

const CAPS: [fn(u64); 2] = [cap_address_space, cap_data];

fn try_take(bytes: usize) -> Option<Vec<u8>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(bytes).ok().map(|()| black_box(vector))
}

/// How many MiB can be had in pieces of `bytes`.
fn fitting_mib(bytes: usize) -> usize {
    let mut held = Vec::with_capacity(512 * MIB / bytes);
    held.extend(std::iter::from_fn(|| try_take(bytes)).take(held.capacity()));
    held.len() * bytes / MIB
}

#[test]
fn ever_larger_requests_fit_one_at_a_time() {
    isolated_on_linux(|| {
        // On 32 bits more survivors would leave no gap that is large enough, whatever the limit.
        let steps: usize = if usize::BITS < 64 { 5 } else { 15 };
        cap_address_space(((steps + 1) * 100 * MIB) as u64);
        Face::each(|face, _| {
            let _survivors: Vec<_> = (1..=steps)
                .map(|step| (drop(face.zeroed(step * 100 * MIB)), face.zeroed(MIB)))
                .collect();
            assert_eq!(face.stats().failures, 0);
        });
    });
}

fn assert_a_peak_makes_way(cap: fn(u64)) {
    cap(256 << 20);
    for bytes in [MIB, 200 * MIB, 100 * KIB] {
        let mib = fitting_mib(bytes);
        assert!(mib >= 200, "{mib} MiB in pieces of {bytes}\n{}", ALLOC.snapshot());
    }
    let _survivor = try_take(100 * KIB).unwrap();
    let mib = fitting_mib(10 * KIB);
    assert!(mib >= 190, "only {mib} MiB of small ones fit");
}

#[test]
fn a_freed_peak_makes_way_for_small_allocations_under_a_limit_on_address_space() {
    isolated_on_linux(|| assert_a_peak_makes_way(CAPS[0]));
}

#[test]
fn and_under_a_limit_on_data() {
    isolated_on_linux(|| assert_a_peak_makes_way(CAPS[1]));
}

#[test]
#[allow(unsafe_code)]
fn a_thread_cache_gives_up_its_free_memory_when_there_is_none_for_its_records() {
    isolated_on_linux(|| {
        let mut held = Vec::with_capacity(500);
        drop(try_take(12 * MIB).zip(try_take(100 * MIB)));
        cap_data(0);
        // SAFETY: the size is not zero.
        while !black_box(unsafe { System.alloc(Layout::new::<[u64; 8]>()) }).is_null() {}
        held.extend(std::iter::from_fn(|| try_take(100 * KIB)).take(500));
        let count = held.len();
        drop(held);
        assert_eq!(count, 500);
    });
}

#[test]
fn a_vector_grows_to_nearly_all_of_a_limit() {
    isolated_on_linux(|| {
        for cap in CAPS {
            cap(300 << 20);
            let mut vector = Vec::new();
            for step in 1..=27 {
                vector.try_reserve_exact(10 * MIB).unwrap();
                vector.resize(step * 10 * MIB, step as u8);
            }
            assert!(vector.chunks(10 * MIB).zip(1..).all(|(part, step)| part[MIB] == step));
            drop(vector);
            ALLOC.trim();
        }
    });
}

#[test]
fn a_trim_gives_back_the_commit_charge() {
    isolated_on_linux(|| {
        Face::each(|face, _| {
            let before = status_bytes("VmData").unwrap();
            let _kept = [0; 2].map(|_| face.all_written(100, MIB).pop());
            face.trim_to(0);
            assert!(status_bytes("VmData").unwrap() < before + (12 << 20));
        });
    });
}

#[test]
fn under_mlockall_reservations_leave_room_in_the_limit() {
    isolated_on_linux(|| {
        if !lock_future_memory(8 << 20) {
            return skip("this process may not lock 8 MiB");
        }
        let held = [128 * KIB, 5 * MIB].map(try_take);
        assert!(held.iter().all(Option::is_some));
        assert_eq!(ALLOC.stats().live_bytes as usize, 128 * KIB + 5 * MIB);
    });
}

#[test]
fn ten_thousand_small_pools_fit() {
    isolated(|| {
        if usize::BITS < 64 {
            return skip("32 bits");
        }
        let pools: Vec<_> = (0..10_000).map(|_| Face::of(Pool::builder())).collect();
        let held: Vec<_> =
            pools.iter().map(|pool| [pool.written(KIB), pool.zeroed(100 * KIB)]).collect();
        assert!(held.iter().all(|[small, large]| (small[0], large[0]) == (1, 0)));
        // There are mappings left for a thread's stack.
        std::thread::spawn(|| ()).join().unwrap();
    });
}
