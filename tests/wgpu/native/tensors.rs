//! Placement, uploads, read-backs and copies.

use super::*;

fn ramp(len: usize) -> Vec<u32> {
    (0..len as u32).collect()
}

#[test]
fn small_tensors_pack_at_the_devices_alignment() {
    for alignment in [32, 64, 256] {
        let (_, pool) = noop_pool(alignment);
        let (_, blocks) = noop_blocks(alignment, 8);
        let tensors: Vec<_> = (1..=8).map(|len| pool.scratch(len).unwrap()).collect();
        let mut claimed: Vec<GpuTensor> = Vec::new();
        assert_eq!(blocks.claim_batch(9, &mut claimed), 8);
        for held in [&tensors, &claimed] {
            let offsets = held.iter().map(GpuTensor::offset);
            assert!(offsets.eq((0..8).map(|index| index * u64::from(alignment))));
        }
        assert!(claimed.iter().map(|block| blocks.index_of(block).unwrap()).eq(0..8));
        assert!(blocks.claim().is_none() && blocks.index_of(&tensors[0]).is_none());
        for len in [100, 17_000, 70_001, 300_001] {
            assert_eq!(pool.scratch(len).unwrap().offset() % u64::from(alignment), 0);
        }
    }
}

#[test]
fn uniform_alignment_counts_only_for_uniform_pools() {
    let limits = wgpu::Limits { min_uniform_buffer_offset_alignment: 256, ..gpu::limits(32) };
    let (device, queue) = gpu::noop_with(limits);
    let pool = GpuPool::new(&device, &queue).unwrap();
    let uniforms = pool.sibling().usages(wgpu::BufferUsages::UNIFORM).label("params");
    assert_eq!((pool.alignment(), uniforms.clone().build().unwrap().alignment()), (32, 256));
    assert_eq!(uniforms.alignment(1024).build().unwrap().alignment(), 1024);
    let blocks = GpuBlockPool::builder(&device, &queue, 100).alignment(64).build_within(1280);
    assert_eq!(blocks.unwrap().capacity(), 10);
}

#[test]
fn recycled_memory_reads_as_zero_and_a_later_upload_survives() {
    let (_, pool) = noop_pool(32);
    // One length is cleared by an upload, the other by a command.
    for (len, grown) in [(1000, 1024), (MIB - 7, MIB)] {
        let offset = pool.copied(&vec![f32::NAN; grown]).unwrap().offset();
        let tensor = pool.zeroed(len).unwrap();
        assert!(tensor.offset() == offset && tensor.read().unwrap() == vec![0.0; len]);
        drop(tensor);
        let tensor = pool.zeroed(len).unwrap();
        tensor.write(&vec![2.0; len]).unwrap();
        pool.encoder().commit().unwrap();
        assert!(tensor.read().unwrap() == vec![2.0; len]);
    }
}

#[test]
fn whole_tensors_of_any_length_go_up_and_come_back() {
    let (_, pool) = noop_pool(32);
    for len in 0..70 {
        let bytes: Vec<u8> = (1..=len).collect();
        let (from, to) = (pool.copied(&bytes).unwrap(), pool.zeroed_of::<u8>(len.into()).unwrap());
        let mut encoder = pool.encoder();
        encoder.copy(&from, &to).unwrap();
        assert_eq!(encoder.commit_and_read(&to).wait().unwrap(), bytes);
        assert_eq!(to.slice(..).unwrap().read().unwrap(), bytes);
    }
}

#[test]
fn a_slice_keeps_its_allocation() {
    let (_, pool) = noop_pool(32);
    let middle = pool.copied(&ramp(100)).unwrap().slice(10..90).unwrap().slice(1..=3).unwrap();
    let _other = pool.zeroed(100).unwrap();
    assert_eq!(middle.read().unwrap(), [11, 12, 13]);
    drop(middle);
    assert_eq!(pool.stats().live_buffers, 1);
}

#[test]
fn copies_within_one_buffer_behave_like_memmove() {
    let (_, pool) = noop_pool(32);
    // The longer needs several passes through the bounce buffer.
    for len in [10, 2 * MIB + 5] {
        for (from, to) in [(0, 3), (3, 0), (3, 3), (0, len)] {
            let mut expected = ramp(2 * len);
            let tensor = pool.copied(&expected).unwrap();
            let part = |start: usize| tensor.slice(start..start + len).unwrap();
            let mut encoder = pool.encoder();
            encoder.copy(&part(from), &part(to)).unwrap();
            encoder.commit().unwrap();
            expected.copy_within(from..from + len, to);
            assert!(tensor.read().unwrap() == expected, "{len} from {from} to {to}");
        }
    }
}

#[test]
fn read_backs_reuse_their_staging() {
    let (_, pool) = noop_pool(32);
    let tensors = [10, 100_000, 3000].map(|len| pool.copied(&ramp(len)).unwrap());
    let round = || {
        let pending = tensors.each_ref().map(GpuTensor::read_async);
        for (tensor, pending) in tensors.iter().zip(pending) {
            assert!(pollster::block_on(pending).unwrap() == ramp(tensor.len()));
            assert!(tensor.read().unwrap() == ramp(tensor.len()));
        }
        pool.buffers_created()
    };
    let settled = round();
    assert!((0..20).all(|_| round() == settled));
}

#[test]
fn a_read_back_outlives_its_tensor_and_can_be_abandoned() {
    let (_, pool) = noop_pool(32);
    let tensor = pool.copied(&[7_u32; 4]).unwrap();
    drop(tensor.read_async());
    let pending = tensor.read_async();
    drop(tensor);
    assert_eq!(pool.copied(&[8_u32; 4]).unwrap().read().unwrap(), [8; 4]);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    assert_eq!(runtime.block_on(runtime.spawn(pending)).unwrap().unwrap(), [7; 4]);
}

#[test]
fn empty_tensors_are_harmless_even_in_a_full_pool() {
    let (device, queue) = gpu::noop(32);
    let pool = GpuPool::builder(&device, &queue).max_bytes(4096).build().unwrap();
    let all = pool.copied(&ramp(1024)).unwrap();
    for empty in [pool.zeroed_of(0), pool.dedicated().copied(&[]), all.slice(5..5)] {
        let empty = empty.unwrap();
        empty.write(&[]).unwrap();
        let mut encoder = pool.encoder();
        assert!(empty.read().unwrap().is_empty() && encoder.retain(&empty).unwrap().is_none());
        encoder.copy(&empty, &empty).and(encoder.write(&empty, &[])).unwrap();
        let bindings = [Bind::Read(&empty), Bind::Read(&empty), Bind::Write(&empty)];
        encoder.dispatch(&add(&device, true).pipeline, &bindings, [0, 1, 1]).unwrap();
        encoder.commit().unwrap();
    }
    assert_eq!(all.read().unwrap(), ramp(1024));
}

#[test]
fn a_dedicated_tensor_has_its_buffer_to_itself() {
    let (_, pool) = noop_pool(32);
    let before = pool.scratch(10).unwrap();
    let alone = pool.dedicated().zeroed(10).unwrap();
    let after: Vec<_> = (0..1000).map(|_| pool.scratch(10).unwrap()).collect();
    assert!(alone.offset() == 0 && !alone.shares_buffer(&before));
    assert!(after.iter().all(|other| !other.shares_buffer(&alone) && other.shares_buffer(&before)));
}

#[test]
fn preallocate_makes_hits_and_trim_destroys_empty_buffers() {
    let (_, pool) = noop_pool(256);
    let lens = [1024, 1024, 3 * MIB, 3 * MIB];
    pool.preallocate(&lens).unwrap();
    let created = pool.buffers_created();
    let held = lens.map(|len| pool.scratch(len).unwrap());
    assert_eq!((pool.stats().hits, pool.buffers_created()), (4, created));
    assert_eq!(pool.snapshot().segments.len() as u64, created);
    let reserved = pool.stats().reserved_bytes;
    drop(held);
    assert_eq!((pool.trim(), pool.stats().reserved_bytes), (reserved, 0));
}
