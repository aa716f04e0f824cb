//! A small dense network, in WGSL and on the CPU.

use testkit::random::Random;

/// The width of the input and of each layer's output.
const WIDTHS: [usize; 4] = [32, 64, 64, 16];

pub const WORKGROUP: usize = 64;

/// `y = tanh(x w + bias)`. Bindings have their tensors' lengths, so those give the shapes.
pub const WGSL: &str = "
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> w: array<f32>;
@group(0) @binding(2) var<storage, read> bias: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= arrayLength(&y) { return; }
    let outputs = arrayLength(&bias);
    let inputs = arrayLength(&w) / outputs;
    let row = id.x / outputs;
    let column = id.x % outputs;
    var sum = bias[column];
    for (var k = 0u; k < inputs; k++) {
        sum += x[row * inputs + k] * w[k * outputs + column];
    }
    y[id.x] = tanh(sum);
}";

/// A layer's parameters. `T` is the type of a tensor, on the host or on the device.
pub struct Layer<T> {
    pub weights: T,
    pub bias: T,
    pub outputs: usize,
}

impl Layer<Vec<f32>> {
    /// Computes on the CPU what the shader does.
    fn apply(&self, x: &[f32]) -> Vec<f32> {
        let inputs = self.weights.len() / self.outputs;
        let mut y = Vec::new();
        for row in x.chunks(inputs) {
            for column in 0..self.outputs {
                let mut sum = self.bias[column];
                for (k, value) in row.iter().enumerate() {
                    sum += value * self.weights[k * self.outputs + column];
                }
                y.push(sum.tanh());
            }
        }
        y
    }
}

/// A batch of inputs, and the output that the network should give for it.
pub struct Job {
    pub rows: usize,
    pub input: Vec<f32>,
    pub expected: Vec<f32>,
}

pub struct Network(Vec<Layer<Vec<f32>>>);

fn noise(random: &mut Random, len: usize) -> Vec<f32> {
    (0..len).map(|_| random.below(1000) as f32 / 2000.0 - 0.25).collect()
}

impl Network {
    pub fn new(random: &mut Random) -> Self {
        let layer = |widths: &[usize]| Layer {
            weights: noise(random, widths[0] * widths[1]),
            bias: noise(random, widths[1]),
            outputs: widths[1],
        };
        Self(WIDTHS.windows(2).map(layer).collect())
    }

    pub fn upload<T, E>(&self, copy: impl Fn(&[f32]) -> Result<T, E>) -> Result<Vec<Layer<T>>, E> {
        let upload = |Layer { weights, bias, outputs }: &Layer<Vec<f32>>| {
            Ok(Layer { weights: copy(weights)?, bias: copy(bias)?, outputs: *outputs })
        };
        self.0.iter().map(upload).collect()
    }

    pub fn job(&self, random: &mut Random) -> Job {
        let rows = random.log_uniform(1, 64);
        let input = noise(random, rows * WIDTHS[0]);
        let mut expected = input.clone();
        for layer in &self.0 {
            expected = layer.apply(&expected);
        }
        Job { rows, input, expected }
    }
}
