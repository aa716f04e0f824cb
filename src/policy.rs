//! Every number that could be tuned, with the workload that fails without it.
//!
//! The loom models run on tiny values, so that a few operations reach every limit.

use std::time::Duration;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// The page size where the storage calls for no other: that of the common systems.
pub(crate) const PAGE_BYTES: u64 = if cfg!(loom) { 128 } else { 4 * KIB };

/// The largest block. Above it, a run's rounding to pages is less than a size class's, and idle
/// blocks would strand in classes that nobody asks for again, as a growing KV cache's do.
pub(crate) const BLOCK_BYTES: u64 = if cfg!(loom) { 512 } else { 64 * KIB };

/// A slab has this many blocks, if they fit in [`SLAB_PAGES`]. With fewer, its record is a large
/// share of a slab of tiny blocks. With more pages, a few survivors of a burst pin most of it.
pub(crate) const SLAB_BLOCKS: u64 = if cfg!(loom) { 2 } else { 64 };
pub(crate) const SLAB_PAGES: u64 = 8;

/// The most that a thread keeps of one size class. A thread that only frees would otherwise hoard
/// all that another allocates. With less, the bursts of a training step overflow to the slabs.
pub(crate) const BIN_BYTES: u64 = 256 * KIB;
pub(crate) const BIN_BLOCKS: u64 = if cfg!(loom) { 2 } else { 256 };

/// How many runs of about the right size a search compares. One is too few to find the exact fit
/// that a repeating trace has left, and all would be slow among thousands.
pub(crate) const PROBES: usize = 4;

/// Once a heap has had this many runs, more than a processor's cache has ways, one that fills its
/// pages gets another to stagger its start in. Walking a column is otherwise several times as slow.
pub(crate) const UNSTAGGERED_RUNS: usize = 24;

/// How long each operation keeps a thread's heap from being taken to spare the pool from growing. With
/// a fiftieth of it, four workers that replay a server's trace take each other's runs for ever, and
/// take three times as long in page faults.
pub(crate) const GRACE_PER_OPERATION: Duration = Duration::from_millis(1);
/// The longest grace period. With less, one of 64 on two cores loses its heap while it waits
/// for its turn. With more, a pool grows for longer beside a thread that has gone to sleep.
pub(crate) const MAX_GRACE: Duration = Duration::from_millis(200);

/// How often a request at a limit yields and tries again while other threads are in its way. With
/// more threads than cores, some are always preempted in the middle of an operation.
pub(crate) const RETRIES: u32 = if cfg!(loom) { 1 } else { 32 };

/// Threads grow in this many separate ranges. Those that share one interleave their runs, which
/// then do not coalesce; one for each of thousands would exhaust the address space.
pub(crate) const ZONES: u32 = 16;

/// The retention rule: the most that a pool reserves, given the most that it has needed.
///
/// With no bound, holes that are too small for the next request could add up to any size. With a
/// lower one, a loop over batches of random shapes would release and refault pages on every pass.
pub(crate) fn most_to_reserve(needed_bytes: u64) -> u64 {
    needed_bytes.saturating_add(needed_bytes / 100 * 33)
}

/// The size of the next segment of a zone whose segments have `zone_bytes`.
///
/// Slabs start small, since many programs have few. Address space is cheap, and runs coalesce only
/// within a segment, so lazy segments are large. All of an eager one counts, so it adds a fraction.
pub(crate) fn segment_bytes(zone_bytes: u64, lazy: bool, for_slabs: bool) -> u64 {
    let lazy_bytes = if usize::BITS < 64 { 16 * MIB } else { 256 * MIB };
    match (lazy, for_slabs) {
        (true, false) => zone_bytes.saturating_mul(16).clamp(lazy_bytes, 16 * lazy_bytes),
        (true, true) => zone_bytes.saturating_mul(4).clamp(4 * MIB, lazy_bytes),
        (false, false) => (zone_bytes / 4).clamp(4 * MIB, 256 * MIB),
        (false, true) => (zone_bytes / 4).clamp(2 * MIB, 256 * MIB),
    }
}

/// The most that one thread claims at a time in order to decommit it. Others at the budget would be
/// refused for as long as it held more.
pub(crate) fn decommit_step_bytes(max_bytes: u64) -> u64 {
    (max_bytes / 16).clamp(1, 32 * MIB)
}

/// A limit holds this many eager segments, for outputs apart from their inputs.
pub(crate) const SEGMENTS_IN_A_LIMIT: u64 = 4;

/// `PoolAlloc` releases what has gone unused for this long. Sooner, a program that pauses between
/// batches would fault its memory in again for each.
pub(crate) const DECAY_PERIOD: Duration = Duration::from_secs(1);

/// `PoolAlloc` looks at the clock once in this many calls. A look costs as much as two small
/// allocations, and with more a quiet program would keep its peak for long.
pub(crate) const CALLS_TO_A_LOOK: u32 = 128;

/// A huge page may reach past the memory in use once a segment has this many. Sooner, that adds a
/// tenth to a small model. Never, and a pool that grows in small steps gets no huge pages at all.
#[cfg(unix)]
pub(crate) const HUGE_PAGES_BEFORE_RUNNING_AHEAD: usize = 8;
