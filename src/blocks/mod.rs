//! The fixed-block core: equal blocks, known by index, and a ring of the free ones.

mod layout;
mod ring;

pub(crate) use layout::BlockLayout;
#[cfg(feature = "std")]
pub(crate) use layout::checked_alignment;
#[cfg(feature = "std")]
pub(crate) use ring::Ring;
pub(crate) use ring::{Claimed, PaddedRing};
