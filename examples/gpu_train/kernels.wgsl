// Matrices are stored row by row. Each kernel has one invocation for each element of `output`.

// The output has `rows` by `columns` elements. Each stride is for a step down a row and along a column of an
// operand, so that a transposed operand needs no copy.
struct Product {
    a_strides: vec2u,
    b_strides: vec2u,
    rows: u32,
    columns: u32,
    inner: u32,
    padding: u32,
}

@group(0) @binding(0) var<storage, read_write> output: array<f32>;
@group(0) @binding(1) var<storage, read> a: array<f32>;
@group(0) @binding(2) var<storage, read> b: array<f32>;
@group(0) @binding(3) var<uniform> shape: Product;
@group(0) @binding(2) var<uniform> factor: f32;

@compute @workgroup_size(64)
fn multiply(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= shape.rows * shape.columns { return; }
    let row = id.x / shape.columns;
    let column = id.x % shape.columns;
    var sum = 0.0;
    for (var k = 0u; k < shape.inner; k++) {
        sum += a[dot(vec2u(row, k), shape.a_strides)] * b[dot(vec2u(k, column), shape.b_strides)];
    }
    output[id.x] = sum;
}

// Keeps `a` where `b` is positive. That is ReLU if they are the same, and its gradient otherwise.
@compute @workgroup_size(64)
fn gate(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&output) { return; }
    output[id.x] = select(0.0, a[id.x], b[id.x] > 0);
}

@compute @workgroup_size(64)
fn add_scaled(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&output) { return; }
    output[id.x] += factor * a[id.x];
}
