//! The layout of a shader pool's buffer, and WGSL that matches it. The loom models compile this file too,
//! so it must not use wgpu.

use crate::{base::error::AllocError, block_pool::BlockLayout};

/// The counters at the start of the buffer.
pub(super) const HEADER_WORDS: usize = 5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) block: BlockLayout,
    pub(super) blocks: u32,
    /// The length of the ring. `ring.wgsl` explains why it needs twice as many slots as blocks.
    slots: u64,
    /// Where the first block starts.
    pub(super) blocks_offset: u64,
    pub(super) total_bytes: u64,
}

impl Shape {
    pub(super) fn new(
        block_bytes: u64,
        blocks: usize,
        blocks_alignment: u64,
    ) -> Result<Self, AllocError> {
        let block = BlockLayout::new(block_bytes, 32)?;
        let (blocks, blocks_bytes) = block.arena(blocks as u64)?;
        let slots = (2 * u64::from(blocks)).next_power_of_two();
        let ring_bytes = 4 * (HEADER_WORDS as u64 + slots + u64::from(blocks));
        let blocks_offset = ring_bytes.next_multiple_of(blocks_alignment);
        let total_bytes = blocks_offset.checked_add(blocks_bytes).ok_or(AllocError::Overflow)?;
        Ok(Self { block, blocks, slots, blocks_offset, total_bytes })
    }

    pub(super) fn ring_wgsl(
        &self,
        name: &str,
        group: u32,
        binding: u32,
        data_type: &str,
    ) -> String {
        self.fill_in(include_str!("ring.wgsl"))
            .replace("$GROUP", &group.to_string())
            .replace("$BINDING", &binding.to_string())
            .replace("$NAME", name)
            .replace("$TYPE", data_type)
    }

    pub(super) fn host_wgsl(&self) -> String {
        self.ring_wgsl("pool", 0, 0, "u32") + &self.fill_in(include_str!("host.wgsl"))
    }

    fn fill_in(&self, template: &str) -> String {
        let numbers = [
            ("$BLOCKS", self.blocks.into()),
            ("$SLOTS", self.slots),
            ("$STRIDE_BYTES", self.block.stride_bytes),
            ("$OWNED_BYTES", self.blocks_offset - 4 * (HEADER_WORDS as u64 + self.slots)),
        ];
        let mut text = template.to_owned();
        for (name, number) in numbers {
            text = text.replace(name, &format!("{number}u"));
        }
        text
    }
}
