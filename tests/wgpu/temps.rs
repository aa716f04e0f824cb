//! Intermediates are reused within their encoder, and by nobody else before its submit.

use super::*;

/// The lengths of a block and of a run.
const LENS: [usize; 2] = [100, 100_000];

#[async_test]
async fn a_chain_needs_two_tensors_and_its_result_can_be_kept() {
    let (device, _, pool) = pool_or_skip!(|builder| builder.max_bytes(64 << 20));
    let (increment, mut encoder) = (increment(&device), pool.encoder());
    // The input is reused too.
    let first = chain(&mut encoder, &increment, &pool.zeroed(MIB).unwrap(), 1);
    let last = (1..100).fold(first, |y, _| plus(&mut encoder, &increment, (&y, MIB), 1.0).unwrap());
    encoder.commit().unwrap();
    let kept = last.keep().unwrap();
    assert!(is_all(&kept, 100.0).await);
    assert_eq!((pool.stats().peak_reserved_bytes, pool.stats().live_buffers), (8 << 20, 1));

    // Another encoder takes either handle, and an upload is seen.
    kept.write(&vec![1.0; MIB]).unwrap();
    let mut encoder = pool.encoder();
    let y = plus(&mut encoder, &increment, (&last, MIB), 1.0).unwrap();
    assert!(encoder.commit_and_read(&y).await.unwrap() == vec![2.0; MIB]);
}

#[async_test]
async fn what_an_encoder_has_finished_with_goes_to_no_upload_and_no_other_encoder() {
    let (device, _, pool) = pool_or_skip!();
    let increment = increment(&device);
    for len in LENS {
        let (x, [mut first, mut second]) =
            (pool.zeroed(len).unwrap(), [pool.encoder(), pool.encoder()]);
        let (y, z) = (chain(&mut first, &increment, &x, 5), chain(&mut second, &increment, &x, 7));
        let placed = [pool.apart_from(&[]), pool.dedicated()].map(|placed| [placed; 4]);
        let uploads =
            placed.as_flattened().iter().map(|placed| placed.copied(&vec![9.0_f32; len]).unwrap());
        let uploads: Vec<_> = uploads.collect();
        // Nor is an empty buffer destroyed under the commands that name it.
        pool.trim();
        second.commit().and(first.commit()).unwrap();
        assert!(is_all(&y.keep().unwrap(), 5.0).await && is_all(&z.keep().unwrap(), 7.0).await);
        for upload in &uploads {
            assert!(is_all(upload, 9.0).await);
        }
    }
    pool.trim();
    assert_eq!(pool.stats().reserved_bytes, 0);
}

#[async_test]
async fn an_input_that_another_encoder_names_is_not_reused() {
    let (device, _, pool) = pool_or_skip!();
    let increment = increment(&device);
    for len in LENS {
        let (x, [mut first, mut second]) =
            (pool.zeroed(len).unwrap(), [pool.encoder(), pool.encoder()]);
        let (mut y, z) =
            (chain(&mut first, &increment, &x, 1), chain(&mut second, &increment, &x, 1));
        drop(x);
        for _ in 0..4 {
            y = plus(&mut first, &increment, (&y, len), 1.0).unwrap();
        }
        assert!(first.commit_and_read(&y).await.unwrap() == vec![5.0; len]);
        assert!(second.commit_and_read(&z).await.unwrap() == vec![1.0; len]);
    }
}

#[async_test]
async fn an_intermediate_is_refused_wherever_it_would_be_out_of_order() {
    let (device, _, pool) = pool_or_skip!();
    let (increment, x) = (increment(&device), pool.zeroed(4).unwrap());
    let [mut own, mut other] = [pool.encoder(), pool.encoder()];
    let (y, unwritten, huge) =
        (chain(&mut own, &increment, &x, 2), own.temp(4), own.temp(usize::MAX));
    for error in [
        y.keep().unwrap_err(),
        other.copy(&y, &x).unwrap_err(),
        other.zero(&unwritten).unwrap_err(),
        plus(&mut other, &increment, (&y, 4), 1.0).unwrap_err(),
        other.write(&y, &[0.0; 4]).unwrap_err(),
        pool.apart_from(&[&y]).scratch(1).unwrap_err(),
        pool.encoder().commit_and_read(&y).await.unwrap_err(),
    ] {
        assert_eq!(error, GpuError::Unsubmitted);
    }
    assert_eq!(own.copy(&unwritten, &x), Err(GpuError::Unwritten));
    assert!(matches!(own.zero(&huge.slice(..1).unwrap()), Err(GpuError::Alloc(_))));
    assert!(usize::BITS < 64 || huge.slice(usize::MAX / 4..usize::MAX / 4 + 2).is_err());
    assert_eq!(own.commit_and_read(&y).await.unwrap(), [2.0; 4]);
    assert_eq!(unwritten.keep().unwrap_err(), GpuError::Unwritten);

    let abandoned = chain(&mut other, &increment, &x, 1);
    drop(other);
    assert_eq!(abandoned.keep().unwrap_err(), GpuError::Unsubmitted);
    drop((x, y, abandoned));
    assert_eq!(pool.stats().live_buffers, 0);
}

#[async_test]
async fn a_pass_keeps_what_its_groups_name_and_stays_open_in_its_encoder() {
    let (device, _, pool) = pool_or_skip!();
    let wgsl = "@group(0) @binding(0) var<storage, read> x: array<f32>;
        @group(1) @binding(1) var<storage, read_write> y: array<f32>;
        @compute @workgroup_size(1) fn main() { y[0] = 2 * x[0]; }";
    let (double, increment) = (gpu::pipeline(&device, wgsl, "main"), increment(&device));
    let layouts = [0, 1].map(|index| double.get_bind_group_layout(index));
    for len in LENS {
        let mut encoder = pool.encoder();
        let x = chain(&mut encoder, &increment, &pool.zeroed(len).unwrap(), 3);
        let mut pass = encoder.compute_pass(&Default::default());
        pass.set_pipeline(&double);
        pass.bind(0, &layouts[0], &[Bind::Read(&x)]).unwrap();
        drop((x, pass));
        let outputs = [(); 3].map(|()| {
            let mut pass = encoder.compute_pass(&Default::default());
            let y = pass.temp(len);
            pass.bind(1, &layouts[1], &[Bind::Unused, Bind::Write(&y)]).unwrap();
            pass.dispatch_workgroups(1, 1, 1);
            y.slice(..1).unwrap()
        });
        encoder.commit().unwrap();
        for y in outputs {
            assert!(is_all(&y.keep().unwrap(), 6.0).await);
        }
    }
}

#[async_test]
async fn a_retained_range_is_not_reused() {
    let (device, _, pool) = pool_or_skip!();
    let increment = increment(&device);
    for len in LENS {
        let (mut encoder, result) = (pool.encoder(), pool.dedicated().scratch(len).unwrap());
        let x = chain(&mut encoder, &increment, &pool.zeroed(len).unwrap(), 3);
        let range = encoder.retain(&x).unwrap().unwrap();
        let (buffer, offset, bytes) = (range.buffer().clone(), range.offset(), range.size());
        drop(x);
        chain(&mut encoder, &increment, &pool.copied(&vec![10.0_f32; len]).unwrap(), 8);
        let target = encoder.retain(&result).unwrap().unwrap();
        encoder.copy_buffer_to_buffer(&buffer, offset, target.buffer(), 0, bytes);
        assert!(encoder.commit_and_read(&result).await.unwrap() == vec![3.0; len]);
    }
}

/// More tensors than one poll covers, of all sizes, with random lifetimes, in a tight budget.
#[async_test]
async fn a_random_graph_gives_the_right_results() {
    let (device, _, pool) =
        pool_or_skip!(|builder| builder.max_bytes(96 << 20).max_idle_bytes(8 << 20));
    let (increment, zero) = (increment(&device), pool.zeroed(200_000).unwrap());
    let (mut random, mut encoder) = (testkit::random::Random(7), pool.encoder());
    let mut live = vec![(chain(&mut encoder, &increment, &zero, 1), 1.0)];
    for step in 1..=1500 {
        let (x, value) = &live[random.below(live.len())];
        let len = random.log_uniform(1, zero.len());
        let (input, value): (&dyn AnyTensor, _) =
            if len <= x.len() { (x, *value) } else { (&zero, 0.0) };
        let y = plus(&mut encoder, &increment, (input, len), step as f32).unwrap();
        live.push((y, value + step as f32));
        if live.len() > 200 {
            live.swap_remove(random.below(live.len()));
        }
        if step % 500 == 0 {
            std::mem::replace(&mut encoder, pool.encoder()).commit().unwrap();
        }
    }
    for (y, value) in live {
        assert!(is_all(&y.keep().unwrap(), value).await);
    }
    assert!(pool.stats().live_buffers == 1 && pool.stats().failures == 0, "{}", pool.stats());
}

#[async_test]
async fn an_intermediate_of_most_of_the_budget_is_reused() {
    let (_, _, pool) = pool_or_skip!(|builder| builder.max_bytes(16 << 20));
    let mut encoder = pool.encoder();
    for mebibytes in [9, 9, 8, 9] {
        let temp = encoder.temp_of::<u8>(mebibytes * MIB);
        encoder.zero(&temp).unwrap();
    }
    encoder.commit().unwrap();
    assert_eq!(pool.stats().peak_reserved_bytes, 9 << 20);
}

#[async_test]
async fn an_intermediate_knows_its_buffer_when_its_group_is_cached() {
    let (device, _, pool) = pool_or_skip!();
    let (increment, x) = (increment(&device), pool.dedicated().zeroed(4).unwrap());
    let neighbour = pool.scratch(4).unwrap();
    for _ in 0..3 {
        let y = chain(&mut pool.encoder(), &increment, &x, 1);
        assert!(neighbour.shares_buffer(&y) && !x.shares_buffer(&y));
    }
    assert_eq!(pool.bind_groups_created(), 1);
}
