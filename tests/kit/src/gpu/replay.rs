//! A trace as a runtime would run it on a device.

use super::{
    api::{AnyTensor, Bind, GpuError, GpuPool, GpuTensor, Temp},
    pipeline, wgpu,
};
use crate::trace::{Event, Trace};

const TENSORS_TO_A_SUBMIT: usize = 256;

const WGSL: &str = "
@group(0) @binding(0) var<storage, read> a: array<u32>;
@group(0) @binding(1) var<storage, read> b: array<u32>;
@group(0) @binding(2) var<storage, read_write> c: array<u32>;
@compute @workgroup_size(1) fn produce() { c[0] = a[0] + b[0]; }
@compute @workgroup_size(1) fn consume() { _ = a[0]; }";

/// Runs a trace `passes` times, and returns the buffers created in each.
///
/// Each tensor is the output of a dispatch that reads the two newest live ones. Another dispatch reads it
/// just before it is dropped.
pub fn replay(
    device: &wgpu::Device,
    pool: &GpuPool,
    trace: &Trace,
    passes: usize,
) -> Result<Vec<u64>, GpuError> {
    let kernels = ["produce", "consume"].map(|name| pipeline(device, WGSL, name));
    // It stands in for inputs that the trace does not have yet, so it is no part of the pool.
    let first_input = pool.sibling().build()?.dedicated().zeroed(1)?;
    let pass = |_| {
        let before = pool.buffers_created();
        replay_once(&kernels, pool, trace, &first_input).map(|()| pool.buffers_created() - before)
    };
    (0..passes).map(pass).collect()
}

fn replay_once(
    [produce, consume]: &[wgpu::ComputePipeline; 2],
    pool: &GpuPool,
    trace: &Trace,
    first_input: &GpuTensor,
) -> Result<(), GpuError> {
    let (mut encoder, mut made) = (pool.encoder(), 0);
    // The live tensors with their slots, oldest first.
    let mut live: Vec<(u32, Temp<u8>)> = Vec::new();
    for &event in &trace.events {
        match event {
            Event::Allocate { slot, bytes } => {
                let output = encoder.temp_of(bytes);
                let mut newest = live.iter().rev().map(|(_, tensor)| tensor as &dyn AnyTensor);
                let [a, b] = [(); 2].map(|()| Bind::Read(newest.next().unwrap_or(first_input)));
                encoder.dispatch(produce, &[a, b, Bind::Write(&output)], [1; 3])?;
                live.push((slot, output));
                made += 1;
                if made % TENSORS_TO_A_SUBMIT == 0 {
                    std::mem::replace(&mut encoder, pool.encoder()).commit()?;
                }
            }
            Event::Free { slot } => {
                let index = live.iter().rposition(|&(live_slot, _)| live_slot == slot);
                let (_, tensor) = live.remove(index.expect("the trace is checked"));
                encoder.dispatch(consume, &[Bind::Read(&tensor)], [1; 3])?;
            }
        }
    }
    encoder.commit()
}
