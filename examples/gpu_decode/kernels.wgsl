// The operations of a transformer that decodes one token at a time. Each writes `y`.
// The cache has a row for each token, with its key and then its value.

struct Shape {
    // The length of a token's vector, and of one head's part of that.
    width: u32,
    head: u32,
    position: u32,
    // Which row of a table to read.
    row: u32,
}

@group(0) @binding(0) var<storage, read_write> y: array<f32>;
@group(0) @binding(1) var<storage, read> a: array<f32>;
@group(0) @binding(2) var<storage, read> b: array<f32>;
@group(0) @binding(3) var<storage, read> c: array<f32>;
@group(0) @binding(4) var<uniform> shape: Shape;

// a: tokens' vectors; b: positions' vectors.
@compute @workgroup_size(64)
fn embed(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= shape.width { return; }
    y[id.x] = a[shape.row * shape.width + id.x] + b[shape.position * shape.width + id.x];
}

// b: gain; c: bias.
@compute @workgroup_size(64)
fn layer_norm(@builtin(global_invocation_id) id: vec3u) {
    let len = arrayLength(&y);
    if id.x >= len { return; }
    var sum = 0.0;
    for (var i = 0u; i < len; i++) { sum += a[i]; }
    let mean = sum / f32(len);
    var squares = 0.0;
    for (var i = 0u; i < len; i++) { squares += (a[i] - mean) * (a[i] - mean); }
    y[id.x] = (a[id.x] - mean) * inverseSqrt(squares / f32(len) + 1e-5) * b[id.x] + c[id.x];
}

// b: weights, a row for each input; c: bias.
@compute @workgroup_size(64)
fn linear(@builtin(global_invocation_id) id: vec3u) {
    let outputs = arrayLength(&y);
    if id.x >= outputs { return; }
    var sum = c[id.x];
    for (var i = 0u; i < arrayLength(&a); i++) { sum += a[i] * b[i * outputs + id.x]; }
    y[id.x] = sum;
}

@compute @workgroup_size(64)
fn gelu(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&y) { return; }
    let x = a[id.x];
    // Some drivers' `tanh` overflows far from zero.
    y[id.x] = 0.5 * x * (1.0 + tanh(clamp(0.7978846 * (x + 0.044715 * x * x * x), -10.0, 10.0)));
}

@compute @workgroup_size(64)
fn add(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&y) { y[id.x] = a[id.x] + b[id.x]; }
}

// y: the cache; a: query, key and value.
@compute @workgroup_size(64)
fn append(@builtin(global_invocation_id) id: vec3u) {
    let row = 2 * shape.width;
    if id.x < row { y[shape.position * row + id.x] = a[shape.width + id.x]; }
}

// y: for each token that the cache has room for, a score for each head; a: the query; b: the cache.
@compute @workgroup_size(64)
fn score(@builtin(global_invocation_id) id: vec3u) {
    let heads = shape.width / shape.head;
    let token = id.x / heads;
    if token > shape.position { return; }
    let first = id.x % heads * shape.head;
    var sum = 0.0;
    for (var i = first; i < first + shape.head; i++) { sum += a[i] * b[token * 2 * shape.width + i]; }
    y[id.x] = sum * inverseSqrt(f32(shape.head));
}

// The values, weighted by the softmax of the scores. a: the scores; b: the cache.
@compute @workgroup_size(64)
fn attend(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= shape.width { return; }
    let heads = shape.width / shape.head;
    let head = id.x / shape.head;
    var top = a[head];
    for (var token = 1u; token <= shape.position; token++) { top = max(top, a[token * heads + head]); }
    var total = 0.0;
    var sum = 0.0;
    for (var token = 0u; token <= shape.position; token++) {
        let weight = exp(a[token * heads + head] - top);
        total += weight;
        sum += weight * b[(token * 2 + 1) * shape.width + id.x];
    }
    y[id.x] = sum / total;
}

// b: tokens' vectors.
@compute @workgroup_size(64)
fn logits(@builtin(global_invocation_id) id: vec3u) {
    if id.x >= arrayLength(&y) { return; }
    let width = arrayLength(&a);
    var sum = 0.0;
    for (var i = 0u; i < width; i++) { sum += a[i] * b[id.x * width + i]; }
    y[id.x] = sum;
}
