//! The wgpu pools' tables. Name some to print only those.

mod by_hand;
mod claims;
mod decode;
mod footprint;
mod instructions;
#[path = "../../examples/gpu_decode/kernels.rs"]
mod kernels;
#[path = "../../examples/gpu_decode/model.rs"]
mod model;
mod pairs;
#[path = "../../examples/gpu_decode/weights.rs"]
#[allow(dead_code, reason = "no token is chosen")]
mod weights;

const TABLES: [(&str, fn()); 5] = [
    ("decode", decode::print),
    ("instructions", instructions::print),
    ("footprint", footprint::print),
    ("pairs", pairs::print),
    ("claims", claims::print),
];

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() {
    let wanted: Vec<String> =
        std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    if let [first, backend, way] = &wanted[..]
        && first == instructions::CHILD
    {
        return instructions::run_steps(backend, way);
    }
    for (name, print) in TABLES {
        if wanted.is_empty() || wanted.iter().any(|arg| arg == name) {
            println!("\n### {name}\n");
            print();
        }
    }
}
