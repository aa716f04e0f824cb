//! The map of the pages that no thread holds, in segments, under a byte budget.
//!
//! Thread caches and slabs get their pages here, the lowest that will do, and leave here what other
//! threads should have. A page is in one of four states, and the first two make up the reserved bytes:
//!
//! - *taken*: part of a [`Run`] that somebody holds;
//! - *idle*: free, with memory behind it;
//! - *uncommitted*: free, and only an address;
//! - *retired*: unmapped, and never used again.
//!
//! Each row imports only from those below it:
//!
//! | files | job |
//! | --- | --- |
//! | `map` | [`Pages`], which owns the components and passes each call to them |
//! | `relocate`, `inspect` | moving a run; reading the map for reports |
//! | `search`, `grow` | finding free pages; getting memory from the storage |
//! | `release` | giving memory back to the storage |
//! | `backend`, `huge` | the calls to the storage and to its huge-page policy |
//! | `segment_table`, `isolation` | the records of all segments; which of them a tenant may use |
//! | `segment` | one record, and a claim on some of its pages |
//! | `bitmap`, `summary`, `ahead`, `tenants`, `budget`, `holders` | the atomic bookkeeping |
//! | `run`, `request`, `arena`, `geometry` | plain values |

mod ahead;
mod arena;
mod backend;
mod bitmap;
mod budget;
mod geometry;
mod grow;
mod holders;
mod huge;
mod inspect;
mod isolation;
mod map;
mod release;
mod relocate;
mod request;
mod run;
mod search;
mod segment;
mod segment_table;
mod summary;
mod tenants;

pub(crate) use self::{
    arena::Arena,
    backend::Limits,
    geometry::Geometry,
    inspect::{PageState, SegmentView},
    isolation::Scope,
    map::Pages,
    relocate::Move,
    request::{Grant, Refusal, Source},
    run::{Address, Place, Run},
    tenants::Tenant,
};
pub use crate::storage::HugePages;

#[cfg(all(test, not(loom)))]
mod tests;
