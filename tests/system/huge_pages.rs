//! Written memory gets huge pages, and they hold nothing back from the system.

use std::fs;

use tensorpool::{HugePages, Pool};
use testkit::{
    process::{ResidentPeak, isolated, isolated_on_linux, page_faults, proc_bytes, skip},
    trace::Trace,
};

use crate::{Face, KIB, MIB, Resident};

pub(crate) fn with_huge_pages(test: impl FnOnce()) {
    isolated_on_linux(|| {
        let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        if setting.is_ok_and(|setting| !setting.contains("[never]")) {
            test();
        } else {
            skip("the system has no huge pages");
        }
    });
}

/// With 32 bits a segment has few addresses to spare, so a buffer that grows moves more often.
const MORE_MOVES: usize = if usize::BITS < 64 { 2 } else { 1 };

pub(crate) fn huge_mib() -> u64 {
    proc_bytes("/proc/self/smaps_rollup", "AnonHugePages").unwrap() >> 20
}

#[test]
fn they_are_earned_again_after_every_trim() {
    with_huge_pages(|| {
        Face::each(|face, _| {
            let _keeps_the_segment = face.written(100 * KIB);
            for (count, bytes) in [(512, MIB), (512, MIB), (512, MIB), (20, 24 * MIB)] {
                let before = page_faults().unwrap();
                drop(face.all_written(count, bytes));
                let faults = (page_faults().unwrap() - before) as usize;
                let in_small_pages = count * bytes / (4 * KIB);
                assert!(faults < in_small_pages / 8, "{faults} faults with {face:?}");
                face.trim_to(0);
            }
        });
    });
}

#[test]
fn buffers_that_grow_in_small_steps_get_them() {
    with_huge_pages(|| {
        let (pool, before) = (Pool::new(), page_faults().unwrap());
        let quota = pool.try_quota(256 << 20).unwrap();
        // One stays among the thread's runs, and the other moves to a segment of its own.
        let mut caches = [(); 2].map(|()| quota.with_capacity(1).unwrap());
        for _ in 0..1000 {
            for cache in &mut caches {
                cache.extend_from_slice(&[1_u8; 100 * KIB]).unwrap();
            }
        }
        let faults = (page_faults().unwrap() - before) as usize;
        assert!(faults / MORE_MOVES < 2000 * 100 / 4 / 4, "{faults} faults");
    });
}

#[test]
fn a_buffer_that_doubles_gets_them() {
    with_huge_pages(|| {
        let (pool, before) = (Pool::new(), page_faults().unwrap());
        // Each is in the other's way, so both move to segments of their own.
        let mut buffers = [(); 2].map(|()| pool.with_capacity(1).unwrap());
        for _ in 0..2560 {
            for buffer in &mut buffers {
                buffer.extend_from_slice(&[1_u8; 100 * KIB]).unwrap();
            }
        }
        let faults = (page_faults().unwrap() - before) as usize;
        assert!(faults / MORE_MOVES < 2 * 2560 * 100 / 4 / 10, "{faults} faults");
    });
}

/// This one leaves holes, so that the pool grows at the bound of the retention rule.
#[test]
fn a_model_s_first_pass_gets_them() {
    with_huge_pages(|| {
        let (trace, pool) = (Trace::recorded("resnet-50"), Pool::new());
        let before = page_faults().unwrap();
        let written = |bytes| {
            let mut buffer = pool.scratch_of::<u8>(bytes).unwrap();
            for byte in buffer.iter_mut().step_by(4 * KIB) {
                *byte = 1;
            }
            buffer
        };
        trace.replay(written, drop);
        let faults = page_faults().unwrap() - before;
        assert!(faults < pool.stats().peak_reserved_bytes / 4096 / 10, "{faults} faults");
    });
}

#[test]
fn a_setting_forces_them_on_or_off() {
    with_huge_pages(|| {
        let never = Face::of(Pool::builder().huge_pages(HugePages::Never));
        let before = huge_mib();
        let _dense = never.all_written(64, 4 * MIB);
        assert_eq!(huge_mib(), before);

        let always = Face::of(Pool::builder().huge_pages(HugePages::Always));
        let mut sparse = always.zeroed(128 * MIB);
        for byte in sparse.iter_mut().step_by(MIB) {
            *byte = 1;
        }
        assert!(huge_mib() >= before + 120);
    });
}

#[test]
fn a_copy_needs_no_evidence() {
    with_huge_pages(|| {
        let source = vec![1_u8; 64 * MIB];
        let before = huge_mib();
        let _copy = Pool::new().copied(&source).unwrap();
        assert!(huge_mib() >= before + 60);
    });
}

#[test]
fn the_resident_size_follows_the_reserved() {
    isolated(|| {
        let (face, start) = (Face::of(Pool::builder().max_idle_bytes(0)), Resident::now());
        let _keeps_the_segment = face.written(100 * KIB);
        let mut layers = face.all_written(60, 4 * MIB);
        while layers.pop().is_some() {
            drop(face.written(2200 * KIB));
            start.assert_grown_at_most(face.stats().reserved_bytes as usize / MIB + 1);
        }
        face.trim_to(0);
        start.assert_grown_at_most(1);
    });
}

/// Each cache gets a segment of its own, and ends a little way into a huge page there.
#[test]
fn growing_caches_stay_within_the_budget() {
    const BUDGET: u64 = 192 << 20;
    isolated(|| {
        let peak = ResidentPeak::start();
        let pool = Pool::builder().max_bytes(BUDGET).build().unwrap();
        let cost = 2 * pool.cost_of(350 * 768 * 4);
        let quotas: Vec<_> = (0..93).map(|_| pool.try_quota(cost).unwrap()).collect();
        let pairs = quotas.iter().flat_map(|quota| [quota, quota]);
        let mut caches: Vec<_> = pairs.map(|quota| quota.with_capacity(768).unwrap()).collect();
        for _ in 0..350 {
            for cache in &mut caches {
                cache.extend_from_slice(&[1.0_f32; 768]).unwrap();
            }
        }
        let peak_bytes = peak.bytes().unwrap();
        assert!(peak_bytes <= BUDGET + pool.stats().metadata_bytes + (1 << 20), "{peak_bytes}");
    });
}

#[test]
fn the_rest_of_a_huge_page_counts_as_idle_and_is_zero() {
    with_huge_pages(|| {
        let (face, start) = (Face::of(Pool::builder()), Resident::now());
        let (mut held, mut most_idle_bytes) = (Vec::new(), 0);
        for _ in 0..150 {
            // The second of these takes pages that the first has written, and some that nobody has.
            for bytes in [100 * KIB, 300 * KIB] {
                let mut buffer = face.zeroed(bytes);
                assert!(buffer.iter().all(|&byte| byte == 0));
                buffer.fill(1);
                if bytes == 300 * KIB {
                    held.push(buffer);
                }
            }
            let stats = face.stats();
            start.assert_grown_at_most(stats.reserved_bytes as usize / MIB + 1);
            assert!(stats.reserved_bytes <= stats.live_bytes * 4 / 3 + (3 << 20), "{stats}");
            most_idle_bytes = most_idle_bytes.max(stats.idle_bytes);
        }
        assert!(most_idle_bytes > 1 << 20, "no huge page was completed");
    });
}

#[test]
fn completing_a_huge_page_keeps_to_the_idle_cap() {
    with_huge_pages(|| {
        for cap in [0, 1 << 20, 8 << 20] {
            let builder = Pool::builder().huge_pages(HugePages::Always).max_idle_bytes(cap);
            let pool = builder.build().unwrap();
            let mut caches = [(); 8].map(|()| pool.with_capacity::<u8>(1).unwrap());
            for _ in 0..100 {
                for cache in &mut caches {
                    cache.try_reserve(cache.capacity() + 64 * KIB).unwrap();
                    if cache.capacity() > 40 * MIB {
                        *cache = pool.with_capacity(1).unwrap();
                    }
                    assert!(pool.stats().idle_bytes <= cap + (64 << 10), "{}", pool.stats());
                }
            }
        }
    });
}

/// The kernel frees no part of a huge page until it has split it.
#[test]
fn the_system_gets_back_the_holes_in_them() {
    with_huge_pages(|| {
        let available_mib = || proc_bytes("/proc/meminfo", "MemAvailable").unwrap() >> 20;
        let rise_mib = || {
            let face = Face::of(Pool::builder().huge_pages(HugePages::Always));
            let all = face.all_written(4000, 256 * KIB);
            let _kept: Vec<_> = all.into_iter().step_by(8).collect();
            let before = available_mib();
            assert!(face.trim_to(0) >= 875 << 20);
            available_mib().saturating_sub(before)
        };
        // Other programs move the figure too, and each processor keeps some free pages out of it.
        assert!((0..5).any(|_| rise_mib() > 875 / 3));
    });
}
