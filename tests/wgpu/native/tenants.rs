//! What children and quotas keep apart, and the memory that lies beside the pool's own.

use std::{thread, time::Duration};

use tensorpool::AllocError;
use testkit::threads::without_hanging;

use super::*;

#[test]
fn no_tensor_or_intermediate_shows_another_tenants_data() {
    let (_device, pool) = noop_pool(32);
    let [a, b] = ["a", "b"].map(|name| pool.child(name, 64 << 20).unwrap());
    for len in [64, 1024, MIB] {
        drop(a.copied(&vec![7_u32; len]).unwrap());
        let mut encoder = b.encoder();
        let temp = encoder.temp_of::<u32>(len);
        encoder.retain(&temp).unwrap();
        assert!(encoder.commit_and_read(&temp).wait().unwrap() == vec![0; len]);
        assert!(b.scratch_of::<u32>(len).unwrap().read().unwrap() == vec![0; len]);
    }
}

#[test]
fn each_tenants_uniforms_have_buffers_of_their_own() {
    let (device, pool) = noop_pool(32);
    let (increment, child) = (increment(&device), pool.child("a", 64 << 20).unwrap());
    let staging_bytes_after = |user: &GpuPool| {
        let mut encoder = user.encoder();
        chain(&mut encoder, &increment, &user.zeroed(4).unwrap(), 1);
        encoder.commit().unwrap();
        pool.stats().staging_bytes
    };
    let one_buffer = staging_bytes_after(&pool);
    assert_eq!(staging_bytes_after(&child), 2 * one_buffer);
    // A quota is its parent's tenant.
    assert_eq!(staging_bytes_after(&child.try_quota(8 << 20).unwrap()), 2 * one_buffer);
}

#[test]
fn a_sibling_of_a_quota_is_paid_for_by_the_quota() {
    let (_device, pool) = noop_pool(32);
    let quota = pool.try_quota(1 << 20).unwrap();
    let is_over = |error| matches!(error, GpuError::Alloc(AllocError::BudgetExhausted { .. }));
    assert!(quota.sibling().build().unwrap_err().to_string().contains("`max_bytes`"));
    assert!(is_over(quota.sibling().max_bytes(128 << 20).build().unwrap_err()));
    assert!(is_over(quota.sibling_blocks(1 << 20).build(128).unwrap_err()));

    let sibling = quota.sibling().max_bytes(1 << 20).build().unwrap();
    assert!(
        is_over(sibling.scratch(32 * MIB).unwrap_err()) && is_over(quota.scratch(1).unwrap_err())
    );
    assert!(is_over(sibling.sibling_blocks(4).build(1).unwrap_err()));
    drop(sibling);
    assert!(quota.scratch_of::<u8>(MIB).is_ok());
}

/// Leaves a staging buffer of 4 MiB, a bounce buffer and a buffer for uniforms idle.
fn read_back(device: &wgpu::Device, pool: &GpuPool) {
    let (x, mut encoder) = (pool.zeroed(MIB).unwrap(), pool.encoder());
    encoder.copy(&x.slice(..8).unwrap(), &x.slice(8..16).unwrap()).unwrap();
    let y = chain(&mut encoder, &increment(device), &x, 1);
    encoder.commit_and_read(&y).wait().unwrap();
}

#[test]
fn staging_buffers_go_in_a_trim_under_an_idle_cap_and_after_a_time() {
    let (device, queue) = gpu::noop(32);
    let pool = GpuPool::new(&device, &queue).unwrap();
    read_back(&device, &pool);
    pool.trim_to(u64::MAX);
    assert!(pool.stats().staging_bytes > 4 << 20);
    pool.trim_to(1 << 20);
    assert_eq!(pool.stats().staging_bytes, 0);

    let capped = pool.sibling().max_idle_bytes(0).build().unwrap();
    read_back(&device, &capped);
    assert_eq!(capped.stats().staging_bytes, 0);

    let timed = pool.sibling().release_after(Duration::from_millis(10)).build().unwrap();
    read_back(&device, &timed);
    without_hanging(move || {
        while timed.stats().staging_bytes > 0 {
            thread::sleep(Duration::from_millis(10));
        }
    });
}
