//! tensorpool beside its peers. Each figure comes from a process of its own, and the allocators take turns.

mod allocators;
mod atomics;
mod chart;
#[cfg(feature = "device")]
mod device;
mod host;
mod special;
mod suite;
mod timing;

use std::{collections::HashMap, env, fs, process::ExitCode};

use peers::{Summary, child, geometric_mean, head, row};
use suite::{Score, Table};

const USAGE: &str =
    "usage: peers [TABLE...] [--runs N] [--only ALLOCATOR,...] [--chart FILE] [--atomics]";

/// Medians by table, then by row, then by allocator.
type Results = HashMap<&'static str, Vec<Vec<f64>>>;

#[derive(Default)]
struct Options {
    tables: Vec<String>,
    runs: usize,
    only: Option<String>,
    chart: Option<String>,
    atomics: bool,
}

fn options(mut args: impl Iterator<Item = String>, tables: &[Table]) -> Result<Options, String> {
    let ids: Vec<&str> = tables.iter().map(|table| table.id).collect();
    let usage = || format!("{USAGE}\ntables: {}", ids.join(" "));
    let mut options = Options { runs: 5, ..Options::default() };
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--runs" => {
                options.runs = args
                    .next()
                    .and_then(|runs| runs.parse().ok())
                    .filter(|&runs| runs > 0)
                    .ok_or_else(usage)?
            }
            "--only" => options.only = Some(args.next().ok_or_else(usage)?),
            "--chart" => options.chart = Some(args.next().ok_or_else(usage)?),
            "--atomics" => options.atomics = true,
            id if ids.contains(&id) => options.tables.push(arg),
            _ => return Err(usage()),
        }
    }
    if options.tables.is_empty() && options.only.is_none() {
        options
            .chart
            .get_or_insert(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/chart.svg").into());
    }
    Ok(options)
}

/// Prints a table row by row, and returns its medians.
fn compare(table: &Table, options: &Options) -> Result<Vec<Vec<f64>>, String> {
    let wanted = |name: &&str| {
        *name == "tensorpool"
            || options.only.as_ref().is_none_or(|only| only.split(',').any(|part| part == *name))
    };
    let allocators: Vec<&str> = table.allocators.iter().copied().filter(wanted).collect();
    let score = if allocators.len() > 1 { table.score } else { Score::Own };
    println!("\n### {}\n", table.title);
    head("", &[&allocators[..], if score == Score::Own { &[] } else { &["ratio"] }].concat());
    let (mut medians, mut scores) = (Vec::new(), Vec::new());
    for (index, line) in table.rows.iter().enumerate() {
        let mut samples = vec![Vec::new(); allocators.len()];
        for _ in 0..options.runs {
            for (allocator, samples) in allocators.iter().zip(&mut samples) {
                samples
                    .push(child(&["child", table.id, &index.to_string(), allocator], |_| ())?[0]);
            }
        }
        let summaries: Vec<Summary> = samples.into_iter().map(Summary::of).collect();
        let figures: Vec<f64> = summaries.iter().map(|summary| summary.median).collect();
        let ratio = figures[0]
            / match score {
                Score::OverBestPeer => figures[1..].iter().copied().fold(f64::MAX, f64::min),
                Score::OverFirstPeer => figures[1],
                Score::Own => 1.0,
            };
        let cells = summaries.iter().map(Summary::to_string);
        row(&line.name, cells.chain((score != Score::Own).then(|| format!("{ratio:.2}"))));
        scores.push(ratio);
        medians.push(figures);
    }
    let (mean, worst) =
        (geometric_mean(scores.iter().copied()), scores.iter().copied().fold(0.0, f64::max));
    let verdict = |value: f64, limit: Option<f64>| match limit.filter(|_| score == table.score) {
        Some(limit) => format!(
            "{value:.2} (target {limit}: {})",
            if value <= limit { "met" } else { "missed" }
        ),
        None => format!("{value:.2}"),
    };
    println!("\nMean {}, worst {}.", verdict(mean, table.max_mean), verdict(worst, table.max_each));
    Ok(medians)
}

fn run() -> Result<(), String> {
    let tables = suite::tables().into_iter();
    #[cfg(feature = "device")]
    let tables = tables.chain(device::tables());
    let mut tables: Vec<Table> = tables.collect();
    let args: Vec<String> = env::args().skip(1).collect();
    if let [mode, id, index, allocator] = &args[..]
        && mode == "child"
    {
        let row = (tables.iter().find(|table| table.id == id))
            .and_then(|table| table.rows.get(index.parse::<usize>().ok()?))
            .ok_or("no such row")?;
        (row.measure)(allocator).iter().for_each(|number| println!("{number}"));
        return Ok(());
    }
    let options = options(args.into_iter(), &tables)?;
    tables.retain(|table| {
        options.tables.is_empty() || options.tables.iter().any(|id| id == table.id)
    });
    if options.atomics {
        return atomics::report(&tables);
    }
    let mut results = Results::new();
    for table in &tables {
        results.insert(table.id, compare(table, &options)?);
    }
    if let Some(path) = &options.chart {
        fs::write(path, chart::draw(&results)?).map_err(|error| format!("{path}: {error}"))?;
    }
    Ok(())
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
