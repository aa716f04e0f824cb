//! The size-class front end: shards, slabs, accounts and pages put together, for any storage.
//!
//! A request is a [`hit`] in the thread's heap or goes down the steps in [`miss`], and comes back
//! through [`free`]. [`retention`] decides what stays reserved, and [`lifetime`] when it all ends.
//! [`charge`] counts requests against children and quotas, [`share`] keeps a quota's promise, and
//! [`queue`] grants quotas in turn.

mod charge;
mod free;
mod growth;
mod hit;
mod hit_on_tab;
mod idle_cap;
mod in_flight;
mod lease;
mod lifetime;
mod miss;
mod paging;
mod preallocate;
mod queue;
pub(crate) mod recording;
mod refusal;
mod relocate;
mod report;
mod resize;
mod retention;
mod revoke;
mod share;
mod state;
mod take;
mod timer;
mod trim;

pub(crate) use self::{
    lease::{Lease, Packed},
    miss::Placement,
    queue::Waiting,
    report::{Readings, Views},
    state::{Handle, Serves},
};
