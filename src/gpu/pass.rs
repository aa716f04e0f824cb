//! Compute and render passes that retain the tensors they name.

use std::{
    borrow::Cow,
    fmt,
    ops::{Deref, DerefMut},
};

use bytemuck::Pod;

use super::{
    AnyTensor, Bind, GpuError, Temp,
    borrowed::DeferredRecording,
    cache::Layout,
    order::Access,
    recording::{BoundTensor, Recording},
    wgpu::{self, BufferSlice},
};

/// A compute or render pass, of an [`Encoder`](super::Encoder) or
/// [borrowed](super::GpuPool::borrow_pass). It dereferences to wgpu's pass, for pipelines, dispatches
/// and all else. One that was begun ends when it is dropped.
pub struct Pass<'a, P> {
    inner: P,
    recording: PassRecording<'a>,
}

/// The recording that retains a pass's tensors.
pub(super) enum PassRecording<'a> {
    /// The pass belongs to one of this crate's encoders, and uses that encoder's recording.
    OfEncoder(&'a mut Recording),
    /// The pass is borrowed, and has a recording of its own.
    Deferred(Box<DeferredRecording>),
}

impl<'a, P> Pass<'a, P> {
    pub(super) fn new(inner: P, recording: PassRecording<'a>) -> Self {
        Self { inner, recording }
    }

    fn recording(&mut self) -> &mut Recording {
        match &mut self.recording {
            PassRecording::OfEncoder(recording) => recording,
            PassRecording::Deferred(deferred) => deferred.recording(),
        }
    }

    /// See [`Encoder::temp`](super::Encoder::temp).
    pub fn temp(&mut self, len: usize) -> Temp {
        self.temp_of(len)
    }

    /// See [`Encoder::temp_of`](super::Encoder::temp_of).
    pub fn temp_of<T: Pod>(&mut self, len: usize) -> Temp<T> {
        self.recording().temp(len)
    }
}

impl<P: AnyPass> Pass<'_, P> {
    /// As [`Encoder::retain`](super::Encoder::retain), for indirect arguments, vertices or indices.
    ///
    /// # Errors
    ///
    /// As [`Encoder::retain`](super::Encoder::retain).
    pub fn retain<'t>(
        &mut self,
        tensor: &'t dyn AnyTensor,
    ) -> Result<Option<BufferSlice<'t>>, GpuError> {
        let access = if P::RUNS_IN_ORDER { Access::Write } else { Access::Unknown };
        self.recording().retain(tensor, access)
    }

    /// Sets group `index` to these bindings, from the pool's cache. The tensors stay allocated while the
    /// group is set, or in a render pass up to the submit.
    ///
    /// A new [`Temp`] is placed outside the buffers that the set groups read, so bind the inputs' group
    /// first.
    ///
    /// # Errors
    ///
    /// As [`Encoder::dispatch`](super::Encoder::dispatch), or [`GpuError::SharedBuffer`] within the group, since nothing
    /// can be copied within a pass. The group is then unset.
    pub fn bind(
        &mut self,
        index: u32,
        layout: &wgpu::BindGroupLayout,
        bindings: &[Bind<'_>],
    ) -> Result<(), GpuError> {
        if P::RUNS_IN_ORDER {
            self.recording().bound.retain(|bound| bound.group != index);
        }
        let recording = self.recording();
        let group = match recording.bind(&Layout::Given(Cow::Borrowed(layout)), bindings) {
            Ok(group) => group,
            Err(error) => {
                // Unset the old group, since its tensors' memory may have been reused by now.
                self.inner.set(index, None);
                return Err(error);
            }
        };
        for (region, is_written) in bindings.iter().filter_map(Bind::tensor) {
            let Some(memory) = region.memory() else { continue };
            let in_pass =
                BoundTensor { group: index, is_read: !is_written, memory: memory.clone() };
            recording.keep_bound(in_pass, P::RUNS_IN_ORDER);
        }
        self.inner.set(index, Some(&group));
        Ok(())
    }
}

impl<P> Deref for Pass<'_, P> {
    type Target = P;

    fn deref(&self) -> &P {
        &self.inner
    }
}

impl<P> DerefMut for Pass<'_, P> {
    fn deref_mut(&mut self) -> &mut P {
        &mut self.inner
    }
}

impl<P: fmt::Debug> fmt::Debug for Pass<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pass").field(&self.inner).finish()
    }
}

/// A `wgpu::ComputePass` or a `wgpu::RenderPass`, or a `&mut` to one.
pub trait AnyPass: sealed::Sealed {}

impl<P: sealed::Sealed> AnyPass for P {}

pub(super) mod sealed {
    use super::wgpu;

    pub trait Sealed {
        /// Whether each command sees what the one before has written. Draws do not.
        const RUNS_IN_ORDER: bool;

        fn set(&mut self, index: u32, group: Option<&wgpu::BindGroup>);

        /// See `borrowed.rs`.
        fn on_submit(&self, signal: &wgpu::Buffer, callback: impl FnOnce() + Send + 'static);
    }

    macro_rules! forward {
        ($pass:ident, $runs_in_order:literal) => {
            impl Sealed for wgpu::$pass<'_> {
                const RUNS_IN_ORDER: bool = $runs_in_order;

                fn set(&mut self, index: u32, group: Option<&wgpu::BindGroup>) {
                    self.set_bind_group(index, group, &[]);
                }

                fn on_submit(
                    &self,
                    signal: &wgpu::Buffer,
                    callback: impl FnOnce() + Send + 'static,
                ) {
                    self.map_buffer_on_submit(signal, wgpu::MapMode::Write, .., |_| callback());
                }
            }
        };
    }
    forward!(ComputePass, true);
    forward!(RenderPass, false);

    impl<P: Sealed> Sealed for &mut P {
        const RUNS_IN_ORDER: bool = P::RUNS_IN_ORDER;

        fn set(&mut self, index: u32, group: Option<&wgpu::BindGroup>) {
            (**self).set(index, group);
        }

        fn on_submit(&self, signal: &wgpu::Buffer, callback: impl FnOnce() + Send + 'static) {
            (**self).on_submit(signal, callback);
        }
    }
}
