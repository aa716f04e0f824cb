//! Every number that could be tuned, each with the workload that fails without it.
//!
//! The loom models run on tiny values, so that a few operations reach every limit.

use std::time::Duration;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

// ---- Blocks and slabs ----

/// The page size where the storage calls for no other. It is that of the common systems.
pub(crate) const PAGE_BYTES: u64 = if cfg!(loom) { 128 } else { 4 * KIB };

/// The largest block. A growing KV cache passes through every larger size once, and would leave idle blocks in
/// each of those classes.
pub(crate) const BLOCK_BYTES: u64 = if cfg!(loom) { 512 } else { 64 * KIB };

/// A slab of the root has this many blocks, if they fit in [`SLAB_PAGES`]. With fewer blocks, a slab's record
/// is a large share of a slab of tiny ones. With more pages, a few survivors of a burst pin most of its memory.
pub(crate) const SLAB_BLOCKS: u64 = if cfg!(loom) { 2 } else { 64 };
pub(crate) const SLAB_PAGES: u64 = 8;

/// What a pool of `reserved_bytes` commits past a new slab, for the next ones. With nothing, growing in small
/// buffers takes twice the storage calls, and is slower than under glibc.
pub(crate) fn slab_commit_ahead_bytes(reserved_bytes: u64) -> u64 {
    (reserved_bytes / 64).min(512 * KIB)
}

// ---- Thread caches ----

/// The most that a thread keeps of one size class. With no bound, a thread that only frees hoards all that
/// another allocates. With less, the bursts of a training step overflow to the slabs.
pub(crate) const BIN_BYTES: u64 = 256 * KIB;
pub(crate) const BIN_BLOCKS: u64 = if cfg!(loom) { 2 } else { 256 };

/// The most that all bins of a pool keep: a sixth of the pool or 8 MiB, and at most a quarter of the budget or
/// the idle cap. With no bound, 32 threads that use many classes keep eight times what they have live. With
/// less, one thread's training step overflows its bins.
pub(crate) fn bins_bytes(reserved_bytes: u64, limit_bytes: u64) -> u64 {
    let share_of_the_limit = if cfg!(loom) { limit_bytes } else { limit_bytes / 4 };
    (reserved_bytes / 6).max(8 * MIB).min(share_of_the_limit)
}

/// How many runs of about the right size a search compares. One is too few to find the exact fit that a
/// repeating trace has left, and all would be slow among thousands.
pub(crate) const BEST_FIT_CANDIDATES: usize = 4;

/// Once a cache has had this many runs, which is more than a processor's cache has ways, a buffer that fills
/// its pages gets one more for cache colouring. Otherwise reading one element of each is several times as slow.
pub(crate) const UNPADDED_RUNS: usize = 24;

/// How long each operation protects a thread's cache from being flushed to spare the pool from growing. With a
/// fiftieth of this, four workers that replay a server's trace take each other's runs for ever, and spend three
/// times as long in page faults.
pub(crate) const GRACE_PER_OPERATION: Duration = Duration::from_millis(1);
/// The longest grace period. With less, one of 64 threads on two cores loses its cache while it waits for its
/// turn. With more, a pool grows for longer beside a thread that has gone to sleep.
pub(crate) const MAX_GRACE: Duration = Duration::from_millis(200);

/// After other threads have freed N bytes of a thread's runs, that thread flushes all caches before each of
/// its next 8N bytes of growth. Without this, a pipeline whose sizes drift reserves several times its live
/// bytes. If it never wore off, one stray buffer would make workers keep taking each other's runs.
pub(crate) const REMOTE_FREE_FACTOR: u64 = 8;

/// How often a request at a limit yields and tries again while other threads are in its way. With more threads
/// than cores, some are always preempted in the middle of an operation.
pub(crate) const RETRIES: u32 = if cfg!(loom) { 1 } else { 32 };

// ---- Segments ----

/// Threads grow in this many separate sets of segments. Those that share one interleave their runs, which then
/// do not coalesce. One for each of thousands of threads would exhaust the address space.
pub(crate) const ARENAS: u32 = if cfg!(loom) { 4 } else { 16 };

/// The size of the next segment of an arena whose segments have `arena_bytes`.
///
/// Runs coalesce only within a segment, so one that is committed on demand is large. All of a fully committed
/// one counts, so it adds a sixteenth: with a quarter, a small model on a GPU reserves three times its live
/// bytes. Slabs start small, since many programs have few.
pub(crate) fn next_segment_bytes(
    arena_bytes: u64,
    commits_on_demand: bool,
    for_slabs: bool,
) -> u64 {
    let large_bytes = if usize::BITS < 64 { 16 * MIB } else { 256 * MIB };
    match (commits_on_demand, for_slabs) {
        (true, false) => arena_bytes.saturating_mul(16).clamp(large_bytes, 16 * large_bytes),
        (true, true) => arena_bytes.saturating_mul(4).clamp(4 * MIB, large_bytes),
        (false, false) => (arena_bytes / 16).clamp(MIB, 256 * MIB),
        (false, true) => (arena_bytes / 4).clamp(512 * KIB, 256 * MIB),
    }
}

/// A limit holds at least this many fully committed segments. With one, a GPU's output could not lie apart
/// from its inputs.
pub(crate) const MIN_SEGMENTS_PER_LIMIT: u64 = 4;

/// A segment that is committed on demand spans at most this many budgets. Otherwise each of many small pools
/// would reserve 256 MiB of addresses.
pub(crate) const ADDRESS_BYTES_PER_BUDGET_BYTE: u64 = 4;

/// Under `ulimit -v` a segment is at most this fraction of the limit, unless a request needs more. Otherwise
/// the addresses that the arenas have not used leave no room for a thread's stack.
pub(crate) const MIN_SEGMENTS_PER_ADDRESS_LIMIT: u64 = 32;

/// Under such a limit, a trim unmaps free runs from this size up. Each splits a mapping in two, and a process
/// may have only some tens of thousands.
pub(crate) const MIN_UNMAP_BYTES: u64 = 2 * MIB;

// ---- Giving memory back ----

/// The retention rule: a pool reserves at most a third more than it has needed. With no bound, holes that are
/// too small for the next request add up to any size. With a lower one, a loop over batches of random shapes
/// releases pages and faults them in again on every pass.
pub(crate) fn most_to_reserve(needed_bytes: u64) -> u64 {
    needed_bytes.saturating_add(needed_bytes / 100 * 33)
}

/// The most that one thread claims at a time in order to decommit it. While it holds more, requests at the
/// budget are refused.
pub(crate) fn decommit_step_bytes(max_bytes: u64) -> u64 {
    (max_bytes / 16).clamp(1, 32 * MIB)
}

/// The shortest period of a pool's timer, which would otherwise spin for a period of zero.
pub(crate) const LEAST_PERIOD: Duration = Duration::from_millis(1);

// ---- Accounts ----

/// How deep quotas and minimums nest. A charge that overflows them all takes a stack frame for each.
pub(crate) const MAX_PREPAID_DEPTH: u32 = 256;

/// The least by which a buffer grows its quota. With nothing to spare, all requests stop at the moment that the budget
/// is full, and an overloaded server's delays are eight times as long. With an eighth, they are half as long again.
pub(crate) fn quota_step_bytes(size_bytes: u64) -> u64 {
    size_bytes / 16
}

// ---- Bookkeeping under a budget ----

/// The bookkeeping that a pool may have beside its budget. With none, a budget could never be filled exactly.
pub(crate) fn metadata_allowance_bytes(budget_bytes: u64) -> u64 {
    2 * MIB + budget_bytes / 2048
}

/// The same for a buffer that a quota has promised. With less, a quota could not be filled with buffers of one
/// page, each of which has a record. With more, the process would pass its budget by over 3% and 4 MiB.
pub(crate) fn promised_allowance_bytes(budget_bytes: u64) -> u64 {
    3 * MIB + budget_bytes / 100 * 3
}

/// A quota counts this much bookkeeping from its start, which covers its first slabs. By the time that it needs
/// them, thousands of small quotas could have taken all the budget that might pay for it.
pub(crate) const QUOTA_METADATA_BYTES: u64 = 2 * KIB;

/// Bookkeeping is charged and freed in steps of this size. With less, small buffers make a system call for each
/// slab. A pool can be one step over its allowance for each thread that is allocating.
pub(crate) const METADATA_STEP_BYTES: u64 = 64 * KIB;

/// A thread cache with no more bookkeeping than this is not shrunk, since it would keep most of that anyway. With
/// more, a few hundred idle threads could keep a quota from getting the whole budget.
pub(crate) const KEPT_CACHE_METADATA_BYTES: u64 = 2 * KIB;

/// Threads beyond this many get no cache: 256 under a budget of 64 MiB. Otherwise their states, of 8 KiB each,
/// would pass the bound on resident memory.
pub(crate) fn max_thread_caches(budget_bytes: u64) -> u64 {
    (MIB + budget_bytes / 64) / (8 * KIB)
}

/// A pool keeps the states of this many exited threads, whose caches new threads take over. With thousands,
/// `stats` is as slow as it was while they ran.
pub(crate) const KEPT_EXITED_THREADS: usize = 16;

// ---- Huge pages ----

/// Memory is judged in steps of this many pages, and is *dense* up to the first that is not mostly resident.
/// One step is the smallest sample. With fewer pages, the header of an empty table would pass for dense.
pub(crate) const DENSE_STEP_PAGES: usize = 64;

/// Linux shows only whether a page that is touched takes a fault, so one in this many stands for the rest. With
/// an even number, a table that has every other page written would pass for dense.
pub(crate) const PROBE_STRIDE_PAGES: usize = 21;

/// The same, after the first step of a sample. Each probe is three system calls, so at the shorter stride a
/// verdict would add several percent to the time that the sample took to fault in.
pub(crate) const LONG_PROBE_STRIDE_PAGES: usize = 127;

/// A segment has this much in small pages before its first huge page. Without it, a tiny pool would take a whole one,
/// and a larger one would have no first sample.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) const SMALL_START_BYTES: u64 = MIB;

/// The most huge pages that an arena gets between samples, and so can waste: 56 MiB, or a tenth of the pool.
/// With more, a sparse table that follows dense buffers takes over 64 MiB more than it would from `malloc`. With
/// less, more memory faults in as small pages, which is ten times as slow.
pub(crate) fn max_huge_allowance_bytes(reserved_bytes: u64) -> u64 {
    (56 * MIB).max(reserved_bytes / DENSE_BYTES_PER_ALLOWANCE_BYTE)
}
/// Each 10 MiB that is found dense earns 1 MiB of allowance. Otherwise an arena that has met one sparse table
/// would never get its allowance back.
pub(crate) const DENSE_BYTES_PER_ALLOWANCE_BYTE: u64 = 10;

/// With less allowance left than this, a request's last pages stay small, as a sample. Otherwise a large request
/// after many small ones would find none left.
pub(crate) const LOW_ALLOWANCE_BYTES: u64 = 16 * MIB;

/// How far a pool may pass the retention rule to complete a huge page. One that has holes grows right at that
/// bound, so with nothing, a model's first pass takes two to seven times the page faults.
pub(crate) const HUGE_AHEAD_SLACK_BYTES: u64 = 2 * MIB;

/// The most that is committed to complete a huge page, after a growing buffer of `bytes` or under an idle cap of
/// as many. With more, each of a hundred small caches would keep megabytes that it never uses.
pub(crate) fn max_huge_ahead_bytes(bytes: u64) -> u64 {
    bytes / 4
}

/// From this size up, a vector that is full grows in huge pages. Where they are 2 MiB, the one in which its
/// contents end wastes at most an eighth.
pub(crate) const HUGE_VECTOR_BYTES: u64 = 16 * MIB;

// ---- Buffers that grow ----

/// The capacity that a large buffer asks for when it needs `bytes`: a quarter more, with its rounding. With
/// none to spare, growing in small steps takes quadratic time.
pub(crate) fn roomy_bytes(bytes: u64, page_bytes: u64) -> u64 {
    bytes.max(bytes.saturating_add(bytes / 4).saturating_sub(2 * page_bytes) & !(page_bytes - 1))
}

/// A buffer that grows from this size up moves its pages to a segment of its own. Without that, doubling
/// vectors take half as much memory again. Smaller ones are cheap to copy, and thousands of them would use up
/// the process's mappings.
pub(crate) const REMAP_BYTES: u64 = 4 * MIB;

/// A buffer in a quota has no capacity to spare, so it gets such a segment from this size up. With more, two
/// caches that grow side by side spend most of their time copying.
pub(crate) const QUOTA_REMAP_BYTES: u64 = 256 * KIB;

/// It does so only while the pool has fewer segments than this. Each takes two of the process's mappings, of
/// which Linux allows 65,530.
pub(crate) const MANY_SEGMENTS: u64 = 4096;

/// The idle pages of such a segment serve only requests for at least this fraction of it. Otherwise a loop that
/// grows a buffer and keeps a small copy pins one more segment in each round, until the process has no mappings left.
pub(crate) const DEDICATED_SHARE: u32 = 64;

/// The addresses that such a segment has to spare. With none, each small step of growth makes a new segment.
pub(crate) fn spare_address_bytes(bytes: u64, address_space_is_short: bool) -> u64 {
    if address_space_is_short || usize::BITS < 64 { bytes / 2 } else { (3 * bytes).max(16 * MIB) }
}

/// A buffer that grows by this much first asks whether the system has as much. Otherwise a refused request for
/// 200 GiB leaves 50 MiB of bookkeeping behind.
pub(crate) const VAST_GROWTH_BYTES: u64 = 1024 * MIB;

/// A large copy releases its source in steps of this size, which is the smallest huge page. Otherwise a growing
/// vector is resident twice.
pub(crate) const COPY_STEP_BYTES: usize = 2 << 20;

/// The step where the budget has no room for that one. Each thread that is copying passes the budget by this
/// much, so with 2 MiB, a few dozen would pass it by more than a container allows for.
pub(crate) const TIGHT_COPY_STEP_BYTES: usize = 16 << 10;

// ---- The global allocator ----

/// `PoolAlloc` serves allocations from this size up. Smaller ones would waste too much of their last page, and the
/// inner allocator seldom returns their pages to the system anyway.
pub(crate) const POOLED_BYTES: usize = 64 << 10;

/// In an account it serves, and so charges, those from this size up. From [`POOLED_BYTES`], an Arrow job would be
/// charged for as little as half of its peak.
pub(crate) const CHARGED_BYTES: usize = 4 << 10;

/// `PoolAlloc` releases what has gone unused for this long. Sooner, a program that pauses between batches would
/// fault its memory in again for each.
pub(crate) const DECAY_PERIOD: Duration = Duration::from_secs(1);

/// A call that ends a silence of this long may be the first of a new batch, so a release that is due waits as
/// long again.
pub(crate) const SILENCE: Duration = Duration::from_millis(200);

/// A busy thread polls the clock once in this many allocations. A poll costs half as much as a small
/// allocation. With more calls between polls, a program that turns quiet keeps its peak for long.
pub(crate) const CALLS_PER_POLL: u32 = 16;

/// A thread reports what it has of the inner allocator in steps of this size. With less, threads keep writing
/// one shared cache line.
pub(crate) const INNER_STEP_BYTES: usize = 1 << 20;

/// Whether the inner allocator has enough live for `PoolAlloc` to make way. Never, and a program that goes from
/// large buffers to small ones holds both peaks. Always, and a model's small tensors cost page faults on
/// every pass.
pub(crate) fn is_inner_large(inner_bytes: u64, reserved_bytes: u64) -> bool {
    inner_bytes > (reserved_bytes / 4).max(16 * MIB)
}

/// From this size up, glibc never reuses an allocation's pages. So as not to hold more than it would,
/// `PoolAlloc` remaps such an allocation rather than copy it, and keeps only the dense part of one that is freed.
pub(crate) const GIANT_BYTES: u64 = 32 * MIB;

// ---- wgpu ----

/// While the pool can grow, an intermediate goes in no segment of more than this many times its own size, or
/// the usual size. It would keep all of that segment from the large output that comes next.
#[cfg(any(feature = "wgpu-30", feature = "wgpu-31", loom))]
pub(crate) const OVERSIZED: u64 = 2;

/// How many of the tensors that an encoder holds it polls for each intermediate, to find memory to reuse.
/// Polling all would be slow in a training step, where thousands are alive.
#[cfg(any(feature = "wgpu-30", feature = "wgpu-31"))]
pub(crate) const POLLS_FOR_REUSE: usize = 128;
