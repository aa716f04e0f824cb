// What the host does to a ring named `pool`. The kernels with a loop run on any number of workgroups.

@group(0) @binding(1) var<storage, read_write> indices: array<u32>;

@compute @workgroup_size(1)
fn publish_frees() {
    pool.limit = atomicLoad(&pool.tail);
}

// Positions start just short of wrapping, so that any use of a pool tests that.
const FIRST_POSITION = 0xFFFFFFFFu - $BLOCKS / 2u;

fn reset_block(block: u32) {
    pool.slots[(FIRST_POSITION + block) % $SLOTS] = block;
    atomicStore(&pool.owned[block], 0u);
    if block == 0u {
        pool.limit = FIRST_POSITION + block + $BLOCKS;
        atomicStore(&pool.head, FIRST_POSITION);
        atomicStore(&pool.tail, pool.limit);
        atomicStore(&pool.refused, 0u);
        atomicStore(&pool.misused, 0u);
    }
}

@compute @workgroup_size(64)
fn reset(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    for (var i = id.x; i < $BLOCKS; i += 64 * groups.x) { reset_block(i); }
}

@compute @workgroup_size(64)
fn claim(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    for (var i = id.x; i < arrayLength(&indices); i += 64 * groups.x) { indices[i] = pool_claim(); }
}

@compute @workgroup_size(64)
fn free(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    for (var i = id.x; i < arrayLength(&indices); i += 64 * groups.x) { pool_free(indices[i]); }
}

// Frees what `claim` has given, and passes over the claims that it refused.
@compute @workgroup_size(64)
fn unclaim(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) groups: vec3u) {
    for (var i = id.x; i < arrayLength(&indices); i += 64 * groups.x) {
        if indices[i] != pool_NONE { pool_free(indices[i]); }
    }
}
