//! Sequences of operations held against simple models, for the fuzzers and for proptest.

mod blocks;
mod global;
mod host;
mod offsets;
mod serving;

use std::{collections::BTreeMap, ops::Range, sync::mpsc, thread};

use arbitrary::{Arbitrary, Unstructured};
use tensorpool::{AllocError, Snapshot, Stats};

pub use self::{
    blocks::check_blocks, global::check_global, host::check_pool, offsets::check_offsets,
    serving::check_serving,
};

/// Reads a setup, and then operations until the input ends.
fn script<'a, Setup: Arbitrary<'a>, Op: Arbitrary<'a>>(input: &'a [u8]) -> (Setup, Vec<Op>) {
    let mut input = Unstructured::new(input);
    let setup = input.arbitrary().expect("the setups are plain numbers");
    let ops = std::iter::from_fn(|| if input.is_empty() { None } else { input.arbitrary().ok() });
    (setup, ops.take(400).collect())
}

/// A size of any magnitude, often at the edge of a class or a page.
#[derive(Arbitrary, Clone, Copy, Debug)]
struct Size {
    magnitude: u8,
    eighths: u8,
    nudge: i8,
}

impl Size {
    fn bytes(self, max_log: u8) -> u64 {
        let power = 1_u64 << (self.magnitude % max_log);
        (power + power * u64::from(self.eighths % 8) / 8)
            .saturating_add_signed((self.nudge / 32).into())
    }
}

/// Removes one of `held`, if there is any.
fn pick<T>(held: &mut Vec<T>, choice: u8) -> Option<T> {
    if held.is_empty() {
        return None;
    }
    Some(held.swap_remove(usize::from(choice) % held.len()))
}

/// Compares by `memcmp`, which stays quick under a sanitizer.
fn holds_only(bytes: &[u8], value: u8) -> bool {
    bytes.first().is_none_or(|&first| first == value && bytes[1..] == bytes[..bytes.len() - 1])
}

/// The ranges that are live, by segment and start.
#[derive(Default)]
struct Occupied(BTreeMap<(u64, u64), u64>);

impl Occupied {
    fn insert(&mut self, segment: u64, range: Range<u64>) {
        if !range.is_empty() {
            let before = self.0.range((segment, 0)..(segment, range.end)).next_back();
            assert!(
                before.is_none_or(|(_, &end)| end <= range.start),
                "{range:?} overlaps {before:?}"
            );
            self.0.insert((segment, range.start), range.end);
        }
    }

    fn remove(&mut self, segment: u64, range: Range<u64>) {
        assert!(range.is_empty() || self.0.remove(&(segment, range.start)) == Some(range.end));
    }
}

/// What a pool's counters must say.
#[derive(Default)]
struct Accounts {
    allocations: u64,
    returns: u64,
    failures: u64,
    live_bytes: u64,
}

impl Accounts {
    fn allocated(&mut self, bytes: u64) {
        self.allocations += u64::from(bytes > 0);
        self.live_bytes += bytes;
    }

    fn returned(&mut self, bytes: u64) {
        self.returns += u64::from(bytes > 0);
        self.live_bytes -= bytes;
    }

    fn check(&self, stats: Stats, max_bytes: u64) {
        let counted = (stats.allocations, stats.returns, stats.failures, stats.live_bytes);
        assert_eq!(counted, (self.allocations, self.returns, self.failures, self.live_bytes));
        assert_eq!(stats.live_buffers, self.allocations - self.returns);
        assert!(stats.peak_reserved_bytes <= max_bytes, "{stats}");
    }

    /// If the storage commits on demand, a refusal must mean that the pages in use leave no room.
    fn check_refusal(&self, error: &AllocError, bytes: u64, snapshot: &Snapshot) {
        let &AllocError::BudgetExhausted { requested_bytes, live_bytes, max_bytes, .. } = error
        else {
            panic!("unexpected error: {error}");
        };
        assert_eq!((requested_bytes, live_bytes), (bytes, self.live_bytes));
        let live: u64 = snapshot.segments.iter().map(|segment| segment.live_bytes).sum();
        let pinned: u64 = snapshot.classes.iter().map(|class| class.idle_bytes).sum();
        let needed = (bytes + bytes.min(64 << 10) / 4).next_multiple_of(4096);
        assert!(
            live + pinned + needed > max_bytes,
            "refused {bytes} of {max_bytes} with\n{snapshot}"
        );
    }
}

type Job = Box<dyn FnOnce() + Send>;

/// A second thread that sleeps between jobs, so that the pool has another cache to flush.
#[derive(Default)]
struct Elsewhere(Option<(mpsc::Sender<Job>, thread::JoinHandle<()>)>);

impl Elsewhere {
    /// Runs `job` there or here, and waits for it.
    fn run<R: Send + 'static>(
        &mut self,
        there: bool,
        job: impl FnOnce() -> R + Send + 'static,
    ) -> R {
        if !there {
            return job();
        }
        let (jobs, _) = self.0.get_or_insert_with(|| {
            let (jobs, queue) = mpsc::channel::<Job>();
            let worker = thread::spawn(move || {
                for job in queue {
                    job();
                }
            });
            (jobs, worker)
        });
        let (done, result) = mpsc::channel();
        jobs.send(Box::new(move || done.send(job()).unwrap())).unwrap();
        result.recv().expect("the job panicked")
    }

    /// Ends the thread. The next job gets a new one.
    fn exit(&mut self) {
        if let Some((jobs, thread)) = self.0.take() {
            drop(jobs);
            thread.join().unwrap();
        }
    }
}
