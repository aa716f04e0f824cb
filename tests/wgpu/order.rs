//! A call that would overtake recorded commands is an error, which names the call to use.

use super::*;

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: Result<T, GpuError>, call: &str) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, GpuError::OutOfOrder(advice) if advice.contains(call)), "{error}");
}

#[async_test]
async fn a_write_between_two_dispatches_takes_effect_between_them() {
    let (device, _, pool) = pool_or_skip!();
    let (kernel, mut encoder) = (add(&device, true), pool.encoder());
    let (x, sum) = (pool.copied(&[1.0_f32]).unwrap(), pool.zeroed(1).unwrap());
    record_add(&mut encoder, &kernel, [&sum, &x, &sum]).unwrap();
    assert_says(x.write(&[10.0]), "`write`");
    assert_says(x.zero(), "`zero`");
    encoder.write(&x, &[10.0]).unwrap();
    record_add(&mut encoder, &kernel, [&sum, &x, &sum]).unwrap();
    assert_eq!(encoder.commit_and_read(&sum).await.unwrap(), [11.0]);
    x.write(&[2.0]).unwrap();
}

#[async_test]
async fn a_write_after_growth_is_not_overwritten_by_the_move() {
    let (_, _, pool) = pool_or_skip!();
    let (mut x, mut encoder) = (pool.copied(&[1_u32, 2]).unwrap(), pool.encoder());
    encoder.grow(&mut x, 3).unwrap();
    let (old, new) = (x.slice(1..2).unwrap(), x.slice(2..3).unwrap());
    assert_says(old.write(&[9]), "`write`");
    encoder.write(&old, &[9]).and(new.write(&[3])).unwrap();
    assert_eq!(encoder.commit_and_read(&x).await.unwrap(), [1, 9, 3, 0]);
}

#[async_test]
async fn a_read_misses_no_recorded_write() {
    let (device, queue, pool) = pool_or_skip!();
    let (x, y) = (pool.copied(&[1.0_f32; 4]).unwrap(), pool.zeroed(8).unwrap());
    let (written, rest) = (y.slice(..4).unwrap(), y.slice(4..).unwrap());
    let mut encoder = pool.encoder();
    encoder.copy(&x, &written).unwrap();
    assert_says(y.read_async().await, "`commit`");
    assert_says(pool.encoder().commit_and_read(&y).await, "`commit`");
    assert!(is_all(&x, 1.0).await && is_all(&rest, 0.0).await);
    drop(encoder);

    let mut theirs = device.create_command_encoder(&Default::default());
    pool.borrow_encoder(&mut theirs).copy(&x, &written).unwrap();
    assert_says(y.read_async().await, "`commit`");
    assert_says(x.write(&[2.0; 4]), "`write`");
    queue.submit([theirs.finish()]);
    x.write(&[2.0; 4]).unwrap();
    assert!(is_all(&written, 1.0).await && is_all(&x, 2.0).await);
}

#[async_test]
async fn encoders_that_conflict_are_committed_in_the_order_of_their_commands() {
    let (_, _, pool) = pool_or_skip!();
    let [x, y, z] = [(); 3].map(|()| pool.zeroed(1).unwrap());
    let [mut first, mut early, mut second] = [(); 3].map(|()| pool.encoder());
    first.write(&x, &[1.0]).unwrap();
    early.copy(&x, &y).and(second.copy(&x, &z)).unwrap();
    assert_says(early.commit(), "`commit` that one first");
    first.commit().and(second.commit()).unwrap();
    assert!(is_all(&y, 0.0).await && is_all(&z, 1.0).await);

    // Reads have no order among themselves.
    let [mut first, mut second] = [(); 2].map(|()| pool.encoder());
    first.copy(&x, &y).and(second.copy(&x, &z)).unwrap();
    second.commit().and(first.commit()).unwrap();
}

#[async_test]
async fn an_encoder_writes_to_intermediates_to_blocks_and_more_than_a_binding_of_uniforms() {
    let (_, _, pool) = pool_or_skip!();
    let (values, mut encoder) =
        ((0..100_003).map(|it| it as u8).collect::<Vec<_>>(), pool.encoder());
    let temp = encoder.temp_of(values.len());
    encoder.write(&temp, &values).unwrap();
    assert!(encoder.commit_and_read(&temp).await.unwrap() == values);

    let blocks = pool.sibling_blocks(100_003).build(1).unwrap();
    let (block, mut encoder) = (blocks.claim_of::<u8>().unwrap(), blocks.encoder());
    encoder.write(&block, &values).unwrap();
    assert!(encoder.commit_and_read(&block).await.unwrap() == values);
}

#[async_test]
async fn a_range_that_is_retained_counts_as_written() {
    let (_, _, pool) = pool_or_skip!();
    let [x, y] = [(); 2].map(|()| pool.zeroed(1).unwrap());
    let [mut first, mut second] = [pool.encoder(), pool.encoder()];
    first.retain(&x).unwrap();
    second.copy(&x, &y).unwrap();
    assert_says(second.commit(), "`commit`");
}

#[async_test]
async fn a_tensor_does_not_move_away_from_another_encoders_write() {
    let (_, _, pool) = pool_or_skip!();
    let (mut x, mut first) = (pool.zeroed_of::<u32>(1).unwrap(), pool.encoder());
    first.write(&x, &[7]).unwrap();
    assert_says(pool.encoder().grow(&mut x, 2), "`commit`");
    assert_eq!(first.commit_and_read(&x).await.unwrap(), [7]);
}

#[async_test]
async fn each_use_of_an_arena_follows_what_was_recorded_on_its_blocks() {
    let (_, _, pool) = pool_or_skip!();
    let blocks = pool.sibling_blocks(32).build(1).unwrap();
    let page = blocks.claim().unwrap();
    let all = blocks.arena([&page]).unwrap();
    let output = pool.scratch(all.len()).unwrap();
    let [mut first, mut second] = [pool.encoder(), pool.encoder()];
    first.copy(&all, &output).unwrap();
    second.zero(&page).unwrap();
    first.copy(&all, &output).unwrap();
    assert_says(first.commit(), "`commit`");
}
