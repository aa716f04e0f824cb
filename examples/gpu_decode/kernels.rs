//! The pipelines of `kernels.wgsl`.

use testkit::gpu::pipeline;
use wgpu::ComputePipeline;

pub struct Kernels {
    pub embed: ComputePipeline,
    pub layer_norm: ComputePipeline,
    pub linear: ComputePipeline,
    pub gelu: ComputePipeline,
    pub add: ComputePipeline,
    pub append: ComputePipeline,
    pub score: ComputePipeline,
    pub attend: ComputePipeline,
    pub logits: ComputePipeline,
}

impl Kernels {
    pub fn new(device: &wgpu::Device) -> Self {
        let compile = |name| pipeline(device, include_str!("kernels.wgsl"), name);
        Self {
            embed: compile("embed"),
            layer_norm: compile("layer_norm"),
            linear: compile("linear"),
            gelu: compile("gelu"),
            add: compile("add"),
            append: compile("append"),
            score: compile("score"),
            attend: compile("attend"),
            logits: compile("logits"),
        }
    }
}

/// The workgroup counts that give each of `len` elements an invocation.
pub fn workgroups(len: usize) -> [u32; 3] {
    [len.div_ceil(64) as u32, 1, 1]
}
