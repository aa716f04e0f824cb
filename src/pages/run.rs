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

    #[inline]
    pub(crate) fn minus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_sub(bytes as usize))
    }
}

/// A segment's id and a byte offset in it, in one number whose top bit is clear. Places in
/// different segments are never adjacent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place(pub(crate) u64);

impl Place {
    const OFFSET_BITS: u32 = 40;
    pub(super) const MAX_SEGMENT_BYTES: u64 = 1 << (Self::OFFSET_BITS - 1);
    pub(super) const MAX_SEGMENTS: u32 = 1 << (63 - Self::OFFSET_BITS);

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
    pub(crate) place: Place,
    pub(crate) address: Address,
    pub(crate) bytes: u64,
}

impl Run {
    #[inline]
    pub(crate) fn end(&self) -> Place {
        self.place.plus(self.bytes)
    }

    /// Cuts off the first `bytes`, a whole number of pages.
    #[inline]
    pub(crate) fn split_front(&mut self, bytes: u64) -> Self {
        let front = Self { bytes, ..*self };
        self.place = self.place.plus(bytes);
        self.address = self.address.plus(bytes);
        self.bytes -= bytes;
        front
    }

    /// Joins a run that starts where this one ends.
    #[inline]
    pub(crate) fn append(&mut self, next: Self) {
        debug_assert_eq!(self.end(), next.place);
        self.bytes += next.bytes;
    }
}

/// How far into its run a buffer starts: a multiple of `alignment`, at most `slack`.
///
/// Buffers that all began on a page would fight over the same few cache sets.
#[inline]
pub(crate) fn stagger(place: Place, slack: u64, alignment_shift: u32) -> u64 {
    let fraction = place.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40;
    ((fraction * ((slack >> alignment_shift) + 1)) >> 24) << alignment_shift
}
