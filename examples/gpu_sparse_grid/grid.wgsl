// A glowing disc leaves a trail that fades. Only bricks that it touches or that still glow have memory.
// `main.rs` puts the pool `bricks`, and the constants, before this.

alias Brick = array<u32, BRICK * BRICK>;

const ACROSS = SIDE / BRICK;

// For each place, a brick or `bricks_NONE`.
@group(0) @binding(1) var<storage, read_write> table: array<u32>;
@group(0) @binding(2) var<uniform> centre: vec2i;
// The sum of every cell at every step.
@group(0) @binding(3) var<storage, read_write> checksum: atomic<u32>;

fn corner(place: u32) -> vec2i {
    return vec2i(vec2u(place % ACROSS, place / ACROSS) * BRICK);
}

fn is_in_the_disc(cell: vec2i) -> bool {
    return dot(cell - centre, cell - centre) <= RADIUS * RADIUS;
}

// Claims the bricks that the disc is about to touch, and frees those that have gone dark.
@compute @workgroup_size(64)
fn allocate(@builtin(global_invocation_id) id: vec3u) {
    let place = id.x;
    let is_touched = is_in_the_disc(clamp(centre, corner(place), corner(place) + i32(BRICK - 1)));
    let brick = table[place];
    if brick == bricks_NONE {
        // A freed brick is dark, as a new one is.
        if is_touched { table[place] = bricks_claim(); }
    } else if !is_touched {
        var glow = 0u;
        for (var i = 0u; i < BRICK * BRICK; i++) { glow |= bricks.blocks[brick].data[i]; }
        if glow == 0 {
            bricks_free(brick);
            table[place] = bricks_NONE;
        }
    }
}

// A workgroup for each place, and an invocation for each row.
@compute @workgroup_size(BRICK)
fn advance(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) y: u32) {
    let brick = table[place.x];
    if brick == bricks_NONE { return; }
    var sum = 0u;
    for (var x = 0u; x < BRICK; x++) {
        let cell = &bricks.blocks[brick].data[y * BRICK + x];
        *cell = *cell * 3 / 4 + select(0u, 1000u, is_in_the_disc(corner(place.x) + vec2i(vec2u(x, y))));
        sum += *cell;
    }
    atomicAdd(&checksum, sum);
}
