//! all-MiniLM-L6-v2 under candle, with each global allocator in a process of its own.
//!
//! usage: minilm [FOLDER] [--runs N]
//!
//! The folder holds `config.json` and `model.safetensors`. Without one, they come from huggingface.co.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    env,
    error::Error,
    ffi::CStr,
    fs,
    hash::{DefaultHasher, Hasher},
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    sync::LazyLock,
    time::Instant,
};

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::bert::{BertModel, Config};
use peers::{Summary, child, head, row};
use testkit::{
    process::{page_faults, status_bytes},
    random::Random,
};

type Failure = Box<dyn Error>;

const USAGE: &str = "usage: minilm [FOLDER] [--runs N]";
const BATCHES: usize = 40;
const CHOICE: &CStr = c"MINILM_ALLOCATOR";

static POOL: tensorpool::PoolAlloc = tensorpool::PoolAlloc::new();
static ALLOCATORS: [(&str, &(dyn GlobalAlloc + Sync)); 4] = [
    ("glibc", &System),
    ("mimalloc", &mimalloc::MiMalloc),
    ("jemalloc", &tikv_jemallocator::Jemalloc),
    ("PoolAlloc", &POOL),
];

static CHOSEN: LazyLock<&(dyn GlobalAlloc + Sync)> = LazyLock::new(|| {
    // SAFETY: nothing changes the environment. `env::var` would allocate.
    let name = unsafe { libc::getenv(CHOICE.as_ptr()).as_ref().map(|name| CStr::from_ptr(name)) };
    let chosen =
        ALLOCATORS.iter().find(|(known, _)| name.map(CStr::to_bytes) == Some(known.as_bytes()));
    chosen.unwrap_or(&ALLOCATORS[0]).1
});

/// One program for all four, so that the code under them is the same to the byte.
struct Chosen;

#[global_allocator]
static ALLOC: Chosen = Chosen;

// SAFETY: every call goes to one and the same allocator, with the caller's promises.
unsafe impl GlobalAlloc for Chosen {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { CHOSEN.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { CHOSEN.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        unsafe { CHOSEN.realloc(start, layout, bytes) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        unsafe { CHOSEN.dealloc(start, layout) }
    }
}

/// Prints the seconds and page faults of the batches, the peak resident MiB, and a hash of the outputs.
fn measure(folder: &Path) -> Result<(), Failure> {
    let config: Config = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
    // SAFETY: nothing changes the file meanwhile.
    let weights = unsafe {
        VarBuilder::from_mmaped_safetensors(
            &[folder.join("model.safetensors")],
            DType::F32,
            &Device::Cpu,
        )
    }?;
    let model = BertModel::load(weights, &config)?;
    // Loading maps the whole file, which would hide the allocators' peaks behind its own.
    fs::write("/proc/self/clear_refs", "5")?;
    let (mut random, mut hash) = (Random(1), DefaultHasher::new());
    let (start, faults) = (Instant::now(), page_faults().ok_or("this needs /proc")?);
    for _ in 0..BATCHES {
        let shape = (1 + random.below(16), 8 + random.below(121));
        let ids: Vec<u32> =
            (0..shape.0 * shape.1).map(|_| random.below(config.vocab_size) as u32).collect();
        let ids = Tensor::from_vec(ids, shape, &Device::Cpu)?;
        let embeddings = model.forward(&ids, &ids.zeros_like()?, None)?.mean(1)?;
        embeddings
            .flatten_all()?
            .to_vec1::<f32>()?
            .iter()
            .for_each(|value| hash.write_u32(value.to_bits()));
    }
    let seconds = start.elapsed().as_secs_f64();
    let (now, peak) = page_faults().zip(status_bytes("VmHWM")).ok_or("this needs /proc")?;
    println!(
        "{seconds} {} {} {}",
        now - faults,
        peak as f64 / f64::from(1 << 20),
        hash.finish() >> 12
    );
    Ok(())
}

/// With curl, because a hub client would double the time that this package takes to build.
fn download() -> Result<PathBuf, Failure> {
    const SOURCE: &str =
        "https://huggingface.co/sentence-transformers/all-MiniLM-L6-v2/resolve/main";
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/all-MiniLM-L6-v2");
    for name in ["config.json", "model.safetensors"] {
        let (partial, url) = (folder.join("partial"), format!("{SOURCE}/{name}"));
        if folder.join(name).exists() {
            continue;
        }
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--location", "--create-dirs", &url, "--output"]).arg(&partial);
        if !curl.status().map_err(|error| format!("curl: {error}"))?.success() {
            return Err(format!("could not download {url}\n{USAGE}").into());
        }
        fs::rename(partial, folder.join(name))?;
    }
    Ok(folder)
}

fn compare(folder: &Path, runs: usize) -> Result<(), Failure> {
    let folder = folder.to_str().ok_or("the folder's name is not UTF-8")?;
    let mut samples = [const { Vec::new() }; 4];
    for _ in 0..runs {
        for ((name, _), samples) in ALLOCATORS.iter().zip(&mut samples) {
            let variable = CHOICE.to_str()?;
            samples.push(child("release", &["child", folder], |command| {
                _ = command.env(variable, name)
            })?);
        }
    }
    if samples.iter().flatten().any(|sample| sample[3] != samples[0][0][3]) {
        return Err("the outputs differ".into());
    }
    let summaries =
        samples.map(|runs| [0, 1, 2].map(|column| Summary::of(runs.iter().map(|run| run[column]))));
    head("", &["seconds", "page faults", "peak MiB"]);
    for ((name, _), summary) in ALLOCATORS.iter().zip(&summaries) {
        row(name, summary.iter().map(Summary::to_string));
    }
    let [glibc, mimalloc, _, ours] = summaries.map(|summary| summary.map(|figure| figure.median));
    println!(
        "\nOutputs are identical. PoolAlloc is {:.2} times as fast as glibc (target 1.15)",
        glibc[0] / ours[0]
    );
    println!("and {:.2} times as fast as mimalloc (target 1).", mimalloc[0] / ours[0]);
    println!("Its peak is {:.2} times glibc's (target 1.05).", ours[2] / glibc[2]);
    Ok(())
}

fn run() -> Result<(), Failure> {
    let args: Vec<String> = env::args().skip(1).collect();
    let (folder, runs) = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["child", folder] => return measure(Path::new(folder)),
        [] => (None, "5"),
        ["--runs", runs] => (None, runs),
        [folder] if !folder.starts_with('-') => (Some(folder), "5"),
        [folder, "--runs", runs] => (Some(folder), runs),
        _ => return Err(USAGE.into()),
    };
    let runs = runs.parse().ok().filter(|&runs| runs > 0).ok_or(USAGE)?;
    compare(&folder.map_or_else(download, |folder| Ok(folder.into()))?, runs)
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::FAILURE
}
