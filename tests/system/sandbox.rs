//! A pool works under filters on system calls, and where the system hides what is resident.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ffi::c_long,
    hint::black_box,
    thread,
    time::Duration,
};

use libc::*;
use tensorpool::{HugePages, Pool};
use testkit::process::{Rule, isolated_on_linux, page_faults, sandbox, skip};

use crate::{
    ALLOC, Face, KIB, MIB, Resident, eventually,
    huge_pages::{huge_mib, with_huge_pages},
};

/// The calls that docs/memory.md lists for any pool.
const POOL_CALLS: &[c_long] = &[
    SYS_mmap,
    SYS_munmap,
    SYS_mprotect,
    SYS_madvise,
    SYS_mremap,
    SYS_msync,
    SYS_brk,
    SYS_getrusage,
    SYS_prlimit64,
    SYS_membarrier,
    SYS_futex,
    SYS_restart_syscall,
    SYS_sched_yield,
    SYS_clock_gettime,
    SYS_clock_nanosleep,
    SYS_sysinfo,
    SYS_getrandom,
];

/// Those that it lists for starting and ending a thread.
const THREAD_CALLS: &[c_long] = &[
    SYS_clone,
    SYS_clone3,
    SYS_exit,
    SYS_gettid,
    SYS_prctl,
    SYS_rseq,
    SYS_rt_sigaction,
    SYS_rt_sigprocmask,
    SYS_sched_getaffinity,
    SYS_set_robust_list,
    SYS_sigaltstack,
];

/// glibc opens a file the first time that a thread's heap shrinks, whoever has used that heap.
#[allow(unsafe_code)]
fn shrink_the_heap_once() {
    let layout = Layout::new::<[u8; 32 * KIB]>();
    // SAFETY: the layout is not empty.
    let blocks = [(); 64].map(|()| black_box(unsafe { System.alloc(layout) }));
    for block in blocks {
        // SAFETY: it was allocated above with this layout.
        unsafe { System.dealloc(block, layout) };
    }
}

/// Runs `work` on a thread that has entered a filter, so that this one can still read `/proc`.
fn under(rule: Rule<'_>, work: impl FnOnce() + Send) {
    let filtered = || {
        shrink_the_heap_once();
        if sandbox(rule) {
            work();
        } else {
            skip("seccomp is not allowed");
        }
    };
    thread::scope(|scope| scope.spawn(filtered).join().unwrap());
}

fn reuse_zeros(face: &Face) {
    for bytes in [512 * KIB, 512 * KIB, 40 * MIB, 40 * MIB] {
        let mut buffer = face.zeroed(bytes);
        assert_eq!([buffer[0], buffer[bytes / 2], buffer[bytes - 1]], [0; 3]);
        buffer[bytes / 2] = 1;
        buffer[bytes - 1] = 1;
        black_box(&buffer);
    }
}

fn grow_vectors() {
    let mut vectors = [Vec::new(), Vec::new()];
    for step in 0..40 {
        for vector in &mut vectors {
            vector.resize(vector.len() + MIB, step);
        }
    }
    for vector in black_box(vectors) {
        assert!(vector.iter().step_by(MIB).copied().eq(0..40));
    }
}

fn serve_requests(pool: &Pool) {
    let tenant = pool.child("tenant", 48 << 20).unwrap();
    let quota = tenant.quota_blocking(24 << 20, Duration::from_secs(600)).unwrap();
    let mut caches = [(); 2].map(|()| quota.with_capacity::<u8>(100).unwrap());
    for step in 0..100 {
        for cache in &mut caches {
            cache.resize(cache.len() + 100 * KIB, step).unwrap();
        }
    }
    assert!(caches[0].iter().step_by(100 * KIB).copied().eq(0..100));
    caches[1].truncate(KIB);
    caches[1].shrink_to_fit();
    assert!(tenant.quota_blocking(40 << 20, Duration::from_millis(1)).is_err());
    assert!(pool.zeroed(1 << 30).is_err());
}

fn do_everything() {
    let builder = Pool::builder().max_bytes(256 << 20).max_idle_bytes(64 << 20).record(1000);
    let pool = builder.release_after(Duration::from_millis(10)).build().unwrap();
    ALLOC.release_after(Duration::from_millis(10)).unwrap();
    pool.preallocate(&[100, 100_000]).unwrap();
    let work = |face: Face| {
        drop((face.all_written(1000, KIB), face.all_written(30, MIB)));
        reuse_zeros(&face);
        serve_requests(&pool);
        face.trim_to(MIB);
        pool.copied(&vec![1_u8; 5 * MIB]).unwrap()
    };
    thread::scope(|scope| {
        let workers =
            [scope.spawn(|| work(Face::Pool(pool.clone()))), scope.spawn(|| work(Face::Global))];
        grow_vectors();
        for worker in workers {
            drop(worker.join().unwrap());
        }
    });
    black_box(pool.snapshot().to_string());
    pool.write_trace(Vec::new()).unwrap();
    assert!(eventually(|| pool.stats().reserved_bytes == 0));
    pool.trim();
    ALLOC.trim();
}

#[test]
fn a_filter_may_kill_for_mincore() {
    isolated_on_linux(|| {
        under(Rule::KillFor(&[SYS_mincore]), || {
            Face::each(|face, _| reuse_zeros(face));
            reuse_zeros(&Face::of(Pool::builder().huge_pages(HugePages::Never)));
        });
    });
}

#[test]
fn a_filter_may_kill_for_opening_a_file() {
    isolated_on_linux(|| under(Rule::KillFor(&[SYS_openat]), grow_vectors));
}

#[test]
fn a_filter_may_kill_for_every_call_that_the_docs_do_not_list() {
    isolated_on_linux(|| {
        under(Rule::KillForAllBut(&[POOL_CALLS, THREAD_CALLS].concat()), do_everything);
    });
}

#[test]
fn huge_pages_are_earned_under_such_a_filter() {
    with_huge_pages(|| {
        let before = page_faults().unwrap();
        under(Rule::KillForAllBut(&[POOL_CALLS, THREAD_CALLS].concat()), || {
            drop(Face::of(Pool::builder()).all_written(256, MIB));
        });
        let faults = (page_faults().unwrap() - before) as usize;
        assert!(faults < 256 * MIB / (4 * KIB) / 8, "{faults} faults");
    });
}

#[test]
fn a_system_that_gives_no_evidence_gets_no_huge_pages_and_the_same_results() {
    with_huge_pages(|| {
        for rule in [Rule::NoPopulate, Rule::NoFaultCounts] {
            under(rule, || {
                Face::each(|face, _| {
                    let before = huge_mib();
                    let _dense = face.all_written(32, MIB);
                    assert!(huge_mib() <= before, "{rule:?}");
                    let start = Resident::now();
                    reuse_zeros(face);
                    start.assert_grown_at_most(1);
                });
                grow_vectors();
                serve_requests(&Pool::builder().max_bytes(64 << 20).build().unwrap());
                ALLOC.trim();
            });
        }
    });
}
