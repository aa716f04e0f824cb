//! What a runtime asks of its tensors, with the results checked.

use tensorpool::AllocError;

use super::*;

#[async_test]
async fn sums_are_right_and_neighbours_unchanged() {
    for alignment in [32, 64, 256] {
        let Some((device, queue)) = gpu::device_or_skip(alignment).await else { return };
        let pool = GpuPool::new(&device, &queue).unwrap();
        for read_only in [true, false] {
            let kernel = add(&device, read_only);
            for len in [1, 8, 9, 65] {
                let [a, b] = [1.0_f32, 2.0].map(|value| pool.copied(&vec![value; len]).unwrap());
                let outputs = [(); 3].map(|()| {
                    if read_only {
                        pool.apart_from(&[&a, &b]).copied(&vec![9.0_f32; len]).unwrap()
                    } else {
                        pool.copied(&vec![9.0; len]).unwrap()
                    }
                });
                let mut encoder = pool.encoder();
                let record = if read_only { record_add } else { record_add_in_place };
                record(&mut encoder, &kernel, [&a, &b, &outputs[1]]).unwrap();
                encoder.commit().unwrap();
                let [before, sum, after] = &outputs;
                for (tensor, value) in
                    [(before, 9.0), (sum, 3.0), (after, 9.0), (&a, 1.0), (&b, 2.0)]
                {
                    assert!(is_all(tensor, value).await);
                }
            }
        }
    }
}

#[async_test]
async fn a_thousand_uniforms_each_reach_their_dispatch() {
    let (device, _, pool) = pool_or_skip!();
    let (increment, mut encoder) = (increment(&device), pool.encoder());
    let mut y = chain(&mut encoder, &increment, &pool.zeroed(3).unwrap(), 1);
    for step in 2..=1000 {
        y = plus(&mut encoder, &increment, (&y, 3), step as f32).unwrap();
    }
    let too_long = vec![0; device.limits().max_uniform_buffer_binding_size as usize + 1];
    let bindings = [Bind::Read(&y), Bind::Write(&encoder.temp(3)), Bind::Uniform(&too_long)];
    let refused = encoder.dispatch(&increment, &bindings, [1; 3]).unwrap_err();
    assert!(refused.to_string().contains("max_uniform_buffer_binding_size"), "{refused}");
    assert_eq!(encoder.commit_and_read(&y).await.unwrap(), [500_500.0; 3]);
}

#[async_test]
async fn an_output_in_an_inputs_buffer_is_copied_and_counted_or_named() {
    let (device, _, pool) = pool_or_skip!();
    let (increment, mut encoder) = (increment(&device), pool.encoder());
    let (x, y) = (pool.copied(&[1.0_f32; 8]).unwrap(), pool.zeroed(8).unwrap());
    assert!(x.shares_buffer(&y));
    let bindings = [Bind::Read(&x), Bind::Write(&y), Bind::uniform(&2.0_f32)];
    let layout = increment.get_bind_group_layout(0);
    let in_a_pass = encoder.compute_pass(&Default::default()).bind(0, &layout, &bindings);
    assert!(matches!(in_a_pass, Err(GpuError::SharedBuffer { read: 0, written: 1, .. })));
    encoder.dispatch(&increment, &bindings, [1; 3]).unwrap();
    let in_place = [Bind::Read(&y), Bind::Write(&y), Bind::uniform(&4.0_f32)];
    encoder.dispatch(&increment, &in_place, [1; 3]).unwrap();
    assert_eq!(encoder.commit_and_read(&y).await.unwrap(), [7.0; 8]);
    assert_eq!(pool.stats().hidden_copies, 2);
}

#[async_test]
async fn what_a_shader_writes_to_a_tensor_that_was_bound_to_be_read_is_kept() {
    let (device, _, pool) = pool_or_skip!();
    let wgsl = "@group(0) @binding(0) var<storage, read_write> state: array<f32>;
        @group(0) @binding(1) var<storage, read_write> y: array<f32>;
        @compute @workgroup_size(1) fn main() { state[0] += 1; y[0] += state[0]; }";
    let (kernel, mut encoder) = (gpu::pipeline(&device, wgsl, "main"), pool.encoder());
    let [state, y] = [(); 2].map(|()| pool.zeroed(1).unwrap());
    assert!(state.shares_buffer(&y));
    for _ in 0..3 {
        encoder.dispatch(&kernel, &[Bind::Read(&state), Bind::Write(&y)], [1; 3]).unwrap();
    }
    encoder.commit().unwrap();
    assert!(is_all(&state, 3.0).await && is_all(&y, 6.0).await);
}

#[async_test]
async fn an_empty_tensor_is_bound_only_if_nothing_runs() {
    let (device, _, pool) = pool_or_skip!();
    let (increment, empty) = (increment(&device), GpuTensor::<f32>::default());
    let mut encoder = pool.encoder();
    let error = plus(&mut encoder, &increment, (&empty, 4), 1.0).unwrap_err();
    assert!(matches!(error, GpuError::EmptyBinding { binding: 0, .. }), "{error}");
    let y = plus(&mut encoder, &increment, (&empty, 0), 1.0).unwrap();
    assert!(encoder.commit_and_read(&y).await.unwrap().is_empty());
}

#[async_test]
async fn a_tensor_grows_with_its_elements_and_seldom_moves() {
    let (device, _, pool) = pool_or_skip!(|builder| builder.max_bytes(8 << 20));
    let (increment, one) = (increment(&device), pool.copied(&[1.0_f32; 64]).unwrap());
    let (mut cache, mut lens, mut encoder) = (<GpuTensor>::default(), Vec::new(), pool.encoder());
    for row in 0..100 {
        encoder.grow(&mut cache, (row + 1) * 64).unwrap();
        lens.push(cache.len());
        let (end, step) = (cache.slice(row * 64..(row + 1) * 64).unwrap(), row as f32);
        let bindings = [Bind::Read(&one), Bind::Write(&end), Bind::uniform(&step)];
        encoder.dispatch(&increment, &bindings, [1; 3]).unwrap();
    }
    let rows = (1..=128).flat_map(|row| [if row > 100 { 0.0 } else { row as f32 }; 64]);
    assert!(encoder.commit_and_read(&cache).await.unwrap().into_iter().eq(rows));
    lens.dedup();
    assert_eq!(lens.len(), 8);

    // Under the budget there is room for two of 3 MiB, and not for one of twice that.
    let (mut large, mut encoder) = (pool.zeroed_of::<u8>(3 * MIB).unwrap(), pool.encoder());
    encoder.grow(&mut large, 3 * MIB + 1).unwrap();
    assert!(matches!(encoder.grow(&mut large, 7 * MIB), Err(GpuError::Alloc(_))));
    assert_eq!(large.len(), 3 * MIB + 4);
    let mut odd = pool.copied(&[1_u8, 2, 3]).unwrap();
    assert!(matches!(encoder.grow(&mut odd, 5), Err(GpuError::Misaligned { .. })));
    assert_eq!(encoder.commit_and_read(&odd).await.unwrap(), [1, 2, 3]);
}

#[async_test]
async fn a_cast_shares_the_bytes_or_says_why_not() {
    let (_, _, pool) = pool_or_skip!();
    let bytes = pool.copied(&[1_u8, 0, 0, 0, 2, 0]).unwrap();
    let error = bytes.cast::<u32>().unwrap_err();
    assert!(matches!(error, GpuError::Cast { bytes: 6, element_bytes: 4, .. }), "{error}");
    assert!(bytes.cast::<()>().is_err() && bytes.slice(..0).unwrap().cast::<u64>().is_ok());
    bytes.slice(..4).unwrap().cast::<u32>().unwrap().write(&[0x0005_0004]).unwrap();
    assert_eq!(bytes.cast::<u16>().unwrap().read_async().await.unwrap(), [4, 5, 2]);
}

#[async_test]
async fn one_binding_covers_a_block_pool_and_retains_the_pages_in_use() {
    let (device, _, pool) = pool_or_skip!();
    let blocks = pool.sibling_blocks(4).build(8).unwrap();
    let stride = blocks.stride_bytes() / 4;
    let wgsl = format!(
        "@group(0) @binding(0) var<storage, read> pages: array<f32>;
         @group(0) @binding(1) var<storage, read> table: array<u32>;
         @group(0) @binding(2) var<storage, read_write> y: array<f32>;
         @compute @workgroup_size(3) fn main(@builtin(local_invocation_index) i: u32) {{
             y[i] = pages[table[i] * {stride}];
         }}"
    );
    let gather = gpu::pipeline(&device, &wgsl, "main");
    let page = |value| {
        let page = blocks.claim().unwrap();
        page.write(&[value]).unwrap();
        page
    };
    let (_other, mut pages) = (page(9.0), [1.0, 2.0, 3.0].map(page));
    pages.reverse();
    let table = pages.each_ref().map(|page| blocks.index_of(page).unwrap() as u32);
    let (arena, table) = (blocks.arena(&pages).unwrap(), pool.copied(&table).unwrap());
    assert_eq!(blocks.arena([&table]).unwrap_err(), GpuError::ForeignHandle);

    let mut encoder = pool.encoder();
    let from_a_page = [Bind::Read(&pages[0]), Bind::Read(&table), Bind::Write(&arena)];
    let refused = encoder.dispatch(&gather, &from_a_page, [1; 3]);
    assert!(matches!(refused, Err(GpuError::SharedBuffer { read: 0, written: 2, .. })));
    let y = encoder.temp(3);
    encoder
        .dispatch(&gather, &[Bind::Read(&arena), Bind::Read(&table), Bind::Write(&y)], [1; 3])
        .unwrap();
    assert!(matches!(pages[1].write(&[0.0]), Err(GpuError::OutOfOrder(_))));
    drop((arena, pages));
    assert_eq!(blocks.available(), 4);
    assert_eq!(encoder.commit_and_read(&y).await.unwrap(), [3.0, 2.0, 1.0]);
    assert_eq!(blocks.available(), 7);

    let mut encoder = blocks.encoder();
    let temp = encoder.temp(1);
    assert!(matches!(encoder.zero(&temp), Err(GpuError::Alloc(AllocError::InvalidConfig(_)))));
}

#[async_test]
async fn a_long_upload_arrives_whole() {
    let (_, _, pool) = pool_or_skip!();
    let values: Vec<u8> = (0..40 * MIB + 3).map(|index| (index % 251) as u8).collect();
    assert!(pool.copied(&values).unwrap().read_async().await.unwrap() == values);
}

#[async_test]
async fn a_tensor_that_has_grown_keeps_its_elements_if_the_encoder_is_dropped() {
    let (_, _, pool) = pool_or_skip!();
    let (mut cache, mut encoder) = (pool.copied(&[1_u32, 2]).unwrap(), pool.encoder());
    encoder.zero(&cache).and(encoder.grow(&mut cache, 3)).unwrap();
    drop(encoder);
    assert_eq!(cache.read_async().await.unwrap(), [1, 2, 0, 0]);
}
