//! The tables: which rows each has, and who runs them.

use peers::size;
use testkit::trace::RECORDED;

use crate::{
    host::{self, Workload},
    special,
};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Runs in a child process for the named allocator. Its first number is the row's figure.
type Measure = Box<dyn Fn(&str) -> Vec<f64>>;

pub struct Row {
    pub name: String,
    pub measure: Measure,
}

pub struct Table {
    pub id: &'static str,
    pub title: &'static str,
    /// The forms of tensorpool that are measured.
    pub ours: &'static [&'static str],
    pub peers: &'static [&'static str],
    /// Whether the figures are times, which depend on the build and are divided by the best peer's.
    pub timed: bool,
    pub rows: Vec<Row>,
}

impl Table {
    pub fn new(id: &'static str, title: &'static str, rows: impl IntoIterator<Item = Row>) -> Self {
        Self {
            id,
            title,
            ours: &["tensorpool"],
            peers: &host::PEERS,
            timed: true,
            rows: rows.into_iter().collect(),
        }
    }

    pub fn ours(self, ours: &'static [&'static str]) -> Self {
        Self { ours, ..self }
    }

    pub fn among(self, peers: &'static [&'static str]) -> Self {
        Self { peers, ..self }
    }

    fn untimed(self) -> Self {
        Self { timed: false, ..self }
    }
}

pub fn row(name: impl Into<String>, measure: impl Fn(&str) -> Vec<f64> + 'static) -> Row {
    Row { name: name.into(), measure: Box::new(measure) }
}

fn host(name: impl Into<String>, workload: Workload) -> Row {
    row(name, move |allocator| workload.run(allocator))
}

fn on(name: &str, threads: usize) -> String {
    format!("{name}, {threads} thread{}", if threads == 1 { "" } else { "s" })
}

const SIZES: [usize; 5] = [256, 4 * KIB, 64 * KIB, MIB, 16 * MIB];
const BOTH_FACES: [&str; 2] = ["tensorpool", "PoolAlloc"];

fn pairs() -> impl Iterator<Item = Row> {
    [1, 2].into_iter().flat_map(|threads| {
        SIZES.map(|bytes| host(on(&size(bytes), threads), Workload::Pair { bytes, threads }))
    })
}

fn traces(
    counts: &'static [usize],
    workload: fn(&'static str, usize) -> Workload,
) -> impl Iterator<Item = Row> {
    counts.iter().flat_map(move |&threads| {
        RECORDED.map(|trace| host(on(trace, threads), workload(trace, threads)))
    })
}

fn replays() -> impl Iterator<Item = Row> {
    traces(&[1, 2], |trace, threads| Workload::Replay { trace, threads })
}

fn scale(live: usize, max_bytes: usize) -> String {
    format!("{live} live, up to {}", size(max_bytes))
}

fn replacement((live, max_bytes): (usize, usize)) -> Row {
    host(scale(live, max_bytes), Workload::Replace { threads: 1, live, max_bytes })
}

pub fn tables() -> Vec<Table> {
    let hand_off = |bytes| host(format!("hand-off, {}", size(bytes)), Workload::HandOff { bytes });
    let small = [(10, 4 * KIB), (1000, 4 * KIB), (1_000_000, 4 * KIB)];
    // The last is smaller, so that every peer fits in 8 GiB.
    let large = [(256, 4 * MIB), (2560, 4 * MIB), (25_600, MIB)];
    vec![
        Table::new("pair", "Allocate, write a byte, free (ns)", pairs()).ours(&BOTH_FACES),
        Table::new("replay", "Trace replay (ns per allocation)", replays()).ours(&BOTH_FACES),
        Table::new(
            "new",
            "The first ten passes of new threads on a warm pool (ns per allocation)",
            traces(&[1, 2], |trace, threads| Workload::NewThreads { trace, threads }),
        ),
        Table::new(
            "limits",
            "Pairs and traces under a limit of twice their peak (ns)",
            pairs().chain(replays()),
        )
        .ours(&["budget", "idle cap"])
        .among(&["tensorpool"]),
        Table::new(
            "churn",
            "Producer to consumer, and random replacement (ns)",
            [
                hand_off(4 * KIB),
                hand_off(256 * KIB),
                host(
                    on(&scale(256, 4 * MIB), 2),
                    Workload::Replace { threads: 2, live: 256, max_bytes: 4 * MIB },
                ),
            ],
        ),
        Table::new("replace", "Random replacement, once settled (ns)", large.map(replacement))
            .ours(&BOTH_FACES)
            .among(&host::MALLOCS),
        Table::new(
            "unsettled",
            "The first 200,000 random replacements (ns)",
            large.map(|(live, max_bytes)| {
                host(scale(live, max_bytes), Workload::FirstReplacements { live, max_bytes })
            }),
        )
        .ours(&BOTH_FACES)
        .among(&host::MALLOCS),
        Table::new(
            "latency",
            "Random replacement, 99.9th percentile (ns)",
            [8, 64].map(|threads| host(on("16 live each", threads), Workload::Latency { threads })),
        )
        .among(&host::MALLOCS),
        Table::new(
            "footprint",
            "Peak resident ÷ peak live, one worker, two passes",
            traces(&[1], |trace, threads| Workload::Footprint { trace, threads, passes: 2 }),
        )
        .untimed(),
        Table::new(
            "creep",
            "The same after twenty passes",
            traces(&[1], |trace, threads| Workload::Footprint { trace, threads, passes: 20 }),
        )
        .among(&[])
        .untimed(),
        Table::new(
            "workers",
            "Peak resident ÷ peak live, four workers, two passes",
            traces(&[4], |trace, threads| Workload::Footprint { trace, threads, passes: 2 }),
        )
        .among(&["glibc", "mimalloc", "jemalloc"])
        .untimed(),
        Table::new(
            "stealing",
            "Peak resident ÷ peak live, four workers that take one job's steps at random",
            RECORDED.map(|trace| host(trace, Workload::Stealing { trace })),
        )
        .among(&["glibc", "mimalloc", "jemalloc"])
        .untimed(),
        Table::new(
            "cold",
            "Trace replay writing every page, from a cold start (µs per allocation)",
            RECORDED.map(|trace| host(trace, Workload::Cold { trace, after_trim: false })),
        )
        .ours(&["tensorpool", "limit"]),
        Table::new(
            "trimmed",
            "The same after a pass and a trim (µs per allocation)",
            RECORDED.map(|trace| host(trace, Workload::Cold { trace, after_trim: true })),
        )
        // snmalloc has no trim.
        .among(&["glibc", "mimalloc", "jemalloc", "zeropool", "mutex lists"])
        .ours(&["tensorpool", "limit"]),
        Table::new("accounts", "Pairs through a child or a quota (ns)", pairs())
            .ours(&["child", "quota"])
            .among(&["tensorpool"]),
        Table::new(
            "jobs",
            "Traces through one child or quota (ns per allocation)",
            traces(&[2], |trace, threads| Workload::Replay { trace, threads }),
        )
        .ours(&["child", "quota"])
        .among(&["tensorpool"]),
        Table::new(
            "tenant",
            "Allocated, filled and freed by a lone tenant (ns)",
            SIZES.map(|bytes| row(size(bytes), move |allocator| special::filled(allocator, bytes))),
        )
        .ours(&["child", "quota"])
        .among(&["tensorpool"]),
        Table::new(
            "request",
            "A child or a quota for each request (ns)",
            [row("with one buffer", special::per_request)],
        )
        .ours(&["child", "quota"])
        .among(&[]),
        Table::new(
            "growing",
            "Growing to 256 MiB in steps of 4 KiB (ms)",
            [(1, "one buffer"), (8, "eight side by side")].map(|(count, name)| {
                row(name, move |allocator| special::growing(allocator, count))
            }),
        )
        .ours(&["tensorpool", "quota"])
        .among(&["glibc Vec"]),
        Table::new("small", "Random replacement of small buffers (ns)", small.map(replacement)),
        Table::new(
            "zeroed",
            "Zeroed, written and freed (ns)",
            SIZES.map(|bytes| row(size(bytes), move |allocator| special::zeroed(allocator, bytes))),
        )
        .among(&["vec!", "whisper-apr"]),
        Table::new(
            "blocks",
            "BlockPool claim and free (ns)",
            [1, 2].map(|threads| {
                row(on("1024 blocks", threads), move |allocator| {
                    special::blocks(allocator, threads)
                })
            }),
        )
        .among(&["ArrayQueue", "mutex Vec"]),
        Table::new(
            "metadata",
            "Metadata (% of reserved bytes)",
            small.into_iter().chain(large).map(|(live, max_bytes)| {
                row(scale(live, max_bytes), move |_| special::metadata(live, max_bytes))
            }),
        )
        .among(&[])
        .untimed(),
        Table::new(
            "columns",
            "Walking columns across buffers (ms)",
            [65_536, 65_537]
                .map(|len| host(format!("1000 × {len} floats"), Workload::Columns { len })),
        )
        .among(&["glibc"]),
        Table::new(
            "create",
            "Making and dropping a pool (ns)",
            [("unused", false), ("with one buffer", true)]
                .map(|(name, used)| row(name, move |allocator| special::create(allocator, used))),
        )
        .among(&["zeropool"]),
    ]
}
