//! The workloads that every host allocator runs.

use std::{
    alloc::System,
    cell::UnsafeCell,
    collections::HashMap,
    hint::{black_box, spin_loop},
    sync::Mutex,
    sync::atomic::{
        AtomicBool, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
    thread,
    time::Instant,
};

use crossbeam_utils::CachePadded;
use peers::{
    allocators::{Allocator, LockedLists, Malloc, leak, written},
    back_free_memory, on_threads,
};
use tensorpool::{HugePages, Pool, PoolAlloc};
use testkit::{
    process::ResidentPeak,
    random::Random,
    trace::{Event, Trace},
};

use crate::timing::{time, time_first};

pub const PEERS: [&str; 6] =
    ["glibc", "mimalloc", "snmalloc", "jemalloc", "zeropool", "mutex lists"];
pub const MALLOCS: [&str; 4] = ["glibc", "mimalloc", "snmalloc", "jemalloc"];

#[derive(Clone, Copy)]
pub enum Workload {
    Pair { bytes: usize, threads: usize },
    Replay { trace: &'static str, threads: usize },
    NewThreads { trace: &'static str, threads: usize },
    Cold { trace: &'static str, after_trim: bool },
    Footprint { trace: &'static str, threads: usize, passes: usize },
    Stealing { trace: &'static str },
    HandOff { bytes: usize },
    Replace { threads: usize, live: usize, max_bytes: usize },
    FirstReplacements { live: usize, max_bytes: usize },
    Latency { threads: usize },
    Columns { len: usize },
}

impl Workload {
    pub fn run(self, allocator: &str) -> Vec<f64> {
        match allocator {
            "tensorpool" => self.on(leak(Pool::new())),
            "budget" => self.on(leak(Pool::builder().max_bytes(self.limit()).build().unwrap())),
            "idle cap" => {
                self.on(leak(Pool::builder().max_idle_bytes(self.limit()).build().unwrap()))
            }
            "child" => self.on(leak(tenant())),
            "quota" => self.on(&**leak(tenant().try_quota(16 << 30).unwrap())),
            "PoolAlloc" => self.on(leak(Malloc(PoolAlloc::new()))),
            "glibc" => self.on(&Malloc(System)),
            "mimalloc" => self.on(&Malloc(mimalloc::MiMalloc)),
            "snmalloc" => self.on(&Malloc(snmalloc_rs::SnMalloc)),
            "jemalloc" => self.on(&Malloc(tikv_jemallocator::Jemalloc)),
            "zeropool" => self.on(leak(zeropool::ZeroPool::new())),
            "mutex lists" => self.on(leak(LockedLists::default())),
            other => match self {
                Self::Cold { trace, .. } if other == "limit" => cold_limit(&Trace::recorded(trace)),
                _ => panic!("unknown allocator {other}"),
            },
        }
    }

    /// Twice the most that the threads can have live, each in whole pages.
    fn limit(self) -> u64 {
        let (bytes, threads) = match self {
            Self::Pair { bytes, threads } => (bytes as u64, threads),
            Self::Replay { trace, threads } => (Trace::recorded(trace).peak_live_bytes, threads),
            _ => panic!("this workload has no known peak"),
        };
        2 * threads as u64 * bytes.next_multiple_of(4096)
    }

    fn on<A: Allocator>(self, allocator: &'static A) -> Vec<f64> {
        match self {
            Self::Pair { bytes, threads } => time(threads, |_| move || pairs(allocator, bytes)),
            Self::Replay { trace, threads } => replay(allocator, &Trace::recorded(trace), threads),
            Self::NewThreads { trace, threads } => {
                new_threads(allocator, &Trace::recorded(trace), threads)
            }
            Self::Cold { trace, after_trim } => {
                cold(allocator, &Trace::recorded(trace), after_trim)
            }
            Self::Footprint { trace, threads, passes } => {
                footprint(allocator, &Trace::recorded(trace), threads, passes)
            }
            Self::Stealing { trace } => stealing(allocator, &Trace::recorded(trace)),
            Self::HandOff { bytes } => hand_off(allocator, bytes),
            Self::Replace { threads, live, max_bytes } => time(threads, |index| {
                let mut replacer = Replacer::new(allocator, index, live, max_bytes).settled();
                move || (0..ROUND).map(|_| replacer.step()).count()
            }),
            Self::FirstReplacements { live, max_bytes } => on_threads(1, |index| {
                let mut replacer = Replacer::new(allocator, index, live, max_bytes);
                let (start, steps) = (Instant::now(), FIRST_REPLACEMENTS);
                (0..steps).for_each(|_| replacer.step());
                start.elapsed().as_nanos() as f64 / steps as f64
            }),
            Self::Latency { threads } => latency(allocator, threads),
            Self::Columns { len } => columns(allocator, len),
        }
    }
}

/// A child of a pool with a budget. No workload reaches either limit.
pub fn tenant() -> Pool {
    Pool::builder().max_bytes(64 << 30).build().unwrap().child("tenant", 32 << 30).unwrap()
}

const ROUND: usize = 4096;
const FIRST_REPLACEMENTS: usize = 200_000;

#[inline(always)]
fn touched<A: Allocator>(allocator: &'static A, bytes: usize) -> A::Buffer {
    written(allocator, bytes, usize::MAX)
}

#[inline(never)]
fn pairs<A: Allocator>(allocator: &'static A, bytes: usize) -> usize {
    for _ in 0..ROUND {
        black_box(A::start(&mut touched(allocator, black_box(bytes))));
    }
    ROUND
}

#[inline(never)]
fn pass<A: Allocator>(allocator: &'static A, trace: &Trace) -> usize {
    trace.replay(|bytes| allocator.allocate(bytes.div_ceil(4)), drop);
    trace.allocations()
}

fn replay<A: Allocator>(allocator: &'static A, trace: &Trace, threads: usize) -> Vec<f64> {
    time(threads, |_| || pass(allocator, trace))
}

/// The first ten passes of new threads, after another thread has warmed the allocator and exited.
fn new_threads<A: Allocator>(allocator: &'static A, trace: &Trace, threads: usize) -> Vec<f64> {
    time_first(1, 3, || pass(allocator, trace));
    vec![time_first(threads, 10, || pass(allocator, trace))]
}

/// Microseconds per allocation over one pass in a new process or, `after_trim`, over the next once all
/// that the first left has gone back to the system.
fn cold<A: Allocator>(allocator: &'static A, trace: &Trace, after_trim: bool) -> Vec<f64> {
    on_threads(1, |_| {
        let pass = || trace.replay(|bytes| written(allocator, bytes, 4096), drop);
        if after_trim {
            pass();
            allocator.trim();
        }
        back_free_memory(2 * trace.peak_live_bytes as usize);
        let start = Instant::now();
        pass();
        start.elapsed().as_secs_f64() * 1e6 / trace.allocations() as f64
    })
}

/// What no allocator can beat there: writing the trace's peak once, in fresh huge pages.
fn cold_limit(trace: &Trace) -> Vec<f64> {
    let (bytes, pool) =
        (trace.peak_live_bytes as usize, Pool::builder().huge_pages(HugePages::Always));
    let pool = leak(pool.build().unwrap());
    back_free_memory(2 * bytes);
    // Whole huge pages, past the small ones at the start of a segment.
    let mut buffer = pool.scratch_of::<u8>(bytes + (4 << 20)).unwrap();
    let (first, start) = (buffer.as_ptr().align_offset(2 << 20), Instant::now());
    buffer[first..first + bytes].iter_mut().step_by(4096).for_each(|byte| *black_box(byte) = 1);
    vec![start.elapsed().as_secs_f64() * 1e6 / trace.allocations() as f64]
}

/// Peak resident size over the most bytes live at once on all threads together.
fn footprint<A: Allocator>(
    allocator: &'static A,
    trace: &Trace,
    threads: usize,
    passes: usize,
) -> Vec<f64> {
    let (live, peak) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let resident = ResidentPeak::start();
    on_threads(threads, |_| {
        let allocate = |bytes| {
            peak.fetch_max(live.fetch_add(bytes, Relaxed) + bytes, Relaxed);
            (written(allocator, bytes, 4096), bytes)
        };
        (0..passes).for_each(|_| {
            trace.replay(allocate, |(_buffer, bytes)| _ = live.fetch_sub(bytes, Relaxed))
        });
    });
    vec![resident.bytes().expect("this needs /proc") as f64 / peak.into_inner() as f64]
}

/// The same for one job, each of whose steps runs on a random one of four threads, as under work stealing.
fn stealing<A: Allocator>(allocator: &'static A, trace: &Trace) -> Vec<f64> {
    const EVENTS_PER_STEP: usize = 16;
    let mut random = Random(1);
    let steps = trace.events.chunks(EVENTS_PER_STEP);
    let steps: Vec<(usize, &[Event])> =
        steps.clone().chain(steps).map(|events| (random.below(4), events)).collect();
    let (next_step, live) = (AtomicUsize::new(0), Mutex::new(HashMap::new()));
    let resident = ResidentPeak::start();
    on_threads(4, |worker| {
        for (index, (_, events)) in steps.iter().enumerate().filter(|(_, step)| step.0 == worker) {
            while next_step.load(Acquire) != index {
                thread::yield_now();
            }
            let mut live = live.lock().unwrap();
            for &event in *events {
                match event {
                    Event::Allocate { slot, bytes } => {
                        live.insert(slot, written(allocator, bytes, 4096))
                    }
                    Event::Free { slot } => live.remove(&slot),
                };
            }
            next_step.store(index + 1, Release);
        }
    });
    vec![resident.bytes().expect("this needs /proc") as f64 / trace.peak_live_bytes as f64]
}

/// A queue from one thread to one other, with no read-modify-write of its own to count.
struct Pipe<T>([CachePadded<(AtomicBool, UnsafeCell<Option<T>>)>; 64]);

// SAFETY: a slot's flag says which of the two threads may touch it.
unsafe impl<T: Send> Sync for Pipe<T> {}

impl<T> Pipe<T> {
    /// Waits until the slot for `turn` is the opposite of `value`, and swaps the two.
    ///
    /// # Safety
    ///
    /// One thread passes only values, one only `None`, and each counts its turns.
    unsafe fn swap(&self, turn: usize, value: Option<T>) -> Option<T> {
        let (full, slot) = &*self.0[turn % 64];
        let fills = value.is_some();
        for spins in 1.. {
            match full.load(Acquire) == fills {
                true if spins % 256 == 0 => thread::yield_now(),
                true => spin_loop(),
                false => break,
            }
        }
        // SAFETY: the flag gives the slot to this side.
        let old = unsafe { slot.get().replace(value) };
        full.store(fills, Release);
        old
    }
}

fn hand_off<A: Allocator>(allocator: &'static A, bytes: usize) -> Vec<f64> {
    let pipe = &Pipe::<Option<A::Buffer>>(std::array::from_fn(|_| CachePadded::default()));
    let sent = &AtomicUsize::new(0);
    // SAFETY: this closure alone sends, on one thread at a time, and the consumer alone receives.
    let send = |turn, buffer| drop(unsafe { pipe.swap(turn, Some(buffer)) });
    thread::scope(|scope| {
        // SAFETY: as above.
        scope.spawn(|| (0..).map_while(|turn| unsafe { pipe.swap(turn, None) }?).for_each(drop));
        let result = time(1, |_| {
            || {
                let first = sent.fetch_add(ROUND, Relaxed);
                (first..first + ROUND).for_each(|turn| send(turn, Some(touched(allocator, bytes))));
                ROUND
            }
        });
        send(sent.load(Relaxed), None);
        result
    })
}

/// Keeps some buffers live, and replaces a random one by one of a random size.
struct Replacer<A: Allocator> {
    allocator: &'static A,
    live: Vec<Option<A::Buffer>>,
    sizes: Vec<usize>,
    random: Random,
}

impl<A: Allocator> Replacer<A> {
    fn new(allocator: &'static A, seed: usize, live: usize, max_bytes: usize) -> Self {
        let mut random = Random(seed as u64);
        let sizes: Vec<usize> = (0..1024).map(|_| random.log_uniform(256, max_bytes)).collect();
        let live = (0..live).map(|index| Some(touched(allocator, sizes[index % 1024]))).collect();
        Self { allocator, live, sizes, random }
    }

    /// Until each buffer has been replaced some times, every allocator is still growing, and until
    /// every page has been written, a write measures the kernel.
    fn settled(mut self) -> Self {
        (0..(8 * self.live.len()).clamp(ROUND, 2_000_000)).for_each(|_| self.replace(4096));
        self
    }

    #[inline(always)]
    fn step(&mut self) {
        self.replace(usize::MAX);
    }

    #[inline(always)]
    fn replace(&mut self, stride: usize) {
        let index = self.random.below(self.live.len());
        self.live[index] = None;
        self.live[index] =
            Some(written(self.allocator, self.sizes[self.random.below(1024)], stride));
    }
}

/// The 99.9th percentile of one replacement, in nanoseconds, with the clock's own cost.
fn latency<A: Allocator>(allocator: &'static A, threads: usize) -> Vec<f64> {
    let (steps, barrier) = (3_200_000 / threads, std::sync::Barrier::new(threads));
    let mut samples = on_threads(threads, |index| {
        let mut replacer = Replacer::new(allocator, index, 16, 1 << 20).settled();
        let mut samples = vec![1_u32; steps];
        barrier.wait();
        for sample in &mut samples {
            let start = Instant::now();
            replacer.step();
            *sample = start.elapsed().as_nanos().try_into().unwrap_or(u32::MAX);
        }
        samples
    })
    .concat();
    let rank = samples.len() * 999 / 1000;
    vec![f64::from(*samples.select_nth_unstable(rank).1)]
}

/// Milliseconds to write element i of 1,000 buffers of `len` floats, for every i.
fn columns<A: Allocator>(allocator: &'static A, len: usize) -> Vec<f64> {
    let mut buffers: Vec<_> = (0..1000).map(|_| written(allocator, len * 4, 4096)).collect();
    let starts: Vec<*mut f32> = buffers.iter_mut().map(A::start).collect();
    let begin = Instant::now();
    for index in 0..len {
        // SAFETY: within each buffer.
        starts.iter().for_each(|start| unsafe { start.add(index).write_volatile(1.0) });
    }
    vec![begin.elapsed().as_secs_f64() * 1e3]
}
