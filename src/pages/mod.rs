//! The map of the pages that no thread holds, in segments, under a byte budget.
//!
//! A page is *taken* (part of a [`Run`] that somebody holds), *idle* (free, with memory behind
//! it), uncommitted or retired. Reserved bytes are the taken and the idle. Heaps and slabs get their pages
//! here, the lowest that will do, and leave here what others should have.

mod bitmap;
mod budget;
mod chunks;
mod decommit;
mod geometry;
mod grow;
mod huge;
mod inspect;
mod isolation;
mod map;
mod release;
mod relocate;
mod retire;
mod run;
mod segment;
mod summary;
mod tenants;
mod trust;

pub use self::huge::HugePages;
pub(crate) use self::{
    geometry::Geometry,
    grow::{Grant, Refusal, Source},
    inspect::{PageState, SegmentView},
    isolation::Scope,
    map::{Limits, Pages},
    relocate::Move,
    run::{Address, Place, Run},
    segment::Arena,
    tenants::Tenant,
};
