@group(0) @binding(0) var<storage, read> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> output: array<f32>;
@group(0) @binding(2) var<uniform> offset: f32;

@compute @workgroup_size(64)
fn add(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&output) {
        output[id.x] = input[id.x] + offset;
    }
}

// One triangle that covers the viewport.
@vertex
fn cover(@builtin(vertex_index) index: u32) -> @builtin(position) vec4f {
    return vec4f(f32(index & 1) * 4 - 1, f32(index >> 1) * 4 - 1, 0, 1);
}

// Each column of pixels shows one input, from 0 to 255, as its red.
@fragment
fn stripe(@builtin(position) pixel: vec4f) -> @location(0) vec4f {
    return vec4f(input[u32(pixel.x)] / 255, 0, 0, 1);
}
