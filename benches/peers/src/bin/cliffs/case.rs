//! A workload, drawn from a seed.

use std::fmt;

use peers::size;
use testkit::random::Random;

pub const ROUNDS: usize = 8;
const MIB: usize = 1 << 20;

/// How the sizes of requests lie within the case's range.
#[derive(Clone, Copy, Debug)]
pub enum Sizes {
    One,
    Few,
    /// Each doubling is as likely as the next.
    Any,
    /// From the least to the greatest in each round.
    Rising,
    /// Each round has its own part of the range.
    Shifting,
    /// The least, and one in a hundred the greatest.
    Extremes,
}

/// Which buffers a thread frees when it has no room for the next.
#[derive(Clone, Copy, Debug)]
pub enum Lifetimes {
    Queue,
    Random,
    /// Some of the newest.
    Stack,
    /// All.
    Batch,
    /// A random nine tenths.
    Survivors,
}

/// How buffers pass between threads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    Own,
    /// After each round, a thread's buffers go to the next.
    Rotate,
    /// Each round has new threads, which inherit the buffers.
    Respawn,
    /// One more thread does all the freeing.
    Pipeline,
    /// One thread works at a time, with all of the memory, and ends its round with none.
    Turns,
}

/// What the pool is set to. glibc has only the trim, and so has `PoolAlloc`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Limit {
    None,
    /// Twice what can be live.
    Budget,
    /// The same for a child, in a budget of twice that.
    Child,
    /// As much as can be live.
    IdleCap,
    /// After every other round.
    Trim,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub seed: u64,
    pub sizes: Sizes,
    pub least_bytes: usize,
    pub greatest_bytes: usize,
    pub lifetimes: Lifetimes,
    /// The most that one thread holds.
    pub share_bytes: usize,
    pub threads: usize,
    pub sharing: Sharing,
    pub limit: Limit,
    /// Whether a byte is written in each page of a buffer, or only in the first.
    pub is_dense: bool,
}

fn pick<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())]
}

impl Case {
    pub fn new(seed: u64) -> Self {
        use {Lifetimes as L, Sharing as H, Sizes as S};
        let random = &mut Random(seed.wrapping_mul(0xD134_2543_DE82_EF95));
        let sharing = pick(random, &[H::Own, H::Own, H::Rotate, H::Respawn, H::Pipeline, H::Turns]);
        let threads = match sharing {
            H::Rotate | H::Turns => pick(random, &[2, 4, 8, 32]),
            _ => pick(random, &[1, 1, 2, 4, 8, 32]),
        };
        let live_bytes = pick(random, &[4, 32, 96, 128, 256, 512]) * MIB;
        let share_bytes = live_bytes / if sharing == H::Turns { 1 } else { threads };
        let [a, b] = [(); 2].map(|()| random.log_uniform(64, share_bytes / 4));
        let (least_bytes, greatest_bytes) = (a.min(b), a.max(b));
        Self {
            seed,
            sizes: pick(random, &[S::One, S::Few, S::Any, S::Rising, S::Shifting, S::Extremes]),
            least_bytes,
            greatest_bytes,
            lifetimes: pick(random, &[L::Queue, L::Random, L::Stack, L::Batch, L::Survivors]),
            // Millions of tiny buffers would only make the search slow.
            share_bytes: share_bytes.min((least_bytes << 19) / threads).max(4 * greatest_bytes),
            threads,
            sharing,
            limit: pick(
                random,
                &[
                    Limit::None,
                    Limit::None,
                    Limit::Budget,
                    Limit::Child,
                    Limit::IdleCap,
                    Limit::Trim,
                ],
            ),
            is_dense: random.below(4) > 0,
        }
    }

    /// The threads that hold buffers at one time.
    pub fn holders(&self) -> usize {
        if self.sharing == Sharing::Turns { 1 } else { self.threads }
    }

    /// A pipeline passes on this many bytes at a time, and at most one buffer more.
    pub fn batch_bytes(&self) -> usize {
        (self.share_bytes / 16).min(64 * self.greatest_bytes)
    }

    /// The most that can be live. For each thread of a pipeline, three batches can be on their way.
    pub fn most_bytes(&self) -> usize {
        let batches = if self.sharing == Sharing::Pipeline { 3 } else { 0 };
        self.holders() * (self.share_bytes + batches * (self.batch_bytes() + self.greatest_bytes))
    }

    /// The sizes that a thread asks for in one round: twice its share, or enough to time.
    pub fn requests(&self, round: usize) -> Vec<u32> {
        let (least, greatest) = (self.least_bytes, self.greatest_bytes);
        let (mut steady, mut random) = (Random(self.seed), Random(self.seed << 8 | round as u64));
        let few = [(); 5].map(|()| steady.log_uniform(least, greatest));
        let shifted = random.log_uniform(least, greatest);
        let mut draw = || match self.sizes {
            Sizes::One => few[0],
            Sizes::Few => pick(&mut random, &few),
            Sizes::Any | Sizes::Rising => random.log_uniform(least, greatest),
            Sizes::Shifting => random.log_uniform(least.max(shifted / 2), shifted),
            Sizes::Extremes if random.below(100) == 0 => greatest,
            Sizes::Extremes => least,
        };
        let (mut requests, mut bytes) = (Vec::new(), 0);
        let (enough_bytes, enough) = (1024 * MIB / self.holders(), 50_000 / self.holders());
        while bytes < 2 * self.share_bytes || (bytes < enough_bytes && requests.len() < enough) {
            let request = draw().next_multiple_of(4);
            requests.push(request as u32);
            bytes += request;
        }
        if let Sizes::Rising = self.sizes {
            requests.sort_unstable();
        }
        requests
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, sizes, lifetimes, threads, sharing, limit, .. } = self;
        let [least, greatest, share] =
            [self.least_bytes, self.greatest_bytes, self.share_bytes].map(size);
        let writes = if self.is_dense { "dense" } else { "sparse" };
        let words = format!("{lifetimes:?}, {sharing:?}, {limit:?}").to_lowercase();
        let sizes = format!("{sizes:?}").to_lowercase();
        write!(
            f,
            "{seed}: {sizes} of {least} to {greatest}, {threads} × {share}, {words}, {writes}"
        )
    }
}
