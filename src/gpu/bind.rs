//! Turns a list of shader arguments into a bind group.

use std::fmt;

use bytemuck::NoUninit;
use smallvec::SmallVec;

use super::{
    AnyTensor, GpuError,
    cache::{Key, Layout},
    memory::Memory,
    recording::Recording,
    region::Region,
    wgpu::{self, BindGroupEntry, BindingResource},
};

/// One binding of a shader. Its place in the list is its binding number.
///
/// A tensor's binding covers its length, so `arrayLength` is right. wgpu has no empty binding, so an empty
/// tensor is an error, unless the dispatch has no workgroups.
///
/// `Read` and `Write` are not checked against the shader, because wgpu does not expose which of them
/// the shader declares. If it writes to a tensor that is bound as `Read`, its writes are kept. But the pool does not
/// know of them, and so allows a direct read of that tensor before the commit.
#[derive(Clone)]
#[non_exhaustive]
pub enum Bind<'a> {
    /// For `var<storage, read>`, or for `var<uniform>` if the tensor's pool has that usage.
    Read(&'a dyn AnyTensor),
    /// For `var<storage, read_write>`.
    Write(&'a dyn AnyTensor),
    /// For `var<uniform>`: these bytes, padded with zeros to a multiple of 16. The values are not
    /// part of the cache key, so a later step with other values reuses the bind group.
    Uniform(&'a [u8]),
    /// A texture, a sampler or a buffer of your own. A group with one is not cached.
    Resource(BindingResource<'a>),
    /// Skips a binding number that the layout leaves out.
    Unused,
}

impl<'a> Bind<'a> {
    /// A [`Uniform`](Self::Uniform) with the bytes of `value`.
    pub fn uniform<T: NoUninit>(value: &'a T) -> Self {
        Self::Uniform(bytemuck::bytes_of(value))
    }

    /// The bound tensor, if there is one, and whether the shader writes to it.
    #[inline]
    pub(super) fn tensor(&self) -> Option<(&'a Region, bool)> {
        match self {
            Self::Read(tensor) => Some((tensor.region(), false)),
            Self::Write(tensor) => Some((tensor.region(), true)),
            _ => None,
        }
    }
}

impl Recording {
    /// Retains the tensors in `bindings`, and returns a bind group for them.
    #[inline]
    pub(super) fn bind(
        &mut self,
        layout: &Layout<'_>,
        bindings: &[Bind<'_>],
    ) -> Result<wgpu::BindGroup, GpuError> {
        let has_resources = self.hold_all(bindings)?;
        match self.source.storage().cached_group(layout, &self.keys) {
            Some(group) if !has_resources => Ok(group),
            _ => self.check_and_create(layout, bindings),
        }
    }

    /// Retains the tensors in `bindings`, and fills `self.keys`. Says whether any binding is a user's resource.
    ///
    /// Inputs are handled first, because a new intermediate must be placed outside their buffers.
    #[inline(always)]
    fn hold_all(&mut self, bindings: &[Bind<'_>]) -> Result<bool, GpuError> {
        let mut inputs = SmallVec::<[&Memory; 8]>::new();
        let mut has_resources = false;
        self.keys.clear();
        for (binding, bind) in (0..).zip(bindings) {
            match bind {
                Bind::Read(tensor) => {
                    let region = tensor.region();
                    let memory = self.read(region)?;
                    if let Some(input) = memory {
                        inputs.push(input);
                    }
                    self.keys.push(Key::of(binding, false, region, memory));
                }
                Bind::Uniform(value) => {
                    let pool = self.member.uniform_pool(self.source.storage())?;
                    let (address, bytes) = self.uniforms.push(pool, value)?;
                    self.keys.push(Key { binding, is_written: false, address, bytes });
                }
                Bind::Resource(_) => has_resources = true,
                Bind::Write(_) | Bind::Unused => {}
            }
        }
        for (binding, bind) in (0..).zip(bindings) {
            if let Bind::Write(tensor) = bind {
                let region = tensor.region();
                let memory = self.write(region, &inputs)?;
                self.keys.push(Key::of(binding, true, region, memory));
            }
        }
        Ok(has_resources)
    }

    /// The slow path of `bind`: validates the bindings in `self.keys`, and creates their group.
    #[cold]
    fn check_and_create(
        &mut self,
        layout: &Layout<'_>,
        bindings: &[Bind<'_>],
    ) -> Result<wgpu::BindGroup, GpuError> {
        for (region, _) in bindings.iter().filter_map(Bind::tensor) {
            self.attach_owner(region);
        }
        let keys = &self.keys;
        let mut entries = Vec::new();
        for &Key { binding, address, bytes, .. } in keys {
            let range = match bindings[binding as usize].tensor() {
                Some((region, _)) => {
                    region.bindable(self.context())?.ok_or(GpuError::EmptyBinding { binding })?
                }
                None => self.uniforms.slice(address, bytes),
            };
            let resource = range.try_into().expect("the range is not empty");
            entries.push(BindGroupEntry { binding, resource });
        }
        // wgpu does not let one dispatch read from a buffer and write to it.
        for output in keys.iter().filter(|key| key.is_written) {
            let conflicts =
                |key: &&Key| !key.is_written && key.address.buffer == output.address.buffer;
            if let Some(input) = keys.iter().find(conflicts) {
                return Err(GpuError::SharedBuffer {
                    read: input.binding,
                    written: output.binding,
                });
            }
        }
        for (binding, bind) in (0..).zip(bindings) {
            if let Bind::Resource(resource) = bind {
                entries.push(BindGroupEntry { binding, resource: resource.clone() });
            }
        }
        self.source.storage().new_group(layout, keys, &entries)
    }
}

impl fmt::Debug for Bind<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Read(tensor) => write!(f, "Read({} bytes)", tensor.region().bytes),
            Self::Write(tensor) => write!(f, "Write({} bytes)", tensor.region().bytes),
            Self::Uniform(bytes) => f.debug_tuple("Uniform").field(bytes).finish(),
            Self::Resource(resource) => f.debug_tuple("Resource").field(resource).finish(),
            Self::Unused => f.write_str("Unused"),
        }
    }
}
