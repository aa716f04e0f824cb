//! Bind groups are cached, within a bound, and keep no memory.

use super::*;

#[async_test]
async fn a_step_that_repeats_creates_nothing_whatever_its_uniforms() {
    let (device, _, pool) = pool_or_skip!();
    let (increment, mut created) = (increment(&device), Vec::new());
    for step in 0..12 {
        let (x, mut encoder) = (pool.zeroed(50_000).unwrap(), pool.encoder());
        let mut y = chain(&mut encoder, &increment, &x, 1);
        for len in [50_000, 30_000, 5000, 5000, 70, 70, 3] {
            y = plus(&mut encoder, &increment, (&y, len), step as f32).unwrap();
        }
        assert_eq!(encoder.commit_and_read(&y).await.unwrap(), [1.0 + 7.0 * step as f32; 3]);
        created.push((pool.bind_groups_created(), pool.buffers_created()));
    }
    assert!(created[0].0 == 8 && created[3] == created[11], "{created:?}");
    let reserved_bytes = pool.stats().reserved_bytes;
    assert_eq!((pool.stats().live_buffers, pool.trim()), (0, reserved_bytes));
}

#[async_test]
async fn the_cache_is_bounded_and_still_hits_in_a_longer_loop() {
    let (device, _, pool) = pool_or_skip!(|builder| builder.max_bind_groups(64));
    let (kernel, all) = (add(&device, false), pool.zeroed(64 * 80).unwrap());
    let pass = |groups: usize| {
        let before = pool.bind_groups_created();
        for part in (0..groups).map(|index| all.slice(64 * index..).unwrap()) {
            record_add_in_place(&mut pool.encoder(), &kernel, [&part, &part, &part]).unwrap();
        }
        pool.bind_groups_created() - before
    };
    assert_eq!([pass(64), pass(64)], [64, 0]);
    assert!((0..5).map(|_| pass(80)).all(|created| (16..80).contains(&created)));
    pool.trim();
    assert_eq!(pass(10), 10);
}

#[async_test]
async fn a_users_own_buffer_is_bound_and_not_cached() {
    let (device, queue, pool) = pool_or_skip!();
    let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST;
    let own = wgpu::BufferDescriptor { label: None, size: 16, usage, mapped_at_creation: false };
    let (increment, x, mut encoder) = (increment(&device), pool.zeroed(2).unwrap(), pool.encoder());
    let y = encoder.temp(2);
    for step in [1.0_f32, 2.0] {
        let own = device.create_buffer(&own);
        queue.write_buffer(&own, 0, &step.to_le_bytes());
        let bindings = [Bind::Read(&x), Bind::Write(&y), Bind::Resource(own.as_entire_binding())];
        encoder.dispatch(&increment, &bindings, [1; 3]).unwrap();
    }
    assert_eq!(encoder.commit_and_read(&y).await.unwrap(), [2.0; 2]);
}
