//! Running a workload on some threads for long enough to time it.

use std::{
    env,
    sync::{
        Barrier,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use peers::on_threads;

const WARM_UP: Duration = Duration::from_millis(40);
const MEASURE: Duration = Duration::from_millis(80);
/// Sets a number of rounds in place of the two durations, for counting under callgrind.
pub const ROUNDS: &str = "PEERS_ROUNDS";

/// Nanoseconds per operation as each thread sees them, and the operations of all threads.
///
/// `worker` sets a thread up and returns its round, which returns its number of operations.
pub fn time<Round: FnMut() -> usize>(
    threads: usize,
    worker: impl Fn(usize) -> Round + Sync,
) -> Vec<f64> {
    let fixed: Option<usize> = env::var(ROUNDS).ok().map(|rounds| rounds.parse().unwrap());
    let barrier = Barrier::new(threads);
    let results = on_threads(threads, |index| {
        let mut round = worker(index);
        let mut phase = |least: Duration| {
            barrier.wait();
            let (start, mut rounds, mut operations) = (Instant::now(), 0, 0);
            while fixed.map_or(rounds < 2 || start.elapsed() < least, |fixed| rounds < fixed) {
                operations += round();
                rounds += 1;
            }
            (start.elapsed().as_nanos() as f64, operations as f64)
        };
        (phase(WARM_UP).1, phase(MEASURE))
    });
    let sum = |part: fn(&(f64, (f64, f64))) -> f64| results.iter().map(part).sum::<f64>();
    let measured = sum(|result| result.1.1);
    vec![sum(|result| result.1.0) / measured, measured + sum(|result| result.0)]
}

/// Nanoseconds per operation over the first `rounds` rounds of new threads that start together.
pub fn time_first(threads: usize, rounds: usize, round: impl Fn() -> usize + Sync) -> f64 {
    // A barrier that sleeps would let one thread finish before the other wakes.
    let arrived = AtomicUsize::new(0);
    let times = on_threads(threads, |_| {
        arrived.fetch_add(1, Relaxed);
        while arrived.load(Relaxed) < threads {
            thread::yield_now();
        }
        let start = Instant::now();
        let operations: usize = (0..rounds).map(|_| round()).sum();
        start.elapsed().as_nanos() as f64 / operations as f64
    });
    times.iter().sum::<f64>() / threads as f64
}
