//! The front end is *sharded* by thread: each thread that uses a pool has a [`ThreadState`] there, with its
//! cache and its counters.
//!
//! A thread works on its cache in a [`CriticalSection`], which costs no atomic read-modify-write. Another
//! thread can still *flush* that cache, so that a sleeping thread cannot keep memory from the others.

mod activity;
mod counters;
mod flagged;
mod lookup;
mod registry;
mod remote_frees;
mod state;

pub(crate) use self::{
    counters::Totals,
    lookup::QuickSlot,
    registry::{Reach, Threads},
    remote_frees::Notice,
    state::{CriticalSection, Template, ThreadData, ThreadState},
};

#[cfg(all(test, not(loom)))]
mod tests;
