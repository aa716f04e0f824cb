//! Holds the cost of a hit: the instructions for one allocation and its free, with the loop around
//! them. callgrind counts the same however busy the machine is.
//!
//! `cargo run --release -p testkit --bin instructions`

use std::{
    env,
    hint::black_box,
    process::{Command, ExitCode},
};

use tensorpool::Pool;

/// The most instructions for a pair of each size, on x86-64.
const LIMITS: [(usize, u64); 2] = [(256, 70), (1 << 20, 100)];
const SETTINGS: [&str; 3] = ["no limit", "budget", "idle cap"];
const PAIRS: u64 = 100_000;

#[inline(never)]
fn pairs(pool: &Pool, bytes: usize, count: u64) {
    for _ in 0..count {
        let mut buffer = pool.scratch(black_box(bytes).div_ceil(4)).unwrap();
        if let Some(first) = buffer.first_mut() {
            *first = 1.0;
        }
        black_box(buffer.as_mut_ptr());
    }
}

fn run(setting: &str, bytes: usize, count: u64) {
    let limit = 2 * bytes.max(4096) as u64;
    let builder = match setting {
        "budget" => Pool::builder().max_bytes(limit),
        "idle cap" => Pool::builder().max_idle_bytes(limit),
        _ => Pool::builder(),
    };
    pairs(&builder.build().unwrap(), bytes, count);
}

/// The instructions and the atomic read-modify-writes of a whole run.
fn count(setting: &str, bytes: usize, pairs: u64) -> [u64; 2] {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--collect-bus=yes", "--callgrind-out-file=/dev/null"])
        .arg(env::current_exe().unwrap())
        .args([setting, &bytes.to_string(), &pairs.to_string()])
        .output()
        .expect("this needs valgrind");
    let report = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{report}");
    let mut events = report.split_once("Collected :").expect(&report).1.split_whitespace();
    [(); 2].map(|()| events.next().and_then(|count| count.parse().ok()).expect(&report))
}

fn main() -> ExitCode {
    if let [setting, bytes, count] = &env::args().skip(1).collect::<Vec<_>>()[..] {
        run(setting, bytes.parse().unwrap(), count.parse().unwrap());
        return ExitCode::SUCCESS;
    }
    if !cfg!(target_arch = "x86_64") {
        println!("SKIPPED: the limits are for x86-64");
        return ExitCode::SUCCESS;
    }
    let mut status = ExitCode::SUCCESS;
    for (bytes, limit) in LIMITS {
        for setting in SETTINGS {
            // The difference between a long run and a short one leaves out the start and the end.
            let [short, long] = [PAIRS, 2 * PAIRS].map(|pairs| count(setting, bytes, pairs));
            let [instructions, atomics] =
                [0, 1].map(|event| (long[event] + PAIRS / 2 - short[event]) / PAIRS);
            println!(
                "{bytes} bytes, {setting}: {instructions} instructions (at most {limit}), {atomics} atomics"
            );
            if instructions > limit || atomics > 0 {
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}
