//! Instructions and atomic read-modify-writes per operation, counted by callgrind.

use std::{env, process::Command};

use peers::{head, row};

use crate::{suite::Table, timing::ROUNDS};

const COUNTABLE: [&str; 5] = ["pair", "replay", "churn", "blocks", "device"];

pub fn report(tables: &[Table]) -> Result<(), String> {
    head("", &["instructions", "atomics"]);
    for table in tables.iter().filter(|table| COUNTABLE.contains(&table.id)) {
        for (index, line) in table.rows.iter().enumerate() {
            // The difference between a long run and a short one leaves out start-up and warm-up.
            let (short, long) = (count(table.id, index, 4)?, count(table.id, index, 12)?);
            let each = |event: usize| (long[event] - short[event]).max(0.0) / (long[2] - short[2]);
            row(
                &format!("{}: {}", table.id, line.name),
                [format!("{:.0}", each(0)), format!("{:.3}", each(1))],
            );
        }
    }
    Ok(())
}

/// Instructions, bus-locking instructions and operations.
fn count(table: &str, row: usize, rounds: usize) -> Result<[f64; 3], String> {
    let output = Command::new("valgrind")
        .args([
            "--tool=callgrind",
            "--collect-bus=yes",
            "--fair-sched=yes",
            "--callgrind-out-file=/dev/null",
        ])
        .arg(env::current_exe().map_err(|error| error.to_string())?)
        .args(["child", table, &row.to_string(), "tensorpool"])
        .env(ROUNDS, rounds.to_string())
        .output()
        .map_err(|error| format!("valgrind: {error}"))?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    let parse = || {
        let mut events = stderr.split_once("Collected :")?.1.split_whitespace();
        let mut next = || events.next()?.parse().ok();
        Some([next()?, next()?, stdout.lines().nth(1)?.parse().ok()?])
    };
    parse().ok_or(format!("callgrind printed no counts:\n{stderr}"))
}
