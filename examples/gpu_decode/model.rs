//! A GPT-2 on the device. The pool reuses memory and bind groups, so the model caches neither.

use tensorpool::wgpu_31::{
    AnyTensor,
    Bind::{self, Read, Unused, Write},
    Encoder, GpuError, GpuPool, GpuTensor, ReadBack, Temp,
};
use wgpu::ComputePipeline;

use super::{
    kernels::{Kernels, workgroups},
    weights::{Pair, Weights},
};

/// A vocabulary's table can be larger than a binding, so it is bound in parts of this many rows.
const PART_ROWS: usize = 1 << 15;

pub struct Model {
    pool: GpuPool,
    kernels: Kernels,
    weights: Weights<GpuTensor>,
    /// The token table, in slices of `PART_ROWS` rows.
    parts: Vec<GpuTensor>,
}

/// The state of one text that is being decoded.
#[derive(Default)]
pub struct Sequence {
    position: usize,
    /// The KV cache of each layer.
    caches: Vec<GpuTensor>,
}

impl Model {
    pub fn new(
        device: &wgpu::Device,
        pool: &GpuPool,
        weights: &Weights<Vec<f32>>,
    ) -> Result<Self, GpuError> {
        let part_len = PART_ROWS * weights.width;
        // Only a dedicated tensor may be larger than a binding.
        let weights = weights.map(|values| {
            if values.len() > part_len {
                pool.dedicated().copied(values)
            } else {
                pool.copied(values)
            }
        })?;
        let mut parts = Vec::new();
        for start in (0..weights.tokens.len()).step_by(part_len) {
            let end = weights.tokens.len().min(start + part_len);
            parts.push(weights.tokens.slice(start..end)?);
        }
        Ok(Self { pool: pool.clone(), kernels: Kernels::new(device), weights, parts })
    }

    /// Feeds the model one token, and starts to read the logits for the next.
    pub fn step(&self, sequence: &mut Sequence, token: usize) -> Result<ReadBack<f32>, GpuError> {
        let kernels = &self.kernels;
        let Weights { width, head, .. } = self.weights;
        let position = sequence.position;
        let shape = [width, head, position, token % PART_ROWS].map(|number| number as u32);
        let mut step = Step { encoder: self.pool.encoder(), kernels, shape };

        // Growing comes first, since its copies would end the compute pass.
        sequence.caches.resize_with(self.weights.layers.len(), GpuTensor::default);
        for cache in &mut sequence.caches {
            step.encoder.grow(cache, (position + 1).max(16) * 2 * width)?;
        }

        let table = &self.parts[token / PART_ROWS];
        let mut x = step.with_shape(&kernels.embed, width, table, &self.weights.positions)?;
        for (layer, cache) in self.weights.layers.iter().zip(&sequence.caches) {
            let [norm_1, into_attention, out_of_attention, norm_2, into_mlp, out_of_mlp] = layer;
            // Assigning to `x` or `y` drops the old intermediate, whose memory later commands reuse.
            let mut y = step.affine(&kernels.layer_norm, &x, norm_1)?;
            y = step.affine(&kernels.linear, &y, into_attention)?;
            let append = [Write(cache), Read(&y), Unused, Unused, Bind::uniform(&shape)];
            step.encoder.dispatch(&kernels.append, &append, workgroups(2 * width))?;
            // The scores are sized for the whole cache, so their length changes only when it grows.
            y = step.with_shape(&kernels.score, cache.len() / (2 * head), &y, cache)?;
            y = step.with_shape(&kernels.attend, width, &y, cache)?;
            y = step.affine(&kernels.linear, &y, out_of_attention)?;
            x = step.add(&x, &y)?;

            y = step.affine(&kernels.layer_norm, &x, norm_2)?;
            y = step.affine(&kernels.linear, &y, into_mlp)?;
            y = step.gelu(&y)?;
            y = step.affine(&kernels.linear, &y, out_of_mlp)?;
            x = step.add(&x, &y)?;
        }
        x = step.affine(&kernels.layer_norm, &x, &self.weights.last_norm)?;

        let Step { mut encoder, .. } = step;
        let logits = encoder.temp(self.weights.tokens.len() / width);
        for (first, part) in (0..).step_by(PART_ROWS).zip(&self.parts) {
            let rows = logits.slice(first..first + part.len() / width)?;
            let bindings = [Write(&rows), Read(&x), Read(part)];
            encoder.dispatch(&kernels.logits, &bindings, workgroups(rows.len()))?;
        }
        sequence.position += 1;
        Ok(encoder.commit_and_read(&logits))
    }
}

/// Records the operations of one step. Each returns a new intermediate.
struct Step<'a> {
    encoder: Encoder,
    kernels: &'a Kernels,
    shape: [u32; 4],
}

impl Step<'_> {
    fn affine(
        &mut self,
        kernel: &ComputePipeline,
        x: &Temp,
        parameters: &Pair<GpuTensor>,
    ) -> Result<Temp, GpuError> {
        let [weights, bias] = parameters;
        let y = self.encoder.temp(bias.len());
        let bindings = [Write(&y), Read(x), Read(weights), Read(bias)];
        self.encoder.dispatch(kernel, &bindings, workgroups(y.len()))?;
        Ok(y)
    }

    /// Runs a kernel that also takes the step's `shape` as a uniform.
    fn with_shape(
        &mut self,
        kernel: &ComputePipeline,
        len: usize,
        a: &dyn AnyTensor,
        b: &GpuTensor,
    ) -> Result<Temp, GpuError> {
        let y = self.encoder.temp(len);
        let bindings = [Write(&y), Read(a), Read(b), Unused, Bind::uniform(&self.shape)];
        self.encoder.dispatch(kernel, &bindings, workgroups(len))?;
        Ok(y)
    }

    fn add(&mut self, a: &Temp, b: &Temp) -> Result<Temp, GpuError> {
        let y = self.encoder.temp(a.len());
        let bindings = [Write(&y), Read(a), Read(b)];
        self.encoder.dispatch(&self.kernels.add, &bindings, workgroups(y.len()))?;
        Ok(y)
    }

    fn gelu(&mut self, x: &Temp) -> Result<Temp, GpuError> {
        let y = self.encoder.temp(x.len());
        let bindings = [Write(&y), Read(x)];
        self.encoder.dispatch(&self.kernels.gelu, &bindings, workgroups(y.len()))?;
        Ok(y)
    }
}
