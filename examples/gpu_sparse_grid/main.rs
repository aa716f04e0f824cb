//! A disc moves through a sparse grid. Shaders claim bricks ahead of it and free them behind, with no
//! read-back until the end, and the result is checked against a dense grid on the CPU.

use std::{error::Error, process::ExitCode};

use tensorpool::wgpu_31::{
    Bind::{self, Write},
    GpuPool, ShaderPool,
};
use testkit::gpu;

// The sides of the grid and of a brick, and the radius of the disc, in cells.
const SIDE: usize = 1024;
const BRICK: usize = 16;
const RADIUS: i32 = 30;

/// The number of places for a brick in the grid.
const PLACES: usize = (SIDE / BRICK).pow(2);
/// The number of bricks in the pool.
const BRICKS: usize = 160;
const STEPS: usize = 400;

/// Where the disc is at `step`.
fn centre(step: usize) -> [i32; 2] {
    [0.023, 0.031].map(|speed| (SIDE as f32 * (0.5 + 0.45 * (speed * step as f32).sin())) as i32)
}

/// The cells after the last step, and the sum of every cell at every step.
fn dense() -> (Vec<u32>, u32) {
    let mut cells = vec![0_u32; SIDE * SIDE];
    let mut checksum = 0_u32;
    for [centre_x, centre_y] in (0..STEPS).map(centre) {
        for (y, row) in (0..).zip(cells.chunks_mut(SIDE)) {
            for (x, cell) in (0..).zip(row) {
                let (dx, dy): (i32, i32) = (x - centre_x, y - centre_y);
                *cell = *cell * 3 / 4 + if dx * dx + dy * dy <= RADIUS * RADIUS { 1000 } else { 0 };
                checksum = checksum.wrapping_add(*cell);
            }
        }
    }
    (cells, checksum)
}

fn run() -> Result<(), Box<dyn Error>> {
    let (device, queue) = pollster::block_on(gpu::device(32))?;
    let pool = GpuPool::new(&device, &queue)?;
    let bricks = ShaderPool::new(&pool, (BRICK * BRICK * 4) as u64, BRICKS)?;
    // The brick at each place, if there is one.
    let table = pool.copied(&[ShaderPool::NONE; PLACES])?;
    let checksum = pool.zeroed_of::<u32>(1)?;
    let wgsl = bricks.wgsl("bricks", 0, 0, "Brick")
        + &format!("const SIDE = {SIDE}u; const BRICK = {BRICK}u; const RADIUS = {RADIUS}i;")
        + include_str!("grid.wgsl");
    let [allocate, advance] =
        ["allocate", "advance"].map(|name| gpu::pipeline(&device, &wgsl, name));

    for centre in (0..STEPS).map(centre) {
        let bindings = [Write(&bricks), Write(&table), Bind::uniform(&centre), Write(&checksum)];
        let mut encoder = pool.encoder();
        encoder.dispatch(&allocate, &bindings[..3], [PLACES as u32 / 64, 1, 1])?;
        encoder.publish_frees(&bricks)?;
        encoder.dispatch(&advance, &bindings, [PLACES as u32, 1, 1])?;
        encoder.commit()?;
    }

    let stats = bricks.stats()?;
    let used_bytes = pool.stats().live_bytes;
    let table = table.read()?;
    let brick_cells = bricks.arena().read()?;
    let cell = |index: usize| {
        let (x, y) = (index % SIDE, index / SIDE);
        match table[y / BRICK * (SIDE / BRICK) + x / BRICK] {
            ShaderPool::NONE => 0,
            brick => brick_cells[(brick as usize * BRICK + y % BRICK) * BRICK + x % BRICK],
        }
    };
    let cells: Vec<u32> = (0..SIDE * SIDE).map(cell).collect();
    let (expected_cells, expected_checksum) = dense();
    if checksum.read()?[0] != expected_checksum || cells != expected_cells {
        return Err(format!("the grid differs from the CPU's; {stats:?}").into());
    }
    println!("{STEPS} steps on {}; the grid matches the CPU's\n", device.adapter_info().name);
    println!("sparse {:>5} KiB, with the ring and the table", used_bytes >> 10);
    println!("dense  {:>5} KiB\n", (SIDE * SIDE * 4) >> 10);
    let in_use = BRICKS - stats.free as usize;
    println!(
        "{in_use} of {BRICKS} bricks in use; {} claims refused, {} frees ignored",
        stats.refused, stats.misused
    );
    Ok(())
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("gpu_sparse_grid: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
