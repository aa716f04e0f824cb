//! Finds a use after a drop. The shipped containers take their memory from `System`, so the models' allocator
//! cannot overwrite it when it is freed.

use std::{cell::Cell, hint::black_box};

const ALIVE: u32 = 0xA11C_E5ED;

/// It is fooled if the memory has passed to another value with a canary in the same place.
pub(super) struct Canary(Cell<u32>);

impl Canary {
    pub(super) fn new() -> Self {
        Self(Cell::new(ALIVE))
    }

    pub(super) fn check(&self) {
        assert!(self.0.get() == ALIVE, "used after its drop");
    }
}

impl Drop for Canary {
    fn drop(&mut self) {
        self.0.set(0);
        // Otherwise the compiler leaves out a store to memory that is about to be freed.
        black_box(&self.0);
    }
}
