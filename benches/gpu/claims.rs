//! A claim in a shader, beside a bare `atomicAdd` and beside going back to the host.

use std::time::Instant;

use tensorpool::wgpu_31::{
    Bind::{Unused, Write},
    GpuPool, GpuTensor, ShaderPool,
};
use testkit::gpu;

use crate::median;

const ROUNDS: usize = 31;

/// Each invocation ends up with a number in `blocks`.
const WGSL: &str = "
@group(0) @binding(1) var<storage, read_write> blocks: array<u32>;
@group(0) @binding(2) var<storage, read_write> counter: atomic<u32>;
@group(0) @binding(3) var<storage, read_write> granted: array<u32>;
@compute @workgroup_size(64) fn claim(@builtin(global_invocation_id) id: vec3u) {
    blocks[id.x] = p_claim();
}
@compute @workgroup_size(64) fn count(@builtin(global_invocation_id) id: vec3u) {
    blocks[id.x] = atomicAdd(&counter, 1u);
}
@compute @workgroup_size(64) fn look_up(@builtin(global_invocation_id) id: vec3u) {
    blocks[id.x] = granted[blocks[id.x]];
}";

pub fn print() {
    let (device, queue) = match pollster::block_on(gpu::device(32)) {
        Ok(device) => device,
        Err(reason) => return println!("SKIPPED: {reason}"),
    };
    println!("On {}, from recording a dispatch to its end:\n", device.adapter_info().name);
    println!(
        "| blocks | `atomicAdd` (µs) | claim | ÷ `atomicAdd` | through the host | ÷ `atomicAdd` |"
    );
    println!("| --- | --- | --- | --- | --- | --- |");
    for len in [1 << 10, 1 << 17, 1 << 20] {
        let pool = GpuPool::new(&device, &queue).unwrap();
        let ring = ShaderPool::new(&pool, 32, len).unwrap();
        let on_host = pool.sibling_blocks(32).build(len).unwrap();
        let wgsl = ring.wgsl("p", 0, 0, "u32") + WGSL;
        let [claim, count, look_up] =
            ["claim", "count", "look_up"].map(|name| gpu::pipeline(&device, &wgsl, name));
        let [blocks, counter] = [len, 1].map(|len| pool.dedicated().zeroed_of::<u32>(len).unwrap());
        let recorded = |kernel, bindings: &[_]| {
            let mut encoder = pool.encoder();
            encoder.dispatch(kernel, bindings, [len as u32 / 64, 1, 1]).map(|()| encoder).unwrap()
        };
        let finish = || device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        let micros = |work: &mut dyn FnMut()| {
            ring.reset().and(counter.zero()).and(pool.encoder().commit()).unwrap();
            finish();
            let start = Instant::now();
            work();
            finish();
            start.elapsed().as_secs_f64() * 1e6
        };
        let counting = || recorded(&count, &[Unused, Write(&blocks), Write(&counter)]);
        let mut held: Vec<GpuTensor> = Vec::with_capacity(len);
        let round = |_| {
            let bare = micros(&mut || counting().commit().unwrap());
            let claimed =
                micros(&mut || recorded(&claim, &[Write(&ring), Write(&blocks)]).commit().unwrap());
            assert_eq!(ring.stats().map(|stats| [stats.free, stats.refused]), Ok([0, 0]));
            held.clear();
            // The shaders count their wants, and the host claims that many and sends the indices.
            let by_host = micros(&mut || {
                let wanted = counting().commit_and_read(&counter).wait().unwrap()[0];
                on_host.claim_batch(wanted as usize, &mut held);
                let indices: Vec<u32> =
                    held.iter().map(|block| on_host.index_of(block).unwrap() as u32).collect();
                let (granted, mut encoder) = (pool.copied(&indices).unwrap(), pool.encoder());
                let bindings = [Unused, Write(&blocks), Unused, Write(&granted)];
                encoder
                    .dispatch(&look_up, &bindings, [len as u32 / 64, 1, 1])
                    .and(encoder.commit())
                    .unwrap();
            });
            [bare, claimed, claimed / bare, by_host, by_host / bare]
        };
        let rounds: Vec<[f64; 5]> = (0..ROUNDS).map(round).collect();
        let [bare, claimed, ratio, by_host, host_ratio] =
            std::array::from_fn(|column| median(rounds.iter().map(|round| round[column])));
        println!(
            "| {len} | {bare:.0} | {claimed:.0} | {ratio:.2} | {by_host:.0} | {host_ratio:.1} |"
        );
    }
}
