//! The parameters of a GPT-2, wherever they are kept.

use testkit::random::Random;

/// The weights and the bias of a linear layer, or the gain and the bias of a layer norm.
pub type Pair<T> = [T; 2];

pub struct Weights<T> {
    /// The length of a token's vector, and of one head's part of that.
    pub width: usize,
    pub head: usize,
    pub tokens: T,
    pub positions: T,
    /// For each layer: a norm, the projections into and out of attention, a norm, and those of the MLP.
    pub layers: Vec<[Pair<T>; 6]>,
    pub last_norm: Pair<T>,
}

impl Weights<Vec<f32>> {
    /// A small model that has learnt nothing, for up to 256 positions.
    pub fn random() -> Self {
        let (width, mut random) = (64, Random(1));
        let mut noise = |len: usize, centre: f32| -> Vec<f32> {
            (0..len).map(|_| centre + random.below(1000) as f32 / 2500.0 - 0.2).collect()
        };
        let (tokens, positions) = (noise(256 * width, 0.0), noise(256 * width, 0.0));
        // No inputs stands for a norm.
        let mut pair = |(inputs, outputs): (usize, usize)| match inputs {
            0 => [noise(width, 1.0), noise(width, 0.0)],
            _ => [noise(inputs * outputs * width * width, 0.0), noise(outputs * width, 0.0)],
        };
        let shapes = [(0, 1), (1, 3), (1, 1), (0, 1), (1, 4), (4, 1)];
        let layers = (0..6).map(|_| shapes.map(&mut pair)).collect();
        Self { width, head: 16, tokens, positions, layers, last_norm: pair((0, 1)) }
    }
}

impl<T> Weights<T> {
    /// The same parameters, somewhere else.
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
