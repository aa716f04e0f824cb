//! An encoder's small uniforms, gathered for one upload.

use super::{
    GpuError,
    memory::Address,
    storage::{Buffers, Settings},
    wgpu::{BufferSlice, BufferUsages},
};
use crate::{Allocation, OffsetPool, PoolBuilder};

/// The size of an encoder's first chunk. Each further chunk is twice the one before.
const FIRST_CHUNK_BYTES: u64 = 64 << 10;
/// WGSL rounds the size of a struct with a vector up to this.
const PADDED_TO_BYTES: usize = 16;

#[derive(Default)]
pub(super) struct Uniforms(Vec<Chunk>);

/// A range of a uniform buffer, and the bytes to upload to it.
struct Chunk {
    range: Allocation<Buffers>,
    address: Address,
    values: Vec<u8>,
}

impl Buffers {
    /// The pool for uniforms, created on first use. It gives a thread the same range at each step, so the
    /// step's bind groups stay cached.
    pub(super) fn uniform_pool(&self) -> Result<&OffsetPool<Self>, GpuError> {
        if let Some(pool) = self.uniforms.get() {
            return Ok(pool);
        }
        let label = format!("{} uniforms", self.label);
        let usages = BufferUsages::UNIFORM;
        let settings = Settings { label, usages, ..Settings::new(self.context.clone()) };
        let mut limits = PoolBuilder::default();
        if let Some(bytes) = self.spares.max_idle_bytes() {
            limits = limits.max_idle_bytes(bytes);
        }
        let pool = limits.build_offsets(Self::new(settings)?)?;
        Ok(self.uniforms.get_or_init(|| pool))
    }
}

impl Uniforms {
    /// Adds a value, and returns its address and its padded size.
    pub(super) fn push(
        &mut self,
        pool: &OffsetPool<Buffers>,
        value: &[u8],
    ) -> Result<(Address, u64), GpuError> {
        let padded = value.len().max(1).next_multiple_of(PADDED_TO_BYTES);
        let bytes = pool.storage().check_binding(padded as u64)?;
        let next_offset =
            |chunk: &Chunk| (chunk.values.len() as u64).next_multiple_of(pool.alignment());
        let has_room =
            self.0.last().is_some_and(|chunk| next_offset(chunk) + bytes <= chunk.range.len());
        if !has_room {
            let wanted = self.0.last().map_or(FIRST_CHUNK_BYTES, |chunk| chunk.range.len() * 2);
            let range = pool.allocate(wanted.max(bytes)).map_err(Buffers::to_gpu_error)?;
            let values = Vec::with_capacity(FIRST_CHUNK_BYTES as usize / 16);
            self.0.push(Chunk { address: range.address(), range, values });
        }
        let chunk = self.0.last_mut().expect("the last chunk has room");
        let offset = next_offset(chunk);
        chunk.values.resize(offset as usize + padded, 0);
        chunk.values[offset as usize..][..value.len()].copy_from_slice(value);
        Ok((chunk.address.plus(offset), bytes))
    }

    /// The buffer range for an address and a size that `push` returned.
    pub(super) fn slice(&self, address: Address, bytes: u64) -> BufferSlice<'_> {
        let mut buffers = self.0.iter().filter_map(|chunk| chunk.range.segment());
        let buffer =
            buffers.find(|buffer| buffer.id == address.buffer).expect("the address is in a chunk");
        buffer.raw.slice(address.offset..address.offset + bytes)
    }

    /// Queues the values. wgpu uploads them before the commands of the next submit.
    pub(super) fn upload(&self, storage: &Buffers) -> Result<(), GpuError> {
        for Chunk { address, values, .. } in &self.0 {
            storage.context.write(self.slice(*address, values.len() as u64), values)?;
        }
        Ok(())
    }
}
