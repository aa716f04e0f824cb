//! Memory is not reused while a command that names it is unsubmitted, and comes back afterwards.

use std::{sync::Arc, thread};

use testkit::{task::Task, threads::without_hanging};

use super::*;

/// A is dropped after a copy of it was recorded, and others upload meanwhile.
fn check_recorded_copy(take: impl Fn() -> GpuTensor + Sync, encoder: impl Fn() -> Encoder + Sync) {
    let (a, result) = (take(), take());
    a.write(&[1.0; 4]).unwrap();
    let mut first = encoder();
    first.copy(&a, &result).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            drop(a);
            for _ in 0..8 {
                take().write(&[2.0; 4]).unwrap();
            }
            encoder().commit().unwrap();
        });
    });
    first.commit().unwrap();
    assert_eq!(result.read().unwrap(), [1.0; 4]);
}

#[test]
fn a_recorded_copy_reads_what_was_written() {
    for alignment in [32, 256] {
        let (_, pool) = noop_pool(alignment);
        let (_, blocks) = noop_blocks(alignment, 3);
        check_recorded_copy(|| pool.scratch(4).unwrap(), || pool.encoder());
        check_recorded_copy(|| blocks.claim().unwrap(), || blocks.encoder());
        assert_eq!((pool.stats().live_buffers, blocks.available()), (0, 3));
    }
}

#[test]
fn blocks_are_held_until_the_last_encoder_that_names_them_ends() {
    for alignment in [32, 256] {
        let (device, pool) = noop_blocks(alignment, 3);
        let (kernel, [a, b, c]) = (add(&device, false), [(); 3].map(|()| pool.claim().unwrap()));
        let [mut submitted, mut dropped] = [pool.encoder(), pool.encoder()];
        record_add_in_place(&mut submitted, &kernel, [&a, &b, &c]).unwrap();
        record_add_in_place(&mut dropped, &kernel, [&a, &b, &c]).unwrap();
        drop((a, b, c));
        submitted.commit().unwrap();
        assert_eq!(pool.available(), 0);
        drop(dropped);
        assert_eq!(pool.available(), 3);
    }
}

#[test]
fn a_render_pass_holds_its_tensors_too() {
    let (device, queue) = gpu::noop(32);
    let usages = wgpu::BufferUsages::VERTEX;
    let pool = GpuPool::builder(&device, &queue).usages(usages).build().unwrap();
    let target = pixel(&device);
    let view = &target.create_view(&Default::default());
    let color = wgpu::RenderPassColorAttachment {
        view,
        depth_slice: None,
        resolve_target: None,
        ops: Default::default(),
    };
    let layout = device
        .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &[] });
    let (vertices, mut encoder) = (pool.zeroed(9).unwrap(), pool.encoder());
    let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
        color_attachments: &[Some(color)],
        ..Default::default()
    });
    pass.bind(0, &layout, &[]).unwrap();
    let slice = pass.retain(&vertices).unwrap().unwrap();
    pass.set_vertex_buffer(0, slice);
    drop((pass, vertices));
    assert_eq!(pool.stats().live_buffers, 1);
    encoder.commit().unwrap();
    assert_eq!(pool.stats().live_buffers, 0);
}

#[test]
fn a_thousand_rounds_without_polling_stay_flat() {
    let (device, pool) = noop_pool(32);
    let kernel = add(&device, true);
    let (b, mut a) = (pool.zeroed(50_000).unwrap(), pool.zeroed(50_000).unwrap());
    let mut round = || {
        let c = pool.apart_from(&[&a, &b]).scratch(50_000).unwrap();
        let mut encoder = pool.encoder();
        record_add(&mut encoder, &kernel, [&a, &b, &c]).unwrap();
        encoder.commit().unwrap();
        a = c;
        (pool.stats().reserved_bytes, pool.buffers_created())
    };
    let settled = (round(), round(), round()).2;
    assert!((0..1000).all(|_| round() == settled));
}

#[test]
fn a_full_pool_collects_tensors_that_wait_in_a_users_callback() {
    let (device, queue) = gpu::noop(32);
    let pool = GpuPool::builder(&device, &queue).max_bytes(4096).build().unwrap();
    let all = pool.scratch(1024).unwrap();
    queue.on_submitted_work_done(move || drop(all));
    assert_eq!(pool.scratch(1024).unwrap().len(), 1024);
}

#[test]
fn tensors_and_encoders_outlive_their_pool() {
    let (_, pool) = noop_pool(32);
    let (_, blocks) = noop_blocks(32, 1);
    let (tensor, block) = (pool.copied(&[1.0; 4]).unwrap(), blocks.claim().unwrap());
    let mut encoder = pool.encoder();
    drop((pool, blocks));
    encoder.zero(&tensor.slice(2..).unwrap()).unwrap();
    encoder.commit().unwrap();
    block.write(&tensor.read().unwrap()).unwrap();
    assert_eq!(block.read().unwrap(), [1.0, 1.0, 0.0, 0.0]);
}

#[test]
fn a_tensor_counts_until_no_encoder_retains_it() {
    let (device, queue) = gpu::noop(32);
    let pool = GpuPool::builder(&device, &queue).max_bytes(16 << 20).build().unwrap();
    let tenant = pool.child("tenant", 8 << 20).unwrap();
    let quota = pollster::block_on(tenant.quota(tenant.cost_of(16) + (6 << 20))).unwrap();
    let (input, result) = (quota.copied(&[1.0_f32; 4]).unwrap(), pool.scratch(4).unwrap());
    assert!(quota.apart_from(&[&input]).scratch(2 << 20).is_err());
    let mut encoder = pool.encoder();
    encoder.copy(&input, &result).unwrap();
    drop((input, quota));
    assert!(tenant.try_quota(8 << 20).is_err() && tenant.stats().live_bytes == 16);
    encoder.commit().unwrap();
    assert!(tenant.try_quota(8 << 20).is_ok() && result.read().unwrap() == [1.0; 4]);
}

#[test]
fn a_borrowed_job_ends_its_quota_and_lets_its_device_go_although_nobody_polls() {
    let Some((device, queue)) = pollster::block_on(gpu::device_or_skip(32)) else { return };
    // The device owns its handlers, so this count shows when it is gone.
    let witness = Arc::new(());
    let kept_by_the_device = Arc::clone(&witness);
    device.on_uncaptured_error(Arc::new(move |error| panic!("{error} {kept_by_the_device:?}")));
    let pool = GpuPool::builder(&device, &queue).max_bytes(64 << 20).build().unwrap();
    let mut next = Task::new(pool.quota(48 << 20));
    for _ in 0..20 {
        let quota = next.run().expect("the last job has been submitted").unwrap();
        let mut theirs = device.create_command_encoder(&Default::default());
        quota.borrow_encoder(&mut theirs).zero(&quota.scratch(8 << 20).unwrap()).unwrap();
        drop(quota);
        next = Task::pending(pool.quota(48 << 20));
        queue.submit([theirs.finish()]);
    }
    drop((next, pool, device, queue));
    assert_eq!(Arc::strong_count(&witness), 1);
}

#[test]
fn a_callback_in_a_submit_may_upload_and_submit() {
    let (device, queue) = gpu::noop(32);
    let pool = GpuPool::new(&device, &queue).unwrap();
    let (tensor, encoder) = (pool.zeroed(1).unwrap(), pool.encoder());
    assert_eq!((&tensor as &dyn AnyTensor).byte_len(), 4);
    let (inner_pool, inner) = (pool.clone(), tensor.clone());
    encoder.on_submitted_work_done(move || {
        inner.write(&[7.0]).unwrap();
        inner_pool.encoder().commit().unwrap();
    });
    without_hanging(move || {
        encoder.commit().unwrap();
        pool.encoder().commit().unwrap();
        assert_eq!(tensor.read().unwrap(), [7.0]);
        drop(tensor);
        let reserved_bytes = pool.stats().reserved_bytes;
        assert_eq!((pool.trim_to(u64::MAX), pool.trim_to(0)), (0, reserved_bytes));
    });
}
