//! Records into the encoder and the render pass of egui's renderer, and checks each frame's pixels.
//!
//! `cargo run` needs a wgpu adapter, and no window. `stripes.rs` is the part that an application would have.

mod stripes;

use std::error::Error;

use egui_wgpu::{Callback, Renderer, ScreenDescriptor};
use epaint::{ClippedPrimitive, Pos2, Primitive, Rect};
use stripes::{Shared, Stripes};
use tensorpool::wgpu_30::{GpuPool, GpuTensor, required_limits};

const FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::Rgba8Unorm;
const WIDTH: u32 = 64;
const FRAMES: u8 = 90;

struct Screen {
    device: wgpu::Device,
    queue: wgpu::Queue,
    renderer: Renderer,
    texture: wgpu::Texture,
    pool: GpuPool,
}

impl Screen {
    async fn new() -> Result<Self, Box<dyn Error>> {
        let adapter = wgpu::Instance::default().request_adapter(&Default::default()).await?;
        let descriptor = wgpu::DeviceDescriptor {
            required_limits: required_limits(&adapter),
            ..Default::default()
        };
        let (device, queue) = adapter.request_device(&descriptor).await?;
        let texture = device.create_texture(&wgpu::TextureDescriptor {
            label: None,
            size: wgpu::Extent3d { width: WIDTH, height: 1, depth_or_array_layers: 1 },
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format: FORMAT,
            usage: wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC,
            view_formats: &[],
        });
        let pool = GpuPool::new(&device, &queue)?;
        let mut renderer = Renderer::new(&device, FORMAT, Default::default());
        renderer.callback_resources.insert(Shared::new(&device, pool.clone(), FORMAT));
        Ok(Self { device, queue, renderer, texture, pool })
    }

    /// Records a frame as egui's own painter does.
    fn record(&mut self, stripes: Stripes) -> Vec<wgpu::CommandBuffer> {
        let screen = ScreenDescriptor { size_in_pixels: [WIDTH, 1], pixels_per_point: 1.0 };
        let clip_rect = Rect::from_min_max(Pos2::ZERO, Pos2::new(WIDTH as f32, 1.0));
        let primitive = Primitive::Callback(Callback::new_paint_callback(clip_rect, stripes));
        let jobs = [ClippedPrimitive { clip_rect, primitive }];

        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut commands =
            self.renderer.update_buffers(&self.device, &self.queue, &mut encoder, &jobs, &screen);
        let attachment = wgpu::RenderPassColorAttachment {
            view: &self.texture.create_view(&Default::default()),
            depth_slice: None,
            resolve_target: None,
            ops: Default::default(),
        };
        let descriptor = wgpu::RenderPassDescriptor {
            color_attachments: &[Some(attachment)],
            ..Default::default()
        };
        let mut pass = encoder.begin_render_pass(&descriptor).forget_lifetime();
        self.renderer.render(&mut pass, &jobs, &screen);
        drop(pass);
        commands.push(encoder.finish());
        commands
    }

    /// The red of each pixel.
    fn read(&self) -> Result<Vec<u8>, Box<dyn Error>> {
        let pixels: GpuTensor<[u8; 4]> = self.pool.scratch_of(WIDTH as usize)?;
        let mut encoder = self.pool.encoder();
        let range = encoder.retain(&pixels)?.ok_or("there are no pixels")?;
        let layout = wgpu::TexelCopyBufferLayout { offset: range.offset(), ..Default::default() };
        let target = wgpu::TexelCopyBufferInfo { buffer: range.buffer(), layout };
        encoder.copy_texture_to_buffer(self.texture.as_image_copy(), target, self.texture.size());
        Ok(encoder.commit_and_read(&pixels).wait()?.iter().map(|pixel| pixel[0]).collect())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut screen = pollster::block_on(Screen::new())?;
    let values: Vec<f32> = (0..WIDTH).map(|column| column as f32).collect();
    for frame in 0..FRAMES {
        let commands = screen.record(Stripes { values: values.clone(), offset: frame.into() });
        // This upload runs first. It would spoil the frame if it got the memory of a tensor that was dropped.
        drop(screen.pool.copied(&[255.0_f32; WIDTH as usize])?);
        screen.queue.submit(commands);
        let expected: Vec<u8> = (0..WIDTH as u8).map(|column| column + 2 * frame).collect();
        if screen.read()? != expected {
            return Err(format!("frame {frame} has the wrong pixels").into());
        }
    }
    let Screen { pool, renderer, .. } = screen;
    drop(renderer);
    if pool.stats().live_bytes > 0 {
        return Err("a tensor has outlived its frame".into());
    }
    let (buffers, groups) = (pool.buffers_created(), pool.bind_groups_created());
    println!("{FRAMES} frames were right, with {buffers} buffers and {groups} bind groups.");
    Ok(())
}
