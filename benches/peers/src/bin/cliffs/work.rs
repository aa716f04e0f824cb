//! Running a case on one allocator.

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Barrier, Mutex,
        atomic::{AtomicIsize, Ordering::Relaxed},
        mpsc::{SyncSender, sync_channel},
    },
    thread,
    time::Instant,
};

use peers::allocators::{Allocator, written};
use testkit::{process::ResidentPeak, random::Random};

use crate::case::{Case, Lifetimes, Limit, ROUNDS, Sharing};

type Held<A> = (<A as Allocator>::Buffer, usize);

/// The live bytes of all threads, and their peak.
#[derive(Default)]
struct Live(AtomicIsize, AtomicIsize);

/// One share of the buffers. Threads take turns at it.
struct Holder<'a, A: Allocator> {
    case: &'a Case,
    held: VecDeque<Held<A>>,
    bytes: usize,
    /// What `live` has been told of `bytes`. Telling it of every change would be most of the time.
    told_bytes: usize,
    live: &'a Live,
    pipe: Option<SyncSender<Vec<Held<A>>>>,
    batch: (Vec<Held<A>>, usize),
    random: Random,
}

impl<A: Allocator> Holder<'_, A> {
    fn round(&mut self, allocator: &'static A, requests: &[u32]) {
        let stride = if self.case.is_dense { 4096 } else { usize::MAX };
        for bytes in requests.iter().map(|&bytes| bytes as usize) {
            while self.bytes + bytes > self.case.share_bytes {
                self.make_room();
            }
            self.held.push_back((written(allocator, bytes, stride), bytes));
            self.bytes += bytes;
            self.tell();
        }
        if self.case.sharing == Sharing::Turns {
            (0..self.held.len()).for_each(|_| self.free(VecDeque::pop_front));
        }
    }

    fn make_room(&mut self) {
        let count = self.held.len();
        let any = self.random.below(count);
        match self.case.lifetimes {
            Lifetimes::Queue => self.free(VecDeque::pop_front),
            Lifetimes::Random => self.free(|held| held.swap_remove_back(any)),
            Lifetimes::Stack => (0..=any).for_each(|_| self.free(VecDeque::pop_back)),
            Lifetimes::Batch => (0..count).for_each(|_| self.free(VecDeque::pop_front)),
            Lifetimes::Survivors => (0..count).for_each(|_| match self.random.below(10) {
                0 => self.held.rotate_left(1),
                _ => self.free(VecDeque::pop_front),
            }),
        }
    }

    fn free(&mut self, take: impl FnOnce(&mut VecDeque<Held<A>>) -> Option<Held<A>>) {
        let held = take(&mut self.held).expect("there is one");
        self.bytes -= held.1;
        self.tell();
        if let Some(pipe) = &self.pipe {
            self.batch.1 += held.1;
            self.batch.0.push(held);
            if self.batch.1 >= self.case.batch_bytes() || self.batch.0.len() == 1024 {
                pipe.send(mem::take(&mut self.batch).0).expect("the consumer ends last");
            }
        }
    }

    fn tell(&mut self) {
        if self.bytes.abs_diff(self.told_bytes) > self.case.share_bytes / 32 {
            let change = self.bytes.wrapping_sub(mem::replace(&mut self.told_bytes, self.bytes));
            let now = self.live.0.fetch_add(change as isize, Relaxed) + change as isize;
            self.live.1.fetch_max(now, Relaxed);
        }
    }
}

/// The seconds that a case takes, the rise in resident bytes, and the most bytes live.
pub fn run<A: Allocator>(case: &Case, allocator: &'static A) -> [f64; 3] {
    let requests: Vec<Vec<u32>> = (0..ROUNDS).map(|round| case.requests(round)).collect();
    let (live, (pipe, batches)) = (Live::default(), sync_channel(case.threads));
    let holder = |index: usize| Holder::<A> {
        case,
        held: VecDeque::with_capacity(requests.iter().map(Vec::len).max().unwrap_or(0)),
        bytes: 0,
        told_bytes: 0,
        live: &live,
        pipe: (case.sharing == Sharing::Pipeline).then(|| pipe.clone()),
        batch: (Vec::new(), 0),
        random: Random(index as u64),
    };
    let holders: Vec<_> = (0..case.holders()).map(holder).map(Mutex::new).collect();
    drop(pipe);

    let barrier = Barrier::new(case.threads);
    let work = |thread: usize, round: usize| {
        let holder = match case.sharing {
            Sharing::Turns => (round % case.threads == thread).then_some(0),
            Sharing::Rotate => Some((thread + round) % case.threads),
            _ => Some(thread),
        };
        holder.inspect(|&index| holders[index].lock().unwrap().round(allocator, &requests[round]));
        if barrier.wait().is_leader() && case.limit == Limit::Trim && round % 2 == 1 {
            allocator.trim();
        }
    };
    let rounds_to_a_thread = if case.sharing == Sharing::Respawn { 1 } else { ROUNDS };
    let (resident, start) = (ResidentPeak::start(), Instant::now());
    let consumer = thread::spawn(move || batches.into_iter().for_each(drop));
    for first in (0..ROUNDS).step_by(rounds_to_a_thread) {
        peers::on_threads(case.threads, |thread| {
            (first..first + rounds_to_a_thread).for_each(|round| work(thread, round));
        });
    }
    let seconds = start.elapsed().as_secs_f64();
    drop(holders);
    consumer.join().unwrap();
    [seconds, resident.bytes().expect("this needs /proc") as f64, live.1.into_inner() as f64]
}
