//! A pool: the layers below, put together for any storage.
//!
//! | file | job |
//! | --- | --- |
//! | [`core`] | the components that a pool is made of, and how long they live |
//! | [`handle`] | what a user's `Pool` holds: a counted pointer to the pool and one of its accounts |
//! | [`raw`] | what a user's buffer holds: a block or a run |
//! | [`hit`] | allocating from the thread's cache, and freeing into it. **Start here.** |
//! | [`allocate`], [`free`] | what happens when that fails |
//! | [`attempt`] | one attempt to cut a request out of some source of memory |
//! | [`supply`] | where more memory comes from, and when it goes back |
//! | [`caches`], [`room`] | getting at the threads' caches, and keeping them under the idle cap |
//! | [`recall`] | making room at a limit that is full |
//! | [`metadata`] | keeping the bookkeeping within the budget |
//! | [`resize`], [`grow`] | changing a buffer's size |
//! | [`quota`], [`queue_host`] | asking the queue for quotas, and what it asks in return |
//! | [`soft`] | limits that never refuse, for the global allocator |
//! | [`whole_segments`] | limits on a device, which takes back only whole segments |
//!
//! The rest are small, and are named for what they do.

mod allocate;
mod attempt;
mod caches;
mod core;
mod fork;
mod free;
mod grow;
mod handle;
mod hit;
mod idle_cap;
mod in_flight;
mod metadata;
mod preallocate;
mod queue_host;
mod quota;
mod raw;
mod recall;
pub(crate) mod recording;
mod refusal;
mod report;
mod request;
mod resize;
mod retention;
mod room;
mod soft;
mod supply;
mod timer;
mod whole_segments;

pub(crate) use self::{
    handle::Handle,
    quota::Waiting,
    raw::{Packed, RawAllocation},
    report::{AccountView, Readings, Views},
    request::Placement,
    resize::{move_to_own_segment, resize_in_place, shrink_in_place},
};
