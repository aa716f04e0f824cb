//! Bind groups that retain their tensors.

use std::{fmt, sync::Arc};

use wgpu::{BindingResource, BufferBinding, BufferSize, BufferUsages};

use super::{AnyTensor, GpuError, context::Context, region::Region, storage::Buffers};

/// wgpu cannot bind zero bytes, so an empty tensor gets a buffer of this size, which holds any
/// scalar, vector or matrix.
const PLACEHOLDER_BYTES: u64 = 64;

/// A wgpu bind group with the tensors that it names, which stay allocated as long as it lives.
///
/// Creating one costs more than a buffer does, so keep it across encoders where possible. Clones
/// share it.
#[derive(Clone)]
pub struct BindGroup(pub(super) Arc<Bound>);

pub(super) struct Bound {
    pub(super) group: wgpu::BindGroup,
    context: Arc<Context>,
    _tensors: Vec<Region>,
    /// In the order of their binding numbers. `None` stands for an empty tensor.
    windows: Vec<Option<Window>>,
}

/// What a dynamic entry can show. It retains nothing: a tensor that fits proves the buffer alive.
struct Window {
    buffer: wgpu::Buffer,
    bytes: u64,
}

impl BindGroup {
    /// Whether [`Pass::set_bind_group`](super::Pass) would accept these tensors for the dynamic entries.
    /// A [`GpuPool`](super::GpuPool) has several buffers, so keep a few bind groups and ask each.
    pub fn serves(&self, tensors: &[&dyn AnyTensor]) -> bool {
        self.offsets(&self.0.context, tensors).is_ok()
    }

    /// The dynamic offsets that choose `tensors`, for an encoder of `context`.
    pub(super) fn offsets(
        &self,
        context: &Arc<Context>,
        tensors: &[&dyn AnyTensor],
    ) -> Result<Vec<u32>, GpuError> {
        let mismatch = GpuError::DynamicMismatch;
        if !Arc::ptr_eq(context, &self.0.context) {
            return Err(GpuError::ForeignHandle);
        }
        if tensors.len() != self.0.windows.len() {
            return Err(mismatch("there must be one tensor for each dynamic entry"));
        }
        let offset = |(tensor, window): (&&dyn AnyTensor, &Option<Window>)| {
            tensor.region().check_member(context)?;
            match (tensor.region().bindable()?, window) {
                (None, None) => Ok(0),
                (Some(slice), Some(window)) if slice.size() == window.bytes => {
                    if *slice.buffer() != window.buffer {
                        return Err(mismatch("a tensor is in another buffer than its entry"));
                    }
                    slice.offset().try_into().or(Err(mismatch("a tensor starts past 4 GiB")))
                }
                _ => Err(mismatch("a tensor has another length than its entry")),
            }
        };
        tensors.iter().zip(&self.0.windows).map(offset).collect()
    }
}

impl fmt::Debug for BindGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BindGroup").field(&self.0.group).finish()
    }
}

/// The entries of a [`BindGroup`], from `bind_group` on either kind of pool.
///
/// A binding covers a tensor's length, so `arrayLength` is right. An empty tensor is bound as 64 zero
/// bytes of its own, since wgpu has no empty binding.
#[must_use]
pub struct BindGroupBuilder<'a> {
    storage: &'a Buffers,
    layout: &'a wgpu::BindGroupLayout,
    tensors: Vec<Entry<'a>>,
    others: Vec<wgpu::BindGroupEntry<'a>>,
}

struct Entry<'a> {
    binding: u32,
    region: &'a Region,
    dynamic: bool,
}

impl<'a> BindGroupBuilder<'a> {
    pub(super) fn new(storage: &'a Buffers, layout: &'a wgpu::BindGroupLayout) -> Self {
        Self { storage, layout, tensors: Vec::new(), others: Vec::new() }
    }

    /// Binds a tensor, and retains it.
    pub fn tensor(mut self, binding: u32, tensor: &'a dyn AnyTensor) -> Self {
        self.tensors.push(Entry { binding, region: tensor.region(), dynamic: false });
        self
    }

    /// Makes an entry with a dynamic offset, for any tensor with the buffer and the length of `like`.
    /// The tensor is chosen, and retained, when the group is set in a pass.
    pub fn dynamic(mut self, binding: u32, like: &'a dyn AnyTensor) -> Self {
        self.tensors.push(Entry { binding, region: like.region(), dynamic: true });
        self
    }

    /// Binds something that is no tensor, such as a texture or a buffer of your own, without a
    /// dynamic offset.
    pub fn resource(mut self, binding: u32, resource: BindingResource<'a>) -> Self {
        self.others.push(wgpu::BindGroupEntry { binding, resource });
        self
    }

    /// Creates the bind group.
    ///
    /// # Errors
    ///
    /// [`GpuError::ForeignHandle`]; [`GpuError::Misaligned`] for a slice that starts off the pool's
    /// alignment; [`GpuError::Rejected`] if the entries do not match the layout.
    pub fn build(self) -> Result<BindGroup, GpuError> {
        let Self { storage: Buffers { context, label, .. }, layout, mut tensors, others } = self;
        context.check_alive()?;
        tensors.sort_by_key(|entry| entry.binding);
        let (mut ranges, mut retained, mut windows) = (Vec::new(), Vec::new(), Vec::new());
        for Entry { binding, region, dynamic } in tensors {
            region.check_member(context)?;
            let slice = region.bindable()?;
            let (buffer, offset, bytes) = match slice {
                Some(slice) => (slice.buffer().clone(), slice.offset(), slice.size()),
                None => {
                    let usage = BufferUsages::STORAGE | BufferUsages::UNIFORM;
                    (context.create_buffer(label, PLACEHOLDER_BYTES, usage)?, 0, PLACEHOLDER_BYTES)
                }
            };
            if dynamic {
                windows.push(slice.map(|_| Window { buffer: buffer.clone(), bytes }));
            } else {
                retained.push(region.clone());
            }
            ranges.push((
                binding,
                buffer,
                if dynamic { 0 } else { offset },
                BufferSize::new(bytes),
            ));
        }
        let entries: Vec<_> = (ranges.iter())
            .map(|&(binding, ref buffer, offset, size)| wgpu::BindGroupEntry {
                binding,
                resource: BindingResource::Buffer(BufferBinding { buffer, offset, size }),
            })
            .chain(others)
            .collect();
        let descriptor =
            wgpu::BindGroupDescriptor { label: Some(label), layout, entries: &entries };
        let group = context.guard(|| context.device.create_bind_group(&descriptor))?;
        let context = Arc::clone(context);
        Ok(BindGroup(Arc::new(Bound { group, context, _tensors: retained, windows })))
    }
}

impl fmt::Debug for BindGroupBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BindGroupBuilder").field("layout", self.layout).finish_non_exhaustive()
    }
}
