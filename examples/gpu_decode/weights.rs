//! The parameters of a GPT-2. `T` is the type of a tensor: a vector on the host, or a `GpuTensor`.

use testkit::random::Random;

/// The weights and the bias of a linear layer, or the gain and the bias of a layer norm.
pub type Pair<T> = [T; 2];

pub struct Weights<T> {
    /// The length of a token's vector.
    pub width: usize,
    /// The length of one attention head's part of that vector.
    pub head: usize,
    pub tokens: T,
    pub positions: T,
    /// For each layer: a norm, the projections into and out of attention, a norm, and those of the MLP.
    pub layers: Vec<[Pair<T>; 6]>,
    pub last_norm: Pair<T>,
}

impl Weights<Vec<f32>> {
    /// A small untrained model, for up to 256 positions.
    pub fn random() -> Self {
        let width = 64;
        let random = &mut Random(1);
        let tokens = noise(random, 256 * width, 0.0);
        let positions = noise(random, 256 * width, 0.0);
        let mut layers = Vec::new();
        for _ in 0..6 {
            let norm_1 = random_norm(random, width);
            let into_attention = random_linear(random, width, 3 * width);
            let out_of_attention = random_linear(random, width, width);
            let norm_2 = random_norm(random, width);
            let into_mlp = random_linear(random, width, 4 * width);
            let out_of_mlp = random_linear(random, 4 * width, width);
            layers.push([norm_1, into_attention, out_of_attention, norm_2, into_mlp, out_of_mlp]);
        }
        let last_norm = random_norm(random, width);
        Self { width, head: 16, tokens, positions, layers, last_norm }
    }
}

/// `len` values within 0.2 of `centre`.
fn noise(random: &mut Random, len: usize, centre: f32) -> Vec<f32> {
    (0..len).map(|_| centre + random.below(1000) as f32 / 2500.0 - 0.2).collect()
}

fn random_norm(random: &mut Random, width: usize) -> Pair<Vec<f32>> {
    [noise(random, width, 1.0), noise(random, width, 0.0)]
}

fn random_linear(random: &mut Random, inputs: usize, outputs: usize) -> Pair<Vec<f32>> {
    [noise(random, inputs * outputs, 0.0), noise(random, outputs, 0.0)]
}

impl<T> Weights<T> {
    /// Converts every tensor with `copy`, as when uploading the model.
    pub fn map<U, E>(&self, copy: impl Fn(&T) -> Result<U, E>) -> Result<Weights<U>, E> {
        let pair = |[a, b]: &Pair<T>| Ok([copy(a)?, copy(b)?]);
        let layer = |[a, b, c, d, e, f]: &[Pair<T>; 6]| {
            Ok([pair(a)?, pair(b)?, pair(c)?, pair(d)?, pair(e)?, pair(f)?])
        };
        Ok(Weights {
            width: self.width,
            head: self.head,
            tokens: copy(&self.tokens)?,
            positions: copy(&self.positions)?,
            layers: self.layers.iter().map(layer).collect::<Result<_, _>>()?,
            last_norm: pair(&self.last_norm)?,
        })
    }
}

/// The token that greedy decoding takes.
pub fn likeliest(logits: &[f32]) -> usize {
    (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).expect("there are tokens")
}
