//! `membarrier` in loom's terms.
//!
//! A `heavy` barrier is ordered before or after each `light` barrier of every other thread. Two `light`
//! barriers are not ordered with each other. To model that, each thread has an atomic word: `light` does a
//! read-modify-write on its own thread's word, and `heavy` does one on every word.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::atomic::Ordering::AcqRel,
};

use super::AtomicU32;

/// What the system offers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum System {
    Membarrier,
    /// A system without the call.
    Missing,
    /// Linux that offers the call, and then refuses it.
    Refusing,
}

// loom runs all of a model's threads on one real thread.
std::thread_local! {
    static SYSTEM: Cell<System> = const { Cell::new(System::Membarrier) };
    static WORDS: RefCell<Vec<Rc<AtomicU32>>> = const { RefCell::new(Vec::new()) };
    static THREADS: Cell<usize> = const { Cell::new(0) };
}

loom::thread_local!(static WORD: Rc<AtomicU32> = WORDS.with_borrow(|words| Rc::clone(&words[THREADS.replace(THREADS.get() + 1)])));

/// Starts an execution of up to three threads.
pub(crate) fn boot(system: System) {
    SYSTEM.set(system);
    THREADS.set(0);
    WORDS.set((0..3).map(|_| Rc::new(AtomicU32::new(0))).collect());
}

pub(crate) fn prepare() {}

pub(crate) fn is_available() -> bool {
    SYSTEM.get() != System::Missing
}

pub(crate) fn light() {
    match SYSTEM.get() {
        System::Membarrier => _ = WORD.with(|word| word.fetch_add(1, AcqRel)),
        System::Missing | System::Refusing => {}
    }
}

pub(crate) fn heavy() -> bool {
    match SYSTEM.get() {
        System::Membarrier => {
            for word in WORDS.with_borrow(Vec::clone).iter() {
                word.fetch_add(1, AcqRel);
            }
            true
        }
        System::Missing | System::Refusing => {
            SYSTEM.set(System::Missing);
            false
        }
    }
}
