//! What a waiter costs, beside few others and beside many.

use std::time::{Duration, Instant};

use tensorpool::{Pool, Quota};
use testkit::task::Task;

const SIZE_BYTES: u64 = 1 << 20;
const COUNTS: [usize; 2] = [1000, 30_000];

type Waiter = Task<'static, Quota>;

/// The pool, and a quota that fills it.
fn filled(pool: Pool) -> (Pool, Quota) {
    let holder = pool.try_quota(SIZE_BYTES).unwrap();
    (pool, holder)
}

fn full_pool() -> (Pool, Quota) {
    filled(Pool::builder().max_bytes(SIZE_BYTES).build().unwrap())
}

fn join(pool: &Pool) -> Waiter {
    let waiting = pool.quota(SIZE_BYTES);
    Task::pending(async { waiting.await.unwrap() })
}

fn serve_all(holder: Quota, waiters: Vec<Waiter>) {
    drop(holder);
    for mut waiter in waiters {
        drop(waiter.run().expect("it is its turn"));
    }
}

fn served(count: usize) -> Duration {
    let ((pool, holder), start) = (full_pool(), Instant::now());
    serve_all(holder, (0..count).map(|_| join(&pool)).collect());
    start.elapsed() / count as u32
}

fn cancelled(count: usize) -> Duration {
    let ((pool, _holder), start) = (full_pool(), Instant::now());
    drop((0..count).map(|_| join(&pool)).collect::<Vec<_>>());
    start.elapsed() / count as u32
}

fn served_with_a_child_each(count: usize) -> Duration {
    // The children's own bookkeeping would not fit a budget of this size, so the limit is a cap.
    let (pool, holder) = filled(Pool::new().child("all", SIZE_BYTES).unwrap());
    let start = Instant::now();
    let join_as_child = |_| join(&pool.child("request", SIZE_BYTES).unwrap());
    serve_all(holder, (0..count).map(join_as_child).collect());
    start.elapsed() / count as u32
}

/// One tenant's quota, while `count` wait at another's cap.
fn beside_a_backlog(count: usize) -> Duration {
    const QUOTAS: u32 = 10_000;
    let pool = Pool::builder().max_bytes(2 * SIZE_BYTES).build().unwrap();
    let [full, other] = ["full", "other"].map(|name| pool.child(name, SIZE_BYTES).unwrap());
    let (full, _holder) = filled(full);
    let _backlog: Vec<Waiter> = (0..count).map(|_| join(&full)).collect();
    let start = Instant::now();
    for _ in 0..QUOTAS {
        drop(other.try_quota(SIZE_BYTES).unwrap());
    }
    start.elapsed() / QUOTAS
}

pub fn print_table() {
    type Measure = fn(usize) -> Duration;
    let rows: [(&str, Measure); 4] = [
        ("joins and is served", served),
        ("joins and is cancelled", cancelled),
        ("joins through a child of its own, and is served", served_with_a_child_each),
        ("another tenant takes and drops a quota", beside_a_backlog),
    ];
    println!("| µs, median of five | 1,000 waiting | 30,000 waiting | ratio |");
    println!("| --- | ---: | ---: | ---: |");
    for (name, measure) in rows {
        let [few, many] = COUNTS.map(|count| {
            let mut times = [(); 5].map(|()| measure(count));
            times.sort_unstable();
            times[2].as_secs_f64() * 1e6
        });
        println!("| {name} | {few:.2} | {many:.2} | {:.2} |", many / few);
    }
}
