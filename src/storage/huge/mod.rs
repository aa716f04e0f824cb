//! When memory gets transparent huge pages.
//!
//! Huge pages fault in several times as fast as small ones. But one byte written makes a whole huge page
//! resident, and the system cannot tell how much of it is in use. So a pool turns huge pages on only
//! after it has seen that recent small pages were written.
//!
//! The page map reports each commit and each release to a [`HugePagePolicy`]. The policy reaches the
//! system only through [`HugePaging`](super::HugePaging), and the map only through [`SegmentPages`].

mod allowance;
mod frames;
mod policy;
mod setting;

pub use self::setting::HugePages;
pub(crate) use self::{
    allowance::Allowance,
    frames::Frames,
    policy::{HugePagePolicy, SegmentPages},
};

#[cfg(all(test, not(loom)))]
mod tests;
