//! What the pool reserves, and the sizes that it can serve.

use testkit::{
    process,
    trace::{RECORDED, Trace},
};

use super::*;

#[test]
fn the_traces_reserve_at_most_twice_their_peak() {
    // Training takes gigabytes.
    for name in RECORDED.into_iter().filter(|name| !name.ends_with("train")) {
        let (device, queue) = gpu::noop_with(gpu::roomy_limits(256));
        let (trace, pool) = (Trace::recorded(name), GpuPool::new(&device, &queue).unwrap());
        gpu::replay(&device, &pool, &trace, 2).unwrap();
        let stats = pool.stats();
        assert!(stats.peak_reserved_bytes <= 2 * trace.peak_live_bytes, "{name}: {stats}");
    }
}

#[test]
fn a_model_that_repeats_stops_creating_buffers() {
    for name in ["whisper-tiny", "minilm"] {
        let (device, queue) = gpu::noop_with(gpu::roomy_limits(256));
        let pool = GpuPool::new(&device, &queue).unwrap();
        let created = gpu::replay(&device, &pool, &Trace::recorded(name), 4).unwrap();
        assert_eq!(created[3], 0, "{name}: {created:?}");
    }
}

#[test]
fn tenants_share_no_buffer() {
    let (_device, pool) = noop_pool(32);
    let [a, b] = ["a", "b"].map(|name| pool.child(name, 64 << 20).unwrap());
    for len in [64, 1024, MIB] {
        let (kept, dropped) = (a.scratch(len).unwrap(), a.scratch(len).unwrap());
        drop(dropped);
        for other in [&b, &pool] {
            assert!(!other.scratch(len).unwrap().shares_buffer(&kept), "{len}");
        }
    }
}

#[test]
fn an_idle_cap_holds_again_once_the_encoder_is_submitted() {
    let (device, queue) = gpu::noop(32);
    let pool = GpuPool::builder(&device, &queue).max_idle_bytes(0).build().unwrap();
    let (increment, mut encoder) = (increment(&device), pool.encoder());
    chain(&mut encoder, &increment, &pool.scratch(MIB).unwrap(), 20);
    encoder.commit().unwrap();
    assert_eq!((pool.stats().peak_reserved_bytes, pool.stats().reserved_bytes), (12 << 20, 0));
}

#[test]
fn a_quota_is_charged_only_for_the_intermediates_alive() {
    let (device, pool) = noop_pool(32);
    let quota = pool.try_quota(12 << 20).unwrap();
    let (increment, mut encoder) = (increment(&device), quota.encoder());
    let y = chain(&mut encoder, &increment, &pool.scratch(MIB).unwrap(), 20);
    let more = [(); 3].map(|()| plus(&mut encoder, &increment, (&y, MIB), 1.0));
    assert_eq!(more.each_ref().map(Result::is_ok), [true, true, false]);
    encoder.commit().unwrap();
}

#[test]
fn a_dedicated_tensor_can_be_larger_than_a_binding() {
    let limits = wgpu::Limits { max_storage_buffer_binding_size: 1 << 20, ..gpu::limits(32) };
    let (device, queue) = gpu::noop_with(limits);
    let (pool, increment) = (GpuPool::new(&device, &queue).unwrap(), increment(&device));
    let values: Vec<f32> = (0..MIB).map(|index| index as f32).collect();
    let (table, mut encoder) = (pool.dedicated().copied(&values).unwrap(), pool.encoder());
    let whole = plus(&mut encoder, &increment, (&table, 4), 1.0).unwrap_err();
    assert!(whole.to_string().contains("max_storage_buffer_binding_size"), "{whole}");
    plus(&mut encoder, &increment, (&table.slice(3 * MIB / 4..).unwrap(), 4), 1.0).unwrap();
    assert!(encoder.commit_and_read(&table).wait().unwrap() == values);
}

#[test]
fn an_upload_needs_far_less_staging_memory_than_its_size() {
    process::isolated(|| {
        let Some((device, queue)) = pollster::block_on(gpu::device_or_skip(32)) else { return };
        if device.adapter_info().device_type != wgpu::DeviceType::Cpu {
            return process::skip("only a software device's memory can be capped");
        }
        let (pool, values) = (GpuPool::new(&device, &queue).unwrap(), vec![7_u32; 150 * MIB]);
        let tensor = pool.dedicated().scratch_of(values.len()).unwrap();
        let end = tensor.slice(values.len() - 1..).unwrap();
        assert_eq!(end.read().unwrap(), [0]);
        process::cap_address_space(300 << 20);
        tensor.write(&values).unwrap();
        assert_eq!(end.read().unwrap(), [7]);
    });
}

#[test]
fn a_tensor_that_fits_a_binding_does_not_double_past_it() {
    let limits = wgpu::Limits { max_storage_buffer_binding_size: (1 << 20) - 4, ..gpu::limits(32) };
    let (device, queue) = gpu::noop_with(limits);
    let pool = GpuPool::new(&device, &queue).unwrap();
    let mut halves = pool.zeroed_of::<u16>(MIB / 4).unwrap();
    pool.encoder().grow(&mut halves, MIB / 4 + 4).unwrap();
    assert_eq!(halves.len(), MIB / 2 - 4);
}

/// The new buffer reuses the segment number of the old one, which the request had to avoid.
#[test]
fn an_intermediate_replaces_a_much_larger_empty_buffer() {
    let (_, pool) = noop_pool(32);
    let mut encoder = pool.encoder();
    drop(pool.scratch(16 * MIB).unwrap());
    let temp = encoder.temp(7 * MIB);
    encoder.zero(&temp).unwrap();
    assert_eq!((pool.stats().reserved_bytes, pool.stats().failures), (28 << 20, 0));
}
