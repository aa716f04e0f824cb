//! Where equal blocks lie in one range of memory.

use crate::{base::error::AllocError, storage::checked_alignment};

/// The size and spacing of blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockLayout {
    pub(crate) block_bytes: u64,
    pub(crate) stride_bytes: u64,
    pub(crate) alignment: u64,
}

impl BlockLayout {
    pub(crate) fn new(block_bytes: u64, alignment: u64) -> Result<Self, AllocError> {
        let alignment = checked_alignment(alignment)?;
        if block_bytes == 0 {
            return Err(AllocError::InvalidConfig("the block size is zero"));
        }
        let stride_bytes =
            block_bytes.checked_next_multiple_of(alignment).ok_or(AllocError::Overflow)?;
        Ok(Self { block_bytes, stride_bytes, alignment })
    }

    /// The capacity of the ring for `blocks` blocks, and the bytes that they take together.
    pub(crate) fn arena(&self, blocks: u64) -> Result<(u32, u64), AllocError> {
        let bytes = blocks.checked_mul(self.stride_bytes).ok_or(AllocError::Overflow)?;
        match u32::try_from(blocks) {
            Ok(0) => Err(AllocError::InvalidConfig("the pool would hold no block")),
            Ok(capacity) if capacity <= 1 << 31 => Ok((capacity, bytes)),
            _ => Err(AllocError::InvalidConfig("the pool would hold more than 2^31 blocks")),
        }
    }

    #[inline]
    pub(crate) fn offset(&self, index: u32) -> u64 {
        u64::from(index) * self.stride_bytes
    }
}
