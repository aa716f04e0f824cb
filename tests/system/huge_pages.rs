//! Written memory gets huge pages, and they hold nothing back from the system.

use std::fs;

use tensorpool::{HugePages, Pool};
use testkit::process::{isolated, isolated_on_linux, page_faults, proc_bytes, skip};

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
            start.assert_grown_at_most(face.stats().reserved_bytes as usize / MIB + 3);
        }
        face.trim_to(0);
        start.assert_grown_at_most(1);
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
