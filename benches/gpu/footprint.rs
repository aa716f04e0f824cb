//! The pool's footprint on the recorded traces.

use tensorpool::wgpu_31::GpuPool;
use testkit::{
    gpu,
    trace::{RECORDED, Trace},
};

const PASSES: usize = 5;

pub fn print() {
    println!(
        "| trace | peak live (MiB) | through an encoder | buffers created in each pass | by `scratch` alone | buffers created |"
    );
    println!("| --- | --- | --- | --- | --- | --- |");
    let ratios = RECORDED.map(|name| {
        let trace = Trace::recorded(name);
        let live = trace.peak_live_bytes as f64;
        let measure = |replay: &dyn Fn(&wgpu::Device, &GpuPool) -> Vec<u64>| {
            let (device, queue) = gpu::noop_with(gpu::roomy_limits(256));
            let pool = GpuPool::new(&device, &queue).unwrap();
            let created = replay(&device, &pool);
            let ratio = pool.stats().peak_reserved_bytes as f64 / live;
            print!(" {ratio:.2} | {} |", format!("{created:?}").trim_matches(['[', ']']));
            ratio
        };
        print!("| {name} | {:.0} |", live / f64::from(1 << 20));
        let recorded = measure(&|device, pool| gpu::replay(device, pool, &trace, PASSES).unwrap());
        let plain = measure(&|_, pool| {
            let pass = |_| {
                let before = pool.buffers_created();
                trace.replay(|bytes| pool.scratch_of::<u8>(bytes).unwrap(), drop);
                pool.buffers_created() - before
            };
            (0..PASSES).map(pass).collect()
        });
        println!();
        [recorded, plain]
    });
    let [recorded, plain] =
        [0, 1].map(|way| ratios.iter().map(|ratio| ratio[way]).sum::<f64>() / ratios.len() as f64);
    println!("| arithmetic mean | | {recorded:.2} | | {plain:.2} | |");
}
