//! Instructions for a warm decode step, counted by callgrind on the thread that records.

use std::{env, process::Command};

use tensorpool::wgpu_31::GpuPool;
use testkit::gpu;

use crate::{
    by_hand::{self, Worker},
    model::{Model, Sequence},
    weights::Weights,
};

/// The argument with which this program runs itself under callgrind.
pub const CHILD: &str = "count-steps";
/// The KV cache has then grown for the last time, and the bind groups for its new length are cached.
const COLD_STEPS: usize = 72;
const WARM_STEPS: usize = 50;

pub fn print() {
    println!("| backend | GpuPool (thousands) | a free list by hand | ratio |");
    println!("| --- | ---: | ---: | ---: |");
    for backend in ["noop", "adapter"] {
        match [count(backend, "pool"), count(backend, "by-hand")] {
            [Ok(pool), Ok(by_hand)] => {
                println!("| {backend} | {pool:.0} | {by_hand:.0} | {:.2} |", pool / by_hand);
            }
            [Err(reason), _] | [_, Err(reason)] => println!("SKIPPED {backend}: {reason}"),
        }
    }
}

/// Thousands of instructions a step.
fn count(backend: &str, way: &str) -> Result<f64, String> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg("--toggle-collect=*::warm_steps")
        .arg(env::current_exe().map_err(|error| error.to_string())?)
        .args([CHILD, backend, way])
        .output()
        .map_err(|error| format!("valgrind: {error}"))?;
    let report = String::from_utf8_lossy(&output.stderr);
    let parse = || report.split_once("Collected :")?.1.split_whitespace().next()?.parse().ok();
    let instructions: f64 = parse().filter(|_| output.status.success()).ok_or(report.clone())?;
    Ok(instructions / WARM_STEPS as f64 / 1000.0)
}

pub fn run_steps(backend: &str, way: &str) {
    let (device, queue) = match backend {
        "noop" => gpu::noop(256),
        _ => pollster::block_on(gpu::device(32)).unwrap(),
    };
    let weights = Weights::random();
    let decode = |step: &mut dyn FnMut(usize)| {
        (0..COLD_STEPS).for_each(&mut *step);
        warm_steps(step);
    };
    if way == "pool" {
        let pool = GpuPool::builder(&device, &queue).max_bytes(1 << 30).build().unwrap();
        let model = Model::new(&device, &pool, &weights).unwrap();
        let mut sequence = Sequence::default();
        decode(&mut |token| drop(model.step(&mut sequence, token).unwrap().wait().unwrap()));
    } else {
        let model = by_hand::Model::new(&device, &queue, &weights);
        let mut worker = Worker::new(&model, true);
        worker.restart();
        decode(&mut |token| drop(worker.step(token)));
    }
}

#[inline(never)]
fn warm_steps(step: &mut dyn FnMut(usize)) {
    (COLD_STEPS..COLD_STEPS + WARM_STEPS).for_each(step);
}
