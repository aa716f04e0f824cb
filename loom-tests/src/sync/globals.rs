//! A `static` that each execution starts afresh. loom's own lazy statics would order the threads that
//! use them.

use std::{any::Any, cell::RefCell, mem::ManuallyDrop, ops::Deref};

// loom runs all of a model's threads on one real thread.
std::thread_local!(static VALUE: RefCell<Option<ManuallyDrop<Box<dyn Any>>>> = const { RefCell::new(None) });

/// A lazily created global. One slot is enough, because the shipped code has only one global. The first
/// pool creates it, before a model starts a second thread.
pub(crate) struct Global<T>(pub(crate) fn() -> T);

impl<T: 'static> Deref for Global<T> {
    type Target = T;

    #[allow(unsafe_code)]
    fn deref(&self) -> &T {
        if VALUE.with_borrow(Option::is_none) {
            VALUE.set(Some(ManuallyDrop::new(Box::new(self.0()))));
        }
        let value = VALUE.with_borrow(|value| {
            std::ptr::from_ref::<T>(value.as_ref().unwrap().downcast_ref().unwrap())
        });
        // SAFETY: the value is boxed, and stays until the execution ends.
        unsafe { &*value }
    }
}

/// Leaks any value that a failed execution left behind, since loom no longer tracks its atomics.
pub(crate) fn boot() {
    VALUE.take();
}

pub(crate) fn destroy() {
    drop(VALUE.take().map(ManuallyDrop::into_inner));
}
