//! Fixed blocks that shaders claim and free. `ring.wgsl` has the protocol.

mod shape;

use std::{borrow::BorrowMut, fmt, sync::Arc};

use bytemuck::Pod;

use self::shape::{HEADER_WORDS, Shape};
use super::{
    AnyPass, AnyTensor, Bind, Encoder, GpuError, GpuPool, GpuTensor, Pass, ReadBack, Temp,
    region::Region,
    tensor::sealed::Sealed,
    wgpu::{self, ComputePass, ComputePipeline},
};

/// A fixed number of equal blocks that shaders claim and free, with no trip to the host.
///
#[doc = include_str!("../../../docs/shader-pool.md")]
#[derive(Clone)]
pub struct ShaderPool(Arc<Inner>);

struct Inner {
    pool: GpuPool,
    /// The ring, and then the blocks.
    memory: GpuTensor<u8>,
    shape: Shape,
    publish_frees: ComputePipeline,
    /// The layout of `publish_frees`. It is kept because wgpu may return a new object on each request,
    /// which would miss the bind group cache.
    layout: wgpu::BindGroupLayout,
    reset: ComputePipeline,
    claim: ComputePipeline,
    free: ComputePipeline,
    unclaim: ComputePipeline,
}

/// The counters of a [`ShaderPool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShaderPoolStats {
    /// The blocks that have no owner.
    pub free: u32,
    /// Those of them that wait for [`Encoder::publish_frees`].
    pub unpublished: u32,
    /// The claims that found no block. It wraps.
    pub refused: u32,
    /// The frees that were ignored, because the block was free or the index invalid. It wraps.
    pub misused: u32,
}

impl ShaderPool {
    /// What a claim gives when there is no block.
    pub const NONE: u32 = u32::MAX;

    /// A pool of `blocks` blocks of `block_bytes` bytes, all zero, in a dedicated buffer of `pool`.
    ///
    /// # Errors
    ///
    /// [`GpuError::Alloc`] if there are no blocks or no bytes, or if the blocks and their ring do not fit
    /// one storage binding or the budget; [`GpuError::Rejected`] if the device cannot run compute shaders
    /// on the pool's buffers; or [`GpuError::DeviceLost`].
    pub fn new(pool: &GpuPool, block_bytes: u64, blocks: usize) -> Result<Self, GpuError> {
        let shape = Shape::new(block_bytes, blocks, pool.alignment())?;
        let bytes = pool.0.storage().check_binding(shape.total_bytes)?;
        let len = usize::try_from(bytes).map_err(|_| crate::AllocError::Overflow)?;
        let memory = pool.dedicated().zeroed_of(len)?;
        if let Some(record) = memory.region().memory() {
            _ = record.is_shared_by_threads.set(());
        }
        let context = pool.context();
        let label = Some("tensorpool ring");
        let (layout, [publish_frees, reset, claim, free, unclaim]) = context.guard(|| {
            let source = wgpu::ShaderSource::Wgsl(shape.host_wgsl().into());
            let module = &context
                .device
                .create_shader_module(wgpu::ShaderModuleDescriptor { label, source });
            let pipelines = ["publish_frees", "reset", "claim", "free", "unclaim"].map(|name| {
                context.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                    label,
                    layout: None,
                    module,
                    entry_point: Some(name),
                    compilation_options: Default::default(),
                    cache: None,
                })
            });
            (pipelines[0].get_bind_group_layout(0), pipelines)
        })?;
        let inner = Inner {
            pool: pool.clone(),
            memory,
            shape,
            publish_frees,
            layout,
            reset,
            claim,
            free,
            unclaim,
        };
        let this = Self(Arc::new(inner));
        this.reset()?;
        Ok(this)
    }

    /// WGSL to put before your own. It declares the pool as `name`, at this group and binding, with blocks
    /// of `data_type`. The text fits only pools with the same block size and count.
    ///
    /// | in WGSL | is |
    /// | --- | --- |
    /// | `name_claim()` | the index of a block, or `name_NONE` |
    /// | `name_free(index)` | a call that frees the block |
    /// | `name.blocks[index].data` | the block's data |
    pub fn wgsl(&self, name: &str, group: u32, binding: u32, data_type: &str) -> String {
        self.0.shape.ring_wgsl(name, group, binding, data_type)
    }

    /// The number of blocks, free or not.
    pub fn capacity(&self) -> usize {
        self.0.shape.blocks as usize
    }

    /// All the blocks as one tensor, for a shader that only reads them, such as a vertex shader.
    pub fn arena(&self) -> GpuTensor<u32> {
        let Shape { blocks_offset, total_bytes, .. } = self.0.shape;
        self.part(blocks_offset, total_bytes - blocks_offset)
    }

    /// A handle to the elements that fit in a block, to fill it or to read it. It does not own the block,
    /// so use it only while you do.
    ///
    /// # Errors
    ///
    /// [`GpuError::OutOfBounds`], as for [`NONE`](Self::NONE).
    pub fn block<T: Pod>(&self, index: u32) -> Result<GpuTensor<T>, GpuError> {
        let Shape { block, blocks, blocks_offset, .. } = self.0.shape;
        if index >= blocks {
            let (start, len) = (index as usize, self.capacity());
            return Err(GpuError::OutOfBounds { start, end: start.saturating_add(1), len });
        }
        let mut region =
            self.region().part(blocks_offset + block.offset(index), block.stride_bytes);
        region.bytes = block.block_bytes;
        Ok(GpuTensor::filling(region))
    }

    /// Claims `count` blocks for the host, after all that has been submitted. The result has their indices,
    /// with [`NONE`](Self::NONE) for each that was refused. If it is dropped or fails, the blocks are freed again.
    pub fn claim(&self, count: usize) -> ReadBack<u32> {
        let mut encoder = self.0.pool.encoder();
        let indices = encoder.temp_of(count);
        let bindings = [Bind::Write(self), Bind::Write(&indices)];
        if let Err(error) = self.run(&mut encoder, &self.0.claim, &bindings, count) {
            return ReadBack::failed(error);
        }
        let pool = self.clone();
        // That fails if the claim never ran, or the device is lost. Then there is nothing to free.
        encoder.commit_and_read(&indices).or_undo(move || _ = pool.unclaim(&indices))
    }

    /// Frees the blocks of a claim whose indices nobody has got.
    fn unclaim(&self, indices: &Temp<u32>) -> Result<(), GpuError> {
        let mut encoder = self.0.pool.encoder();
        let bindings = [Bind::Write(self), Bind::Write(indices)];
        self.run(&mut encoder, &self.0.unclaim, &bindings, indices.len())?;
        encoder.publish_frees(self)?;
        encoder.commit_out_of_order()
    }

    /// Frees blocks from the host, after all that has been submitted, and publishes every free so far.
    ///
    /// # Errors
    ///
    /// As [`GpuPool::copied`] and [`Encoder::commit`]. Then none is freed.
    pub fn free(&self, indices: &[u32]) -> Result<(), GpuError> {
        let mut encoder = self.0.pool.encoder();
        let indices = self.0.pool.copied(indices)?;
        let bindings = [Bind::Write(self), Bind::Write(&indices)];
        self.run(&mut encoder, &self.0.free, &bindings, indices.len())?;
        encoder.publish_frees(self)?;
        encoder.commit()
    }

    /// Frees every block and zeroes the counters, after all that has been submitted. Blocks keep their data.
    ///
    /// # Errors
    ///
    /// As [`Encoder::commit`].
    pub fn reset(&self) -> Result<(), GpuError> {
        let mut encoder = self.0.pool.encoder();
        self.run(&mut encoder, &self.0.reset, &[Bind::Write(self)], self.capacity())?;
        encoder.commit()
    }

    /// Waits for all that has been submitted, and returns the counters.
    ///
    /// # Errors
    ///
    /// As [`GpuTensor::read`].
    #[cfg(not(target_family = "wasm"))]
    pub fn stats(&self) -> Result<ShaderPoolStats, GpuError> {
        self.header().read().map(ShaderPoolStats::new)
    }

    /// Like [`stats`](Self::stats), without blocking.
    pub fn stats_async(
        &self,
    ) -> impl Future<Output = Result<ShaderPoolStats, GpuError>> + Send + use<> {
        let header = self.header().read_async();
        async move { header.await.map(ShaderPoolStats::new) }
    }

    fn header(&self) -> GpuTensor<[u32; HEADER_WORDS]> {
        self.part(0, 4 * HEADER_WORDS as u64)
    }

    fn part<T: Pod>(&self, offset: u64, bytes: u64) -> GpuTensor<T> {
        GpuTensor::filling(self.region().part(offset, bytes))
    }

    /// Records a kernel that loops over `len` items.
    fn run(
        &self,
        encoder: &mut Encoder,
        kernel: &ComputePipeline,
        bindings: &[Bind<'_>],
        len: usize,
    ) -> Result<(), GpuError> {
        // Every device allows 0xFFFF workgroups. An empty list gets none, and so is never bound.
        let workgroups = len.div_ceil(64).min(0xFFFF) as u32;
        encoder.dispatch(kernel, bindings, [workgroups, 1, 1])
    }
}

impl ShaderPoolStats {
    fn new(header: Vec<[u32; HEADER_WORDS]>) -> Self {
        let [head, tail, limit, refused, misused] = header[0];
        Self {
            free: tail.wrapping_sub(head),
            unpublished: tail.wrapping_sub(limit),
            refused,
            misused,
        }
    }
}

impl Encoder {
    /// Lets later dispatches claim the blocks that earlier ones have freed. It is one tiny dispatch.
    ///
    /// # Errors
    ///
    /// [`GpuError::ForeignHandle`].
    pub fn publish_frees(&mut self, pool: &ShaderPool) -> Result<(), GpuError> {
        self.dispatch(&pool.0.publish_frees, &[Bind::Write(pool)], [1; 3])
    }
}

impl<P: AnyPass> Pass<'_, P> {
    /// Like [`Encoder::publish_frees`]. Set your pipeline and group 0 again afterwards.
    ///
    /// # Errors
    ///
    /// [`GpuError::ForeignHandle`].
    pub fn publish_frees<'p>(&mut self, pool: &ShaderPool) -> Result<(), GpuError>
    where
        P: BorrowMut<ComputePass<'p>>,
    {
        self.bind(0, &pool.0.layout, &[Bind::Write(pool)])?;
        let pass: &mut ComputePass<'p> = (**self).borrow_mut();
        pass.set_pipeline(&pool.0.publish_frees);
        pass.dispatch_workgroups(1, 1, 1);
        Ok(())
    }
}

/// To be bound as [`Bind::Write`].
impl AnyTensor for ShaderPool {}

impl Sealed for ShaderPool {
    fn region(&self) -> &Region {
        self.0.memory.region()
    }
}

impl fmt::Debug for ShaderPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShaderPool")
            .field("stride_bytes", &self.0.shape.block.stride_bytes)
            .field("capacity", &self.capacity())
            .finish()
    }
}
