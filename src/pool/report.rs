//! What a pool can say about itself.

use std::io::{self, Write};

use super::{
    lease::Lease,
    state::{Engine, Handle},
};
use crate::{
    account::{Account, AccountId},
    base::containers::Array,
    front_end::SlabView,
    pages::SegmentView,
    storage::Storage,
    threads::Totals,
};

/// Counters read one after another, which need not agree while threads are at work.
#[derive(Clone, Copy)]
pub(crate) struct Readings {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) returns: u64,
    pub(crate) failures: u64,
    pub(crate) live_buffers: u64,
    pub(crate) live_bytes: u64,
    /// With the padding.
    pub(crate) lent_bytes: u64,
    pub(crate) reserved_bytes: u64,
    pub(crate) set_aside_bytes: u64,
    pub(crate) waiting_quotas: u64,
    pub(crate) peak_live_bytes: u64,
    pub(crate) peak_reserved_bytes: u64,
    pub(crate) metadata_bytes: u64,
}

/// All that a snapshot is made of.
#[derive(Default)]
pub(crate) struct Views {
    pub(crate) segments: Vec<SegmentView>,
    pub(crate) slabs: Vec<SlabView>,
    /// What each live run was asked for.
    pub(crate) runs: Vec<u64>,
    /// The path of names, the cap and the readings of each child.
    pub(crate) children: Vec<(String, u64, Readings)>,
}

impl<S: Storage> Handle<S> {
    /// The readings of this handle's account.
    pub(crate) fn stats(&self) -> Readings {
        if self.account != AccountId::ROOT {
            return self.settled_readings(self.accounts.get(self.account));
        }
        // A reader that is preempted sees allocations without their frees, or the reverse.
        let all = [(); 3].map(|()| self.readings());
        let median = |of: fn(&Readings) -> u64| {
            let [a, b, c] = all.each_ref().map(of);
            c.clamp(a.min(b), a.max(b))
        };
        Readings {
            live_buffers: median(|readings| readings.live_buffers),
            live_bytes: median(|readings| readings.live_bytes),
            lent_bytes: median(|readings| readings.lent_bytes),
            ..all[2]
        }
    }

    pub(crate) fn reset_peaks(&self) {
        if self.account != AccountId::ROOT {
            return self
                .accounts
                .get(self.account)
                .counts
                .peak_cost_bytes
                .set(self.stats().lent_bytes);
        }
        self.pages.budget().reset_peak();
        self.shared.peak_live.set(0);
        // So that the live bytes cannot rise without pages being taken.
        let _in_flight = self.in_flight();
        self.empty_all_heaps();
        self.shared.peak_live.raise_to(self.stats().live_bytes);
    }
}

impl<S: Storage> Engine<S> {
    /// The readings of the whole pool.
    pub(super) fn readings(&self) -> Readings {
        let Totals { hits, misses, returns, live_bytes, lent_bytes } = totals(self.engines());
        let own_metadata = |engine: &Self| {
            size_of::<Self>() as u64
                + engine.slabs.metadata_bytes()
                + engine.loose.metadata_bytes()
                + engine.shards.metadata_bytes()
        };
        Readings {
            hits,
            misses,
            returns,
            failures: self.shared.failures.get(),
            live_buffers: (hits + misses).saturating_sub(returns),
            live_bytes: live_bytes.max(0) as u64,
            lent_bytes: lent_bytes.max(0) as u64,
            reserved_bytes: self.pages.budget().reserved(),
            set_aside_bytes: self.accounts.root.counts.set_aside_bytes.get(),
            waiting_quotas: self.accounts.root.counts.waiting_quotas.get(),
            peak_live_bytes: self.shared.peak_live.get(),
            peak_reserved_bytes: self.pages.budget().peak(),
            metadata_bytes: size_of_val(&**self) as u64
                + self.pages.metadata_bytes()
                + self.accounts.metadata_bytes()
                + self.recording.as_ref().map_or(0, |recording| recording.metadata_bytes())
                + self.engines().map(own_metadata).sum::<u64>(),
        }
    }

    /// The bytes of the pool's live buffers, with their padding.
    pub(crate) fn lent_bytes(&self) -> u64 {
        totals(self.engines()).lent_bytes.max(0) as u64
    }

    /// Without the padding, and quicker to read.
    pub(super) fn live_bytes(&self) -> u64 {
        let sum = self.engines().fold(0_u64, |sum, it| sum.wrapping_add(it.shards.live_bytes()));
        (sum as i64).max(0) as u64
    }

    /// The lent bytes of this engine alone.
    pub(super) fn own_lent_bytes(&self) -> u64 {
        totals([self].into_iter()).lent_bytes.max(0) as u64
    }

    fn settled_readings(&self, account: &Account) -> Readings {
        let engines = self.engines().filter(|_| account.has_tabs());
        engines.for_each(|engine| engine.close_tabs(account.id, false));
        self.account_readings(account)
    }

    pub(super) fn account_readings(&self, Account { counts, .. }: &Account) -> Readings {
        let (hits, misses, returns) =
            (counts.hits.get(), counts.misses.get(), counts.returns.get());
        let (cost_bytes, peak_bytes) = (counts.cost_bytes.get(), counts.peak_cost_bytes.get());
        Readings {
            hits,
            misses,
            returns,
            failures: counts.failures.get(),
            live_buffers: (counts.live_buffers.get() as i64).max(0) as u64,
            live_bytes: (counts.live_bytes.get() as i64).max(0) as u64,
            lent_bytes: cost_bytes,
            reserved_bytes: cost_bytes,
            set_aside_bytes: counts.set_aside_bytes.get(),
            waiting_quotas: counts.waiting_quotas.get(),
            peak_live_bytes: peak_bytes,
            peak_reserved_bytes: peak_bytes,
            metadata_bytes: size_of::<Account>() as u64,
        }
    }

    /// Empties the heaps first, since what they hold would look live.
    #[allow(unsafe_code)]
    pub(crate) fn views(&self) -> Views {
        self.pages.storage().flush();
        let runs = self.engines().flat_map(Self::empty_heaps_and_list_runs).collect();
        let mut children = Vec::new();
        self.accounts.for_each(|account| {
            let named = self.accounts.ancestry(account.id).filter(|above| !above.is_quota());
            // SAFETY: `for_each` has a reference.
            let mut path: Vec<String> = named.map(|above| unsafe { above.name() }).collect();
            path.reverse();
            if !account.is_quota() {
                children.push((
                    path.join("/"),
                    account.max_bytes(),
                    self.account_readings(account),
                ));
            }
        });
        let slabs = self.engines().flat_map(|engine| engine.slabs.views()).collect();
        Views { segments: self.pages.views().collect(), slabs, runs, children }
    }

    fn empty_heaps_and_list_runs(&self) -> Vec<u64> {
        let _in_flight = self.in_flight();
        // Nothing may call the global allocator while it has a heap.
        let mut lists: Vec<Array<u64>> = Vec::with_capacity(2 * self.shards.iter().count());
        self.shards.sweep(|shard, heap| {
            self.deactivate(shard, heap);
            let count = heap.lent_sizes().count();
            let mut sizes = heap.lent_sizes();
            if count > 0 && lists.len() < lists.capacity() {
                lists.extend(Array::new(count, |_| sizes.next().unwrap_or(0)).ok());
            }
        });
        let sizes = lists.iter().flat_map(|list| list.iter().copied()).filter(|&bytes| bytes > 0);
        sizes.chain(self.loose.sizes()).collect()
    }

    /// Logs that a lease has been lent, or is about to end.
    #[inline]
    pub(super) fn record(&self, lease: &Lease<S>, is_lent: bool) {
        if let Some(recording) = &self.recording {
            recording.log(lease.key(), if is_lent { lease.requested_bytes() } else { 0 });
        }
    }

    pub(crate) fn write_trace(&self, output: impl Write) -> io::Result<()> {
        let not_recording =
            || io::Error::new(io::ErrorKind::InvalidInput, "the pool was not made with `record`");
        self.recording.as_ref().ok_or_else(not_recording)?.write(output)
    }
}

fn totals<'a, S: Storage>(engines: impl Iterator<Item = &'a Engine<S>>) -> Totals {
    let mut totals = Totals::default();
    engines.for_each(|engine| engine.shards.add_to(&mut totals, engine.slabs.sizes.all()));
    totals
}
