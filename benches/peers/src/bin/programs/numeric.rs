//! Programs that compute with large arrays.

use std::{fs, thread};

use candle_core::{DType, Device, IndexOp, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{bert, whisper};
use image::{DynamicImage, Rgb, RgbImage, imageops::FilterType};
use ndarray::{Array2, Axis};
use peers::hub::model_folder;
use testkit::random::Random;

use crate::{Outcome, meter::Meter};

/// A model's `config.json` and its weights.
fn open(model: &str) -> Outcome<(Vec<u8>, VarBuilder<'static>)> {
    let folder = model_folder(model, &[])?;
    let files = [folder.join("model.safetensors")];
    // SAFETY: nothing changes the file meanwhile.
    let weights = unsafe { VarBuilder::from_mmaped_safetensors(&files, DType::F32, &Device::Cpu) }?;
    Ok((fs::read(folder.join("config.json"))?, weights))
}

/// Embeds batches of random shapes.
pub fn minilm(meter: &mut Meter) -> Outcome {
    let (config, weights) = open("sentence-transformers/all-MiniLM-L6-v2")?;
    let config: bert::Config = serde_json::from_slice(&config)?;
    let model = bert::BertModel::load(weights, &config)?;
    // Loading maps the whole file, which would hide the allocators' peaks behind its own.
    meter.reset_peak();
    let mut random = Random(1);
    for _ in 0..6 {
        let shape = (1 + random.below(16), 8 + random.below(121));
        let ids: Vec<u32> =
            (0..shape.0 * shape.1).map(|_| random.below(config.vocab_size) as u32).collect();
        let ids = Tensor::from_vec(ids, shape, &Device::Cpu)?;
        let embeddings = meter.time(|| model.forward(&ids, &ids.zeros_like()?, None)?.mean(1))?;
        embeddings.flatten_all()?.to_vec1::<f32>()?.into_iter().for_each(|x| meter.output(x));
    }
    Ok(())
}

/// Encodes thirty seconds of noise, and decodes a few tokens.
pub fn whisper(meter: &mut Meter) -> Outcome {
    const START_OF_TRANSCRIPT: u32 = 50_258;
    let (config, weights) = open("openai/whisper-tiny")?;
    let mut model = whisper::model::Whisper::load(&weights, serde_json::from_slice(&config)?)?;
    drop(weights);
    meter.reset_peak();
    let mut random = Random(1);
    let mel = (0..80 * 3000).map(|_| random.below(1000) as f32 / 1000.0 - 0.5).collect();
    let mel = Tensor::from_vec::<_, f32>(mel, (1, 80, 3000), &Device::Cpu)?;
    let audio = meter.time(|| model.encoder.forward(&mel, true))?;
    let mut tokens = vec![START_OF_TRANSCRIPT];
    for step in 0..6 {
        tokens.push(meter.time(|| {
            let input = Tensor::new(&tokens[..], &Device::Cpu)?.unsqueeze(0)?;
            let hidden = model.decoder.forward(&input, &audio, step == 0)?;
            let logits = model.decoder.final_linear(&hidden.i((.., step..))?)?;
            logits.flatten_all()?.argmax(0)?.to_scalar::<u32>()
        })?);
    }
    tokens.into_iter().for_each(|token| meter.output(token));
    meter.output(audio.sum_all()?.to_scalar::<f32>()?);
    Ok(())
}

/// Standardises the columns of matrices of 0.5 to 48 MiB, and takes their rows' norms.
pub fn ndarray(meter: &mut Meter) -> Outcome {
    let mut random = Random(1);
    for _ in 0..32 {
        let shape = (random.log_uniform(128, 12_288), 1024);
        let sum = meter.time(|| {
            let x = Array2::from_shape_fn(shape, |(i, j)| ((i * 31 + j * 17) % 101) as f32);
            let centred = &x - &x.mean_axis(Axis(0))?;
            let scaled = &centred / &(&centred * &centred).mean_axis(Axis(0))?.mapv(f32::sqrt);
            let mixed = &scaled.mapv(|value| value.max(0.0)) * 0.9 + &x * 0.1;
            Some((&mixed * &mixed).sum_axis(Axis(1)).mapv(f32::sqrt).sum())
        });
        meter.output(sum.ok_or("a matrix is empty")?);
    }
    Ok(())
}

/// Two workers turn photographs of 0.3 to 12 megapixels into a network's input.
pub fn images(meter: &mut Meter) -> Outcome {
    let prepare = |random: &mut Random| {
        let width = random.log_uniform(640, 4000) as u32;
        let pixel = |x: u32, y: u32| Rgb([x as u8, y as u8, (x ^ y) as u8]);
        let photo = DynamicImage::from(RgbImage::from_fn(width, width * 3 / 4, pixel)).fliph();
        let small = photo.resize_to_fill(384, 384, FilterType::Triangle).to_rgb32f();
        let plane =
            |channel: usize| small.pixels().map(move |pixel| (pixel[channel] - 0.45) / 0.23);
        (0..3).flat_map(plane).collect::<Vec<f32>>()
    };
    let worker = move |seed: u64| {
        let mut random = Random(seed);
        let batch = |_| (0..4).map(|_| prepare(&mut random)).collect::<Vec<_>>().concat();
        (0..3).map(batch).map(|batch| batch.iter().sum::<f32>()).sum::<f32>()
    };
    let sums =
        meter.time(|| [1, 2].map(|seed| thread::spawn(move || worker(seed))).map(|w| w.join()));
    for sum in sums {
        meter.output(sum.map_err(|_| "a worker panicked")?);
    }
    Ok(())
}
