//! A search for cliffs: generated workloads on which a pool is slower than glibc, or much larger.
//!
//! Every case runs once. Those that look like cliffs run again, and only the new runs count.

mod case;
mod work;

use std::{
    alloc::System,
    env,
    ops::Range,
    panic,
    process::{self, ExitCode},
};

use case::{Case, Limit};
use peers::{
    Summary,
    allocators::{Malloc, leak},
    back_free_memory, child, figure, geometric_mean, head, row,
};
use tensorpool::{AllocError, Pool, PoolAlloc};

const USAGE: &str = "usage: cliffs [SEED | FIRST..END]...";
const FACES: [&str; 2] = ["Pool", "PoolAlloc"];
const RUNS: usize = 5;
const MIB: f64 = (1 << 20) as f64;
/// Below this, the fixed costs of threads and huge pages are much of the resident size.
const LEAST_LIVE_BYTES: f64 = 64.0 * MIB;
/// The bounds for time and for resident size, as ratios to glibc's.
const BOUNDS: [f64; 2] = [1.0, 1.5];

fn pool(case: &Case) -> Result<Pool, AllocError> {
    let (most_bytes, builder) = (case.most_bytes() as u64, Pool::builder());
    let budget = 2 * most_bytes;
    match case.limit {
        Limit::None | Limit::Trim => builder.build(),
        Limit::Budget => builder.max_bytes(budget).build(),
        Limit::Child => builder.max_bytes(2 * budget).build()?.child("tenant", budget),
        Limit::IdleCap => builder.max_idle_bytes(most_bytes).build(),
    }
}

fn measure(case: &Case, allocator: &str) -> Result<[f64; 3], String> {
    // For a failure's report.
    eprintln!("{case}");
    // The other threads would wait at their barrier for ever.
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::exit(1)
    }));
    back_free_memory(2 * case.most_bytes());
    Ok(match allocator {
        "Pool" => work::run(case, leak(pool(case).map_err(|error| error.to_string())?)),
        "PoolAlloc" => work::run(case, leak(Malloc(PoolAlloc::new()))),
        "glibc" => work::run(case, &Malloc(System)),
        _ => return Err(USAGE.into()),
    })
}

/// The medians for one case.
struct Outcome {
    case: Case,
    /// Seconds and resident bytes.
    glibc: [f64; 2],
    /// For each face, its time and its resident size over glibc's. The second needs enough live bytes.
    ratios: [[Option<f64>; 2]; 2],
}

impl Outcome {
    fn of(case: Case, runs: usize) -> Result<Self, String> {
        let mut samples = [const { Vec::new() }; 3];
        for _ in 0..runs {
            for (allocator, samples) in ["glibc", FACES[0], FACES[1]].iter().zip(&mut samples) {
                samples.push(child(
                    "release",
                    &["child", &case.seed.to_string(), allocator],
                    |_| (),
                )?);
            }
        }
        let [glibc, faces @ ..] = samples
            .map(|runs| [0, 1, 2].map(|at| Summary::of(runs.iter().map(|run| run[at])).median));
        let ratios = faces.map(|[seconds, resident, live]| {
            [Some(seconds / glibc[0]), (live >= LEAST_LIVE_BYTES).then(|| resident / glibc[1])]
        });
        Ok(Self { case, glibc: [glibc[0], glibc[1]], ratios })
    }

    fn is_cliff(&self) -> bool {
        let exceeds = |(ratio, bound): (&Option<f64>, f64)| ratio.is_some_and(|it| it > bound);
        self.ratios.iter().any(|face| face.iter().zip(BOUNDS).any(exceeds))
    }

    fn print(&self) {
        let glibc = [self.glibc[0] * 1e3, self.glibc[1] / MIB].map(figure);
        let ratios = self.ratios.as_flattened().iter();
        let ratios = ratios.map(|ratio| ratio.map_or(String::new(), |it| format!("{it:.2}")));
        row(&self.case.to_string(), glibc.into_iter().chain(ratios));
    }
}

fn search(seeds: impl Iterator<Item = u64>) -> Result<(), String> {
    let columns = ["glibc ms", "MiB", "Pool time", "size", "PoolAlloc time", "size"];
    head("the cases over a bound", &columns);
    let mut outcomes = Vec::new();
    for case in seeds.map(Case::new) {
        let confirm = |it: Outcome| if it.is_cliff() { Outcome::of(case, RUNS) } else { Ok(it) };
        match Outcome::of(case, 1).and_then(confirm) {
            Ok(outcome) => {
                outcome.is_cliff().then(|| outcome.print());
                outcomes.push(outcome);
            }
            Err(failure) if failure.contains("BudgetExhausted") => {
                row(&case.to_string(), ["", "", "refused", "", "", ""].map(String::from));
            }
            Err(failure) => return Err(failure),
        }
    }
    for (face, name) in FACES.iter().enumerate() {
        for (index, what) in ["time", "resident size"].iter().enumerate() {
            let of_case = |it: &Outcome| Some((it.ratios[face][index]?, it.case.seed));
            let ratios: Vec<(f64, u64)> = outcomes.iter().filter_map(of_case).collect();
            let Some((worst, seed)) = ratios.iter().max_by(|a, b| a.0.total_cmp(&b.0)) else {
                continue;
            };
            let (mean, bound) = (geometric_mean(ratios.iter().map(|it| it.0)), BOUNDS[index]);
            let (over, all) = (ratios.iter().filter(|it| it.0 > bound).count(), ratios.len());
            println!(
                "\n{name}, {what} ÷ glibc's: mean {mean:.2}, worst {worst:.2} (seed {seed}), {over} of {all} over {bound}."
            );
        }
    }
    Ok(())
}

fn seeds(text: &str) -> Option<Range<u64>> {
    match text.split_once("..") {
        Some((first, end)) => Some(first.parse().ok()?..end.parse().ok()?),
        None => text.parse().ok().map(|seed: u64| seed..seed.saturating_add(1)),
    }
}

fn run(args: &[String]) -> Result<(), String> {
    match args {
        [] => search(0..200),
        [mode, seed, allocator] if mode == "child" => {
            let figures = measure(&Case::new(seed.parse().map_err(|_| USAGE)?), allocator)?;
            figures.iter().for_each(|figure| println!("{figure}"));
            Ok(())
        }
        _ => {
            let ranges: Option<Vec<_>> = args.iter().map(|text| seeds(text)).collect();
            search(ranges.ok_or(USAGE)?.into_iter().flatten())
        }
    }
}

fn main() -> ExitCode {
    let outcome = run(&env::args().skip(1).collect::<Vec<_>>());
    outcome
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
