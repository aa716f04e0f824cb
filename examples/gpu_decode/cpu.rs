//! The same model on the CPU, to check against.

use super::weights::{Pair, Weights};

pub struct Reference<'a> {
    weights: &'a Weights<Vec<f32>>,
    /// For each layer and token, the query, the key and the value.
    history: Vec<Vec<Vec<f32>>>,
}

impl<'a> Reference<'a> {
    pub fn new(weights: &'a Weights<Vec<f32>>) -> Self {
        Self { weights, history: vec![Vec::new(); weights.layers.len()] }
    }

    /// Feeds the model one token, and fails unless `logits` are close to the CPU's.
    pub fn check(&mut self, token: usize, logits: &[f32]) -> Result<(), String> {
        let step = self.history[0].len();
        let expected = self.step(token);
        let are_near = logits.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-2);
        if !are_near || logits.len() != expected.len() {
            return Err(format!("step {step} differs from the CPU's result"));
        }
        Ok(())
    }

    fn step(&mut self, token: usize) -> Vec<f32> {
        let Weights { width, head, tokens, positions, layers, last_norm } = self.weights;
        let position = self.history[0].len();
        let mut x = add(&tokens[token * width..][..*width], &positions[position * width..]);
        for (layer, history) in layers.iter().zip(&mut self.history) {
            let [norm_1, into_attention, out_of_attention, norm_2, into_mlp, out_of_mlp] = layer;
            history.push(linear(&layer_norm(&x, norm_1), into_attention));
            x = add(&x, &linear(&attention(history, *head), out_of_attention));
            let hidden = linear(&layer_norm(&x, norm_2), into_mlp);
            let activated: Vec<f32> = hidden.into_iter().map(gelu).collect();
            x = add(&x, &linear(&activated, out_of_mlp));
        }
        let x = layer_norm(&x, last_norm);
        tokens.chunks(*width).map(|row| dot(row, &x)).collect()
    }
}

fn add(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x.powi(3))).tanh())
}

fn layer_norm(x: &[f32], norm: &Pair<Vec<f32>>) -> Vec<f32> {
    let [gain, bias] = norm;
    let mean = x.iter().sum::<f32>() / x.len() as f32;
    let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / x.len() as f32;
    (0..x.len()).map(|i| (x[i] - mean) / (variance + 1e-5).sqrt() * gain[i] + bias[i]).collect()
}

fn linear(x: &[f32], layer: &Pair<Vec<f32>>) -> Vec<f32> {
    let [weights, bias] = layer;
    let mut y = bias.clone();
    for (x, row) in x.iter().zip(weights.chunks(bias.len())) {
        for (y, weight) in y.iter_mut().zip(row) {
            *y += x * weight;
        }
    }
    y
}

/// The newest token's attention over all tokens so far, with heads of `head` elements.
fn attention(history: &[Vec<f32>], head: usize) -> Vec<f32> {
    let newest = history.last().expect("the token has been added");
    let width = newest.len() / 3;
    let mut output = Vec::with_capacity(width);
    for first in (0..width).step_by(head) {
        let query = &newest[first..first + head];
        let score = |old: &Vec<f32>| dot(query, &old[width + first..]) / (head as f32).sqrt();
        let top = history.iter().map(score).fold(f32::MIN, f32::max);
        let weights: Vec<f32> = history.iter().map(|old| (score(old) - top).exp()).collect();
        let total: f32 = weights.iter().sum();
        for i in first..first + head {
            let values = history.iter().map(|old| old[2 * width + i]);
            let sum: f32 = values.zip(&weights).map(|(value, weight)| value * weight).sum();
            output.push(sum / total);
        }
    }
    output
}
