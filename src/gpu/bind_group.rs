//! Bind groups that retain their tensors.

use std::{borrow::Cow, fmt, sync::Arc};

use super::{
    AnyTensor, GpuError,
    cache::{Entries, Key, Layout},
    context::Context,
    region::Region,
    storage::Buffers,
    wgpu::{self, BindingResource},
};

/// A wgpu bind group with the tensors that it names, which stay allocated as long as it lives.
///
/// Clones share it. [`Encoder::dispatch`](super::Encoder::dispatch) and [`Pass::bind`](super::Pass::bind)
/// need none, and let memory be reused sooner.
#[derive(Clone)]
pub struct BindGroup(pub(super) Arc<Group>);

pub(super) struct Group {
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
            tensor.region().check_usable(context)?;
            match (tensor.region().bindable(context)?, window) {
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
/// A binding covers a tensor's length, so `arrayLength` is right. An empty tensor is bound as 64
/// bytes of no tensor, since wgpu has no empty binding.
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
    ///
    /// **The shader must not call `arrayLength` on such an entry,** nor rely on its bounds. DX12 binds it
    /// up to the end of the buffer, over other tensors. Pass the length in a uniform.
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

    /// Finds the bind group in the pool's cache, or creates it.
    ///
    /// # Errors
    ///
    /// [`GpuError::ForeignHandle`] or [`GpuError::Unsubmitted`]; [`GpuError::Misaligned`] for a slice
    /// that starts off the pool's alignment; [`GpuError::Alloc`] for a tensor larger than a binding;
    /// [`GpuError::Rejected`] if the entries do not match the layout.
    pub fn build(self) -> Result<BindGroup, GpuError> {
        let Self { storage, layout, mut tensors, others } = self;
        let (context, layout) =
            (Arc::clone(&storage.context), Layout::Given(Cow::Borrowed(layout)));
        context.check_alive()?;
        tensors.sort_by_key(|entry| entry.binding);
        let (mut keys, mut ranges, mut retained, mut windows): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            Default::default();
        for Entry { binding, region, dynamic } in tensors {
            region.check_usable(&context)?;
            let (mut key, mut slice) = (
                Key::of(binding, false, region, region.memory().map(|it| &**it)),
                region.bindable(&context)?,
            );
            if dynamic {
                (key.address.offset, slice) = (0, slice.map(|it| it.buffer().slice(..it.size())));
                windows
                    .push(slice.map(|it| Window { buffer: it.buffer().clone(), bytes: it.size() }));
            } else {
                retained.push(region.clone());
            }
            keys.push(key);
            ranges.push((binding, slice));
        }
        let group = match storage.cached_group(&layout, &keys).filter(|_| others.is_empty()) {
            Some(group) => group,
            None => storage.new_group(&layout, &keys, Entries { ranges, others })?,
        };
        Ok(BindGroup(Arc::new(Group { group, context, _tensors: retained, windows })))
    }
}

impl fmt::Debug for BindGroupBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BindGroupBuilder").field("layout", self.layout).finish_non_exhaustive()
    }
}
