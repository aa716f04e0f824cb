//! Containers for bookkeeping. Those that threads share are lock-free.
//!
//! They take memory from `System` and never from the global allocator, which may be the very pool
//! that they belong to, and they report failure instead of aborting.

#[cfg(feature = "std")]
mod age;
mod array;
#[cfg(feature = "std")]
mod id_set;
#[cfg(feature = "std")]
mod once_box;
#[cfg(feature = "std")]
mod records;
#[cfg(feature = "std")]
mod table;

pub(crate) use self::array::Array;
#[cfg(feature = "std")]
pub(crate) use self::{
    age::least_age,
    array::{HEADER_BYTES, allocate, boxed, release_free_heap, unbox},
    id_set::IdSet,
    once_box::OnceBox,
    records::{Reader, Records},
    table::Table,
};
