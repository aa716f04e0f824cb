//! The retention rule: a pool that grows reserves at most a third more than it has ever needed.

use crate::base::{settings::most_to_reserve, sync::Gauge};

/// It only steers releases, so threads that race here need not agree.
#[derive(Default)]
pub(super) struct Retention {
    peak_need_bytes: Gauge,
}

impl Retention {
    pub(super) fn peak_need_bytes(&self) -> u64 {
        self.peak_need_bytes.get()
    }

    pub(super) fn note_need(&self, bytes: u64) {
        self.peak_need_bytes.raise_to(bytes);
    }

    /// Forgets any need above `bytes`, after memory was released on purpose.
    pub(super) fn forget_above(&self, bytes: u64) {
        self.peak_need_bytes.lower_to(bytes);
    }

    /// The most that the pool may reserve if it needs `needed_bytes`.
    pub(super) fn most_bytes(&self, needed_bytes: u64) -> u64 {
        most_to_reserve(needed_bytes.max(self.peak_need_bytes()))
    }

    /// How much idle memory must go, if the pool would grow to `grown_bytes` and then need `needed_bytes`.
    pub(super) fn excess_bytes(&self, grown_bytes: u64, needed_bytes: u64) -> u64 {
        grown_bytes.saturating_sub(self.most_bytes(needed_bytes))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_peak_allows_growth_until_it_is_forgotten() {
        let retention = Retention::default();
        retention.note_need(1000);
        assert_eq!(retention.excess_bytes(1330, 500), 0);
        assert_eq!(retention.excess_bytes(1400, 500), 70);
        retention.forget_above(0);
        assert_eq!(retention.excess_bytes(1330, 500), 665);
    }
}
