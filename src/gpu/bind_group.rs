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

/// The buffer and the length that a tensor must have to be bound to a dynamic entry.
///
/// It retains no memory. A tensor that matches it keeps the buffer alive by itself.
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

    /// The dynamic offsets that select `tensors`. `context` is that of the encoder that sets the group.
    pub(super) fn offsets(
        &self,
        context: &Arc<Context>,
        tensors: &[&dyn AnyTensor],
    ) -> Result<Vec<u32>, GpuError> {
        if !Arc::ptr_eq(context, &self.0.context) {
            return Err(GpuError::ForeignHandle);
        }
        if tensors.len() != self.0.windows.len() {
            return Err(GpuError::DynamicMismatch(
                "there must be one tensor for each dynamic entry",
            ));
        }
        tensors
            .iter()
            .zip(&self.0.windows)
            .map(|(tensor, window)| dynamic_offset(context, tensor.region(), window.as_ref()))
            .collect()
    }
}

/// The offset that moves a dynamic entry's `window` onto `region`.
fn dynamic_offset(
    context: &Arc<Context>,
    region: &Region,
    window: Option<&Window>,
) -> Result<u32, GpuError> {
    use GpuError::DynamicMismatch;

    region.check_usable(context)?;
    match (region.bindable(context)?, window) {
        (None, None) => Ok(0),
        (Some(slice), Some(window)) if slice.size() == window.bytes => {
            if *slice.buffer() != window.buffer {
                return Err(DynamicMismatch("a tensor is in another buffer than its entry"));
            }
            u32::try_from(slice.offset()).map_err(|_| DynamicMismatch("a tensor starts past 4 GiB"))
        }
        _ => Err(DynamicMismatch("a tensor has another length than its entry")),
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
/// placeholder bytes, since wgpu has no empty binding.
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

    /// Binds a resource that is not a tensor, such as a texture or a buffer of your own, without a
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
        let context = Arc::clone(&storage.context);
        let layout = Layout::Given(Cow::Borrowed(layout));
        context.check_alive()?;
        tensors.sort_by_key(|entry| entry.binding);
        let mut keys = Vec::new();
        let mut ranges = Vec::new();
        let mut retained = Vec::new();
        let mut windows = Vec::new();
        for Entry { binding, region, dynamic } in tensors {
            region.check_usable(&context)?;
            let mut key = Key::of(binding, false, region, region.memory().map(Arc::as_ref));
            let mut slice = region.bindable(&context)?;
            if dynamic {
                // The entry starts at offset 0, and the dynamic offset moves it onto a tensor.
                key.address.offset = 0;
                slice = slice.map(|slice| slice.buffer().slice(..slice.size()));
                let window = slice
                    .map(|slice| Window { buffer: slice.buffer().clone(), bytes: slice.size() });
                windows.push(window);
            } else {
                retained.push(region.clone());
            }
            keys.push(key);
            ranges.push((binding, slice));
        }
        let group = match storage.cached_group(&layout, &keys) {
            Some(group) if others.is_empty() => group,
            _ => storage.new_group(&layout, &keys, Entries { ranges, others })?,
        };
        Ok(BindGroup(Arc::new(Group { group, context, _tensors: retained, windows })))
    }
}

impl fmt::Debug for BindGroupBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BindGroupBuilder").field("layout", self.layout).finish_non_exhaustive()
    }
}
