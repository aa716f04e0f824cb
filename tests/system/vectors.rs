//! Large vectors grow without a second copy.

use std::hint::black_box;

use tensorpool::Pool;
use testkit::{
    process::{ResidentPeak, isolated, isolated_on_linux, set_locked, skip, status_bytes},
    random::Random,
};

use crate::{ALLOC, KIB, MIB, Resident};

const STEP: usize = 64 * KIB;

/// Appends steps that each hold their own number.
fn push_steps(vector: &mut Vec<u8>, steps: usize) {
    for _ in 0..steps {
        vector.resize(vector.len() + STEP, (vector.len() / STEP) as u8);
    }
}

fn assert_steps(vector: &[u8]) {
    let holds = |(index, step): (usize, &[u8])| step == [index as u8; STEP];
    assert!(vector.chunks(STEP).enumerate().all(holds));
}

fn assert_peak_near_the_data(count: usize, mib: usize) {
    let (peak, mut vectors) = (ResidentPeak::start(), vec![Vec::new(); count]);
    for _ in 0..mib * MIB / STEP {
        for vector in vectors.iter_mut() {
            push_steps(vector, 1);
        }
    }
    let peak_mib = peak.bytes().unwrap() as usize / MIB;
    assert!(peak_mib <= count * mib + 32, "{peak_mib} MiB for {count} of {mib}");
    for vector in vectors.iter() {
        assert_steps(vector);
    }
}

#[test]
fn a_doubling_vector_peaks_at_its_data() {
    isolated(|| assert_peak_near_the_data(1, if usize::BITS < 64 { 300 } else { 1100 }));
}

#[test]
fn so_do_several_side_by_side() {
    isolated(|| assert_peak_near_the_data(4, 150));
}

#[test]
fn vectors_that_grow_and_shrink_at_random_keep_their_contents_and_leave_nothing() {
    isolated_on_linux(|| {
        let work = |seed: u64| {
            let (mut random, mut vectors) = (Random(seed), vec![Vec::new(); 4]);
            for _ in 0..400 {
                let vector = &mut vectors[random.below(4)];
                let steps = random.log_uniform(1, 800);
                match random.below(8) {
                    0 => _ = ALLOC.trim_to(random.log_uniform(1, 64 * MIB) as u64),
                    1 => *vector = Vec::new(),
                    2 | 3 => {
                        vector.truncate(steps * STEP);
                        vector.shrink_to_fit();
                    }
                    _ => {
                        vector.reserve_exact(steps * STEP);
                        push_steps(vector, steps);
                    }
                }
                assert_steps(black_box(vector));
            }
        };
        let round = |seed: u64| {
            let other = std::thread::spawn(move || work(seed));
            work(seed + 1);
            other.join().unwrap();
            ALLOC.trim();
            assert_eq!(ALLOC.stats().reserved_bytes, 0);
            status_bytes("VmSize").unwrap()
        };
        // The first leaves a thread's stack and arena.
        let (first, second) = (round(1), round(3));
        assert!(second < first + (8 << 20), "{first}, then {second}");
    });
}

#[test]
fn a_locked_vector_that_moves_takes_no_memory_for_its_spare_addresses() {
    isolated_on_linux(|| {
        let mut vector = black_box(vec![1_u8; 4 * MIB]);
        let _in_the_way = black_box(vec![1_u8; MIB]);
        if !set_locked(vector.as_ptr_range(), true) {
            return skip("mlock is not allowed");
        }
        let start = Resident::now();
        vector.reserve_exact(MIB);
        start.assert_grown_at_most(6);
    });
}

#[test]
fn a_buffer_that_is_copied_in_a_full_pool_stays_within_the_budget() {
    isolated_on_linux(|| {
        let pool = Pool::builder().max_bytes(8 << 20).build().unwrap();
        let mut buffers = [3 * MIB, 5 * MIB - STEP].map(|bytes| pool.zeroed_of(bytes).unwrap());
        for buffer in &mut buffers {
            buffer.fill(1_u8);
        }
        let (address, peak) = (buffers[0].as_ptr(), ResidentPeak::start());
        buffers[0].try_reserve(STEP / 2).unwrap();
        assert!(buffers[0].as_ptr() != address && buffers[0].iter().all(|&byte| byte == 1));
        assert!(peak.bytes().unwrap() < 1 << 20, "{:?}", peak.bytes());
    });
}
