//! What a pool can say about itself, or about one of its accounts and those below it.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use super::{core::Core, handle::Handle, metadata};
use crate::{
    account::{Account, Kind},
    base::containers::Array,
    front_end::{RunView, SlabView},
    pages::SegmentView,
    storage::Storage,
    threads::{Reach, Totals},
};

/// Counters that were read one after another, and so need not agree while threads are at work.
#[derive(Clone, Copy, Default)]
pub(crate) struct Readings {
    pub(crate) hits: u64,
    pub(crate) misses: u64,
    pub(crate) returns: u64,
    pub(crate) failures: u64,
    pub(crate) overdrafts: u64,
    pub(crate) overdraft_bytes: u64,
    pub(crate) live_buffers: u64,
    pub(crate) live_bytes: u64,
    /// The live bytes with their padding.
    pub(crate) padded_bytes: u64,
    pub(crate) reserved_bytes: u64,
    pub(crate) set_aside_bytes: u64,
    pub(crate) held_back_bytes: u64,
    pub(crate) waiting_quotas: u64,
    pub(crate) longest_wait_nanoseconds: u64,
    pub(crate) waits: u64,
    pub(crate) waited_nanoseconds: u64,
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
    pub(crate) children: Vec<AccountView>,
    /// Those that are open.
    pub(crate) quotas: Vec<AccountView>,
}

pub(crate) struct AccountView {
    /// The names of the children from the root down to it.
    pub(crate) path: String,
    /// A child's minimum, or a quota's size.
    pub(crate) prepaid_bytes: u64,
    pub(crate) max_bytes: u64,
    pub(crate) readings: Readings,
}

impl<S: Storage> Handle<S> {
    pub(crate) fn stats(&self) -> Readings {
        let (core, account) = (self.core(), self.account());
        if account.is_root() {
            self.forget_exited_threads();
        } else {
            self.free_cached_blocks();
        }
        // A reader that is preempted sees allocations without their frees, or the reverse.
        let all = [read(core, account), read(core, account), read(core, account)];
        let median = |of: fn(&Readings) -> u64| {
            let [a, b, c] = all.each_ref().map(of);
            c.clamp(a.min(b), a.max(b))
        };
        Readings {
            live_buffers: median(|readings| readings.live_buffers),
            live_bytes: median(|readings| readings.live_bytes),
            padded_bytes: median(|readings| readings.padded_bytes),
            metadata_bytes: self.metadata_bytes(),
            overdraft_bytes: self.overdraft_bytes(),
            ..all[2]
        }
    }

    pub(crate) fn reset_peaks(&self) {
        let (core, account) = (self.core(), self.account());
        if !account.is_root() {
            self.free_cached_blocks();
            return account.counts().reset_peak();
        }
        core.pages().budget().reset_peak();
        core.peak_live_bytes().set(0);
        // With nothing cached, the live bytes cannot rise again without pages being taken.
        let _flight = core.caches().in_flight.enter();
        core.supply().flush_everything();
        core.peak_live_bytes().raise_to(self.stats().live_bytes);
    }

    /// The views of this handle's account and those below it. Segments are shared, so only the root has them.
    pub(crate) fn views(&self) -> Views {
        let (core, top) = (self.core(), self.account());
        core.pages().storage().flush();
        // What is cached would look live.
        self.free_cached_blocks();
        let runs = live_runs(core, top.is_root());

        let (mut views, mut ids) = (Views::default(), BTreeSet::new());
        let add = |account: &Account| {
            if !account.is_within(top) {
                return;
            }
            ids.insert(account.id());
            if let Some(blocks) = account.blocks() {
                views.slabs.extend(blocks.slabs().views());
            }
            let view = |prepaid_bytes, max_bytes| AccountView {
                path: path_of(account),
                prepaid_bytes,
                max_bytes,
                readings: read(core, account),
            };
            let limit_bytes = account.limit().max_bytes();
            match *account.kind() {
                Kind::Child { min_bytes, .. } => views.children.push(view(min_bytes, limit_bytes)),
                Kind::Quota { max_bytes } if account.is_open() => {
                    views.quotas.push(view(limit_bytes, max_bytes.max(limit_bytes)));
                }
                Kind::Quota { .. } | Kind::Root => {}
            }
        };
        core.accounts().for_each(add, |tenant| core.pages().end_tenant(tenant));
        views.runs = runs
            .iter()
            .filter(|run| ids.contains(&run.account_id))
            .map(|run| run.requested_bytes)
            .collect();
        if top.is_root() {
            views.segments = core.pages().views().collect();
        }
        views
    }

    pub(crate) fn write_trace(&self, output: impl Write) -> io::Result<()> {
        let not_recording =
            || io::Error::new(io::ErrorKind::InvalidInput, "the pool was not made with `record`");
        self.core().recording().ok_or_else(not_recording)?.write(output)
    }

    /// Frees the cached blocks of this account and those below it, whose slabs would count as reserved.
    fn free_cached_blocks(&self) {
        let account = self.account();
        if !account.is_root() || account.has_children() {
            self.core().caches().stop_caching_within(account, |_| true);
            self.release_above_cap();
        }
    }

    fn metadata_bytes(&self) -> u64 {
        let (core, account) = (self.core(), self.account());
        if !account.is_root() {
            return size_of::<Account>() as u64 + account.metadata_bytes();
        }
        metadata::uncharged_bytes(&core.caches())
            + metadata::bytes(&core.caches())
            + core.recording().map_or(0, |recording| recording.metadata_bytes())
    }

    /// Frees the states of exited threads if there are many, since reading them all is slow.
    fn forget_exited_threads(&self) {
        let caches = self.core().caches();
        if caches.threads.has_many_exited() {
            let _flight = caches.in_flight.enter();
            caches.flush_others(Reach::Exited);
            caches.threads.remove_exited();
            self.release_above_cap();
        }
    }
}

/// The readings of an account, without its metadata.
pub(super) fn read<S: Storage>(core: &Core<S>, account: &Account) -> Readings {
    let counts = account.counts();
    let mut readings = if account.is_root() {
        let Totals { hits, misses, frees, live_bytes, padded_bytes } =
            core.threads().totals(core.classes().all());
        Readings {
            hits,
            misses,
            returns: frees,
            live_bytes: live_bytes.max(0) as u64,
            padded_bytes: padded_bytes.max(0) as u64,
            reserved_bytes: core.pages().budget().reserved(),
            peak_live_bytes: core.peak_live_bytes().get(),
            peak_reserved_bytes: core.pages().budget().peak(),
            ..Readings::default()
        }
    } else {
        let page_bytes = counts.page_bytes.get();
        Readings {
            hits: counts.hits.get(),
            misses: counts.misses.get(),
            returns: counts.frees.get(),
            live_bytes: counts.live_bytes.get(),
            padded_bytes: page_bytes,
            reserved_bytes: page_bytes,
            peak_live_bytes: counts.peak_page_bytes.get(),
            peak_reserved_bytes: counts.peak_page_bytes.get(),
            ..Readings::default()
        }
    };
    readings.live_buffers = (readings.hits + readings.misses).saturating_sub(readings.returns);
    readings.failures = counts.failures.get();
    readings.overdrafts = counts.overdrafts.get();
    readings.overdraft_bytes = account.limit().overdraft_bytes();
    readings.set_aside_bytes = counts.set_aside_bytes.get();
    readings.held_back_bytes = account.reserve().left_bytes();
    readings.waiting_quotas = counts.waiting_quotas.get();
    readings.longest_wait_nanoseconds = core.queue().longest_wait_nanoseconds(account);
    readings.waits = counts.waits.get();
    readings.waited_nanoseconds = counts.waited_nanoseconds.get();
    readings
}

fn path_of(account: &Account) -> String {
    let mut names = Vec::new();
    for above in account.ancestry() {
        if let Kind::Child { name, .. } = above.kind() {
            names.push(name.as_str());
        }
    }
    names.reverse();
    names.join("/")
}

/// Lists the live runs of every account. If it `flushes`, the page map then has all the free memory.
fn live_runs<S: Storage>(core: &Core<S>, flushes: bool) -> Vec<RunView> {
    let caches = core.caches();
    let _flight = caches.in_flight.enter();
    // Nothing may call the global allocator while it has a thread's cache.
    let mut lists: Vec<Array<RunView>> = Vec::with_capacity(2 * core.threads().count());
    core.threads().flush_waiting(|thread, data| {
        if flushes {
            caches.deactivate(thread, data);
        }
        let count = data.cache.live_runs().count();
        let mut runs = data.cache.live_runs();
        if count > 0 && lists.len() < lists.capacity() {
            lists.extend(Array::new(count, |_| runs.next().unwrap_or_default()).ok());
        }
    });
    let cached =
        lists.iter().flat_map(|list| list.iter().copied()).filter(|run| run.requested_bytes > 0);
    cached.chain(caches.unowned.views()).collect()
}
