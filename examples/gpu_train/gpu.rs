//! The network on the GPU. Its weights are updated in place, and all else is an intermediate.

use tensorpool::wgpu_31::{AnyTensor, Bind, Encoder, GpuError, GpuPool, GpuTensor, Temp};
use testkit::gpu::pipeline;

use crate::{BATCH, Batch, HIDDEN, INPUTS, RATE, Weights};

pub struct Network {
    pool: GpuPool,
    kernels: Kernels,
    first: GpuTensor,
    second: GpuTensor,
    /// Every batch is written to this one tensor.
    inputs: GpuTensor,
}

impl Network {
    pub fn new(device: &wgpu::Device, pool: &GpuPool, weights: &Weights) -> Result<Self, GpuError> {
        let [multiply, gate, add_scaled] = ["multiply", "gate", "add_scaled"]
            .map(|name| pipeline(device, include_str!("kernels.wgsl"), name));
        Ok(Self {
            pool: pool.clone(),
            kernels: Kernels { multiply, gate, add_scaled },
            // What shaders update in place has a buffer of its own, and so never shares one with an input.
            first: pool.dedicated().copied(&weights.first)?,
            second: pool.dedicated().copied(&weights.second)?,
            inputs: pool.dedicated().zeroed(BATCH * INPUTS)?,
        })
    }

    /// Takes a step for each batch, all in one submit, and returns the losses.
    pub fn train(&self, batches: &[Batch]) -> Result<Vec<f32>, GpuError> {
        let mut encoder = self.pool.encoder();
        let losses = self.pool.scratch(batches.len())?;
        for (step, batch) in batches.iter().enumerate() {
            let loss = self.record_step(&mut encoder, batch)?;
            encoder.copy(&loss, &losses.slice(step..=step)?)?;
        }
        let sums = encoder.commit_and_read(&losses).wait()?;
        Ok(sums.iter().map(|sum| sum / BATCH as f32).collect())
    }

    /// Returns the sum of the squared errors.
    fn record_step(&self, encoder: &mut Encoder, batch: &Batch) -> Result<Temp, GpuError> {
        // The encoder's `write` takes effect here, after the steps that were recorded before.
        encoder.write(&self.inputs, &batch.inputs)?;
        let kernels = &self.kernels;
        let inputs = Matrix::new(&self.inputs, BATCH, INPUTS);
        let second = Matrix::new(&self.second, HIDDEN, 1);

        let sums = kernels.multiply(encoder, inputs, Matrix::new(&self.first, INPUTS, HIDDEN))?;
        let hidden = kernels.gate(encoder, &sums, &sums)?;
        let hidden_matrix = Matrix::new(&hidden, BATCH, HIDDEN);
        let errors = kernels.multiply(encoder, hidden_matrix, second)?;
        // The targets may share a buffer with `errors`. The pool then makes a copy, and counts it.
        kernels.add_scaled(encoder, &errors, -1.0, &self.pool.copied(&batch.targets)?)?;
        let errors = Matrix::new(&errors, BATCH, 1);

        let passed_back = kernels.multiply(encoder, errors, second.transposed())?;
        let hidden_errors = kernels.gate(encoder, &passed_back, &hidden)?;
        let hidden_errors = Matrix::new(&hidden_errors, BATCH, HIDDEN);
        let gradient = kernels.multiply(encoder, hidden_matrix.transposed(), errors)?;
        kernels.add_scaled(encoder, &self.second, -RATE, &gradient)?;
        let gradient = kernels.multiply(encoder, inputs.transposed(), hidden_errors)?;
        kernels.add_scaled(encoder, &self.first, -RATE, &gradient)?;
        kernels.multiply(encoder, errors.transposed(), errors)
    }
}

#[derive(Clone, Copy)]
struct Matrix<'a> {
    tensor: &'a dyn AnyTensor,
    rows: u32,
    columns: u32,
    strides: [u32; 2],
}

impl<'a> Matrix<'a> {
    fn new(tensor: &'a dyn AnyTensor, rows: usize, columns: usize) -> Self {
        Self { tensor, rows: rows as u32, columns: columns as u32, strides: [columns as u32, 1] }
    }

    fn transposed(self) -> Self {
        let [down, along] = self.strides;
        Self { rows: self.columns, columns: self.rows, strides: [along, down], ..self }
    }
}

/// The entry points of `kernels.wgsl`.
struct Kernels {
    multiply: wgpu::ComputePipeline,
    gate: wgpu::ComputePipeline,
    add_scaled: wgpu::ComputePipeline,
}

impl Kernels {
    fn multiply(&self, encoder: &mut Encoder, a: Matrix, b: Matrix) -> Result<Temp, GpuError> {
        let output = encoder.temp((a.rows * b.columns) as usize);
        let shape = [a.strides, b.strides, [a.rows, b.columns], [a.columns, 0]];
        let bindings = [
            Bind::Write(&output),
            Bind::Read(a.tensor),
            Bind::Read(b.tensor),
            Bind::uniform(&shape),
        ];
        encoder.dispatch(&self.multiply, &bindings, workgroups(&output))?;
        Ok(output)
    }

    fn gate(&self, encoder: &mut Encoder, values: &Temp, gates: &Temp) -> Result<Temp, GpuError> {
        let output = encoder.temp(values.len());
        let bindings = [Bind::Write(&output), Bind::Read(values), Bind::Read(gates)];
        encoder.dispatch(&self.gate, &bindings, workgroups(&output))?;
        Ok(output)
    }

    fn add_scaled(
        &self,
        encoder: &mut Encoder,
        sum: &dyn AnyTensor,
        factor: f32,
        term: &dyn AnyTensor,
    ) -> Result<(), GpuError> {
        let bindings = [Bind::Write(sum), Bind::Read(term), Bind::uniform(&factor)];
        encoder.dispatch(&self.add_scaled, &bindings, workgroups(sum))
    }
}

fn workgroups(output: &dyn AnyTensor) -> [u32; 3] {
    [(output.byte_len() / 4).div_ceil(64) as u32, 1, 1]
}
