//! Host time for a decode step, on a backend that runs no shader.

use std::{
    sync::{Barrier, atomic::Ordering::Relaxed},
    thread,
    time::Instant,
};

use tensorpool::wgpu_31::GpuPool;
use testkit::gpu;

use crate::{
    by_hand::{self, CREATED, Worker},
    median,
    model::{Model, Sequence},
    weights::Weights,
};

const STEPS: usize = 256;
const TEXTS: usize = 4;
const ROUNDS: usize = 15;

const WAYS: [&str; 3] = ["GpuPool", "a free list by hand", "create_buffer"];

struct Run {
    step_micros: f64,
    buffers: u64,
    groups: u64,
    last_logits: Vec<f32>,
}

/// One thread's part of a run.
struct Timed {
    start: Instant,
    end: Instant,
    logits: Vec<f32>,
}

/// Each of `threads` new threads decodes `texts` texts, from an empty pool or free list.
fn run(
    way: usize,
    gpu: &(wgpu::Device, wgpu::Queue),
    threads: usize,
    texts: usize,
    steps: usize,
) -> Run {
    let (device, queue) = gpu;
    let weights = Weights::random();
    let time = |work: &(dyn Fn() -> Vec<f32> + Sync)| {
        let barrier = Barrier::new(threads);
        let timed = || {
            barrier.wait();
            let start = Instant::now();
            let logits = work();
            Timed { start, end: Instant::now(), logits }
        };
        let runs: Vec<_> = thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(timed)).collect();
            workers.into_iter().map(|worker| worker.join().unwrap()).collect()
        });
        let start = runs.iter().map(|run| run.start).min().unwrap();
        let end = runs.iter().map(|run| run.end).max().unwrap();
        let micros = (end - start).as_secs_f64() * 1e6;
        (micros / (threads * texts * steps) as f64, runs[0].logits.clone())
    };

    if way == 0 {
        let pool = GpuPool::builder(device, queue).max_bytes(1 << 30).build().unwrap();
        let model = Model::new(device, &pool, &weights).unwrap();
        let (step_micros, last_logits) = time(&|| {
            let mut logits = Vec::new();
            for _ in 0..texts {
                let mut sequence = Sequence::default();
                for token in 0..steps {
                    logits = model.step(&mut sequence, token).unwrap().wait().unwrap();
                }
            }
            logits
        });
        let (buffers, groups) = (pool.buffers_created(), pool.bind_groups_created());
        return Run { step_micros, buffers, groups, last_logits };
    }
    let model = by_hand::Model::new(device, queue, &weights);
    let (step_micros, last_logits) = time(&|| {
        let mut worker = Worker::new(&model, way == 1);
        let mut logits = Vec::new();
        for _ in 0..texts {
            worker.restart();
            for token in 0..steps {
                logits = worker.step(token);
            }
        }
        logits
    });
    let [buffers, groups] = CREATED.each_ref().map(|count| count.swap(0, Relaxed).into());
    Run { step_micros, buffers, groups, last_logits }
}

pub fn print() {
    match pollster::block_on(gpu::device(32)) {
        Ok(device) => {
            let [pool, by_hand, plain] =
                [0, 1, 2].map(|way| run(way, &device, 1, 2, 40).last_logits);
            assert!(pool == by_hand && pool == plain, "the three ways do different work");
        }
        Err(reason) => println!("SKIPPED the check that all three give the same logits: {reason}"),
    }
    println!("| threads | way | µs a step | ÷ the free list | buffers | bind groups |");
    println!("| --- | --- | --- | --- | --- | --- |");
    for threads in [1, 4] {
        let round = |_| [0, 1, 2].map(|way| run(way, &gpu::noop(256), threads, TEXTS, STEPS));
        let rounds: Vec<[Run; 3]> = (0..ROUNDS).map(round).collect();
        for (way, name) in WAYS.iter().enumerate() {
            let of = |figure: &dyn Fn(&[Run; 3]) -> f64| median(rounds.iter().map(figure));
            println!(
                "| {threads} | {name} | {:.0} | {:.2} | {} | {} |",
                of(&|runs| runs[way].step_micros),
                of(&|runs| runs[way].step_micros / runs[1].step_micros),
                of(&|runs| runs[way].buffers as f64),
                of(&|runs| runs[way].groups as f64),
            );
        }
    }
}
