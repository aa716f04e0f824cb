//! Measuring one table, and printing it as Markdown.

use peers::{Summary, child, geometric_mean, head, row};

use crate::suite::Table;

/// Cargo's default, and thin LTO with one codegen unit.
const BUILDS: [&str; 2] = ["release", "lto"];

/// Prints a table row by row, and returns the geometric mean of each allocator's figures.
///
/// A peer is shown in its better build. tensorpool is compared in the default build, with
/// its other time beside it.
pub fn compare(
    table: &Table,
    runs: usize,
    only: Option<&str>,
) -> Result<Vec<(&'static str, f64)>, String> {
    let wanted = |name: &&str| only.is_none_or(|only| only.split(',').any(|part| part == *name));
    let peers: Vec<&str> = table.peers.iter().copied().filter(wanted).collect();
    let allocators = [table.ours, &peers].concat();
    let (ours, relative) = (table.ours.len(), table.timed && !peers.is_empty());
    let builds = if table.timed { &BUILDS[..] } else { &BUILDS[..1] };

    let mut columns: Vec<String> = allocators.iter().map(|&name| name.into()).collect();
    columns.extend(table.timed.then(|| format!("{}, LTO", table.ours[0])));
    columns.extend(table.ours.iter().filter(|_| relative).map(|name| format!("{name} ÷ best")));
    println!("\n## {}\n", table.title);
    head("", &columns.iter().map(String::as_str).collect::<Vec<_>>());

    let (mut medians, mut scores) = (vec![Vec::new(); allocators.len()], vec![Vec::new(); ours]);
    for (index, line) in table.rows.iter().enumerate() {
        let by_build = measure(table.id, index, &allocators, builds, runs)?;
        let shown = |(column, builds): (usize, &Vec<Summary>)| match column < ours {
            true => builds[0],
            false => *builds.iter().min_by(|a, b| a.median.total_cmp(&b.median)).unwrap(),
        };
        let shown: Vec<Summary> = by_build.iter().enumerate().map(shown).collect();
        let best = shown[ours..].iter().map(|peer| peer.median).fold(f64::MAX, f64::min);
        let mut cells: Vec<String> =
            shown.iter().chain(by_build[0].get(1)).map(Summary::to_string).collect();
        for (own, scores) in shown.iter().zip(&mut scores) {
            scores.push(if relative { own.median / best } else { own.median });
            cells.extend(relative.then(|| format!("{:.2}", own.median / best)));
        }
        medians.iter_mut().zip(&shown).for_each(|(medians, shown)| medians.push(shown.median));
        row(&line.name, cells);
    }

    for (column, scores) in scores.iter().enumerate() {
        let mean = geometric_mean(scores.iter().copied());
        let worst = scores.iter().copied().fold(0.0, f64::max);
        println!("\n{}: mean {mean:.2}, worst {worst:.2}.", table.ours[column]);
    }
    Ok(allocators.into_iter().zip(medians.into_iter().map(geometric_mean)).collect())
}

/// One row's figures by allocator and build. They take turns, so that a slow spell hits all alike.
fn measure(
    table: &str,
    row: usize,
    allocators: &[&str],
    builds: &[&str],
    runs: usize,
) -> Result<Vec<Vec<Summary>>, String> {
    let mut samples = vec![vec![Vec::new(); builds.len()]; allocators.len()];
    for _ in 0..runs {
        for (allocator, samples) in allocators.iter().zip(&mut samples) {
            for (build, samples) in builds.iter().zip(samples) {
                let args = ["child", table, &row.to_string(), allocator];
                samples.push(child(build, &args, |_| ())?[0]);
            }
        }
    }
    Ok(samples.into_iter().map(|builds| builds.into_iter().map(Summary::of).collect()).collect())
}
