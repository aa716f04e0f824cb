//! The core: equal blocks, known by index, and a lock-free ring of the free ones.
//!
//! [`BlockPool`] puts one ring over one fixed range of host memory. The size-class front end puts a
//! ring in each of its slabs.

mod free_blocks;
mod host;
mod layout;
mod ring;

pub use self::host::{Block, BlockPool, BlockPoolBuilder};
#[cfg(feature = "std")]
pub(crate) use self::ring::Ring;
pub(crate) use self::{free_blocks::FreeBlocks, layout::BlockLayout, ring::Claimed};
