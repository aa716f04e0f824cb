//! Recording into plain encoders and passes, with a submit that the pool does not make.

use super::*;

#[async_test]
async fn a_borrowed_encoder_keeps_its_owners_commands_and_holds_tensors_until_the_submit() {
    let (device, queue, pool) = pool_or_skip!();
    let increment = increment(&device);
    for len in [100, 100_000] {
        let x = pool.copied(&vec![9.0_f32; len]).unwrap();
        let mut theirs = device.create_command_encoder(&Default::default());
        let range = pool.borrow_encoder(&mut theirs).retain(&x).unwrap().unwrap();
        theirs.clear_buffer(range.buffer(), range.offset(), Some(range.size()));
        let y = chain(&mut pool.borrow_encoder(&mut theirs), &increment, &x, 5);
        drop(x);
        let uploads = [(); 8].map(|()| pool.copied(&vec![7.0_f32; len]).unwrap());
        assert_eq!(y.keep().unwrap_err(), GpuError::Unsubmitted);
        queue.submit([theirs.finish()]);
        // Nobody has polled the device.
        assert!(y.keep().is_ok() && pool.stats().live_buffers == 9);
        for upload in uploads {
            assert!(is_all(&upload, 7.0).await);
        }
        assert!(is_all(&y.keep().unwrap(), 5.0).await);
        assert_eq!(pool.stats().live_buffers, 1);
    }
}

#[async_test]
async fn commands_that_their_owner_drops_let_their_tensors_go() {
    let (device, _, pool) = pool_or_skip!();
    let (increment, mut theirs) =
        (increment(&device), device.create_command_encoder(&Default::default()));
    chain(&mut pool.borrow_encoder(&mut theirs), &increment, &pool.zeroed(MIB).unwrap(), 3);
    let mut pass = theirs.begin_compute_pass(&Default::default());
    pool.borrow_pass(&mut pass).retain(&pool.zeroed(4).unwrap()).unwrap();
    drop(pass);
    assert!(pool.stats().live_buffers >= 2);
    drop(theirs);
    pool.trim();
    assert_eq!(pool.stats().reserved_bytes, 0);
}

/// As in an egui paint callback, which gets a stored render pass and nothing else.
#[async_test]
async fn a_borrowed_render_pass_draws_with_tensors_and_uniforms() {
    let (device, queue, pool) = pool_or_skip!();
    let wgsl = "@group(0) @binding(0) var<storage, read> x: array<u32>;
        @group(0) @binding(1) var<uniform> step: u32;
        @vertex fn corner(@builtin(vertex_index) i: u32) -> @builtin(position) vec4f {
            return vec4f(f32(i & 1) * 4 - 1, f32(i >> 1) * 4 - 1, 0, 1);
        }
        @fragment fn shade() -> @location(0) u32 { return x[0] + step; }";
    let source = wgpu::ShaderSource::Wgsl(wgsl.into());
    let module = &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
    let (format, entry_point) = (wgpu::TextureFormat::R32Uint, None);
    let (targets, compilation_options) = (&[Some(format.into())], Default::default);
    let pipeline = device.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
        label: None,
        layout: None,
        vertex: wgpu::VertexState {
            module,
            entry_point,
            compilation_options: compilation_options(),
            buffers: &[],
        },
        fragment: Some(wgpu::FragmentState {
            module,
            entry_point,
            compilation_options: compilation_options(),
            targets,
        }),
        primitive: Default::default(),
        depth_stencil: None,
        multisample: Default::default(),
        multiview_mask: None,
        cache: None,
    });
    let (mut theirs, target) = (device.create_command_encoder(&Default::default()), pixel(&device));
    let view = &target.create_view(&Default::default());
    let color = wgpu::RenderPassColorAttachment {
        view,
        depth_slice: None,
        resolve_target: None,
        ops: Default::default(),
    };
    let descriptor =
        wgpu::RenderPassDescriptor { color_attachments: &[Some(color)], ..Default::default() };
    let mut stored = theirs.begin_render_pass(&descriptor).forget_lifetime();

    let (mut pass, x) = (pool.borrow_pass(&mut stored), pool.copied(&[40_u32]).unwrap());
    pass.set_pipeline(&pipeline);
    pass.bind(0, &pipeline.get_bind_group_layout(0), &[Bind::Read(&x), Bind::uniform(&2_u32)])
        .unwrap();
    pass.draw(0..3, 0..1);
    drop((pass, x));
    drop(stored);

    let result = pool.copied(&[0_u32]).unwrap();
    let layout = wgpu::TexelCopyBufferLayout { offset: result.offset(), ..Default::default() };
    let buffer = pool.borrow_encoder(&mut theirs).retain(&result).unwrap().unwrap().buffer();
    theirs.copy_texture_to_buffer(
        target.as_image_copy(),
        wgpu::TexelCopyBufferInfo { buffer, layout },
        target.size(),
    );
    queue.submit([theirs.finish()]);
    assert_eq!(result.read_async().await.unwrap(), [42]);
}
