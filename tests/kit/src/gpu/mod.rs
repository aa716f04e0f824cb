//! Devices to test on, and compute pipelines over storage buffers.

mod replay;

pub use self::replay::replay;
use super::{
    api::{self, GpuError, required_limits},
    wgpu,
};

/// What to do when there is no adapter.
const NO_ADAPTER: &str = "no wgpu adapter; install a GPU driver, or lavapipe \
    (on Debian: apt-get install mesa-vulkan-drivers libvulkan1)";

/// wgpu's default limits with another alignment.
pub fn limits(alignment: u32) -> wgpu::Limits {
    wgpu::Limits {
        min_storage_buffer_offset_alignment: alignment,
        min_uniform_buffer_offset_alignment: alignment,
        ..wgpu::Limits::default()
    }
}

/// Like [`limits`], with buffers and bindings of 1 GiB.
pub fn roomy_limits(alignment: u32) -> wgpu::Limits {
    let (max_buffer_size, max_storage_buffer_binding_size) = (1 << 30, 1 << 30);
    wgpu::Limits { max_buffer_size, max_storage_buffer_binding_size, ..limits(alignment) }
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
    descriptor.backend_options.noop.limits = Some(roomy_limits(32));
    let instance = wgpu::Instance::new(descriptor);
    let adapter = pollster::block_on(instance.request_adapter(&Default::default())).unwrap();
    pollster::block_on(request(&adapter, limits))
}

/// The adapter that wgpu prefers, if any runs shaders.
async fn adapter() -> Option<wgpu::Adapter> {
    let descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    wgpu::Instance::new(descriptor).request_adapter(&Default::default()).await.ok()
}

/// A device of that adapter, aligned to `alignment` or as finely as it allows.
pub async fn device(alignment: u32) -> Result<(wgpu::Device, wgpu::Queue), &'static str> {
    let adapter = adapter().await.ok_or(NO_ADAPTER)?;
    let mut limits = required_limits(&adapter);
    let storage = &mut limits.min_storage_buffer_offset_alignment;
    *storage = alignment.max(*storage);
    Ok(request(&adapter, limits).await)
}

/// Like [`device`], or else says that the test was skipped.
pub async fn device_or_skip(alignment: u32) -> Option<(wgpu::Device, wgpu::Queue)> {
    device(alignment).await.inspect_err(|reason| crate::process::skip(reason)).ok()
}

/// Runs an example with a pool and a way to compile shaders, unless there is no adapter.
pub fn with_a_pool(
    example: impl FnOnce(&api::GpuPool, &dyn Fn(&str) -> wgpu::ComputePipeline) -> Result<(), GpuError>,
) {
    if let Some((device, queue)) = pollster::block_on(device_or_skip(32)) {
        let pool = api::GpuPool::new(&device, &queue).unwrap();
        example(&pool, &|wgsl| pipeline(&device, wgsl, "main")).unwrap();
    }
}

async fn request(
    adapter: &wgpu::Adapter,
    required_limits: wgpu::Limits,
) -> (wgpu::Device, wgpu::Queue) {
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    adapter.request_device(&descriptor).await.expect("the adapter has these limits")
}

/// Compiles one entry point of `wgsl`, with the layout that wgpu derives.
pub fn pipeline(device: &wgpu::Device, wgsl: &str, entry_point: &str) -> wgpu::ComputePipeline {
    compile(device, wgsl, entry_point, None)
}

fn compile(
    device: &wgpu::Device,
    wgsl: &str,
    entry_point: &str,
    layout: Option<&wgpu::PipelineLayout>,
) -> wgpu::ComputePipeline {
    let source = wgpu::ShaderSource::Wgsl(wgsl.into());
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some(entry_point),
        layout,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: Some(entry_point),
        compilation_options: Default::default(),
        cache: None,
    })
}

/// A pipeline with one bind group of storage buffers.
pub struct Kernel {
    /// The layout of group 0.
    pub layout: wgpu::BindGroupLayout,
    /// Runs `main`.
    pub pipeline: wgpu::ComputePipeline,
}

impl Kernel {
    /// Compiles `wgsl`. `read_only` has a value for each binding.
    pub fn new(device: &wgpu::Device, wgsl: &str, read_only: &[bool]) -> Self {
        let entry = |(binding, &read_only)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..).zip(read_only).map(entry).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries,
        });
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&layout)],
            ..Default::default()
        });
        Self { layout, pipeline: compile(device, wgsl, "main", Some(&pipeline_layout)) }
    }
}
