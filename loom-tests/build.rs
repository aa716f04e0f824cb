//! Compiles the shipped sources as they are with `std`, but with their tiny capacities.

fn main() {
    println!("cargo::rustc-cfg=loom");
    println!("cargo::rustc-cfg=feature=\"std\"");
    println!("cargo::rustc-check-cfg=cfg(feature, values(\"std\"))");
}
