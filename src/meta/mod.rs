//! Containers for bookkeeping. Those that threads share are lock-free.
//!
//! They take memory from `System` and never from the global allocator, which may be the very pool
//! that they belong to, and they report failure instead of aborting.

mod array;
mod id_set;
mod once_box;
mod table;

pub(crate) use self::{
    array::{Array, boxed, unbox},
    id_set::IdSet,
    once_box::OnceBox,
    table::Table,
};
