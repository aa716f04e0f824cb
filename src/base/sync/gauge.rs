//! A number that threads share and that orders nothing.

use core::sync::atomic::Ordering::Relaxed;

use portable_atomic::{AtomicU32, AtomicU64};

/// For statistics, and for values that something else publishes. Sums wrap.
#[derive(Default)]
pub(crate) struct Gauge(AtomicU64);

impl Gauge {
    #[inline(always)]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// A plain load, which the compiler can fold into another instruction.
    ///
    /// # Safety
    ///
    /// No other thread writes meanwhile.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) unsafe fn get_own(&self) -> u64 {
        // SAFETY: no other thread writes, so a plain read does not race.
        unsafe { *self.0.as_ptr() }
    }

    #[inline(always)]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Returns the sum.
    #[inline(always)]
    pub(crate) fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed).wrapping_add(amount)
    }

    #[inline(always)]
    pub(crate) fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    /// Returns the old value.
    pub(crate) fn replace(&self, value: u64) -> u64 {
        self.0.swap(value, Relaxed)
    }

    /// Returns by how much it fell.
    pub(crate) fn lower_to(&self, value: u64) -> u64 {
        self.0.fetch_min(value, Relaxed).saturating_sub(value)
    }

    #[inline(always)]
    pub(crate) fn raise_to(&self, value: u64) {
        if self.get() < value {
            self.0.fetch_max(value, Relaxed);
        }
    }
}

/// A [`Gauge`] in half the room.
#[derive(Default)]
pub(crate) struct SmallGauge(AtomicU32);

impl SmallGauge {
    #[inline(always)]
    pub(crate) fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn set(&self, value: u32) {
        self.0.store(value, Relaxed);
    }
}
