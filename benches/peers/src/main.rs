//! tensorpool beside its peers. Each figure comes from a process of its own, and the allocators take turns.

mod atomics;
mod chart;
mod compare;
#[cfg(feature = "device")]
mod device;
mod host;
mod special;
mod suite;
mod timing;

use std::{collections::HashMap, env, fs, process::ExitCode};

use compare::compare;
use suite::Table;

const USAGE: &str =
    "usage: peers [TABLE...] [--runs N] [--only ALLOCATOR,...] [--chart FILE] [--atomics]";

/// The geometric mean of each allocator's figures, by table and allocator.
type Results = HashMap<(&'static str, &'static str), f64>;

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
    Ok(options)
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
        let means = compare(table, options.runs, options.only.as_deref())?;
        results.extend(means.into_iter().map(|(allocator, mean)| ((table.id, allocator), mean)));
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
