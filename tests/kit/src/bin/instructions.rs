//! Holds what operations cost, in instructions. callgrind counts the same however busy the machine is.
//!
//! `cargo run --release -p testkit --bin instructions`

use std::{
    alloc::{GlobalAlloc, Layout, System},
    collections::VecDeque,
    env,
    hint::black_box,
    process::{Command, ExitCode},
    ptr::NonNull,
    sync::Barrier,
    thread,
};

use tensorpool::{OffsetPool, Pool, PoolAlloc, Quota};
use testkit::{
    process::{Rule, sandbox},
    storage::{Mock, Shape},
    task::Task,
};

const MIB: usize = 1 << 20;

static ALLOC: PoolAlloc = PoolAlloc::new();

/// What a case may cost, for each time round.
enum Limit {
    /// So many instructions, and no atomic read-modify-write.
    Hit(u64),
    /// So many instructions, with the atomic adds on an account.
    Charged(u64),
    /// So many instructions, and three fences.
    Fenced(u64),
    /// So many times the instructions of the case before it.
    Times(f64),
    /// So many instructions more than the case before it.
    More(u64),
    None,
}

/// A name, what to run for some number of times, and that number.
struct Case(&'static str, fn(u64), u64, Limit);

const CASES: [Case; 32] = [
    Case("256 B", |count| pairs(&Pool::new(), 256, count), 10_000, Limit::Hit(72)),
    Case("256 B under a budget", |count| pairs(&budget(8192), 256, count), 10_000, Limit::Hit(72)),
    Case("256 B under a cap", |count| pairs(&cap(512), 256, count), 10_000, Limit::Hit(72)),
    Case("1 MiB", |count| pairs(&Pool::new(), MIB, count), 10_000, Limit::Hit(102)),
    Case("1 MiB under a cap", |count| pairs(&cap(2 << 20), MIB, count), 10_000, Limit::Hit(102)),
    Case(
        "8 MiB under a budget",
        |count| pairs(&budget(64 << 20), 8 * MIB, count),
        10_000,
        Limit::Hit(102),
    ),
    Case("256 B from a child", |count| pairs(&child(), 256, count), 10_000, Limit::Charged(250)),
    Case("256 B from a quota", |count| pairs(&quota(), 256, count), 10_000, Limit::Charged(250)),
    Case("1 MiB from a child", |count| pairs(&child(), MIB, count), 10_000, Limit::Charged(250)),
    Case("1 MiB from a quota", |count| pairs(&quota(), MIB, count), 10_000, Limit::Charged(250)),
    Case("256 B from one pool in turn", |count| in_turn(1, count), 10_000, Limit::None),
    Case("256 B from 40 pools in turn", |count| in_turn(40, count), 10_000, Limit::Times(1.1)),
    Case("growth", |count| growth(1, count), 1000, Limit::None),
    Case("growth after 400 threads", |count| growth(400, count), 1000, Limit::Times(1.25)),
    Case("a dedicated allocation", |count| dedicated(0, count), 500, Limit::None),
    Case("the same beside 10,000", |count| dedicated(10_000, count), 500, Limit::Times(1.25)),
    Case("a quota", |count| beside_waiters(0, count), 1000, Limit::None),
    Case("a waiter among 1,000", |count| waiters(1000, count), 1000, Limit::None),
    Case("a waiter among 30,000", |count| waiters(30_000, count), 1000, Limit::Times(1.5)),
    Case(
        "a quota beside 1 waiter of another tenant",
        |count| beside_waiters(1, count),
        1000,
        Limit::None,
    ),
    Case("the same beside 10,000", |count| beside_waiters(10_000, count), 1000, Limit::Times(1.1)),
    Case("a free beside a waiter for bookkeeping", |count| full(256, count), 500, Limit::None),
    Case("the same in a pool of 1 GiB", |count| full(1024, count), 500, Limit::Times(1.5)),
    Case("two pairs in a quota of a crowded pool", crowded, 2000, Limit::Charged(45_000)),
    Case(
        "256 B from the system's allocator",
        |count| raw_pairs(&System, 256, count),
        10_000,
        Limit::None,
    ),
    Case("256 B from PoolAlloc", |count| raw_pairs(&ALLOC, 256, count), 10_000, Limit::More(30)),
    Case("the same in an account", |count| in_an_account(256, count), 10_000, Limit::More(4)),
    Case("1 MiB from PoolAlloc", |count| raw_pairs(&ALLOC, MIB, count), 10_000, Limit::Hit(265)),
    Case("the same under a budget", |count| under_a_budget(MIB, count), 10_000, Limit::Hit(265)),
    Case("1 MiB from a child of a Pool", |count| pairs(&child(), MIB, count), 10_000, Limit::None),
    Case(
        "1 MiB in an account of PoolAlloc",
        |count| in_an_account(MIB, count),
        10_000,
        Limit::Times(1.5),
    ),
    Case("256 B without membarrier", without_membarrier, 10_000, Limit::Fenced(290)),
];

fn budget(bytes: u64) -> Pool {
    Pool::builder().max_bytes(bytes).build().unwrap()
}

fn cap(bytes: u64) -> Pool {
    Pool::builder().max_idle_bytes(bytes).build().unwrap()
}

fn child() -> Pool {
    budget(64 << 20).child("tenant", 8 << 20).unwrap()
}

fn quota() -> Quota {
    child().try_quota(2 << 20).unwrap()
}

/// Allocates, writes and frees.
#[inline(never)]
fn pairs(pool: &Pool, bytes: usize, count: u64) {
    for _ in 0..count {
        let mut buffer = pool.scratch(black_box(bytes).div_ceil(4)).unwrap();
        if let Some(first) = buffer.first_mut() {
            *first = 1.0;
        }
        black_box(buffer.as_mut_ptr());
    }
}

/// The same, as a `Vec` would.
#[inline(never)]
#[allow(unsafe_code)]
fn raw_pairs(allocator: &impl GlobalAlloc, bytes: usize, count: u64) {
    for _ in 0..count {
        let layout = Layout::array::<f32>(black_box(bytes) / 4).unwrap();
        // SAFETY: the layout is not empty, and is the allocation's.
        unsafe {
            let start = NonNull::new(allocator.alloc(layout)).unwrap();
            start.write(1);
            allocator.dealloc(black_box(start.as_ptr()), layout);
        }
    }
}

fn under_a_budget(bytes: usize, count: u64) {
    ALLOC.set_max_bytes(64 << 20).unwrap();
    raw_pairs(&ALLOC, bytes, count);
}

fn in_an_account(bytes: usize, count: u64) {
    ALLOC.child("tenant", 8 << 20).unwrap().run(|| under_a_budget(bytes, count));
}

fn in_turn(pools: usize, count: u64) {
    let pools: Vec<Pool> = (0..pools).map(|_| Pool::new()).collect();
    pools.iter().cycle().take(count as usize).for_each(|pool| pairs(pool, 256, 1));
}

/// Every request is a miss, after `threads` threads have used the pool at once and exited.
fn growth(threads: usize, count: u64) {
    let (pool, all_hold) = (Pool::new(), Barrier::new(threads));
    thread::scope(|scope| {
        let hold = || drop((pool.scratch(100), pool.scratch(20_000), all_hold.wait()));
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(hold)).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
    (0..count).for_each(|_| std::mem::forget(pool.scratch(MIB / 4).unwrap()));
}

fn dedicated(live: u64, count: u64) {
    let pool = OffsetPool::new(Mock::<false>::new(Shape::EAGER)).unwrap();
    (0..live + count).for_each(|_| std::mem::forget(pool.allocate_dedicated(4096).unwrap()));
}

fn join(pool: &Pool) -> Task<'static, Quota> {
    let waiting = pool.quota(1 << 20);
    Task::pending(async { waiting.await.unwrap() })
}

/// Each time, one waiter is served and one is cancelled, and two more join.
fn waiters(waiting: usize, count: u64) {
    let pool = budget(1 << 20);
    let mut holder = pool.try_quota(1 << 20).unwrap();
    let mut line: VecDeque<_> = (0..waiting).map(|_| join(&pool)).collect();
    for _ in 0..count {
        drop((holder, line.remove(1)));
        holder = line.pop_front().unwrap().run().unwrap();
        line.extend([join(&pool), join(&pool)]);
    }
    std::mem::forget(line);
}

fn beside_waiters(waiting: usize, count: u64) {
    let pool = budget(2 << 20);
    let [full, other] = ["full", "other"].map(|name| pool.child(name, 1 << 20).unwrap());
    std::mem::forget((full.try_quota(1 << 20), Vec::from_iter((0..waiting).map(|_| join(&full)))));
    for _ in 0..count {
        drop(other.try_quota(1 << 20).unwrap());
    }
}

/// The pool is full of runs of one page, whose records take more of the budget than the waiter asks for.
fn full(mib: u64, count: u64) {
    let pool = budget(mib << 20);
    let child = pool.child("tenant", mib << 20).unwrap();
    let mut held = Vec::from_iter(std::iter::from_fn(|| child.scratch(1024).ok()));
    let mut waiter = Task::pending(pool.quota((mib << 20) / 52));
    held.truncate(held.len() - count as usize);
    assert!(waiter.run().is_none());
    std::mem::forget((waiter, held));
}

/// So many quotas that the budget pays for their bookkeeping, and a waiter that needs only that. Each free empties the cache.
fn crowded(count: u64) {
    let pool = budget(256 << 20);
    let own = pool.try_quota(1 << 20).unwrap();
    let others = Vec::from_iter(std::iter::from_fn(|| {
        let quota = pool.try_quota(64 << 10).ok()?;
        Some((quota.scratch(4096).unwrap(), quota))
    }));
    let waiter = join(&pool);
    for _ in 0..count {
        drop([own.scratch(4096).unwrap(), own.scratch(8192).unwrap()]);
    }
    std::mem::forget((waiter, others));
}

fn without_membarrier(count: u64) {
    sandbox(Rule::NoMembarrier);
    pairs(&Pool::new(), 256, count);
}

/// The instructions and the atomic read-modify-writes of a whole run.
fn events(case: usize, count: u64) -> [u64; 2] {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--collect-bus=yes", "--callgrind-out-file=/dev/null"])
        .arg(env::current_exe().unwrap())
        .args([case.to_string(), count.to_string()])
        .output()
        .expect("this needs valgrind");
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{report}");
    let mut events = report.split_once("Collected :").expect(&report).1.split_whitespace();
    [(); 2].map(|()| events.next().and_then(|count| count.parse().ok()).expect(&report))
}

fn main() -> ExitCode {
    if let [case, count] = &env::args().skip(1).collect::<Vec<_>>()[..] {
        CASES[case.parse::<usize>().unwrap()].1(count.parse().unwrap());
        return ExitCode::SUCCESS;
    }
    if !cfg!(target_arch = "x86_64") {
        println!("SKIPPED: the limits are for x86-64");
        return ExitCode::SUCCESS;
    }
    let (mut status, mut before) = (ExitCode::SUCCESS, 0);
    for (index, Case(name, _, count, limit)) in CASES.into_iter().enumerate() {
        // The difference between a long run and a short one leaves out the start and the end.
        let [short, long] = [count, 2 * count].map(|count| events(index, count));
        let [instructions, atomics] =
            [0, 1].map(|event| (long[event] + count / 2).saturating_sub(short[event]) / count);
        let holds = match limit {
            Limit::Hit(most) => instructions <= most && atomics == 0,
            Limit::Charged(most) => instructions <= most,
            Limit::Fenced(most) => instructions <= most && atomics <= 3,
            Limit::Times(factor) => instructions as f64 <= factor * before as f64,
            Limit::More(most) => instructions <= before + most,
            Limit::None => true,
        };
        println!(
            "{name}: {instructions} instructions, {atomics} atomics{}",
            if holds { "" } else { ": TOO MANY" }
        );
        if !holds {
            status = ExitCode::FAILURE;
        }
        before = instructions;
    }
    status
}
