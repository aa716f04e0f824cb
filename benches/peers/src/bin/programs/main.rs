//! Whole programs under each global allocator. Every run is a short process of its own, and the
//! allocators take turns, so that each ratio is of runs made side by side.

mod chosen;
mod meter;
mod numeric;
mod patterns;

use std::{env, error::Error, process::ExitCode, time::Duration};

use chosen::{ALLOCATORS, CHOICE};
use meter::{Figures, Meter, lull};
use peers::{Ratio, Summary, back_free_memory, child, figure, geometric_mean, head, row};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;
type Program = (&'static str, fn(&mut Meter) -> Outcome);

const USAGE: &str = "usage: programs [PROGRAM...] [--runs N], with N at least 3";
/// The first four are the numeric ones.
const PROGRAMS: [Program; 7] = [
    ("minilm", numeric::minilm),
    ("whisper", numeric::whisper),
    ("ndarray", numeric::ndarray),
    ("images", numeric::images),
    ("bursts", patterns::bursts),
    ("doubling", patterns::doubling),
    ("sparse", patterns::sparse),
];
const NUMERIC: usize = 4;
/// Places in [`ALLOCATORS`].
const GLIBC: usize = 0;
const MIMALLOC: usize = 1;
const OURS: usize = 3;

/// One run under each allocator.
type Round = [Figures; 4];

fn run_round(program: &str, first: usize, quiet_seconds: &str) -> Outcome<Round> {
    let mut round = [None; 4];
    for index in (first..first + 4).map(|index| index % 4) {
        back_free_memory(768 << 20);
        let (variable, name) = (CHOICE.to_str()?, ALLOCATORS[index].0);
        let args = ["child", program, quiet_seconds];
        let numbers = child("release", &args, |command| _ = command.env(variable, name))?;
        round[index] = Figures::parse(&numbers);
    }
    match round {
        [Some(a), Some(b), Some(c), Some(d)] if [b, c, d].iter().all(|x| x.hash == a.hash) => {
            Ok([a, b, c, d])
        }
        _ => Err(format!("the outputs of {program} differ").into()),
    }
}

/// Measures a program, prints its rows, and returns its rounds.
fn compare(program: &str, runs: usize) -> Outcome<Vec<Round>> {
    // This round also downloads the model and brings its file into memory, so it is not timed.
    let quiet = run_round(program, 0, "5")?;
    let rounds: Vec<Round> =
        (0..runs).map(|run| run_round(program, run, "0")).collect::<Outcome<_>>()?;
    for (index, (name, _)) in ALLOCATORS.iter().enumerate() {
        let median = |of: fn(&Figures) -> f64| {
            figure(Summary::of(rounds.iter().map(|round| of(&round[index]))).median)
        };
        let ratio = Ratio::of(rounds.iter().map(|all| all[index].seconds / all[GLIBC].seconds));
        let cells = [
            median(|run| run.seconds * 1e3),
            if index == GLIBC { String::new() } else { ratio.to_string() },
            median(|run| run.faults),
            median(|run| run.peak_mib),
            figure(quiet[index].resident_mib),
        ];
        row(&format!("{program}, {name}"), cells);
    }
    Ok(rounds)
}

fn sum_up(numeric: &[Vec<Round>]) {
    let ratio = |of: fn(&Figures) -> f64, over: usize, under: usize| {
        Ratio::of((0..numeric[0].len()).map(|run| {
            geometric_mean(numeric.iter().map(|runs| of(&runs[run][over]) / of(&runs[run][under])))
        }))
    };
    println!("\nOver the four numeric programs, PoolAlloc is");
    println!("{} times as fast as glibc and", ratio(|run| run.seconds, GLIBC, OURS));
    println!("{} times as fast as mimalloc, with", ratio(|run| run.seconds, MIMALLOC, OURS));
    println!("{} times glibc's peak.", ratio(|run| run.peak_mib, OURS, GLIBC));
}

fn run() -> Outcome {
    let find = |name: &str| PROGRAMS.iter().find(|(known, _)| *known == name).ok_or(USAGE);
    let args: Vec<String> = env::args().skip(1).collect();
    let (names, runs) = match &args[..] {
        [mode, name, quiet_seconds] if mode == "child" => {
            let mut meter = Meter::default();
            find(name)?.1(&mut meter)?;
            lull(Duration::from_secs(quiet_seconds.parse()?));
            meter.figures().print();
            return Ok(());
        }
        [names @ .., flag, runs] if flag == "--runs" => (names, runs.parse().unwrap_or(0)),
        names => (names, 20),
    };
    names.iter().try_for_each(|name| find(name).map(drop))?;
    if runs < 3 {
        return Err(USAGE.into());
    }
    println!("\n## Whole programs, {runs} runs of each\n");
    head("", &["ms", "time ÷ glibc", "page faults", "peak MiB", "MiB after 5 s"]);
    let mut numeric = Vec::new();
    for (index, (program, _)) in PROGRAMS.iter().enumerate() {
        if names.is_empty() || names.iter().any(|name| name == program) {
            numeric.extend(Some(compare(program, runs)?).filter(|_| index < NUMERIC));
        }
    }
    if numeric.len() == NUMERIC {
        sum_up(&numeric);
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}
