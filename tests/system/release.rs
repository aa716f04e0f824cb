//! Memory that goes back by time.

use std::{fs, hint::black_box, thread, time::Duration};

use tensorpool::Pool;
use testkit::{
    process::{isolated, isolated_on_linux},
    storage::{Mock, Shape},
    threads::beside_sleepers,
};

use crate::{ALLOC, Face, KIB, MIB, Resident, eventually};

const PERIOD: Duration = Duration::from_millis(20);

#[test]
fn a_peak_goes_in_a_program_that_makes_a_few_small_calls() {
    isolated(|| {
        let start = Resident::now();
        drop(Face::Global.all_written(512, MIB));
        assert!(ALLOC.stats().reserved_bytes >= 512 << 20);
        assert!(eventually(|| {
            let _small = black_box(Box::new(1));
            ALLOC.stats().reserved_bytes == 0
        }));
        start.assert_grown_at_most(4);
    });
}

#[test]
fn with_a_period_it_goes_while_no_call_is_made() {
    isolated(|| {
        ALLOC.release_after(Duration::MAX).unwrap();
        ALLOC.release_after(PERIOD).unwrap();
        for face in [Face::of(Pool::builder().release_after(PERIOD)), Face::Global] {
            let (start, kept) = (Resident::now(), face.written(MIB));
            let work = || drop([face.all_written(16, MIB), face.all_written(1000, KIB)]);
            beside_sleepers(3, work, || assert!(eventually(|| face.stats().idle_bytes == 0)));
            start.assert_grown_at_most(8);
            assert!(kept.iter().all(|&byte| byte == 1));
        }
    });
}

#[test]
fn a_peak_goes_while_the_pool_is_in_use() {
    let builder = Pool::builder().release_after(25 * PERIOD);
    let pool = builder.build_offsets(Mock::<false>::new(Shape::LAZY)).unwrap();
    drop(pool.allocate(100 << 20));
    assert!(eventually(|| {
        drop([1, 2, 3].map(|mib| pool.allocate(mib << 20)));
        pool.stats().reserved_bytes == 6 << 20
    }));
}

#[test]
fn nothing_goes_before_its_period_or_without_one() {
    for builder in [Pool::builder(), Pool::builder().release_after(Duration::from_secs(3600))] {
        let pool = builder.build().unwrap();
        drop(pool.scratch(MIB));
        thread::sleep(5 * PERIOD);
        assert_eq!(pool.stats().idle_bytes, 4 << 20);
    }
}

#[test]
fn a_thread_starts_only_when_asked_for_and_ends_with_its_pool() {
    isolated_on_linux(|| {
        let threads = || fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        Face::each(|face, _| drop(face.written(MIB)));
        assert_eq!(threads(), before);

        let storage = Mock::<true>::new(Shape { max_segment_bytes: 8 << 20, ..Shape::LAZY });
        let pool = Pool::builder().release_after(Duration::MAX).build_on(storage.clone()).unwrap();
        let outlives = pool.zeroed(MIB).unwrap();
        assert_eq!(threads(), before + 1);
        drop(pool);
        assert!(eventually(|| threads() == before));
        drop(outlives);
        assert!(storage.ledger().segments.is_empty());
    });
}

#[test]
fn a_partial_trim_takes_the_longest_unused_first() {
    let storage = Mock::<false>::new(Shape::LAZY);
    let pool = Pool::builder().build_offsets(storage.clone()).unwrap();
    let mut all: Vec<_> = (0..16).map(|_| pool.allocate(1 << 20).ok()).collect();
    // Every other one stays, so that none coalesce.
    let order = [6, 0, 12, 2, 14, 8, 4, 10];
    let freed = order.map(|index| all[index].take().unwrap().resource().unwrap());
    for left in [5, 2] {
        pool.trim_to(left << 20);
        let ledger = storage.ledger();
        let stays = freed.clone().map(|(segment, range)| ledger.is_committed(segment, range));
        assert_eq!(stays, std::array::from_fn(|age| age >= 8 - left as usize));
    }
}

#[cfg(target_os = "linux")]
#[test]
#[allow(unsafe_code)]
fn after_a_fork_the_calls_take_over_from_the_thread() {
    isolated(|| {
        ALLOC.release_after(PERIOD).unwrap();
        let mut status = 1;
        // SAFETY: the child only allocates, sleeps and exits.
        unsafe {
            if let child @ 1.. = libc::fork() {
                libc::waitpid(child, &mut status, 0);
            } else {
                drop(Face::Global.all_written(16, MIB));
                let went = eventually(|| {
                    let _small = black_box(Box::new(1));
                    ALLOC.stats().idle_bytes == 0
                });
                libc::_exit((!went).into());
            }
        }
        assert_eq!(status, 0);
    });
}

#[test]
fn large_buffers_make_way_for_the_inner_allocators_small_ones() {
    isolated(|| {
        let start = Resident::now();
        drop(Face::Global.all_written(128, MIB));
        let _small = Face::Global.all_written(128 * 256, 4 * KIB);
        start.assert_grown_at_most(192);
    });
}
