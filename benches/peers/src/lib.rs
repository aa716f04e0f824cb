//! What the benchmark programs share: running children in turn, and summing up their figures.

pub mod allocators;
pub mod hub;

use std::{env, fmt, hint::black_box, path::PathBuf, process::Command, thread};

use tensorpool::{HugePages, Pool};

/// Writes to memory and unmaps it, as huge pages and as small ones. A hypervisor may have taken the
/// guest's free memory away, and then its faults cost many times the kernel's, at random.
pub fn back_free_memory(bytes: usize) {
    let written = [HugePages::Always, HugePages::Never].map(|when| {
        let pool = Pool::builder().huge_pages(when).build().unwrap();
        let mut buffer = pool.scratch_of::<u8>(bytes).unwrap();
        buffer.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
        buffer
    });
    black_box(written);
}

/// Runs `work` on new threads, even if there is one: glibc skips its locks in a process that has
/// never had a second thread, and no user of a shared pool is in that position.
pub fn on_threads<R: Send>(threads: usize, work: impl Fn(usize) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let work = &work;
        let handles: Vec<_> = (0..threads).map(|index| scope.spawn(move || work(index))).collect();
        handles.into_iter().map(|handle| handle.join().unwrap()).collect()
    })
}

/// This program, as the Cargo profile `profile` built it.
pub fn program(profile: &str) -> Result<PathBuf, String> {
    let own = env::current_exe().map_err(|error| error.to_string())?;
    let path = own.with_file_name("..").join(profile).join(own.file_name().unwrap_or_default());
    match path.exists() {
        true => Ok(path),
        false => Err(format!("first run `cargo build --profile {profile}`")),
    }
}

/// Runs a build of this program with `args`, and returns the numbers that it prints.
pub fn child(
    profile: &str,
    args: &[&str],
    configure: impl FnOnce(&mut Command),
) -> Result<Vec<f64>, String> {
    let mut command = Command::new(program(profile)?);
    configure(command.args(args));
    let output = command.output().map_err(|error| error.to_string())?;
    let numbers =
        String::from_utf8_lossy(&output.stdout).split_whitespace().map(str::parse).collect();
    match numbers {
        Ok(numbers) if output.status.success() => Ok(numbers),
        _ => {
            Err(format!("{args:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr)))
        }
    }
}

/// A median, and half the range of its samples as a share of it.
#[derive(Clone, Copy)]
pub struct Summary {
    pub median: f64,
    pub spread: f64,
}

impl Summary {
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut samples: Vec<f64> = samples.into_iter().collect();
        samples.sort_by(f64::total_cmp);
        let last = samples.len() - 1;
        let median = (samples[last / 2] + samples[last.div_ceil(2)]) / 2.0;
        Self { median, spread: (samples[last] - samples[0]) / 2.0 / median.max(f64::MIN_POSITIVE) }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} ±{:.0}%", figure(self.median), self.spread * 100.0))
    }
}

/// The geometric mean of ratios from paired runs, with its 95% confidence interval.
#[derive(Clone, Copy)]
pub struct Ratio {
    pub mean: f64,
    /// The interval's ends are the mean divided and multiplied by this.
    pub factor: f64,
}

impl Ratio {
    /// It takes three ratios or more.
    pub fn of(ratios: impl IntoIterator<Item = f64>) -> Self {
        let logs: Vec<f64> = ratios.into_iter().map(f64::ln).collect();
        let (count, freedom) = (logs.len() as f64, logs.len() as f64 - 1.0);
        let mean = logs.iter().sum::<f64>() / count;
        let variance = logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>() / freedom;
        // Student's t, by the first terms of its Cornish-Fisher expansion.
        let t = 1.96 + 2.37 / freedom + 2.82 / freedom.powi(2) + 2.56 / freedom.powi(3);
        Self { mean: mean.exp(), factor: (t * (variance / count).sqrt()).exp() }
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mean, factor } = self;
        f.pad(&format!("{mean:.2} ({:.2} to {:.2})", mean / factor, mean * factor))
    }
}

/// A size, rounded down to a whole unit.
pub fn size(bytes: usize) -> String {
    match bytes.checked_ilog2() {
        Some(20..) => format!("{} MiB", bytes >> 20),
        Some(10..) => format!("{} KiB", bytes >> 10),
        _ => format!("{bytes} B"),
    }
}

/// Three significant digits, or all those before the point.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

pub fn geometric_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let logs: Vec<f64> = values.into_iter().map(f64::ln).collect();
    (logs.iter().sum::<f64>() / logs.len() as f64).exp()
}

/// Prints one row of a Markdown table.
pub fn row(name: &str, cells: impl IntoIterator<Item = String>) {
    let cells: String = cells.into_iter().map(|cell| format!(" {cell:>12} |")).collect();
    println!("| {name:<27} |{cells}");
}

/// Prints the head of a Markdown table.
pub fn head(name: &str, columns: &[&str]) {
    row(name, columns.iter().map(|&column| column.into()));
    row("---", columns.iter().map(|_| "---:".into()));
}
