//! The size-class front end: it cuts pages into buffers of any size.
//!
//! A small request gets a [`Block`] from a slab, which is a few pages with a ring of free indices over
//! them. A large one gets a [`LiveRun`] of whole pages. Each thread keeps what it has freed in a
//! [`ThreadCache`], which is plain single-threaded code.
//!
//! All bookkeeping lies outside the memory, which may be a device's.

mod bins;
mod by_size;
mod record_chunks;
mod record_store;
mod run_cache;
mod run_index;
mod run_record;
mod sentinels;
mod size_class;
mod slab;
mod slabs;
mod thread_cache;
mod unowned;

pub(crate) use self::{
    bins::BlockSize,
    run_cache::{NoRoom, RunShape},
    run_record::{Home, LiveRun, RunRecord, RunRef, RunView},
    size_class::{CLASSES, ClassTable, SizeClasses},
    slab::{Block, SlabView},
    slabs::Slabs,
    thread_cache::ThreadCache,
    unowned::UnownedRuns,
};
