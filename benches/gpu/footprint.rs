//! The pool's footprint on the recorded traces.

use tensorpool::wgpu_31::GpuPool;
use testkit::{
    gpu,
    trace::{RECORDED, Trace},
};

pub fn print() {
    println!(
        "| trace | peak live (MiB) | peak reserved ÷ peak live | buffers created in passes 1 to 5 |"
    );
    println!("| --- | --- | --- | --- |");
    let ratios = RECORDED.map(|name| {
        let (device, queue) = gpu::noop_with(gpu::roomy_limits(256));
        let (trace, pool) = (Trace::recorded(name), GpuPool::new(&device, &queue).unwrap());
        let created = gpu::replay(&device, &pool, &trace, 5).unwrap();
        let live = trace.peak_live_bytes as f64;
        let ratio = pool.stats().peak_reserved_bytes as f64 / live;
        println!("| {name} | {:.0} | {ratio:.2} | {created:?} |", live / f64::from(1 << 20));
        ratio
    });
    println!("| mean | | {:.2} | |", ratios.iter().sum::<f64>() / ratios.len() as f64);
}
