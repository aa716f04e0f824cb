//! Where a pool's memory is, by size, by child and by segment.

use std::{cmp::Reverse, collections::BTreeMap, fmt, ops::Range};

use super::stats::{Size, Stats};
use crate::{
    pages::{PageState, SegmentView},
    pool::{AccountView, Views},
};

/// The width of a segment's occupancy map.
const MAP_CELLS: u64 = 32;
/// The most rows that print of the large buffers, of the children, and of the quotas.
const MAX_ROWS: usize = 12;

/// Where a pool's memory is. It prints as tables, with an occupancy map of each segment.
///
/// A snapshot of a child or a quota has only its own buffers, and those of the accounts below it.
///
/// Live bytes in classes and segments include padding. The figures are exact when no thread is using
/// the pool. Taking one waits for threads that are in the middle of an operation.
///
/// ```
/// let pool = tensorpool::Pool::new();
/// let held = (pool.zeroed(1000)?, pool.zeroed(1 << 20)?);
/// let snapshot = pool.snapshot();
/// assert_eq!(snapshot.classes[0].live_blocks, 1);
/// assert_eq!(snapshot.segments[1].live_bytes, 4 << 20);
/// println!("{snapshot}");
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// The size classes that have slabs, smallest first. Larger buffers are in no class.
    pub classes: Vec<ClassSnapshot>,
    /// The live buffers that are in no class, by size. The size with the most bytes in all is first.
    pub large: Vec<LargeSnapshot>,
    /// The children that have a handle or a buffer. The one with the most live bytes is first.
    pub children: Vec<ChildSnapshot>,
    /// The quotas that have a handle, the largest first.
    pub quotas: Vec<QuotaSnapshot>,
    /// The segments held from the storage. Tenants share those, so a child or a quota lists none.
    pub segments: Vec<SegmentSnapshot>,
}

/// The large buffers of one size in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LargeSnapshot {
    /// The bytes that each asked for.
    pub buffer_bytes: u64,
    /// How many are live.
    pub live_buffers: u64,
}

/// One child in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChildSnapshot {
    /// Its name after those of its ancestors, such as `tenant-a/request-7`.
    pub name: String,
    /// Its minimum.
    pub min_bytes: u64,
    /// Its cap.
    pub max_bytes: u64,
    /// Its counters, with its quotas and children.
    pub stats: Stats,
}

/// One quota in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QuotaSnapshot {
    /// The name of the child that it belongs to. It is empty for a quota of the pool itself.
    pub tenant: String,
    /// What it has been granted.
    pub size_bytes: u64,
    /// What it can grow to.
    pub max_bytes: u64,
    /// Its counters. `reserved_bytes` is what its buffers use, and `waiting_quotas` shows whether it waits to grow.
    pub stats: Stats,
}

/// One size class in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClassSnapshot {
    /// The size of the class's blocks.
    pub block_bytes: u64,
    /// The number of its slabs.
    pub slabs: u64,
    /// Blocks in use.
    pub live_blocks: u64,
    /// The bytes of its slabs that are not in use.
    pub idle_bytes: u64,
}

/// One segment in a [`Snapshot`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SegmentSnapshot {
    /// The segment's length. On the host, most of it is only address space.
    pub bytes: u64,
    /// Bytes in use.
    pub live_bytes: u64,
    /// Bytes that are reserved and not in use.
    pub idle_bytes: u64,
    /// The largest buffer that the segment's idle pages could serve.
    pub largest_free_run_bytes: u64,
    map: String,
}

impl Snapshot {
    pub(crate) fn new(views: Views) -> Self {
        let Views { segments, slabs, mut runs, children, quotas } = views;
        runs.sort_unstable();
        let mut large: Vec<_> = (runs.chunk_by(u64::eq))
            .map(|same| LargeSnapshot { buffer_bytes: same[0], live_buffers: same.len() as u64 })
            .collect();
        large.sort_by_key(|size| Reverse(size.buffer_bytes * size.live_buffers));
        let mut children: Vec<_> = (children.into_iter())
            .map(|AccountView { path, prepaid_bytes, max_bytes, readings }| ChildSnapshot {
                name: path,
                min_bytes: prepaid_bytes,
                max_bytes,
                stats: Stats::new(readings),
            })
            .collect();
        children.sort_by_key(|child| Reverse(child.stats.live_bytes));
        let mut quotas: Vec<_> = (quotas.into_iter())
            .map(|AccountView { path, prepaid_bytes, max_bytes, readings }| QuotaSnapshot {
                tenant: path,
                size_bytes: prepaid_bytes,
                max_bytes,
                stats: Stats::new(readings),
            })
            .collect();
        quotas.sort_by_key(|quota| Reverse(quota.size_bytes));

        let mut classes = BTreeMap::<u64, ClassSnapshot>::new();
        let mut idle_in_slabs = BTreeMap::<u32, u64>::new();
        for slab in slabs {
            let class = classes.entry(slab.block_bytes).or_insert(ClassSnapshot {
                block_bytes: slab.block_bytes,
                slabs: 0,
                live_blocks: 0,
                idle_bytes: 0,
            });
            let idle_bytes = slab.bytes.saturating_sub(slab.live_blocks * slab.block_bytes);
            class.slabs += 1;
            class.live_blocks += slab.live_blocks;
            class.idle_bytes += idle_bytes;
            *idle_in_slabs.entry(slab.segment).or_default() += idle_bytes;
        }
        let segments = segments.into_iter().map(|view| {
            SegmentSnapshot::new(&view, idle_in_slabs.get(&view.id).copied().unwrap_or(0))
        });
        Self {
            segments: segments.collect(),
            classes: classes.into_values().collect(),
            large,
            children,
            quotas,
        }
    }

    fn print_large(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n{:>10} {:>10} {:>10}", "size", "buffers", "live")?;
        let (shown, others) = self.large.split_at(self.large.len().min(MAX_ROWS));
        let rows = shown.chunks(1).map(|size| (Size(size[0].buffer_bytes).to_string(), size));
        for (name, sizes) in rows.chain((!others.is_empty()).then(|| ("others".into(), others))) {
            let count: u64 = sizes.iter().map(|size| size.live_buffers).sum();
            let live = Size(sizes.iter().map(|size| size.live_buffers * size.buffer_bytes).sum());
            writeln!(f, "{name:>10} {count:>10} {live:>10}")?;
        }
        Ok(())
    }

    fn print_children(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        print_heading(f, &["minimum", "cap", "buffers", "live", "quotas", "waiting", "for"])?;
        writeln!(f, " child")?;
        for ChildSnapshot { name, min_bytes, max_bytes, stats } in
            self.children.iter().take(MAX_ROWS)
        {
            let [minimum, cap, live, quotas] =
                [*min_bytes, *max_bytes, stats.live_bytes, stats.set_aside_bytes].map(Size);
            write!(
                f,
                "{minimum:>10} {cap:>10} {:>10} {live:>10} {quotas:>10} ",
                stats.live_buffers
            )?;
            writeln!(f, "{:>10} {:>10.1?}  {name}", stats.waiting_quotas, stats.longest_wait)?;
        }
        print_remainder(f, self.children.len())
    }

    fn print_quotas(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        print_heading(f, &["granted", "maximum", "used", "waiting", "for"])?;
        writeln!(f, " quota of")?;
        for QuotaSnapshot { tenant, size_bytes, max_bytes, stats } in
            self.quotas.iter().take(MAX_ROWS)
        {
            let [size, maximum, used] = [*size_bytes, *max_bytes, stats.reserved_bytes].map(Size);
            let tenant = if tenant.is_empty() { "the pool" } else { tenant };
            write!(f, "{size:>10} {maximum:>10} {used:>10} ")?;
            writeln!(f, "{:>10} {:>10.1?}  {tenant}", stats.waiting_quotas, stats.longest_wait)?;
        }
        print_remainder(f, self.quotas.len())
    }
}

fn print_heading(f: &mut fmt::Formatter<'_>, columns: &[&str]) -> fmt::Result {
    writeln!(f)?;
    columns.iter().try_for_each(|column| write!(f, "{column:>10} "))
}

/// Ends a table that has printed no more than its first rows.
fn print_remainder(f: &mut fmt::Formatter<'_>, rows: usize) -> fmt::Result {
    match rows.saturating_sub(MAX_ROWS) {
        0 => Ok(()),
        others => writeln!(f, "{:>10} {others} more", "and"),
    }
}

impl SegmentSnapshot {
    fn new(view: &SegmentView, idle_in_slabs: u64) -> Self {
        let all = 0..view.bytes;
        let idle = bytes_in(view, &all, PageState::Idle);
        let taken = view.bytes.saturating_sub(idle + bytes_in(view, &all, PageState::Uncommitted));
        let idle_runs = view.free.iter().filter(|(_, state)| *state == PageState::Idle);
        Self {
            bytes: view.bytes,
            live_bytes: taken.saturating_sub(idle_in_slabs),
            idle_bytes: idle + idle_in_slabs,
            largest_free_run_bytes: idle_runs
                .map(|(run, _)| run.end - run.start)
                .max()
                .unwrap_or(0),
            map: map(view),
        }
    }
}

fn bytes_in(view: &SegmentView, range: &Range<u64>, state: PageState) -> u64 {
    let stretches = view.free.iter().filter(|(_, other)| *other == state);
    stretches
        .map(|(run, _)| run.end.min(range.end).saturating_sub(run.start.max(range.start)))
        .sum()
}

/// Draws the segment up to its last reserved page.
fn map(view: &SegmentView) -> String {
    let tail = view
        .free
        .iter()
        .find(|(run, state)| *state == PageState::Uncommitted && run.end == view.bytes);
    let drawn = tail.map_or(view.bytes, |(run, _)| run.start);
    let cell = |index| {
        let range = drawn * index / MAP_CELLS..drawn * (index + 1) / MAP_CELLS;
        let [idle, uncommitted] =
            [PageState::Idle, PageState::Uncommitted].map(|state| bytes_in(view, &range, state));
        match ((range.end - range.start).saturating_sub(idle + uncommitted), idle, uncommitted) {
            (0, 0, _) => ' ',
            (0, _, _) => '.',
            (_, 0, 0) => '#',
            _ => '+',
        }
    };
    (0..MAP_CELLS).map(cell).collect()
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{:>10} {:>10} {:>10} {:>10} {:>10}",
            "class", "slabs", "blocks", "live", "idle"
        )?;
        for &ClassSnapshot { block_bytes, slabs, live_blocks, idle_bytes } in &self.classes {
            let [class, live, idle] =
                [block_bytes, block_bytes * live_blocks, idle_bytes].map(Size);
            writeln!(f, "{class:>10} {slabs:>10} {live_blocks:>10} {live:>10} {idle:>10}")?;
        }
        if !self.large.is_empty() {
            self.print_large(f)?;
        }
        if !self.children.is_empty() {
            self.print_children(f)?;
        }
        if !self.quotas.is_empty() {
            self.print_quotas(f)?;
        }
        if self.segments.is_empty() {
            return Ok(());
        }
        write!(f, "\n{:>10} {:>10} {:>10} {:>10}", "segment", "live", "idle", "free run")?;
        f.write_str("  pages: # in use, + partly, . idle")?;
        for segment in &self.segments {
            let [bytes, live, idle, run] = [
                segment.bytes,
                segment.live_bytes,
                segment.idle_bytes,
                segment.largest_free_run_bytes,
            ]
            .map(Size);
            write!(f, "\n{bytes:>10} {live:>10} {idle:>10} {run:>10}  [{}]", segment.map)?;
        }
        Ok(())
    }
}
