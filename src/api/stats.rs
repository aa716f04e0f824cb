//! A pool's counters.

use std::{fmt, time::Duration};

use crate::pool::Readings;

/// A pool's counters over all threads, exact when no thread is using the pool.
///
/// `reserved_bytes` is `live_bytes + padding_bytes + idle_bytes`, and `allocations` is
/// `hits + misses`. Requests for zero bytes are not counted. The fields from `allocations` on never fall, even
/// while threads are at work.
///
/// For a child or a quota, the reserved bytes are the pages that its buffers lie in. It has no idle ones: the
/// free blocks in its slabs count as padding.
///
/// ```
/// let pool = tensorpool::Pool::new();
/// let buffer = pool.zeroed(1000)?;
/// let stats = pool.stats();
/// assert_eq!((stats.live_buffers, stats.live_bytes, stats.padding_bytes), (1, 4000, 96));
/// println!("{stats}");
/// # Ok::<(), tensorpool::AllocError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Buffers handed out and not yet returned.
    pub live_buffers: u64,
    /// The bytes that they asked for.
    pub live_bytes: u64,
    /// The most that `live_bytes` has been. So that a hit need not track it, it includes
    /// the padding and what threads kept for reuse at that time. It can miss small buffers that filled free blocks after
    /// a reset.
    pub peak_live_bytes: u64,
    /// What rounding added to the live buffers.
    pub padding_bytes: u64,
    /// Reserved bytes that belong to no live buffer.
    pub idle_bytes: u64,
    /// Memory obtained from the storage and not yet given back, written or not. The budget limits it.
    pub reserved_bytes: u64,
    /// The most that `reserved_bytes` has been.
    pub peak_reserved_bytes: u64,
    /// The size of all quotas that have been granted and not yet dropped.
    pub set_aside_bytes: u64,
    /// What this limit holds back so that the growing quotas under it can reach their maximums.
    pub held_back_bytes: u64,
    /// The requests that wait now, for a quota or to grow one.
    pub waiting_quotas: u64,
    /// For how long the oldest of those has waited.
    pub longest_wait: Duration,
    /// By how much an account of a [`PoolAlloc`](crate::PoolAlloc), or its budget, is over its limit now.
    pub overdraft_bytes: u64,
    /// The pool's own bookkeeping, on the heap. With `reserved_bytes`, it bounds what a host pool keeps resident.
    pub metadata_bytes: u64,
    /// For a `GpuPool` itself, its buffers for uniforms and its idle ones for staging. They are outside the budget.
    pub staging_bytes: u64,
    /// Requests that succeeded.
    pub allocations: u64,
    /// Allocations served from memory that was already reserved.
    pub hits: u64,
    /// Allocations that needed memory from the storage.
    pub misses: u64,
    /// Buffers that came back.
    pub returns: u64,
    /// Requests that a limit or the storage could not serve, quotas included.
    pub failures: u64,
    /// Allocations of a [`PoolAlloc`](crate::PoolAlloc) that were served although a limit had no room for them.
    pub overdrafts: u64,
    /// Dispatches of a `GpuPool` that had to work on a copy of an output, which shared a buffer with an input.
    pub hidden_copies: u64,
    /// Waits for a quota or to grow one that have ended, granted or not.
    pub waits: u64,
    /// The time that those took together. It is zero on a target that has no clock.
    pub total_wait: Duration,
}

impl Stats {
    /// The share of allocations that were hits, from 0 to 1. It is 0 before the first.
    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / self.allocations.max(1) as f64
    }

    /// Clamps the gauges so that the documented sums hold.
    pub(crate) fn new(readings: Readings) -> Self {
        let Readings { hits, misses, returns, failures, reserved_bytes, .. } = readings;
        let live_bytes = readings.live_bytes.min(reserved_bytes);
        let padded_bytes = readings.padded_bytes.clamp(live_bytes, reserved_bytes);
        let peak_reserved_bytes = readings.peak_reserved_bytes.max(reserved_bytes);
        Self {
            live_buffers: readings.live_buffers,
            live_bytes,
            peak_live_bytes: readings.peak_live_bytes.clamp(live_bytes, peak_reserved_bytes),
            padding_bytes: padded_bytes - live_bytes,
            idle_bytes: reserved_bytes - padded_bytes,
            reserved_bytes,
            peak_reserved_bytes,
            set_aside_bytes: readings.set_aside_bytes,
            held_back_bytes: readings.held_back_bytes,
            waiting_quotas: readings.waiting_quotas,
            longest_wait: Duration::from_nanos(readings.longest_wait_nanoseconds),
            metadata_bytes: readings.metadata_bytes,
            allocations: hits + misses,
            hits,
            misses,
            returns,
            failures,
            overdraft_bytes: readings.overdraft_bytes,
            overdrafts: readings.overdrafts,
            staging_bytes: 0,
            hidden_copies: 0,
            waits: readings.waits,
            total_wait: Duration::from_nanos(readings.waited_nanoseconds),
        }
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [live, padding, idle] =
            [self.live_bytes, self.padding_bytes, self.idle_bytes].map(Size);
        let [reserved, peak, metadata] =
            [self.reserved_bytes, self.peak_reserved_bytes, self.metadata_bytes].map(Size);
        let Self { live_buffers, allocations, hits, misses, returns, failures, .. } = self;
        writeln!(f, "live      {live} in {live_buffers} buffers, plus {padding} of padding")?;
        let [peak_live, set_aside] = [self.peak_live_bytes, self.set_aside_bytes].map(Size);
        writeln!(f, "          at most {peak_live} at the peak")?;
        if self.set_aside_bytes > 0 || self.held_back_bytes > 0 {
            let held_back = Size(self.held_back_bytes);
            writeln!(f, "quotas    {set_aside} set aside, {held_back} held back for their growth")?;
        }
        if self.overdrafts > 0 || self.overdraft_bytes > 0 {
            let (overdraft, count) = (Size(self.overdraft_bytes), self.overdrafts);
            writeln!(f, "overdraft {overdraft} now; {count} allocations have passed a limit")?;
        }
        if self.staging_bytes > 0 || self.hidden_copies > 0 {
            let (staging, copies) = (Size(self.staging_bytes), self.hidden_copies);
            writeln!(f, "device    {staging} for staging and uniforms; {copies} hidden copies")?;
        }
        let Self { waiting_quotas, longest_wait, waits, total_wait, .. } = self;
        if *waiting_quotas > 0 {
            writeln!(f, "waiting   {waiting_quotas} now, for up to {longest_wait:.1?}")?;
        }
        if *waits > 0 {
            writeln!(f, "waits     {waits} ended, after {total_wait:.1?} in all")?;
        }
        writeln!(
            f,
            "reserved  {reserved} (peak {peak}), of which {idle} idle; metadata {metadata}"
        )?;
        write!(
            f,
            "requests  {allocations} served ({hits} hits, {misses} misses, hit rate {:.1}%), \
             {returns} returned, {failures} failed",
            100.0 * self.hit_rate()
        )
    }
}

/// Bytes, printed in the largest unit that fits.
pub(crate) struct Size(pub(crate) u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self.0.max(1).ilog2().min(40) / 10 {
            0 => format!("{} B", self.0),
            power => {
                let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
                format!("{:.1} {unit}", self.0 as f64 / (1_u64 << (10 * power)) as f64)
            }
        })
    }
}
