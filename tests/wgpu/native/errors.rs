//! Calls that would make wgpu panic must return errors instead.

use std::{
    ops::Bound,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
};

use tensorpool::{AllocError, StorageErrorKind};
use testkit::process;

use super::*;

fn names(error: GpuError, cause: &str) -> bool {
    error.to_string().contains(cause)
}

#[test]
fn tensors_span_buffers_and_a_device_limit_is_named() {
    let (device, queue) = gpu::noop(256);
    let pool = GpuPool::builder(&device, &queue).max_bytes(1 << 30).build().unwrap();
    let held: Vec<_> = (0..10).map(|_| pool.scratch(16 * MIB).unwrap()).collect();
    assert!(!held[0].shares_buffer(&held[9]));
    let binding = "max_storage_buffer_binding_size";
    assert!(names(pool.scratch_of::<u8>(129 * MIB).unwrap_err(), binding));
    assert!(names(pool.preallocate(&[33 * MIB]).unwrap_err(), binding));
    assert!(names(pool.sibling_blocks(129 << 20).build(1).unwrap_err(), binding));
    assert!(names(pool.sibling_blocks(1 << 20).build(257).unwrap_err(), "max_buffer_size"));
    let unbound = pool.sibling().usages(wgpu::BufferUsages::VERTEX).build().unwrap();
    assert!(names(unbound.scratch(65 * MIB).unwrap_err(), "max_buffer_size"));
    assert!(matches!(pool.scratch_of::<[u64; 4]>(usize::MAX), Err(GpuError::Alloc(_))));
}

#[test]
fn impossible_settings_are_errors() {
    let (pool, (odd_device, odd_queue)) = (noop_pool(32).1, gpu::noop(48));
    for error in [
        GpuPool::new(&odd_device, &odd_queue).unwrap_err(),
        GpuBlockPool::new(&odd_device, &odd_queue, 16, 1).unwrap_err(),
        pool.sibling().alignment(48).build().unwrap_err(),
        pool.sibling().usages(wgpu::BufferUsages::MAP_READ).build().unwrap_err(),
        pool.sibling().max_bytes(0).build().unwrap_err(),
        pool.sibling_blocks(0).build(1).unwrap_err(),
        pool.sibling_blocks(16).build(0).unwrap_err(),
    ] {
        assert!(matches!(error, GpuError::Alloc(AllocError::InvalidConfig(_))), "{error}");
    }
    let unsupported = pool.sibling().usages(wgpu::BufferUsages::BLAS_INPUT).build().unwrap();
    assert!(names(unsupported.scratch(1).unwrap_err(), "create_buffer"));
}

#[test]
fn ranges_that_wgpu_cannot_copy_or_bind_are_errors() {
    let (device, pool) = noop_pool(32);
    let (bytes, floats) = (pool.copied(&[1_u8; 16]).unwrap(), pool.zeroed(16).unwrap());
    for (start, end) in [(0, 17), (17, 17), (3, 2), (0, usize::MAX)] {
        assert!(matches!(bytes.slice(start..end), Err(GpuError::OutOfBounds { .. })));
    }
    assert!(bytes.slice(..=usize::MAX).is_err());
    assert!(bytes.slice((Bound::Excluded(usize::MAX), Bound::Unbounded)).is_err());
    let (kernel, mut encoder) = (add(&device, false), pool.encoder());
    let (late, short) = (bytes.slice(1..5).unwrap(), bytes.slice(..3).unwrap());
    for error in [
        late.write(&[0; 4]).unwrap_err(),
        short.zero().unwrap_err(),
        short.read().unwrap_err(),
        encoder.write(&late, &[0; 4]).unwrap_err(),
        encoder.copy(&late, &floats.slice(..1).unwrap()).unwrap_err(),
        record_add_in_place(&mut encoder, &kernel, [&floats, &floats, &floats.slice(4..).unwrap()])
            .unwrap_err(),
    ] {
        assert!(matches!(error, GpuError::Misaligned { .. }), "{error}");
    }
    for error in [floats.write(&[0.0]).unwrap_err(), encoder.copy(&bytes, &floats).unwrap_err()] {
        assert!(matches!(error, GpuError::LengthMismatch { expected_bytes: 64, .. }), "{error}");
    }
    encoder.commit().unwrap();
    assert_eq!(bytes.read().unwrap(), [1; 16]);
}

#[test]
fn handles_of_another_pool_are_refused_and_a_siblings_accepted() {
    let (device, queue) = gpu::noop(32);
    let [pool, other] = [(); 2].map(|()| GpuPool::new(&device, &queue).unwrap());
    let (own, foreign) = (pool.zeroed(4).unwrap(), other.zeroed(4).unwrap());
    let (kernel, mut encoder) = (add(&device, false), pool.encoder());
    for error in [
        encoder.copy(&foreign, &own).unwrap_err(),
        encoder.zero(&noop_blocks(32, 1).1.claim().unwrap()).unwrap_err(),
        pool.apart_from(&[&foreign]).scratch(1).unwrap_err(),
        record_add_in_place(&mut encoder, &kernel, [&own, &own, &foreign]).unwrap_err(),
        encoder.write(&foreign, &[0.0; 4]).unwrap_err(),
        pool.encoder().commit_and_read(&foreign).wait().unwrap_err(),
    ] {
        assert_eq!(error, GpuError::ForeignHandle);
    }
    let blocks = pool.sibling_blocks(16).build(1).unwrap();
    let block = blocks.sibling_blocks(16).build(1).unwrap().claim().unwrap();
    encoder
        .copy(&blocks.sibling().build().unwrap().copied(&[3.0_f32; 4]).unwrap(), &block)
        .unwrap();
    encoder.commit().unwrap();
    assert_eq!(block.read().unwrap(), [3.0; 4]);
}

#[test]
fn what_wgpu_rejects_is_an_error_and_frees_its_tensors() {
    let (device, pool) = noop_pool(32);
    let (kernel, a) = (add(&device, true), pool.zeroed(4).unwrap());
    let mut encoder = pool.encoder();
    let incomplete = encoder.dispatch(&kernel.pipeline, &[Bind::Read(&a)], [1; 3]);
    assert!(matches!(incomplete, Err(GpuError::Rejected(_))));
    // The layout has the inputs as read-only.
    record_add_in_place(&mut encoder, &kernel, [&a, &a, &pool.scratch(4).unwrap()]).unwrap();
    assert!(names(encoder.commit().unwrap_err(), "conflicting usages"));
    assert_eq!((pool.stats().live_buffers, a.read().unwrap()), (1, vec![0.0; 4]));
}

/// Each call must notice by itself, so each gets a new device.
#[test]
fn a_lost_device_is_an_error() {
    for call in 0..8 {
        let (device, pool) = noop_pool(32);
        let (small, large) = (pool.zeroed(4).unwrap(), pool.zeroed(MIB).unwrap());
        let pending = small.read_async();
        device.destroy();
        let error = match call {
            0 => small.write(&[1.0; 4]).unwrap_err(),
            1 => small.read().unwrap_err(),
            2 => pollster::block_on(large.read_async()).unwrap_err(),
            3 => large.zero().unwrap_err(),
            4 => pool.zeroed(4).unwrap_err(),
            5 => pool.scratch(8 * MIB).unwrap_err(),
            6 => pool.sibling_blocks(16).build(1).unwrap_err(),
            _ => pool.encoder().commit().unwrap_err(),
        };
        assert_eq!(
            (error, pool.scratch(4).unwrap_err()),
            (GpuError::DeviceLost, GpuError::DeviceLost)
        );
        let before = pollster::block_on(pending);
        assert!(before == Ok(vec![0.0; 4]) || before == Err(GpuError::DeviceLost), "{before:?}");
        drop((small, large));
        pool.trim();
        assert_eq!(pool.stats().reserved_bytes, 0);
    }
}

#[test]
fn a_device_out_of_memory_is_an_error_and_the_pool_goes_on() {
    process::isolated(|| {
        let Some((device, queue)) = pollster::block_on(gpu::device_or_skip(32)) else { return };
        if device.adapter_info().device_type != wgpu::DeviceType::Cpu {
            return process::skip("only a software device's memory can be capped");
        }
        let pool = GpuPool::new(&device, &queue).unwrap();
        assert_eq!(pool.copied(&[1_u32]).unwrap().read().unwrap(), [1]);
        process::cap_address_space(700 << 20);
        let mut held = Vec::new();
        let error =
            (0..100).find_map(|_| pool.scratch(25 * MIB).map(|tensor| held.push(tensor)).err());
        let Some(GpuError::Alloc(AllocError::Storage(cause))) = error else { panic!("{error:?}") };
        assert_eq!(cause.kind(), StorageErrorKind::OutOfMemory);
        drop(held);
        pool.trim();
        assert_eq!(pool.copied(&[2_u32]).unwrap().read().unwrap(), [2]);
    });
}

#[test]
fn a_users_callback_has_its_error_reported_fails_no_submit_and_hangs_no_read_back() {
    let (device, queue) = gpu::noop(32);
    let pool = GpuPool::new(&device, &queue).unwrap();
    let tensor = pool.copied(&[1_u32]).unwrap();
    let mappable = |device: &wgpu::Device, size| {
        let usage = wgpu::BufferUsages::MAP_READ;
        device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    };
    let handle = device.clone();
    queue.on_submitted_work_done(move || drop(mappable(&handle, u64::MAX)));
    let users_scope = device.push_error_scope(wgpu::ErrorFilter::Validation);
    pool.encoder().commit().unwrap();
    let reported = pollster::block_on(users_scope.pop()).expect("the error was swallowed");
    assert!(reported.to_string().contains(&u64::MAX.to_string()), "{reported}");

    // Both callbacks fall due in one poll, and wgpu drops those after the one that panics.
    let buffer = mappable(&device, 4);
    for users_first in [true, false] {
        let map = || buffer.map_async(wgpu::MapMode::Read, .., |_| resume_unwind(Box::new(())));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            if users_first {
                map();
            }
            tensor.read_async()
        }));
        if let Ok(pending) = outcome {
            if !users_first {
                map();
            }
            let read = pollster::block_on(pending);
            assert!(read == Ok(vec![1]) || matches!(read, Err(GpuError::Rejected(_))), "{read:?}");
        }
        buffer.unmap();
    }
    assert_eq!(tensor.read().unwrap(), [1]);
}
