// A ring of free blocks whose frees take effect between dispatches.
//
// Positions count up and wrap. Those in `head..limit` hold the blocks that can be claimed, and those in
// `limit..tail` the blocks that have been freed since. `limit` changes only in a dispatch of its own.
//
// - One owner: `head` gives each position below `limit` to one claim. A claim at or past `limit` takes
//   its step back, so once `head` has reached `limit` it never falls below it, and it is there again
//   when the dispatch ends. Refusals therefore cannot add up and wrap.
// - No false refusal: a claim fails only if `head` has reached `limit`, and then every block is taken.
// - No loss: `tail` gives each free a position of its own. Only the free that clears a block's `owned`
//   gets one, so no block is in the ring twice.
// - No race on a slot: until `limit` moves, each block is freed once at most. So the positions that are
//   read or written span at most twice the blocks, and the ring has that many slots.
// - No ordering is needed, and WGSL has none to give: a slot, or a block's data, passes from one owner to
//   the next only across the end of a dispatch. There is no loop, so nobody waits.

const $NAME_NONE = 0xFFFFFFFFu;

struct $NAME_Block {
    @size($STRIDE_BYTES) data: $TYPE,
}

struct $NAME_Pool {
    head: atomic<u32>,
    tail: atomic<u32>,
    limit: u32,
    refused: atomic<u32>,
    misused: atomic<u32>,
    slots: array<u32, $SLOTS>,
    @size($OWNED_BYTES) owned: array<atomic<u32>, $BLOCKS>,
    blocks: array<$NAME_Block>,
}

@group($GROUP) @binding($BINDING) var<storage, read_write> $NAME: $NAME_Pool;

// Returns the index of a block, or `$NAME_NONE`.
fn $NAME_claim() -> u32 {
    let position = atomicAdd(&$NAME.head, 1u);
    if position - $NAME.limit < 0x80000000u {
        atomicSub(&$NAME.head, 1u);
        atomicAdd(&$NAME.refused, 1u);
        return $NAME_NONE;
    }
    let block = $NAME.slots[position % $SLOTS];
    atomicStore(&$NAME.owned[block], 1u);
    return block;
}

fn $NAME_free(block: u32) {
    if block < $BLOCKS {
        if atomicExchange(&$NAME.owned[block], 0u) == 1u {
            $NAME.slots[atomicAdd(&$NAME.tail, 1u) % $SLOTS] = block;
            return;
        }
    }
    atomicAdd(&$NAME.misused, 1u);
}
