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

    /// Feeds the model one token, and fails unless `logits` are near its own.
    pub fn check(&mut self, token: usize, logits: &[f32]) -> Result<(), String> {
        let (step, expected) = (self.history[0].len(), self.step(token));
        let are_near = logits.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-2);
        match are_near && logits.len() == expected.len() {
            true => Ok(()),
            false => Err(format!("step {step} differs from the CPU's result")),
        }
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
            x = add(&x, &linear(&hidden.into_iter().map(gelu).collect::<Vec<_>>(), out_of_mlp));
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

fn layer_norm(x: &[f32], [gain, bias]: &Pair<Vec<f32>>) -> Vec<f32> {
    let mean = x.iter().sum::<f32>() / x.len() as f32;
    let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / x.len() as f32;
    (0..x.len()).map(|i| (x[i] - mean) / (variance + 1e-5).sqrt() * gain[i] + bias[i]).collect()
}

fn linear(x: &[f32], [weights, bias]: &Pair<Vec<f32>>) -> Vec<f32> {
    let mut y = bias.clone();
    for (x, row) in x.iter().zip(weights.chunks(bias.len())) {
        y.iter_mut().zip(row).for_each(|(y, weight)| *y += x * weight);
    }
    y
}

fn attention(history: &[Vec<f32>], head: usize) -> Vec<f32> {
    let newest = history.last().expect("the token has been added");
    let width = newest.len() / 3;
    let of_head = |first: usize| {
        let query = &newest[first..first + head];
        let score = |old: &Vec<f32>| dot(query, &old[width + first..]) / (head as f32).sqrt();
        let top = history.iter().map(score).fold(f32::MIN, f32::max);
        let weights: Vec<f32> = history.iter().map(|old| (score(old) - top).exp()).collect();
        let total: f32 = weights.iter().sum();
        (first..first + head).map(move |i| {
            let values = history.iter().map(|old| old[2 * width + i]);
            values.zip(&weights).map(|(value, weight)| value * weight).sum::<f32>() / total
        })
    };
    (0..width).step_by(head).flat_map(of_head).collect()
}
