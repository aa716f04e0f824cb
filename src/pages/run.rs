//! A run of pages, and how it is named.

use std::ptr;

/// Where a range starts in host memory. On a device it means nothing and is never followed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address(pub(crate) *mut u8);

// SAFETY: an address is only passed along. Those who follow one prove for themselves that they may.
#[allow(unsafe_code)]
unsafe impl Send for Address {}
// SAFETY: as above.
#[allow(unsafe_code)]
unsafe impl Sync for Address {}

impl Address {
    pub(crate) const NONE: Self = Self(ptr::null_mut());

    #[inline]
    pub(crate) fn plus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes as usize))
    }
}

/// A segment's id and a byte offset in it, in one number. Places in different
/// segments are never adjacent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place(pub(crate) u64);

impl Place {
    const OFFSET_BITS: u32 = 40;
    pub(super) const MAX_SEGMENT_BYTES: u64 = 1 << (Self::OFFSET_BITS - 1);
    pub(super) const MAX_SEGMENTS: u32 = 1 << (64 - Self::OFFSET_BITS);

    pub(crate) fn new(segment: u32, offset: u64) -> Self {
        Self((u64::from(segment) << Self::OFFSET_BITS) | offset)
    }

    #[inline]
    pub(crate) fn segment(self) -> u32 {
        (self.0 >> Self::OFFSET_BITS) as u32
    }

    #[inline]
    pub(crate) fn offset(self) -> u64 {
        self.0 & ((1 << Self::OFFSET_BITS) - 1)
    }

    #[inline]
    pub(crate) fn plus(self, bytes: u64) -> Self {
        Self(self.0 + bytes)
    }
}

/// Consecutive pages of one segment, owned by whoever holds this value.
#[derive(Debug)]
#[must_use]
pub(crate) struct Run {
    place: Place,
    address: Address,
    bytes: u64,
}

impl Run {
    /// # Safety
    ///
    /// The caller holds these pages in another form, and gives that up.
    #[inline]
    #[allow(unsafe_code)]
    pub(crate) unsafe fn from_held(place: Place, address: Address, bytes: u64) -> Self {
        Self { place, address, bytes }
    }

    #[inline]
    pub(crate) fn place(&self) -> Place {
        self.place
    }

    #[inline]
    pub(crate) fn address(&self) -> Address {
        self.address
    }

    #[inline]
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline]
    pub(crate) fn end(&self) -> Place {
        self.place.plus(self.bytes)
    }
}
