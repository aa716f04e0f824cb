//! The tables: which rows each has, who runs them, and its target.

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

/// What a table's last column shows, and what a target applies to.
#[derive(Clone, Copy, PartialEq)]
pub enum Score {
    OverBestPeer,
    OverFirstPeer,
    /// Our figure itself.
    Own,
}

pub struct Table {
    pub id: &'static str,
    pub title: &'static str,
    /// tensorpool comes first.
    pub allocators: &'static [&'static str],
    pub score: Score,
    pub max_mean: Option<f64>,
    pub max_each: Option<f64>,
    pub rows: Vec<Row>,
}

impl Table {
    pub fn new(id: &'static str, title: &'static str, rows: impl IntoIterator<Item = Row>) -> Self {
        let (allocators, rows) = (&host::ALLOCATORS, rows.into_iter().collect());
        Self {
            id,
            title,
            allocators,
            score: Score::OverBestPeer,
            max_mean: None,
            max_each: None,
            rows,
        }
    }

    pub fn among(self, allocators: &'static [&'static str], score: Score) -> Self {
        Self { allocators, score, ..self }
    }

    pub fn target(
        self,
        max_mean: impl Into<Option<f64>>,
        max_each: impl Into<Option<f64>>,
    ) -> Self {
        Self { max_mean: max_mean.into(), max_each: max_each.into(), ..self }
    }
}

pub fn row(name: impl Into<String>, measure: impl Fn(&str) -> Vec<f64> + 'static) -> Row {
    Row { name: name.into(), measure: Box::new(measure) }
}

fn host(name: impl Into<String>, workload: Workload) -> Row {
    row(name, move |allocator| workload.run(allocator))
}

pub fn size(bytes: usize) -> String {
    match bytes {
        MIB.. => format!("{} MiB", bytes / MIB),
        KIB.. => format!("{} KiB", bytes / KIB),
        _ => format!("{bytes} B"),
    }
}

fn on(name: &str, threads: usize) -> String {
    format!("{name}, {threads} thread{}", if threads == 1 { "" } else { "s" })
}

pub fn tables() -> Vec<Table> {
    let sizes = [256, 4 * KIB, 64 * KIB, MIB, 16 * MIB];
    let pairs = [1, 2].map(|threads| {
        sizes.map(|bytes| host(on(&size(bytes), threads), Workload::Pair { bytes, threads }))
    });
    let traces = |counts: [usize; 2], workload: fn(&'static str, usize) -> Workload| {
        let rows = counts.map(|threads| {
            RECORDED.map(|trace| host(on(trace, threads), workload(trace, threads)))
        });
        rows.into_iter().flatten()
    };
    let replace = |name: &str, threads, live, max_bytes| {
        host(name, Workload::Replace { threads, live, max_bytes })
    };
    let hand_off = |bytes| host(format!("hand-off, {}", size(bytes)), Workload::HandOff { bytes });
    let scales =
        [(10, 4 * KIB), (1000, 4 * KIB), (1_000_000, 4 * KIB), (256, 4 * MIB), (2560, 4 * MIB)];
    let scale = |live, max_bytes| format!("{live} live, up to {}", size(max_bytes));
    vec![
        Table::new("pair", "Allocate, write a byte, free (ns)", pairs.into_iter().flatten())
            .target(0.9, 1.15),
        Table::new(
            "replay",
            "Trace replay (ns per allocation)",
            traces([1, 2], |trace, threads| Workload::Replay { trace, threads }),
        )
        .target(0.8, 1.25),
        Table::new(
            "cold",
            "Trace replay writing every page, from a cold start (µs per allocation)",
            RECORDED.map(|trace| host(trace, Workload::Cold { trace, backed: false })),
        )
        .target(0.5, 1.0),
        Table::new(
            "backed",
            "The same, when the machine's free memory has just been in use (µs per allocation)",
            RECORDED.map(|trace| host(trace, Workload::Cold { trace, backed: true })),
        ),
        Table::new(
            "churn",
            "Producer to consumer, and random replacement (ns)",
            [
                hand_off(4 * KIB),
                hand_off(256 * KIB),
                replace("replacement, 2 threads", 2, 256, 4 * MIB),
            ],
        )
        .target(1.0, None),
        Table::new(
            "footprint",
            "Peak resident ÷ peak live",
            traces([1, 4], |trace, threads| Workload::Footprint { trace, threads }),
        )
        .among(&host::ALLOCATORS, Score::Own)
        .target(1.25, 1.4),
        Table::new(
            "zeroed",
            "Zeroed, written and freed (ns)",
            sizes.map(|bytes| row(size(bytes), move |allocator| special::zeroed(allocator, bytes))),
        )
        .among(&special::ZEROED, Score::OverBestPeer)
        .target(None, 1.0),
        Table::new(
            "blocks",
            "BlockPool claim and free (ns)",
            [1, 2].map(|threads| {
                row(on("1024 blocks", threads), move |allocator| {
                    special::blocks(allocator, threads)
                })
            }),
        )
        .among(&special::BLOCKS, Score::OverFirstPeer)
        .target(None, 1.1),
        Table::new(
            "latency",
            "Random replacement, 99.9th percentile (ns)",
            [8, 64].map(|threads| host(on("16 live each", threads), Workload::Latency { threads })),
        ),
        Table::new(
            "scale",
            "Random replacement as the pool grows (ns)",
            scales.map(|(live, max_bytes)| replace(&scale(live, max_bytes), 1, live, max_bytes)),
        ),
        Table::new(
            "metadata",
            "Metadata (% of reserved bytes)",
            scales.map(|(live, max_bytes)| {
                row(scale(live, max_bytes), move |_| special::metadata(live, max_bytes))
            }),
        )
        .among(&["tensorpool"], Score::Own),
        Table::new(
            "columns",
            "Walking columns across buffers (ms)",
            [host("1000 × 65,537 floats", Workload::Columns)],
        )
        .among(&["tensorpool", "glibc"], Score::OverBestPeer)
        .target(None, 1.0),
        Table::new(
            "create",
            "Making and dropping a pool (ns)",
            [("unused", false), ("with one buffer", true)]
                .map(|(name, used)| row(name, move |allocator| special::create(allocator, used))),
        )
        .among(&special::POOLS, Score::OverBestPeer),
    ]
}
