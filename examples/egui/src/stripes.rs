//! A widget that computes a tensor in egui's encoder, and draws it in egui's render pass.

use egui_wgpu::{CallbackResources, CallbackTrait, ScreenDescriptor};
use tensorpool::wgpu_30::{Bind, GpuError, GpuPool, GpuTensor};

/// What all frames share. It lives among the renderer's callback resources.
pub struct Shared {
    pool: GpuPool,
    add: wgpu::ComputePipeline,
    draw: wgpu::RenderPipeline,
    /// Kept, because the pool caches bind groups by their layout, and wgpu makes a new one each time it is asked.
    draw_layout: wgpu::BindGroupLayout,
}

/// One frame's stripes: `values`, with `offset` added twice.
pub struct Stripes {
    pub values: Vec<f32>,
    pub offset: f32,
}

/// What `prepare` leaves for `paint`.
struct Computed(GpuTensor);

impl Shared {
    pub fn new(device: &wgpu::Device, pool: GpuPool, format: wgpu::TextureFormat) -> Self {
        let module = &device.create_shader_module(wgpu::include_wgsl!("stripes.wgsl"));
        let add = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module,
            entry_point: Some("add"),
            compilation_options: Default::default(),
            cache: None,
        });
        let draw = device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label: None,
            layout: None,
            vertex: wgpu::VertexState {
                module,
                entry_point: Some("cover"),
                compilation_options: Default::default(),
                buffers: &[],
            },
            fragment: Some(wgpu::FragmentState {
                module,
                entry_point: Some("stripe"),
                compilation_options: Default::default(),
                targets: &[Some(format.into())],
            }),
            primitive: Default::default(),
            depth_stencil: None,
            multisample: Default::default(),
            multiview_mask: None,
            cache: None,
        });
        Self { pool, add, draw_layout: draw.get_bind_group_layout(0), draw }
    }
}

impl Stripes {
    fn compute(
        &self,
        shared: &Shared,
        theirs: &mut wgpu::CommandEncoder,
    ) -> Result<GpuTensor, GpuError> {
        let (len, offset) = (self.values.len(), Bind::uniform(&self.offset));
        let workgroups = [len.div_ceil(64) as u32, 1, 1];
        let input = shared.pool.copied(&self.values)?;
        // The render pass needs the result before the submit, so that is a tensor of the pool and no `Temp`.
        let result = shared.pool.dedicated().scratch(len)?;

        let mut encoder = shared.pool.borrow_encoder(theirs);
        let halfway = encoder.temp(len);
        let bindings = [Bind::Read(&input), Bind::Write(&halfway), offset.clone()];
        encoder.dispatch(&shared.add, &bindings, workgroups)?;
        let bindings = [Bind::Read(&halfway), Bind::Write(&result), offset];
        encoder.dispatch(&shared.add, &bindings, workgroups)?;
        // `input` and `halfway` drop here, and stay allocated until egui's encoder is submitted.
        Ok(result)
    }
}

impl CallbackTrait for Stripes {
    fn prepare(
        &self,
        _: &wgpu::Device,
        _: &wgpu::Queue,
        _: &ScreenDescriptor,
        encoder: &mut wgpu::CommandEncoder,
        resources: &mut CallbackResources,
    ) -> Vec<wgpu::CommandBuffer> {
        let shared: &Shared = resources.get().expect("it was inserted at the start");
        let result = self.compute(shared, encoder).expect("the pool has room");
        resources.insert(Computed(result));
        Vec::new()
    }

    fn paint(
        &self,
        _: epaint::PaintCallbackInfo,
        theirs: &mut wgpu::RenderPass<'static>,
        resources: &CallbackResources,
    ) {
        let shared: &Shared = resources.get().expect("it was inserted at the start");
        let Computed(result) = resources.get().expect("`prepare` has run");
        let mut pass = shared.pool.borrow_pass(theirs);
        pass.set_pipeline(&shared.draw);
        pass.bind(0, &shared.draw_layout, &[Bind::Read(result)]).expect("the bindings match");
        pass.draw(0..3, 0..1);
    }
}
