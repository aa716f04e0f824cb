//! The same forward pass with one `create_buffer` for each tensor.

use std::sync::{
    atomic::{AtomicU64, Ordering::Relaxed},
    mpsc,
};

use testkit::gpu::Kernel;
use wgpu::{Buffer, BufferUsages};

use crate::{
    Failure,
    network::{Job, Layer, WORKGROUP},
};

pub struct Unpooled<'a> {
    pub device: &'a wgpu::Device,
    pub queue: &'a wgpu::Queue,
    pub created: AtomicU64,
}

impl Unpooled<'_> {
    fn create(&self, len: usize, usage: BufferUsages) -> Buffer {
        self.created.fetch_add(1, Relaxed);
        let size = (len * size_of::<f32>()) as u64;
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    }

    pub fn copied(&self, values: &[f32]) -> Buffer {
        let buffer = self.create(values.len(), BufferUsages::STORAGE | BufferUsages::COPY_DST);
        self.queue.write_buffer(&buffer, 0, bytemuck::cast_slice(values));
        buffer
    }

    pub fn forward(
        &self,
        kernel: &Kernel,
        layers: &[Layer<Buffer>],
        job: &Job,
    ) -> Result<Vec<f32>, Failure> {
        let mut x = self.copied(&job.input);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        for Layer { weights, bias, outputs } in layers {
            let len = job.rows * outputs;
            let y = self.create(len, BufferUsages::STORAGE | BufferUsages::COPY_SRC);
            let entries = [(0, &x), (1, weights), (2, bias), (3, &y)].map(|(binding, buffer)| {
                wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() }
            });
            let descriptor = wgpu::BindGroupDescriptor {
                label: None,
                layout: &kernel.layout,
                entries: &entries,
            };
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(&kernel.pipeline);
            pass.set_bind_group(0, &self.device.create_bind_group(&descriptor), &[]);
            pass.dispatch_workgroups(len.div_ceil(WORKGROUP) as u32, 1, 1);
            x = y;
        }
        let staging =
            self.create(job.expected.len(), BufferUsages::MAP_READ | BufferUsages::COPY_DST);
        encoder.copy_buffer_to_buffer(&x, 0, &staging, 0, None);
        let submission_index = self.queue.submit([encoder.finish()]);
        let (sender, mapped) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, .., move |outcome| _ = sender.send(outcome));
        self.device.poll(wgpu::PollType::Wait { submission_index, timeout: None })?;
        let outcome = mapped.recv()?;
        outcome?;
        Ok(bytemuck::pod_collect_to_vec(&staging.get_mapped_range(..)?))
    }
}
