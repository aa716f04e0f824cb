//! The statistics of one account, with those of all accounts below it.

use super::record::Account;
use crate::base::sync::Gauge;

/// The root does not keep the first six. For it they are sums over threads, so that tenants share no counter.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Counts {
    pub(crate) hits: Gauge,
    pub(crate) misses: Gauge,
    pub(crate) frees: Gauge,
    /// What the live buffers asked for.
    pub(crate) live_bytes: Gauge,
    /// The pages of live runs and open slabs.
    pub(crate) page_bytes: Gauge,
    pub(crate) peak_page_bytes: Gauge,
    pub(crate) failures: Gauge,
    pub(crate) overdrafts: Gauge,
    /// For the quotas that count against this account.
    pub(crate) set_aside_bytes: Gauge,
    /// For the minimums that count against it.
    pub(crate) minimum_bytes: Gauge,
    pub(crate) waiting_quotas: Gauge,
    /// When the oldest of those began to wait, by the queue's clock.
    pub(super) oldest_wait_start: Gauge,
    /// The waits that have ended, and their time.
    pub(crate) waits: Gauge,
    pub(crate) waited_nanoseconds: Gauge,
    /// The account's own bookkeeping, as the tree last counted it.
    pub(super) metadata_bytes: Gauge,
}

impl Counts {
    /// The change wraps.
    #[inline(always)]
    pub(super) fn add_pages(&self, bytes: u64) {
        self.peak_page_bytes.raise_to(self.page_bytes.add(bytes));
    }

    pub(crate) fn live_buffers(&self) -> u64 {
        (self.hits.get() + self.misses.get()).saturating_sub(self.frees.get())
    }

    pub(crate) fn reset_peak(&self) {
        self.peak_page_bytes.set(self.page_bytes.get());
    }

    /// For the record of an account that has ended, whose other counts have returned to zero.
    pub(super) fn reset(&self) {
        let requests = [&self.hits, &self.misses, &self.frees, &self.failures, &self.overdrafts];
        for count in requests.into_iter().chain([&self.waits, &self.waited_nanoseconds]) {
            count.set(0);
        }
        self.reset_peak();
    }
}

/// Counting.
impl Account {
    /// Counts the start or the end of a minimum directly below this account. The change wraps.
    pub(super) fn count_minimum(&self, more_bytes: u64) {
        for account in self.limits() {
            account.counts().minimum_bytes.add(more_bytes);
        }
    }

    pub(crate) fn count_failure(&self) {
        for account in self.ancestry() {
            account.counts().failures.add(1);
        }
    }

    /// Counts a new buffer of a child or a quota, and the pages that it added to the account if it did.
    #[inline(always)]
    pub(crate) fn count_allocation(
        &self,
        requested_bytes: u64,
        page_bytes: Option<u64>,
        missed: bool,
    ) {
        self.for_each_count(|counts| {
            let requests = if missed { &counts.misses } else { &counts.hits };
            requests.add(1);
            counts.live_bytes.add(requested_bytes);
            if let Some(bytes) = page_bytes {
                counts.add_pages(bytes);
            }
        });
    }

    #[inline(always)]
    pub(crate) fn count_free(&self, requested_bytes: u64, page_bytes: Option<u64>) {
        self.for_each_count(|counts| {
            counts.frees.add(1);
            counts.live_bytes.subtract(requested_bytes);
            if let Some(bytes) = page_bytes {
                counts.page_bytes.subtract(bytes);
            }
        });
    }

    /// Both changes wrap.
    pub(crate) fn count_resize(&self, more_requested_bytes: u64, more_page_bytes: u64) {
        self.for_each_count(|counts| {
            counts.live_bytes.add(more_requested_bytes);
            counts.add_pages(more_page_bytes);
        });
    }

    #[inline(always)]
    fn for_each_count(&self, each: impl Fn(&Counts)) {
        let mut account = self;
        loop {
            each(account.counts());
            let Some(parent) = account.counted_parent() else { return };
            account = parent;
        }
    }
}
