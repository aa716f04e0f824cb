//! all-MiniLM-L6-v2 under candle.

use std::{fs, path::Path};

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::{Init, VarBuilder, var_builder::SimpleBackend};
use candle_transformers::models::bert::{BertModel, Config};
use testkit::random::Random;

use crate::Failure;

pub const MAX_LENGTH: usize = 512;
const VOCABULARY: usize = 30_522;

pub struct Model(BertModel);

/// Some texts of one length, as tokens.
#[derive(Clone)]
pub struct Texts {
    pub count: usize,
    pub length: usize,
    tokens: Vec<u32>,
}

impl Texts {
    pub fn random(count: usize, length: usize, random: &mut Random) -> Self {
        let tokens = (0..count * length).map(|_| random.below(VOCABULARY) as u32).collect();
        Self { count, length, tokens }
    }
}

impl Model {
    /// With the weights in a `model.safetensors`, or else with generated ones.
    pub fn new(weights: Option<&Path>) -> Result<Self, Failure> {
        let weights = match weights {
            Some(path) => {
                let bytes =
                    fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
                VarBuilder::from_buffered_safetensors(bytes, DType::F32, &Device::Cpu)?
            }
            None => VarBuilder::from_backend(Box::new(Generated), DType::F32, Device::Cpu),
        };
        let config = Config {
            vocab_size: VOCABULARY,
            hidden_size: 384,
            num_hidden_layers: 6,
            num_attention_heads: 12,
            intermediate_size: 1536,
            max_position_embeddings: MAX_LENGTH,
            ..Config::default()
        };
        Ok(Self(BertModel::load(weights, &config)?))
    }

    /// One embedding for each text.
    pub fn embed(&self, texts: &Texts) -> Result<Vec<Vec<f32>>, Failure> {
        let tokens = Tensor::from_slice(&texts.tokens, (texts.count, texts.length), &Device::Cpu)?;
        Ok(self.0.forward(&tokens, &tokens.zeros_like()?, None)?.mean(1)?.to_vec2()?)
    }
}

/// Small random weights, which are the same in every run.
struct Generated;

impl SimpleBackend for Generated {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        _: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let seed = name.bytes().fold(0_u64, |seed, byte| seed.wrapping_mul(31) ^ u64::from(byte));
        let (mut random, middle) = (Random(seed), f32::from(name.ends_with("LayerNorm.weight")));
        let weight = |_| middle + (random.below(2001) as f32 - 1000.0) / 20_000.0;
        Tensor::from_vec((0..shape.elem_count()).map(weight).collect(), shape, device)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} cannot be generated without its shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}
