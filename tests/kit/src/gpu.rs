//! Devices to test on, and compute pipelines over storage buffers.

use std::env;

use tensorpool::wgpu_31::{AnyTensor, BindGroup, Encoder, GpuError, required_limits};

/// What to do when there is no adapter.
pub const NO_ADAPTER: &str = "no wgpu adapter; install a GPU driver, or lavapipe \
    (on Debian: apt-get install mesa-vulkan-drivers libvulkan1)";

/// wgpu's default limits with another alignment.
pub fn limits(alignment: u32) -> wgpu::Limits {
    wgpu::Limits {
        min_storage_buffer_offset_alignment: alignment,
        min_uniform_buffer_offset_alignment: alignment,
        ..wgpu::Limits::default()
    }
}

/// A device that needs no driver. It validates, copies and maps, but runs no shader.
pub fn noop(alignment: u32) -> (wgpu::Device, wgpu::Queue) {
    noop_with(limits(alignment))
}

/// Like [`noop`], with any limits.
pub fn noop_with(limits: wgpu::Limits) -> (wgpu::Device, wgpu::Queue) {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = wgpu::Backends::NOOP;
    descriptor.backend_options.noop.enable = true;
    descriptor.backend_options.noop.limits = Some(self::limits(32));
    let instance = wgpu::Instance::new(descriptor);
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    request(&adapter, limits)
}

/// The adapter that wgpu prefers, if any runs shaders.
pub fn adapter() -> Option<wgpu::Adapter> {
    let descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    let found = wgpu::Instance::new(descriptor).request_adapter(&Default::default());
    pollster::block_on(found).ok()
}

/// A device of `adapter`, aligned to `alignment` or as finely as it allows.
pub fn device(adapter: &wgpu::Adapter, alignment: u32) -> (wgpu::Device, wgpu::Queue) {
    let mut limits = required_limits(adapter);
    let storage = &mut limits.min_storage_buffer_offset_alignment;
    *storage = alignment.max(*storage);
    request(adapter, limits)
}

/// Like [`device`], or else says that the test was skipped, which `TENSORPOOL_REQUIRE_GPU` forbids.
pub fn device_or_skip(alignment: u32) -> Option<(wgpu::Device, wgpu::Queue)> {
    let Some(adapter) = adapter() else {
        assert!(env::var_os("TENSORPOOL_REQUIRE_GPU").is_none(), "{NO_ADAPTER}");
        crate::process::skip(NO_ADAPTER);
        return None;
    };
    Some(device(&adapter, alignment))
}

fn request(adapter: &wgpu::Adapter, required_limits: wgpu::Limits) -> (wgpu::Device, wgpu::Queue) {
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    pollster::block_on(adapter.request_device(&descriptor)).expect("the adapter has these limits")
}

/// A pipeline with one bind group of storage buffers.
pub struct Kernel {
    /// The layout of group 0.
    pub layout: wgpu::BindGroupLayout,
    /// Runs `main`.
    pub pipeline: wgpu::ComputePipeline,
}

impl Kernel {
    /// Compiles `wgsl`. `read_only` has a value for each binding, and all are `dynamic` or none.
    pub fn new(device: &wgpu::Device, wgsl: &str, read_only: &[bool], dynamic: bool) -> Self {
        let entry = |(binding, &read_only)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only },
                has_dynamic_offset: dynamic,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..).zip(read_only).map(entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries,
        });
        let source = wgpu::ShaderSource::Wgsl(wgsl.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                bind_group_layouts: &[Some(&layout)],
                ..Default::default()
            })),
            module: &device
                .create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: Some("main"),
            compilation_options: Default::default(),
            cache: None,
        });
        Self { layout, pipeline }
    }

    /// Records a pass that runs `workgroups` workgroups.
    pub fn dispatch(
        &self,
        encoder: &mut Encoder,
        group: &BindGroup,
        dynamic: &[&dyn AnyTensor],
        workgroups: u32,
    ) -> Result<(), GpuError> {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, group, dynamic)?;
        pass.dispatch_workgroups(workgroups, 1, 1);
        Ok(())
    }
}
