//! From a list of a shader's arguments to its bind group.

use std::fmt;

use bytemuck::NoUninit;
use smallvec::SmallVec;

use super::{
    AnyTensor, GpuError,
    cache::{Entries, Key, Layout},
    memory::Memory,
    recording::Recording,
    region::Region,
    wgpu::{self, BindGroupEntry, BindingResource},
};

/// One binding of a shader. Its place in the list is its binding number.
///
/// A tensor's binding covers its length, so `arrayLength` is right. An empty tensor is bound as 64
/// bytes of no tensor, since wgpu has no empty binding.
///
/// `Read` and `Write` are taken on trust: wgpu does not tell which of them the shader declares.
#[derive(Clone)]
#[non_exhaustive]
pub enum Bind<'a> {
    /// For `var<storage, read>`, or for `var<uniform>` if the tensor's pool has that usage.
    Read(&'a dyn AnyTensor),
    /// For `var<storage, read_write>`.
    Write(&'a dyn AnyTensor),
    /// For `var<uniform>`: these bytes, padded with zeros to a multiple of 16. Other values in the
    /// next step find the same bind group.
    Uniform(&'a [u8]),
    /// A texture, a sampler or a buffer of your own. A group with one is not cached.
    Resource(BindingResource<'a>),
    /// For a number that the layout leaves out.
    Unused,
}

impl<'a> Bind<'a> {
    /// A [`Uniform`](Self::Uniform) with the bytes of `value`.
    pub fn uniform<T: NoUninit>(value: &'a T) -> Self {
        Self::Uniform(bytemuck::bytes_of(value))
    }

    /// Its tensor, and whether that is written.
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
    /// Notes what a command with these bindings names, and returns their group.
    pub(super) fn bind(
        &mut self,
        layout: &Layout<'_>,
        bindings: &[Bind<'_>],
    ) -> Result<wgpu::BindGroup, GpuError> {
        let (mut inputs, mut has_resources) = (SmallVec::<[&Memory; 8]>::new(), false);
        self.keys.clear();
        for (binding, bind) in (0..).zip(bindings) {
            match bind {
                Bind::Read(tensor) => {
                    let region = tensor.region();
                    let memory = self.read(region)?;
                    memory.into_iter().for_each(|input| inputs.push(input));
                    self.keys.push(Key::of(binding, false, region, memory));
                }
                Bind::Uniform(value) => {
                    let (address, bytes) = self.uniforms.push(self.source.storage(), value)?;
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
        match self.source.storage().cached_group(layout, &self.keys) {
            Some(group) if !has_resources => Ok(group),
            _ => self.check_and_create(layout, bindings),
        }
    }

    #[cold]
    fn check_and_create(
        &mut self,
        layout: &Layout<'_>,
        bindings: &[Bind<'_>],
    ) -> Result<wgpu::BindGroup, GpuError> {
        bindings.iter().filter_map(Bind::tensor).for_each(|(region, _)| self.settle(region));
        let (keys, mut entries) = (&self.keys, Entries::default());
        for &Key { binding, address, bytes, .. } in keys {
            let range = match bindings[binding as usize].tensor() {
                Some((region, _)) => region.bindable(self.context())?,
                None => Some(self.uniforms.slice(address, bytes)),
            };
            entries.ranges.push((binding, range));
        }
        for output in keys.iter().filter(|key| key.is_written && key.bytes > 0) {
            let conflicts =
                |it: &&Key| !it.is_written && it.address.buffer == output.address.buffer;
            if let Some(input) = keys.iter().find(conflicts) {
                return Err(GpuError::SharedBuffer {
                    read: input.binding,
                    written: output.binding,
                });
            }
        }
        for (binding, bind) in (0..).zip(bindings) {
            if let Bind::Resource(resource) = bind {
                entries.others.push(BindGroupEntry { binding, resource: resource.clone() });
            }
        }
        self.source.storage().new_group(layout, keys, entries)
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
