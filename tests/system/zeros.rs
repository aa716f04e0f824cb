//! Pages that nobody wrote stay absent.

use std::hint::black_box;

use testkit::process::{Rule, isolated, isolated_on_linux, sandbox, skip};

use crate::{Face, KIB, MIB, Resident};

fn sparse_caches(face: &Face) -> Vec<crate::Bytes> {
    let mut caches: Vec<_> = (0..32).map(|_| face.zeroed(32 * MIB)).collect();
    for head in caches.iter_mut().flat_map(|cache| cache.chunks_mut(4 * MIB)) {
        head[..32 * KIB].fill(1);
    }
    black_box(caches)
}

#[test]
fn sparse_memory_stays_sparse_also_after_dense() {
    isolated(|| {
        Face::each(|face, start| {
            let caches = sparse_caches(face);
            start.assert_grown_at_most(8 + 4);
            drop(caches);
            face.trim_to(0);
            let _held = (face.all_written(200, MIB), sparse_caches(face));
            start.assert_grown_at_most(200 + 8 + 64);
        });
    });
}

#[test]
fn many_buffers_with_a_header_each_stay_sparse() {
    isolated(|| {
        Face::each(|face, start| {
            let mut buffers: Vec<_> = (0..1000).map(|_| face.zeroed(MIB)).collect();
            for buffer in buffers.iter_mut() {
                buffer[..100].fill(1);
            }
            start.assert_grown_at_most(12);
        });
    });
}

#[test]
fn zeros_are_committed_on_demand_the_second_time_too() {
    isolated(|| {
        Face::each(|face, start| {
            for (bytes, round) in [(1024 * MIB, 0..3), (20 * MIB, 0..3)] {
                for round in round {
                    let mut table = face.zeroed(bytes);
                    let places = [0, 1, 2].map(|place| place * (bytes / 3) + 5000);
                    assert_eq!(places.map(|place| table[place]), [0; 3]);
                    table[places[round]] = 1;
                    black_box(&table);
                    start.assert_grown_at_most(4);
                }
            }
        });
    });
}

/// A page that was only read takes no fault when it is read again, but has no memory of its own.
#[test]
fn reading_zeros_earns_no_huge_pages_and_brings_in_nothing() {
    isolated_on_linux(|| {
        Face::each(|face, _| {
            let start = Resident::now();
            for _ in 0..2 {
                let read = |_| {
                    let mut table = face.zeroed(8 * MIB);
                    assert!(table.iter().step_by(4 * KIB).all(|&byte| byte == 0));
                    for byte in table.iter_mut().step_by(MIB) {
                        *byte = 1;
                    }
                    black_box(table)
                };
                let _tables: Vec<_> = (0..64).map(read).collect();
                start.assert_grown_at_most(16);
            }
        });
    });
}

#[test]
fn every_byte_is_zero_whatever_was_written_before() {
    isolated(|| {
        Face::each(|face, _| {
            let _keeps_the_segment = face.zeroed(100 * KIB);
            let mut random = testkit::random::Random(1);
            for _ in 0..200 {
                let mut buffer = face.zeroed(random.log_uniform(65 * KIB, 40 * MIB));
                assert!(buffer[0] == 0 && buffer[1..] == buffer[..buffer.len() - 1]);
                for _ in 0..random.below(5) {
                    let first = random.below(buffer.len()) * random.below(2);
                    let len = random.log_uniform(1, 4 * MIB).min(buffer.len() - first);
                    buffer[first..first + len].fill(1);
                }
                *buffer.last_mut().unwrap() = 1;
                black_box(&buffer);
            }
        });
    });
}

#[test]
fn zeros_are_zero_where_the_system_ignores_advice_or_hides_what_is_resident() {
    isolated_on_linux(|| {
        for rule in [Rule::IgnoreMadvise, Rule::NoFaultCounts] {
            if !sandbox(rule) {
                return skip("seccomp is not allowed");
            }
            Face::each(|face, _| {
                let _keeps_the_segment = face.written(MIB);
                for trims in [true, false] {
                    drop(face.written(MIB));
                    if trims {
                        face.trim_to(0);
                    }
                    assert!(face.zeroed(MIB).iter().all(|&byte| byte == 0));
                }
            });
        }
    });
}
