//! Shaders that claim and free blocks, with every owner stamped and checked.

use std::collections::HashSet;

use tensorpool::AllocError;

use super::*;

const INVOCATIONS: usize = 1 << 17;
const NONE: u32 = ShaderPool::NONE;

/// An invocation with a block checks its stamp, and half the time frees it, some of them twice. One with
/// none claims.
const CHURN: &str = "
@group(0) @binding(1) var<storage, read_write> held: array<u32>;
@group(0) @binding(2) var<storage, read_write> bad_stamps: atomic<u32>;
@group(0) @binding(3) var<uniform> round: u32;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
    let block = held[id.x];
    if block == p_NONE {
        held[id.x] = p_claim();
        if held[id.x] != p_NONE { p.blocks[held[id.x]].data = id.x; }
        return;
    }
    if p.blocks[block].data != id.x { atomicAdd(&bad_stamps, 1u); }
    if (block + round) % 3 != 0 {
        p_free(block);
        held[id.x] = p_NONE;
        if block % 2 == 0 { p_free(block); }
    }
}";

/// Runs rounds of `CHURN` beside a count on the host, and returns the first thing that is wrong.
async fn churn(
    (device, pool): (&wgpu::Device, &GpuPool),
    blocks: usize,
    (from, to): (&str, &str),
) -> Result<(), String> {
    let ring = ShaderPool::new(pool, 4, blocks).unwrap();
    let wgsl = ring.wgsl("p", 0, 0, "u32");
    assert!(wgsl.contains(from), "{from}");
    let kernel = gpu::pipeline(device, &(wgsl.replace(from, to) + CHURN), "main");
    let mut before = vec![NONE; INVOCATIONS];
    let (held, bad_stamps) = (pool.copied(&before).unwrap(), pool.zeroed_of::<u32>(1).unwrap());
    let (mut claimable, mut unpublished, mut refused, mut misused) = (blocks, 0, 0, 0);
    for round in 0..12_u32 {
        let mut encoder = pool.encoder();
        let bindings = [
            Bind::Write(&ring),
            Bind::Write(&held),
            Bind::Write(&bad_stamps),
            Bind::uniform(&round),
        ];
        encoder.dispatch(&kernel, &bindings, [INVOCATIONS as u32 / 64, 1, 1]).unwrap();
        let claims = before.iter().filter(|&&block| block == NONE).count();
        let granted = claims.min(claimable);
        let freed = before.iter().filter(|&&block| block != NONE && (block + round) % 3 != 0);
        misused += freed.clone().filter(|&block| block % 2 == 0).count();
        (claimable, unpublished, refused) =
            (claimable - granted, unpublished + freed.count(), refused + claims - granted);
        match round % 4 {
            0 | 1 => encoder.publish_frees(&ring).unwrap(),
            2 => {}
            _ => encoder.compute_pass(&Default::default()).publish_frees(&ring).unwrap(),
        }
        if round % 4 != 2 {
            claimable += std::mem::take(&mut unpublished);
        }

        before = encoder.commit_and_read(&held).await.unwrap();
        let owned: Vec<u32> = before.iter().copied().filter(|&block| block != NONE).collect();
        let distinct: HashSet<_> =
            owned.iter().filter(|&&block| (block as usize) < blocks).collect();
        let stats = ring.stats_async().await.unwrap();
        let counted = [stats.free, stats.unpublished, stats.refused, stats.misused]
            .map(|count| count as usize);
        if distinct.len() != owned.len() || bad_stamps.read_async().await.unwrap() != [0] {
            return Err(format!("round {round}: a block has two owners"));
        } else if owned.len() + claimable + unpublished != blocks {
            return Err(format!("round {round}: {} blocks have owners", owned.len()));
        } else if counted != [claimable + unpublished, unpublished, refused, misused] {
            return Err(format!("round {round}: {stats:?}"));
        }
    }
    Ok(())
}

#[async_test]
async fn claims_and_frees_are_exact_across_the_wrap() {
    let (device, _, pool) = pool_or_skip!();
    for blocks in [1, 3, 1000, 65_536] {
        assert_eq!(churn((&device, &pool), blocks, ("fn", "fn")).await, Ok(()), "{blocks} blocks");
    }
}

#[async_test]
async fn a_broken_ring_is_caught() {
    let (device, _, pool) = pool_or_skip!();
    for fault in [
        ("atomicSub(&p.head, 1u);", ""),
        ("position - p.limit < 0x80000000u", "position >= p.limit"),
        ("position - p.limit", "position - atomicLoad(&p.tail)"),
        ("atomicExchange(&p.owned[block], 0u)", "atomicLoad(&p.owned[block])"),
        ("atomicAdd(&p.tail, 1u)", "atomicAdd(&p.tail, 1u) / 2"),
    ] {
        assert!(churn((&device, &pool), 1000, fault).await.is_err(), "{fault:?}");
    }
}

#[async_test]
async fn blocks_pass_between_the_host_and_shaders_of_two_pools() {
    let (device, _, pool) = pool_or_skip!();
    let [inbox, outbox] =
        [(12, 5), (100, 3)].map(|(bytes, blocks)| ShaderPool::new(&pool, bytes, blocks).unwrap());
    let wgsl = inbox.wgsl("inbox", 0, 1, "vec3u")
        + &outbox.wgsl("outbox", 1, 2, "array<u32, 25>")
        + "
        @group(0) @binding(0) var<storage, read_write> indices: array<u32>;
        @compute @workgroup_size(3) fn main(@builtin(local_invocation_index) i: u32) {
            let made = outbox_claim();
            outbox.blocks[made].data[24] = dot(inbox.blocks[indices[i]].data, vec3u(1));
            inbox_free(indices[i]);
            indices[i] = made;
        }";
    let kernel = gpu::pipeline(&device, &wgsl, "main");
    let given = inbox.claim(3).await.unwrap();
    for (value, &index) in (1_u32..).zip(&given) {
        inbox.block(index).unwrap().write(&[value, 10, 100]).unwrap();
    }
    let (indices, mut encoder) = (pool.copied(&given).unwrap(), pool.encoder());
    let mut pass = encoder.compute_pass(&Default::default());
    pass.set_pipeline(&kernel);
    pass.bind(0, &kernel.get_bind_group_layout(0), &[Bind::Write(&indices), Bind::Write(&inbox)])
        .unwrap();
    pass.bind(
        1,
        &kernel.get_bind_group_layout(1),
        &[Bind::Unused, Bind::Unused, Bind::Write(&outbox)],
    )
    .unwrap();
    pass.dispatch_workgroups(1, 1, 1);
    pass.publish_frees(&inbox).unwrap();
    let made = encoder.commit_and_read(&indices).await.unwrap();

    let arena = outbox.arena().read_async().await.unwrap();
    for (sum, &index) in (111..).zip(&made) {
        let block = outbox.block::<u32>(index).unwrap();
        assert!(block.offset() % 32 == 0 && block.len() == 25);
        assert_eq!(
            [block.read_async().await.unwrap()[24], arena[index as usize * 32 + 24]],
            [sum; 2]
        );
    }
    outbox.free(&[made[0], made[0], 3, NONE]).unwrap();
    outbox.free(&[]).unwrap();
    let mut again = outbox.claim(2).await.unwrap();
    again.sort_unstable();
    assert_eq!((again, outbox.claim(0).await.unwrap()), (vec![made[0], NONE], vec![]));
    let stats = outbox.stats_async().await.unwrap();
    assert_eq!([stats.free, stats.refused, stats.misused], [0, 1, 3]);
    assert_eq!(inbox.stats_async().await.unwrap().free, 5);

    outbox.reset().and(outbox.free(&made[1..2])).unwrap();
    let stats = outbox.stats_async().await.unwrap();
    assert_eq!([stats.free, stats.refused, stats.misused], [3, 0, 1]);
}

#[async_test]
async fn a_claim_that_is_dropped_returns_its_blocks() {
    let (_, _, pool) = pool_or_skip!();
    let ring = ShaderPool::new(&pool, 4, 100).unwrap();
    let kept = ring.claim(5).await.unwrap();
    // The last of them is refused some.
    drop([(); 10].map(|()| ring.claim(10)));
    let stats = ring.stats_async().await.unwrap();
    assert_eq!([stats.free, stats.unpublished, stats.misused], [95, 0, 0]);
    assert!(ring.claim(95).await.unwrap().iter().all(|it| *it != NONE && !kept.contains(it)));
}

#[async_test]
async fn a_pool_that_cannot_be_is_a_typed_error() {
    let (device, queue, pool) = pool_or_skip!(|builder| builder.max_bytes(8 << 20));
    let refusal = |bytes, blocks| match ShaderPool::new(&pool, bytes, blocks) {
        Err(GpuError::Alloc(error)) => error,
        other => panic!("{other:?}"),
    };
    // The block fits a binding, and its ring then does not.
    let most = device.limits().max_storage_buffer_binding_size & !3;
    assert!(
        matches!(refusal(most, 1), AllocError::TooLarge { limit_bytes, .. } if limit_bytes == most)
    );
    assert!(matches!(refusal(1 << 20, 8), AllocError::BudgetExhausted { .. }));
    assert!(matches!(
        [refusal(0, 1), refusal(4, 0)],
        [AllocError::InvalidConfig(_), AllocError::InvalidConfig(_)]
    ));
    assert!([refusal(u64::MAX, 2), refusal(4, usize::MAX)].iter().all(|error| !error.can_retry()));

    let ring = ShaderPool::new(&pool, 5, 2).unwrap();
    assert!(matches!(ring.block::<u8>(NONE), Err(GpuError::OutOfBounds { len: 2, .. })));
    ring.block(1).unwrap().write(&[1_u8; 5]).unwrap();
    assert!(matches!(ring.claim(usize::MAX).await, Err(GpuError::Alloc(_))));
    let other = GpuPool::new(&device, &queue).unwrap();
    assert_eq!(other.encoder().publish_frees(&ring), Err(GpuError::ForeignHandle));
    drop(ring);
    assert_eq!(pool.stats().live_bytes, 0);
}
