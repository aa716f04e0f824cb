//! The decode step of `examples/gpu_decode` without the pool: with a buffer for each tensor, from a free
//! list or from `create_buffer`.
//!
//! The free list is as quick as one can be. Each thread has its own, with no lock and no reference
//! count; it reuses a buffer within the encoder; bind groups are found by integers; and a step has one
//! pass and one upload.

use std::{
    collections::HashMap,
    sync::{
        atomic::{AtomicU32, Ordering::Relaxed},
        mpsc,
    },
};

use foldhash::fast::FixedState;
use wgpu::{BindGroupEntry, BufferUsages, ComputePass, ComputePipeline};

use crate::{
    kernels::{Kernels, workgroups},
    weights::{Pair, Weights},
};

pub struct Tensor {
    buffer: wgpu::Buffer,
    id: u32,
    len: usize,
}

pub struct Model {
    device: wgpu::Device,
    queue: wgpu::Queue,
    kernels: Kernels,
    weights: Weights<Tensor>,
}

/// The buffers and bind groups that all models have created.
pub static CREATED: [AtomicU32; 2] = [AtomicU32::new(0), AtomicU32::new(0)];

const STORAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

fn create(device: &wgpu::Device, len: usize, usage: BufferUsages) -> Tensor {
    let size = 4 * len as u64;
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
    Tensor { buffer: device.create_buffer(&descriptor), id: CREATED[0].fetch_add(1, Relaxed), len }
}

impl Model {
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue, weights: &Weights<Vec<f32>>) -> Self {
        let Ok(weights) = weights.map(|values| {
            let tensor = create(device, values.len(), STORAGE);
            queue.write_buffer(&tensor.buffer, 0, bytemuck::cast_slice(values));
            Ok::<_, std::convert::Infallible>(tensor)
        });
        Self {
            device: device.clone(),
            queue: queue.clone(),
            kernels: Kernels::new(device),
            weights,
        }
    }
}

/// One thread's memory.
pub struct Worker<'a> {
    model: &'a Model,
    /// Without this, each tensor and bind group is new.
    reuses: bool,
    free: HashMap<usize, Vec<Tensor>, FixedState>,
    /// By the pipeline's address and the tensors.
    groups: HashMap<(usize, [u32; 4]), wgpu::BindGroup, FixedState>,
    shape: Tensor,
    staging: Tensor,
    caches: Vec<Tensor>,
    position: usize,
}

impl<'a> Worker<'a> {
    pub fn new(model: &'a Model, reuses: bool) -> Self {
        let Model { device, weights, .. } = model;
        let logits = weights.tokens.len / weights.width;
        Self {
            model,
            reuses,
            free: HashMap::default(),
            groups: HashMap::default(),
            shape: create(device, 4, BufferUsages::UNIFORM | BufferUsages::COPY_DST),
            staging: create(device, logits, BufferUsages::MAP_READ | BufferUsages::COPY_DST),
            caches: Vec::new(),
            position: 0,
        }
    }

    /// Begins another text.
    pub fn restart(&mut self) {
        for cache in std::mem::take(&mut self.caches).into_iter().rev() {
            self.give(cache);
        }
        self.position = 0;
    }

    pub fn step(&mut self, token: usize) -> Vec<f32> {
        let Model { device, queue, kernels, weights } = self.model;
        let Weights { width, head, .. } = *weights;
        let shape = [width, head, self.position, token].map(|number| number as u32);
        queue.write_buffer(&self.shape.buffer, 0, bytemuck::cast_slice(&shape));
        let mut encoder = device.create_command_encoder(&Default::default());

        let cache_len = (self.position + 1).max(16).next_power_of_two() * 2 * width;
        let mut caches = std::mem::take(&mut self.caches);
        if caches.first().is_none_or(|cache| cache.len < cache_len) {
            let grown = weights.layers.iter().map(|_| self.take(cache_len)).collect();
            for (old, new) in std::mem::replace(&mut caches, grown).into_iter().zip(&caches).rev() {
                encoder.copy_buffer_to_buffer(&old.buffer, 0, &new.buffer, 0, None);
                self.give(old);
            }
        }

        let mut open = encoder.begin_compute_pass(&Default::default());
        let pass = &mut open;
        let mut x =
            self.run(pass, &kernels.embed, width, &[&weights.tokens, &weights.positions], true);
        for (layer, cache) in weights.layers.iter().zip(&caches) {
            let [norm_1, into_attention, out_of_attention, norm_2, into_mlp, out_of_mlp] = layer;
            let mut y = self.norm(pass, &x, norm_1);
            y = self.linear(pass, y, into_attention);
            self.dispatch(pass, &kernels.append, cache, 2 * width, &[&y], true);
            y = self.replace(pass, &kernels.score, cache_len / (2 * head), y, &[cache], true);
            y = self.replace(pass, &kernels.attend, width, y, &[cache], true);
            y = self.linear(pass, y, out_of_attention);
            x = self.replace(pass, &kernels.add, width, x, &[&y], false);
            self.give(y);

            y = self.norm(pass, &x, norm_2);
            y = self.linear(pass, y, into_mlp);
            y = self.replace(pass, &kernels.gelu, 4 * width, y, &[], false);
            y = self.linear(pass, y, out_of_mlp);
            x = self.replace(pass, &kernels.add, width, x, &[&y], false);
            self.give(y);
        }
        let y = self.norm(pass, &x, &weights.last_norm);
        self.give(x);
        let logits =
            self.replace(pass, &kernels.logits, self.staging.len, y, &[&weights.tokens], false);
        drop(open);

        encoder.copy_buffer_to_buffer(&logits.buffer, 0, &self.staging.buffer, 0, None);
        self.give(logits);
        self.caches = caches;
        self.position += 1;
        let submission_index = queue.submit([encoder.finish()]);
        let staging = &self.staging.buffer;
        let (sender, mapped) = mpsc::sync_channel(1);
        staging.map_async(wgpu::MapMode::Read, .., move |outcome| sender.send(outcome).unwrap());
        device.poll(wgpu::PollType::Wait { submission_index, timeout: None }).unwrap();
        mapped.recv().unwrap().unwrap();
        let values = bytemuck::pod_collect_to_vec(&staging.get_mapped_range(..).unwrap());
        staging.unmap();
        values
    }

    fn take(&mut self, len: usize) -> Tensor {
        let free = self.free.get_mut(&len).and_then(Vec::pop);
        free.unwrap_or_else(|| create(&self.model.device, len, STORAGE))
    }

    fn give(&mut self, tensor: Tensor) {
        if self.reuses {
            self.free.entry(tensor.len).or_default().push(tensor);
        }
    }

    fn norm(&mut self, pass: &mut ComputePass, x: &Tensor, [gain, bias]: &Pair<Tensor>) -> Tensor {
        self.run(pass, &self.model.kernels.layer_norm, x.len, &[x, gain, bias], false)
    }

    fn linear(&mut self, pass: &mut ComputePass, x: Tensor, [w, bias]: &Pair<Tensor>) -> Tensor {
        self.replace(pass, &self.model.kernels.linear, bias.len, x, &[w, bias], false)
    }

    /// Like `run`, but frees the first input, `x`, afterwards.
    fn replace(
        &mut self,
        pass: &mut ComputePass,
        kernel: &ComputePipeline,
        len: usize,
        x: Tensor,
        others: &[&Tensor],
        with_shape: bool,
    ) -> Tensor {
        let mut inputs = [&x; 3];
        inputs[1..=others.len()].copy_from_slice(others);
        let y = self.run(pass, kernel, len, &inputs[..=others.len()], with_shape);
        self.give(x);
        y
    }

    fn run(
        &mut self,
        pass: &mut ComputePass,
        kernel: &ComputePipeline,
        len: usize,
        inputs: &[&Tensor],
        with_shape: bool,
    ) -> Tensor {
        let y = self.take(len);
        self.dispatch(pass, kernel, &y, len, inputs, with_shape);
        y
    }

    fn dispatch(
        &mut self,
        pass: &mut ComputePass,
        kernel: &ComputePipeline,
        output: &Tensor,
        invocations: usize,
        inputs: &[&Tensor],
        with_shape: bool,
    ) {
        let create = || {
            let tensors = (0..).zip([output].into_iter().chain(inputs.iter().copied()));
            let entries: Vec<_> = (tensors.chain(with_shape.then_some((4, &self.shape))))
                .map(|(binding, tensor)| BindGroupEntry {
                    binding,
                    resource: tensor.buffer.as_entire_binding(),
                })
                .collect();
            let layout = &kernel.get_bind_group_layout(0);
            CREATED[1].fetch_add(1, Relaxed);
            let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
            self.model.device.create_bind_group(&descriptor)
        };
        pass.set_pipeline(kernel);
        if self.reuses {
            let mut ids = [output.id; 4];
            for (id, input) in ids[1..].iter_mut().zip(inputs) {
                *id = input.id;
            }
            let key = (std::ptr::from_ref(kernel).addr(), ids);
            pass.set_bind_group(0, &*self.groups.entry(key).or_insert_with(create), &[]);
        } else {
            pass.set_bind_group(0, &create(), &[]);
        }
        pass.dispatch_workgroups(workgroups(invocations)[0], 1, 1);
    }
}
