//! Thread-locals that end as std's do: one by one, before a join returns, and never if they have
//! no destructor. loom's own all end at once, after the join.

use std::{cell::RefCell, mem::needs_drop, rc::Rc};

pub(crate) type Slot<T> = RefCell<Option<Rc<T>>>;

pub(crate) struct Key<T: 'static>(pub(crate) &'static loom::thread::LocalKey<Slot<T>>);

loom::thread_local!(static DESTRUCTORS: RefCell<Vec<Box<dyn FnOnce()>>> = RefCell::default());

impl<T> Key<T> {
    pub(crate) fn try_with<R>(&self, work: impl FnOnce(&T) -> R) -> Result<R, ()> {
        let value = self.0.with(|slot| slot.borrow().clone());
        value.map(|value| work(&value)).ok_or(())
    }

    pub(crate) fn fill(&self, value: T) -> Slot<T> {
        let key = self.0;
        if needs_drop::<T>() {
            let destroy = Box::new(move || drop(key.with(RefCell::take)));
            DESTRUCTORS.with(|list| list.borrow_mut().push(destroy));
        }
        RefCell::new(Some(Rc::new(value)))
    }
}

/// What a thread does as it exits.
pub(crate) fn destroy() {
    while let Some(destroy) = DESTRUCTORS.with(|list| list.borrow_mut().pop()) {
        destroy();
    }
}

macro_rules! model_local {
    ($($(#[$attribute:meta])* static $name:ident: $type:ty = const $value:block;)*) => {$(
        static $name: $crate::base::sync::locals::Key<$type> = {
            loom::thread_local!(static SLOT: $crate::base::sync::locals::Slot<$type> = $name.fill($value));
            $crate::base::sync::locals::Key(&SLOT)
        };
    )*};
}
pub(crate) use model_local;
