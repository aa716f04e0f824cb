//! The model of `gpu_decode` in a browser, for `index.html` beside this file. `run` builds and serves it.

#![cfg(target_family = "wasm")]

#[path = "../gpu_decode/cpu.rs"]
mod cpu;
#[path = "../gpu_decode/kernels.rs"]
mod kernels;
#[path = "../gpu_decode/model.rs"]
mod model;
#[path = "../gpu_decode/weights.rs"]
mod weights;

use tensorpool::wgpu_31::GpuPool;
use wasm_bindgen::prelude::*;

use self::{
    cpu::Reference,
    model::{Model, Sequence},
    weights::{Weights, likeliest},
};

#[wasm_bindgen]
extern "C" {
    /// Sets the text of an element. `index.html` defines it.
    fn show(id: &str, text: &str);
}

/// Decodes `steps` tokens, and shows the pool after each.
#[wasm_bindgen]
pub async fn decode(steps: usize) -> Result<(), JsError> {
    let found = testkit::gpu::device(32).await;
    let (device, queue) = found.map_err(|_| JsError::new("this browser has no WebGPU adapter"))?;
    let pool = GpuPool::builder(&device, &queue).max_bytes(16 << 20).build()?;
    let weights = Weights::random();
    let model = Model::new(&device, &pool, &weights)?;
    let mut reference = Reference::new(&weights);
    let mut sequence = Sequence::default();
    let mut tokens = vec![0];
    for step in 0..steps {
        let logits = model.step(&mut sequence, tokens[step])?.await?;
        reference.check(tokens[step], &logits).map_err(|cause| JsError::new(&cause))?;
        tokens.push(likeliest(&logits));
        let (buffers, groups) = (pool.buffers_created(), pool.bind_groups_created());
        show("status", &format!("{} of {steps} steps match the CPU", step + 1));
        show(
            "pool",
            &format!("{}\ncreated   {buffers} buffers and {groups} bind groups", pool.stats()),
        );
        show("tokens", &format!("{tokens:?}"));
    }
    Ok(())
}
