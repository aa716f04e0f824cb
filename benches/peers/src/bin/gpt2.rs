//! distilgpt2 decodes greedily on the kernels of `examples/gpu_decode`, and must give the tokens that candle
//! gives on the CPU. The argument, if any, is a folder with its `config.json`, `model.safetensors` and
//! `vocab.json`.

#[path = "../../../../examples/gpu_decode/kernels.rs"]
mod kernels;
#[path = "../../../../examples/gpu_decode/model.rs"]
mod model;
#[path = "../../../../examples/gpu_decode/weights.rs"]
#[allow(dead_code, reason = "the weights are not random")]
mod weights;

use std::{collections::HashMap, env, error::Error, fs, path::PathBuf, process::ExitCode};

use candle_core::{Device, Tensor};
use candle_nn::ops;
use tensorpool::wgpu_31::GpuPool;

use self::{
    model::{Model, Sequence},
    weights::{Pair, Weights, likeliest},
};

type Outcome<T> = Result<T, Box<dyn Error>>;

/// The vocabulary writes a space as `Ġ`.
const PROMPT: [&str; 8] = ["The", "Ġbest", "Ġway", "Ġto", "Ġallocate", "Ġmemory", "Ġis", "Ġto"];
/// Enough for the cache to grow twice.
const TOKENS: usize = 48;

fn load(folder: &std::path::Path) -> Outcome<Weights<Tensor>> {
    let config: serde_json::Value = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
    let number = |name| {
        config[name].as_u64().map(|it| it as usize).ok_or(format!("config.json has no {name}"))
    };
    let tensors = candle_core::safetensors::load(folder.join("model.safetensors"), &Device::Cpu)?;
    let tensor = |name: &str| {
        let name = format!("transformer.{name}");
        tensors.get(&name).cloned().ok_or(format!("model.safetensors has no {name}"))
    };
    let pair = |name: &str| -> Outcome<Pair<Tensor>> {
        Ok([tensor(&format!("{name}.weight"))?, tensor(&format!("{name}.bias"))?])
    };
    let layer = |index| -> Outcome<[Pair<Tensor>; 6]> {
        let names = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"];
        let [a, b, c, d, e, f] = names.map(|name| pair(&format!("h.{index}.{name}")));
        Ok([a?, b?, c?, d?, e?, f?])
    };
    Ok(Weights {
        width: number("n_embd")?,
        head: number("n_embd")? / number("n_head")?,
        tokens: tensor("wte.weight")?,
        positions: tensor("wpe.weight")?,
        layers: (0..number("n_layer")?).map(layer).collect::<Outcome<_>>()?,
        last_norm: pair("ln_f")?,
    })
}

/// The logits after `tokens`, from the whole text at once and with no cache.
fn on_the_cpu(weights: &Weights<Tensor>, tokens: &[usize]) -> candle_core::Result<Vec<f32>> {
    let (len, &Weights { width, head, .. }) = (tokens.len(), weights);
    let norm = |x: &Tensor, [gain, bias]: &Pair<Tensor>| ops::layer_norm(x, gain, bias, 1e-5);
    let linear =
        |x: &Tensor, [weights, bias]: &Pair<Tensor>| x.matmul(weights)?.broadcast_add(bias);
    let future = (0..len * len).map(|at| if at % len > at / len { f32::NEG_INFINITY } else { 0.0 });
    let mask = Tensor::from_iter(future, &Device::Cpu)?.reshape((len, len))?;
    let ids = Tensor::from_iter(tokens.iter().map(|&token| token as u32), &Device::Cpu)?;
    let mut x = (weights.tokens.embedding(&ids)? + weights.positions.narrow(0, 0, len)?)?;
    for [norm_1, into_attention, out_of_attention, norm_2, into_mlp, out_of_mlp] in &weights.layers
    {
        let all =
            linear(&norm(&x, norm_1)?, into_attention)?.reshape((len, 3, width / head, head))?;
        let all = all.permute((1, 2, 0, 3))?.contiguous()?;
        let scores = (all.get(0)?.matmul(&all.get(1)?.t()?)? / (head as f64).sqrt())?;
        let mixed = ops::softmax_last_dim(&scores.broadcast_add(&mask)?)?.matmul(&all.get(2)?)?;
        x = (x + linear(&mixed.transpose(0, 1)?.reshape((len, width))?, out_of_attention)?)?;
        x = (&x + linear(&linear(&norm(&x, norm_2)?, into_mlp)?.gelu()?, out_of_mlp)?)?;
    }
    let last = norm(&x, &weights.last_norm)?.narrow(0, len - 1, 1)?;
    last.matmul(&weights.tokens.t()?)?.flatten_all()?.to_vec1()
}

fn run() -> Outcome<()> {
    let folder = match env::args_os().nth(1) {
        Some(folder) => PathBuf::from(folder),
        None => peers::hub::model_folder("distilbert/distilgpt2", &["vocab.json"])?,
    };
    let weights = load(&folder).map_err(|error| format!("{}: {error}", folder.display()))?;
    let vocabulary: HashMap<String, usize> =
        serde_json::from_slice(&fs::read(folder.join("vocab.json"))?)?;
    let look_up =
        |word: &&str| vocabulary.get(*word).copied().ok_or(format!("vocab.json has no {word}"));
    let mut tokens: Vec<usize> = PROMPT.iter().map(look_up).collect::<Result<_, _>>()?;

    let (device, queue) = pollster::block_on(testkit::gpu::device(32))?;
    let pool = GpuPool::new(&device, &queue)?;
    let model = Model::new(&device, &pool, &weights.map(|it| it.flatten_all()?.to_vec1())?)?;
    let (mut sequence, mut worst) = (Sequence::default(), 0.0_f32);
    for position in 0..TOKENS - 1 {
        let logits = model.step(&mut sequence, tokens[position])?.wait()?;
        if position + 1 == tokens.len() {
            let expected = on_the_cpu(&weights, &tokens)?;
            if likeliest(&logits) != likeliest(&expected) {
                return Err(format!("token {} is not candle's", tokens.len()).into());
            }
            worst =
                logits.iter().zip(expected).fold(worst, |worst, (a, b)| worst.max((a - b).abs()));
            tokens.push(likeliest(&logits));
        }
    }

    let words: HashMap<usize, &str> = vocabulary.iter().map(|(word, &id)| (id, &**word)).collect();
    let text: String = tokens.iter().filter_map(|token| words.get(token).copied()).collect();
    println!("{}\n", text.replace('Ġ', " ").replace('Ċ', "\n"));
    let (made, adapter) = (TOKENS - PROMPT.len(), device.adapter_info().name);
    println!("On {adapter}, all {made} tokens are candle's; logits differ by {worst:.1e} at most.");
    println!(
        "{} buffers and {} bind groups created",
        pool.buffers_created(),
        pool.bind_groups_created()
    );
    println!("{}", pool.stats());
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("gpt2: {error}");
    ExitCode::FAILURE
}
