//! Threads share one `GpuPool` to run a small network on batches of varying size, and check each
//! result against the CPU.

mod network;
mod unpooled;

use std::{error::Error, process::ExitCode, thread, time::Instant};

use tensorpool::wgpu_31::{
    AnyTensor,
    Bind::{Read, Write},
    GpuError, GpuPool, GpuTensor, Temp,
};
use testkit::{
    gpu::{self, Kernel},
    random::Random,
};

use self::{
    network::{Job, Layer, Network, WGSL, WORKGROUP},
    unpooled::Unpooled,
};

type Failure = Box<dyn Error + Send + Sync>;

const THREADS: usize = 4;
const JOBS_PER_THREAD: usize = 250;

fn forward(
    pool: &GpuPool,
    kernel: &Kernel,
    layers: &[Layer<GpuTensor>],
    job: &Job,
) -> Result<Vec<f32>, Failure> {
    let mut encoder = pool.encoder();
    let mut apply = |x: &dyn AnyTensor, layer: &Layer<GpuTensor>| -> Result<Temp, GpuError> {
        let Layer { weights, bias, outputs } = layer;
        let y = encoder.temp(job.rows * outputs);
        let bindings = [Read(x), Read(weights), Read(bias), Write(&y)];
        let workgroups = [y.len().div_ceil(WORKGROUP) as u32, 1, 1];
        encoder.dispatch(&kernel.pipeline, &bindings, workgroups)?;
        Ok(y)
    };
    let mut y = apply(&pool.copied(&job.input)?, &layers[0])?;
    for layer in &layers[1..] {
        y = apply(&y, layer)?;
    }
    Ok(encoder.commit_and_read(&y).wait()?)
}

/// Runs the jobs on all threads, and returns the milliseconds that took.
fn time(
    jobs: &[Job],
    forward: impl Fn(&Job) -> Result<Vec<f32>, Failure> + Sync,
) -> Result<f64, Failure> {
    let check = |job: &Job| -> Result<(), Failure> {
        let output = forward(job)?;
        let close = output.iter().zip(&job.expected).all(|(gpu, cpu)| (gpu - cpu).abs() < 1e-3);
        if !close || output.len() != job.expected.len() {
            return Err(
                format!("a batch of {} rows differs from the CPU's result", job.rows).into()
            );
        }
        Ok(())
    };
    // One untimed job, because the driver compiles the shader on first use.
    check(&jobs[0])?;
    let start = Instant::now();
    thread::scope(|scope| {
        let workers: Vec<_> = jobs
            .chunks(JOBS_PER_THREAD)
            .map(|jobs| scope.spawn(|| jobs.iter().try_for_each(check)))
            .collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

fn run() -> Result<(), Failure> {
    let (device, queue) = &pollster::block_on(gpu::device(32))?;
    let kernel = Kernel::new(device, WGSL, &[true, true, true, false]);
    let mut random = Random(1);
    let network = Network::new(&mut random);
    let jobs: Vec<Job> = (0..THREADS * JOBS_PER_THREAD).map(|_| network.job(&mut random)).collect();

    let pool = GpuPool::new(device, queue)?;
    let layers = network.upload(|values| pool.copied(values))?;
    let pooled_millis = time(&jobs, |job| forward(&pool, &kernel, &layers, job))?;

    let unpooled = Unpooled { device, queue, created: 0.into() };
    let buffers = network.upload(|values| Ok::<_, Failure>(unpooled.copied(values)))?;
    let unpooled_millis = time(&jobs, |job| unpooled.forward(&kernel, &buffers, job))?;

    println!(
        "{} batches on {THREADS} threads, on {}; all match the CPU\n",
        jobs.len(),
        device.adapter_info().name
    );
    println!("{:<14} {:>10} {:>16}", "", "time", "buffers created");
    for (name, millis, created) in [
        ("GpuPool", pooled_millis, pool.buffers_created()),
        ("create_buffer", unpooled_millis, unpooled.created.into_inner()),
    ] {
        println!("{name:<14} {millis:>7.0} ms {created:>16}");
    }
    println!("\n{}", pool.stats());
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("gpu_workers: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
