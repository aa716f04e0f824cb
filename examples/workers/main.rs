//! Worker threads share one pool and replay a model's recorded allocations, beside the system allocator.
//!
//! `cargo run --release --example workers -- [TRACE | -] [--threads N] [--max-bytes SIZE]`

mod replay;

use std::{
    env,
    error::Error,
    io,
    path::PathBuf,
    process::{Command, ExitCode, Stdio},
    time::Instant,
};

use tensorpool::Pool;
use testkit::{
    process::{ResidentPeak, page_faults},
    trace::{MAX_TRACE_BYTES, Trace},
};

const USAGE: &str = "usage: workers [TRACE | -] [--threads N] [--max-bytes SIZE]";
/// Names the allocator that this process measures. Each gets a process of its own, so that neither
/// inherits the other's pages.
const ALLOCATOR: &str = "WORKERS_ALLOCATOR";

struct Options {
    trace: PathBuf,
    threads: usize,
    max_bytes: Option<u64>,
}

/// Parses the command line. `None` means that the user asked for help.
fn options() -> Result<Option<Options>, String> {
    let mut trace = None;
    let mut threads = 4;
    let mut max_bytes = None;
    let mut args = env::args_os().skip(1);
    while let Some(arg) = args.next() {
        let text = arg.to_str().unwrap_or_default();
        // A value follows its flag either after `=` or as the next argument.
        let (flag, attached) = match text.split_once('=') {
            Some((flag, value)) => (flag, Some(value)),
            None => (text, None),
        };
        let mut value = || match attached {
            Some(value) => Some(value.to_owned()),
            None => args.next()?.into_string().ok(),
        };
        match flag {
            "-h" | "--help" => return Ok(None),
            "--threads" => {
                threads = value()
                    .and_then(|value| value.parse().ok())
                    .filter(|threads| (1..=1024).contains(threads))
                    .ok_or("--threads takes a number from 1 to 1024")?;
            }
            "--max-bytes" => {
                let bytes = value().and_then(|value| size(&value));
                max_bytes =
                    Some(bytes.ok_or("--max-bytes takes a size such as 4096, 64M or 2GiB")?);
            }
            _ if flag.starts_with('-') && text != "-" => {
                return Err(format!("unknown option {flag}\n{USAGE}"));
            }
            _ if trace.is_some() => return Err(format!("more than one trace\n{USAGE}")),
            _ => trace = Some(PathBuf::from(arg)),
        }
    }
    let default = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/traces/whisper-tiny.trace");
    Ok(Some(Options { trace: trace.unwrap_or(default.into()), threads, max_bytes }))
}

/// A number of bytes, such as `4096`, `64M` or `2GiB`.
fn size(text: &str) -> Option<u64> {
    let digits = text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let shift = match unit.trim().to_ascii_uppercase().as_str() {
        "" | "B" => 0,
        "K" | "KIB" => 10,
        "M" | "MIB" => 20,
        "G" | "GIB" => 30,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(1 << shift)
}

fn run() -> Result<(), Box<dyn Error>> {
    let Some(Options { trace: path, threads, max_bytes }) = options()? else {
        println!("{USAGE}");
        return Ok(());
    };
    if let Ok(allocator) = env::var(ALLOCATOR) {
        let trace = Trace::read_from(io::stdin(), u64::MAX)?;
        return measure(&allocator, &trace, threads, max_bytes);
    }
    let trace = if path.as_os_str() == "-" {
        Trace::read_from(io::stdin(), MAX_TRACE_BYTES)
    } else {
        Trace::read(&path)
    };
    let trace = trace.map_err(|error| format!("{}: {error}", path.display()))?;
    let name = path.file_name().unwrap_or_default().display();
    println!(
        "{name}: {} allocations, {} times on each of {threads} threads\n",
        trace.allocations(),
        replay::PASSES
    );
    row(["allocator", "time", "page faults", "peak memory", "peak live", "ratio", "hit rate"]);
    for allocator in ["tensorpool", "system"] {
        let mut child = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .env(ALLOCATOR, allocator)
            .stdin(Stdio::piped())
            .spawn()?;
        // The trace may have come from a pipe, which can be read only once.
        let sent = trace.write(child.stdin.take().expect("it is piped"));
        let status = child.wait()?;
        if !status.success() {
            return Err(format!("the replay on {allocator} failed ({status})").into());
        }
        sent?;
    }
    println!("\nEvery buffer held what its owner wrote.");
    Ok(())
}

fn measure(
    allocator: &str,
    trace: &Trace,
    threads: usize,
    max_bytes: Option<u64>,
) -> Result<(), Box<dyn Error>> {
    let mut builder = Pool::builder();
    if let Some(bytes) = max_bytes {
        builder = builder.max_bytes(bytes);
    }
    let pool = builder.build()?;
    let resident = ResidentPeak::start();
    let faults = page_faults();
    let start = Instant::now();
    let peak_live = match allocator {
        "tensorpool" => replay::run(trace, threads, |len| Ok(pool.scratch(len)?))?,
        _ => replay::run(trace, threads, replay::zeroed_vec)?,
    };
    let time = start.elapsed();
    let stats = pool.stats();
    if stats.live_buffers != 0 {
        return Err(format!("buffers were lost:\n{stats}").into());
    }
    let mib = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    let cells = [
        Some(allocator.to_owned()),
        Some(format!("{:.0} ms", time.as_secs_f64() * 1e3)),
        page_faults().zip(faults).map(|(after, before)| (after - before).to_string()),
        resident.bytes().map(mib),
        Some(mib(peak_live)),
        resident.bytes().map(|bytes| format!("{:.2}", bytes as f64 / peak_live.max(1) as f64)),
        (stats.allocations > 0).then(|| format!("{:.1}%", stats.hit_rate() * 100.0)),
    ];
    row(cells.each_ref().map(|cell| cell.as_deref().unwrap_or("-")));
    Ok(())
}

fn row(columns: [&str; 7]) {
    let [name, cells @ ..] = columns;
    println!("{name:<10}{}", cells.map(|cell| format!("{cell:>13}")).concat());
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
