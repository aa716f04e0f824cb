//! Threads share one `GpuPool` to decode texts with a small transformer and a growing KV cache, and
//! check each step against the CPU. `model.rs` is the part to copy.

mod cpu;
mod kernels;
mod model;
mod weights;

use std::{error::Error, process::ExitCode, thread};

use tensorpool::wgpu_31::GpuPool;
use testkit::gpu;

use self::{
    cpu::Reference,
    model::{Model, Sequence},
    weights::{Weights, likeliest},
};

type Failure = Box<dyn Error + Send + Sync>;

const THREADS: usize = 4;
const STEPS: usize = 100;

fn decode(model: &Model, weights: &Weights<Vec<f32>>, mut token: usize) -> Result<(), Failure> {
    let mut sequence = Sequence::default();
    let mut reference = Reference::new(weights);
    for _ in 0..STEPS {
        let logits = model.step(&mut sequence, token)?.wait()?;
        reference.check(token, &logits)?;
        token = likeliest(&logits);
    }
    Ok(())
}

fn run() -> Result<(), Failure> {
    let (device, queue) = pollster::block_on(gpu::device(32))?;
    let pool = GpuPool::builder(&device, &queue).max_bytes(64 << 20).build()?;
    let weights = &Weights::random();
    let model = &Model::new(&device, &pool, weights)?;
    thread::scope(|scope| {
        let start = |first_token| scope.spawn(move || decode(model, weights, first_token));
        let workers: Vec<_> = (0..THREADS).map(start).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })?;
    let adapter = device.adapter_info().name;
    println!("{STEPS} steps on each of {THREADS} threads, on {adapter}; all match the CPU\n");
    let (buffers, groups) = (pool.buffers_created(), pool.bind_groups_created());
    println!("{buffers} buffers and {groups} bind groups created\n{}", pool.stats());
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("gpu_decode: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
