//! Equal blocks, known by index, and a ring of the free ones: in one fixed arena for the block
//! pools, and in slabs that come and go for the size classes.

#[cfg(feature = "std")]
mod class;
mod fixed;
mod layout;
mod ring;
#[cfg(feature = "std")]
mod slabs;

#[cfg(loom)]
pub(crate) use self::ring::Ring;
#[cfg(feature = "std")]
pub(crate) use self::{
    class::{CLASSES, ClassTable, SizeClasses},
    slabs::{Block, SlabView, Slabs},
};
pub(crate) use self::{fixed::FreeBlocks, layout::BlockLayout, ring::Claimed};
