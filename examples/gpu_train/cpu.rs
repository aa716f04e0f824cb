//! The same network on the CPU, for reference.

use ndarray::{Array2, ArrayView2};

use crate::{BATCH, Batch, HIDDEN, INPUTS, RATE, Weights};

pub struct Network {
    first: Array2<f32>,
    second: Array2<f32>,
}

fn matrix(values: &[f32], rows: usize, columns: usize) -> Array2<f32> {
    ArrayView2::from_shape((rows, columns), values).expect("the shape fits").to_owned()
}

impl Network {
    pub fn new(weights: &Weights) -> Self {
        Self {
            first: matrix(&weights.first, INPUTS, HIDDEN),
            second: matrix(&weights.second, HIDDEN, 1),
        }
    }

    /// Takes one step of gradient descent, and returns the loss before it.
    pub fn train(&mut self, batch: &Batch) -> f32 {
        let inputs = matrix(&batch.inputs, BATCH, INPUTS);
        let hidden = inputs.dot(&self.first).mapv(|value| value.max(0.0));
        let errors = hidden.dot(&self.second) - matrix(&batch.targets, BATCH, 1);
        let is_active = hidden.mapv(|value| f32::from(value > 0.0));
        let hidden_errors = errors.dot(&self.second.t()) * is_active;
        self.second.scaled_add(-RATE, &hidden.t().dot(&errors));
        self.first.scaled_add(-RATE, &inputs.t().dot(&hidden_errors));
        errors.pow2().sum() / BATCH as f32
    }
}
