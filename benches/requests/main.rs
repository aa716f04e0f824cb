//! How long requests to a language model wait under a budget, for three ways to size their quotas.
//!
//! `cargo bench --bench requests -- [TRACE.csv]`
//!
//! The pool and its buffers are real, though nothing is written to them. The clock is simulated, so the delays
//! repeat exactly. A request's delay is all the time that it waits, to start or to grow.

mod clock;
mod trace;
mod waiters;

use std::{cell::RefCell, env, process::ExitCode};

use clock::{Clock, Task};
use tensorpool::{AllocError, Pool};
use trace::Request;

const TOKEN_BYTES: u64 = 6 << 10;
const TOKEN_MS: u64 = 40;
const MAX_GENERATED_TOKENS: u64 = 1000;
const BUDGETS_MIB: [u64; 2] = [512, 400];

#[derive(Clone, Copy)]
enum Policy {
    Maximum,
    TrueLength,
    Grow,
}

const POLICIES: [(&str, Policy); 3] = [
    ("reserve the maximum", Policy::Maximum),
    ("reserve the true length, which no server knows", Policy::TrueLength),
    ("reserve the prompt, and grow", Policy::Grow),
];

/// Returns the request's delay in milliseconds.
async fn serve(
    pool: &Pool,
    clock: &Clock,
    policy: Policy,
    request: Request,
) -> Result<u64, AllocError> {
    let generated_tokens = request.generated_tokens.min(MAX_GENERATED_TOKENS);
    let bytes_after = |tokens: u64| (request.prompt_tokens + tokens) * TOKEN_BYTES;
    let cost_after = |tokens: u64| pool.cost_of(bytes_after(tokens));

    clock.sleep_until(request.arrival_ms).await;
    let quota = match policy {
        Policy::Maximum => pool.quota(cost_after(MAX_GENERATED_TOKENS)).await?,
        Policy::TrueLength => pool.quota(cost_after(generated_tokens)).await?,
        Policy::Grow => pool.growing_quota(cost_after(0), cost_after(MAX_GENERATED_TOKENS)).await?,
    };
    let mut cache = quota.growing_buffer::<u8>()?;
    for tokens in 1..=generated_tokens {
        cache.reserve(bytes_after(tokens) as usize).await?;
        clock.sleep_until(clock.now_ms() + TOKEN_MS).await;
    }
    Ok(clock.now_ms() - request.arrival_ms - generated_tokens * TOKEN_MS)
}

/// Returns one cell of the table.
fn replay(requests: &[Request], policy: Policy, budget_mib: u64) -> String {
    let pool = Pool::builder().max_bytes(budget_mib << 20).build().unwrap();
    let (clock, outcomes) = (Clock::default(), RefCell::new(Vec::new()));
    let task = |&request: &Request| -> Task<'_> {
        let served = serve(&pool, &clock, policy, request);
        Box::pin(async {
            let outcome = served.await;
            outcomes.borrow_mut().push(outcome);
        })
    };
    let stuck = clock.run(requests.iter().map(task).collect());

    let mut delays_ms: Vec<u64> = outcomes.take().into_iter().flatten().collect();
    delays_ms.sort_unstable();
    let refused = requests.len() - stuck - delays_ms.len();
    let Some(&tail_ms) = delays_ms.get(delays_ms.len() * 99 / 100) else {
        return format!("none served; {refused} refused, {stuck} stuck");
    };
    let mean_ms = delays_ms.iter().sum::<u64>() as f64 / delays_ms.len() as f64;
    let delays = format!("{:.2} ({:.1})", mean_ms / 1e3, tail_ms as f64 / 1e3);
    format!("{delays}; {refused} refused, {stuck} stuck")
}

fn main() -> ExitCode {
    // Cargo passes `--bench`.
    let requests = match env::args().skip(1).find(|argument| !argument.starts_with("--")) {
        None => trace::generate(),
        Some(path) => match trace::read(&path) {
            Ok(requests) => requests,
            Err(error) => {
                eprintln!("cannot read {path}: {error}");
                return ExitCode::FAILURE;
            }
        },
    };
    let [first, second] = BUDGETS_MIB;
    println!("| mean delay (99th percentile), seconds | {first} MiB | {second} MiB |");
    println!("| --- | --- | --- |");
    for (name, policy) in POLICIES {
        let cells = BUDGETS_MIB.map(|budget_mib| replay(&requests, policy, budget_mib));
        println!("| {name} | {} |", cells.join(" | "));
    }
    println!();
    waiters::print_table();
    ExitCode::SUCCESS
}
