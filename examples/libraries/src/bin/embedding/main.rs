//! An embedding service on candle, with an interactive tenant and a batch tenant under one budget.
//!
//! `cargo run --release -- [--compare] [model.safetensors]`
//!
//! The weights are generated, unless the path to those of all-MiniLM-L6-v2 is given. With `--compare` it also
//! serves the same requests behind a semaphore that is sized for the largest.

mod estimate;
mod load;

use std::{env, path::PathBuf, process::ExitCode, sync::Arc};

use estimate::Estimate;
use libraries::{
    Failure,
    model::{MAX_LENGTH, Model},
};
use load::{MAX_TEXTS, Request, Response, TENANTS, print_latencies};
use tensorpool::{AllocAccount, PoolAlloc};
use testkit::process::{ResidentPeak, resident_bytes};
use tokio::{
    sync::Semaphore,
    task::spawn_blocking,
    time::{Instant, sleep_until},
};

#[global_allocator]
static ALLOC: PoolAlloc = PoolAlloc::new();

const MIB: u64 = 1 << 20;
const BUDGET: u64 = 512 * MIB;

/// How a request gets to run.
enum Admission {
    Quotas { tenants: [AllocAccount; 2], estimate: Estimate },
    Semaphore(Semaphore),
}

async fn embed(
    model: Arc<Model>,
    admission: &Admission,
    request: &Request,
) -> Result<Vec<Vec<f32>>, Failure> {
    let texts = request.texts.clone();
    match admission {
        Admission::Quotas { tenants, estimate } => {
            let quota =
                tenants[request.tenant].quota(estimate.bytes(texts.count, texts.length)).await?;
            spawn_blocking(move || quota.run(|| model.embed(&texts))).await?
        }
        Admission::Semaphore(semaphore) => {
            let _permit = semaphore.acquire().await?;
            spawn_blocking(move || model.embed(&texts)).await?
        }
    }
}

async fn serve_all(model: &Arc<Model>, admission: Admission) -> Result<Vec<Response>, Failure> {
    let (admission, start, mut tasks) = (Arc::new(admission), Instant::now(), Vec::new());
    for request in load::requests() {
        let (model, admission) = (Arc::clone(model), Arc::clone(&admission));
        tasks.push(tokio::spawn(async move {
            let arrival = start + request.arrival;
            sleep_until(arrival).await;
            let embeddings = embed(model, &admission, &request).await?;
            Ok::<_, Failure>(Response { embeddings, latency: arrival.elapsed() })
        }));
    }
    let mut responses = Vec::new();
    for task in tasks {
        responses.push(task.await??);
    }
    Ok(responses)
}

async fn run(weights: Option<PathBuf>, compares: bool) -> Result<(), Failure> {
    let start_bytes = resident_bytes();
    let (model, requests) = (Arc::new(Model::new(weights.as_deref())?), load::requests());

    // The weights count against the budget too. The batch tenant may use all that they and the minimum leave.
    ALLOC.set_max_bytes(BUDGET)?;
    let tenants =
        [ALLOC.child_with_minimum(TENANTS[0], 32 * MIB, BUDGET)?, ALLOC.child(TENANTS[1], BUDGET)?];
    let estimate = Estimate::learn(&model, &tenants[1])?;
    let largest_bytes = estimate.bytes(MAX_TEXTS, MAX_LENGTH);
    ALLOC.trim();
    let (weight_bytes, rest_bytes) = (ALLOC.stats().live_bytes, resident_bytes());
    let growth = ResidentPeak::start();

    println!("With a quota for each request, under {} MiB:", BUDGET / MIB);
    let responses = serve_all(&model, Admission::Quotas { tenants, estimate }).await?;
    let [median, _] = print_latencies(&requests, &responses);
    if let (Some(start), Some(rest), Some(growth)) = (start_bytes, rest_bytes, growth.bytes()) {
        let [start, rest, peak] = [start, rest, rest + growth].map(|bytes| bytes / MIB);
        println!(
            "  resident: {start} MiB at the start, {rest} at rest with the model, {peak} at the peak"
        );
        check(growth <= BUDGET, "the process passed the budget")?;
    }
    check(ALLOC.stats().overdrafts == 0, "a request overdrew its quota")?;

    ALLOC.set_max_bytes(u64::MAX)?;
    for (request, response) in requests.iter().zip(&responses) {
        let is_finite = response.embeddings.iter().flatten().all(|value| value.is_finite());
        check(
            is_finite && model.embed(&request.texts)? == response.embeddings,
            "a result differs",
        )?;
    }
    println!("Every result is that of a run without limits.");

    if compares {
        let permits = ((BUDGET - weight_bytes) / largest_bytes).max(1);
        println!(
            "Behind a semaphore of {permits}, for requests of up to {} MiB:",
            largest_bytes / MIB
        );
        let semaphore = Admission::Semaphore(Semaphore::new(permits as usize));
        let [other, _] = print_latencies(&requests, &serve_all(&model, semaphore).await?);
        println!(
            "With quotas, the interactive median is {:.3} of that.",
            median.div_duration_f64(other)
        );
    }
    Ok(())
}

fn check(holds: bool, otherwise: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

#[tokio::main]
async fn main() -> ExitCode {
    let (flags, mut paths): (Vec<_>, Vec<_>) =
        env::args_os().skip(1).partition(|it| it == "--compare");
    if paths.len() > 1 {
        eprintln!("usage: embedding [--compare] [model.safetensors]");
        return ExitCode::FAILURE;
    }
    let Err(error) = run(paths.pop().map(PathBuf::from), !flags.is_empty()).await else {
        return ExitCode::SUCCESS;
    };
    eprintln!("{error}");
    ExitCode::FAILURE
}
