//! loom's atomics, with a bound on how many loads in one execution return an outdated value.
//!
//! loom bounds preemptions but not such loads, and a bitmap search makes dozens. Once the allowance
//! is spent, a load is a compare-and-swap that fails, which reads the newest value with the same
//! ordering. Races on payloads are found either way, since loom finds them by their clocks.

use std::{cell::Cell, sync::atomic::Ordering};

use super::canary::Canary;

std::thread_local!(static STALE_LOADS: Cell<usize> = const { Cell::new(0) });

pub(crate) fn allow_stale_loads(count: usize) {
    STALE_LOADS.set(count);
}

macro_rules! atomic {
    ($name:ident $(<$param:ident>)?, $type:ty, $unlike:expr, $($update:ident = $apply:expr),*) => {
        pub(crate) struct $name$(<$param>)? {
            inner: loom::sync::atomic::$name$(<$param>)?,
            newest: Cell<$type>,
            /// Checked after each operation, since loom switches threads as one starts.
            canary: Canary,
        }

        #[allow(unsafe_code)]
        // SAFETY: loom runs all of a model's threads on one real thread.
        unsafe impl$(<$param>)? Sync for $name$(<$param>)? {}
        #[allow(unsafe_code)]
        // SAFETY: as above.
        unsafe impl$(<$param>)? Send for $name$(<$param>)? {}

        impl$(<$param>)? $name$(<$param>)? {
            pub(crate) fn new(value: $type) -> Self {
                let inner = loom::sync::atomic::$name::new(value);
                Self { inner, newest: Cell::new(value), canary: Canary::new() }
            }

            pub(crate) fn load(&self, order: Ordering) -> $type {
                if STALE_LOADS.get() == 0 {
                    let unlike = $unlike(self.newest.get());
                    let _ = self.inner.compare_exchange(unlike, unlike, order, order);
                    self.canary.check();
                    // loom may treat two stores by one thread as unordered, and still return the older value.
                    return self.newest.get();
                }
                let value = self.inner.load(order);
                self.canary.check();
                STALE_LOADS.set(STALE_LOADS.get().saturating_sub((value != self.newest.get()).into()));
                value
            }

            pub(crate) fn store(&self, value: $type, order: Ordering) {
                self.inner.store(value, order);
                self.canary.check();
                self.newest.set(value);
            }

            pub(crate) fn compare_exchange(
                &self,
                old: $type,
                new: $type,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$type, $type> {
                let previous = self.inner.compare_exchange(old, new, success, failure);
                self.canary.check();
                previous.inspect(|_| self.newest.set(new))
            }

            pub(crate) fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                mut update: impl FnMut($type) -> Option<$type>,
            ) -> Result<$type, $type> {
                let mut old = self.load(failure);
                while let Err(found) = self.compare_exchange(old, update(old).ok_or(old)?, success, failure) {
                    old = found;
                }
                Ok(old)
            }

            $(pub(crate) fn $update(&self, operand: $type, order: Ordering) -> $type {
                let old = self.inner.$update(operand, order);
                self.canary.check();
                self.newest.set($apply(old, operand));
                old
            })*
        }
    };
}

macro_rules! integer {
    ($name:ident, $type:ty) => {
        atomic!(
            $name,
            $type,
            |value: $type| value ^ 0x5A5A_5A5A,
            swap = |_, new| new,
            fetch_add = <$type>::wrapping_add,
            fetch_sub = <$type>::wrapping_sub,
            fetch_max = <$type>::max,
            fetch_min = <$type>::min,
            fetch_and = std::ops::BitAnd::bitand,
            fetch_or = std::ops::BitOr::bitor
        );
    };
}

integer!(AtomicU32, u32);
integer!(AtomicU64, u64);
atomic!(AtomicBool, bool, |value: bool| !value, swap = |_, new| new);
atomic!(AtomicPtr<T>, *mut T, |value: *mut T| value.wrapping_byte_add(64), swap = |_, new| new);
