//! What the commands of one encoder name, kept from others until they are submitted.
//!
//! Then the memory can be reused at once: the queue runs whatever a new owner uploads or submits after
//! them. So dropping a recording is all that it takes, and no callback.

use std::sync::Arc;

use bytemuck::Pod;

use super::{
    AnyTensor, BindGroup, GpuError, GpuTensor, Temp,
    cache::Key,
    context::Context,
    memory::{Arena, Memory},
    recycler::Recycler,
    region::Region,
    share::Share,
    storage::Buffers,
    stream::{Stream, StreamId, new_stream_id},
    tensor::bytes_of,
    uniforms::Uniforms,
    wgpu::{self, BufferSlice},
};
use crate::{AllocError, OffsetPool};

pub(super) struct Recording {
    id: StreamId,
    /// What is held up to the submit, whether or not it has been dropped.
    retained: Vec<Arc<Memory>>,
    groups: Vec<BindGroup>,
    /// What the open pass has bound, which its later commands may still name.
    pub(super) bound: Vec<InPass>,
    /// Those of the last group, kept for their capacity.
    pub(super) keys: Vec<Key>,
    pub(super) uniforms: Uniforms,
    pub(super) source: Source,
}

pub(super) struct InPass {
    pub(super) group: u32,
    pub(super) is_read: bool,
    pub(super) memory: Arc<Memory>,
}

#[allow(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub(super) enum Source {
    Pool(Recycler),
    Blocks(Arc<Arena>),
}

impl Source {
    #[inline]
    pub(super) fn storage(&self) -> &Buffers {
        match self {
            Self::Pool(recycler) => recycler.stream.pool.storage(),
            Self::Blocks(arena) => &arena.storage,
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
    pub(super) fn of_pool(pool: &OffsetPool<Buffers>) -> Self {
        Self::new(|id| Source::Pool(Recycler::new(Stream::new(pool.clone(), id))))
    }

    pub(super) fn of_blocks(arena: &Arc<Arena>) -> Self {
        Self::new(|_| Source::Blocks(Arc::clone(arena)))
    }

    fn new(source: impl FnOnce(StreamId) -> Source) -> Self {
        let (id, (groups, bound, keys, uniforms)) = (new_stream_id(), Default::default());
        Self {
            id,
            retained: Vec::with_capacity(64),
            groups,
            bound,
            keys,
            uniforms,
            source: source(id),
        }
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.source.storage().context
    }

    #[inline]
    pub(super) fn temp<T: Pod>(&mut self, len: usize) -> Temp<T> {
        // No pool has that much, so an overflow is refused like any other size.
        let bytes @ 1.. = bytes_of::<T>(len).unwrap_or(u64::MAX) else {
            return Temp(GpuTensor::new(Region::default(), len));
        };
        let mut memory = self.source.recycler().and_then(|it| it.records.pop()).unwrap_or_default();
        Arc::get_mut(&mut memory).expect("it has no other handle").make_temp(self.id, bytes);
        Temp(GpuTensor::new(Region::new(Share::Counted(memory), bytes), len))
    }

    /// Notes that a command reads `region`.
    #[inline(always)]
    pub(super) fn read<'a>(&mut self, region: &'a Region) -> Result<Option<&'a Memory>, GpuError> {
        let Some(memory) = region.memory() else { return Ok(None) };
        self.hold(memory)?;
        if memory.is_placed() { Ok(Some(memory)) } else { Err(GpuError::Unwritten) }
    }

    /// Notes that a command writes to `region`. A new intermediate goes apart from `inputs`, and from
    /// what the open pass reads.
    #[inline]
    pub(super) fn write<'a>(
        &mut self,
        region: &'a Region,
        inputs: &[&Memory],
    ) -> Result<Option<&'a Memory>, GpuError> {
        let Some(memory) = region.memory() else { return Ok(None) };
        self.hold(memory)?;
        if !memory.is_placed() {
            let recycler = self.source.recycler().ok_or(NO_POOL)?;
            let in_pass = self.bound.iter().filter(|it| it.is_read).map(|it| &*it.memory);
            let all: Vec<&Memory>;
            let inputs = if self.bound.is_empty() {
                inputs
            } else {
                all = in_pass.chain(inputs.iter().copied()).collect();
                &all
            };
            recycler.place(memory, inputs).map_err(Buffers::reword)?;
        }
        Ok(Some(memory))
    }

    /// Keeps `memory` from others, and from later commands for as long as it has handles.
    #[inline(always)]
    fn hold(&mut self, memory: &Arc<Memory>) -> Result<(), GpuError> {
        if memory.is_held_by(self.id) {
            return Ok(());
        }
        if memory.is_pending() {
            return Err(GpuError::Unsubmitted);
        }
        memory.set_holder(self.id);
        if !self.source.recycler().is_some_and(|recycler| recycler.watch(memory)) {
            self.retained.push(Arc::clone(memory));
        }
        Ok(())
    }

    /// Unless the pass `runs_in_order`, its groups are never replaced, so one read of each buffer will do.
    pub(super) fn keep_bound(&mut self, new: InPass, runs_in_order: bool) {
        let is_known = |it: &InPass| it.memory.address().buffer == new.memory.address().buffer;
        match runs_in_order {
            true => self.bound.push(new),
            false => {
                self.retained.push(Arc::clone(&new.memory));
                if new.is_read && !self.bound.iter().any(is_known) {
                    self.bound.push(new);
                }
            }
        }
    }

    /// Lets a region that has been named say which buffer it is in.
    pub(super) fn settle(&mut self, region: &Region) {
        if let (Some(recycler), Some(memory)) = (self.source.recycler(), region.memory()) {
            recycler.settle(memory);
        }
    }

    /// The range of a region that has been named, for a copy or a clear.
    pub(super) fn copyable<'t>(
        &mut self,
        region: &'t Region,
    ) -> Result<Option<BufferSlice<'t>>, GpuError> {
        self.settle(region);
        region.check_member(self.context())?;
        Ok(region.copyable()?.map(|(slice, _)| slice))
    }

    /// Holds a tensor up to the submit, since there is no telling which commands will name its range.
    pub(super) fn retain<'t>(
        &mut self,
        tensor: &'t dyn AnyTensor,
    ) -> Result<Option<BufferSlice<'t>>, GpuError> {
        let region = tensor.region();
        self.write(region, &[])?;
        let slice = self.copyable(region)?;
        self.retained.extend(region.memory().cloned());
        Ok(slice)
    }

    /// Holds a group and its dynamic tensors up to the submit, and returns their offsets.
    pub(super) fn retain_group(
        &mut self,
        group: &BindGroup,
        dynamic: &[&dyn AnyTensor],
    ) -> Result<Vec<wgpu::DynamicOffset>, GpuError> {
        let offsets = group.offsets(self.context(), dynamic)?;
        self.retained.extend(dynamic.iter().filter_map(|tensor| tensor.region().memory().cloned()));
        self.groups.push(group.clone());
        Ok(offsets)
    }

    /// To be called once, after the last command and before the submit.
    pub(super) fn upload_uniforms(&self) -> Result<(), GpuError> {
        self.uniforms.upload(self.source.storage())
    }

    pub(super) fn mark_submitted(&mut self) {
        self.source.recycler().map(Recycler::mark_submitted);
    }
}
