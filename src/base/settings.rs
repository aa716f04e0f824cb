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

/// The most that all bins of a pool keep, given the tighter of the budget and the idle cap.
///
/// With no bound, 32 threads that use many classes keep eight times what they have live, and under a
/// limit they keep taking it from each other. With less, one thread's training step overflows its bins,
/// and among 64 threads more than one request in a thousand is slow.
pub(crate) fn bins_bytes(reserved_bytes: u64, limit_bytes: u64) -> u64 {
    (reserved_bytes / 6).max(8 * MIB).min(limit_bytes / BINS_IN_A_LIMIT)
}
const BINS_IN_A_LIMIT: u64 = if cfg!(loom) { 1 } else { 4 };

/// Whether heaps should give up the credit that they do not use, before pages go back for want of it.
/// Bins are seldom full, so with a lower bound every release would revoke all heaps for nothing.
pub(crate) fn is_credit_wasted(unused_bytes: u64, cap_bytes: u64) -> bool {
    unused_bytes > cap_bytes / 8 + bins_bytes(0, cap_bytes)
}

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
pub(crate) const ARENAS: u32 = if cfg!(loom) { 4 } else { 16 };

/// The retention rule: the most that a pool reserves, given the most that it has needed.
///
/// With no bound, holes that are too small for the next request could add up to any size. With a
/// lower one, a loop over batches of random shapes would release and refault pages on every pass.
pub(crate) fn most_to_reserve(needed_bytes: u64) -> u64 {
    needed_bytes.saturating_add(needed_bytes / 100 * 33)
}

/// The most that a pool reserves whatever its busy threads keep, given the most that it has had live.
///
/// With no bound, a pipeline of 32 threads whose sizes drift reserves six times its live bytes. With a
/// lower one, it keeps releasing pages and faulting them in again.
pub(crate) fn most_for_all_heaps(live_bytes: u64) -> u64 {
    (live_bytes.max(48 * MIB) / 5).saturating_mul(8)
}

/// That bound holds for this many bytes of a thread's growth for each that others have sent back to it.
/// For ever, and one stray buffer would make workers that replay a trace keep taking each other's runs.
pub(crate) const GROWTH_TO_A_POST: u64 = 8;

/// The size at which a growing pool next adds up its live bytes. With a longer step it would miss peaks.
pub(crate) fn next_look_bytes(reserved_bytes: u64) -> u64 {
    reserved_bytes + reserved_bytes / 16
}

/// The size of the next segment of an arena whose segments have `arena_bytes`.
///
/// Slabs start small, since many programs have few. Address space is cheap, and runs coalesce only
/// within a segment, so lazy segments are large. All of an eager one counts, so it adds a fraction:
/// with a quarter, outputs apart from their inputs reserve three times what a small model has live.
pub(crate) fn segment_bytes(arena_bytes: u64, lazy: bool, for_slabs: bool) -> u64 {
    let lazy_bytes = if usize::BITS < 64 { 16 * MIB } else { 256 * MIB };
    match (lazy, for_slabs) {
        (true, false) => arena_bytes.saturating_mul(16).clamp(lazy_bytes, 16 * lazy_bytes),
        (true, true) => arena_bytes.saturating_mul(4).clamp(4 * MIB, lazy_bytes),
        (false, false) => (arena_bytes / 16).clamp(MIB, 256 * MIB),
        (false, true) => (arena_bytes / 4).clamp(512 * KIB, 256 * MIB),
    }
}

/// What a pool of `reserved_bytes` commits beyond a new slab, for the next ones. With none, growing in
/// small buffers takes two system calls for each slab, and is slower than under glibc.
pub(crate) fn slab_lead_bytes(reserved_bytes: u64) -> u64 {
    (reserved_bytes / 64).min(512 * KIB)
}

/// Whether slabs are enough of a pool to take memory from its runs. Otherwise faulting them in costs
/// little, and the few of a model would keep splitting its free space.
pub(crate) fn are_slabs_many(slabs: u64, reserved_bytes: u64) -> bool {
    slabs * SLAB_PAGES * PAGE_BYTES >= reserved_bytes / 8
}

/// How much of its free runs a heap gives up at a time for slabs. With less, a program that goes from
/// large buffers to small ones scatters its slabs.
pub(crate) const SCRAP_BYTES: u64 = 512 * KIB;

/// The most that one thread claims at a time in order to decommit it. Others at the budget would be
/// refused for as long as it held more.
pub(crate) fn decommit_step_bytes(max_bytes: u64) -> u64 {
    (max_bytes / 16).clamp(1, 32 * MIB)
}

/// An intermediate goes in no segment of more than this many times its size, or the usual size, while
/// the pool can grow. It would keep all of that from the large output that comes next.
#[cfg(any(feature = "wgpu-30", feature = "wgpu-31", loom))]
pub(crate) const OVERSIZED: u64 = 2;

/// A limit holds this many eager segments, for outputs apart from their inputs.
pub(crate) const SEGMENTS_IN_A_LIMIT: u64 = 4;

/// Under a limit on address space a segment is at most this fraction of it, unless a request needs
/// more. What the arenas have reserved and not used would otherwise leave no room for a thread's stack.
pub(crate) const SEGMENTS_IN_THE_ADDRESS_SPACE: u64 = 32;

/// A trim under such a limit unmaps free stretches from this size up. Each splits a mapping in two,
/// and a process may only have some tens of thousands.
pub(crate) const HOLE_BYTES: u64 = 2 * MIB;

/// `PoolAlloc` releases what has gone unused for this long. Sooner, a program that pauses between
/// batches would fault its memory in again for each.
pub(crate) const DECAY_PERIOD: Duration = Duration::from_secs(1);

/// A call that ends a silence of this long may be the first of a new batch, so a release that is due
/// waits as long again.
pub(crate) const SILENCE: Duration = Duration::from_millis(200);

/// A busy thread looks at the clock once in this many allocations. A look costs half as much as a
/// small allocation, and with more a program that turns quiet would keep its peak for long.
pub(crate) const CALLS_TO_A_LOOK: u32 = 16;

/// A thread reports what it has of `PoolAlloc`'s inner allocator in steps of this size. With less,
/// threads would keep writing one shared line.
pub(crate) const INNER_STEP_BYTES: usize = 1 << 20;

/// Whether the inner allocator has enough live for `PoolAlloc` to make way. Any model's small tensors
/// would otherwise cost a pool that is at its bound some page faults on every pass.
pub(crate) fn is_inner_large(inner_bytes: u64, reserved_bytes: u64) -> bool {
    inner_bytes > (reserved_bytes / 4).max(16 * MIB)
}

/// The shortest period of a pool's timer, which would otherwise spin for a period of zero.
pub(crate) const LEAST_PERIOD: Duration = Duration::from_millis(1);

/// Memory is dense while three quarters of each stretch of this many pages is resident, and one such
/// stretch is evidence. With fewer, a header at the start of an empty table would pass for it.
pub(crate) const DENSE_STEP_PAGES: usize = 64;

/// A segment begins this far before its first huge page. A pool that is smaller stays in small pages,
/// and for one that is larger they are the first evidence, at ten times the cost in page faults.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) const LEAD_BYTES: u64 = MIB;

/// The most huge pages that an arena gets on trust, and so can waste, given the bytes that the pool
/// holds. With less, more of it is in small pages for evidence; with more, a sparse table that follows
/// dense buffers takes over 64 MiB, or a tenth, more than it would from `malloc`.
pub(crate) fn most_on_trust(reserved_bytes: u64) -> u64 {
    (56 * MIB).max(reserved_bytes / DENSE_BYTES_TO_TRUST)
}
pub(crate) const DENSE_BYTES_TO_TRUST: u64 = 10;

/// With less trust left than this, a request's last pages stay small, as evidence. Later, and a large
/// request that follows would find none left.
pub(crate) const LOW_TRUST_BYTES: u64 = 16 * MIB;

/// A vector that grows from this size up moves its pages to a segment of its own. Smaller ones are
/// cheap to copy, and thousands of them would use up the process's mappings.
pub(crate) const REMAP_BYTES: u64 = 4 * MIB;

/// A buffer in a quota has no capacity to spare, so it gets such a segment from this size up. With more,
/// two that grow side by side spend most of their time copying.
pub(crate) const QUOTA_REMAP_BYTES: u64 = 256 * KIB;

/// It does so only while the pool has fewer segments than this. Each takes two of the process's
/// mappings, of which Linux allows 65,530.
pub(crate) const MANY_SEGMENTS: u64 = 4096;

/// The address space that such a segment has to spare. With none, growing in small steps would make a
/// segment for each. With little, most of a buffer is the small pages that each new segment starts with.
pub(crate) fn spare_bytes_to_grow(bytes: u64, address_space_is_short: bool) -> u64 {
    if address_space_is_short || usize::BITS < 64 { bytes / 2 } else { (3 * bytes).max(16 * MIB) }
}

/// The capacity that a large buffer asks for when it needs `bytes`: a quarter more, with its rounding.
pub(crate) fn roomy_bytes(bytes: u64, page_bytes: u64) -> u64 {
    bytes.max(bytes.saturating_add(bytes / 4).saturating_sub(2 * page_bytes) & !(page_bytes - 1))
}

/// How many accounts a thread can have a tab with. A worker that serves more in turn keeps writing their
/// shared counters.
pub(crate) const TABS: usize = if cfg!(loom) { 2 } else { 32 };

/// An account's allocations for each that opens a tab. With one, a child for a single small request would
/// need a `membarrier` to close, and two that share a slot would keep evicting each other.
pub(crate) const ALLOCATIONS_TO_A_TAB: u64 = if cfg!(loom) { 1 } else { 16 };

/// What a tab charges or refunds at once, out of the `bytes` that are in use or could be. With nothing, a
/// batch of small buffers through a child is slower than under glibc. More would show in the account's
/// peak, and near a limit another thread would have to fetch it back.
pub(crate) fn advance_bytes(bytes: u64) -> u64 {
    (bytes / if cfg!(loom) { 1 } else { 16 }).min(256 * KIB)
}

/// From this size up, a vector that is full grows in huge pages. The one at its end wastes an eighth at most.
pub(crate) const HUGE_VECTOR_BYTES: u64 = 16 * MIB;

/// From this size up, glibc never reuses an allocation's pages. So as not to hold more than it would,
/// `PoolAlloc` copies none such that it can move, and keeps only the dense part of one that is freed.
pub(crate) const GIANT_BYTES: u64 = 32 * MIB;

/// A large copy gives back its source in steps of this size: a huge page, which then goes whole.
pub(crate) const MOVE_STEP_BYTES: usize = 2 << 20;

/// How many of the tensors that an encoder holds it looks at for each intermediate, to find memory
/// to reuse. Looking at all would be slow in a training step, where thousands are alive.
#[cfg(any(feature = "wgpu-30", feature = "wgpu-31"))]
pub(crate) const LOOKS_FOR_REUSE: usize = 128;
