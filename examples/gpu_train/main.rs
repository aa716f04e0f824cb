//! Trains a small multilayer perceptron on any wgpu adapter, and checks each step's loss against the CPU.
//!
//! `cargo run --features wgpu-31 --example gpu_train`

mod cpu;
mod gpu;

use std::error::Error;

use tensorpool::wgpu_31::GpuPool;
use testkit::random::Random;

const INPUTS: usize = 4;
const HIDDEN: usize = 32;
const BATCH: usize = 32;
const RATE: f32 = 0.05 / BATCH as f32;
const SUBMITS: usize = 30;
const STEPS_PER_SUBMIT: usize = 10;

struct Weights {
    first: Vec<f32>,
    second: Vec<f32>,
}

struct Batch {
    inputs: Vec<f32>,
    targets: Vec<f32>,
}

fn random_values(len: usize, scale: f32, random: &mut Random) -> Vec<f32> {
    (0..len).map(|_| scale * (random.below(2001) as f32 / 1000.0 - 1.0)).collect()
}

/// Examples of a function that no linear model can learn.
fn random_batch(random: &mut Random) -> Batch {
    let inputs = random_values(BATCH * INPUTS, 1.0, random);
    let targets = inputs.chunks(INPUTS).map(|x| (x[0] - x[1]).abs() - x[2].max(x[3])).collect();
    Batch { inputs, targets }
}

fn main() -> Result<(), Box<dyn Error>> {
    let (device, queue) = pollster::block_on(testkit::gpu::device(32))?;
    let (pool, mut random) = (GpuPool::new(&device, &queue)?, Random(1));
    let weights = Weights {
        first: random_values(INPUTS * HIDDEN, 1.0, &mut random),
        second: random_values(HIDDEN, 0.2, &mut random),
    };
    let on_gpu = gpu::Network::new(&device, &pool, &weights)?;
    let mut on_cpu = cpu::Network::new(&weights);

    let mut losses = Vec::new();
    for _ in 0..SUBMITS {
        let batches: Vec<Batch> =
            (0..STEPS_PER_SUBMIT).map(|_| random_batch(&mut random)).collect();
        for (batch, loss) in batches.iter().zip(on_gpu.train(&batches)?) {
            let (step, expected) = (losses.len(), on_cpu.train(batch));
            // The two add in different orders.
            let agrees = (loss - expected).abs() <= 1e-3 * expected;
            if !agrees {
                return Err(
                    format!("step {step}: the loss is {loss}, and {expected} on the CPU").into()
                );
            }
            losses.push(loss);
        }
    }
    let (first, last) = (losses[0], losses[losses.len() - 1]);
    println!(
        "In {} steps the loss went from {first:.4} to {last:.4}, as on the CPU.",
        losses.len()
    );
    println!("{}", pool.stats());
    if last < first / 4.0 { Ok(()) } else { Err("the network has not learnt".into()) }
}
