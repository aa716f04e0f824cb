//! The size-class front end: shards, slabs and pages put together, for any storage.
//!
//! A request is a [`hit`] in the thread's heap or goes down the steps in [`miss`], and comes back
//! through [`free`]. [`retention`] decides what stays reserved, and [`lifetime`] when it all ends.

mod free;
mod hit;
mod idle_cap;
mod lease;
mod lifetime;
mod miss;
mod paging;
mod preallocate;
mod report;
mod resize;
mod retention;
mod revoke;
mod state;
mod take;
mod timer;

pub(crate) use self::{
    lease::Lease,
    miss::Placement,
    report::Readings,
    state::{Handle, Serves},
};
