//! Retains the tensors that one encoder's commands use, until those commands are submitted.
//!
//! After the submit the memory can be reused at once, because the queue orders a new owner's uploads and
//! submits after these commands. So dropping the recording releases the tensors, and no completion
//! callback is needed.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use bytemuck::Pod;

use super::{
    AnyTensor, GpuError, GpuTensor, Temp,
    cache::Key,
    context::Context,
    member::Member,
    memory::{BlockStore, Memory},
    order::{self, Access},
    recycler::Recycler,
    region::Region,
    share::Share,
    storage::Buffers,
    stream::{Stream, StreamId, new_stream_id},
    tensor::bytes_of,
    uniforms::Uniforms,
    wgpu::BufferSlice,
};
use crate::{AllocError, OffsetPool};

pub(super) struct Recording {
    id: StreamId,
    /// Memory that stays allocated until the submit, even if its tensors are dropped.
    retained: Vec<Arc<Memory>>,
    /// The encoders that must be submitted before this one, each with memory that both name.
    earlier: Vec<(StreamId, Arc<Memory>)>,
    /// By address, the arenas whose blocks have been noted since another encoder last recorded on this thread.
    noted_arenas: BTreeSet<(usize, Access)>,
    /// What the open pass has bound, which its later commands may still name.
    pub(super) bound: Vec<BoundTensor>,
    /// The cache keys of the group being bound. The vector is reused to avoid allocating.
    pub(super) keys: Vec<Key>,
    pub(super) uniforms: Uniforms,
    pub(super) member: Arc<Member>,
    pub(super) source: Source,
}

/// A tensor in one of the open pass's bind groups.
pub(super) struct BoundTensor {
    pub(super) group: u32,
    pub(super) is_read: bool,
    pub(super) memory: Arc<Memory>,
}

/// The pool that an encoder came from.
#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub(super) enum Source {
    Pool(Recycler),
    Blocks(Arc<BlockStore>),
}

impl Source {
    #[inline]
    pub(super) fn storage(&self) -> &Buffers {
        match self {
            Self::Pool(recycler) => recycler.stream.pool.storage(),
            Self::Blocks(store) => &store.storage,
        }
    }

    #[inline]
    pub(super) fn recycler(&mut self) -> Option<&mut Recycler> {
        if let Self::Pool(recycler) = self { Some(recycler) } else { None }
    }
}

pub(super) const NO_POOL: AllocError = AllocError::InvalidConfig(
    "a block pool's encoder cannot allocate: use the encoder of a sibling GpuPool",
);

impl Recording {
    pub(super) fn of_pool(pool: &OffsetPool<Buffers>, member: &Arc<Member>) -> Self {
        let id = new_stream_id();
        let recycler = Recycler::new(Stream::new(pool.clone(), id));
        Self::new(id, Source::Pool(recycler), Arc::clone(member))
    }

    pub(super) fn of_blocks(store: &Arc<BlockStore>) -> Self {
        Self::new(new_stream_id(), Source::Blocks(Arc::clone(store)), Arc::default())
    }

    fn new(id: StreamId, source: Source, member: Arc<Member>) -> Self {
        Self {
            id,
            retained: Vec::with_capacity(64),
            earlier: Vec::new(),
            noted_arenas: BTreeSet::new(),
            bound: Vec::new(),
            keys: Vec::new(),
            uniforms: Uniforms::default(),
            member,
            source,
        }
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.source.storage().context
    }

    #[inline]
    pub(super) fn temp<T: Pod>(&mut self, len: usize) -> Temp<T> {
        // An overflow becomes a size that no pool has, so the first write to the intermediate fails.
        let bytes = bytes_of::<T>(len).unwrap_or(u64::MAX);
        if bytes == 0 {
            return Temp(GpuTensor::new(Region::default(), len));
        }
        let recycled = self.source.recycler().and_then(|recycler| recycler.records.pop());
        let mut memory = recycled.unwrap_or_default();
        let record = Arc::get_mut(&mut memory).expect("an unused record has no other handle");
        record.make_temp(self.id, bytes);
        Temp(GpuTensor::new(Region::new(Share::Counted(memory), bytes), len))
    }

    /// Notes that a command reads `region`.
    #[inline(always)]
    pub(super) fn read<'a>(&mut self, region: &'a Region) -> Result<Option<&'a Memory>, GpuError> {
        let Some(memory) = region.memory() else { return Ok(None) };
        self.hold(memory, Access::Read, region)?;
        if memory.is_placed() { Ok(Some(memory)) } else { Err(GpuError::Unwritten) }
    }

    /// Notes that a command writes to `region`. A new intermediate is placed outside the buffers of
    /// `inputs`, and outside those that the open pass reads.
    #[inline]
    pub(super) fn write<'a>(
        &mut self,
        region: &'a Region,
        inputs: &[&Memory],
    ) -> Result<Option<&'a Memory>, GpuError> {
        self.hold_and_place(region, Access::Write, inputs)
    }

    #[inline(always)]
    fn hold_and_place<'a>(
        &mut self,
        region: &'a Region,
        access: Access,
        inputs: &[&Memory],
    ) -> Result<Option<&'a Memory>, GpuError> {
        let Some(memory) = region.memory() else { return Ok(None) };
        self.hold(memory, access, region)?;
        if !memory.is_placed() {
            let recycler = self.source.recycler().ok_or(NO_POOL)?;
            if self.bound.is_empty() {
                recycler.place(memory, inputs).map_err(Buffers::to_gpu_error)?;
            } else {
                let read_in_pass =
                    self.bound.iter().filter(|bound| bound.is_read).map(|bound| &*bound.memory);
                let all_inputs: Vec<&Memory> = read_in_pass.chain(inputs.iter().copied()).collect();
                recycler.place(memory, &all_inputs).map_err(Buffers::to_gpu_error)?;
            }
        }
        Ok(Some(memory))
    }

    /// Keeps `memory` from other encoders until the submit. This encoder's later commands may reuse it
    /// once all its handles are dropped.
    #[inline(always)]
    fn hold(
        &mut self,
        memory: &Arc<Memory>,
        access: Access,
        region: &Region,
    ) -> Result<(), GpuError> {
        if memory.is_temp_of(self.id) {
            return Ok(());
        }
        if memory.is_pending() {
            return Err(GpuError::Unsubmitted);
        }
        if order::was_interrupted(self.id) {
            self.noted_arenas.clear();
        }
        self.note_use(memory, access, region.span());
        if !memory.blocks_in_use().is_empty() {
            self.note_blocks(memory, access);
        }
        Ok(())
    }

    /// Notes an access to each block that an `arena` reaches. There may be thousands, so it skips a repeat.
    fn note_blocks(&mut self, arena: &Arc<Memory>, access: Access) {
        if self.noted_arenas.insert((Arc::as_ptr(arena).addr(), access)) {
            for block in arena.blocks_in_use() {
                self.note_use(block, access, 0..u64::MAX);
            }
        }
    }

    fn note_use(&mut self, memory: &Arc<Memory>, access: Access, bytes: Range<u64>) {
        let is_first = memory.uses.note(self.id, access, bytes, |other| {
            if self.earlier.iter().all(|&(known, _)| known != other) {
                self.earlier.push((other, Arc::clone(memory)));
            }
        });
        if !is_first {
            return;
        }
        let is_watched = match self.source.recycler() {
            Some(recycler) => recycler.watch(memory),
            None => false,
        };
        if !is_watched {
            self.retained.push(Arc::clone(memory));
        }
    }

    /// Fails if another encoder is to write to `region`, which is about to move.
    pub(super) fn check_movable(&self, region: &Region) -> Result<(), GpuError> {
        match region.share.counted() {
            Some(memory) if memory.uses.has_other_writer(self.id, &region.span()) => {
                Err(order::GROW)
            }
            _ => Ok(()),
        }
    }

    /// Fails if these commands would run before conflicting ones that another encoder recorded earlier.
    pub(super) fn check_order(&self) -> Result<(), GpuError> {
        if self.earlier.iter().any(|(other, memory)| memory.uses.has(*other)) {
            return Err(order::COMMIT);
        }
        Ok(())
    }

    /// For commands whose order beside other encoders' does not matter.
    pub(super) fn ignore_order(&mut self) {
        self.earlier.clear();
    }

    /// Notes that the open pass has bound a tensor.
    pub(super) fn keep_bound(&mut self, new: BoundTensor, runs_in_order: bool) {
        if runs_in_order {
            self.bound.push(new);
            return;
        }
        // Draws are not ordered, so a render pass retains its tensors until the submit. `bound` then only
        // says which buffers the pass reads, and one entry for each buffer is enough.
        self.retained.push(Arc::clone(&new.memory));
        let buffer = new.memory.address().buffer;
        if new.is_read && !self.bound.iter().any(|bound| bound.memory.address().buffer == buffer) {
            self.bound.push(new);
        }
    }

    /// Gives an intermediate its `Owner`, so that the region can find its wgpu buffer. The region must
    /// have been passed to `read` or `write`.
    pub(super) fn attach_owner(&mut self, region: &Region) {
        if let (Some(recycler), Some(memory)) = (self.source.recycler(), region.memory()) {
            recycler.attach_owner(memory);
        }
    }

    /// The range to copy or clear, for a region that has been passed to `read` or `write`.
    pub(super) fn copyable<'t>(
        &mut self,
        region: &'t Region,
    ) -> Result<Option<BufferSlice<'t>>, GpuError> {
        self.attach_owner(region);
        region.check_member(self.context())?;
        Ok(region.copyable()?.map(|(slice, _)| slice))
    }

    /// Holds a tensor up to the submit, since there is no telling which commands will name its range.
    pub(super) fn retain<'t>(
        &mut self,
        tensor: &'t dyn AnyTensor,
        access: Access,
    ) -> Result<Option<BufferSlice<'t>>, GpuError> {
        let region = tensor.region();
        self.hold_and_place(region, access, &[])?;
        let slice = self.copyable(region)?;
        self.retained.extend(region.memory().cloned());
        Ok(slice)
    }

    /// To be called once, after the last command and before the submit.
    pub(super) fn upload_uniforms(&self) -> Result<(), GpuError> {
        self.uniforms.upload(self.source.storage())
    }

    pub(super) fn mark_submitted(&mut self) {
        if let Some(recycler) = self.source.recycler() {
            recycler.mark_submitted();
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let watched = self.source.recycler().map_or(&[][..], |recycler| recycler.inputs());
        for memory in self.retained.iter().chain(watched) {
            memory.uses.forget(self.id);
        }
    }
}
